//! What services tell operators.

use serde::{Deserialize, Serialize};

use crate::{EventId, Manifest, Name, Phase, StepIndex, Timestamp};

/// A handler's failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandlerFailure {
    /// Names the work in an [`OperatorCommand`](crate::OperatorCommand).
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

/// What an operator did to one phase of a handler's work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intervention {
    /// Which action was taken.
    pub action: ActionTaken,
    /// The handler.
    pub handler: Name,
    /// Its step, if it is one of the event's saga.
    pub step: Option<StepIndex>,
    /// The phase that the work was in.
    pub phase: Phase,
}

impl Intervention {
    /// The step whose compensation or completion was dropped, and so has never been carried out.
    pub fn discarded_step(&self) -> Option<StepIndex> {
        self.step.filter(|_| {
            self.action == ActionTaken::Discarded
                && matches!(self.phase, Phase::Complete | Phase::Compensate)
        })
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
    /// The work waits for a person.
    Parked(HandlerFailure),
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
    #[serde(rename = "answered")]
    CommandAnswered {
        /// The order's event.
        #[serde(rename = "order")]
        command: EventId,
        /// Who gave it.
        by: String,
        /// Their reason.
        why: String,
        /// What was done, or why nothing was.
        result: Result<String, String>,
        /// What was done to a handler's work, if the order was about any and was carried out.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        intervention: Option<Intervention>,
    },
    /// What the service handles.
    Manifest(Manifest),
}

impl Notice {
    /// The last word of the name of the event that carries this.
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
