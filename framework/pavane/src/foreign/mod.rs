//! Events from other teams' streams.

mod message;
mod number;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use pavane_protocol::{Envelope, EventId, Name, Timestamp};

pub(crate) use self::message::IdRule;
use crate::ErrorKind;
use crate::bus::{
    Retention, Start, StoredMessage, Stream, StreamState, Subscription, subject_matches,
};
use crate::{Error, Event};
use pavane_events::dynamic::EventDefinition;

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
    pub(crate) fn start(self, now: Start) -> Start {
        match self {
            Self::Beginning => Start::Sequence(1),
            Self::Now => now,
            Self::Time(time) => Start::Time(time.into()),
            Self::Sequence(sequence) => Start::Sequence(sequence),
        }
    }
}

/// A subscription to someone else's stream, whose messages reach the service's `#[on]` handlers as events of one type.
///
/// Pavane adds a durable consumer to the stream, and never alters the stream. It cannot put back what that stream
/// loses. It also keeps its place in the service's store, and reads from there with a short-lived consumer whenever
/// the durable one may have skipped messages.
#[derive(Clone, Debug)]
pub struct Foreign {
    pub(crate) event: EventDefinition,
    stream: Name,
    subject: String,
    id_rule: IdRule,
    from: ReadFrom,
    only_type: Option<String>,
    skips_empty: bool,
    /// The store knows how far the stream has been read, so the auditor can make up for a consumer that is lost.
    is_position_stored: Arc<AtomicBool>,
}

impl Foreign {
    /// Reads the messages of `stream` that match `subject`, which may have wildcards, as events of type `E`.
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

    /// Passes over messages with no body, such as the tombstone that Debezium sends after each deleted row. Without
    /// this, each is parked as unreadable.
    pub fn skip_empty(self) -> Self {
        Self {
            skips_empty: true,
            ..self
        }
    }

    pub(crate) fn name(&self) -> Name {
        format!("foreign:{}:{}", self.stream, self.event.name).into()
    }

    /// NATS allows no dot in it.
    fn consumer(&self) -> String {
        self.event.name.replace('.', "-")
    }

    pub(crate) fn check(
        &self,
        all: &[Self],
        registry: &crate::handler::registry::Registry,
    ) -> Result<(), Error> {
        let (stream, event) = (&self.stream, &self.event.name);
        let problem = if stream.is_empty()
            || stream.contains(|char: char| !char.is_ascii_graphic() || ".*>/\\".contains(char))
        {
            format!("{stream:?} is not the name of a stream")
        } else if !registry.reactions.contains_key(event) {
            format!("`{event}` is read from {stream}, and has no `#[on]` handler")
        } else if all
            .iter()
            .filter(|other| other.stream == stream && other.consumer() == self.consumer())
            .count()
            > 1
        {
            format!(
                "`{event}` is read from {stream} twice: use one subject with wildcards, or an event type for each"
            )
        } else if matches!(&self.id_rule, IdRule::Field(pointer) if !pointer.starts_with('/')) {
            format!("the field that identifies `{event}` must be a JSON pointer, such as \"/id\"")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::UnsuitableServer, problem))
    }

    /// Refuses a stream that this subscription would harm, or could never read.
    pub(crate) fn check_stream(&self, state: &StreamState) -> Result<(), Error> {
        let problem = if state.retention != Retention::WorkQueue {
            return Ok(());
        } else if self.only_type.is_some() {
            "`only_type` would delete its messages of other types unhandled: select them by subject instead"
        } else if !matches!(self.from, ReadFrom::Beginning | ReadFrom::Sequence(0 | 1)) {
            "NATS lets it be read only with `ReadFrom::Beginning`"
        } else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::UnsuitableServer,
            format!("the stream {} is a work queue, so {problem}", self.stream),
        ))
    }

    pub(crate) fn subject(&self) -> &str {
        &self.subject
    }

    /// Names the messages that it hands to handlers.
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
            name: format!("{namespace}-{service}-{}", self.consumer()),
            filters: [self.subject.clone()].into(),
            start,
        }
    }

    /// The event in a message, or `None` if the message is passed over.
    pub(crate) fn read(&self, stored: &StoredMessage) -> Result<Option<Envelope>, String> {
        // During a deploy, the consumer may have another build's subject.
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
        let id_by = |rule: &IdRule| Some(self.event_id(&rule.read(stored, None).ok()??.id));
        let mut ids = Vec::from_iter(
            rules
                .iter()
                .filter(|rule| **rule != self.id_rule)
                .filter_map(id_by),
        );
        if !ids.is_empty() {
            let own = id_by(&self.id_rule);
            ids.retain(|id| Some(*id) != own);
        }
        ids
    }

    fn event_id(&self, id: &str) -> EventId {
        EventId::derived(&self.name(), id.as_bytes())
    }
}
