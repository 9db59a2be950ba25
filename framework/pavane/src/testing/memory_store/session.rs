//! One connection to a store in memory, and the reads that it can make outside a transaction.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use async_trait::async_trait;
use parking_lot::MutexGuard;
use pavane_protocol::Version;

use super::locks::Lock;
use super::tx::MemoryTx;
use super::{MemoryStore, Tables, connection_lost, reach_store};
use crate::store::{
    Direction, DueRecord, Isolation, Key, Loaded, MarkedRow, OutboxRow, Record, Schedule, Session,
    StoreResult, Tx,
};

#[derive(Clone)]
pub(super) struct MemorySession {
    pub store: MemoryStore,
    /// How often the server had restarted when the session was opened. One more restart ends the
    /// session.
    server_restarts: u64,
}

impl MemorySession {
    pub fn open(store: MemoryStore) -> Self {
        let server_restarts = store.disk.server.lock().restarts;
        Self {
            store,
            server_restarts,
        }
    }

    pub fn check_open(&self) -> StoreResult<()> {
        if self.store.disk.server.lock().restarts != self.server_restarts {
            return Err(connection_lost());
        }
        Ok(())
    }

    /// Takes a request to the server, and fails if it does not arrive.
    pub async fn send_request(&self) -> StoreResult<()> {
        reach_store(&self.store.process).await?;
        self.check_open()
    }

    /// The tables, once a request has reached the server.
    async fn tables(&self) -> StoreResult<MutexGuard<'_, Tables>> {
        self.send_request().await?;
        Ok(self.store.disk.tables.lock())
    }
}

#[async_trait]
impl Session for MemorySession {
    async fn begin_at<'s>(&'s mut self, _: Isolation) -> StoreResult<Box<dyn Tx + 's>> {
        Ok(Box::new(MemoryTx::begin(self.clone()).await?))
    }

    async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        self.send_request().await?;
        Ok(self.store.load(keys, self.store.rewind_detector.witness()))
    }

    async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        Ok(self.tables().await?.get(keys))
    }

    async fn scan(&mut self, from: &Key, until: &Key, limit: usize) -> StoreResult<Vec<Record>> {
        let tables = self.tables().await?;
        Ok(tables.between(from, until).take(limit).cloned().collect())
    }

    async fn nth_key(&mut self, from: &Key, until: &Key, count: u64) -> StoreResult<Option<Key>> {
        let tables = self.tables().await?;
        let record = tables.between(from, until).nth(count as usize);
        Ok(record.map(|record| record.key.clone()))
    }

    async fn has_unsent(&mut self, count: u64) -> StoreResult<bool> {
        Ok(self.tables().await?.unsent.len() as u64 >= count)
    }

    async fn due(&mut self, limit: usize) -> StoreResult<Schedule> {
        let tables = self.tables().await?;
        let records = tables.due.iter().take(limit).map(|(due, key)| DueRecord {
            key: key.clone(),
            due: *due,
        });
        Ok(Schedule {
            now: self.store.now(),
            records: records.collect(),
        })
    }

    async fn unsent(&mut self, skip: &[Version], limit: usize) -> StoreResult<Vec<OutboxRow>> {
        let tables = self.tables().await?;
        let rows = tables.unsent_rows().filter(|row| !skip.contains(&row.id));
        Ok(rows.take(limit).collect())
    }

    async fn unsent_range(&mut self) -> StoreResult<Option<RangeInclusive<Version>>> {
        let tables = self.tables().await?;
        Ok(span_of(tables.unsent.iter().copied()))
    }

    async fn sent_range(&mut self, sequence: u64) -> StoreResult<Option<RangeInclusive<Version>>> {
        let tables = self.tables().await?;
        let ids = tables.sent_after(sequence).map(|marked| marked.row.id);
        Ok(span_of(ids))
    }

    async fn sent_after(
        &mut self,
        sequence: u64,
        ids: RangeInclusive<Version>,
        direction: Direction,
        limit: usize,
    ) -> StoreResult<Vec<MarkedRow>> {
        let tables = self.tables().await?;
        let rows = tables
            .sent_after(sequence)
            .filter(|marked| ids.contains(&marked.row.id));
        Ok(match direction {
            Direction::OldestFirst => rows.take(limit).collect(),
            Direction::NewestFirst => rows.rev().take(limit).collect(),
        })
    }

    async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>> {
        let tables = self.tables().await?;
        Ok(ids.iter().filter_map(|&id| tables.row(id)).collect())
    }

    async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>> {
        let tables = self.tables().await?;
        let in_order: BTreeSet<Version> = ids.iter().copied().collect();
        let existing = in_order.into_iter().filter(|&id| tables.has_row(id));
        Ok(existing.collect())
    }

    async fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> StoreResult<u64> {
        Ok(self.tables().await?.prune(before, sequence, limit))
    }

    async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool> {
        // Taking the row's lock waits for the transaction that inserted it, whose commit may still
        // be on its way.
        if self.store.disk.overlaps {
            let transaction = self.store.disk.locks.begin();
            transaction.acquire(Lock::OutboxRow(row.id)).await?;
        }
        Ok(self.tables().await?.row(row.id).as_ref() == Some(row))
    }
}

/// The range from the first to the last of these ids, which are in order.
fn span_of(mut ids: impl DoubleEndedIterator<Item = Version>) -> Option<RangeInclusive<Version>> {
    let lowest = ids.next()?;
    let highest = ids.next_back().unwrap_or(lowest);
    Some(lowest..=highest)
}
