//! What Pavane's own records and log rows hold. `format/bodies.rs` says how each is stored.

pub(crate) mod format;
pub(crate) mod key;

use std::sync::Arc;

use bytes::Bytes;
use pavane_protocol::{
    Envelope, EventId, Name, Owner, Participant, Payload, Phase, SagaRef, Timestamp, Trace, Version,
};

use crate::Call;
use crate::handler::call::Origin;
pub(crate) use crate::record::format::{decode, encode, pack, unpack};
use crate::record::key::{Key, Scope};
use crate::store::Record;

/// A saga, at its owner.
#[derive(Debug)]
pub(crate) struct SagaRecord {
    pub saga: SagaRef,
    pub owner: Owner,
    /// A hash of the request. A saga that was cancelled before its request came has none.
    pub request: Option<u128>,
    /// For a child: the record of its parent's step.
    pub parent: Option<Key>,
    /// For a child: the events of its last steps.
    pub outputs: Vec<Payload>,
    pub trace: Trace,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    /// Whether it has an `Open` record.
    pub listed: bool,
    /// It was cancelled before its request came, so nobody was ever told of it.
    pub never_began: bool,
    /// When the verdict is next said again, for steps that have yet to carry it out.
    pub remind_at: Option<Timestamp>,
    /// The log row that holds its verdict. While this is `None`, it is the row that last wrote the record.
    pub decided_in: Option<Version>,
}

/// One handler's dealings with one saga, event or timer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    pub handler: Name,
    pub identity: Option<EventId>,
    pub scope: Scope,
    pub origin: Origin,
    pub step: Participant,
    /// The events that its methods may yet need.
    pub payloads: Vec<Payload>,
    /// What `finish` brought, and whether it is a success.
    pub answer: Option<(bool, Payload)>,
    /// The record of its child saga.
    pub child: Option<Key>,
    /// Why the saga was aborted, until the compensation has run.
    pub abort: Option<pavane_protocol::Cause>,
    pub job: Option<Job>,
    /// The time of the latest event that it has heard. The record outlives that by the horizon.
    pub latest: Timestamp,
    /// Whether it may go once it has nothing left to do.
    pub forgettable: bool,
    /// What the builds that ran its forward phase have promised. A record of format 1 does not say.
    pub owes: Option<Obligations>,
    /// A build that allows only one attempt has made it.
    pub is_at_most_once: bool,
    /// Whether the result that `finish` accepted was a success. It stays when the result is used or parked.
    pub accepted: Option<bool>,
}

/// What a step or guest has to do about a verdict, whichever build is running by then.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Obligations {
    pub completion: bool,
    pub compensation: bool,
}

/// A method that has yet to succeed.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub phase: Phase,
    pub attempts: u32,
    pub error: String,
    pub state: JobState,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JobState {
    /// Only within a turn. A job that is not `trusted` may have killed a process, and runs alone under a claim.
    Ready {
        trusted: bool,
    },
    Later(Timestamp),
    /// Waits for room under its handler's concurrency limit. The time matters only if the replica that queued it dies.
    Queued(Timestamp),
    Claimed(Claim),
    /// With the event that announced it.
    Parked(EventId),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub token: u64,
    pub holder: Name,
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Work {
    /// Adds what the running build promises. Any attempt may have had its effect, so no earlier promise is dropped.
    pub fn promise(&mut self, more: Obligations) {
        let owes = self.owes.get_or_insert(more);
        owes.completion |= more.completion;
        owes.compensation |= more.compensation;
    }

    pub fn claim(&self) -> Option<&Claim> {
        if let Some(Job {
            state: JobState::Claimed(claim),
            ..
        }) = &self.job
        {
            Some(claim)
        } else {
            None
        }
    }

    /// Moves to a state, and keeps the count of attempts.
    pub fn set(&mut self, phase: Phase, state: JobState) {
        match &mut self.job {
            Some(job) => job.state = state,
            None => {
                self.job = Some(Job {
                    phase,
                    attempts: 0,
                    error: String::new(),
                    state,
                })
            }
        }
    }
}

/// The body of a log row: all that one turn did.
#[derive(Debug, Default)]
pub(crate) struct Row {
    pub writes: Vec<Record>,
    pub deletes: Vec<(Key, Version)>,
    pub events: Vec<Arc<Envelope>>,
    pub redo: Vec<Redo>,
}

/// A change to the user's own tables, which the journal does not hold.
#[derive(Debug)]
pub(crate) struct Redo {
    /// Its handler is empty for a caller's own transaction.
    pub call: Call,
    /// The events and entities that a `replayable` handler was given, and a hash of what it answered.
    pub replay: Option<Replay>,
}

#[derive(Debug)]
pub(crate) struct Replay {
    pub payloads: Vec<Payload>,
    pub entities: Vec<(Key, Option<(Version, Bytes)>)>,
    pub answer: u64,
}
