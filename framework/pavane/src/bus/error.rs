//! Sorts the server's refusals into those that may pass by themselves and those that need a person.

use async_nats::jetstream::{self, ErrorCode};

use crate::Error;
use crate::ErrorKind;

/// Why a message was not taken.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// This message will never fit.
    #[error("{0}")]
    TooLarge(String),
    /// The user may not publish on this subject.
    #[error("this NATS user may not publish to {0}: add the subject to its permissions")]
    Denied(String),
    /// The user may not subscribe to its replies, as the server said in these words.
    #[error("this NATS user gets no replies ({0}): let it subscribe to `_INBOX.<service>.>`")]
    RepliesDenied(String),
    /// The stream or its account has no room.
    #[error("{0}")]
    Full(String),
    #[error("{0}")]
    Other(String),
}

impl SendError {
    /// Sorts a stream's answer to a message.
    pub(super) fn of(stream: &str, error: &jetstream::Error) -> Self {
        let text = error.to_string();
        match error.error_code() {
            ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM
            | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => Self::TooLarge(text),
            ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => Self::Full(format!(
                "the NATS account's storage is used up: {text}. Raise the account's limit"
            )),
            ErrorCode::STREAM_STORE_FAILED if text.starts_with("maximum ") => Self::Full(format!(
                "the stream {stream} is full: {text}. Raise its `max_bytes` or `max_msgs`"
            )),
            ErrorCode::STREAM_STORE_FAILED | ErrorCode::INSUFFICIENT_RESOURCES => {
                Self::Other(format!(
                    "the stream {stream} cannot store messages: {text}. Check the server's disk and its `max_file_store`"
                ))
            }
            _ => Self::Other(format!("the stream {stream} refused a message: {text}")),
        }
    }

    /// The error of a task that cannot go on without this message.
    pub fn into_error(self, attempt: &str) -> Error {
        let text = format!("{attempt}: {self}");
        match self {
            Self::Denied(_) | Self::RepliesDenied(_) | Self::Full(_) => {
                Error::new(ErrorKind::UnsuitableServer, text)
            }
            Self::TooLarge(_) | Self::Other(_) => Error::new(ErrorKind::BrokerRefused, text),
        }
    }
}

/// The error for a call that JetStream's API has refused.
pub(super) fn api_error(call: &str, error: &jetstream::Error) -> Error {
    let remedy = match error.error_code() {
        ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            "This NATS account has no JetStream: turn it on"
        }
        ErrorCode::STREAM_MAX_BYTES_REQUIRED => "Set PAVANE_STREAM_MAX_BYTES, such as to 1GiB",
        ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED => {
            "Set PAVANE_STREAM_MAX_BYTES to no more than the account allows"
        }
        ErrorCode::STORAGE_RESOURCES_EXCEEDED | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => {
            "Lower PAVANE_STREAM_MAX_BYTES, which is reserved for each replica of the event stream and of each \
             service's journal, or give the account more storage"
        }
        ErrorCode::MAXIMUM_STREAMS_LIMIT => {
            "Pavane needs one stream for events and one for each service: raise the account's limit"
        }
        ErrorCode::MAXIMUM_CONSUMERS_LIMIT => {
            "Pavane needs two consumers for each service and one for each view: raise the account's or the stream's limit"
        }
        ErrorCode::NO_LIMITS => {
            "Set PAVANE_STREAM_REPLICAS to a number of replicas that the account allows"
        }
        ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED => {
            "PAVANE_STREAM_REPLICAS is above 1, and NATS is not a cluster"
        }
        ErrorCode::CLUSTER_NO_PEERS if !error.to_string().contains("peer offline") => {
            "Too few nodes can hold the stream: set PAVANE_STREAM_REPLICAS, which is 3 by default, to no more than the \
             cluster has, and PAVANE_STREAM_MAX_BYTES to what they have room for"
        }
        ErrorCode::STREAM_SUBJECT_OVERLAP => {
            "Another stream has these subjects: change PAVANE_NAMESPACE"
        }
        ErrorCode::STREAM_INVALID_CONFIG => {
            "Change the PAVANE_STREAM_ settings, or create the stream yourself"
        }
        _ => return Error::new(ErrorKind::BrokerUnavailable, format!("{call}: {error}")),
    };
    Error::new(
        ErrorKind::UnsuitableServer,
        format!("NATS refused {call}: {error}. {remedy}"),
    )
}
