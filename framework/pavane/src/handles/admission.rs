//! Tells callers that the service is busy, while more work waits than its limits allow.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::Error;
use crate::config::Config;
use crate::turn::command::Command;

/// How often the backlog is counted at most, and so when a refused caller may try again.
pub(crate) const COUNT_PERIOD: Duration = Duration::from_secs(5);

/// The result of the last count of the backlog.
#[derive(Default)]
pub(crate) struct Admission {
    is_outbox_full: AtomicBool,
    has_too_many_sagas: AtomicBool,
}

impl Admission {
    pub fn set_outbox_full(&self, is_full: bool) {
        self.is_outbox_full.store(is_full, Ordering::Relaxed);
    }

    pub fn set_too_many_sagas(&self, has_too_many: bool) {
        self.has_too_many_sagas
            .store(has_too_many, Ordering::Relaxed);
    }

    /// Only new work is refused. A cancel or a result helps to settle what is open.
    pub fn check(&self, config: &Config, command: &Command) -> Result<(), Error> {
        let cause = match command {
            Command::Start(_) | Command::Update(_)
                if self.is_outbox_full.load(Ordering::Relaxed) =>
            {
                format!(
                    "{} commits wait to be published (PAVANE_MAX_OUTBOX)",
                    config.max_outbox
                )
            }
            Command::Start(_) if self.has_too_many_sagas.load(Ordering::Relaxed) => {
                format!(
                    "{} sagas are open (PAVANE_MAX_OPEN_SAGAS)",
                    config.max_open_sagas
                )
            }
            _ => return Ok(()),
        };
        Err(Error::Busy {
            cause,
            retry_after: COUNT_PERIOD,
        })
    }
}
