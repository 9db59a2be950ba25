//! The notices that services publish for operators and their tools.

use serde::{Deserialize, Serialize};

use crate::{EventId, Manifest, Name, Phase, StepIndex, Timestamp};

/// A handler's failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandlerFailure {
    /// The id by which an [`OperatorCommand`](crate::OperatorCommand) names the failed work.
    pub job: String,
    /// The handler.
    pub handler: Name,
    /// The handler's position in the plan, if it is a step of the event's saga.
    pub step: Option<StepIndex>,
    /// Which of its methods failed.
    pub phase: Phase,
    /// How many attempts have failed so far.
    pub attempts: u32,
    /// The last error, cut short.
    pub error: String,
}

/// What an operator did to one phase of a handler's work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intervention {
    /// Which action was taken.
    pub action: ActionTaken,
    /// The handler.
    pub handler: Name,
    /// The handler's position in the plan, if it is a step of the event's saga.
    pub step: Option<StepIndex>,
    /// The phase that the work was in.
    pub phase: Phase,
}

impl Intervention {
    /// The step whose compensation or completion was dropped, and so has never been carried out.
    pub fn discarded_step(&self) -> Option<StepIndex> {
        match (self.action, self.phase) {
            (ActionTaken::Discarded, Phase::Complete | Phase::Compensate) => self.step,
            _ => None,
        }
    }
}

/// What an operator can do to a handler's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionTaken {
    /// The work runs again.
    Retried,
    /// A person says that they did the work.
    Resolved,
    /// The work was dropped, and nobody did it.
    Discarded,
}

/// Something that a service announces for people to see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// An attempt failed, and another will follow.
    Failed(HandlerFailure),
    /// The work is parked, and waits for an operator.
    Parked(HandlerFailure),
    /// The work that the `Parked` event with this id announced is no longer parked.
    Unparked(EventId),
    /// An outside call has been running for a long time, and its claim is being renewed.
    Claimed {
        /// The handler.
        handler: Name,
        /// The replica that makes the call.
        holder: Name,
        /// When the call started.
        since: Timestamp,
    },
    /// An operator command was carried out, or refused.
    #[serde(rename = "answered")]
    CommandAnswered {
        /// The id of the event that carried the command.
        #[serde(rename = "order")]
        command: EventId,
        /// Who gave it.
        by: String,
        /// Their reason.
        why: String,
        /// What was done, or why nothing was.
        result: Result<String, String>,
        /// What was done to a handler's work, if the command concerned such work and succeeded.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        intervention: Option<Intervention>,
    },
    /// What the service handles.
    Manifest(Manifest),
}

impl Notice {
    /// The notice's name, which is the last word in the name of the event that carries it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Failed(_) => "failed",
            Self::Parked(_) => "parked",
            Self::Unparked(_) => "unparked",
            Self::Claimed { .. } => "claimed",
            Self::CommandAnswered { .. } => "answered",
            Self::Manifest(_) => "manifest",
        }
    }
}
