//! What Pavane's own records and log rows hold. Changing any type here changes the store's format.

use std::sync::Arc;

use bytes::Bytes;
use pavane_protocol::{Envelope, EventId, Name, Owner, Payload, Phase, SagaRef, Step, Timestamp, Trace, Version};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Call;
use crate::handler::call::Origin;
use crate::key::{Key, Scope};
use crate::store::{Record, StoreError, StoreResult};

/// LZ4 cannot shrink anything by more, so a larger claimed size is damage and must not be allocated.
const MAX_COMPRESSION: usize = 255;

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, Vec::with_capacity(512)).expect("Pavane's own types always encode").into()
}

pub(crate) fn decode<T: DeserializeOwned>(what: impl std::fmt::Debug, bytes: &[u8]) -> StoreResult<T> {
    postcard::from_bytes(bytes).map_err(|error| StoreError::Data(format!("{what:?} is damaged: {error}")))
}

/// A saga, at its owner.
#[derive(Debug, Serialize, Deserialize)]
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
}

/// One handler's dealings with one saga, event or timer.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Work {
    pub handler: Name,
    pub identity: Option<EventId>,
    pub scope: Scope,
    pub origin: Origin,
    pub step: Step,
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
}

/// A method that has yet to succeed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub phase: Phase,
    pub attempts: u32,
    pub error: String,
    pub state: JobState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub token: u64,
    pub holder: Name,
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Work {
    pub fn claim(&self) -> Option<&Claim> {
        if let Some(Job { state: JobState::Claimed(claim), .. }) = &self.job { Some(claim) } else { None }
    }

    /// Moves to a state, and keeps the count of attempts.
    pub fn set(&mut self, phase: Phase, state: JobState) {
        match &mut self.job {
            Some(job) => job.state = state,
            None => self.job = Some(Job { phase, attempts: 0, error: String::new(), state }),
        }
    }
}

/// The body of a log row: all that one turn did.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Row {
    pub writes: Vec<Record>,
    pub deletes: Vec<(Key, Version)>,
    pub events: Vec<Arc<Envelope>>,
    pub redo: Vec<Redo>,
}

/// A change to the user's own tables, which the journal does not hold.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Redo {
    /// Its handler is empty for a caller's own transaction.
    pub call: Call,
    /// The events and entities that a `replayable` handler was given, and a hash of what it answered.
    pub replay: Option<Replay>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Replay {
    pub payloads: Vec<Payload>,
    pub entities: Vec<(Key, Option<(Version, Bytes)>)>,
    pub answer: u64,
}

pub(crate) fn pack(value: &impl Serialize) -> Bytes {
    compress(&encode(value))
}

pub(crate) fn compress(plain: &[u8]) -> Bytes {
    lz4_flex::block::compress_prepend_size(plain).into()
}

pub(crate) fn unpack<T: DeserializeOwned>(what: impl std::fmt::Debug, bytes: &[u8]) -> StoreResult<T> {
    let plain =
        lz4_flex::block::uncompressed_size(bytes).ok().filter(|&(size, _)| size <= bytes.len() * MAX_COMPRESSION);
    let plain = plain.and_then(|(size, block)| lz4_flex::block::decompress(block, size).ok());
    decode(&what, &plain.ok_or_else(|| StoreError::Data(format!("{what:?} is damaged: it does not decompress")))?)
}
