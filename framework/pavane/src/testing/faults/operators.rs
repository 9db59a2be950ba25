//! What people do to a running service: restarts, deploys, and requests that must change nothing.

use std::time::Duration;

use pavane_protocol::{Action, Name, RunId, Target};

use super::FaultInjector;
use crate::testing::cluster::{Recipe, SimulatedService};

impl FaultInjector<'_> {
    /// Drains or kills each replica in turn. With a `build`, that is what starts in its place.
    pub(super) async fn restart_each_replica(
        &self,
        service: &SimulatedService,
        build: Option<&Recipe>,
    ) {
        for slot in 0..self.cluster.settings.replicas_per_service {
            if let Some(build) = build {
                service.set_build_in(slot, build.clone());
            }
            let Some(replica) = service.replica_in(slot) else {
                continue;
            };

            if self.environment.one_in(4) {
                replica.kill();
            }
            replica.begin_drain();
            replica.process.killed.cancelled().await;
            self.wait_up_to(Duration::from_secs(4)).await;
        }
    }

    /// Rolls out the service's next build, if it has one. It may roll it back and out again several
    /// times.
    pub(super) async fn deploy_next_build(&self, service: &SimulatedService) {
        let Some(new) = service.next_build.lock().clone() else {
            return;
        };
        let old = service.build_in(0);
        self.wait_up_to(Duration::from_secs(2)).await;
        self.restart_each_replica(service, Some(&new)).await;

        loop {
            self.wait_up_to(Duration::from_secs(4)).await;
            if self.stop.is_cancelled() || self.environment.one_in(3) {
                break;
            }
            self.environment.count_fault();
            self.restart_each_replica(service, Some(&old)).await;
            self.wait_up_to(Duration::from_secs(6)).await;
            self.restart_each_replica(service, Some(&new)).await;
        }
        *service.next_build.lock() = None;
    }

    /// Retries or replays a step, and cancels a mistyped id. Neither may change what any saga comes
    /// to.
    pub(super) async fn make_harmless_requests(&self, service: &SimulatedService) {
        let Some(replica) = self.environment.pick(service.ready_replicas()) else {
            return;
        };
        if service.is_passive() {
            return;
        }

        let participants = replica.registry().participants.values().flatten();
        let steps = participants.filter(|handler| !handler.step.is_empty());
        if let Some(step) = self.environment.pick(steps) {
            let action = self.retry_or_replay(step.name.clone());
            let command = self.harness.new_command(&service.name, action);
            self.cluster.broker.store_event(&command);
        }

        if let Some(saga) = self.environment.pick(replica.registry().owned.values()) {
            let id = format!("mistyped-{:x}", self.environment.below(u64::MAX));
            self.harness.try_cancel(&replica, saga, &id).await;
        }
    }

    fn retry_or_replay(&self, handler: Name) -> Action {
        match self.latest_run() {
            Some(run) if self.environment.one_in(2) => Action::Retry(Target::Step(run, handler)),
            _ => Action::Replay {
                handler,
                from: 1,
                saga: None,
            },
        }
    }

    /// The saga that has most recently had an event.
    fn latest_run(&self) -> Option<RunId> {
        let state = self.cluster.broker.state.lock();
        let mut newest_first = state.history.iter().rev();
        let saga = newest_first.find_map(|event| event.saga.as_ref())?;
        Some(saga.run)
    }
}
