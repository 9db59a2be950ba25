//! The faults that the simulator brings about from outside the replicas: losses of data, outages,
//! restarts and the doings of people. All but a partition are over within seconds.
//!
//! The random faults of single requests are not here, but in [`Process`](super::process::Process).

pub(super) mod after_scenario;
mod kind;
mod network;
mod operators;
mod stores;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::kind::BROKER_LOSSES;
pub use self::kind::FaultKind;
use super::Harness;
use super::cluster::{Cluster, SimulatedService};
use super::environment::Environment;

/// The longest wait for the first fault of a kind. The wait then triples each time, up to
/// `MAX_INTERVAL`.
const FIRST_INTERVAL: Duration = Duration::from_millis(300);
const MAX_INTERVAL: Duration = Duration::from_secs(20);
/// This outlasts a lease, a claim, and the wait for a silent connection.
const MAX_OUTAGE: Duration = Duration::from_secs(12);

/// Injects the run's kinds of fault during one storm.
pub(super) struct FaultInjector<'a> {
    harness: &'a Harness,
    cluster: &'a Cluster,
    environment: &'a Environment,
    /// No fault begins once this is cancelled.
    stop: &'a CancellationToken,
}

impl<'a> FaultInjector<'a> {
    pub fn new(harness: &'a Harness, stop: &'a CancellationToken) -> Self {
        Self {
            harness,
            cluster: &harness.cluster,
            environment: &harness.cluster.environment,
            stop,
        }
    }

    /// Returns once it has been told to stop, and each fault that had begun is over.
    pub async fn run(&self) {
        let services = self.cluster.running_services();
        let deploys = services
            .iter()
            .map(|service| self.deploy_next_build(service));
        tokio::join!(
            biased;
            self.repeat(BROKER_LOSSES),
            self.lose_store_data(),
            self.repeat(&[FaultKind::FullStream]),
            self.repeat(&[FaultKind::Followers]),
            self.repeat(&[FaultKind::Strays]),
            self.repeat(&[FaultKind::Outages]),
            self.partition_leader(),
            self.repeat(&[FaultKind::ClockAhead]),
            self.repeat(&[FaultKind::Restarts]),
            self.repeat(&[FaultKind::Meddling]),
            join_all(deploys),
        );
    }

    /// Injects faults of these kinds one after another, as far as the run has them.
    async fn repeat(&self, kinds: &[FaultKind]) {
        let mut interval = FIRST_INTERVAL;
        while let Some((kind, service)) = self.next_fault(kinds, &mut interval).await {
            // Boxed, because a debug build would keep room for each kind's future in each loop, on
            // a test's small stack.
            Box::pin(self.inject(kind, &service)).await;
        }
    }

    /// Waits until it is time for one of these kinds of fault, and chooses the service that it
    /// hits. It returns `None` if the run has none of the kinds, or the storm is over.
    async fn next_fault(
        &self,
        kinds: &[FaultKind],
        interval: &mut Duration,
    ) -> Option<(FaultKind, Arc<SimulatedService>)> {
        let enabled = kinds.iter().filter(|&&kind| self.cluster.has(kind));
        let kind = *self.environment.pick(enabled)?;

        self.wait_up_to(*interval).await;
        if self.stop.is_cancelled() {
            return None;
        }
        *interval = (*interval * 3).min(MAX_INTERVAL);

        let service = self.cluster.random_running_service()?;
        self.environment.count_fault();
        tracing::debug!(service = %service.name, ?kind, "a fault is injected");
        Some((kind, service))
    }

    /// Waits for a random time, or until the storm is over.
    async fn wait_up_to(&self, max: Duration) {
        let _ = timeout(self.environment.up_to(max), self.stop.cancelled()).await;
    }

    async fn inject(&self, kind: FaultKind, service: &SimulatedService) {
        let broker = &self.cluster.broker;
        match kind {
            FaultKind::BrokerLoss => broker.lose_data(),
            FaultKind::Purge => broker.purge(),
            FaultKind::Damage => broker.damage(),
            FaultKind::Followers => broker.hold_back_followers(),
            FaultKind::FullStream => self.fill_stream().await,
            FaultKind::Strays => self.start_stray_store(service).await,
            FaultKind::Outages => self.break_connections(service).await,
            FaultKind::ClockAhead => self.put_clock_ahead(service).await,
            FaultKind::Restarts => self.restart_each_replica(service, None).await,
            FaultKind::Meddling => self.make_harmless_requests(service).await,
            _ => unreachable!("{kind:?} has a loop of its own"),
        }

        // A follower that is behind does most harm just when the auditors look for what was lost.
        if BROKER_LOSSES.contains(&kind) && self.cluster.has(FaultKind::Followers) {
            broker.hold_back_followers();
        }
    }

    async fn fill_stream(&self) {
        self.cluster.broker.state.lock().is_full = true;
        sleep(self.environment.up_to(MAX_OUTAGE)).await;
        self.cluster.broker.state.lock().is_full = false;
    }
}
