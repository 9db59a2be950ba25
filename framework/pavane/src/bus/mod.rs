//! The broker, as one service uses it: the event stream, its own journal, and a line to its replicas.

mod api;
mod calls;
pub mod connect;
mod crawl;
mod credentials;
pub mod jetstream;
mod link;

mod error;
mod message;
mod publish;
mod pull;
mod reader;
mod streams;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_nats::Subject;
use async_trait::async_trait;
use bytes::Bytes;
pub(crate) use error::SendError;
use futures_util::stream::BoxStream;
pub(crate) use message::{Message, subject_matches};
use pavane_protocol::{Envelope, Name, Timestamp};
#[cfg(feature = "testing")]
pub(crate) use reader::Reader;
pub(crate) use reader::first_match;
#[cfg(feature = "testing")]
pub(crate) use streams::ACK_WAIT;

use crate::Error;

pub(crate) type BusResult<T> = Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stream {
    Events,
    Journal,
    /// Someone else's, which is only read.
    Foreign(Name),
}

/// When a stream drops a message, apart from its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Retention {
    /// Never.
    #[default]
    Limits,
    /// Once every consumer has acknowledged it.
    Interest,
    /// Once its only consumer has acknowledged it.
    WorkQueue,
}

/// A stream, as its leader describes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StreamState {
    pub first: u64,
    pub first_time: Timestamp,
    pub last: u64,
    pub last_time: Timestamp,
    pub messages: u64,
    /// While this stays the same, no sequence has been used twice: that takes a restart, an election or a deletion.
    /// `None` where those cannot be seen.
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
    /// The share of its limit on size or count that is used, from 0 to 1. It is 0 with no such limit.
    pub fullness: f64,
    /// Several nodes have a copy, and one may be behind.
    pub is_replicated: bool,
}

impl StreamState {
    /// Sequences between the first and the last that hold no message.
    pub fn holes(&self) -> u64 {
        (self.last + 1)
            .saturating_sub(self.first.max(1))
            .saturating_sub(self.messages)
    }
}

/// Where a new reader starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    Sequence(u64),
    Time(Timestamp),
    New,
}

/// A durable consumer that a service's replicas share.
#[derive(Clone, Debug)]
pub(crate) struct Subscription {
    pub stream: Stream,
    pub name: String,
    /// Whole subjects.
    pub filters: BTreeSet<String>,
    pub start: Start,
}

impl Subscription {
    /// The filters that its consumer must have, given those that it has.
    pub fn filters_over(&self, existing: &BTreeSet<String>) -> BTreeSet<String> {
        match self.stream {
            Stream::Foreign(_) => self.filters.clone(),
            // None is ever taken away: an older replica, or a saga under an older plan, may need it.
            _ => streams::union(existing, &self.filters),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ConsumerState {
    pub created: Timestamp,
    /// The highest stream sequence that it has passed.
    pub delivered: u64,
    /// Everything at or below this is acknowledged.
    pub acknowledged: u64,
    /// Messages that are waiting, or delivered and not acknowledged.
    pub backlog: u64,
    pub filters: BTreeSet<String>,
}

/// A message as a stream holds it. Cloning is cheap.
#[derive(Clone, Debug)]
pub(crate) struct StoredMessage {
    pub sequence: u64,
    pub time: Timestamp,
    pub deliveries: u64,
    /// What to acknowledge it by.
    pub receipt: Option<Subject>,
    /// The client cannot parse its headers or subject, so a consumer that delivers it breaks the connection.
    is_odd: bool,
    content: Arc<(Message, OnceLock<Reading>)>,
}

type Reading = Result<Arc<Envelope>, String>;

impl StoredMessage {
    pub fn new(sequence: u64, time: Timestamp, message: Message) -> Self {
        Self {
            sequence,
            time,
            deliveries: 1,
            receipt: None,
            is_odd: false,
            content: Arc::new((message, OnceLock::new())),
        }
    }

    /// The same message, as a consumer gives it.
    pub fn delivered(self, deliveries: u64, receipt: Option<Subject>) -> Self {
        Self {
            deliveries,
            receipt,
            ..self
        }
    }

    pub fn message(&self) -> &Message {
        &self.content.0
    }

    /// The event in it. It is read once, however many simulated services are given it.
    pub fn event(&self) -> Reading {
        self.content
            .1
            .get_or_init(|| self.message().event(self.time).map(Arc::new))
            .clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ack {
    Done,
    /// Restarts the wait before a redelivery.
    Working,
}

/// What came of asking a service's replicas.
pub(crate) enum PeerReply {
    Nobody,
    Silence,
    Answer(Bytes),
}

/// What a replica hears from other processes.
pub(crate) enum PeerMessage {
    /// Another replica of the service has broadcast this.
    Note(Bytes),
    /// Anyone may ask. The answer goes to `reply_to`, through [`Bus::answer`].
    Question { body: Bytes, reply_to: Subject },
}

#[async_trait]
pub(crate) trait Bus: Send + Sync {
    /// The most bytes of headers and body in one message.
    fn max_payload(&self) -> usize;

    /// It turns false after 9 s in which the server has said nothing.
    fn is_connected(&self) -> bool;

    /// Creates a stream if it is missing, and checks that it suits.
    async fn prepare(&self, stream: &Stream) -> BusResult<()>;

    /// Publishes in order, and answers with the highest of their sequences. After a refusal, any may be stored.
    async fn publish(&self, messages: Vec<Message>) -> Result<u64, SendError>;

    /// Adds to the journal, only if its last sequence is `after`.
    async fn append(&self, after: u64, body: Bytes) -> BusResult<u64>;

    /// Drops the journal below a sequence.
    async fn trim(&self, before: u64) -> BusResult<()>;

    /// Fails while the stream has no leader.
    async fn state(&self, stream: &Stream) -> BusResult<StreamState>;

    /// A sequence of the event stream below which it has no hole, given that it has those that `state` counts.
    async fn first_hole(&self, state: &StreamState) -> BusResult<u64>;

    /// The message that the stream's leader holds at a sequence.
    async fn get(&self, stream: &Stream, sequence: u64) -> BusResult<Option<StoredMessage>>;

    /// The first message from `start` on that matches a filter, as the stream's leader holds it.
    async fn find(
        &self,
        stream: &Stream,
        start: Start,
        filter: &str,
    ) -> BusResult<Option<StoredMessage>>;

    /// Reads in order. With no filters it reads everything.
    async fn read(
        &self,
        stream: &Stream,
        start: Start,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>>;

    /// What [`Self::read`] is built on. It reads one node's copy of the stream, which may end before the leader's.
    async fn read_any_copy(
        &self,
        stream: &Stream,
        after: u64,
        filters: &[String],
    ) -> BusResult<Box<dyn Feed>>;

    /// Creates the consumer if it is missing, and gives it [`Subscription::filters_over`] those that it has.
    async fn subscribe(&self, subscription: &Subscription) -> BusResult<ConsumerState>;

    async fn unsubscribe(&self, subscription: &Subscription) -> BusResult<()>;

    async fn pull(&self, subscription: &Subscription) -> BusResult<Box<dyn Feed>>;

    async fn acknowledge(&self, receipts: Vec<Subject>, ack: Ack);

    /// Tells the service's other replicas, if they can be reached.
    async fn broadcast(&self, note: Bytes);

    /// Asks one of the service's other replicas.
    async fn ask(&self, question: Bytes) -> BusResult<PeerReply>;

    /// What the other replicas tell, and what anyone asks, with the address for the answer.
    async fn listen(&self) -> BusResult<BoxStream<'static, PeerMessage>>;

    async fn answer(&self, to: Subject, answer: Bytes);

    /// Sends what is buffered.
    async fn flush(&self);
}

#[async_trait]
pub(crate) trait Feed: Send {
    /// The messages that have come. It is empty after a quiet second, or at once if none are asked for or on the way.
    /// After an error the feed is of no more use.
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>>;

    /// Whether it knows of no more messages. For a feed from [`Bus::read`], this means that it has given at least all
    /// that the stream's leader held when the feed was opened, or when it last came back empty.
    fn is_at_end(&self) -> bool;
}
