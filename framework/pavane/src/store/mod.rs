//! A service's store: a table of records, and a log with one row for each turn.
//!
//! A back end holds no saga logic. `suite.rs` runs on all of them.

mod clock;
pub mod failure;
mod kept;
mod lookout;
#[cfg(feature = "testing")]
pub mod memory;
#[cfg(feature = "postgres")]
pub mod postgres;
mod sql;
pub mod sqlite;
#[cfg(all(test, feature = "postgres", feature = "testing"))]
mod suite;
mod watchdog;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};
use serde::{Deserialize, Serialize};
pub use sql::{FromSql, Sql};

pub(crate) use self::clock::{Clock, FAR_AHEAD};
pub(crate) use self::kept::KeptSession;
pub(crate) use self::lookout::{Lookout, Sighting, WENT_BACK};
use crate::handler::spec::Database;
use crate::record::key::Key;

/// A read of many records or rows stops once it holds this much.
pub(crate) const READ_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub key: Key,
    pub version: Version,
    /// When the scheduler hands it to a turn.
    pub due: Option<Timestamp>,
    pub value: Bytes,
}

impl Record {
    /// Stands in for an absent record, for which there is no row to lock.
    pub fn placeholder(key: Key) -> Self {
        Self {
            key,
            version: Version::default(),
            due: None,
            value: Bytes::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogRow {
    /// Higher than that of any row that this one depends on.
    pub id: Version,
    pub body: Bytes,
}

/// Says that a row's events are all in the stream, at this sequence or below. It is at least 1.
pub(crate) type SentMark = (Version, u64);

/// The order in which rows are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// The oldest comes first.
    Up,
    Down,
}

pub(crate) struct Loaded {
    pub records: Vec<Record>,
    /// Absent keys for which a placeholder has been inserted. The transaction must overwrite or delete each.
    pub reserved: Vec<Key>,
    pub now: Timestamp,
    pub last_row: Version,
    /// The store has one writer at a time, so no row can commit after `last_row` and before this transaction.
    pub is_serial: bool,
    /// Changes whenever the database may have gone back in time while the service was running.
    pub epoch: i64,
}

/// Where a store is. A copy of a store has the same contents as the original, and differs only in this.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Place {
    /// What it was reached by. It holds no credentials.
    pub address: String,
    /// What the database itself says. It is the same by any address, but a restart or a restore may change it.
    pub fingerprint: String,
}

#[derive(Default)]
pub(crate) struct Changes {
    /// Records that were read as absent. It is a conflict if one exists by now.
    pub inserts: Vec<Record>,
    pub updates: Vec<Record>,
    pub deletes: Vec<Key>,
    /// Keys that were read as absent and stay so. They conflict likewise.
    pub absent: Vec<Key>,
    pub rows: Vec<LogRow>,
    pub marks: Vec<SentMark>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum StoreError {
    /// Another transaction got in the way. Run the turn again.
    #[error("{0}")]
    Conflict(String),
    /// The database cannot be reached. If a commit says so, it may have succeeded.
    #[error("{0}")]
    Unavailable(String),
    /// The database refused what it was given.
    #[error("{0}")]
    Data(String),
    /// A record or row is not what was written.
    #[error("{0}")]
    Damaged(String),
    /// The database's own file is damaged, so the service has to stop.
    #[error("{0}")]
    Corrupt(String),
    /// A record or row needs a newer release.
    #[error("{0}")]
    Newer(String),
}

impl From<StoreError> for crate::Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Damaged(problem) => Self::new(crate::ErrorKind::Damaged, problem),
            StoreError::Corrupt(problem) => Self::new(
                crate::ErrorKind::CorruptStore,
                format!(
                    "the store's file is damaged: {problem}. Move its folder aside, and then put back a backup, or start on \
                 an empty store to rebuild it from the journal"
                ),
            ),
            error => Self::new(crate::ErrorKind::StoreUnavailable, error.to_string()),
        }
    }
}

pub(crate) type StoreResult<T> = Result<T, StoreError>;

/// How long a handler's statements may wait, where transactions overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waits {
    /// It has the turn to itself.
    Freely,
    /// It is the first of several in its turn, and gets up to [`SHARED_TURN`].
    Briefly,
    /// It follows others, whose locks the turn holds. Waiting for one more could be a deadlock.
    Never,
}

/// What a load does about a record that another transaction has locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfLocked {
    Wait,
    /// It is a conflict at once.
    Fail,
}

/// The isolation level of a transaction, where transactions overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// Enough for Pavane's own records, which are locked.
    ReadCommitted,
    /// The connection's default, which users' SQL counts on.
    AsConfigured,
}

/// What became of a handler's statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Kept,
    Dropped,
    /// Dropped, because one of them failed or was cut off.
    Failed,
}

/// How long a transaction may stand idle on PostgreSQL, and a handler hold the only writer on SQLite. It is less than
/// a lease or claim has left when it is renewed.
pub(crate) const STALLED_TURN: Duration = Duration::from_secs(4);
/// How long a turn waits for a lock, where transactions overlap. It lets the turn go round a caller's open transaction.
#[cfg(any(feature = "postgres", feature = "testing"))]
const LOCK_TIMEOUT: Duration = Duration::from_millis(1500);
/// The same, after [`Tx::hurry`].
#[cfg(any(feature = "postgres", feature = "testing"))]
const HURRIED_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
/// A connection that has not answered for this long is dropped. It is well above the longest wait for a lock.
pub(crate) const SILENCE: Duration = Duration::from_secs(5);
/// How long one SQL handler may hold up the others in its turn.
pub(crate) const SHARED_TURN: Duration = Duration::from_millis(500);

/// How far a test has moved a clock on.
#[derive(Default)]
pub(crate) struct Shift(AtomicI64);

impl Shift {
    pub fn apply(&self, time: Timestamp) -> Timestamp {
        Timestamp::from_micros(time.micros().saturating_add(self.micros()))
    }

    pub fn micros(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    #[cfg(feature = "testing")]
    pub fn add(&self, micros: i64) {
        self.0.fetch_add(micros, Ordering::Relaxed);
    }
}

#[async_trait]
pub(crate) trait Store: Send + Sync {
    fn database(&self) -> Option<Database>;

    #[cfg(feature = "testing")]
    fn shift(&self) -> &Shift;

    fn clock(&self) -> &Clock;

    fn lookout(&self) -> &Lookout;

    fn place(&self) -> Place;

    /// Whether its transactions run side by side. If not, it has one writer at a time.
    fn overlaps(&self) -> bool {
        false
    }

    /// How many turns can usefully run at once.
    fn lanes(&self) -> usize {
        1
    }

    /// Whether what one handler sets for its transaction can be kept from the next handler in it.
    fn can_share_turns(&self) -> bool {
        true
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>>;

    /// Begins a turn inside a caller's transaction. Committing it leaves the last word to the caller.
    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>>;

    /// Returns when a connection is found to have gone silent. The others that were open then are likely silent too.
    async fn until_silence(&self) {
        std::future::pending().await
    }
}

/// One connection.
#[async_trait]
pub(crate) trait Session: Send {
    async fn begin<'s>(&'s mut self) -> StoreResult<Box<dyn Tx + 's>> {
        self.begin_at(Isolation::ReadCommitted).await
    }

    async fn begin_at<'s>(&'s mut self, isolation: Isolation) -> StoreResult<Box<dyn Tx + 's>>;

    /// As [`Tx::load`], but it locks nothing.
    async fn look(&mut self, keys: &[Key]) -> StoreResult<Loaded>;

    /// The records that exist among these, without locking them.
    async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>>;

    /// The first records from `from` up to but not including `until`.
    async fn scan(&mut self, from: &Key, until: &Key, limit: usize) -> StoreResult<Vec<Record>>;

    /// The key that has `count` others before it, from `from` up to but not including `until`.
    async fn nth_key(&mut self, from: &Key, until: &Key, count: u64) -> StoreResult<Option<Key>>;

    /// Whether at least `count` rows are not marked.
    async fn has_unsent(&mut self, count: u64) -> StoreResult<bool>;

    /// The time, and the records that are due first.
    async fn due(&mut self, limit: usize) -> StoreResult<(Timestamp, Vec<(Key, Timestamp)>)>;

    /// The first rows that are not marked, other than `skip`.
    async fn unsent(&mut self, skip: &[Version], limit: usize) -> StoreResult<Vec<LogRow>>;

    /// The lowest and highest id of the rows that are not marked.
    async fn unsent_range(&mut self) -> StoreResult<Option<(Version, Version)>>;

    /// The lowest and highest id of the rows that are marked with a sequence above this.
    async fn sent_range(&mut self, sequence: u64) -> StoreResult<Option<(Version, Version)>>;

    /// The first rows among `ids` that are marked with a sequence above this, each with its mark.
    async fn sent_after(
        &mut self,
        sequence: u64,
        ids: RangeInclusive<Version>,
        direction: Direction,
        limit: usize,
    ) -> StoreResult<Vec<(LogRow, u64)>>;

    /// The first rows that exist among these ids, which are in order.
    async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<LogRow>>;

    /// Those of these ids that have a row.
    async fn known(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>>;

    /// Deletes up to `limit` rows below `before` that are marked at `sequence` or below. The newest row stays.
    async fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> StoreResult<u64>;

    /// Waits out any transaction that holds this row, and tells whether it was committed.
    async fn was_committed(&mut self, row: &LogRow) -> StoreResult<bool>;
}

/// A transaction. Dropping it rolls it back.
#[async_trait]
pub(crate) trait Tx: Send {
    /// Reads and locks these keys, in the order given. The clock and the last row are read once the locks are held.
    ///
    /// An absent key has nothing to lock. Where transactions overlap, one that is also in `reserve` gets a placeholder.
    async fn load(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded>;

    /// Makes the transaction's statements give up on a lock almost at once.
    async fn hurry(&mut self) -> StoreResult<()> {
        Ok(())
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()>;

    /// Lends the connection to a user's handler, under a savepoint.
    async fn lend(&mut self, waits: Waits) -> StoreResult<Option<Sql<'_>>>;

    /// Ends the savepoint, and keeps or drops the handler's work.
    async fn take_back(&mut self, keep: bool) -> StoreResult<Fate>;

    async fn commit(self: Box<Self>) -> StoreResult<()>;
}
