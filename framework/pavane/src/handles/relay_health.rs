//! Whether this replica is able to publish.

use std::sync::Arc;

use super::lifecycle::Lifecycle;
use super::supervisor::Supervisor;

/// What health calls the relay, and the part of it that sends refused events again.
const RELAY: &str = "relay";
const PUBLISHER: &str = "publisher";

/// The relay and the publisher report their failures here. The heartbeat reads it, so that a leader
/// which cannot publish asks another replica to take over.
#[derive(Clone)]
pub(crate) struct RelayHealth(Arc<Lifecycle>);

impl RelayHealth {
    pub fn new(lifecycle: Arc<Lifecycle>) -> Self {
        Self(lifecycle)
    }

    pub fn relay_supervisor(&self) -> Supervisor {
        self.0.supervisor(RELAY)
    }

    pub fn publisher_supervisor(&self) -> Supervisor {
        self.0.supervisor(PUBLISHER)
    }

    /// Whether the relay or the publisher has been failing for some time.
    pub fn has_stalled(&self) -> bool {
        self.0.stalls.has_stalled(RELAY) || self.0.stalls.has_stalled(PUBLISHER)
    }
}
