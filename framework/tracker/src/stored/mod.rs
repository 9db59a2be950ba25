//! The frozen layouts of the tables' blobs. No field or variant here may be added, removed or moved.
//!
//! Each blob is a body as release 0.1 wrote it, and a [trailer](pavane::protocol::stored) with the format's
//! number and all that has been added since. A tracker of that release ignores the trailer, so the two can share tables.

use std::collections::{BTreeMap, BTreeSet};

use pavane::Error;
use pavane::protocol::stored::{
    self, As, DecodeError, Envelope1, FieldReader, FieldWriter, Layout, Phase1, RawVerdict1,
    SagaRef1,
};
use pavane::protocol::{
    Contract, Envelope, EventId, EventShape, HandlerInfo, HandlerKind, Json, Manifest, Name, Phase,
    Plan, RawVerdict, SagaRef, StepIndex, StepSet, Timestamp, TrackedSaga, bodies, parked_job,
};
use serde::{Deserialize, Serialize};
use serde_with::FromInto;

use crate::ParkedItem;
use pavane::ErrorKind;

/// A value that a table holds as a blob.
pub trait Stored: Sized {
    fn encode(self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Error>;
}

impl<T> Stored for T
where
    Blob<T>: Layout,
{
    fn encode(self) -> Vec<u8> {
        stored::encode(&Blob(self))
    }

    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        stored::decode(bytes).map(|Blob(value)| value).map_err(|error| match error {
            DecodeError::Damaged(_) => Error::new(ErrorKind::Damaged, format!(
                "a row of the tracker's tables {error}. A tracker with an empty store fills them again from the stream"
            )),
            DecodeError::Newer(_) => Error::new(ErrorKind::StoreUnavailable, format!("a row of the tracker's tables {error}")),
        })
    }
}

/// Lets this crate give a layout to the types of another.
pub struct Blob<T>(T);

/// Declares the body of a [`Blob`].
macro_rules! blob {
    ($body:ident, $remote:literal, $live:ty, $with:literal) => {
        #[derive(Serialize, Deserialize)]
        #[serde(remote = $remote)]
        pub struct $body(#[serde(with = $with)] $live);

        bodies!($body => Blob<$live>);
    };
}

blob!(TrackBlob, "Blob::<TrackedSaga>", TrackedSaga, "Track1");
blob!(
    EventsBlob,
    "Blob::<Vec<Envelope>>",
    Vec<Envelope>,
    "As::<Vec<Envelope1>>"
);
blob!(
    ParkedBlob,
    "Blob::<ParkedItem>",
    ParkedItem,
    "As::<FromInto<ParkedItem1>>"
);
blob!(ManifestBlob, "Blob::<Manifest>", Manifest, "Manifest1");
bodies!(HandlerInfo1 => HandlerInfo, EventShape1 => EventShape);

impl Layout for Blob<TrackedSaga> {
    type Body = TrackBlob;

    fn write_fields(&self, fields: &mut FieldWriter) {
        fields.put(
            DISCARDED,
            Some(self.0.discarded).filter(|steps| !steps.is_empty()),
        );
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        self.0.discarded = fields.take(DISCARDED)?.unwrap_or_default();
        Ok(())
    }
}

impl Layout for Blob<Vec<Envelope>> {
    type Body = EventsBlob;
}

impl Layout for Blob<ParkedItem> {
    type Body = ParkedBlob;
}

impl Layout for Blob<Manifest> {
    type Body = ManifestBlob;

    fn write_fields(&self, fields: &mut FieldWriter) {
        let contracts = Vec::from_iter(self.0.handlers.iter().map(|handler| &handler.contract));
        fields.put(
            CONTRACTS,
            Json::of(&contracts)
                .ok()
                .filter(|_| contracts.iter().any(|each| each.is_some())),
        );
    }

    fn read_fields(&mut self, fields: &mut FieldReader<'_>) -> Result<(), DecodeError> {
        let Some(json) = fields.take::<Json>(CONTRACTS)? else {
            return Ok(());
        };
        let contracts: Vec<Option<Contract>> = json
            .parse()
            .map_err(|error| DecodeError::Newer(error.to_string()))?;
        for (handler, contract) in self.0.handlers.iter_mut().zip(contracts) {
            handler.contract = contract;
        }
        Ok(())
    }
}

/// The tag of a track's discarded steps.
const DISCARDED: u8 = 2;
/// The tag of each handler's contract, in JSON so that a contract can grow.
const CONTRACTS: u8 = 2;

#[derive(Serialize, Deserialize)]
#[serde(remote = "TrackedSaga")]
struct Track1 {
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
    #[serde(skip)]
    discarded: StepSet,
}

#[derive(Serialize, Deserialize)]
struct ParkedItem1 {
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
    /// Without its phase and its parking, since a tracker of release 0.1 hands it to the service as it is.
    job: String,
}

impl From<ParkedItem> for ParkedItem1 {
    fn from(item: ParkedItem) -> Self {
        let ParkedItem {
            id,
            service,
            handler,
            phase,
            needs_outcome,
            error,
            attempts,
            time,
            saga,
            job,
        } = item;
        let job = job.split('.').next().unwrap_or_default().into();
        Self {
            id,
            service,
            handler,
            phase,
            needs_outcome,
            error,
            attempts,
            time,
            saga,
            job,
        }
    }
}

impl From<ParkedItem1> for ParkedItem {
    fn from(stored: ParkedItem1) -> Self {
        let ParkedItem1 {
            id,
            service,
            handler,
            phase,
            needs_outcome,
            error,
            attempts,
            time,
            saga,
            job,
        } = stored;
        let job = parked_job(&job, phase, id);
        Self {
            id,
            service,
            handler,
            phase,
            needs_outcome,
            error,
            attempts,
            time,
            saga,
            job,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Manifest")]
struct Manifest1 {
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

#[cfg(test)]
mod tests;
