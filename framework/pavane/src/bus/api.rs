//! The answers of JetStream's API, as far as Pavane reads them.

use std::collections::BTreeSet;

use async_nats::{HeaderMap, HeaderName, ServerInfo, StatusCode};
use base64::prelude::*;
use pavane_protocol::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::pull::failed;
use super::{BusResult, ConsumerState, Message, StoredMessage, StreamState, streams};

#[derive(Deserialize)]
pub(super) struct StreamInfo {
    /// Kept as the server wrote it, because it is a part of the epoch that stores hold.
    created: String,
    pub config: streams::Existing,
    state: State,
    cluster: Option<Cluster>,
    ts: Option<Timestamp>,
}

#[derive(Deserialize)]
struct State {
    messages: u64,
    bytes: u64,
    first_seq: u64,
    first_ts: Timestamp,
    last_seq: u64,
    last_ts: Timestamp,
    /// Only given when it is asked for.
    #[serde(default)]
    deleted: Vec<u64>,
}

#[derive(Deserialize)]
struct Cluster {
    name: Option<String>,
    /// Only a replicated stream has one.
    raft_group: Option<String>,
    leader: Option<String>,
    /// Only the leader itself gives this.
    leader_since: Option<String>,
}

impl StreamInfo {
    /// While a stream has no leader, any of its nodes answers, however far behind it is.
    pub fn is_from_leader(&self) -> bool {
        match &self.cluster {
            Some(Cluster {
                raft_group: Some(_),
                leader_since,
                ..
            }) => leader_since.is_some(),
            Some(Cluster {
                name: Some(_),
                leader,
                ..
            }) => leader.is_some(),
            _ => true,
        }
    }

    /// The first deleted sequence, if the leader has listed all of the holes that are `expected`.
    pub fn first_hole(&self, expected: u64) -> Option<u64> {
        let is_whole_list = self.is_from_leader() && self.state.deleted.len() as u64 == expected;
        self.state
            .deleted
            .iter()
            .copied()
            .min()
            .filter(|_| is_whole_list)
    }

    /// `server` is the one that the client is connected to.
    pub fn into_state(self, server: &ServerInfo, has_domain: bool) -> StreamState {
        let is_replicated = self
            .cluster
            .as_ref()
            .is_some_and(|cluster| cluster.raft_group.is_some());
        let life = match self.cluster {
            Some(Cluster {
                leader: Some(leader),
                leader_since: Some(since),
                ..
            }) => Some(format!("{leader} {since}")),
            // A server gets a new id each time that it starts, but only the one that we talk to shows it.
            Some(Cluster {
                name: None, leader, ..
            }) if leader.as_ref() == Some(&server.server_name) => Some(server.server_id.clone()),
            None if server.jetstream && !has_domain => Some(server.server_id.clone()),
            _ => None,
        };
        StreamState {
            first: self.state.first_seq,
            first_time: self.state.first_ts,
            last: self.state.last_seq,
            last_time: self.state.last_ts,
            messages: self.state.messages,
            epoch: life.map(|life| format!("{} {life}", self.created)),
            created: self.created.parse().unwrap_or_default(),
            now: self.ts,
            retention: self.config.retention,
            max_age: self.config.max_age(),
            evicts: self.config.evicts(),
            max_bytes: self.config.max_bytes(),
            fullness: self.config.fullness(self.state.bytes, self.state.messages),
            is_replicated,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct ConsumerInfo {
    created: Timestamp,
    pub config: Value,
    delivered: Position,
    ack_floor: Position,
    pub num_pending: u64,
    num_ack_pending: u64,
}

#[derive(Deserialize)]
struct Position {
    stream_seq: u64,
}

impl ConsumerInfo {
    pub fn filters(&self) -> BTreeSet<String> {
        BTreeSet::deserialize(&self.config["filter_subjects"]).unwrap_or_default()
    }

    pub fn into_state(self) -> ConsumerState {
        ConsumerState {
            created: self.created,
            delivered: self.delivered.stream_seq,
            acknowledged: self.ack_floor.stream_seq,
            backlog: self.num_pending + self.num_ack_pending,
            filters: self.filters(),
        }
    }
}

/// The answer to a request for one message.
#[derive(Deserialize)]
pub(super) struct Found {
    message: Encoded,
}

#[derive(Deserialize)]
struct Encoded {
    subject: String,
    seq: u64,
    time: Timestamp,
    #[serde(default)]
    hdrs: String,
    #[serde(default)]
    data: String,
}

impl Found {
    pub fn into_stored(self) -> BusResult<StoredMessage> {
        let Encoded {
            subject,
            seq,
            time,
            hdrs,
            data,
        } = self.message;
        let (headers, has_odd_headers) =
            read_headers(&BASE64_STANDARD.decode(hdrs).map_err(failed)?);
        // The server writes the replacement character for bytes that are not UTF-8.
        let has_odd_subject = subject
            .contains(|char: char| char.is_whitespace() || char == char::REPLACEMENT_CHARACTER);
        let is_odd = has_odd_headers || has_odd_subject;
        let body = BASE64_STANDARD.decode(data).map_err(failed)?.into();
        Ok(StoredMessage {
            is_odd,
            ..StoredMessage::new(
                seq,
                time,
                Message {
                    subject: subject.into(),
                    headers,
                    body,
                },
            )
        })
    }
}

/// The headers that can be read, and whether the client's own parser would refuse the block.
fn read_headers(block: &[u8]) -> (HeaderMap, bool) {
    let text = String::from_utf8_lossy(block);
    let mut lines = text.lines().peekable();
    let mut is_odd = !lines.next().is_none_or(is_version_line) || str::from_utf8(block).is_err();
    let mut headers = HeaderMap::new();
    while let Some(line) = lines.next() {
        match line
            .split_once(':')
            .map(|(name, value)| (name.parse::<HeaderName>(), value))
        {
            Some((Ok(name), value)) => {
                let mut value = value.to_owned();
                while let Some(more) = lines.next_if(|line| line.starts_with(char::is_whitespace)) {
                    value.push_str(more);
                }
                headers.append(name, value.trim());
            }
            _ => is_odd |= !line.is_empty(),
        }
    }
    (headers, is_odd)
}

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
    fn the_sound_headers_of_an_odd_block_are_kept() {
        let odd: [&[u8]; 5] = [
            b"NATS/1.0\r\nTill Number: 4\r\nid: 7\r\n\r\n",
            b"NATS/1.0\r\nno colon\r\nid: 7\r\n\r\n",
            b"NATS/1.0\r\ntown: K\xf6ln\r\nid: 7\r\n\r\n",
            b"NATS/1.0 fine\r\nid: 7\r\n\r\n",
            b"HTTP/1.1\r\nid: 7\r\n\r\n",
        ];
        for block in odd {
            let (headers, is_odd) = read_headers(block);
            assert!(is_odd, "{}", block.escape_ascii());
            assert_eq!(headers.get("id").unwrap().as_str(), "7");
        }
    }

    #[test]
    fn a_block_that_the_client_reads_is_not_odd() {
        for block in [
            "",
            "NATS/1.0\r\n\r\n",
            "NATS/1.0 404 None\r\nlong: one\r\n two\r\n\r\n",
        ] {
            assert!(!read_headers(block.as_bytes()).1, "{block:?}");
        }
    }
}
