//! What a store in memory has committed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};

use crate::store::Key;
use crate::store::{Changes, OutboxRow, Record};

/// What survives a replica's crash. A clone is a backup.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub records: BTreeMap<Key, Record>,
    pub(super) due: BTreeSet<(Timestamp, Key)>,
    /// Each row's mark, which is 0 until it is sent, and its body.
    pub(super) log: BTreeMap<Version, (u64, Bytes)>,
    pub(super) unsent: BTreeSet<Version>,
}

impl Tables {
    pub(super) fn get(&self, keys: &[Key]) -> Vec<Record> {
        keys.iter()
            .filter_map(|key| self.records.get(key).cloned())
            .collect()
    }

    pub(super) fn row(&self, id: &Version) -> Option<OutboxRow> {
        self.log.get(id).map(|(_, body)| OutboxRow {
            id: *id,
            body: body.clone(),
        })
    }

    pub(super) fn last_row(&self) -> Version {
        self.log
            .last_key_value()
            .map(|(id, _)| *id)
            .unwrap_or_default()
    }

    pub fn unsent_rows(&self) -> impl Iterator<Item = OutboxRow> {
        self.unsent.iter().filter_map(|id| self.row(id))
    }

    fn remove(&mut self, key: &Key) {
        if let Some(Record {
            key,
            due: Some(due),
            ..
        }) = self.records.remove(key)
        {
            self.due.remove(&(due, key));
        }
    }

    pub(super) fn apply(&mut self, changes: Changes) {
        for record in changes.inserts.into_iter().chain(changes.updates) {
            self.remove(&record.key);
            self.due
                .extend(record.due.map(|due| (due, record.key.clone())));
            self.records.insert(record.key.clone(), record);
        }
        for key in &changes.deletes {
            self.remove(key);
        }
        for OutboxRow { id, body } in changes.rows {
            self.log.insert(id, (0, body));
            self.unsent.insert(id);
        }
        for crate::store::SentMark { row: id, sequence } in changes.marks {
            self.unsent.remove(&id);
            self.log.entry(id).and_modify(|(sent, _)| *sent = sequence);
        }
    }
}
