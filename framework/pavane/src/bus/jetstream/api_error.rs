//! Sorts JetStream's refusals into those that may pass by themselves and those that need a person.

use async_nats::jetstream::{self, ErrorCode};

use crate::bus::SendError;
use crate::model::cause::Cause;
use crate::model::error::{Error, ErrorKind};

/// The error for a message that a stream has refused.
pub(super) fn message_refused(stream: &str, error: jetstream::Error) -> SendError {
    let code = error.error_code();
    // The server has one code for a stream that is at its limit and for a disk that fails.
    let is_at_limit = error.to_string().starts_with("maximum ");
    let cause = Cause::of(error);

    match code {
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
            SendError::TooLarge(cause)
        }
        ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => SendError::Full(
            cause
                .context("the NATS account's storage is used up")
                .advise("Raise the account's limit"),
        ),
        ErrorCode::STREAM_STORE_FAILED if is_at_limit => SendError::Full(
            cause
                .context(&format!("the stream {stream} is full"))
                .advise("Raise its `max_bytes` or `max_msgs`"),
        ),
        ErrorCode::STREAM_STORE_FAILED | ErrorCode::INSUFFICIENT_RESOURCES => SendError::Refused(
            cause
                .context(&format!("the stream {stream} cannot store messages"))
                .advise("Check the server's disk and its `max_file_store`"),
        ),
        _ => SendError::Refused(cause.context(&format!("the stream {stream} refused a message"))),
    }
}

/// The error for a call that JetStream's API has refused.
pub(super) fn call_refused(call: &str, error: jetstream::Error) -> Error {
    let remedy = remedy(&error);
    let cause = Cause::of(error);
    match remedy {
        Some(remedy) => cause
            .context(&format!("NATS refused {call}"))
            .advise(remedy)
            .into_error(ErrorKind::UnsuitableServer),
        None => cause.context(call).into_error(ErrorKind::BrokerRefused),
    }
}

/// What a person has to do about a refusal. It is `None` if the refusal may pass by itself.
fn remedy(error: &jetstream::Error) -> Option<&'static str> {
    let remedy = match error.error_code() {
        ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            "This NATS account has no JetStream: turn it on"
        }
        ErrorCode::STREAM_MAX_BYTES_REQUIRED => "Set PAVANE_STREAM_MAX_BYTES, such as to 1GiB",
        ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED => {
            "Set PAVANE_STREAM_MAX_BYTES to no more than the account allows"
        }
        ErrorCode::STORAGE_RESOURCES_EXCEEDED | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => {
            "Lower PAVANE_STREAM_MAX_BYTES, which is reserved for each replica of the event stream \
             and of each service's journal, or give the account more storage"
        }
        ErrorCode::MAXIMUM_STREAMS_LIMIT => {
            "Pavane needs one stream for events and one for each service: raise the account's limit"
        }
        ErrorCode::MAXIMUM_CONSUMERS_LIMIT => {
            "Pavane needs two consumers for each service and one for each view: raise the \
             account's or the stream's limit"
        }
        ErrorCode::NO_LIMITS => {
            "Set PAVANE_STREAM_REPLICAS to a number of replicas that the account allows"
        }
        ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED => {
            "PAVANE_STREAM_REPLICAS is above 1, and NATS is not a cluster"
        }
        // A node that is offline may come back, and only the server's words tell of one.
        ErrorCode::CLUSTER_NO_PEERS if !error.to_string().contains("peer offline") => {
            "Too few nodes can hold the stream: set PAVANE_STREAM_REPLICAS, which is 3 by default, \
             to no more than the cluster has, and PAVANE_STREAM_MAX_BYTES to what they have room \
             for"
        }
        ErrorCode::STREAM_SUBJECT_OVERLAP => {
            "Another stream has these subjects: change PAVANE_NAMESPACE"
        }
        ErrorCode::STREAM_INVALID_CONFIG => {
            "Change the PAVANE_STREAM_ settings, or create the stream yourself"
        }
        _ => return None,
    };
    Some(remedy)
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn refusal(code: u32, description: &str) -> jetstream::Error {
        let json = serde_json::json!({ "code": 503, "err_code": code, "description": description });
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn a_full_stream_needs_a_person_and_a_failing_disk_may_pass() {
        let store_failed = 10077;
        let full = message_refused("events", refusal(store_failed, "maximum bytes exceeded"));
        let failing = message_refused("events", refusal(store_failed, "input/output error"));

        assert_eq!(full.into_error("x").kind(), ErrorKind::UnsuitableServer);
        assert_eq!(failing.into_error("x").kind(), ErrorKind::BrokerRefused);
    }

    #[test]
    fn the_servers_refusal_reaches_the_caller_as_the_source() {
        let of_call = call_refused("STREAM.INFO.events", refusal(10008, "unavailable"));
        let of_message = message_refused("events", refusal(10008, "unavailable")).into_error("x");

        assert!(of_call.source().unwrap().is::<jetstream::Error>());
        assert!(of_message.source().unwrap().is::<jetstream::Error>());
    }
}
