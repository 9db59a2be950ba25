//! What services tell operators, and operators tell services.

use serde::{Deserialize, Serialize};

use crate::{EventId, Json, Name, Phase, Plan, RunId, StepIndex, Timestamp};

/// A handler's failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    /// Names the work in an [`Order`].
    pub job: String,
    /// The handler.
    pub handler: Name,
    /// Its step, if it is one of the event's saga.
    pub step: Option<StepIndex>,
    /// Which of its methods failed.
    pub phase: Phase,
    /// Failed attempts so far.
    pub attempts: u32,
    /// The last error, cut short.
    pub error: String,
}

/// Something that a service announces for people to see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// An attempt failed, and another will follow.
    Failed(Trouble),
    /// The work waits for a person.
    Parked(Trouble),
    /// The work that this `Parked` event announced waits no longer.
    Unparked(EventId),
    /// An outside call has run for long, and its claim is being renewed.
    Claimed {
        /// The handler.
        handler: Name,
        /// The replica that makes the call.
        holder: Name,
        /// When the call started.
        since: Timestamp,
    },
    /// An operator's order was carried out, or refused.
    Answered {
        /// The order's event.
        order: EventId,
        /// Who gave it.
        by: String,
        /// Their reason.
        why: String,
        /// What was done, or why nothing was.
        result: Result<String, String>,
    },
    /// What the service handles.
    Manifest(Manifest),
}

impl Notice {
    /// The last word of the name of the event that carries this.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Failed(_) => "failed",
            Self::Parked(_) => "parked",
            Self::Unparked(_) => "unparked",
            Self::Claimed { .. } => "claimed",
            Self::Answered { .. } => "answered",
            Self::Manifest(_) => "manifest",
        }
    }
}

/// A service's handlers, and the plans that they were built with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The handlers.
    pub handlers: Vec<HandlerInfo>,
    /// The plan of each saga kind that it takes part in.
    pub plans: Vec<(Name, Plan)>,
    /// The events that its steps emit and its handlers read.
    pub events: Vec<EventShape>,
}

/// An event, as one build knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventShape {
    /// The wire name.
    pub name: Name,
    /// The version of its body.
    pub version: u32,
    /// The body's JSON Schema, if its type has one.
    pub schema: Option<Json>,
    /// The step that emits it, as `<kind>.<Step>`, and whether as a rejection.
    pub emitted_by: Vec<(Name, bool)>,
}

/// One handler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandlerInfo {
    /// Unique within its service.
    pub name: Name,
    /// What it is.
    pub kind: HandlerKind,
    /// The names of the events that make it run.
    pub events: Vec<Name>,
}

/// What a handler is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandlerKind {
    /// A step of a plan.
    Step {
        /// The saga's kind.
        saga: Name,
        /// The step's name.
        step: Name,
    },
    /// Follows sagas of this kind from outside their plan.
    Guest(Name),
    /// Reacts to an event.
    Reaction,
    /// Reacts to a timer.
    Timer,
    /// Folds events into a read model.
    View,
}

/// An operator's request to one service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    /// Who asks.
    pub by: String,
    /// Their reason.
    pub why: String,
    /// What they ask for.
    pub action: Action,
}

/// What an operator can ask for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Try failed work again now, with a fresh count of attempts.
    Retry(Target),
    /// Drop failed work. A step's forward phase counts as failed, which aborts its saga.
    Discard(Target),
    /// Record an outcome that a person brought about.
    Resolve(Target, Resolution),
    /// Abort a saga that the service owns.
    Abort {
        /// The saga's kind.
        kind: Name,
        /// Its id.
        id: String,
    },
    /// Fill a view again beside the old one, then swap it in.
    Rebuild(Name),
    /// Offer a stretch of the stream to a handler or view again. It handles only what it has not handled.
    Replay {
        /// The handler or view.
        handler: Name,
        /// The first stream sequence.
        from: u64,
        /// Only the events of the saga with this id.
        saga: Option<String>,
    },
}

/// The work that an action is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// See [`Trouble::job`].
    Job(String),
    /// A step of a run, failed or not.
    Step(RunId, Name),
}

/// An outcome given by hand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// A compensation, completion or reaction is done.
    Done,
    /// A step succeeded with this event body.
    Succeeded(Json),
    /// A step rejected with this event body.
    Rejected(Json),
}
