//! The contents of an outbox row.

use std::sync::Arc;

use bytes::Bytes;
use pavane_protocol::{Cause, Envelope, EventId, Name, Payload, Phase, Timestamp, Version};

use super::Origin;
use super::key::{Key, Scope};
use crate::store::Record;

/// All that one transaction did. The relay copies it to the journal, and publishes its events.
#[derive(Debug, Default)]
pub(crate) struct Row {
    pub writes: Vec<Record>,
    /// Each with the version of the deletion.
    pub deletes: Vec<(Key, Version)>,
    pub events: Vec<Arc<Envelope>>,
    pub redo: Vec<Redo>,
}

impl Row {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
            && self.deletes.is_empty()
            && self.events.is_empty()
            && self.redo.is_empty()
    }
}

/// Stands for a change to the user's own tables, which the journal does not hold. If the store
/// loses the change, a recovery either runs the handler again or tells an operator of it.
#[derive(Debug)]
pub(crate) struct Redo {
    pub call: RedoCall,
    /// Only a `replayable` handler has this.
    pub replay: Option<Replay>,
}

/// The circumstances in which a handler ran.
#[derive(Clone, Debug)]
pub(crate) struct RedoCall {
    /// It is empty for a caller's own transaction.
    pub handler: Name,
    pub phase: Phase,
    pub origin: Origin,
    pub attempt: u32,
    pub now: Timestamp,
    pub identity: EventId,
    pub scope: Scope,
    pub abort: Option<Cause>,
}

/// What it takes to run a handler again, and to see that it does the same.
#[derive(Debug)]
pub(crate) struct Replay {
    pub payloads: Vec<Payload>,
    /// The entities as the handler found them.
    pub entities: Vec<(Key, Option<(Version, Bytes)>)>,
    /// A hash of what it answered.
    pub answer: u64,
}
