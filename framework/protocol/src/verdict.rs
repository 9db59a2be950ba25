//! A saga's verdict, and the causes of an abort.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Name, Payload};

/// The owner's one decision on a saga. A rejection in it is not decoded into the user's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RawVerdict {
    /// Every step succeeded.
    Commit,
    /// Every step that ran must be compensated.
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

/// Why a saga was aborted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A step rejected with this event.
    Rejected(Payload),
    /// The deadline of the named step passed, or with no name that of the saga.
    Deadline(Option<Name>),
    /// A caller, a participant or an operator asked for the abort.
    Requested {
        /// Who asked.
        by: String,
        /// The reason that they gave.
        why: String,
    },
    /// A step failed, and may not be retried.
    Failed {
        /// The step's name.
        step: Name,
        /// What went wrong.
        error: String,
    },
    /// This is a child saga, and its parent was aborted.
    Parent,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
