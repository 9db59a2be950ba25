//! Why a call on the broker failed.

use crate::model::cause::Cause;
use crate::model::error::{Error, ErrorKind};

pub(crate) type BusResult<T> = Result<T, Error>;

/// Why a message was not taken, or not answered.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// This message will never fit.
    #[error(transparent)]
    TooLarge(Cause),
    /// The user may not publish on this subject.
    #[error("this NATS user may not publish to {0}: add the subject to its permissions")]
    Denied(String),
    /// The user may not subscribe to its replies, as the server said in these words.
    #[error("this NATS user gets no replies ({0}): let it subscribe to `_INBOX.<service>.>`")]
    RepliesDenied(String),
    /// The stream or its account has no room.
    #[error(transparent)]
    Full(Cause),
    /// The stream refused the message for a reason that may pass.
    #[error(transparent)]
    Refused(Cause),
    /// The server or the stream cannot be reached, or did not answer.
    #[error(transparent)]
    Unavailable(Cause),
}

impl SendError {
    /// The error of a task that cannot go on without this message. `attempt` says what failed.
    pub fn into_error(self, attempt: &str) -> Error {
        let (kind, cause) = match self {
            Self::Denied(_) | Self::RepliesDenied(_) => {
                (ErrorKind::AccessDenied, self.to_string().into())
            }
            Self::Full(cause) => (ErrorKind::UnsuitableServer, cause),
            Self::TooLarge(cause) | Self::Refused(cause) => (ErrorKind::BrokerRefused, cause),
            Self::Unavailable(cause) => (ErrorKind::BrokerUnavailable, cause),
        };
        cause.context(attempt).into_error(kind)
    }

    /// A transient error whatever the reason, for a caller that is to try again in any case.
    pub(super) fn into_outage(self) -> Error {
        match self {
            Self::Unavailable(cause) => unavailable(cause),
            other => unavailable(Cause::of(other)),
        }
    }
}

/// The error for a broker that cannot serve a call for now.
pub(super) fn unavailable(cause: impl Into<Cause>) -> Error {
    cause.into().into_error(ErrorKind::BrokerUnavailable)
}
