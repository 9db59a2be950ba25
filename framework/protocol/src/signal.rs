//! What steps and owners tell each other.

use compact_str::format_compact;
use serde::{Deserialize, Serialize};

use crate::{Name, Payload, Plan, RunId, StepIndex, StepSet};

/// Why a saga was aborted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A step rejected with this event.
    Rejected(Payload),
    /// The saga's deadline passed, or the named step's.
    Deadline(Option<Name>),
    /// A caller, participant or operator asked.
    Requested {
        /// Who asked.
        by: String,
        /// The reason that they gave.
        why: String,
    },
    /// A step that may not be retried failed.
    Failed {
        /// The step's name.
        step: Name,
        /// What went wrong.
        error: String,
    },
    /// This is a child saga, and its parent was aborted.
    Parent,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Rejected(event) => write!(f, "rejected with {}", event.name),
            Self::Deadline(None) => write!(f, "the deadline passed"),
            Self::Deadline(Some(step)) => write!(f, "the deadline of {step} passed"),
            Self::Requested { by, why } => write!(f, "requested by {by}: {why}"),
            Self::Failed { step, error } => write!(f, "{step} failed: {error}"),
            Self::Parent => write!(f, "the parent saga was aborted"),
        }
    }
}

/// A saga's verdict.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RawVerdict {
    /// Every step succeeded.
    Commit,
    /// Every step that ran is to be undone.
    Abort(Cause),
}

impl RawVerdict {
    /// Whether this is a commit or an abort.
    pub fn kind(&self) -> VerdictKind {
        match self {
            Self::Commit => VerdictKind::Commit,
            Self::Abort(_) => VerdictKind::Abort,
        }
    }
}

/// A verdict without the cause of an abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VerdictKind {
    /// The saga is committed.
    Commit,
    /// The saga is aborted.
    Abort,
}

/// What a user's event means for the step that emitted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)] // as in `Signal`
pub enum StepOutcome {
    Succeeded { skipped: bool, completing: StepSet },
    Rejected { begun: bool },
}

/// One fact about one saga. Hearing it twice, or out of order, is harmless.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// A step succeeded. It travels as the step's own event.
    Succeeded {
        /// Which step.
        step: StepIndex,
        /// Whether it had nothing to do.
        skipped: bool,
        /// Of this step and those above it, the ones that have work to do after a commit.
        completing: StepSet,
    },
    /// A step will never succeed. With a rejection of its own, it travels as that event.
    Rejected {
        /// Which step.
        step: StepIndex,
        /// Whether it has something to undo all the same.
        begun: bool,
        /// Why.
        cause: Cause,
    },
    /// A step waits for a call, a `finish` or a child saga. The tracker listens, and the owner to its pivot.
    Waiting {
        /// Which step.
        step: StepIndex,
        /// The kind and id of its child saga.
        child: Option<(Name, String)>,
        /// The step is the pivot, and may have had its effect, so it can no longer reject.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_pivot_begun: bool,
    },
    /// A participant asks the owner to abort.
    Cancel(Cause),
    /// The owner asks the pivot to reject.
    #[serde(rename = "halt")]
    CancelPivot(Cause),
    /// The owner's verdict.
    #[serde(rename = "decided")]
    Verdict {
        /// Commit or abort.
        #[serde(rename = "decision")]
        verdict: RawVerdict,
        /// The steps that have nothing to do about it.
        settled: StepSet,
    },
    /// A step has done its part of a commit.
    Completed(StepIndex),
    /// A step has done its part of an abort, and so has every step below it.
    Compensated(StepIndex),
    /// The saga is taking too long, and awaits these steps.
    Overdue(StepSet),
    /// Every step is settled.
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
    /// The name of [`Self::Completed`].
    pub const COMPLETED: &'static str = "completed";
    /// The name of [`Self::Compensated`].
    pub const COMPENSATED: &'static str = "compensated";
    /// The name of [`Self::Overdue`].
    pub const OVERDUE: &'static str = "overdue";
    /// The name of [`Self::CancelPivot`].
    pub const CANCEL_PIVOT: &'static str = "halt";
    /// The name of a [`Self::Verdict`] that commits.
    pub const COMMITTED: &'static str = "committed";
    /// The name of a [`Self::Verdict`] that aborts.
    pub const ABORTED: &'static str = "aborted";
    /// The name of [`Self::Settled`].
    pub const SETTLED: &'static str = "ended";

    /// The last word of the name of the event that carries this.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Succeeded { .. } => Self::SUCCEEDED,
            Self::Rejected { .. } => Self::REJECTED,
            Self::Waiting { .. } => Self::WAITING,
            Self::Cancel(_) => Self::CANCEL,
            Self::CancelPivot(_) => Self::CANCEL_PIVOT,
            Self::Verdict {
                verdict: RawVerdict::Commit,
                ..
            } => Self::COMMITTED,
            Self::Verdict { .. } => Self::ABORTED,
            Self::Completed(_) => Self::COMPLETED,
            Self::Compensated(_) => Self::COMPENSATED,
            Self::Overdue(_) => Self::OVERDUE,
            Self::Settled(_) => Self::SETTLED,
        }
    }

    /// The verdict, if this says that the saga has ended. A commit that leaves no step anything to do says so itself.
    pub fn settled_verdict(&self, plan: &Plan) -> Option<&RawVerdict> {
        match self {
            Self::Verdict {
                verdict: commit @ RawVerdict::Commit,
                settled,
            } if settled.covers(plan.all()) => Some(commit),
            Self::Settled(verdict) => Some(verdict),
            _ => None,
        }
    }

    /// The step that says this, unless the owner does.
    pub fn step(&self) -> Option<StepIndex> {
        match *self {
            Self::Succeeded { step, .. }
            | Self::Rejected { step, .. }
            | Self::Waiting { step, .. } => Some(step),
            Self::Completed(step) | Self::Compensated(step) => Some(step),
            _ => None,
        }
    }
}

/// The structure in an event's name. Pavane's own names start with their source, so that one NATS permission covers
/// all that a service publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic<'a> {
    /// A user's event.
    User(&'a str),
    /// `<source>.pavane.saga.<kind>.<word>`: a [`Signal`], or the [`Topic::FORGOTTEN`] list.
    Saga {
        /// The saga's kind.
        kind: &'a str,
        /// See [`Signal::name`].
        signal: &'a str,
    },
    /// `<source>.pavane.verdict.<kind>`: a [`Signal::Verdict`] that is said again, for steps and guests alone.
    Verdict(&'a str),
    /// `<source>.pavane.order.<service>`: an operator's [`OperatorCommand`](crate::OperatorCommand) to that service.
    OperatorCommand(&'a str),
    /// `<source>.pavane.<word>`: a [`Notice`](crate::Notice).
    Notice(&'a str),
}

impl<'a> Topic<'a> {
    /// The word of the event that lists runs whose records may now be deleted.
    pub const FORGOTTEN: &'static str = "forgotten";

    /// Reads a name.
    pub fn of(name: &'a str) -> Self {
        let mut words = name.splitn(5, '.').skip(1);
        match [(); 4].map(|()| words.next()) {
            [Some("pavane"), Some("saga"), Some(kind), Some(word)] => {
                Self::Saga { kind, signal: word }
            }
            [Some("pavane"), Some("verdict"), Some(kind), None] => Self::Verdict(kind),
            [Some("pavane"), Some("order"), Some(service), None] => Self::OperatorCommand(service),
            [Some("pavane"), word, ..] => Self::Notice(word.unwrap_or_default()),
            _ => Self::User(name),
        }
    }

    /// Whether Pavane defines the event.
    pub fn is_internal(self) -> bool {
        !matches!(self, Self::User(_))
    }

    /// The name under which `source` publishes this.
    pub fn name(self, source: &str) -> Name {
        match self {
            Self::User(name) => name.into(),
            Self::Saga { kind, signal: word } => {
                format_compact!("{source}.pavane.saga.{kind}.{word}")
            }
            Self::Verdict(kind) => format_compact!("{source}.pavane.verdict.{kind}"),
            Self::OperatorCommand(service) => format_compact!("{source}.pavane.order.{service}"),
            Self::Notice(word) => format_compact!("{source}.pavane.{word}"),
        }
    }

    /// The NATS filter that matches this from any source.
    pub fn filter(self) -> Name {
        self.name("*")
    }
}

impl RunId {
    /// The id of the child saga that a step of this run starts.
    pub fn child_id(self, step: &str) -> String {
        format!("{self}.{step}")
    }
}
