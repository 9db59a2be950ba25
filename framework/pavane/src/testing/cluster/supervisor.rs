//! Starts replicas, and starts them again when they die, as a process supervisor and an operator
//! would.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::{Cluster, Databases, LostStore, Recipe, Replica, SimulatedService};
use crate::bus::Bus;
use crate::replica::Backends;
use crate::store::Store;
use crate::testing::database::DatabaseLink;
use crate::testing::interceptor::HandlerInterceptor;
use crate::testing::memory_bus::MemoryBus;
use crate::testing::memory_store::{Disk, MemoryStore};
use crate::testing::process::Process;
use crate::testing::{FaultKind, Flaw, stored_keys};
use crate::{Config, Error, ErrorKind, Pool, Service};

const MAX_RESTART_DELAY: Duration = Duration::from_secs(2);

/// A replica that has been put together, and the future that starts it.
pub(in crate::testing) struct NewReplica {
    pub replica: Replica,
    pub start: BoxFuture<'static, Result<(), Error>>,
}

/// Keeps a replica running in one of the service's slots. A replica that stops by itself fails the
/// run.
pub(super) async fn keep_running(
    cluster: Arc<Cluster>,
    service: Arc<SimulatedService>,
    slot: usize,
) {
    loop {
        service.wait_while_stopped().await;

        let store_was_lost = service.recovery.is_rebuilding();
        match run_replica(&cluster, &service, slot).await {
            Ok(()) | Err(Error::Stopped) => {}
            // The simulator consents to the rebuild of a store that it has lost on purpose, and to
            // no loss of data.
            Err(refusal) if store_was_lost && asks_only_to_rebuild(&refusal) => {
                *service.consent.lock() = refusal.resume_code().map(String::from);
            }
            // A replica that had not seen the lost commits may commit before any other notices that
            // they are gone. Only a person can mend that, by having the store rebuilt.
            Err(refusal) if cluster.has(FaultKind::Rewind) && reports_fork(&refusal) => {
                cluster.forks.fetch_add(1, Ordering::Relaxed);
                service.lose_store(LostStore::MayBeBehind);
            }
            Err(error) => {
                cluster.fail(format!("{} stopped: {error}", service.name));
                return;
            }
        }

        sleep(cluster.environment.up_to(MAX_RESTART_DELAY)).await;
    }
}

/// Starts one replica in the slot, and returns once it has died.
async fn run_replica(
    cluster: &Cluster,
    service: &SimulatedService,
    slot: usize,
) -> Result<(), Error> {
    let build = service.build_in(slot);
    let consent = service.consent.lock().clone();
    let NewReplica { mut replica, start } = service
        .new_replica(cluster, &build, service.disk.clone(), consent)
        .await?;
    service.slots.lock()[slot].replica = Some(replica.clone());

    match replica.unless_killed(start).await {
        Some(Ok(())) => {
            replica.has_started = true;
            service.slots.lock()[slot].replica = Some(replica.clone());
        }
        Some(Err(error)) if !error.is_transient() => return Err(error),
        Some(Err(_)) | None => {}
    }
    replica.handle.stopped().await
}

// These two read the explanation as an operator would, so they also check that it says what has
// happened.

fn reports_fork(refusal: &Error) -> bool {
    refusal
        .consent_request()
        .is_some_and(|request| request.explanation.contains("it has unpublished commits"))
}

fn asks_only_to_rebuild(refusal: &Error) -> bool {
    refusal.consent_request().is_some_and(|request| {
        request.explanation.contains("is empty")
            && !request.explanation.contains("cannot catch up in full")
    })
}

impl SimulatedService {
    /// Puts a replica of a build together. Its store is on `disk`, unless the build gives it a
    /// pool.
    pub async fn new_replica(
        &self,
        cluster: &Cluster,
        build: &Recipe,
        disk: Arc<Disk>,
        consent: Option<String>,
    ) -> Result<NewReplica, Error> {
        let mut config = cluster.config.lock().clone();
        config.resume = consent;
        let mut builder = build(Service::builder(&self.name, config));
        let process = Process::new(cluster.environment.clone(), cluster.shutdown.child_token());

        let mut store: Arc<dyn Store> = match &builder.pool {
            Some(pool) => {
                let link = DatabaseLink {
                    store: self.open_database(cluster, pool, &builder.config).await?,
                    process: process.clone(),
                    disk,
                    pacer: cluster.pacer.clone(),
                };
                link.into_store()
            }
            None => Arc::new(MemoryStore::new(disk, process.clone())),
        };
        let mut bus: Arc<dyn Bus> = Arc::new(MemoryBus {
            broker: cluster.broker.clone(),
            process: process.clone(),
            service: self.name.clone(),
        });
        if let Some(flaw) = cluster.settings.flaw {
            store = flaw.plant_in_store(store);
            bus = flaw.plant_in_bus(bus);
        }

        let interceptor = HandlerInterceptor::new(cluster.handler_log.clone(), &builder.registry);
        builder.interceptor = Some(Arc::new(interceptor));
        // A simulated run is short, and should have repairs of many steps too.
        builder.repair_page_events = 16;
        builder.flaw = cluster.settings.flaw.and_then(Flaw::in_turn);
        let (handle, start) = builder.assemble(Backends {
            store,
            bus,
            seed: cluster.environment.below(u64::MAX),
            killed: process.killed.clone(),
        })?;

        let replica = Replica {
            handle,
            process,
            has_started: false,
        };
        Ok(NewReplica {
            replica,
            start: start.boxed(),
        })
    }

    /// Opens the service's store in a real database, which must be fresh when the service first
    /// starts.
    async fn open_database(
        &self,
        cluster: &Cluster,
        pool: &Pool,
        config: &Config,
    ) -> Result<Arc<dyn Store>, Error> {
        if cluster.settings.databases == Databases::InMemory {
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                "it has a real pool, which cannot run in virtual time: use \
                 `Harness::with_databases`, `Simulation::with_databases` or \
                  `Simulation::check_with_databases`",
            ));
        }

        let _request = cluster.pacer.begin_request();
        let store = pool.open(&self.name, config, false).await?;
        let identity = store
            .session()
            .await?
            .get(&[stored_keys::identity()])
            .await?;

        let is_first_start = self.real_store.lock().replace(store.clone()).is_none();
        if is_first_start && !identity.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                "its database holds an earlier run's sagas, which the test would find again: \
                 give each test a fresh database, and each seed of a simulation too",
            ));
        }
        Ok(store)
    }
}
