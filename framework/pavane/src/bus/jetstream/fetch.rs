//! Fetches a single message from a stream's leader.
//!
//! The message comes as data inside JSON. So this can read one that the client's own parser would
//! refuse, and marks it as malformed.

use std::time::SystemTime;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::RawMessage;
use async_nats::{HeaderMap, HeaderName, StatusCode};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::Value;

use super::JetStream;
use crate::bus::error::unavailable;
use crate::bus::{BusResult, Message, StoredMessage, Stream};
use crate::model::cause::Cause;

#[derive(Deserialize)]
struct Answer {
    message: RawMessage,
}

impl JetStream {
    /// `request` says which message is wanted. Only the stream's leader answers this call, whereas
    /// any node may answer a direct get.
    pub(super) async fn fetch(
        &self,
        stream: &Stream,
        request: Value,
    ) -> BusResult<Option<StoredMessage>> {
        let call = self.stream_call("MSG.GET", stream);
        let absent = ErrorCode::NO_MESSAGE_FOUND;
        match self.api.look_up(&call, &request, absent).await? {
            Some(Answer { message }) => Ok(Some(decode(message)?)),
            None => Ok(None),
        }
    }
}

fn decode(raw: RawMessage) -> BusResult<StoredMessage> {
    let from_base64 = |text: &str| {
        let decoded = BASE64_STANDARD.decode(text);
        decoded.map_err(|error| unavailable(Cause::of(error)))
    };
    let header_block = from_base64(raw.headers.as_deref().unwrap_or_default())?;
    let parsed = read_headers(&header_block);
    let is_malformed = parsed.is_malformed || is_malformed_subject(&raw.subject);

    let message = Message {
        subject: raw.subject.into(),
        headers: parsed.headers,
        body: from_base64(&raw.payload)?.into(),
    };
    let time = SystemTime::from(raw.time).into();
    let mut stored = StoredMessage::new(raw.sequence, time, message);
    stored.is_malformed = is_malformed;
    Ok(stored)
}

fn is_malformed_subject(subject: &str) -> bool {
    // The server writes the replacement character for bytes that are not UTF-8.
    subject.contains(char::is_whitespace) || subject.contains(char::REPLACEMENT_CHARACTER)
}

struct ParsedHeaders {
    /// The headers that can be read.
    headers: HeaderMap,
    /// The client's own parser would refuse the block.
    is_malformed: bool,
}

fn read_headers(block: &[u8]) -> ParsedHeaders {
    let text = String::from_utf8_lossy(block);
    let mut lines = text.lines().peekable();
    let starts_well = lines.next().is_none_or(is_version_line);
    let mut is_malformed = !starts_well || str::from_utf8(block).is_err();

    let mut headers = HeaderMap::new();
    while let Some(line) = lines.next() {
        let Some((name, value)) = split_header(line) else {
            is_malformed |= !line.is_empty();
            continue;
        };
        // A line that starts with a space continues the value before it.
        let mut value = value.to_owned();
        while let Some(more) = lines.next_if(|line| line.starts_with(char::is_whitespace)) {
            value.push_str(more);
        }
        headers.append(name, value.trim());
    }

    ParsedHeaders {
        headers,
        is_malformed,
    }
}

fn split_header(line: &str) -> Option<(HeaderName, &str)> {
    let (name, value) = line.split_once(':')?;
    Some((name.parse().ok()?, value))
}

/// The first line of a block is `NATS/1.0`, which a status and its description may follow.
fn is_version_line(line: &str) -> bool {
    let Some(rest) = line.strip_prefix("NATS/1.0") else {
        return false;
    };
    let status = rest.trim().split(' ').next().unwrap_or_default().trim();
    status.is_empty() || status.parse::<StatusCode>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sound_headers_of_a_malformed_block_are_kept() {
        let malformed: [&[u8]; 5] = [
            b"NATS/1.0\r\nTill Number: 4\r\nid: 7\r\n\r\n",
            b"NATS/1.0\r\nno colon\r\nid: 7\r\n\r\n",
            b"NATS/1.0\r\ntown: K\xf6ln\r\nid: 7\r\n\r\n",
            b"NATS/1.0 fine\r\nid: 7\r\n\r\n",
            b"HTTP/1.1\r\nid: 7\r\n\r\n",
        ];
        for block in malformed {
            let parsed = read_headers(block);
            assert!(parsed.is_malformed, "{}", block.escape_ascii());
            assert_eq!(parsed.headers.get("id").unwrap().as_str(), "7");
        }
    }

    #[test]
    fn a_block_that_the_client_reads_is_not_malformed() {
        for block in [
            "",
            "NATS/1.0\r\n\r\n",
            "NATS/1.0 404 None\r\nlong: one\r\n two\r\n\r\n",
        ] {
            assert!(!read_headers(block.as_bytes()).is_malformed, "{block:?}");
        }
    }
}
