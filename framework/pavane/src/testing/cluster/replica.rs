//! A simulated replica, and all that the simulator needs to know of the runtime's insides.

use std::sync::Arc;

use crate::Service;
use crate::handler::registry::Registry;
use crate::handles::database::Database;
use crate::store::Store;
use crate::testing::process::Process;

/// A replica from its start to its death.
#[derive(Clone)]
pub(in crate::testing) struct Replica {
    /// The handle that a user would have.
    pub handle: Service,
    pub process: Arc<Process>,
    pub has_started: bool,
}

impl Replica {
    pub fn is_ready(&self) -> bool {
        self.has_started
            && !self.process.killed.is_cancelled()
            && !self.handle.replica.lifecycle.is_stopping()
    }

    pub fn kill(&self) {
        self.process.killed.cancel();
    }

    /// Tells the replica to finish its work and stop, as SIGTERM does.
    pub fn begin_drain(&self) {
        self.handle.replica.lifecycle.stopping.cancel();
    }

    /// Runs `work`, and returns `None` if the replica dies first.
    pub async fn unless_killed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.process.killed.run_until_cancelled(work).await
    }

    pub fn registry(&self) -> &Registry {
        &self.handle.replica.service.registry
    }

    pub fn serves(&self, handler: &str) -> bool {
        self.registry().handlers.contains_key(handler)
    }

    /// Whether it only has views, and so keeps no journal.
    pub fn is_passive(&self) -> bool {
        self.handle.replica.service.is_passive
    }

    pub fn is_leader(&self) -> bool {
        self.handle.replica.membership.lease_end().is_some()
    }

    /// Whether it is handling a batch of events, or making an outside call.
    pub fn has_work_in_flight(&self) -> bool {
        // Each consumer has one task that is always there. A passive service has no consumer on the
        // event stream.
        let parts = &self.handle.replica;
        let consumers = usize::from(!self.is_passive()) + parts.service.foreign.len();
        parts.lifecycle.work_in_flight() > consumers
    }

    pub fn database(&self) -> &Database {
        &self.handle.replica.database
    }

    pub fn store(&self) -> &dyn Store {
        &*self.database().store
    }

    pub fn wake_scheduler(&self) {
        self.handle.replica.timers.wake();
    }
}
