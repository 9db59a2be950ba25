//! Events from other teams' streams.

use std::sync::Arc;
use std::time::SystemTime;

use pavane_protocol::{Envelope, EventId, Json, Name, Trace, decode_attribute};
use serde::Deserialize;
use serde_json::Value;

use crate::bus::{Start, Stored, Stream, Subscription};
use crate::event::EventInfo;
use crate::intake::{self, Translate};
use crate::shared::Shared;
use crate::turn::input::{Input, Manner};
use crate::{Error, Event};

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
/// Pavane adds a durable consumer to the stream, and never alters it. It cannot put back what that stream loses.
#[derive(Clone, Debug)]
pub struct Foreign {
    pub(crate) event: EventInfo,
    stream: Name,
    subject: String,
    identity: Identity,
    from: ReadFrom,
    only_type: Option<String>,
}

/// A CloudEvent in structured mode.
#[derive(Deserialize)]
struct Structured {
    id: String,
    source: String,
    #[serde(rename = "type")]
    kind: String,
    data: Option<Json>,
    data_base64: Option<String>,
    traceparent: Option<String>,
}

impl Foreign {
    /// Reads the messages of `stream` that match `subject`, which may have wildcards, as events of type `E`.
    pub fn new<E: Event>(stream: &str, subject: &str, identity: Identity, from: ReadFrom) -> Self {
        Self {
            event: EventInfo::of::<E>(),
            stream: stream.into(),
            subject: subject.into(),
            identity,
            from,
            only_type: None,
        }
    }

    /// Passes over CloudEvents of any other `type`.
    pub fn only_type(self, kind: &str) -> Self {
        Self { only_type: Some(kind.into()), ..self }
    }

    pub(crate) fn name(&self) -> Name {
        format!("foreign:{}:{}", self.stream, self.event.name).into()
    }

    /// NATS allows no dot in it.
    fn consumer(&self) -> String {
        self.event.name.replace('.', "-")
    }

    pub(crate) fn check(&self, all: &[Self], registry: &crate::handler::registry::Registry) -> Result<(), Error> {
        let (stream, event) = (&self.stream, self.event.name);
        let problem = if stream.is_empty()
            || stream.contains(|char: char| !char.is_ascii_graphic() || ".*>/\\".contains(char))
        {
            format!("{stream:?} is not the name of a stream")
        } else if !registry.reactions.contains_key(event) {
            format!("`{event}` is read from {stream}, and has no `#[on]` handler")
        } else if all.iter().filter(|other| other.stream == stream && other.consumer() == self.consumer()).count() > 1 {
            format!("`{event}` is read from {stream} twice: use one subject with wildcards, or an event type for each")
        } else if matches!(self.identity, Identity::Field(pointer) if !pointer.starts_with('/')) {
            format!("the field that identifies `{event}` must be a JSON pointer, such as \"/id\"")
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }

    pub(crate) fn subscription(&self, shared: &Shared) -> Subscription {
        // Not "new", which would skip events if the consumer ever had to be made again.
        let start = self.from.start(Start::Time(shared.since(&self.name())));
        let name = format!("{}-{}-{}", shared.config.namespace, shared.name, self.consumer());
        Subscription {
            stream: Stream::Foreign(self.stream.clone()),
            name,
            filters: [self.subject.clone()].into(),
            start,
        }
    }

    pub(crate) fn translator(self) -> Translate {
        Arc::new(move |shared, stored, manner| {
            // Until the subscription is as old as the horizon, nothing that it handled can have been forgotten.
            let is_young = shared.since(&self.name()) > shared.standing.lock().watermark;
            let manner = if is_young && manner == Manner::Usual { Manner::Trusted } else { manner };
            match self.read(stored) {
                Ok(event) => event.map(|event| Input::event(event, manner)),
                Err(error) => Some(intake::unreadable(stored, error)),
            }
        })
    }

    fn read(&self, stored: &Stored) -> Result<Option<Envelope>, String> {
        let header = |name: &str| {
            stored.message().pairs().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
        };
        let (mut trace, mut body) = (Trace::from_headers(header), Json(stored.message().body.clone()));
        let required = |name: &str| {
            header(name).filter(|value| !value.is_empty()).ok_or_else(|| format!("it has no {name} header"))
        };
        let id = match self.identity {
            Identity::Position => format!("{}@{}", stored.sequence, stored.time),
            Identity::Header(name) => required(name)?.into(),
            Identity::Field(pointer) => {
                match body.parse::<Value>().map_err(|error| error.to_string())?.pointer(pointer) {
                    Some(Value::String(text)) if !text.is_empty() => text.clone(),
                    Some(Value::Number(number)) => number.to_string(),
                    _ => return Err(format!("it has no text or number at {pointer}")),
                }
            }
            Identity::CloudEvent => {
                let is_structured = header("content-type")
                    .is_some_and(|kind| kind.to_lowercase().starts_with("application/cloudevents"));
                let (id, source, kind) = if is_structured || header("ce-id").is_none() {
                    let event: Structured = body.parse().map_err(|error| format!("it is not a CloudEvent: {error}"))?;
                    body = match event.data_base64 {
                        Some(text) => Json(
                            base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text)
                                .map_err(|error| error.to_string())?
                                .into(),
                        ),
                        None => event.data.unwrap_or(Json("null".into())),
                    };
                    trace.parent = Some(trace.parent)
                        .filter(|parent| !parent.is_empty())
                        .or(event.traceparent)
                        .unwrap_or_default();
                    (event.id, event.source, event.kind)
                } else {
                    let attribute = |name| {
                        decode_attribute(required(name)?).map(String::from).map_err(|error| format!("{name}: {error}"))
                    };
                    (attribute("ce-id")?, attribute("ce-source")?, attribute("ce-type")?)
                };
                if self.only_type.as_ref().is_some_and(|only| *only != kind) {
                    return Ok(None);
                }
                format!("{}:{source}{id}", source.len())
            }
        };
        let event = Envelope::new(
            EventId::derived(&self.name(), id.as_bytes()),
            self.stream.clone(),
            stored.time,
            self.event.payload(body),
        );
        Ok(Some(Envelope { trace, ..event }))
    }
}
