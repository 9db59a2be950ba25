//! The configuration of Pavane's streams and consumers.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Retention, Start, subject_matches};
use crate::Config;

/// A killed replica's events go to another after this long. A live one keeps saying that it is working.
pub(crate) const ACK_WAIT: Duration = Duration::from_secs(8);

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Its dedupe window is the server's default: two minutes, or less where the server has a limit.
pub(super) fn events(config: &Config, name: &str) -> Value {
    let mut stream = stream(config, name, &format!("{}.event.>", config.namespace));
    stream["max_age"] = nanos(config.stream_retention).into();
    stream
}

/// A stream that drops nothing by itself, as a journal must be: its service trims it. When it is full, it refuses more.
pub(super) fn stream(config: &Config, name: &str, subject: &str) -> Value {
    let mut stream = json!({ "name": name, "subjects": [subject], "storage": "file" });
    if let Some(bytes) = config.stream_max_bytes {
        stream["max_bytes"] = i64::try_from(bytes).unwrap_or(i64::MAX).into();
        stream["discard"] = "new".into();
    }
    stream
}

pub(super) fn consumer(
    start: Start,
    filters: impl IntoIterator<Item: AsRef<str>>,
    more: Value,
) -> Value {
    let mut config = match start {
        Start::Sequence(0 | 1) => json!({ "deliver_policy": "all" }),
        Start::Sequence(sequence) => {
            json!({ "deliver_policy": "by_start_sequence", "opt_start_seq": sequence })
        }
        Start::Time(time) => json!({ "deliver_policy": "by_start_time", "opt_start_time": time }),
        Start::New => json!({ "deliver_policy": "new" }),
    };
    config["filter_subjects"] = filters
        .into_iter()
        .map(|filter| Value::from(filter.as_ref()))
        .collect();
    more.as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| config[key] = value.clone());
    config
}

pub(super) fn durable(name: &str) -> Value {
    json!({ "durable_name": name, "ack_policy": "explicit", "ack_wait": nanos(ACK_WAIT), "max_ack_pending": 20_000 })
}

pub(super) fn reader(name: &str) -> Value {
    let threshold = nanos(Duration::from_secs(20));
    json!({ "name": name, "ack_policy": "none", "mem_storage": true, "num_replicas": 1, "inactive_threshold": threshold })
}

/// The filters of both sets, less those that another one covers, since NATS refuses such a pair.
pub(super) fn union(existing: &BTreeSet<String>, wanted: &BTreeSet<String>) -> BTreeSet<String> {
    let all = existing | wanted;
    let covers = |wide: &str, narrow: &str| {
        subject_matches(wide, narrow) && (wide.ends_with('>') || !narrow.ends_with('>'))
    };
    all.iter()
        .filter(|filter| {
            !all.iter()
                .any(|other| other != *filter && covers(other, filter))
        })
        .cloned()
        .collect()
}

/// The settings of an existing stream that decide whether it suits.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Existing {
    subjects: Vec<String>,
    pub retention: Retention,
    storage: String,
    max_age: u64,
    max_msgs: i64,
    max_bytes: i64,
    max_msgs_per_subject: i64,
    discard: String,
    deny_purge: bool,
    sealed: bool,
    pub max_msg_size: i64,
    pub num_replicas: usize,
}

impl Existing {
    pub fn max_age(&self) -> Option<Duration> {
        (self.max_age > 0).then(|| Duration::from_nanos(self.max_age))
    }

    pub fn max_bytes(&self) -> Option<u64> {
        u64::try_from(self.max_bytes)
            .ok()
            .filter(|&bytes| bytes > 0)
    }

    /// The share of its tighter limit that this much takes.
    pub fn fullness(&self, bytes: u64, messages: u64) -> f64 {
        let share = |used: u64, limit: i64| {
            if limit > 0 {
                used as f64 / limit as f64
            } else {
                0.0
            }
        };
        share(bytes, self.max_bytes).max(share(messages, self.max_msgs))
    }

    /// Whether it drops its oldest messages to stay within a size or a count.
    pub fn evicts(&self) -> bool {
        self.discard != "new" && (self.max_msgs > 0 || self.max_bytes > 0)
    }

    /// What is wrong with it, for a stream that must hold `subject` for `at_least`, or for good.
    pub fn problem(&self, subject: &str, at_least: Option<Duration>) -> Option<String> {
        let expires = self
            .max_age()
            .is_some_and(|max_age| at_least.is_none_or(|needed| max_age < needed));
        let evicts = "drops its oldest messages, read or not, when it reaches `max_bytes` or `max_msgs`: remove the \
                      limit, or set its `discard` to `new`";
        let denies_purge =
            "has `deny_purge`, so its service could never trim it: create it again without that";
        let problems = [
            (
                !self.subjects.iter().any(|own| own == subject),
                format!("must have the subject {subject}"),
            ),
            (
                self.retention != Retention::Limits,
                "must have `limits` retention".into(),
            ),
            (self.storage != "file", "must have `file` storage".into()),
            (
                self.max_msgs_per_subject > 0,
                "must have no limit for each subject".into(),
            ),
            (self.evicts(), evicts.into()),
            (
                self.sealed,
                "is sealed, and takes no more messages: delete it, and it is made and filled again"
                    .into(),
            ),
            (at_least.is_none() && self.deny_purge, denies_purge.into()),
            (
                at_least.is_none() && expires,
                "must not drop messages by age".into(),
            ),
            (
                expires,
                "must keep events at least as long as PAVANE_OUTBOX_RETENTION".into(),
            ),
        ];
        problems
            .into_iter()
            .find_map(|(found, problem)| found.then_some(problem))
    }
}
