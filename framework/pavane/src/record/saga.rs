//! What an owner stores about its sagas.

use pavane_protocol::{Name, Owner, Payload, RunId, SagaRef, Timestamp, Trace, Version};
use serde::{Deserialize, Serialize};

use super::key::Tag;
use super::{RecordKey, WorkKey};

pub(crate) type SagaKey = RecordKey<SagaRecord>;

/// A saga, at its owner. It is the only source of the saga's verdict.
///
/// A new field has to be stored in the trailer: see `format/bodies.rs`.
#[derive(Debug)]
pub(crate) struct SagaRecord {
    pub saga: SagaRef,
    pub owner: Owner,
    /// A digest of the request. A saga that was cancelled before its request came has none.
    pub request: Option<u128>,
    /// For a child saga: the step of its parent.
    pub parent: Option<WorkKey>,
    /// For a child saga: the events of its last steps, until the parent's step has been given them.
    pub outputs: Vec<Payload>,
    pub trace: Trace,
    pub started_at: Timestamp,
    pub settled_at: Option<Timestamp>,
    /// Whether it has an [`OpenSaga`] record.
    pub is_listed: bool,
    /// It was cancelled before its request came, so nobody was ever told of it.
    pub never_began: bool,
    /// When the verdict is next published again, for steps that have yet to carry it out.
    pub remind_at: Option<Timestamp>,
    /// The outbox row that holds its verdict. While this is `None`, that is the row that last wrote
    /// this record.
    pub verdict_row: Option<Version>,
}

impl SagaRecord {
    pub fn key(kind: &str, id: &str) -> SagaKey {
        RecordKey::new(Tag::Owner, &[kind.as_bytes(), b"\0", id.as_bytes()])
    }
}

/// Lists a saga that has been open for a while. Run ids rise with time, so the oldest comes first.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenSaga {
    pub started_at: Timestamp,
}

impl OpenSaga {
    pub fn key(run: RunId) -> RecordKey<Self> {
        RecordKey::new(Tag::Open, &[run.0.as_bytes()])
    }
}

/// Stands for an aborted run whose id now belongs to a later run. When it is due, the steps are
/// told that they may forget the run.
#[derive(Serialize, Deserialize)]
pub(crate) struct RetiredRun {
    pub kind: Name,
    pub run: RunId,
}

impl RetiredRun {
    pub fn key(run: RunId) -> RecordKey<Self> {
        RecordKey::new(Tag::Retired, &[run.0.as_bytes()])
    }
}
