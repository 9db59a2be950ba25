//! Streams and their consumers, as the rest of the crate sees them.

use std::collections::BTreeSet;
use std::time::Duration;

/// When a stream drops a message, apart from its limits.
pub(crate) use async_nats::jetstream::stream::RetentionPolicy as Retention;
use pavane_protocol::{Name, Timestamp};

use super::subjects::merge_filters;

/// A consumer delivers a message again if it is not acknowledged for this long. So a killed
/// replica's events go to another replica. A live one keeps saying that it is working.
pub(crate) const ACK_WAIT: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stream {
    /// The stream that all services of a namespace publish their events to.
    Events,
    /// The stream that holds a copy of this service's commits.
    Journal,
    /// Someone else's stream, which is only read.
    Foreign(Name),
}

/// A stream, as its leader describes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StreamState {
    /// The sequence of its first message.
    pub first: u64,
    pub first_time: Timestamp,
    /// The last sequence that it has used.
    pub last: u64,
    pub last_time: Timestamp,
    /// How many messages it holds.
    pub messages: u64,
    /// While this stays the same, no sequence has been used twice, since that takes a restart, an
    /// election or a deletion of the stream. It is `None` where those cannot be seen.
    pub epoch: Option<String>,
    pub created: Timestamp,
    /// The broker's own clock when it answered.
    pub now: Option<Timestamp>,
    pub retention: Retention,
    /// Messages expire at this age.
    pub max_age: Option<Duration>,
    /// It drops its oldest messages to stay within a size or a count.
    pub evicts: bool,
    /// Its size limit.
    pub max_bytes: Option<u64>,
    /// The share of its limit on size or count that is used, from 0 to 1. It is 0 if the stream has
    /// no such limit.
    pub fullness: f64,
    /// Several nodes have a copy, and one of them may be behind.
    pub is_replicated: bool,
}

impl StreamState {
    /// How many sequences between the first and the last hold no message.
    pub fn holes(&self) -> u64 {
        let sequences = (self.last + 1).saturating_sub(self.first.max(1));
        sequences.saturating_sub(self.messages)
    }
}

/// Where a new reader or consumer starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    Sequence(u64),
    /// At the first message that was stored at this time or later.
    Time(Timestamp),
    /// After the messages that the stream holds now.
    New,
}

/// A durable consumer that a service's replicas share.
#[derive(Clone, Debug)]
pub(crate) struct Subscription {
    pub stream: Stream,
    /// The consumer's name.
    pub name: String,
    /// Whole subjects, which may have wildcards.
    pub filters: BTreeSet<String>,
    /// This matters only when the consumer is created.
    pub start: Start,
}

impl Subscription {
    /// The filters that its consumer must have, given those that the consumer has now.
    pub fn filters_over(&self, existing: &BTreeSet<String>) -> BTreeSet<String> {
        match self.stream {
            Stream::Foreign(_) => self.filters.clone(),
            // No filter is ever taken away. An older replica may need it, and so may a saga that
            // runs under an older plan.
            Stream::Events | Stream::Journal => merge_filters(existing, &self.filters),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ConsumerState {
    pub created: Timestamp,
    /// The highest stream sequence that it has passed.
    pub delivered: u64,
    /// Everything at or below this sequence is acknowledged.
    pub acknowledged: u64,
    /// How many messages are waiting, or are delivered and not acknowledged.
    pub backlog: u64,
    pub filters: BTreeSet<String>,
}
