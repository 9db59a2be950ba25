//! What is read from a store, and written to it.

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};
use serde::{Deserialize, Serialize};

use super::Key;

/// A row of `pavane_record`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub key: Key,
    pub version: Version,
    /// When the scheduler hands the record to a turn.
    pub due: Option<Timestamp>,
    pub value: Bytes,
}

impl Record {
    /// An empty record. It is inserted in place of an absent one, which has no row to lock.
    pub fn placeholder(key: Key) -> Self {
        Self {
            key,
            version: Version::default(),
            due: None,
            value: Bytes::new(),
        }
    }
}

/// A row of `pavane_log`: what one turn wrote and emitted. The journal stores this type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OutboxRow {
    /// It is higher than the id of any row that this one depends on.
    pub id: Version,
    pub body: Bytes,
}

/// Says that all of an outbox row's events are in the stream. The journal stores this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SentMark {
    /// The id of the outbox row.
    pub row: Version,
    /// None of the row's events lies above this stream sequence. It is at least 1, since 0 stands
    /// for a row that is unsent.
    pub sequence: u64,
}

/// An outbox row that has been sent.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MarkedRow {
    pub row: OutboxRow,
    /// The sequence in the row's [`SentMark`].
    pub sequence: u64,
}

/// The records that a load found, and the state of the store when it found them.
pub(crate) struct Loaded {
    pub records: Vec<Record>,
    /// The absent keys for which a placeholder was inserted. The transaction must overwrite or
    /// delete each of them.
    pub reserved: Vec<Key>,
    /// The store's time.
    pub now: Timestamp,
    /// The highest id in the outbox.
    pub last_row: Version,
    /// The store has one writer at a time, so no row can commit between `last_row` and this
    /// transaction.
    pub is_serial: bool,
    /// It changes whenever the database may have gone back in time while the service was running.
    pub epoch: i64,
}

/// The records that are due first.
pub(crate) struct Schedule {
    /// The store's time, which was read after the records.
    pub now: Timestamp,
    /// The earliest comes first. Some may be due only after `now`.
    pub records: Vec<DueRecord>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DueRecord {
    pub key: Key,
    pub due: Timestamp,
}

/// What a transaction writes.
#[derive(Default)]
pub(crate) struct Changes {
    /// Records that were read as absent. It is a conflict if one of them exists by now.
    pub inserts: Vec<Record>,
    /// Records that the transaction has loaded or reserved.
    pub updates: Vec<Record>,
    pub deletes: Vec<Key>,
    /// Keys that were read as absent and stay absent. It is a conflict if one of them exists by
    /// now.
    pub absent: Vec<Key>,
    /// New rows for the outbox.
    pub rows: Vec<OutboxRow>,
    pub marks: Vec<SentMark>,
}

/// Where a store is. A copy of a store has the same contents as the original, so only its location
/// tells the two apart.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Location {
    /// The address by which the store was reached. It holds no credentials.
    pub address: String,
    /// How the database identifies itself. It is the same by any address, but a restart or a
    /// restore may change it.
    pub fingerprint: String,
}
