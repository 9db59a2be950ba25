//! What a store in memory has committed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};

use crate::store::{Changes, Key, MarkedRow, OutboxRow, Record, SentMark};

/// What survives a replica's crash. A clone is a backup.
#[derive(Clone, Default)]
pub(in crate::testing) struct Tables {
    pub records: BTreeMap<Key, Record>,
    /// An index of the records that have a due time.
    pub(super) due: BTreeSet<(Timestamp, Key)>,
    outbox: BTreeMap<Version, StoredRow>,
    /// An index of the outbox rows that have no sent mark.
    pub(super) unsent: BTreeSet<Version>,
}

#[derive(Clone)]
struct StoredRow {
    body: Bytes,
    /// Its sent mark, which is 0 until it has been sent.
    sent: u64,
}

impl StoredRow {
    fn with_id(&self, id: Version) -> OutboxRow {
        OutboxRow {
            id,
            body: self.body.clone(),
        }
    }
}

impl Tables {
    pub(super) fn get(&self, keys: &[Key]) -> Vec<Record> {
        keys.iter()
            .filter_map(|key| self.records.get(key).cloned())
            .collect()
    }

    /// The records from `from` up to but not including `until`.
    pub fn between(&self, from: &Key, until: &Key) -> impl Iterator<Item = &Record> {
        self.records
            .range(from..)
            .map(|(_, record)| record)
            .take_while(move |record| record.key < *until)
    }

    pub(super) fn has_row(&self, id: Version) -> bool {
        self.outbox.contains_key(&id)
    }

    pub(super) fn row(&self, id: Version) -> Option<OutboxRow> {
        Some(self.outbox.get(&id)?.with_id(id))
    }

    /// The id of the newest outbox row, or 0.
    pub(super) fn last_row(&self) -> Version {
        self.last_row_up_to(Version(u64::MAX))
    }

    /// The highest id of an outbox row that is not above this one, or 0.
    pub(super) fn last_row_up_to(&self, id: Version) -> Version {
        match self.outbox.range(..=id).next_back() {
            Some((&last, _)) => last,
            None => Version::default(),
        }
    }

    pub fn unsent_rows(&self) -> impl Iterator<Item = OutboxRow> {
        self.unsent.iter().filter_map(|&id| self.row(id))
    }

    /// The outbox rows whose sent mark is above this sequence, in order.
    pub(super) fn sent_after(&self, sequence: u64) -> impl DoubleEndedIterator<Item = MarkedRow> {
        self.outbox
            .iter()
            .filter(move |(_, row)| row.sent > sequence)
            .map(|(&id, row)| MarkedRow {
                row: row.with_id(id),
                sequence: row.sent,
            })
    }

    /// Does what [`Session::prune`](crate::store::Session::prune) describes.
    pub(super) fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> u64 {
        let before = before.min(self.last_row());
        let pruned = self
            .outbox
            .extract_if(..before, |_, row| (1..=sequence).contains(&row.sent));
        pruned.take(limit).count() as u64
    }

    pub(super) fn apply(&mut self, changes: Changes) {
        for record in changes.inserts.into_iter().chain(changes.updates) {
            self.put(record);
        }
        for key in &changes.deletes {
            self.remove(key);
        }
        for OutboxRow { id, body } in changes.rows {
            self.outbox.insert(id, StoredRow { body, sent: 0 });
            self.unsent.insert(id);
        }
        for SentMark { row: id, sequence } in changes.marks {
            self.unsent.remove(&id);
            if let Some(row) = self.outbox.get_mut(&id) {
                row.sent = sequence;
            }
        }
    }

    fn put(&mut self, record: Record) {
        self.remove(&record.key);
        if let Some(due) = record.due {
            self.due.insert((due, record.key.clone()));
        }
        self.records.insert(record.key.clone(), record);
    }

    fn remove(&mut self, key: &Key) {
        if let Some(record) = self.records.remove(key)
            && let Some(due) = record.due
        {
            self.due.remove(&(due, record.key));
        }
    }
}
