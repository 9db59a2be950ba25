//! The signals by which the steps and the owner of a saga coordinate.

use serde::{Deserialize, Serialize};

use crate::{Cause, Name, Plan, RawVerdict, StepIndex, StepSet};

/// What a user's event means for the step that emitted it. It travels in the event's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepOutcome {
    /// The event stands for [`Signal::Succeeded`].
    Succeeded {
        /// Whether the step had nothing to do.
        skipped: bool,
        /// Of this step and those upstream, the ones that have work to do after a commit.
        completing: StepSet,
    },
    /// The event stands for [`Signal::Rejected`], and is its cause.
    Rejected {
        /// Whether the step has something to compensate although it rejected.
        begun: bool,
    },
}

/// One fact about one run of a saga. Receiving it twice, or out of order, is harmless.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// A step succeeded. This travels as the step's own event.
    Succeeded {
        /// The step.
        step: StepIndex,
        /// Whether it had nothing to do.
        skipped: bool,
        /// Of this step and those upstream, the ones that have work to do after a commit.
        completing: StepSet,
    },
    /// A step will never succeed. If it has a rejection event of its own, this travels as that
    /// event.
    Rejected {
        /// The step.
        step: StepIndex,
        /// Whether it has something to compensate although it rejected.
        begun: bool,
        /// Why it rejected.
        cause: Cause,
    },
    /// A step waits for an outside call, a `finish` or a child saga. The tracker shows this, and
    /// the owner listens for it from the pivot.
    Waiting {
        /// The step.
        step: StepIndex,
        /// The kind and id of its child saga.
        child: Option<(Name, String)>,
        /// Whether the step is the pivot and may have had its effect, so that it cannot reject.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_pivot_begun: bool,
    },
    /// A participant asks the owner to abort.
    Cancel(Cause),
    /// The owner asks the pivot to reject.
    #[serde(rename = "halt")]
    CancelPivot(Cause),
    /// The owner announces its verdict.
    #[serde(rename = "decided")]
    Verdict {
        /// A commit or an abort.
        #[serde(rename = "decision")]
        verdict: RawVerdict,
        /// The steps that have nothing to do about it.
        settled: StepSet,
    },
    /// A step has done its part of a commit.
    Completed(StepIndex),
    /// A step has done its part of an abort, and so has every step downstream of it.
    Compensated(StepIndex),
    /// The owner announces that the saga is taking too long, and is waiting for these steps.
    Overdue(StepSet),
    /// The owner announces that every step is settled.
    #[serde(rename = "ended")]
    Settled(RawVerdict),
}

impl Signal {
    /// The name of [`Self::Succeeded`].
    pub const SUCCEEDED: &'static str = "succeeded";
    /// The name of [`Self::Rejected`].
    pub const REJECTED: &'static str = "rejected";
    /// The name of [`Self::Waiting`].
    pub const WAITING: &'static str = "waiting";
    /// The name of [`Self::Cancel`].
    pub const CANCEL: &'static str = "cancel";
    /// The name of [`Self::CancelPivot`].
    pub const CANCEL_PIVOT: &'static str = "halt";
    /// The name of a [`Self::Verdict`] that commits.
    pub const COMMITTED: &'static str = "committed";
    /// The name of a [`Self::Verdict`] that aborts.
    pub const ABORTED: &'static str = "aborted";
    /// The name of [`Self::Completed`].
    pub const COMPLETED: &'static str = "completed";
    /// The name of [`Self::Compensated`].
    pub const COMPENSATED: &'static str = "compensated";
    /// The name of [`Self::Overdue`].
    pub const OVERDUE: &'static str = "overdue";
    /// The name of [`Self::Settled`].
    pub const SETTLED: &'static str = "ended";

    /// The signal's name, which is the last word in the name of the event that carries it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Succeeded { .. } => Self::SUCCEEDED,
            Self::Rejected { .. } => Self::REJECTED,
            Self::Waiting { .. } => Self::WAITING,
            Self::Cancel(_) => Self::CANCEL,
            Self::CancelPivot(_) => Self::CANCEL_PIVOT,
            Self::Verdict { verdict, .. } => match verdict {
                RawVerdict::Commit => Self::COMMITTED,
                RawVerdict::Abort(_) => Self::ABORTED,
            },
            Self::Completed(_) => Self::COMPLETED,
            Self::Compensated(_) => Self::COMPENSATED,
            Self::Overdue(_) => Self::OVERDUE,
            Self::Settled(_) => Self::SETTLED,
        }
    }

    /// The verdict, if this signal says that the saga is settled.
    ///
    /// A commit that leaves no step anything to do says so too, and no [`Self::Settled`] is
    /// published after it.
    pub fn settled_verdict(&self, plan: &Plan) -> Option<&RawVerdict> {
        match self {
            Self::Verdict { verdict, settled }
                if *verdict == RawVerdict::Commit && settled.covers(plan.all()) =>
            {
                Some(verdict)
            }
            Self::Settled(verdict) => Some(verdict),
            _ => None,
        }
    }

    /// The step that the signal is from. The owner's signals and a cancel have none.
    pub fn step(&self) -> Option<StepIndex> {
        match *self {
            Self::Succeeded { step, .. }
            | Self::Rejected { step, .. }
            | Self::Waiting { step, .. }
            | Self::Completed(step)
            | Self::Compensated(step) => Some(step),
            Self::Cancel(_)
            | Self::CancelPivot(_)
            | Self::Verdict { .. }
            | Self::Overdue(_)
            | Self::Settled(_) => None,
        }
    }
}
