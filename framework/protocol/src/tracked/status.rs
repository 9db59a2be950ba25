//! Derives where a tracked saga and its steps stand from the facts that are known.

use serde::{Deserialize, Serialize};

use super::TrackedSaga;
use crate::{EventId, Phase, RawVerdict, StepIndex, StepSet, Timestamp};

/// Defines an enum whose variants each have one name, for JSON, URLs and pages alike.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $text)] $variant,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that the API uses.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

named_enum! {
    /// Where a saga stands.
    Status {
        /// It has no verdict.
        Running = "running",
        /// It is committed, and not yet settled.
        Completing = "completing",
        /// It is aborted, and not yet settled.
        Compensating = "compensating",
        /// It is committed and settled.
        Completed = "completed",
        /// It is aborted and settled.
        Compensated = "compensated",
        /// A step is parked, or the saga is overdue.
        NeedsAttention = "needs_attention",
    }
}

named_enum! {
    /// Where a step stands.
    StepState {
        /// Some of its triggers have not arrived.
        Pending = "pending",
        /// It is triggered, and has no result.
        Running = "running",
        /// It waits for an outside call, a `finish` or a child saga.
        Waiting = "waiting",
        /// It did its work, and there is no verdict.
        Succeeded = "succeeded",
        /// It had nothing to do.
        Skipped = "skipped",
        /// It rejected.
        Rejected = "rejected",
        /// It has yet to do its part of the commit.
        Completing = "completing",
        /// It is committed and settled.
        Completed = "completed",
        /// It has yet to do its part of the abort.
        Compensating = "compensating",
        /// It ran, and was compensated.
        Compensated = "compensated",
        /// An operator dropped its compensation or its completion, so nobody has carried that out.
        Discarded = "discarded",
        /// The abort came before it had a result.
        Cancelled = "cancelled",
        /// It waits for an operator.
        Parked = "parked",
    }
}

impl TrackedSaga {
    /// Where the saga stands.
    pub fn status(&self) -> Status {
        let is_settled = self.settled_at.is_some();
        match self.verdict {
            Some(RawVerdict::Commit) if is_settled => Status::Completed,
            Some(RawVerdict::Abort(_)) if is_settled => Status::Compensated,
            _ if self.overdue || !self.parked_steps().is_empty() => Status::NeedsAttention,
            Some(RawVerdict::Commit) => Status::Completing,
            Some(RawVerdict::Abort(_)) => Status::Compensating,
            None => Status::Running,
        }
    }

    /// Where a step stands.
    pub fn state(&self, step: StepIndex) -> StepState {
        if self.parked_steps().contains(step) {
            return StepState::Parked;
        }
        if self.discarded.contains(step) {
            return StepState::Discarded;
        }
        if self.skipped.contains(step) {
            return StepState::Skipped;
        }
        if self.rejected.contains(step) {
            return StepState::Rejected;
        }

        let is_settled = self.settled.contains(step);
        let has_run = self.succeeded.contains(step) || self.waiting.contains(step);
        match self.verdict {
            Some(RawVerdict::Commit) if is_settled => StepState::Completed,
            Some(RawVerdict::Commit) => StepState::Completing,
            Some(RawVerdict::Abort(_)) if !is_settled => StepState::Compensating,
            Some(RawVerdict::Abort(_)) if has_run => StepState::Compensated,
            Some(RawVerdict::Abort(_)) => StepState::Cancelled,
            None if self.succeeded.contains(step) => StepState::Succeeded,
            None if self.waiting.contains(step) => StepState::Waiting,
            None if self.have_parents_succeeded(step) => StepState::Running,
            None => StepState::Pending,
        }
    }

    /// The steps that have to act before anything else can happen.
    pub fn waiting_for(&self) -> StepSet {
        let unsettled = self.saga.plan.all() - self.settled;
        let able: StepSet = unsettled
            .iter()
            .filter(|&step| self.can_act(step))
            .collect();

        // Once every step has succeeded or one has rejected, the saga waits for its owner's
        // verdict. The owner is the service of the first step.
        if self.verdict.is_none() && (able.is_empty() || !self.rejected.is_empty()) {
            return StepSet::of(0);
        }
        able
    }

    /// The phase of the steps that the saga is waiting for.
    pub fn phase(&self) -> Phase {
        match self.verdict {
            None => Phase::Forward,
            Some(RawVerdict::Commit) => Phase::Complete,
            Some(RawVerdict::Abort(_)) => Phase::Compensate,
        }
    }

    /// When the last of a step's triggers was emitted, or `None` if one has not been.
    pub fn triggered(&self, step: StepIndex) -> Option<Timestamp> {
        let mut latest = self.started;
        for parent in self.saga.plan.step(step).parents.iter() {
            latest = latest.max(*self.answered_at.get(&parent)?);
        }
        Some(latest)
    }

    /// The id of the saga's trace.
    pub fn trace_id(&self) -> Option<&str> {
        self.trace.as_ref().map(|(_, id)| id.as_str())
    }

    /// The work that is still parked: the event that announced each parking, and its step.
    pub fn parkings(&self) -> impl Iterator<Item = (EventId, StepIndex)> {
        self.parked
            .iter()
            .map(|(&id, &step)| (id, step))
            .filter(|(id, step)| !self.unparked.contains(id) && !self.settled.contains(*step))
    }

    fn parked_steps(&self) -> StepSet {
        self.parkings().map(|(_, step)| step).collect()
    }

    /// Whether an unsettled step has work that no other step holds up.
    fn can_act(&self, step: StepIndex) -> bool {
        let has_succeeded = self.succeeded.contains(step);
        match self.verdict {
            None => self.have_parents_succeeded(step) && !has_succeeded,
            Some(RawVerdict::Commit) => true,
            Some(RawVerdict::Abort(_)) => {
                !has_succeeded || self.settled.covers(self.saga.plan.children(step))
            }
        }
    }

    fn have_parents_succeeded(&self, step: StepIndex) -> bool {
        self.succeeded.covers(self.saga.plan.step(step).parents)
    }
}
