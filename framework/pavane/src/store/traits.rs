//! What every back end provides: a store, its sessions, and their transactions.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use pavane_protocol::{Timestamp, Version};

use super::{
    Changes, Clock, Database, Key, Loaded, Location, MarkedRow, OutboxRow, Record, RewindDetector,
    Schedule, Sql, StoreResult,
};

/// A read of many records or outbox rows stops once it holds this many bytes.
pub(crate) const READ_BYTES: usize = 8 << 20;

/// One replica's access to a service's database.
///
/// # Contract
///
/// - Other replicas, and the user's own code, use the database at the same time. Either
///   transactions overlap and lock the records that they load, or there is one writer at a time.
///   [`Self::overlaps`] says which.
/// - Sessions come from a small pool. Drop a session before you wait for anything but the store.
/// - A restore or a failover can take back commits while the service runs. Compare
///   [`Loaded::epoch`] with the epoch that was last verified before you act on what was loaded.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The database that SQL handlers run on. A store in memory has none.
    fn database(&self) -> Option<Database>;

    #[cfg(feature = "testing")]
    fn clock_offset(&self) -> &super::ClockOffset;

    fn clock(&self) -> &Clock;

    fn rewind_detector(&self) -> &RewindDetector;

    fn location(&self) -> Location;

    /// Whether transactions run side by side. If not, the store has one writer at a time.
    fn overlaps(&self) -> bool {
        false
    }

    /// How many turns can usefully run at once.
    fn lanes(&self) -> usize {
        1
    }

    /// Whether several SQL handlers may share a transaction. That needs a way to clear the settings
    /// that one handler has made before the next one runs.
    fn can_share_turns(&self) -> bool {
        true
    }

    /// Takes a connection from the pool.
    async fn session(&self) -> StoreResult<Box<dyn Session>>;

    /// Begins a turn inside a caller's transaction. What the turn commits takes effect only if the
    /// caller commits too.
    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>>;

    /// Returns when a connection is found to have gone silent. The other connections that were open
    /// then are likely to be silent too.
    async fn until_silence(&self) {
        std::future::pending().await
    }
}

/// One connection to the store. Dropping it gives the connection back.
///
/// # Contract
///
/// - Each read sees what was committed when that read began. Two reads share no snapshot.
/// - A read of "the first" records or rows may stop early, at [`READ_BYTES`]. So only an empty
///   answer means that there are no more.
/// - After an error that [is an outage](super::StoreError::is_unavailable), take a new session.
#[async_trait]
pub(crate) trait Session: Send {
    /// Begins a transaction at READ COMMITTED, whatever the pool's default is.
    async fn begin<'s>(&'s mut self) -> StoreResult<Box<dyn Tx + 's>> {
        self.begin_at(Isolation::ReadCommitted).await
    }

    async fn begin_at<'s>(&'s mut self, isolation: Isolation) -> StoreResult<Box<dyn Tx + 's>>;

    /// Reads what [`Tx::load`] reads, but locks nothing.
    async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded>;

    /// The records that exist among these, in any order. It locks nothing.
    async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>>;

    /// The first records from `from` up to but not including `until`.
    async fn scan(&mut self, from: &Key, until: &Key, limit: usize) -> StoreResult<Vec<Record>>;

    /// The key that has `count` others before it, from `from` up to but not including `until`.
    async fn nth_key(&mut self, from: &Key, until: &Key, count: u64) -> StoreResult<Option<Key>>;

    /// The store's time, and up to `limit` of the records that are due first.
    async fn due(&mut self, limit: usize) -> StoreResult<Schedule>;

    /// The store's time.
    async fn now(&mut self) -> StoreResult<Timestamp> {
        Ok(self.due(0).await?.now)
    }

    /// Whether at least `count` outbox rows are unsent.
    async fn has_unsent(&mut self, count: u64) -> StoreResult<bool>;

    /// The first outbox rows that are unsent, other than those in `skip`.
    async fn unsent(&mut self, skip: &[Version], limit: usize) -> StoreResult<Vec<OutboxRow>>;

    /// The lowest and highest id of the outbox rows that are unsent.
    async fn unsent_range(&mut self) -> StoreResult<Option<RangeInclusive<Version>>>;

    /// The lowest and highest id of the outbox rows whose sent mark is above `sequence`.
    async fn sent_range(&mut self, sequence: u64) -> StoreResult<Option<RangeInclusive<Version>>>;

    /// The first outbox rows among `ids` whose sent mark is above `sequence`.
    async fn sent_after(
        &mut self,
        sequence: u64,
        ids: RangeInclusive<Version>,
        direction: Direction,
        limit: usize,
    ) -> StoreResult<Vec<MarkedRow>>;

    /// The first outbox rows that exist among `ids`, which must be in order.
    async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>>;

    /// Those of `ids` that have an outbox row, in order.
    async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>>;

    /// Deletes up to `limit` outbox rows below `before` whose sent mark is at or below `sequence`,
    /// and returns how many it deleted. The newest row always stays.
    async fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> StoreResult<u64>;

    /// Tells whether this outbox row was committed. If the transaction that wrote the row is still
    /// open, this waits for it to end.
    async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool>;
}

/// A transaction. Dropping it rolls it back.
///
/// # Contract
///
/// - Load a record before you change it. Where transactions overlap, that takes its lock. A key
///   that was absent belongs in [`Changes::inserts`] or [`Changes::absent`], so that the write
///   notices if another transaction has created it since.
/// - Follow each [`Self::begin_savepoint`] with one [`Self::end_savepoint`]. Savepoints do not
///   nest. A lock that was taken under a savepoint is lost if the savepoint is rolled back.
/// - After a [conflict](super::StoreError::Conflict), drop the transaction and run it again.
/// - If [`Self::commit`] fails with [an outage](super::StoreError::is_unavailable), the commit may
///   have succeeded. [`Session::was_committed`] finds out.
#[async_trait]
pub(crate) trait Tx: Send {
    /// Reads and locks these keys, in the order given. The clock and the last outbox row are read
    /// once the locks are held.
    ///
    /// An absent key has nothing to lock. Where transactions overlap, an absent key that is also in
    /// `reserve` gets a placeholder, which is locked like any record.
    async fn load(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded>;

    /// Makes Pavane's own statements give up on a lock almost at once.
    async fn shorten_lock_timeout(&mut self) -> StoreResult<()> {
        Ok(())
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()>;

    /// Begins a savepoint, and returns the connection for a user's handler to run its SQL on. A
    /// store in memory has no connection.
    async fn begin_savepoint(&mut self, wait_limit: WaitLimit) -> StoreResult<Option<Sql<'_>>>;

    /// Ends the savepoint, and keeps or rolls back the handler's work.
    async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome>;

    async fn commit(self: Box<Self>) -> StoreResult<()>;
}

/// The order in which outbox rows are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    OldestFirst,
    NewestFirst,
}

/// The isolation level of a transaction, where transactions overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// This is enough for Pavane's own records, because they are locked.
    ReadCommitted,
    /// The connection's default, which users' SQL counts on.
    AsConfigured,
}

/// What a load does about a record that another transaction has locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfLocked {
    Wait,
    /// The load fails with a conflict at once.
    Fail,
}

/// How long a handler's statements may wait, where transactions overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitLimit {
    /// The handler has the turn to itself, so only the turn's own limits apply.
    Unlimited,
    /// The handler is the first of several in its turn. Each statement gets up to
    /// [`SHARED_TURN_LIMIT`](super::SHARED_TURN_LIMIT).
    Brief,
    /// The handler follows others, whose locks the turn still holds. It must not wait for another
    /// lock, because that could be a deadlock.
    NoWait,
}

/// What is to be done with a handler's statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SavepointEnd {
    Keep,
    RollBack,
}

/// What became of a handler's statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SavepointOutcome {
    Kept,
    RolledBack,
    /// They were rolled back because one of them failed or was cut off.
    Failed,
}
