//! The frozen layouts of the runtime's records, and the fields that they have gained since.
//!
//! No field or variant of a body may be added, removed or moved. A new field is listed in the body
//! with `#[serde(skip)]`, and is written to the trailer under a number that its record has never
//! used.
//!
//! Choose an *even* number, which older releases skip, and drop if they write the record again. An
//! odd number makes them refuse the whole record. [`pavane_protocol::stored`] calls these numbers
//! tags.

use std::sync::Arc;

use bytes::Bytes;
use pavane_protocol::stored::{
    As, Cause1, DecodeError, EmittingEntity1, Envelope1, FieldReader, FieldWriter, Layout, Owner1,
    Participant1, Payload1, Phase1, SagaRef1, Trace1,
};
use pavane_protocol::{
    Cause, EmittingEntity, Envelope, EventId, Name, Owner, Participant, Payload, Phase, SagaRef,
    Timestamp, Trace, Version,
};
use serde::{Deserialize, Serialize};

use crate::record::key::{Key, Scope};
use crate::record::{
    Claim, ClaimToken, Job, JobState, Obligations, Origin, Redo, RedoCall, Replay, ResultKind, Row,
    SagaKey, SagaRecord, StepResult, Work, WorkKey,
};
use crate::store::Record;

pavane_protocol::bodies! {
    SagaRecord1 => SagaRecord,
    Work1 => Work,
    Job1 => Job,
    StepResult1 => StepResult,
    Row1 => Row,
    Record1 => Record,
    Redo1 => Redo,
    Replay1 => Replay,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SagaRecord")]
pub(crate) struct SagaRecord1 {
    #[serde(with = "SagaRef1")]
    saga: SagaRef,
    #[serde(with = "Owner1")]
    owner: Owner,
    request: Option<u128>,
    parent: Option<WorkKey>,
    #[serde(with = "As::<Vec<Payload1>>")]
    outputs: Vec<Payload>,
    #[serde(with = "Trace1")]
    trace: Trace,
    started_at: Timestamp,
    settled_at: Option<Timestamp>,
    is_listed: bool,
    #[serde(skip)]
    never_began: bool,
    #[serde(skip)]
    remind_at: Option<Timestamp>,
    #[serde(skip)]
    verdict_row: Option<Version>,
}

const HAS_PIVOT_BEGUN: u8 = 2;
const NEVER_BEGAN: u8 = 4;
const REMIND_AT: u8 = 6;
const VERDICT_ROW: u8 = 8;

impl Layout for SagaRecord {
    type Body = SagaRecord1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(HAS_PIVOT_BEGUN, self.owner.has_pivot_begun.then_some(()));
        fields.put(NEVER_BEGAN, self.never_began.then_some(()));
        fields.put(REMIND_AT, self.remind_at);
        fields.put(VERDICT_ROW, self.verdict_row);
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.owner.has_pivot_begun = fields.take::<()>(HAS_PIVOT_BEGUN)?.is_some();
        self.never_began = fields.take::<()>(NEVER_BEGAN)?.is_some();
        self.remind_at = fields.take(REMIND_AT)?;
        self.verdict_row = fields.take(VERDICT_ROW)?;
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Work")]
pub(crate) struct Work1 {
    handler: Name,
    identity: Option<EventId>,
    scope: Scope,
    #[serde(with = "Origin1")]
    origin: Origin,
    #[serde(with = "Participant1")]
    step: Participant,
    #[serde(with = "As::<Vec<Payload1>>")]
    payloads: Vec<Payload>,
    #[serde(with = "As::<Option<StepResult1>>")]
    result: Option<StepResult>,
    child: Option<SagaKey>,
    #[serde(with = "As::<Option<Cause1>>")]
    abort: Option<Cause>,
    #[serde(with = "As::<Option<Job1>>")]
    job: Option<Job>,
    latest: Timestamp,
    is_forgettable: bool,
    #[serde(skip)]
    owes: Option<Obligations>,
    #[serde(skip)]
    is_at_most_once: bool,
    #[serde(skip)]
    accepted: Option<ResultKind>,
}

const OWES: u8 = 2;
const IS_AT_MOST_ONCE: u8 = 4;
const ACCEPTED: u8 = 6;

impl Layout for Work {
    type Body = Work1;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(
            OWES,
            self.owes.map(|owes| (owes.completion, owes.compensation)),
        );
        fields.put(IS_AT_MOST_ONCE, self.is_at_most_once.then_some(()));
        fields.put(
            ACCEPTED,
            self.accepted.map(|kind| kind == ResultKind::Success),
        );
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.owes = fields
            .take(OWES)?
            .map(|(completion, compensation)| Obligations {
                completion,
                compensation,
            });
        self.is_at_most_once = fields.take::<()>(IS_AT_MOST_ONCE)?.is_some();
        self.accepted = match fields.take(ACCEPTED)? {
            Some(true) => Some(ResultKind::Success),
            Some(false) => Some(ResultKind::Rejection),
            None => None,
        };
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "StepResult")]
struct StepResult1 {
    #[serde(with = "ResultKind1")]
    kind: ResultKind,
    #[serde(with = "Payload1")]
    event: Payload,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ResultKind")]
enum ResultKind1 {
    Rejection,
    Success,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin")]
struct Origin1 {
    event: Option<EventId>,
    #[serde(with = "As::<Option<SagaRef1>>")]
    saga: Option<SagaRef>,
    to: Option<Name>,
    #[serde(with = "As::<Option<EmittingEntity1>>")]
    emitter: Option<EmittingEntity>,
    #[serde(with = "Trace1")]
    trace: Trace,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Job")]
struct Job1 {
    #[serde(with = "Phase1")]
    phase: Phase,
    attempts: u32,
    error: String,
    #[serde(with = "JobState1")]
    state: JobState,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "JobState")]
enum JobState1 {
    Ready { trusted: bool },
    Later(Timestamp),
    Queued(Timestamp),
    Claimed(#[serde(with = "Claim1")] Claim),
    Parked(EventId),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Claim")]
struct Claim1 {
    token: ClaimToken,
    holder: Name,
    since: Timestamp,
    until: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Row")]
pub(crate) struct Row1 {
    #[serde(with = "As::<Vec<Record1>>")]
    writes: Vec<Record>,
    deletes: Vec<(Key, Version)>,
    #[serde(with = "As::<Vec<Arc<Envelope1>>>")]
    events: Vec<Arc<Envelope>>,
    #[serde(with = "As::<Vec<Redo1>>")]
    redo: Vec<Redo>,
}

impl Layout for Row {
    type Body = Row1;
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record")]
struct Record1 {
    key: Key,
    version: Version,
    due: Option<Timestamp>,
    value: Bytes,
}

/// Some of a snapshot's records, as the journal holds them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot(#[serde(with = "As::<Vec<Record1>>")] pub Vec<Record>);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Redo")]
struct Redo1 {
    #[serde(with = "Call1")]
    call: RedoCall,
    #[serde(with = "As::<Option<Replay1>>")]
    replay: Option<Replay>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "RedoCall")]
struct Call1 {
    handler: Name,
    #[serde(with = "Phase1")]
    phase: Phase,
    #[serde(with = "Origin1")]
    origin: Origin,
    attempt: u32,
    now: Timestamp,
    identity: EventId,
    scope: Scope,
    #[serde(with = "As::<Option<Cause1>>")]
    abort: Option<Cause>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Replay")]
struct Replay1 {
    #[serde(with = "As::<Vec<Payload1>>")]
    payloads: Vec<Payload>,
    entities: Vec<(Key, Option<(Version, Bytes)>)>,
    answer: u64,
}
