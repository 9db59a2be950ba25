//! What JetStream says about a stream, and what follows from that.

use std::time::Duration;

use async_nats::ServerInfo;
use async_nats::jetstream::stream::{DiscardPolicy, RetentionPolicy, StorageType};
use pavane_protocol::Timestamp;
use serde::Deserialize;

use crate::bus::StreamState;

/// `created` and `leader_since` stay text, since stores hold them in a stream's epoch as the server
/// wrote them.
#[derive(Deserialize)]
pub(super) struct StreamInfo {
    created: String,
    pub config: StreamSettings,
    state: Contents,
    cluster: Option<Cluster>,
    #[serde(rename = "ts")]
    now: Option<Timestamp>,
}

/// The settings of a stream that matter to Pavane. The server writes 0 or -1 for no limit.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct StreamSettings {
    pub subjects: Vec<String>,
    pub retention: RetentionPolicy,
    pub storage: StorageType,
    pub discard: DiscardPolicy,
    #[serde(rename = "max_age")]
    pub max_age_nanos: i64,
    pub max_bytes: i64,
    pub max_msgs: i64,
    pub max_msgs_per_subject: i64,
    pub max_msg_size: i64,
    pub deny_purge: bool,
    pub sealed: bool,
}

impl StreamSettings {
    pub fn max_age(&self) -> Option<Duration> {
        limit(self.max_age_nanos).map(Duration::from_nanos)
    }

    /// Whether the stream drops its oldest messages to stay within a size or a count.
    pub fn evicts(&self) -> bool {
        let has_limit = self.max_msgs > 0 || self.max_bytes > 0;
        has_limit && self.discard == DiscardPolicy::Old
    }
}

#[derive(Deserialize)]
struct Contents {
    messages: u64,
    bytes: u64,
    first_seq: u64,
    first_ts: Timestamp,
    last_seq: u64,
    last_ts: Timestamp,
    #[serde(default)]
    deleted: Vec<u64>,
}

#[derive(Deserialize)]
struct Cluster {
    /// A server that is in no cluster gives none.
    name: Option<String>,
    /// Only a replicated stream has one.
    raft_group: Option<String>,
    leader: Option<String>,
    /// Only the leader itself gives this.
    leader_since: Option<String>,
}

impl StreamInfo {
    /// While a stream has no leader, any of its nodes answers, however far behind that node is.
    pub fn is_from_leader(&self) -> bool {
        match &self.cluster {
            Some(cluster) if cluster.raft_group.is_some() => cluster.leader_since.is_some(),
            Some(cluster) if cluster.name.is_some() => cluster.leader.is_some(),
            _ => true,
        }
    }

    /// The first deleted sequence, if the leader has listed as many as are `expected`. The server
    /// lists them only when it is asked to.
    pub fn first_hole(&self, expected: u64) -> Option<u64> {
        let deleted = &self.state.deleted;
        if !self.is_from_leader() || deleted.len() as u64 != expected {
            return None;
        }
        deleted.iter().copied().min()
    }

    /// `server` is the one that the client is connected to, and `domain` the JetStream domain that
    /// the client asked in.
    pub fn state(&self, server: &ServerInfo, domain: Option<&str>) -> StreamState {
        let Self { config, state, .. } = self;
        let term = self.leaders_term(server, domain);

        let by_size = share_of_limit(state.bytes, config.max_bytes);
        let by_count = share_of_limit(state.messages, config.max_msgs);

        StreamState {
            first: state.first_seq,
            first_time: state.first_ts,
            last: state.last_seq,
            last_time: state.last_ts,
            messages: state.messages,
            epoch: term.map(|term| format!("{} {term}", self.created)),
            created: self.created.parse().unwrap_or_default(),
            now: self.now,
            retention: config.retention,
            max_age: config.max_age(),
            evicts: config.evicts(),
            max_bytes: limit(config.max_bytes),
            fullness: by_size.max(by_count),
            is_replicated: self
                .cluster
                .as_ref()
                .is_some_and(|cluster| cluster.raft_group.is_some()),
        }
    }

    /// A text that changes whenever the stream's leader restarts or is replaced, if that can be
    /// seen.
    fn leaders_term(&self, server: &ServerInfo, domain: Option<&str>) -> Option<String> {
        let is_on_this_server = match &self.cluster {
            Some(Cluster {
                leader: Some(leader),
                leader_since: Some(since),
                ..
            }) => return Some(format!("{leader} {since}")),
            Some(cluster) => {
                cluster.name.is_none() && cluster.leader.as_ref() == Some(&server.server_name)
            }
            None => server.jetstream && domain.is_none(),
        };
        // A server gets a new id each time that it starts, but shows it only to its own clients.
        if is_on_this_server {
            Some(server.server_id.clone())
        } else {
            None
        }
    }
}

fn limit(setting: i64) -> Option<u64> {
    u64::try_from(setting).ok().filter(|&limit| limit > 0)
}

fn share_of_limit(used: u64, setting: i64) -> f64 {
    match limit(setting) {
        Some(limit) => used as f64 / limit as f64,
        None => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The answer for an empty stream.
    fn info(cluster: Value) -> StreamInfo {
        let never = "0001-01-01T00:00:00Z";
        let json = json!({
            "created": "2026-01-02T03:04:05.12Z",
            "config": {},
            "state": {
                "messages": 0, "bytes": 0, "consumer_count": 0,
                "first_seq": 0, "first_ts": never, "last_seq": 0, "last_ts": never,
            },
            "cluster": cluster,
        });
        serde_json::from_value(json).unwrap()
    }

    fn epoch(cluster: Value, domain: Option<&str>) -> Option<String> {
        let server = ServerInfo {
            server_id: "ID".into(),
            server_name: "here".into(),
            jetstream: true,
            ..ServerInfo::default()
        };
        info(cluster).state(&server, domain).epoch
    }

    #[test]
    fn the_epoch_holds_the_times_as_the_server_wrote_them() {
        let cluster = json!({ "leader": "n1", "leader_since": "2026-02-03T00:00:00.5Z" });

        assert_eq!(
            epoch(cluster, None).unwrap(),
            "2026-01-02T03:04:05.12Z n1 2026-02-03T00:00:00.5Z"
        );
    }

    #[test]
    fn a_single_servers_restart_is_seen_only_by_its_own_clients() {
        let expected = "2026-01-02T03:04:05.12Z ID";

        assert_eq!(epoch(Value::Null, None).unwrap(), expected);
        assert_eq!(epoch(json!({ "leader": "here" }), None).unwrap(), expected);
        assert_eq!(epoch(json!({ "leader": "there" }), None), None);
        assert_eq!(epoch(Value::Null, Some("hub")), None);
    }

    #[test]
    fn a_follower_that_names_a_leader_is_not_taken_for_it() {
        let follower = info(json!({ "name": "c", "raft_group": "g", "leader": "n1" }));

        assert!(!follower.is_from_leader());
    }

    #[test]
    fn the_times_of_an_empty_stream_are_zero() {
        let state = info(Value::Null).state(&ServerInfo::default(), None);

        assert_eq!(state.first_time, Timestamp::default());
        assert_eq!(state.last_time, Timestamp::default());
    }
}
