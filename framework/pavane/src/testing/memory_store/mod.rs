//! A store in memory, for the harness and the simulator.

mod locks;
mod tables;
mod tx;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use pavane_protocol::{Timestamp, Version};

use self::locks::{Lock, Locks};
pub(crate) use self::tables::Tables;
use self::tx::MemoryTx;
use crate::store::Database;
use crate::store::Key;
use crate::store::Sql;
use crate::store::{
    Changes, Clock, ClockOffset, Direction, DueRecord, Isolation, Loaded, Location, MarkedRow,
    OutboxObservation, OutboxRow, Record, RewindDetector, Schedule, Session, Store, StoreError,
    StoreResult, Tx,
};
use crate::testing::world::{Server, Site};

/// Is shown the tables after each commit.
type Observer = Box<dyn Fn(&Tables) + Send + Sync>;

/// A database server and its data.
#[derive(Default)]
pub(crate) struct Disk {
    pub tables: Mutex<Tables>,
    pub shift: ClockOffset,
    pub server: Mutex<ServerState>,
    pub observer: Option<Observer>,
    /// Whether transactions run side by side, under row locks. If not, each takes `writer`.
    overlaps: bool,
    locks: Arc<Locks>,
    writer: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
pub(crate) struct ServerState {
    address: String,
    epoch: i64,
    /// How far its clock is ahead. Unlike a [`ClockOffset`], a replica can notice this.
    pub clock_error: Duration,
    /// Rises each time that it drops its connections.
    restarts: u64,
}

impl Disk {
    pub fn new(address: String, overlaps: bool) -> Self {
        Self {
            server: ServerState {
                address,
                ..ServerState::default()
            }
            .into(),
            overlaps,
            ..Self::default()
        }
    }

    /// Puts other data in place, and returns what was there. No session outlasts that.
    pub fn replace(&self, tables: Tables) -> Tables {
        self.server.lock().restarts += 1;
        self.locks.clear();
        std::mem::replace(&mut self.tables.lock(), tables)
    }

    /// Returns the new epoch, by which replicas can tell that the server has restarted.
    pub fn begin_epoch(&self) -> i64 {
        let mut server = self.server.lock();
        server.epoch += 1;
        server.epoch
    }

    fn commit(&self, changes: Vec<Changes>) {
        let mut tables = self.tables.lock();
        for changes in changes {
            tables.apply(changes);
        }
        if let Some(observer) = &self.observer {
            observer(&tables);
        }
    }
}

/// One replica's way to a disk.
#[derive(Clone)]
pub(crate) struct MemoryStore {
    disk: Arc<Disk>,
    site: Arc<Site>,
    location: Arc<Location>,
    clock: Arc<Clock>,
    rewind_detector: Arc<RewindDetector>,
}

impl MemoryStore {
    pub fn new(disk: Arc<Disk>, site: Arc<Site>) -> Self {
        let location = {
            let ServerState { address, epoch, .. } = &*disk.server.lock();
            Location {
                address: address.clone(),
                fingerprint: format!("{address}/{epoch}"),
            }
        };
        Self {
            disk,
            site,
            location: location.into(),
            clock: Arc::default(),
            rewind_detector: Arc::default(),
        }
    }

    fn now(&self) -> Timestamp {
        let reading = self.site.world.elapsed() + self.disk.server.lock().clock_error;
        self.disk.shift.apply(self.clock.check(reading))
    }

    fn select(&self, tables: &Tables, keys: &[Key], witness: Version) -> Loaded {
        let last_row = tables.last_row();
        let nearest = tables
            .log
            .range(..=witness)
            .next_back()
            .map(|(id, _)| *id)
            .unwrap_or_default();
        let epoch = self.disk.server.lock().epoch;
        Loaded {
            records: tables.get(keys),
            reserved: Vec::new(),
            now: self.now(),
            last_row,
            is_serial: !self.disk.overlaps,
            epoch: self.rewind_detector.judge(
                OutboxObservation {
                    witness: Some(witness),
                    nearest,
                    last_row,
                },
                epoch,
            ),
        }
    }
}

#[derive(Clone)]
struct MemorySession {
    store: MemoryStore,
    /// The server's count when the session was opened.
    restarts: u64,
}

fn connection_lost() -> StoreError {
    StoreError::Unavailable("the connection was lost".into())
}

impl MemorySession {
    fn check_open(&self) -> StoreResult<()> {
        if self.store.disk.server.lock().restarts == self.restarts {
            Ok(())
        } else {
            Err(connection_lost())
        }
    }

    async fn reach(&self) -> StoreResult<()> {
        let site = &self.store.site;
        site.pass().await;

        let began = tokio::time::Instant::now();
        if site.is_through(Server::Store).await {
            return self.check_open();
        }
        // This stands in for the watchdog of a real connection.
        if began.elapsed() >= crate::store::ANSWER_TIMEOUT {
            return Err(StoreError::TimedOut("the connection was lost".into()));
        }
        Err(connection_lost())
    }

    async fn read<T>(&self, read: impl FnOnce(&mut Tables) -> T) -> StoreResult<T> {
        self.reach().await?;
        Ok(read(&mut self.store.disk.tables.lock()))
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn database(&self) -> Option<Database> {
        None
    }

    fn clock_offset(&self) -> &ClockOffset {
        &self.disk.shift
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
        Ok(Box::new(MemorySession {
            store: self.clone(),
            restarts: self.disk.server.lock().restarts,
        }))
    }

    async fn join<'c>(&self, _: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        Err(StoreError::Data(
            "this store is in memory: give the service a pool".into(),
        ))
    }
}

#[async_trait]
impl Session for MemorySession {
    async fn begin_at<'s>(&'s mut self, _: Isolation) -> StoreResult<Box<dyn Tx + 's>> {
        Ok(Box::new(MemoryTx::begin(self.clone()).await?))
    }

    async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        self.read(|tables| {
            self.store
                .select(tables, keys, self.store.rewind_detector.witness())
        })
        .await
    }

    async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        self.read(|tables| tables.get(keys)).await
    }

    async fn scan(&mut self, from: &Key, until: &Key, limit: usize) -> StoreResult<Vec<Record>> {
        self.read(|tables| {
            tables
                .records
                .range(from..)
                .take_while(|(key, _)| *key < until)
                .take(limit)
                .map(|(_, record)| record.clone())
                .collect()
        })
        .await
    }

    async fn nth_key(&mut self, from: &Key, until: &Key, count: u64) -> StoreResult<Option<Key>> {
        self.read(|tables| {
            tables
                .records
                .range(from..until)
                .nth(count as usize)
                .map(|(key, _)| key.clone())
        })
        .await
    }

    async fn has_unsent(&mut self, count: u64) -> StoreResult<bool> {
        self.read(|tables| tables.unsent.len() as u64 >= count)
            .await
    }

    async fn due(&mut self, limit: usize) -> StoreResult<Schedule> {
        self.read(|tables| Schedule {
            now: self.store.now(),
            records: tables
                .due
                .iter()
                .take(limit)
                .map(|(due, key)| DueRecord {
                    key: key.clone(),
                    due: *due,
                })
                .collect(),
        })
        .await
    }

    async fn unsent(&mut self, skip: &[Version], limit: usize) -> StoreResult<Vec<OutboxRow>> {
        self.read(|tables| {
            tables
                .unsent
                .iter()
                .filter(|id| !skip.contains(id))
                .take(limit)
                .filter_map(|id| tables.row(id))
                .collect()
        })
        .await
    }

    async fn unsent_range(&mut self) -> StoreResult<Option<std::ops::RangeInclusive<Version>>> {
        self.read(|tables| Some(*tables.unsent.first()?..=*tables.unsent.last()?))
            .await
    }

    async fn sent_range(
        &mut self,
        sequence: u64,
    ) -> StoreResult<Option<std::ops::RangeInclusive<Version>>> {
        self.read(|tables| {
            let ids = tables
                .log
                .iter()
                .filter(|(_, (sent, _))| *sent > sequence)
                .map(|(id, _)| *id);
            Some(ids.clone().min()?..=ids.max()?)
        })
        .await
    }

    async fn sent_after(
        &mut self,
        sequence: u64,
        ids: std::ops::RangeInclusive<Version>,
        direction: Direction,
        limit: usize,
    ) -> StoreResult<Vec<MarkedRow>> {
        self.read(|tables| {
            let marked = tables
                .log
                .iter()
                .filter(|(id, (sent, _))| *sent > sequence && ids.contains(id));
            let rows = marked.filter_map(|(id, (sent, _))| {
                Some(MarkedRow {
                    row: tables.row(id)?,
                    sequence: *sent,
                })
            });
            match direction {
                Direction::OldestFirst => rows.take(limit).collect(),
                Direction::NewestFirst => rows.rev().take(limit).collect(),
            }
        })
        .await
    }

    async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>> {
        self.read(|tables| ids.iter().filter_map(|id| tables.row(id)).collect())
            .await
    }

    async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>> {
        self.read(|tables| {
            BTreeSet::from_iter(ids.iter().copied().filter(|id| tables.log.contains_key(id)))
                .into_iter()
                .collect()
        })
        .await
    }

    async fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> StoreResult<u64> {
        self.read(|tables| {
            let before = before.min(tables.last_row());
            tables
                .log
                .extract_if(..before, |_, (sent, _)| (1..=sequence).contains(sent))
                .take(limit)
                .count() as u64
        })
        .await
    }

    async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool> {
        if self.store.disk.overlaps {
            self.store
                .disk
                .locks
                .begin()
                .acquire(Lock::OutboxRow(row.id))
                .await?;
        }
        self.read(|tables| tables.row(&row.id).as_ref() == Some(row))
            .await
    }
}

#[cfg(all(test, feature = "postgres"))]
mod tests {
    use super::*;
    use crate::store::suite::{overlapping_suite, suite};
    use crate::testing::world::World;

    #[tokio::test]
    async fn in_memory() {
        let site = Arc::new(Site {
            world: World::new(0, None),
            killed: Default::default(),
        });
        suite(&MemoryStore::new(Arc::default(), site))
            .await
            .unwrap();
    }

    #[tokio::test]
    async fn in_memory_with_row_locks() {
        let site = Arc::new(Site {
            world: World::new(0, None),
            killed: Default::default(),
        });
        let store = Arc::new(MemoryStore::new(
            Arc::new(Disk::new("here".into(), true)),
            site,
        ));
        suite(&*store).await.unwrap();
        overlapping_suite(&*store).await.unwrap();
    }
}
