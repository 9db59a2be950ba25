//! The blobs' bodies, as release 0.1 wrote them.
//!
//! They are frozen: no field or variant here may be added, removed or moved. A new field of a live
//! type is `#[serde(skip)]` here, and goes into the blob's trailer.

use std::collections::{BTreeMap, BTreeSet};

use pavane::protocol::stored::{As, Phase1, RawVerdict1, SagaRef1};
use pavane::protocol::{
    Contract, EventId, EventShape, HandlerInfo, HandlerKind, Json, Manifest, Name, Phase, Plan,
    RawVerdict, SagaRef, StepIndex, StepSet, Timestamp, TrackedSaga, bodies, parked_job,
};
use serde::{Deserialize, Serialize};

use crate::api::ParkedItem;

bodies!(HandlerInfo1 => HandlerInfo, EventShape1 => EventShape);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TrackedSaga")]
pub(super) struct Track1 {
    #[serde(with = "SagaRef1")]
    saga: SagaRef,
    started: Timestamp,
    #[serde(with = "As::<Option<RawVerdict1>>")]
    verdict: Option<RawVerdict>,
    settled_at: Option<Timestamp>,
    services: BTreeMap<StepIndex, Name>,
    answered_at: BTreeMap<StepIndex, Timestamp>,
    trace: Option<(Timestamp, Name)>,
    succeeded: StepSet,
    skipped: StepSet,
    rejected: StepSet,
    waiting: StepSet,
    settled: StepSet,
    overdue: bool,
    parked: BTreeMap<EventId, StepIndex>,
    unparked: BTreeSet<EventId>,
    /// It is in the trailer.
    #[serde(skip)]
    discarded: StepSet,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ParkedItem1 {
    id: EventId,
    service: Name,
    handler: Name,
    #[serde(with = "Phase1")]
    phase: Phase,
    needs_outcome: bool,
    error: String,
    attempts: u32,
    time: Timestamp,
    saga: Option<(Name, Name)>,
    /// It is stored without its phase and its parking, because a tracker of release 0.1 hands it to
    /// the service as it is.
    job: String,
}

impl From<ParkedItem> for ParkedItem1 {
    fn from(item: ParkedItem) -> Self {
        let bare_job = item.job.split('.').next().unwrap_or_default();
        Self {
            id: item.id,
            service: item.service,
            handler: item.handler,
            phase: item.phase,
            needs_outcome: item.needs_outcome,
            error: item.error,
            attempts: item.attempts,
            time: item.time,
            saga: item.saga,
            job: bare_job.into(),
        }
    }
}

impl From<ParkedItem1> for ParkedItem {
    fn from(stored: ParkedItem1) -> Self {
        Self {
            id: stored.id,
            service: stored.service,
            handler: stored.handler,
            phase: stored.phase,
            needs_outcome: stored.needs_outcome,
            error: stored.error,
            attempts: stored.attempts,
            time: stored.time,
            saga: stored.saga,
            job: parked_job(&stored.job, stored.phase, stored.id),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Manifest")]
pub(super) struct Manifest1 {
    #[serde(with = "As::<Vec<HandlerInfo1>>")]
    handlers: Vec<HandlerInfo>,
    plans: Vec<(Name, Plan)>,
    #[serde(with = "As::<Vec<EventShape1>>")]
    events: Vec<EventShape>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "HandlerInfo")]
struct HandlerInfo1 {
    name: Name,
    #[serde(with = "HandlerKind1")]
    kind: HandlerKind,
    events: Vec<Name>,
    /// It is in the trailer.
    #[serde(skip)]
    contract: Option<Contract>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "HandlerKind")]
enum HandlerKind1 {
    Step { saga: Name, step: Name },
    Guest(Name),
    Reaction,
    Timer,
    View,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "EventShape")]
struct EventShape1 {
    name: Name,
    version: u32,
    schema: Option<Json>,
    emitted_by: Vec<(Name, bool)>,
}
