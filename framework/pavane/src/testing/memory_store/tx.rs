//! A transaction on a store in memory. It is either the only writer, as on SQLite, or locks rows, as on PostgreSQL.

use std::time::Duration;

use async_trait::async_trait;
use pavane_protocol::Version;
use tokio::sync::OwnedMutexGuard;
use tokio::time::sleep;

use super::locks::{Holder, Lock};
use super::{MemorySession, connection_lost};
use crate::store::Key;
use crate::store::Sql;
use crate::store::{
    Changes, IfLocked, Loaded, SHORT_LOCK_TIMEOUT, SavepointOutcome, StoreError, StoreResult, Tx,
    WaitLimit,
};
use crate::testing::world::Mishap;

pub(super) struct MemoryTx {
    session: MemorySession,
    witness: Version,
    changes: Vec<Changes>,
    guard: Guard,
}

enum Guard {
    OnlyWriter { _writer: OwnedMutexGuard<()> },
    Rows(Holder),
}

impl MemoryTx {
    pub async fn begin(session: MemorySession) -> StoreResult<Self> {
        session.reach().await?;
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
            self.session.store.site.world.round_trip().await;
        }
        self.check_open()
    }

    fn exists(&self, lock: &Lock) -> bool {
        let tables = self.session.store.disk.tables.lock();
        match lock {
            Lock::Record(key) => tables.records.contains_key(key),
            Lock::OutboxRow(id) => tables.log.contains_key(id),
        }
    }

    /// Returns the keys whose records were locked, and the absent ones that were reserved.
    async fn lock(
        &self,
        holder: &Holder,
        keys: &[Key],
        reserve: &[Key],
    ) -> StoreResult<(Vec<Key>, Vec<Key>)> {
        let mut found = Vec::new();
        let mut reserved = Vec::new();
        // The statement does not see a record that is inserted while it waits.
        let visible = self.session.store.disk.tables.lock().get(keys);
        for record in visible {
            let lock = Lock::Record(record.key.clone());
            holder.acquire(lock.clone()).await?;
            if self.exists(&lock) {
                found.push(record.key);
            } else {
                holder.release(&lock);
            }
        }
        let missing = Vec::from_iter(reserve.iter().filter(|key| !found.contains(key)));
        for key in missing {
            let lock = Lock::Record(key.clone());
            holder.acquire(lock.clone()).await?;
            if self.exists(&lock) {
                &mut found
            } else {
                &mut reserved
            }
            .push(key.clone());
        }
        Ok((found, reserved))
    }

    /// An insert waits for whoever has inserted the same key, and fails if they commit.
    async fn insert(&self, holder: &Holder, changes: &Changes) -> StoreResult<()> {
        let keys = changes
            .inserts
            .iter()
            .map(|record| &record.key)
            .chain(&changes.absent);
        let mut locks = Vec::from_iter(keys.cloned().map(Lock::Record));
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
            return Ok(store.select(&store.disk.tables.lock(), keys, self.witness));
        };
        let is_taken = |key: &Key| {
            let lock = Lock::Record(key.clone());
            self.exists(&lock) && holder.is_held_by_another(&lock)
        };
        if if_locked == IfLocked::Fail && keys.iter().any(is_taken) {
            return Err(StoreError::Conflict("a record is locked".into()));
        }
        let (found, reserved) = self.lock(holder, keys, reserve).await?;
        Ok(Loaded {
            reserved,
            ..store.select(&store.disk.tables.lock(), &found, self.witness)
        })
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

    async fn end_savepoint(
        &mut self,
        end: crate::store::SavepointEnd,
    ) -> StoreResult<SavepointOutcome> {
        let keep = end == crate::store::SavepointEnd::Keep;
        Ok(if keep {
            SavepointOutcome::Kept
        } else {
            SavepointOutcome::RolledBack
        })
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        let site = self.session.store.site.clone();
        self.session.reach().await?;
        if site.world.strikes(Mishap::CommitFails) {
            // The connection may also break while the server is still committing.
            if matches!(self.guard, Guard::Rows(_)) && site.world.one_in(2) {
                let delay = site.world.up_to(Duration::from_millis(500));
                tokio::spawn(async move {
                    sleep(delay).await;
                    self.apply()
                });
            }
            return Err(connection_lost());
        }
        self.apply()?;
        site.pass().await;
        if site.world.strikes(Mishap::AnswerLost) {
            Err(connection_lost())
        } else {
            Ok(())
        }
    }
}
