//! What a store tells the tools of a saga, whose events may have left the stream. None of it holds an event's body.

use serde::{Deserialize, Serialize};

use crate::step::Forward;
use crate::{EventId, Name, Owner, Participant, RawVerdict, RunId, SagaRef, StepSet, Timestamp};

/// A saga, as its owner's store holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SagaReport {
    /// Which saga.
    pub saga: SagaRef,
    /// When it was started.
    pub started: Timestamp,
    /// The verdict. A rejection in it has its name alone.
    #[serde(rename = "decision")]
    pub verdict: Option<RawVerdict>,
    /// The steps that have nothing more to do about the verdict.
    pub settled: StepSet,
    /// When every step was settled.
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
    /// It waits for a `finish` or a child.
    Waiting,
    /// It did its work.
    Succeeded,
    /// It had nothing to do.
    Skipped,
    /// It will never succeed.
    Rejected,
}

impl Owner {
    /// The steps that have nothing more to do about the verdict.
    pub fn settled(&self) -> StepSet {
        self.settled
    }
}

impl Participant {
    /// How far its forward phase has got.
    pub fn progress(&self) -> StepProgress {
        match self.forward {
            Forward::Idle => StepProgress::Open,
            Forward::Waiting | Forward::ChildReady => StepProgress::Waiting,
            Forward::Succeeded => StepProgress::Succeeded,
            Forward::Skipped => StepProgress::Skipped,
            Forward::Rejected => StepProgress::Rejected,
        }
    }
}
