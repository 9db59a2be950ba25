//! A transaction's working copy of the records. Each is loaded once, changed in memory, and written
//! once.

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};

use super::format::{self, Layout};
use super::key::Key;
use super::{LockPlan, RecordKey, Row, Work, WorkKey};
use crate::store::{
    Changes, IfLocked, OutboxRow, Record, SavepointEnd, SavepointOutcome, Sql, StoreResult, Tx,
    WaitLimit,
};

/// The records that one transaction has loaded, and so locked.
///
/// Call [`Self::load`] for a key before reading or changing its record. Nothing reaches the store
/// until [`Self::write`], and nothing is kept until the transaction is committed.
///
/// Each change gets a version that is higher than any that the transaction has seen, and than the
/// store's clock in microseconds. So versions never repeat, and outbox rows are in the order of
/// their dependencies.
pub(crate) struct Records<'t> {
    pub tx: Box<dyn Tx + 't>,
    /// The store's clock at the first load.
    pub now: Timestamp,
    /// The store's epoch at the first load.
    pub epoch: Option<i64>,
    /// Given if the transaction can start over. Without it, a load always waits for a lock.
    pub lock_plan: Option<&'t mut LockPlan>,
    /// Its order is never used, since that would make simulated runs differ.
    slots: foldhash::HashMap<Key, Slot>,
    /// At least as high as every version that this transaction has seen.
    version: Version,
    /// See [`Logged::follows`].
    previous_row: Option<Version>,
    /// While a savepoint is open: the keys that were loaded under it.
    loaded_under_savepoint: Option<Vec<Key>>,
}

#[derive(Default)]
struct Slot {
    /// The store has a row for the key, if only a placeholder.
    has_row: bool,
    /// The key holds a fresh id, so no other transaction can know it.
    is_minted: bool,
    is_changed: bool,
    version: Version,
    due: Option<Timestamp>,
    value: Option<Bytes>,
    /// What `value` decodes to, for work that is about to be looked at again.
    cached_work: Option<Box<Work>>,
}

impl Slot {
    /// Its value, unless it is absent or an empty inbox record.
    fn content(&self) -> Option<&Bytes> {
        self.value.as_ref().filter(|value| !value.is_empty())
    }

    fn change(&mut self, version: Version, value: Option<Bytes>, due: Option<Timestamp>) {
        self.is_changed = true;
        self.version = version;
        self.value = value;
        self.due = due;
    }
}

/// An outbox row, both as it was stored and as it reads.
pub(crate) struct Logged {
    pub log: OutboxRow,
    pub row: Row,
    /// The row before it, in a store whose rows commit in the order of their ids.
    pub follows: Option<Version>,
    /// The size of `row` before compression.
    pub bytes: usize,
}

/// What a transaction has sent to the store.
#[derive(Default)]
pub(crate) struct Written {
    pub row: Option<Logged>,
    /// The first time at which one of the changed records is due.
    pub earliest_due: Option<Timestamp>,
}

impl Written {
    pub fn row_id(&self) -> Option<Version> {
        self.row.as_ref().map(|row| row.log.id)
    }
}

impl<'t> Records<'t> {
    pub fn new(tx: Box<dyn Tx + 't>) -> Self {
        Self {
            tx,
            now: Timestamp::default(),
            epoch: None,
            lock_plan: None,
            slots: Default::default(),
            version: Version::default(),
            previous_row: None,
            loaded_under_savepoint: None,
        }
    }

    pub fn has_loaded(&self) -> bool {
        self.epoch.is_some()
    }

    /// Loads and locks those of the keys that are not loaded yet.
    pub async fn load(&mut self, mut keys: Vec<Key>) -> StoreResult<()> {
        if let Some(plan) = &mut self.lock_plan {
            keys.append(&mut plan.take_known());
        }
        keys.retain(|key| !self.slots.contains_key(key));
        if keys.is_empty() && self.has_loaded() {
            return Ok(());
        }
        keys.sort_unstable_by(|a, b| a.lock_order().cmp(&b.lock_order()));
        keys.dedup();

        let if_locked = self.plan_locks(&keys);
        // Unless these are locked even when they are absent, a later write could get a lower
        // version than an earlier delete.
        let to_reserve: Vec<Key> = keys
            .iter()
            .filter(|key| key.may_come_and_go())
            .cloned()
            .collect();
        let loaded = self.tx.load(&keys, &to_reserve, if_locked).await?;

        if !self.has_loaded() {
            self.epoch = Some(loaded.epoch);
            self.now = loaded.now;
        }
        self.previous_row = loaded.is_serial.then_some(loaded.last_row);
        self.version = self
            .version
            .max(loaded.last_row)
            .max(Version::at(loaded.now));
        if let Some(under_savepoint) = &mut self.loaded_under_savepoint {
            under_savepoint.extend_from_slice(&keys);
        }

        self.slots.reserve(keys.len());
        for record in loaded.records {
            self.version = self.version.max(record.version);
            let slot = Slot {
                has_row: true,
                version: record.version,
                due: record.due,
                value: Some(record.value),
                ..Slot::default()
            };
            self.slots.insert(record.key, slot);
        }
        for key in loaded.reserved {
            self.slots.entry(key).or_default().has_row = true;
        }
        for key in keys {
            self.slots.entry(key).or_default();
        }
        Ok(())
    }

    /// Loads one record, and reads it.
    pub async fn fetch<T: Layout>(&mut self, key: &RecordKey<T>) -> StoreResult<Option<T>> {
        self.load(vec![key.untyped()]).await?;
        self.get(key)
    }

    fn plan_locks(&mut self, keys: &[Key]) -> IfLocked {
        let Some(plan) = &mut self.lock_plan else {
            return IfLocked::Wait;
        };
        let planned = plan.ask(keys);
        // Under a savepoint, a conflict would only put the handler off, and teach the plan nothing.
        if self.loaded_under_savepoint.is_some() {
            return IfLocked::Wait;
        }
        planned
    }

    /// Declares a key that holds a freshly minted id, and so needs no loading.
    pub fn mint(&mut self, key: &Key) {
        self.slots.entry(key.clone()).or_insert(Slot {
            is_minted: true,
            ..Slot::default()
        });
    }

    /// Locks those of the keys that were read as absent, which otherwise happens only at the write.
    pub async fn reserve(&mut self, keys: Vec<Key>) -> StoreResult<()> {
        let mut changes = Changes::default();
        for key in keys {
            let slot = self.slot_mut(&key);
            if !slot.is_minted && !slot.has_row {
                slot.has_row = true;
                changes.inserts.push(Record::placeholder(key));
            }
        }
        if changes.inserts.is_empty() {
            return Ok(());
        }
        self.tx.write(changes).await
    }

    /// Opens a savepoint, and lends the connection to a user's handler.
    pub async fn begin_savepoint(&mut self, limit: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        self.loaded_under_savepoint = Some(Vec::new());
        self.tx.begin_savepoint(limit).await
    }

    /// Ends the savepoint, and keeps or drops what the handler did.
    pub async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome> {
        let outcome = self.tx.end_savepoint(end).await?;
        let loaded = self.loaded_under_savepoint.take().unwrap_or_default();
        if outcome != SavepointOutcome::Kept {
            // Their locks went with the savepoint, so they have to be loaded again.
            for key in loaded {
                self.slots.remove(&key);
            }
        }
        Ok(outcome)
    }

    pub fn next_version(&mut self) -> Version {
        self.version.0 += 1;
        self.version
    }

    fn slot(&self, key: &Key) -> &Slot {
        self.slots.get(key).expect(NOT_LOADED)
    }

    fn slot_mut(&mut self, key: &Key) -> &mut Slot {
        self.slots.get_mut(key).expect(NOT_LOADED)
    }

    /// A record's version and bytes.
    pub fn raw(&self, key: &Key) -> Option<(Version, Bytes)> {
        let slot = self.slot(key);
        let value = slot.value.clone()?;
        Some((slot.version, value))
    }

    /// The version of a record that exists.
    pub fn version(&self, key: &Key) -> Option<Version> {
        let slot = self.slot(key);
        slot.value.is_some().then_some(slot.version)
    }

    /// The version of a record that this transaction has not changed.
    pub fn stored_version(&self, key: &Key) -> Option<Version> {
        let slot = self.slot(key);
        (slot.has_row && !slot.is_changed).then_some(slot.version)
    }

    pub fn exists(&self, key: &Key) -> bool {
        self.slot(key).value.is_some()
    }

    pub fn due(&self, key: &Key) -> Option<Timestamp> {
        self.slot(key).due
    }

    pub fn is_due(&self, key: &Key) -> bool {
        self.due(key).is_some_and(|due| due <= self.now)
    }

    /// Reads a record. An empty one, such as an inbox record, reads as `None` too.
    pub fn get<T: Layout>(&self, key: &RecordKey<T>) -> StoreResult<Option<T>> {
        match self.slot(key).content() {
            Some(bytes) => Ok(Some(format::decode(key, bytes)?)),
            None => Ok(None),
        }
    }

    /// As [`Self::get`], but it takes what [`Self::cache_work`] was given, if that is still
    /// current.
    pub fn take_work(&mut self, key: &WorkKey) -> StoreResult<Option<Work>> {
        match self.slot_mut(key).cached_work.take() {
            Some(work) => Ok(Some(*work)),
            None => self.get(key),
        }
    }

    /// Keeps the work that the record was just set from, so that it need not be decoded again.
    pub fn cache_work(&mut self, key: &WorkKey, work: Work) {
        let slot = self.slot_mut(key);
        if slot.content().is_some() {
            slot.cached_work = Some(Box::new(work));
        }
    }

    /// Sets or deletes a record, and returns its version. Setting what is there changes nothing.
    pub fn set(&mut self, key: &Key, value: Option<Bytes>, due: Option<Timestamp>) -> Version {
        let next = Version(self.version.0 + 1);
        let slot = self.slot_mut(key);
        slot.cached_work = None;
        if slot.value == value && slot.due == due {
            return slot.version;
        }
        slot.change(next, value, due);
        self.version = next;
        next
    }

    pub fn put<T: Layout>(&mut self, key: &RecordKey<T>, value: &T, due: Option<Timestamp>) {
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
        let slot = self.slot_mut(key);
        if slot.version < version {
            slot.change(version, value, due);
        }
    }

    /// Sends the changed records to the store, along with `changes`. Given a `row`, it repeats them
    /// in that row and adds it to the outbox.
    pub async fn write(
        &mut self,
        mut row: Option<Row>,
        mut changes: Changes,
    ) -> StoreResult<Written> {
        let row_id = self.next_version();
        let earliest_due = self.collect_changes(row_id, row.as_mut(), &mut changes);

        let mut written = Written {
            row: None,
            earliest_due,
        };
        if let Some(row) = row
            && !row.is_empty()
        {
            let plain = format::to_stored(&row);
            let stored = OutboxRow {
                id: row_id,
                body: format::compress(&plain),
            };
            changes.rows.push(stored.clone());
            written.row = Some(Logged {
                log: stored,
                row,
                follows: self.previous_row,
                bytes: plain.len(),
            });
        }
        self.tx.write(changes).await?;
        Ok(written)
    }

    /// Empties the slots into `changes` and `row`, and gives the earliest due time that was
    /// written.
    fn collect_changes(
        &mut self,
        row_id: Version,
        mut row: Option<&mut Row>,
        changes: &mut Changes,
    ) -> Option<Timestamp> {
        let mut earliest_due: Option<Timestamp> = None;
        let mut slots: Vec<(&Key, &mut Slot)> = self.slots.iter_mut().collect();
        slots.sort_unstable_by_key(|(key, _)| *key);

        for (key, slot) in slots {
            let version = if row.is_some() && key.takes_row_id() {
                row_id
            } else {
                slot.version
            };
            let journalled_in = if key.is_journalled() {
                row.as_deref_mut()
            } else {
                None
            };
            match slot.value.take() {
                Some(value) if slot.is_changed => {
                    if let Some(due) = slot.due {
                        earliest_due = Some(earliest_due.map_or(due, |other| other.min(due)));
                    }
                    let record = Record {
                        key: key.clone(),
                        version,
                        due: slot.due,
                        value,
                    };
                    if let Some(row) = journalled_in {
                        row.writes.push(record.clone());
                    }
                    if slot.has_row {
                        changes.updates.push(record);
                    } else {
                        changes.inserts.push(record);
                    }
                }
                Some(_) => {}
                None if slot.has_row => {
                    // An unchanged slot without a value is a placeholder, which only has to go.
                    if slot.is_changed
                        && let Some(row) = journalled_in
                    {
                        row.deletes.push((key.clone(), slot.version));
                    }
                    changes.deletes.push(key.clone());
                }
                None if slot.is_minted => {}
                None => changes.absent.push(key.clone()),
            }
        }
        self.slots.clear();
        earliest_due
    }

    /// Writes and commits, for work that can simply be done again if the commit's answer is lost.
    pub async fn commit(mut self, row: Option<Row>, changes: Changes) -> StoreResult<Written> {
        let written = self.write(row, changes).await?;
        self.tx.commit().await?;
        Ok(written)
    }
}

const NOT_LOADED: &str = "a record is loaded before it is used";
