//! A transaction's working copy of the records: each is loaded once, changed in memory, and written once.

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};

use super::lock_plan::LockPlan;
use crate::Sql;
use crate::record::format::{self, Layout};
use crate::record::key::Key;
use crate::record::{self, Row, Work};
use crate::store::{
    Changes, IfLocked, OutboxRow, Record, SavepointEnd, SavepointOutcome, StoreError, StoreResult,
    Tx, WaitLimit,
};

#[derive(Default)]
struct Slot {
    existed: bool,
    /// Nobody else can know the key, so it needs no guarding.
    minted: bool,
    changed: bool,
    version: Version,
    due: Option<Timestamp>,
    value: Option<Bytes>,
    /// What `value` decodes to, for work that is about to be looked at again.
    work: Option<Box<Work>>,
}

pub(crate) struct Records<'t> {
    pub tx: Box<dyn Tx + 't>,
    /// Its order is never used, as that would make simulated runs differ.
    slots: foldhash::HashMap<Key, Slot>,
    /// The store's clock at the first load.
    pub now: Timestamp,
    pub epoch: Option<i64>,
    /// At least as high as every version that this transaction has seen.
    version: Version,
    /// See [`Logged::follows`].
    last_row: Option<Version>,
    /// While a handler has the connection: the keys that were loaded under its savepoint.
    lent: Option<Vec<Key>>,
    /// Given if the transaction can start over. Without it, a load always waits.
    pub lock_plan: Option<&'t mut LockPlan>,
}

/// A log row, as it was written and as it reads.
pub(crate) struct Logged {
    pub log: OutboxRow,
    pub row: Row,
    /// The row before it, in a store whose rows commit in the order of their ids.
    pub follows: Option<Version>,
    /// The size of `row`.
    pub bytes: usize,
}

/// What a transaction is about to commit.
#[derive(Default)]
pub(crate) struct Written {
    pub row: Option<Logged>,
    pub earliest_due: Option<Timestamp>,
}

impl<'t> Records<'t> {
    pub fn new(tx: Box<dyn Tx + 't>) -> Self {
        Self {
            tx,
            slots: Default::default(),
            now: Timestamp::default(),
            epoch: None,
            version: Version::default(),
            last_row: None,
            lent: None,
            lock_plan: None,
        }
    }

    /// Loads and locks those of the keys that are not loaded yet.
    pub async fn load(&mut self, mut keys: Vec<Key>) -> StoreResult<()> {
        if let Some(plan) = &mut self.lock_plan {
            keys.append(&mut plan.take_known());
        }
        keys.retain(|key| !self.slots.contains_key(key));
        if keys.is_empty() && self.epoch.is_some() {
            return Ok(());
        }
        keys.sort_unstable_by(|a, b| a.lock_order().cmp(&b.lock_order()));
        keys.dedup();
        let planned = self.lock_plan.as_mut().map(|plan| plan.ask(&keys));
        // Under a savepoint, a conflict would only put the handler off, and teach the plan nothing.
        let if_locked = planned
            .filter(|_| self.lent.is_none())
            .unwrap_or(IfLocked::Wait);
        self.slots.reserve(keys.len());
        // Unless these are locked even when absent, a later write could get a lower version than an earlier delete.
        let reserve = Vec::from_iter(keys.iter().filter(|key| key.may_come_and_go()).cloned());
        let loaded = self.tx.load(&keys, &reserve, if_locked).await?;
        if self.epoch.is_none() {
            self.epoch = Some(loaded.epoch);
            self.now = loaded.now;
        }
        self.last_row = loaded.is_serial.then_some(loaded.last_row);
        self.lent
            .iter_mut()
            .for_each(|lent| lent.extend_from_slice(&keys));
        self.version = self
            .version
            .max(loaded.last_row)
            .max(Version::at(loaded.now));
        for Record {
            key,
            version,
            due,
            value,
        } in loaded.records
        {
            self.version = self.version.max(version);
            self.slots.insert(
                key,
                Slot {
                    existed: true,
                    version,
                    due,
                    value: Some(value),
                    ..Slot::default()
                },
            );
        }
        for key in loaded.reserved {
            self.slots.insert(
                key,
                Slot {
                    existed: true,
                    ..Slot::default()
                },
            );
        }
        keys.into_iter()
            .for_each(|key| _ = self.slots.entry(key).or_default());
        Ok(())
    }

    /// Declares a key that holds a freshly minted id, and so needs no loading.
    pub fn mint(&mut self, key: Key) {
        self.slots.entry(key).or_insert(Slot {
            minted: true,
            ..Slot::default()
        });
    }

    /// Locks those of the keys that were read as absent, which otherwise happens only at the write.
    pub async fn reserve(&mut self, keys: Vec<Key>) -> StoreResult<()> {
        let mut inserts = Vec::new();
        for key in keys {
            let slot = self.slot(&key);
            if !slot.minted && !std::mem::replace(&mut slot.existed, true) {
                inserts.push(Record::placeholder(key));
            }
        }
        if inserts.is_empty() {
            Ok(())
        } else {
            self.tx
                .write(Changes {
                    inserts,
                    ..Changes::default()
                })
                .await
        }
    }

    /// Lends the connection to a user's handler, under a savepoint.
    pub async fn lend(&mut self, waits: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        self.lent = Some(Vec::new());
        self.tx.begin_savepoint(waits).await
    }

    /// Ends the savepoint, and keeps or drops the handler's work.
    pub async fn take_back(&mut self, keep: bool) -> StoreResult<SavepointOutcome> {
        let end = if keep {
            SavepointEnd::Keep
        } else {
            SavepointEnd::RollBack
        };
        let fate = self.tx.end_savepoint(end).await?;
        // Their locks went with the savepoint, so they have to be loaded again.
        self.lent
            .take()
            .into_iter()
            .flatten()
            .filter(|_| fate != SavepointOutcome::Kept)
            .for_each(|key| _ = self.slots.remove(&key));
        Ok(fate)
    }

    pub fn next_version(&mut self) -> Version {
        self.version.0 += 1;
        self.version
    }

    fn slot(&mut self, key: &Key) -> &mut Slot {
        self.slots
            .get_mut(key)
            .expect("a record is loaded before it is used")
    }

    pub fn raw(&mut self, key: &Key) -> Option<(Version, Bytes)> {
        let slot = self.slot(key);
        Some((slot.version, slot.value.clone()?))
    }

    /// The version of a record that this transaction has not changed.
    pub fn stored_version(&mut self, key: &Key) -> Option<Version> {
        let slot = self.slot(key);
        (slot.existed && !slot.changed).then_some(slot.version)
    }

    pub fn exists(&mut self, key: &Key) -> bool {
        self.slot(key).value.is_some()
    }

    pub fn due(&mut self, key: &Key) -> Option<Timestamp> {
        self.slot(key).due
    }

    pub fn is_due(&mut self, key: &Key) -> bool {
        let now = self.now;
        self.slot(key).due.is_some_and(|due| due <= now)
    }

    /// An empty record, such as an inbox mark, reads as `None` too.
    pub fn get<T: Layout>(&mut self, key: &Key) -> StoreResult<Option<T>> {
        let value = self
            .slot(key)
            .value
            .as_ref()
            .filter(|value| !value.is_empty());
        value.map(|value| record::decode(key, value)).transpose()
    }

    /// Like [`Self::get`], but without decoding what [`Self::remember`] was given.
    pub fn work(&mut self, key: &Key) -> StoreResult<Option<Work>> {
        self.slot(key)
            .work
            .take()
            .map_or_else(|| self.get(key), |work| Ok(Some(*work)))
    }

    /// Keeps the work that the record was just set from, unless all that is left of it is a mark or nothing.
    pub fn remember(&mut self, key: &Key, work: Work) {
        let slot = self.slot(key);
        slot.work = slot
            .value
            .as_ref()
            .is_some_and(|value| !value.is_empty())
            .then(|| Box::new(work));
    }

    /// Sets or deletes a record, and returns its version. Writing what is already there changes nothing.
    pub fn set(&mut self, key: &Key, value: Option<Bytes>, due: Option<Timestamp>) -> Version {
        let next = Version(self.version.0 + 1);
        let slot = self.slot(key);
        slot.work = None;
        if slot.value == value && slot.due == due {
            return slot.version;
        }
        (slot.changed, slot.version, slot.value, slot.due) = (true, next, value, due);
        self.version = next;
        next
    }

    pub fn put(&mut self, key: &Key, value: &impl Layout, due: Option<Timestamp>) {
        self.set(key, Some(format::to_stored(value)), due);
    }

    /// Changes only when the record is due.
    pub fn postpone(&mut self, key: &Key, due: Timestamp) {
        let value = self.slot(key).value.clone();
        self.set(key, value, Some(due));
    }

    pub fn delete(&mut self, key: &Key) {
        self.set(key, None, None);
    }

    /// Takes over a write from the journal, unless the record is newer.
    pub fn restore(
        &mut self,
        key: &Key,
        version: Version,
        due: Option<Timestamp>,
        value: Option<Bytes>,
    ) {
        self.version = self.version.max(version);
        let slot = self.slot(key);
        if slot.version < version {
            (slot.changed, slot.version, slot.value, slot.due) = (true, version, value, due);
        }
    }

    /// Sends the changed records to the store, with `changes` besides. Given a `row`, it logs them in it.
    pub async fn write(
        &mut self,
        mut row: Option<Row>,
        mut changes: Changes,
    ) -> StoreResult<Written> {
        let mut written = Written::default();
        let id = self.next_version();
        let is_logged = row.is_some();
        let mut slots = Vec::from_iter(&mut self.slots);
        slots.sort_unstable_by_key(|&(key, _)| key);
        for (key, slot) in slots {
            let key = key.clone();
            let row = row.as_mut().filter(|_| key.is_journalled());
            match slot.value.take() {
                Some(value) if slot.changed => {
                    written.earliest_due = written.earliest_due.into_iter().chain(slot.due).min();
                    let version = if is_logged && key.takes_row_id() {
                        id
                    } else {
                        slot.version
                    };
                    let record = Record {
                        key,
                        version,
                        due: slot.due,
                        value,
                    };
                    row.into_iter()
                        .for_each(|row| row.writes.push(record.clone()));
                    if slot.existed {
                        &mut changes.updates
                    } else {
                        &mut changes.inserts
                    }
                    .push(record);
                }
                None if slot.existed => {
                    // One that is unchanged is a placeholder.
                    if let Some(row) = row.filter(|_| slot.changed) {
                        row.deletes.push((key.clone(), slot.version));
                    }
                    changes.deletes.push(key);
                }
                None if !slot.minted => changes.absent.push(key),
                _ => {}
            }
        }
        self.slots.clear();
        let is_empty = |row: &Row| {
            row.writes.is_empty()
                && row.deletes.is_empty()
                && row.events.is_empty()
                && row.redo.is_empty()
        };
        written.row = row.filter(|row| !is_empty(row)).map(|row| {
            let plain = format::to_stored(&row);
            let log = OutboxRow {
                id,
                body: format::compress(&plain),
            };
            changes.rows.push(log.clone());
            Logged {
                log,
                row,
                follows: self.last_row,
                bytes: plain.len(),
            }
        });
        self.tx.write(changes).await?;
        Ok(written)
    }

    /// Writes and commits, for work that can simply be done again if the commit's answer is lost.
    pub async fn commit(
        mut self,
        row: Option<Row>,
        changes: Changes,
    ) -> Result<Written, StoreError> {
        let written = self.write(row, changes).await?;
        self.tx.commit().await?;
        Ok(written)
    }
}
