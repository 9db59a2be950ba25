//! Tells callers that the service is busy, while more work waits than its limits allow.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::record::key::{Key, Tag};
use crate::shared::Shared;
use crate::store::StoreResult;
use crate::turn::input::Act;
use crate::{Config, Error};

const PERIOD: Duration = Duration::from_secs(5);
/// Counting takes at most one part in this many of the time.
const SHARE: u32 = 50;
const COUNTED_AT_ONCE: u64 = 100_000;

#[derive(Default)]
pub(crate) struct Admission {
    is_outbox_full: AtomicBool,
    has_too_many_sagas: AtomicBool,
}

impl Admission {
    /// Only new work is refused. A cancel or a result helps to end what is open.
    pub fn check(&self, config: &Config, act: &Act) -> Result<(), Error> {
        let cause = match act {
            Act::Start(_) | Act::Update(_) if self.is_outbox_full.load(Ordering::Relaxed) => {
                format!(
                    "{} commits wait to be published (PAVANE_MAX_OUTBOX)",
                    config.max_outbox
                )
            }
            Act::Start(_) if self.has_too_many_sagas.load(Ordering::Relaxed) => {
                format!(
                    "{} sagas are open (PAVANE_MAX_OPEN_SAGAS)",
                    config.max_open_sagas
                )
            }
            _ => return Ok(()),
        };
        Err(Error::Busy {
            cause,
            retry_after: PERIOD,
        })
    }
}

pub(crate) async fn watch(shared: Arc<Shared>) {
    loop {
        let began = Instant::now();
        // If the store fails, so does any new work.
        let is_counted = count(&shared).await.is_ok();
        sleep(if is_counted {
            PERIOD.max(began.elapsed() * SHARE)
        } else {
            PERIOD
        })
        .await;
    }
}

async fn count(shared: &Shared) -> StoreResult<()> {
    let Admission {
        is_outbox_full,
        has_too_many_sagas,
    } = &shared.admission;
    let is_full = shared
        .database
        .read_session()
        .await?
        .has_unsent(shared.service.config.max_outbox)
        .await?;
    is_outbox_full.store(is_full, Ordering::Relaxed);
    has_too_many_sagas.store(
        has_open_sagas(shared, shared.service.config.max_open_sagas).await?,
        Ordering::Relaxed,
    );
    Ok(())
}

/// Whether at least this many sagas have been open for long enough to be listed.
async fn has_open_sagas(shared: &Shared, mut count: u64) -> StoreResult<bool> {
    let mut from = Key::all(Tag::Open);
    let until = from.prefix_end();
    while count > 0 {
        let page = count.min(COUNTED_AT_ONCE);
        let Some(last) = shared
            .database
            .read_session()
            .await?
            .nth_key(&from, &until, page - 1)
            .await?
        else {
            return Ok(false);
        };
        from = last.successor();
        count -= page;
    }
    Ok(true)
}
