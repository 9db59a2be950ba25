//! One simulated service: its store, its builds, and the slots in which its replicas run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::sync::Notify;

use super::recovery::RecoveryMonitor;
use super::{Cluster, Replica};
use crate::ServiceBuilder;
use crate::record::key::{Key, Tag};
use crate::store::{Record, Store};
use crate::testing::FaultKind;
use crate::testing::database::Pacer;
use crate::testing::memory_store::Disk;

/// One build of a service: it adds the handlers and settings to each replica that starts.
pub(in crate::testing) type Recipe = Arc<dyn Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync>;

pub(in crate::testing) struct SimulatedService {
    pub name: Name,
    /// Its store in memory. A service on a real database uses only the disk's clock offset.
    pub disk: Arc<Disk>,
    /// Its store on a real database, with no faults in the way. It is `None` for a store in memory.
    pub(super) real_store: Mutex<Option<Arc<dyn Store>>>,
    pub(super) slots: Mutex<Vec<Slot>>,
    /// The build that the next storm rolls out.
    pub next_build: Mutex<Option<Recipe>>,
    /// The test has stopped it.
    is_stopped: AtomicBool,
    /// This is not a `watch` channel, because that wakes its waiters in an order that no seed
    /// fixes.
    restarted: Notify,
    pub recovery: Arc<RecoveryMonitor>,
    /// The code of the consent that its replicas start with.
    pub(super) consent: Mutex<Option<String>>,
    pacer: Arc<Pacer>,
}

/// The place of one replica. When the replica dies, another starts in its slot.
#[derive(Clone)]
pub(super) struct Slot {
    /// The build that starts here next.
    pub build: Recipe,
    /// The replica that was last started here. It may be dead.
    pub replica: Option<Replica>,
}

impl SimulatedService {
    pub(super) fn new(cluster: &Arc<Cluster>, name: &str, build: Recipe) -> Self {
        let recovery = Arc::new(RecoveryMonitor::new(name.into(), Arc::downgrade(cluster)));

        let monitor = recovery.clone();
        let address = format!("the disk of {name}");
        let mut disk = Disk::new(address, cluster.has(FaultKind::Overlap));
        disk.observer = Some(Box::new(move |tables| monitor.after_commit(tables)));
        disk.clock_offset.add(cluster.broker.clock_offset.micros());

        let empty_slot = Slot {
            build,
            replica: None,
        };
        Self {
            name: name.into(),
            disk: Arc::new(disk),
            real_store: Mutex::default(),
            slots: Mutex::new(vec![empty_slot; cluster.settings.replicas_per_service]),
            next_build: Mutex::default(),
            is_stopped: AtomicBool::new(false),
            restarted: Notify::new(),
            recovery,
            consent: Mutex::default(),
            pacer: cluster.pacer.clone(),
        }
    }

    /// The latest replica of each slot, dead or alive.
    pub fn replicas(&self) -> Vec<Replica> {
        let slots = self.slots.lock();
        slots
            .iter()
            .filter_map(|slot| slot.replica.clone())
            .collect()
    }

    pub fn replica_in(&self, slot: usize) -> Option<Replica> {
        self.slots.lock()[slot].replica.clone()
    }

    pub fn ready_replicas(&self) -> Vec<Replica> {
        let mut replicas = self.replicas();
        replicas.retain(Replica::is_ready);
        replicas
    }

    pub fn are_all_replicas_ready(&self) -> bool {
        let slots = self.slots.lock();
        slots
            .iter()
            .all(|slot| slot.replica.as_ref().is_some_and(Replica::is_ready))
    }

    /// Whether it only has views, and so keeps no journal.
    pub fn is_passive(&self) -> bool {
        self.replicas().iter().any(Replica::is_passive)
    }

    /// Whether one of its latest replicas has this handler.
    pub fn serves(&self, handler: &str) -> bool {
        self.replicas()
            .iter()
            .any(|replica| replica.serves(handler))
    }

    /// The build that starts next in this slot.
    pub fn build_in(&self, slot: usize) -> Recipe {
        self.slots.lock()[slot].build.clone()
    }

    pub fn set_build_in(&self, slot: usize, build: Recipe) {
        self.slots.lock()[slot].build = build;
    }

    /// Replaces all replicas at once with those of another build.
    pub fn deploy(&self, build: Recipe) {
        for slot in self.slots.lock().iter_mut() {
            slot.build = build.clone();
        }
        self.kill_replicas();
        self.restart();
    }

    /// Kills its replicas. Others start in their slots, unless the service is stopped.
    pub fn kill_replicas(&self) {
        for replica in self.replicas() {
            replica.kill();
        }
    }

    /// Kills its replicas, and starts no others until [`Self::restart`].
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.kill_replicas();
    }

    pub fn restart(&self) {
        self.is_stopped.store(false, Ordering::Relaxed);
        self.restarted.notify_waiters();
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    pub(super) async fn wait_while_stopped(&self) {
        loop {
            let restarted = self.restarted.notified();
            if !self.is_stopped() {
                return;
            }
            restarted.await;
        }
    }

    /// Reads a record past every fault, whether or not a replica is running.
    pub async fn read_record(&self, key: &Key) -> Option<Record> {
        self.first_record(key, &key.successor()).await
    }

    /// Whether its store holds any record of this kind.
    pub async fn has_record(&self, tag: Tag) -> bool {
        let prefix = Key::all(tag);
        let first = self.first_record(&prefix, &prefix.prefix_end()).await;
        first.is_some()
    }

    /// The first record from `from` up to but not including `until`.
    async fn first_record(&self, from: &Key, until: &Key) -> Option<Record> {
        let real_store = self.real_store.lock().clone();
        let Some(store) = real_store else {
            let tables = self.disk.tables.lock();
            return tables.between(from, until).next().cloned();
        };

        let _request = self.pacer.begin_request();
        let found = async { store.session().await?.scan(from, until, 1).await };
        match found.await {
            Ok(mut records) => records.pop(),
            Err(error) => panic!("the database of `{}` cannot be read: {error}", self.name),
        }
    }
}
