//! The faults of a store in memory: it is lost, goes back in time, gets a rival, or has a wrong
//! clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Name;
use tokio::time::sleep;

use super::kind::STORE_LOSSES;
use super::{FIRST_INTERVAL, FaultInjector, FaultKind, MAX_OUTAGE};
use crate::Error;
use crate::testing::Flaw;
use crate::testing::cluster::{Backup, DAY, LostStore, SimulatedService};
use crate::testing::memory_store::Disk;
use crate::testing::process::Server;

/// How far a standby may be behind.
const MAX_STANDBY_LAG: Duration = Duration::from_secs(3);
/// How long a store's clock stays ahead.
const MAX_CLOCK_FAULT: Duration = Duration::from_secs(8);

impl FaultInjector<'_> {
    /// Loses stores and takes them back in time, one fault after another.
    pub(super) async fn lose_store_data(&self) {
        let mut backups = BTreeMap::new();
        if self.cluster.has(FaultKind::Backup) {
            for service in self.cluster.running_services() {
                backups.insert(service.name.clone(), service.back_up());
            }
        }

        let mut interval = FIRST_INTERVAL;
        while let Some((kind, service)) = self.next_fault(STORE_LOSSES, &mut interval).await {
            match kind {
                FaultKind::StoreLoss => service.lose_store(self.state_of_lost_stores()),
                _ if service.recovery.is_rebuilding() => {}
                FaultKind::Backup => restore_or_back_up(&service, &mut backups),
                FaultKind::Failover => service.fail_over_to(self.lagging_standby(&service).await),
                FaultKind::Rewind => {
                    service.rewind_to(self.lagging_standby(&service).await);
                }
                _ => unreachable!("{kind:?} is no loss of a store's data"),
            }
        }
    }

    /// If stores go back in this run, one may be lost before it has caught up again.
    fn state_of_lost_stores(&self) -> LostStore {
        let going_back = [FaultKind::Backup, FaultKind::Failover, FaultKind::Rewind];
        if going_back.iter().any(|&kind| self.cluster.has(kind)) {
            LostStore::MayBeBehind
        } else {
            LostStore::Current
        }
    }

    /// Copies the store and waits, so that the copy lacks the last commits. If the broker was out
    /// of reach meanwhile, those commits are in no journal either.
    async fn lagging_standby(&self, service: &SimulatedService) -> Backup {
        let standby = service.back_up();
        let lag = self.environment.up_to(MAX_STANDBY_LAG);
        if self.environment.one_in(2) {
            let outage = lag + self.environment.up_to(Duration::from_millis(100));
            self.cut_off(service, Server::Broker, outage);
        }

        sleep(lag).await;
        tracing::debug!(service = %service.name, ?lag, "its store goes back");
        standby
    }

    /// Starts a replica on an empty store or a copy, at another address. It must refuse to run.
    pub(super) async fn start_stray_store(&self, service: &SimulatedService) {
        if service.is_passive() || service.recovery.is_rebuilding() {
            return;
        }

        let address = format!("a stray disk of {}", service.name);
        let disk = Arc::new(Disk::new(address, self.cluster.has(FaultKind::Overlap)));
        disk.clock_offset.add(service.disk.clock_offset.micros());
        let description = if self.environment.one_in(2) {
            disk.replace(service.disk.tables.lock().clone());
            "a copy of its store"
        } else {
            "an empty store"
        };

        // A service that is cut off cannot tell the stray that it is running.
        if self.environment.one_in(2) {
            self.cut_off(service, Server::Broker, self.environment.up_to(MAX_OUTAGE));
        }
        self.require_refusal(service, disk, description).await;
    }

    /// Tries to start a stray store once or twice, as a process supervisor would after a refusal.
    async fn require_refusal(&self, service: &SimulatedService, disk: Arc<Disk>, stray: &str) {
        let name = &service.name;
        let build = service.build_in(0);
        let attempts = 1 + self.environment.below(2);

        let mut consent = None;
        for _ in 0..attempts {
            let new = service.new_replica(self.cluster, &build, disk.clone(), consent.clone());
            let Ok(new) = new.await else {
                return;
            };
            match new.replica.unless_killed(new.start).await {
                Some(Ok(())) => self
                    .cluster
                    .fail(format!("P8: {stray} was let run as {name}")),
                Some(Err(refusal @ Error::Recovery(_))) => {
                    if self.cluster.settings.flaw == Some(Flaw::NoConsent) {
                        consent = refusal.resume_code().map(String::from);
                    }
                }
                Some(Err(error)) if !error.is_transient() => self
                    .cluster
                    .fail(format!("{stray} could not start as {name}: {error}")),
                Some(Err(_)) | None => {}
            }
            new.replica.kill();
        }
    }

    pub(super) async fn put_clock_ahead(&self, service: &SimulatedService) {
        service.disk.server.lock().clock_error = 2 * DAY + self.environment.up_to(30 * DAY);
        sleep(self.environment.up_to(MAX_CLOCK_FAULT)).await;
        service.disk.server.lock().clock_error = Duration::ZERO;
    }
}

/// Puts the service's backup in place if it has one, and otherwise takes one for the next time.
fn restore_or_back_up(service: &SimulatedService, backups: &mut BTreeMap<Name, Backup>) {
    match backups.remove(&service.name) {
        Some(backup) => {
            service.kill_replicas();
            service.rewind_to(backup);
        }
        None => {
            backups.insert(service.name.clone(), service.back_up());
        }
    }
}
