//! The phases of a handler's work in a saga.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Which of a handler's methods is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The step or reaction itself.
    Forward,
    /// The method that makes a step's event once its child saga has succeeded.
    Then,
    /// The completion, which runs after a commit.
    Complete,
    /// The compensation, which runs after an abort.
    Compensate,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Forward => "forward",
            Self::Then => "then",
            Self::Complete => "complete",
            Self::Compensate => "compensate",
        })
    }
}
