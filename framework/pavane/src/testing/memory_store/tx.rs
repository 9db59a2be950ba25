//! A transaction on a store in memory. It is either the only writer, as on SQLite, or locks rows,
//! as on PostgreSQL.

use std::time::Duration;

use async_trait::async_trait;
use pavane_protocol::Version;
use tokio::sync::OwnedMutexGuard;
use tokio::time::sleep;

use super::connection_lost;
use super::locks::{Holder, Lock};
use super::session::MemorySession;
use crate::store::{
    Changes, IfLocked, Key, Loaded, SHORT_LOCK_TIMEOUT, SavepointEnd, SavepointOutcome, Sql,
    StoreError, StoreResult, Tx, WaitLimit,
};
use crate::testing::environment::RandomFault;

/// How late a commit can take effect after its connection has broken.
const MAX_COMMIT_DELAY: Duration = Duration::from_millis(500);

pub(super) struct MemoryTx {
    session: MemorySession,
    /// The newest outbox row that the replica had seen when the transaction began.
    witness: Version,
    /// What has been written so far. The tables get it at the commit.
    changes: Vec<Changes>,
    guard: Guard,
}

/// What keeps other transactions from interfering.
enum Guard {
    OnlyWriter { _writer: OwnedMutexGuard<()> },
    Rows(Holder),
}

/// The keys that a load has locked.
#[derive(Default)]
struct Locked {
    existing: Vec<Key>,
    /// Absent keys, which are locked through a placeholder.
    reserved: Vec<Key>,
}

impl MemoryTx {
    pub async fn begin(session: MemorySession) -> StoreResult<Self> {
        session.send_request().await?;
        let disk = &session.store.disk;
        let guard = if disk.overlaps {
            Guard::Rows(disk.locks.begin())
        } else {
            Guard::OnlyWriter {
                _writer: disk.writer.clone().lock_owned().await,
            }
        };
        Ok(Self {
            witness: session.store.rewind_detector.witness(),
            session,
            changes: Vec::new(),
            guard,
        })
    }

    fn check_open(&self) -> StoreResult<()> {
        self.session.check_open()?;
        match &self.guard {
            Guard::Rows(holder) => holder.check(),
            Guard::OnlyWriter { .. } => Ok(()),
        }
    }

    /// Where transactions overlap, a statement takes time, in which others go on.
    async fn send_statement(&self) -> StoreResult<()> {
        if let Guard::Rows(_) = self.guard {
            self.session.store.process.environment.round_trip().await;
        }
        self.check_open()
    }

    fn exists(&self, lock: &Lock) -> bool {
        let tables = self.session.store.disk.tables.lock();
        match lock {
            Lock::Record(key) => tables.records.contains_key(key),
            Lock::OutboxRow(id) => tables.has_row(*id),
        }
    }

    /// Locks the records that exist among `keys`, and then those of the keys in `reserve` that are
    /// absent.
    async fn lock(&self, holder: &Holder, keys: &[Key], reserve: &[Key]) -> StoreResult<Locked> {
        let mut locked = Locked::default();

        // The statement does not see a record that is inserted while it waits.
        let visible = self.session.store.disk.tables.lock().get(keys);
        for record in visible {
            let lock = Lock::Record(record.key.clone());
            holder.acquire(lock.clone()).await?;
            if self.exists(&lock) {
                locked.existing.push(record.key);
            } else {
                holder.release(&lock);
            }
        }

        for key in reserve {
            if locked.existing.contains(key) {
                continue;
            }
            let lock = Lock::Record(key.clone());
            holder.acquire(lock.clone()).await?;
            if self.exists(&lock) {
                locked.existing.push(key.clone());
            } else {
                locked.reserved.push(key.clone());
            }
        }
        Ok(locked)
    }

    /// An insert waits for whoever has inserted the same key, and fails if they commit.
    async fn insert(&self, holder: &Holder, changes: &Changes) -> StoreResult<()> {
        let keys = changes
            .inserts
            .iter()
            .map(|record| &record.key)
            .chain(&changes.absent);
        let mut locks: Vec<Lock> = keys.cloned().map(Lock::Record).collect();
        locks.sort();
        locks.extend(changes.rows.iter().map(|row| Lock::OutboxRow(row.id)));

        for lock in locks {
            if !self.exists(&lock) {
                holder.acquire(lock.clone()).await?;
            }
            if self.exists(&lock) {
                return Err(StoreError::Conflict(
                    "a key that was inserted exists already".into(),
                ));
            }
        }
        Ok(())
    }

    fn apply(self) -> StoreResult<()> {
        self.check_open()?;
        self.session.store.disk.commit(self.changes);
        Ok(())
    }
}

#[async_trait]
impl Tx for MemoryTx {
    async fn load(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded> {
        self.send_statement().await?;
        let store = &self.session.store;
        let Guard::Rows(holder) = &self.guard else {
            return Ok(store.load(keys, self.witness));
        };

        let is_taken = |key: &Key| {
            let lock = Lock::Record(key.clone());
            self.exists(&lock) && holder.is_held_by_another(&lock)
        };
        if if_locked == IfLocked::Fail && keys.iter().any(is_taken) {
            return Err(StoreError::Conflict("a record is locked".into()));
        }

        let locked = self.lock(holder, keys, reserve).await?;
        let mut loaded = store.load(&locked.existing, self.witness);
        loaded.reserved = locked.reserved;
        Ok(loaded)
    }

    async fn shorten_lock_timeout(&mut self) -> StoreResult<()> {
        if let Guard::Rows(holder) = &mut self.guard {
            holder.lock_timeout = SHORT_LOCK_TIMEOUT;
        }
        Ok(())
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()> {
        self.send_statement().await?;
        if let Guard::Rows(holder) = &self.guard {
            self.insert(holder, &changes).await?;
        }
        self.changes.push(changes);
        Ok(())
    }

    async fn begin_savepoint(&mut self, _: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        Ok(None)
    }

    async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome> {
        Ok(match end {
            SavepointEnd::Keep => SavepointOutcome::Kept,
            SavepointEnd::RollBack => SavepointOutcome::RolledBack,
        })
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        let process = self.session.store.process.clone();
        self.session.send_request().await?;
        if process.environment.should_inject(RandomFault::CommitFails) {
            // The connection may also break while the server is still committing.
            if matches!(self.guard, Guard::Rows(_)) && process.environment.one_in(2) {
                let delay = process.environment.up_to(MAX_COMMIT_DELAY);
                tokio::spawn(async move {
                    sleep(delay).await;
                    self.apply()
                });
            }
            return Err(connection_lost());
        }

        self.apply()?;
        process.fault_point().await;
        if process.environment.should_inject(RandomFault::AnswerLost) {
            return Err(connection_lost());
        }
        Ok(())
    }
}
