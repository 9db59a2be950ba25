//! A store in memory. Its data is on a [`Disk`], which outlives the replicas, and each replica has
//! a [`MemoryStore`] through which its requests meet the faults of its process.

mod disk;
mod locks;
mod session;
mod tables;
mod tx;

use std::sync::Arc;

use async_trait::async_trait;
use pavane_protocol::{Timestamp, Version};
use tokio::time::Instant;

pub(super) use self::disk::Disk;
use self::session::MemorySession;
pub(super) use self::tables::Tables;
use super::process::{Process, Server};
use crate::store::{
    ANSWER_TIMEOUT, Clock, ClockOffset, Database, Key, Loaded, Location, OutboxObservation,
    RewindDetector, Session, Sql, Store, StoreError, StoreResult, Tx,
};

/// One replica's way to a disk.
#[derive(Clone)]
pub(super) struct MemoryStore {
    disk: Arc<Disk>,
    process: Arc<Process>,
    location: Arc<Location>,
    clock: Arc<Clock>,
    rewind_detector: Arc<RewindDetector>,
}

pub(super) fn connection_lost() -> StoreError {
    StoreError::Unavailable("the connection was lost".into())
}

/// Takes a request through the process's faults to its store, and fails if the request does not
/// arrive.
pub(super) async fn reach_store(process: &Process) -> StoreResult<()> {
    process.fault_point().await;

    let began = Instant::now();
    if process.can_reach(Server::Store).await {
        return Ok(());
    }
    // This stands in for the watchdog of a real connection.
    if began.elapsed() >= ANSWER_TIMEOUT {
        return Err(StoreError::TimedOut("the connection was lost".into()));
    }
    Err(connection_lost())
}

impl MemoryStore {
    pub fn new(disk: Arc<Disk>, process: Arc<Process>) -> Self {
        Self {
            location: Arc::new(disk.location()),
            disk,
            process,
            clock: Arc::default(),
            rewind_detector: Arc::default(),
        }
    }

    fn now(&self) -> Timestamp {
        let reading = self.process.environment.now() + self.disk.server.lock().clock_error;
        self.disk.clock_offset.apply(self.clock.check(reading))
    }

    /// Reads records along with the time and the epoch. `witness` is the newest outbox row that the
    /// replica had seen before the read began.
    fn load(&self, keys: &[Key], witness: Version) -> Loaded {
        let tables = self.disk.tables.lock();
        let last_row = tables.last_row();
        let observation = OutboxObservation {
            witness: Some(witness),
            nearest: tables.last_row_up_to(witness),
            last_row,
        };
        let epoch = self.disk.server.lock().epoch;

        Loaded {
            records: tables.get(keys),
            reserved: Vec::new(),
            now: self.now(),
            last_row,
            is_serial: !self.disk.overlaps,
            epoch: self.rewind_detector.judge(observation, epoch),
        }
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn database(&self) -> Option<Database> {
        None
    }

    fn clock_offset(&self) -> &ClockOffset {
        &self.disk.clock_offset
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn rewind_detector(&self) -> &RewindDetector {
        &self.rewind_detector
    }

    fn location(&self) -> Location {
        Location::clone(&self.location)
    }

    fn overlaps(&self) -> bool {
        self.disk.overlaps
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        Ok(Box::new(MemorySession::open(self.clone())))
    }

    async fn join<'c>(&self, _: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        Err(StoreError::Data(
            "this store is in memory: give the service a pool".into(),
        ))
    }
}

#[cfg(all(test, feature = "postgres"))]
mod tests {
    use super::*;
    use crate::store::suite::{overlapping_suite, suite};
    use crate::testing::environment::Environment;

    fn store_on(disk: Disk) -> MemoryStore {
        let process = Process::new(Environment::new(0), Default::default());
        MemoryStore::new(Arc::new(disk), process)
    }

    #[tokio::test]
    async fn in_memory() {
        suite(&store_on(Disk::default())).await.unwrap();
    }

    #[tokio::test]
    async fn in_memory_with_row_locks() {
        let store = store_on(Disk::new("here".into(), true));
        suite(&store).await.unwrap();
        overlapping_suite(&store).await.unwrap();
    }
}
