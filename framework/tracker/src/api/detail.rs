//! One saga, with its steps and events.

use pavane::protocol::{EventId, Json, Name, Precondition, RunId, StepState, Timestamp};
use serde::{Deserialize, Serialize};

use super::{ParkedItem, SagaSummary};

/// A saga, in full. If it is older than the stream, some or all of its events may be missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SagaDetail {
    /// All that a list says of it.
    #[serde(flatten)]
    pub summary: SagaSummary,
    /// When its owner gives up.
    pub deadline: Option<Timestamp>,
    /// Its plan's steps.
    pub steps: Vec<StepDetail>,
    /// The steps that have to act next.
    pub waiting_for: Vec<Awaited>,
    /// Its events, each after its cause.
    pub events: Vec<EventDetail>,
    /// Its parked work.
    pub parked: Vec<ParkedItem>,
    /// The kind and id of the saga whose step started it.
    pub parent: Option<(Name, Name)>,
    /// The kinds and ids of its child sagas.
    pub children: Vec<(Name, String)>,
    /// Other runs of the same id, newest first.
    pub other_runs: Vec<RunId>,
    /// The id of its trace.
    pub trace_id: Option<String>,
}

/// One step of one saga.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepDetail {
    /// Its name in the plan.
    pub name: Name,
    /// The service that serves it, if one is known.
    pub service: Option<Name>,
    /// Where it stands.
    pub state: StepState,
    /// The steps directly upstream of it.
    pub after: Vec<Name>,
    /// Its phase and its parking. A command that carries these is refused if they have changed.
    pub seen: Precondition,
}

/// A step that a saga waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Awaited {
    /// Its name in the plan.
    pub step: Name,
    /// The service that serves it, if one is known.
    pub service: Option<Name>,
    /// When it should have answered.
    pub due: Option<Timestamp>,
    /// Its last error, if it is failing.
    pub error: Option<String>,
}

/// One event of a saga.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventDetail {
    /// Its id.
    pub id: EventId,
    /// Its wire name.
    pub name: Name,
    /// The service that emitted it.
    pub service: Name,
    /// When it was emitted.
    pub time: Timestamp,
    /// The event that led to it.
    pub cause: Option<EventId>,
    /// What it means, in words.
    pub summary: String,
    /// How a page should colour it.
    pub tone: Tone,
    /// Its body, with secret fields masked.
    pub body: Json,
}

/// What an event means for its saga.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    /// The saga has moved towards completion.
    Good,
    /// Something failed, was refused or was discarded.
    Bad,
    /// The saga was aborted, or is being compensated.
    Undo,
    /// None of those.
    Plain,
}

impl Tone {
    /// The word that stands for it in JSON, which is also its class on a page.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Bad => "bad",
            Self::Undo => "undo",
            Self::Plain => "plain",
        }
    }
}
