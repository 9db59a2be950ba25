//! Whether a replica makes progress, and if not, why.

use std::time::Duration;

use crate::handles::membership::LEASE;
use crate::shared::Shared;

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
        let (silence, beat_error) = match self.membership.last_heartbeat() {
            Some(heartbeat) => (heartbeat.at.elapsed(), heartbeat.error),
            None => (Duration::ZERO, None),
        };
        let why_unready = if let Some(error) = self.lifecycle.failure().or(beat_error) {
            Some(error.to_string())
        } else if self.lifecycle.is_stopping() {
            Some("it is shutting down".into())
        } else if silence > LEASE {
            Some("the store does not answer".into())
        } else if !self.database.verification.is_verified() {
            Some("the store is being compared with the stream".into())
        } else {
            None
        };

        let ready = why_unready.is_none();
        let connected = self.bus.is_connected();
        let mut problems = Vec::from_iter(why_unready);
        if connected {
            problems.extend(self.lifecycle.stalls.own());
        } else {
            // It explains all the others.
            problems.push("NATS cannot be reached".into());
        }
        let problem = (!problems.is_empty()).then(|| problems.join("; "));
        Health {
            ready,
            live: !self.lifecycle.killed.is_cancelled() && silence < STUCK,
            connected,
            problem,
        }
    }
}
