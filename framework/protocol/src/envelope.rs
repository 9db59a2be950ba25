//! An event, with all that travels beside its body.

use serde::{Deserialize, Serialize};

use crate::mask::is_same_field;
use crate::{
    Cause, EventId, Json, Name, Plan, RunId, Signal, StepIndex, StepOutcome, Timestamp, Topic,
    Trace, Version, WireError,
};

/// An event's body, with what it takes to decode it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Payload {
    /// The wire name.
    pub name: Name,
    /// The version of the body's shape, from 1.
    pub version: u32,
    /// The body.
    pub body: Json,
    /// The fields that the tracker treats apart, with commas: `?name` is searchable, and `!name` secret.
    #[serde(default)]
    pub fields: Name,
}

impl Payload {
    /// A body of version 1 with no marked fields.
    pub fn new(name: impl Into<Name>, body: Json) -> Self {
        Self {
            name: name.into(),
            version: 1,
            body,
            fields: Name::default(),
        }
    }

    /// Whether the field is marked searchable.
    pub fn is_searchable(&self, field: &str) -> bool {
        self.marks('?', field)
    }

    /// Whether the field is marked secret.
    pub fn is_secret(&self, field: &str) -> bool {
        self.marks('!', field)
    }

    fn marks(&self, sign: char, field: &str) -> bool {
        self.fields
            .split(',')
            .filter_map(|mark| mark.strip_prefix(sign))
            .any(|name| is_same_field(name, field))
    }
}

/// The saga that an event belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SagaRef {
    /// The kind of saga.
    pub kind: Name,
    /// The business id that it was started with.
    pub id: Name,
    /// Minted at the start.
    pub run: RunId,
    /// The plan as it was at the start.
    pub plan: Plan,
    /// When the owner gives up.
    pub deadline: Option<Timestamp>,
}

/// The entity whose change an event reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EmittingEntity {
    /// The entity's type.
    pub entity: Name,
    /// Its key.
    pub key: Name,
    /// Its version after the change.
    pub version: Version,
}

/// One event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The same in every copy.
    pub id: EventId,
    /// The service that emitted it.
    pub source: Name,
    /// When it was emitted, by the clock of that service's store.
    pub time: Timestamp,
    /// Its name and body.
    pub payload: Payload,
    /// The event that led to it.
    pub cause: Option<EventId>,
    /// The key that it is addressed to.
    pub to: Option<Name>,
    /// The entity that emitted it.
    pub emitter: Option<EmittingEntity>,
    /// The saga that it belongs to.
    pub saga: Option<SagaRef>,
    /// The step of that saga whose outcome it is.
    pub outcome: Option<(StepIndex, StepOutcome)>,
    /// The trace that it continues.
    pub trace: Trace,
}

impl Envelope {
    /// An event that belongs to nothing.
    pub fn new(id: EventId, source: Name, time: Timestamp, payload: Payload) -> Self {
        let trace = Trace::default();
        Self {
            id,
            source,
            time,
            payload,
            cause: None,
            to: None,
            emitter: None,
            saga: None,
            outcome: None,
            trace,
        }
    }

    /// The structure in its name.
    pub fn topic(&self) -> Topic<'_> {
        Topic::of(&self.payload.name)
    }

    /// What the event says about its saga, if anything.
    pub fn signal(&self) -> Result<Option<Signal>, WireError> {
        let Some(saga) = &self.saga else {
            return Ok(None);
        };
        let signal = match (self.outcome, self.topic()) {
            (
                Some((
                    step,
                    StepOutcome::Succeeded {
                        skipped,
                        completing,
                    },
                )),
                _,
            ) => Signal::Succeeded {
                step,
                skipped,
                completing,
            },
            (Some((step, StepOutcome::Rejected { begun })), _) => Signal::Rejected {
                step,
                begun,
                cause: Cause::Rejected(self.payload.clone()),
            },
            (None, Topic::Saga { .. }) => self
                .payload
                .body
                .parse()
                .map_err(|error| WireError::new("the body", error))?,
            (None, _) => return Ok(None),
        };
        match signal.step() {
            Some(step) if !saga.plan.all().contains(step) => {
                Err(WireError::new("the step", "it is not in the plan"))
            }
            _ => Ok(Some(signal)),
        }
    }
}
