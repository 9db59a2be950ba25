//! JetStream in memory. A replica talks to it through a
//! [`MemoryBus`](super::memory_bus::MemoryBus).

mod consumer;
mod losses;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pavane_protocol::{Envelope, EventId, Name, Timestamp};
use tokio::sync::{Notify, mpsc, oneshot};

pub(super) use self::losses::Removal;
pub(super) use self::stream::{Follower, MemoryStream};
use super::environment::{Environment, RandomFault};
use super::process::Process;
use crate::bus::{Ack, BusResult, Message, PeerMessage};
use crate::store::ClockOffset;
use crate::{Error, ErrorKind};

pub(super) struct Broker {
    environment: Arc<Environment>,
    /// How far the test has moved the broker's clock on.
    pub clock_offset: ClockOffset,
    pub state: Mutex<BrokerState>,
    /// Wakes the readers whenever a stream has changed.
    pub published: Notify,
}

#[derive(Default)]
pub(super) struct BrokerState {
    pub streams: BTreeMap<Name, MemoryStream>,
    /// How often the broker has restarted. A restart ends every reader.
    pub restarts: u64,
    pub listeners: Vec<Listener>,
    /// Where the answer to each question between replicas goes. A question's reply address is its
    /// index here.
    pub askers: Vec<Option<oneshot::Sender<Bytes>>>,
    /// Every event that was ever stored, lost or not, once and in order.
    pub history: Vec<Envelope>,
    ids_in_history: BTreeSet<EventId>,
    /// The events that the stream has lost at some time.
    pub removed: BTreeMap<EventId, Removal>,
    /// The age at which events expire.
    pub max_age: Option<Duration>,
    /// The event stream refuses most of what it is sent.
    pub is_full: bool,
}

/// A replica that listens to the other replicas of its service.
pub(super) struct Listener {
    pub service: Name,
    pub process: Arc<Process>,
    pub inbox: mpsc::UnboundedSender<PeerMessage>,
}

impl BrokerState {
    pub fn stream(&mut self, name: &str) -> BusResult<&mut MemoryStream> {
        self.streams.get_mut(name).ok_or_else(|| {
            let message = format!("there is no stream {name}");
            Error::new(ErrorKind::BrokerRefused, message)
        })
    }

    pub fn stream_or_new(&mut self, name: Name, now: Timestamp) -> &mut MemoryStream {
        self.streams
            .entry(name)
            .or_insert_with(|| MemoryStream::new(now))
    }
}

impl Broker {
    /// The name of the event stream.
    pub const EVENTS: &str = "events";
    pub const NAMESPACE: &str = "pavane";

    pub fn new(environment: Arc<Environment>) -> Arc<Self> {
        Arc::new(Self {
            environment,
            clock_offset: ClockOffset::default(),
            state: Mutex::default(),
            published: Notify::new(),
        })
    }

    pub fn now(&self) -> Timestamp {
        self.clock_offset.apply(self.environment.now())
    }

    /// Stores a message unless its stream has one with the same id, and returns its sequence.
    pub fn publish(&self, message: Message) -> u64 {
        match self.sequence_of_earlier_copy(&message) {
            // On a real broker, a copy that comes after the dedupe window is stored again.
            Some(sequence) if !self.environment.should_inject(RandomFault::Duplicate) => sequence,
            _ => self.store(message),
        }
    }

    fn sequence_of_earlier_copy(&self, message: &Message) -> Option<u64> {
        let state = self.state.lock();
        let stream = state.streams.get(stream_for(message))?;
        stream.sequences_by_id.get(&message_id(message)).copied()
    }

    /// Stores an event, even if it has been published before.
    pub fn store_event(&self, event: &Envelope) {
        self.store(Message::of(Self::NAMESPACE, event));
    }

    /// Stores a message, even if it has been published before, and returns its sequence.
    pub fn store(&self, message: Message) -> u64 {
        let now = self.now();
        let id = message_id(&message);
        let mut state = self.state.lock();

        let stream = state.stream_or_new(stream_for(&message).into(), now);
        let sequence = stream.push(now, message);
        stream.sequences_by_id.insert(id, sequence);

        if let Ok(event) = stream.messages[&sequence].event()
            && state.ids_in_history.insert(event.id)
        {
            state.history.push(Envelope::clone(&event));
        }
        self.published.notify_waiters();
        sequence
    }

    /// A receipt names a stream, a consumer and a sequence, with spaces between them.
    pub fn acknowledge(&self, receipt: &str, ack: Ack) {
        let parts: Vec<&str> = receipt.split(' ').collect();
        let [stream, consumer, sequence] = parts[..] else {
            return;
        };
        if let Ok(sequence) = sequence.parse()
            && let Some(stream) = self.state.lock().streams.get_mut(stream)
        {
            stream.acknowledge(consumer, sequence, ack);
        }
    }

    /// The name of a consumer that has messages to acknowledge, other than those of the services
    /// that are stopped.
    pub fn consumer_with_backlog(&self, stopped: &[Name]) -> Option<String> {
        let state = self.state.lock();
        for stream in state.streams.values() {
            for (name, consumer) in &stream.consumers {
                let is_stopped = stopped.iter().any(|service| is_consumer_of(name, service));
                if !is_stopped && stream.backlog(consumer) > 0 {
                    return Some(name.clone());
                }
            }
        }
        None
    }
}

/// A subject outside the namespace goes to the stream that is named after its first word.
fn stream_for(message: &Message) -> &str {
    match message.subject.split('.').next().unwrap_or_default() {
        Broker::NAMESPACE => Broker::EVENTS,
        first_word => first_word,
    }
}

fn message_id(message: &Message) -> String {
    match message.headers.get(async_nats::header::NATS_MESSAGE_ID) {
        Some(id) => id.to_string(),
        None => String::new(),
    }
}

/// A service's consumer on the event stream has the service's name. Those on foreign streams have
/// it after a prefix.
fn is_consumer_of(consumer: &str, service: &str) -> bool {
    consumer == service || consumer.starts_with(&format!("{}-{service}-", Broker::NAMESPACE))
}
