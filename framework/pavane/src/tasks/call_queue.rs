//! Wakes one handler's queued jobs as room for their calls comes free.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Name;
use tokio::time::timeout;

use crate::handles::lifecycle::Lifecycle;
use crate::handles::turns::Turns;
use crate::turn::gate::Gates;
use crate::turn::{Input, JobUpdate};

/// A job whose record is locked keeps the others waiting for no longer than this.
const WAKE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct CallQueue {
    pub handler: Name,
    pub gates: Arc<Gates>,
    pub lifecycle: Arc<Lifecycle>,
    pub turns: Arc<Turns>,
}

impl CallQueue {
    pub async fn run(self) {
        let gate = self.gates.of(&self.handler);
        while !self.lifecycle.is_stopping() {
            let keys = gate.take_jobs_with_room();
            if keys.is_empty() {
                gate.changed().await;
                continue;
            }
            let inputs = keys
                .into_iter()
                .map(|key| Input::Job(key, JobUpdate::HasRoom));
            // A job that this fails to wake is found again by its due time.
            let _ = timeout(WAKE_TIMEOUT, self.turns.apply_all(inputs.collect())).await;
        }
    }
}
