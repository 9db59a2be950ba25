//! The faults of the network: replicas lose their way to the store or the broker.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::{FIRST_INTERVAL, FaultInjector, FaultKind, MAX_OUTAGE};
use crate::testing::cluster::{Replica, SimulatedService};
use crate::testing::process::{Outage, Server};

/// This is ample time for another replica to take over, even one that could not publish during the
/// other faults.
const PARTITION: Duration = Duration::from_secs(120);
/// The leader must have given way only if the other faults had stopped by this far into the
/// partition.
const PARTITION_OVERLAP: Duration = Duration::from_secs(20);

impl FaultInjector<'_> {
    pub(super) async fn break_connections(&self, service: &SimulatedService) {
        let server = if self.environment.one_in(2) {
            Server::Store
        } else {
            Server::Broker
        };
        let duration = self.environment.up_to(MAX_OUTAGE);
        self.cut_off(service, server, duration);
        sleep(duration).await;
    }

    /// Keeps one of the service's replicas from a server, or all of them.
    pub(super) fn cut_off(&self, service: &SimulatedService, server: Server, duration: Duration) {
        let outage = self.outage(server, duration);
        let mut replicas = service.replicas();
        if self.environment.one_in(2) {
            replicas = self.environment.pick(replicas).into_iter().collect();
        }
        for replica in replicas {
            replica.process.begin_outage(outage);
        }
    }

    fn outage(&self, server: Server, duration: Duration) -> Outage {
        Outage {
            server,
            is_silent: self.environment.one_in(2),
            until: Instant::now() + duration,
        }
    }

    /// Keeps one leader from one of its servers for a long time, once in a storm.
    pub(super) async fn partition_leader(&self) {
        let has_followers = self.cluster.settings.replicas_per_service > 1;
        if !self.cluster.has(FaultKind::Partition) || !has_followers {
            return;
        }
        self.wait_up_to(FIRST_INTERVAL).await;
        if self.stop.is_cancelled() {
            return;
        }

        let Some(service) = self.cluster.random_running_service() else {
            return;
        };
        if service.is_passive() {
            return;
        }
        let Some(leader) = service.replicas().into_iter().find(Replica::is_leader) else {
            return;
        };

        let server = if self.environment.one_in(3) {
            Server::Store
        } else {
            Server::Broker
        };
        let outage = self.outage(server, PARTITION);
        self.environment.count_fault();
        leader.process.begin_outage(outage);

        let checks = self.check_partitioned_leader(&service, &leader, outage.until);
        leader.unless_killed(checks).await;
    }

    /// A leader that is cut off has to say so in its health, and to give up the lease.
    async fn check_partitioned_leader(
        &self,
        service: &SimulatedService,
        leader: &Replica,
        until: Instant,
    ) {
        sleep(PARTITION_OVERLAP).await;
        let other_faults_have_stopped = self.stop.is_cancelled();
        sleep_until(until - Duration::from_secs(1)).await;

        let name = &service.name;
        if leader.handle.health().problem.is_none() {
            self.cluster.fail(format!(
                "health: a replica of {name} is cut off, and names no problem"
            ));
        }
        if other_faults_have_stopped && leader.is_leader() && service.ready_replicas().len() > 1 {
            self.cluster.fail(format!(
                "lease: a leader of {name} that cannot publish has not given way"
            ));
        }
        sleep_until(until).await;
    }
}
