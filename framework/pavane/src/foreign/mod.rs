//! Subscriptions to other teams' streams, and how their messages become events.
//!
//! This module only describes a subscription and reads its messages. The consumer task takes them
//! from NATS, and the auditor makes up for any that the consumer skips.

mod cloud_event;
mod content;
mod id_rule;
mod number;
mod validate;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use pavane_events::dynamic::EventDefinition;
use pavane_protocol::{Envelope, EventId, Name, Timestamp};

pub(crate) use self::id_rule::IdRule;
use crate::Event;
use crate::bus::{Start, StoredMessage, Stream, Subscription, subject_matches};

/// What makes two foreign messages the same event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Identity {
    /// They are CloudEvents, binary or structured, with the same source and id.
    CloudEvent,
    /// They are plain JSON, with the same value at this JSON pointer, such as `/payment/id`.
    Field(&'static str),
    /// They are plain JSON, with the same value in this header, such as `Nats-Msg-Id`.
    Header(&'static str),
    /// They are the same message. A publisher's retry then counts as a second event.
    Position,
}

/// Where a service starts to read a foreign stream, the first time that it runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ReadFrom {
    /// The oldest message that the stream holds.
    Beginning,
    /// The messages that come after the service first starts.
    Now,
    /// This time, by the broker's clock.
    Time(SystemTime),
    /// This stream sequence.
    Sequence(u64),
}

impl ReadFrom {
    /// `now` is the start that [`Self::Now`] stands for.
    pub(crate) fn start(self, now: Start) -> Start {
        match self {
            Self::Beginning => Start::Sequence(1),
            Self::Now => now,
            Self::Time(time) => Start::Time(time.into()),
            Self::Sequence(sequence) => Start::Sequence(sequence),
        }
    }
}

/// A subscription to someone else's stream, whose messages reach the service's `#[on]` handlers as
/// events of one type.
///
/// Pavane adds a durable consumer to the stream, and never alters the stream, so it cannot put back
/// what that stream loses. It also keeps its position in the service's store. Whenever the durable
/// consumer may have skipped messages, it reads from that position with a short-lived consumer.
#[derive(Clone, Debug)]
pub struct Foreign {
    pub(crate) event: EventDefinition,
    stream: Name,
    subject: String,
    id_rule: IdRule,
    from: ReadFrom,
    only_type: Option<String>,
    skips_empty: bool,
    /// The store knows how far the stream has been read, so the auditor can make up for a consumer
    /// that is lost. All clones share this.
    is_position_stored: Arc<AtomicBool>,
}

impl Foreign {
    /// Reads the messages of `stream` that match `subject`, which may have wildcards, as events of
    /// type `E`.
    pub fn new<E: Event>(stream: &str, subject: &str, identity: Identity, from: ReadFrom) -> Self {
        Self {
            event: EventDefinition::of::<E>(),
            stream: stream.into(),
            subject: subject.into(),
            id_rule: IdRule::from(&identity),
            from,
            only_type: None,
            skips_empty: false,
            is_position_stored: Arc::default(),
        }
    }

    /// Passes over CloudEvents of any other `type`.
    pub fn only_type(self, kind: &str) -> Self {
        Self {
            only_type: Some(kind.into()),
            ..self
        }
    }

    /// Passes over messages with no body, such as the tombstone that Debezium sends after each
    /// deleted row. Without this, each is parked as unreadable.
    pub fn skip_empty(self) -> Self {
        Self {
            skips_empty: true,
            ..self
        }
    }

    /// Names the subscription in the store, and goes into the ids of its events.
    pub(crate) fn name(&self) -> Name {
        format!("foreign:{}:{}", self.stream, self.event.name).into()
    }

    /// The end of its consumer's name, in which NATS allows no dot.
    fn consumer_suffix(&self) -> String {
        self.event.name.replace('.', "-")
    }

    pub(crate) fn subject(&self) -> &str {
        &self.subject
    }

    /// Describes which messages it hands to handlers. If this changes, the handlers count as new
    /// readers.
    pub(crate) fn selection(&self) -> String {
        match &self.only_type {
            Some(kind) => format!("{} {kind}", self.subject),
            None => self.subject.clone(),
        }
    }

    pub(crate) fn id_rule(&self) -> IdRule {
        self.id_rule.clone()
    }

    /// Where reading begins, for a subscription that the service first had at `first_seen`.
    pub(crate) fn start(&self, first_seen: Timestamp) -> Start {
        self.from.start(Start::Time(first_seen))
    }

    pub(crate) fn note_position_is_stored(&self) {
        self.is_position_stored.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_position_stored(&self) -> bool {
        self.is_position_stored.load(Ordering::Relaxed)
    }

    /// Its durable consumer, which begins at `start` if it has to be made.
    pub(crate) fn subscription(
        &self,
        namespace: &str,
        service: &str,
        start: Start,
    ) -> Subscription {
        Subscription {
            stream: Stream::Foreign(self.stream.clone()),
            name: format!("{namespace}-{service}-{}", self.consumer_suffix()),
            filters: [self.subject.clone()].into(),
            start,
        }
    }

    /// The event in a message, or `None` if the message is passed over. An error says why the
    /// message cannot be read.
    pub(crate) fn read(&self, stored: &StoredMessage) -> Result<Option<Envelope>, String> {
        // During a deploy, the consumer may filter by another build's subject.
        if !subject_matches(&self.subject, &stored.message().subject) {
            return Ok(None);
        }
        if self.skips_empty && stored.message().body.trim_ascii().is_empty() {
            return Ok(None);
        }
        let Some(content) = self.id_rule.read(stored, self.only_type.as_deref())? else {
            return Ok(None);
        };
        let payload = self.event.payload(content.body);
        let event = Envelope::new(
            self.event_id(&content.id),
            self.stream.clone(),
            stored.time,
            payload,
        );
        Ok(Some(Envelope {
            trace: content.trace,
            ..event
        }))
    }

    /// The ids that these rules give a message, apart from the one that it has now.
    pub(crate) fn other_ids(&self, stored: &StoredMessage, rules: &[IdRule]) -> Vec<EventId> {
        let other_rules = rules.iter().filter(|rule| **rule != self.id_rule);
        let mut ids: Vec<EventId> = other_rules
            .filter_map(|rule| self.id_by(rule, stored))
            .collect();
        if !ids.is_empty() {
            let own_id = self.id_by(&self.id_rule, stored);
            ids.retain(|id| Some(*id) != own_id);
        }
        ids
    }

    /// The id that a rule gives a message, unless it cannot read the message.
    fn id_by(&self, rule: &IdRule, stored: &StoredMessage) -> Option<EventId> {
        match rule.read(stored, None) {
            Ok(Some(content)) => Some(self.event_id(&content.id)),
            Ok(None) | Err(_) => None,
        }
    }

    fn event_id(&self, id: &str) -> EventId {
        EventId::derived(&self.name(), id.as_bytes())
    }
}
