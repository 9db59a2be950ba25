//! What a service reports to the tools about a saga in its store.
//!
//! The tools ask for these reports because a saga's events may have expired from the stream. No
//! report holds the body of an event.

use serde::{Deserialize, Serialize};

use crate::{EventId, Name, RawVerdict, RunId, SagaRef, StepSet, Timestamp};

/// A saga, as its owner's store holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SagaReport {
    /// The saga and its run.
    pub saga: SagaRef,
    /// When it was started.
    pub started: Timestamp,
    /// The verdict. A rejection in it has its name, but not its body.
    #[serde(rename = "decision")]
    pub verdict: Option<RawVerdict>,
    /// The steps that have nothing more to do about the verdict.
    pub settled: StepSet,
    /// When the last step was settled.
    #[serde(rename = "ended")]
    pub settled_at: Option<Timestamp>,
}

/// One step of one run, as its service's store holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepReport {
    /// The run.
    pub run: RunId,
    /// The step's name in the plan.
    pub step: Name,
    /// How far its forward phase has got.
    pub progress: StepProgress,
    /// The event that announced its parking, if it is parked.
    pub parking: Option<EventId>,
}

/// How far a step's forward phase has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepProgress {
    /// It has no result.
    Open,
    /// It waits for a `finish` or a child saga.
    Waiting,
    /// It did its work.
    Succeeded,
    /// It had nothing to do.
    Skipped,
    /// It will never succeed.
    Rejected,
}
