//! JetStream in memory, with its ways of going wrong.

mod losses;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pavane_protocol::{Envelope, EventId, Name, Timestamp};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

pub(crate) use self::losses::Removal;
use super::world::{Mishap, Site, World};
use crate::Error;
use crate::ErrorKind;
use crate::bus::{
    ACK_WAIT, Ack, BusResult, ConsumerState, Message, Retention, Start, StoredMessage, StreamState,
    Subscription, subject_matches,
};
use crate::store::ClockOffset;

pub(crate) struct Broker {
    pub world: Arc<World>,
    pub shift: ClockOffset,
    pub state: Mutex<State>,
    pub published: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    pub streams: BTreeMap<Name, Log>,
    /// Rises with each restart.
    pub life: u64,
    pub listeners: Vec<Listener>,
    pub askers: Vec<Option<oneshot::Sender<Bytes>>>,
    /// Every event that was ever stored, lost or not, once and in order.
    pub history: Vec<Envelope>,
    seen: BTreeSet<EventId>,
    /// The events that the stream has lost at some time.
    pub removed: BTreeMap<EventId, Removal>,
    /// The age at which events expire.
    pub max_age: Option<Duration>,
    /// The event stream refuses most of what it is sent.
    pub is_full: bool,
}

pub(crate) struct Listener {
    pub service: Name,
    pub site: Arc<Site>,
    pub inbox: mpsc::UnboundedSender<crate::bus::PeerMessage>,
}

#[derive(Default)]
pub(crate) struct Log {
    pub messages: BTreeMap<u64, StoredMessage>,
    pub last: u64,
    ids: foldhash::HashMap<String, u64>,
    pub consumers: BTreeMap<String, Consumer>,
    created: Timestamp,
    /// Messages that the stream still counts, and passes over when they are read.
    pub damaged: BTreeSet<u64>,
    /// A node on which a new reader may land.
    pub follower: Option<Follower>,
    pub retention: Retention,
}

/// A node whose copy of a stream is behind the leader's.
#[derive(Clone, Copy)]
pub(crate) struct Follower {
    /// Its copy ends here, until it has caught up.
    pub last: u64,
    pub catches_up: Instant,
}

pub(crate) struct Consumer {
    filters: Vec<String>,
    created: Timestamp,
    delivered: u64,
    /// No message between `delivered` and this matches, so none need be looked at again.
    scanned: u64,
    /// When each is delivered again, and how often it has been.
    pending: BTreeMap<u64, (Instant, u64)>,
}

impl State {
    pub fn stream(&mut self, name: &str) -> BusResult<&mut Log> {
        self.streams.get_mut(name).ok_or_else(|| {
            Error::new(
                ErrorKind::BrokerUnavailable,
                format!("there is no stream {name}"),
            )
        })
    }

    pub fn stream_or_new(&mut self, name: Name, now: Timestamp) -> &mut Log {
        self.streams.entry(name).or_insert_with(|| Log::new(now))
    }
}

impl Log {
    fn new(created: Timestamp) -> Self {
        Self {
            created,
            ..Self::default()
        }
    }

    pub fn get(&self, sequence: u64) -> Option<&StoredMessage> {
        self.messages
            .get(&sequence)
            .filter(|_| !self.damaged.contains(&sequence))
    }

    /// The last sequence of a follower's copy, or with `None` of the leader's.
    pub fn end_at(&self, follower: Option<Follower>) -> u64 {
        match follower {
            Some(follower) if Instant::now() < follower.catches_up => follower.last.min(self.last),
            _ => self.last,
        }
    }

    pub fn push(&mut self, time: Timestamp, message: Message) -> u64 {
        // As on a real server, a sequence that is used again has another time.
        let time = time.max(
            self.messages
                .last_key_value()
                .map_or(time, |(_, last)| last.time + Duration::from_micros(1)),
        );
        self.last += 1;
        self.messages
            .insert(self.last, StoredMessage::new(self.last, time, message));
        self.last
    }

    pub fn state(&self) -> StreamState {
        let (first, first_time) = self.messages.first_key_value().map_or(
            (self.last + u64::from(self.last > 0), Timestamp::default()),
            |(at, first)| (*at, first.time),
        );
        let last_time = self
            .messages
            .last_key_value()
            .map(|(_, last)| last.time)
            .unwrap_or_default();
        StreamState {
            first,
            first_time,
            last: self.last,
            last_time,
            messages: self.messages.len() as u64,
            created: self.created,
            retention: self.retention,
            is_replicated: self.follower.is_some(),
            ..StreamState::default()
        }
    }

    /// The sequence just before a start.
    pub fn before(&self, start: Start) -> u64 {
        match start {
            Start::Sequence(sequence) => sequence.saturating_sub(1),
            Start::Time(time) => self
                .messages
                .values()
                .rfind(|stored| stored.time < time)
                .map_or(0, |stored| stored.sequence),
            Start::New => self.last,
        }
    }

    pub fn matching<'a>(
        &'a self,
        after: u64,
        filters: &'a [String],
    ) -> impl Iterator<Item = &'a StoredMessage> {
        let matches = |stored: &&StoredMessage| {
            filters.is_empty()
                || filters
                    .iter()
                    .any(|filter| subject_matches(filter, &stored.message().subject))
        };
        self.messages
            .range(after + 1..)
            .map(|(_, stored)| stored)
            .filter(|stored| !self.damaged.contains(&stored.sequence))
            .filter(matches)
    }

    pub fn subscribe(&mut self, subscription: &Subscription, now: Timestamp) -> ConsumerState {
        let new = Consumer {
            filters: Vec::new(),
            created: now,
            delivered: self.before(subscription.start),
            scanned: 0,
            pending: BTreeMap::new(),
        };
        let Consumer {
            filters, scanned, ..
        } = self
            .consumers
            .entry(subscription.name.clone())
            .or_insert(new);
        let wanted = Vec::from_iter(subscription.filters_over(&filters.iter().cloned().collect()));
        if wanted != *filters {
            *filters = wanted;
            *scanned = 0;
        }
        self.progress(&self.consumers[&subscription.name])
    }

    fn progress(&self, consumer: &Consumer) -> ConsumerState {
        let Consumer {
            filters,
            created,
            delivered,
            scanned,
            pending,
        } = consumer;
        let acknowledged = pending
            .first_key_value()
            .map_or(*delivered, |(sequence, _)| sequence - 1);
        ConsumerState {
            created: *created,
            delivered: *delivered,
            acknowledged,
            backlog: (pending.len() + self.matching(*delivered.max(scanned), filters).count())
                as u64,
            filters: filters.iter().cloned().collect(),
        }
    }

    pub fn deliver(
        &mut self,
        stream: &str,
        name: &str,
        world: &World,
    ) -> BusResult<Vec<StoredMessage>> {
        let mut consumer = self
            .consumers
            .remove(name)
            .ok_or_else(|| Error::new(ErrorKind::BrokerUnavailable, "the consumer is gone"))?;
        let now = Instant::now();
        // A message that is purged or damaged is never delivered again.
        consumer
            .pending
            .retain(|&sequence, _| self.get(sequence).is_some());
        let mut new = self.matching(consumer.delivered.max(consumer.scanned), &consumer.filters);
        for stored in new.by_ref().take(256) {
            let delay = if world.strikes(Mishap::Reorder) {
                world.up_to(Duration::from_secs(3))
            } else {
                Duration::ZERO
            };
            consumer.pending.insert(stored.sequence, (now + delay, 0));
            consumer.delivered = stored.sequence;
        }
        consumer.scanned = new.next().map_or(self.last, |next| next.sequence - 1);
        drop(new);
        let mut batch = Vec::new();
        for (sequence, (due, deliveries)) in consumer
            .pending
            .iter_mut()
            .filter(|(_, (due, _))| *due <= now)
        {
            (*due, *deliveries) = (now + ACK_WAIT, *deliveries + 1);
            let receipt = Some(format!("{stream} {name} {sequence}").into());
            let stored = self.messages[sequence]
                .clone()
                .delivered(*deliveries, receipt);
            batch.extend(world.strikes(Mishap::Duplicate).then(|| stored.clone()));
            batch.push(stored);
        }
        self.consumers.insert(name.into(), consumer);
        Ok(batch)
    }
}

impl Broker {
    pub const EVENTS: &str = "events";
    pub const NAMESPACE: &str = "pavane";

    pub fn new(world: Arc<World>) -> Arc<Self> {
        Arc::new(Self {
            world,
            shift: ClockOffset::default(),
            state: Mutex::default(),
            published: Notify::new(),
        })
    }

    pub fn now(&self) -> Timestamp {
        self.shift.apply(self.world.elapsed())
    }

    /// A subject outside the namespace goes to the stream that is named after its first word.
    pub fn publish(&self, message: Message, dedupe: bool) -> u64 {
        let (state, now) = (&mut *self.state.lock(), self.now());
        let first_word = message.subject.split('.').next().unwrap_or_default();
        let log = state
            .streams
            .entry(
                if first_word == Self::NAMESPACE {
                    Self::EVENTS
                } else {
                    first_word
                }
                .into(),
            )
            .or_insert_with(|| Log::new(now));
        let id = message
            .headers
            .get(async_nats::header::NATS_MESSAGE_ID)
            .map(ToString::to_string)
            .unwrap_or_default();
        // Outside the dedupe window a copy is stored again.
        if let Some(&first) = log
            .ids
            .get(&id)
            .filter(|_| dedupe && !self.world.strikes(Mishap::Duplicate))
        {
            return first;
        }
        let sequence = log.push(now, message);
        let event = log.messages[&sequence]
            .event()
            .ok()
            .filter(|event| state.seen.insert(event.id));
        state.history.extend(event.as_deref().cloned());
        log.ids.insert(id, sequence);
        self.published.notify_waiters();
        sequence
    }

    pub fn acknowledge(&self, receipt: &str, ack: Ack) {
        let [stream, consumer, sequence] = Vec::from_iter(receipt.split(' '))[..] else {
            return;
        };
        let mut state = self.state.lock();
        let (Some(log), Ok(sequence)) = (state.streams.get_mut(stream), sequence.parse()) else {
            return;
        };
        let Some(consumer) = log.consumers.get_mut(consumer) else {
            return;
        };
        if ack == Ack::Working {
            consumer
                .pending
                .entry(sequence)
                .and_modify(|(due, _)| *due = Instant::now() + ACK_WAIT);
            return;
        }
        consumer.pending.remove(&sequence);
        if log.retention == Retention::WorkQueue {
            log.messages.remove(&sequence);
        }
    }

    /// Whether the consumers have acknowledged all that there is for them, but for those of services that are down.
    pub fn is_idle(&self, down: &[Name]) -> bool {
        let is_down = |consumer: &str| {
            down.iter().any(|name| {
                name == consumer || consumer.starts_with(&format!("{}-{name}-", Self::NAMESPACE))
            })
        };
        let state = self.state.lock();
        state.streams.values().all(|log| {
            log.consumers
                .iter()
                .all(|(name, consumer)| is_down(name) || log.progress(consumer).backlog == 0)
        })
    }
}
