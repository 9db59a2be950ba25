//! Whether a replica makes progress, and if not, why.

use std::time::Duration;

use crate::Error;
use crate::shared::Shared;
use crate::tasks::election::LEASE;

/// A replica whose store has neither answered nor failed for this long is stuck, and a restart may help.
const STUCK: Duration = Duration::from_secs(120);

/// What a replica's probes should say.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Health {
    /// It accepts starts and updates. That takes only the store, so it stays ready while NATS is down.
    pub ready: bool,
    /// It is running, and a restart would cure nothing.
    pub live: bool,
    /// It is connected to NATS, so its sagas can move.
    pub connected: bool,
    /// What is wrong, if anything is. A replica that is ready may still have work on which it makes no progress.
    pub problem: Option<String>,
}

impl Shared {
    pub fn health(&self) -> Health {
        let standing = self.standing.lock();
        let (silence, beat_error) = match &standing.last_beat {
            Some((at, error)) => (at.elapsed(), error.as_ref()),
            None => (Duration::ZERO, None),
        };
        let why_unready = if let Some(error) = standing.failure.as_ref().or(beat_error) {
            Some(error.to_string())
        } else if self.stopping.is_cancelled() {
            Some("it is shutting down".into())
        } else if silence > LEASE {
            Some("the store does not answer".into())
        } else if standing.verified.is_none() {
            Some("the store is being compared with the stream".into())
        } else {
            None
        };
        drop(standing);

        let ready = why_unready.is_none();
        let connected = self.bus.is_connected();
        let mut problems = Vec::from_iter(why_unready);
        if connected {
            problems.extend(self.stalls.own());
        } else {
            // It explains all the others.
            problems.push("NATS cannot be reached".into());
        }
        let problem = (!problems.is_empty()).then(|| problems.join("; "));
        Health {
            ready,
            live: !self.killed.is_cancelled() && silence < STUCK,
            connected,
            problem,
        }
    }

    /// Takes note that a part of the service has failed. What only a person can put right stops the service.
    pub fn note_failure(&self, part: &str, error: &Error) {
        match error {
            Error::Recovery(_) => self.fail(error.clone()),
            _ => self.stalls.note_failure(part, error),
        }
    }
}
