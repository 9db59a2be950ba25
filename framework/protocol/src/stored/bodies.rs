//! The frozen layouts of the protocol's types. Each has the name of its type, and its format
//! number.
//!
//! No field or variant here may be added, removed or moved. It may be renamed, because no name is
//! stored.
//!
//! When a live type gains a field, this file stops compiling. List the field here with
//! `#[serde(skip)]`, and store it in the trailer of each record that holds the type.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::As;
use crate::owner::{Deadline, Stage};
use crate::participant::{Child, Forward};
use crate::{
    Cause, EmittingEntity, Envelope, EventId, Json, Name, Owner, Participant, Payload, Phase, Plan,
    RawVerdict, RunId, SagaRef, StepIndex, StepOutcome, StepSet, Timestamp, Trace, VerdictKind,
    Version,
};

crate::bodies! {
    Payload1 => Payload,
    SagaRef1 => SagaRef,
    EmittingEntity1 => EmittingEntity,
    Trace1 => Trace,
    StepOutcome1 => StepOutcome,
    Envelope1 => Envelope,
    Cause1 => Cause,
    RawVerdict1 => RawVerdict,
    Phase1 => Phase,
    Child1 => Child,
    VerdictKind1 => VerdictKind,
    Deadline1 => Deadline,
}

/// A stored [`Payload`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Payload")]
pub struct Payload1 {
    name: Name,
    version: u32,
    body: Json,
    fields: Name,
}

/// A stored [`SagaRef`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "SagaRef")]
pub struct SagaRef1 {
    kind: Name,
    id: Name,
    run: RunId,
    plan: Plan,
    deadline: Option<Timestamp>,
}

/// A stored [`EmittingEntity`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "EmittingEntity")]
pub struct EmittingEntity1 {
    entity: Name,
    key: Name,
    version: Version,
}

/// A stored [`Trace`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Trace")]
pub struct Trace1 {
    parent: String,
    state: String,
    baggage: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "StepOutcome")]
enum StepOutcome1 {
    Succeeded { skipped: bool, completing: StepSet },
    Rejected { begun: bool },
}

/// A stored [`Envelope`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Envelope")]
pub struct Envelope1 {
    id: EventId,
    source: Name,
    time: Timestamp,
    #[serde(with = "Payload1")]
    payload: Payload,
    cause: Option<EventId>,
    to: Option<Name>,
    #[serde(with = "As::<Option<EmittingEntity1>>")]
    emitter: Option<EmittingEntity>,
    #[serde(with = "As::<Option<SagaRef1>>")]
    saga: Option<SagaRef>,
    #[serde(with = "As::<Option<(super::Same, StepOutcome1)>>")]
    outcome: Option<(StepIndex, StepOutcome)>,
    #[serde(with = "Trace1")]
    trace: Trace,
}

/// A stored [`Cause`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Cause")]
#[allow(missing_docs)]
pub enum Cause1 {
    Rejected(#[serde(with = "Payload1")] Payload),
    Deadline(Option<Name>),
    Requested { by: String, why: String },
    Failed { step: Name, error: String },
    Parent,
}

/// A stored [`RawVerdict`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "RawVerdict")]
#[allow(missing_docs)]
pub enum RawVerdict1 {
    Commit,
    Abort(#[serde(with = "Cause1")] Cause),
}

/// A stored [`Phase`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Phase")]
#[allow(missing_docs)]
pub enum Phase1 {
    Forward,
    Then,
    Complete,
    Compensate,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Forward")]
enum Forward1 {
    Idle,
    Waiting,
    ChildReady,
    Succeeded,
    Skipped,
    Rejected,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Child")]
enum Child1 {
    Running,
    HasVerdict,
    Settled,
}

/// The order of the variants makes the stored byte 0 for an abort, and 1 for a commit.
#[derive(Serialize, Deserialize)]
#[serde(remote = "VerdictKind")]
enum VerdictKind1 {
    Abort,
    Commit,
}

/// A stored [`Participant`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Participant")]
pub struct Participant1 {
    has_direct_trigger: bool,
    succeeded_parents: StepSet,
    completing: StepSet,
    #[serde(with = "Forward1")]
    forward: Forward,
    is_in_flight: bool,
    has_begun: bool,
    has_outside_result: bool,
    #[serde(with = "As::<Option<Cause1>>")]
    cancel_request: Option<Cause>,
    #[serde(with = "As::<Option<Child1>>")]
    child: Option<Child>,
    #[serde(with = "As::<Option<VerdictKind1>>")]
    verdict: Option<VerdictKind>,
    settled: StepSet,
    has_carried_out_verdict: bool,
    has_announced: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Stage")]
enum Stage1 {
    Running,
    WaitingForPivot,
    Ready,
    Decided(#[serde(with = "RawVerdict1")] RawVerdict),
    Settled(#[serde(with = "RawVerdict1")] RawVerdict),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Deadline")]
struct Deadline1 {
    step: Option<StepIndex>,
    at: Timestamp,
}

/// A stored [`Owner`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Owner")]
pub struct Owner1 {
    #[serde(with = "Stage1")]
    stage: Stage,
    is_child: bool,
    succeeded: StepSet,
    completing: StepSet,
    settled: StepSet,
    #[serde(with = "As::<Vec<Deadline1>>")]
    deadlines: Vec<Deadline>,
    overdue_after: Duration,
    overdue_at: Option<Timestamp>,
    #[serde(skip)]
    has_pivot_begun: bool,
}
