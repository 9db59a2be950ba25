//! One simulated service: its disk, and replicas that are started again when they die.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Hazard;
use super::cluster::Cluster;
use super::probe::Probe;
use super::recovery::Recovery;
use super::world::Site;
use crate::ErrorKind;
use crate::replica::Backends;
use crate::store::Store;
use crate::tasks::journal::Identity;
use crate::testing::memory_bus::MemoryBus;
use crate::testing::memory_store::{Disk, MemoryStore};
use crate::{Config, Error, Service, ServiceBuilder};

/// One build of a service.
pub(crate) type Recipe = Arc<dyn Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync>;

pub(crate) struct Member {
    pub name: Name,
    pub disk: Arc<Disk>,
    pub slots: Mutex<Vec<Slot>>,
    /// The build that the next storm rolls out.
    pub next_build: Mutex<Option<Recipe>>,
    /// The test has stopped it.
    is_down: AtomicBool,
    /// Not a `watch` channel, which wakes its waiters in an order that no seed fixes.
    brought_up: Notify,
    pub recovery: Arc<Recovery>,
    has_run: AtomicBool,
    resume: Mutex<Option<String>>,
}

/// The place of one replica.
#[derive(Clone)]
pub(crate) struct Slot {
    /// The build that it starts next.
    pub build: Recipe,
    pub replica: Option<Replica>,
}

/// One life of a replica.
#[derive(Clone)]
pub(crate) struct Replica {
    pub service: Service,
    pub site: Arc<Site>,
    pub has_started: bool,
}

impl Replica {
    pub fn is_ready(&self) -> bool {
        let shared = &self.service.replica;
        self.has_started
            && !shared.lifecycle.killed.is_cancelled()
            && !shared.lifecycle.is_stopping()
    }
}

impl Member {
    pub fn new(cluster: &Arc<Cluster>, name: &str, build: Recipe) -> Self {
        let recovery = Arc::new(Recovery::new(name.into(), Arc::downgrade(cluster)));
        let observer = recovery.clone();
        let mut disk = Disk::new(format!("the disk of {name}"), cluster.has(Hazard::Overlap));
        disk.observer = Some(Box::new(move |tables| observer.observe(tables)));
        disk.shift.add(cluster.broker.shift.micros());
        Self {
            name: name.into(),
            disk: Arc::new(disk),
            slots: vec![
                Slot {
                    build,
                    replica: None
                };
                cluster.replicas
            ]
            .into(),
            next_build: Mutex::default(),
            is_down: false.into(),
            brought_up: Notify::new(),
            recovery,
            has_run: false.into(),
            resume: Mutex::default(),
        }
    }

    pub fn replicas(&self) -> Vec<Replica> {
        self.slots
            .lock()
            .iter()
            .filter_map(|slot| slot.replica.clone())
            .collect()
    }

    pub fn ready(&self) -> Vec<Service> {
        self.replicas()
            .into_iter()
            .filter(Replica::is_ready)
            .map(|replica| replica.service)
            .collect()
    }

    /// Whether all of its replicas are.
    pub fn is_ready(&self) -> bool {
        self.slots
            .lock()
            .iter()
            .all(|slot| slot.replica.as_ref().is_some_and(Replica::is_ready))
    }

    /// Whether it only has views, and so keeps no journal.
    pub fn is_passive(&self) -> bool {
        self.replicas()
            .iter()
            .any(|replica| replica.service.replica.service.is_passive)
    }

    pub fn kill(&self) {
        for replica in self.replicas() {
            replica.site.killed.cancel();
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    pub fn bring_up(&self) {
        self.is_down.store(false, Ordering::Relaxed);
        self.brought_up.notify_waiters();
    }

    pub fn stop(&self) {
        self.is_down.store(true, Ordering::Relaxed);
        self.kill();
    }

    /// Replaces all replicas at once.
    pub fn deploy(&self, build: Recipe) {
        for slot in self.slots.lock().iter_mut() {
            slot.build = build.clone();
        }
        self.kill();
        self.bring_up();
    }

    pub async fn keep_alive(self: Arc<Self>, cluster: Arc<Cluster>, slot: usize) {
        loop {
            let brought_up = self.brought_up.notified();
            if self.is_down() {
                brought_up.await;
                continue;
            }
            let was_lost = self.recovery.is_rebuilding();
            match self.live(&cluster, slot).await {
                Ok(()) | Err(Error::Stopped) => {}
                // The simulator consents to rebuilding a store that it has lost on purpose, and to no loss of data.
                Err(error) if was_lost && asks_only_to_rebuild(&error) => {
                    *self.resume.lock() = error.resume_code().map(String::from);
                }
                // A replica that had not seen the lost commits may commit before any other notices that they are gone.
                // Only a person can mend that, by having the store rebuilt.
                Err(error) if cluster.has(Hazard::Rewind) && is_fork(&error) => {
                    cluster.forks.fetch_add(1, Ordering::Relaxed);
                    self.lose_store(false);
                }
                Err(error) => return cluster.fail(format!("{} stopped: {error}", self.name)),
            }
            sleep(cluster.world.up_to(Duration::from_secs(2))).await;
        }
    }

    async fn live(&self, cluster: &Cluster, slot: usize) -> Result<(), Error> {
        let build = self.slots.lock()[slot].build.clone();
        let resume = self.resume.lock().clone();
        let (replica, starting) = self
            .launch(cluster, &build, self.disk.clone(), resume)
            .await?;
        self.slots.lock()[slot].replica = Some(replica.clone());
        match replica.site.killed.run_until_cancelled(starting).await {
            Some(Ok(())) => {
                self.slots.lock()[slot].replica = Some(Replica {
                    has_started: true,
                    ..replica.clone()
                })
            }
            Some(Err(error)) if !error.is_transient() => return Err(error),
            _ => {}
        }
        replica.service.stopped().await
    }

    /// Makes a replica on this disk, and returns it with the future that starts it.
    pub async fn launch(
        &self,
        cluster: &Cluster,
        build: &Recipe,
        disk: Arc<Disk>,
        resume: Option<String>,
    ) -> Result<
        (
            Replica,
            impl Future<Output = Result<(), Error>> + Send + use<>,
        ),
        Error,
    > {
        let config = Config {
            resume,
            ..cluster.config.lock().clone()
        };
        let builder = build(Service::builder(&self.name, config));
        let site = Arc::new(Site {
            world: cluster.world.clone(),
            killed: cluster.ended.child_token(),
        });
        let mut store: Arc<dyn Store> = match &builder.pool {
            Some(pool) => {
                let store = pool.open(&self.name, &builder.config, false).await?;
                let is_used = !store
                    .session()
                    .await?
                    .get(&[Identity::key().untyped()])
                    .await?
                    .is_empty();
                if !self.has_run.swap(true, Ordering::Relaxed) && is_used {
                    let problem = "its database holds an earlier run's sagas, which the test would find again";
                    return Err(Error::new(
                        ErrorKind::InvalidSetting,
                        format!("{problem}: give each test a fresh database"),
                    ));
                }
                store.clock_offset().add(cluster.broker.shift.micros());
                store
            }
            None => Arc::new(MemoryStore::new(disk, site.clone())),
        };
        let mut bus: Arc<dyn crate::bus::Bus> = Arc::new(MemoryBus {
            broker: cluster.broker.clone(),
            site: site.clone(),
            service: self.name.clone(),
        });
        if let Some(flaw) = cluster.flaw {
            store = flaw.plant_in_store(store);
            bus = flaw.plant_in_bus(bus);
        }
        let ground = Backends {
            store,
            bus,
            seed: cluster.world.below(u64::MAX),
            killed: site.killed.clone(),
        };
        let mut builder = builder;
        builder.flaw = cluster.flaw.and_then(super::Flaw::in_turn);
        builder.interceptor = Some(Arc::new(Probe::new(
            cluster.notes.clone(),
            &builder.registry,
        )));
        let (service, starting) = builder.assemble(ground)?;
        Ok((
            Replica {
                service,
                site,
                has_started: false,
            },
            starting,
        ))
    }
}

fn is_fork(refusal: &Error) -> bool {
    refusal.resume_code().is_some() && refusal.to_string().contains("it has unpublished commits")
}

fn asks_only_to_rebuild(refusal: &Error) -> bool {
    let account = refusal.to_string();
    refusal.resume_code().is_some()
        && account.contains("is empty")
        && !account.contains("cannot catch up in full")
}
