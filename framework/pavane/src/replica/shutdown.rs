//! Drains a replica, and hands its lease on.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::Replica;
use crate::tasks::election::Intent;

/// How long each of the last steps of a shutdown may take. Another replica does what they leave.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(3);

impl Replica {
    pub(super) async fn shut_down_when_asked(self: Arc<Self>) {
        let lifecycle = &self.lifecycle;
        lifecycle.stopping.cancelled().await;
        if timeout(self.service.config.drain, lifecycle.until_work_is_done())
            .await
            .is_err()
        {
            tracing::warn!(
                service = %self.service.name,
                "work in flight is left for another replica to retry"
            );
        }
        if self.bus.is_connected() {
            let _ = timeout(LAST_STEP_TIMEOUT, self.durability.until_all_published()).await;
        }

        lifecycle.set_drained();
        // If this fails, the lease runs out by itself.
        let _ = timeout(LAST_STEP_TIMEOUT, self.heartbeat.send(Intent::Leave)).await;
        self.bus.flush().await;
        lifecycle.killed.cancel();
    }
}
