//! Writes and reads an [`Envelope`] as the headers of a CloudEvent in binary mode.
//!
//! `docs/wire.md` describes the headers.

mod attribute;
mod headers;
mod saga_header;

use std::fmt::Display;
use std::str::FromStr;

use bytes::Bytes;

pub use self::attribute::{decode_attribute, encode_attribute};
use self::headers::KnownHeaders;
pub use self::headers::needs_newer_release;
use crate::trace::TraceHeaders;
use crate::{
    EmittingEntity, Envelope, EventId, IdError, Json, Name, Payload, SagaRef, Timestamp, Version,
    check_id, check_token,
};

const CLOUD_EVENTS_VERSION: &str = "1.0";

/// Why a message cannot be read as an event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{part} cannot be read: {problem}")]
pub struct WireError {
    /// The header, or other part of the message, that is at fault.
    part: &'static str,
    problem: String,
}

impl WireError {
    pub(crate) fn new(part: &'static str, problem: impl Display) -> Self {
        Self {
            part,
            problem: problem.to_string(),
        }
    }
}

impl Envelope {
    /// Calls `put` with the name and value of each header.
    pub fn write_headers(&self, mut put: impl FnMut(&'static str, String)) {
        put(headers::SPEC_VERSION, CLOUD_EVENTS_VERSION.into());
        put(headers::PAVANE_VERSION, headers::WIRE_VERSION.to_string());
        put(headers::CONTENT_TYPE, "application/json".into());
        put(headers::ID, self.id.0.into());
        put(headers::SOURCE, encode_attribute(&self.source).into());
        put(headers::TYPE, encode_attribute(&self.payload.name).into());
        put(headers::TIME, self.time.to_string());

        if self.payload.version != 1 {
            put(headers::DATA_VERSION, self.payload.version.to_string());
        }
        if !self.payload.fields.is_empty() {
            put(
                headers::FIELDS,
                encode_attribute(&self.payload.fields).into(),
            );
        }
        if let Some(cause) = self.cause {
            put(headers::CAUSATION_ID, cause.0.into());
        }
        if let Some(key) = &self.to {
            put(headers::PARTITION_KEY, encode_attribute(key).into());
        }
        if let Some(emitter) = &self.emitter {
            put(headers::ENTITY, write_entity(emitter));
        }
        if let Some(saga) = &self.saga {
            put(headers::SUBJECT, encode_attribute(&saga.id).into());
            put(headers::CORRELATION_ID, saga.run.0.into());
            put(headers::SAGA, saga_header::write(saga, self.outcome));
        }

        for (name, value) in [
            (headers::TRACEPARENT, &self.trace.parent),
            (headers::TRACESTATE, &self.trace.state),
            (headers::BAGGAGE, &self.trace.baggage),
        ] {
            if !value.is_empty() {
                put(name, value.clone());
            }
        }
    }

    /// An upper bound on the size of the event's NATS message, found without encoding it.
    pub fn size_bound(&self) -> usize {
        /// Room for the headers' names, and for the values that are fixed or no longer than a name.
        const FIXED_BYTES: usize = 1024;
        /// Percent-encoding writes a byte as at most this many.
        const ESCAPE_BYTES: usize = 3;

        let mut verbatim = self.payload.body.0.len()
            + self.trace.parent.len()
            + self.trace.state.len()
            + self.trace.baggage.len();
        let mut escaped = self.payload.fields.len();
        if let Some(saga) = &self.saga {
            verbatim += saga.plan.as_str().len();
            escaped += saga.id.len();
        }
        if let Some(key) = &self.to {
            escaped += key.len();
        }
        if let Some(emitter) = &self.emitter {
            escaped += emitter.key.len();
        }
        FIXED_BYTES + verbatim + ESCAPE_BYTES * escaped
    }

    /// Reads a message from its headers, whose names may be in any case, and its body.
    ///
    /// An event with no time of its own gets `stored_at`, the time at which the broker stored it.
    pub fn read<'a>(
        pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
        body: Bytes,
        stored_at: Timestamp,
    ) -> Result<Self, WireError> {
        let mut known = KnownHeaders::default();
        let mut trace = TraceHeaders::default();
        for (name, value) in pairs {
            known.add(name, value);
            trace.add(name, value);
        }
        known.validate_understood()?;
        known.required(headers::SPEC_VERSION, validate_cloud_events_version)?;

        let source = known.required(headers::SOURCE, parse_id)?;
        let mut saga = None;
        let mut outcome = None;
        if let Some(header) = known.optional(headers::SAGA, saga_header::parse)? {
            saga = Some(SagaRef {
                kind: header.kind,
                id: known.required(headers::SUBJECT, parse_id)?,
                run: known.required(headers::CORRELATION_ID, str::parse)?,
                plan: header.plan,
                deadline: header.deadline,
            });
            outcome = header.outcome;
        }

        let event_id = |text: &str| parse_event_id(&source, text);
        let id = known.required(headers::ID, event_id)?;
        let time = known.optional(headers::TIME, str::parse)?;
        Ok(Self {
            id,
            time: time.unwrap_or(stored_at),
            payload: read_payload(&known, body)?,
            cause: known.optional(headers::CAUSATION_ID, event_id)?,
            to: known.optional(headers::PARTITION_KEY, parse_id)?,
            emitter: known.optional(headers::ENTITY, parse_entity)?,
            trace: trace.into_trace(),
            source,
            saga,
            outcome,
        })
    }
}

fn read_payload(known: &KnownHeaders<'_>, body: Bytes) -> Result<Payload, WireError> {
    let name = known.required(headers::TYPE, parse_id)?;
    let version = known.optional(headers::DATA_VERSION, str::parse)?;
    let fields = known.optional(headers::FIELDS, Name::from_str)?;
    Ok(Payload {
        name,
        version: version.unwrap_or(1),
        body: Json(body),
        fields: fields.unwrap_or_default(),
    })
}

fn validate_cloud_events_version(text: &str) -> Result<(), String> {
    if text != CLOUD_EVENTS_VERSION {
        return Err(format!("only {CLOUD_EVENTS_VERSION} is known"));
    }
    Ok(())
}

fn parse_id(text: &str) -> Result<Name, IdError> {
    check_id(text)?;
    Ok(text.into())
}

/// An id that is not a UUID is unique only for its source, so a UUID is derived from the two.
fn parse_event_id(source: &str, text: &str) -> Result<EventId, IdError> {
    check_id(text)?;
    match text.parse() {
        Ok(id) => Ok(id),
        Err(_) => Ok(EventId::derived(source, text.as_bytes())),
    }
}

fn write_entity(emitter: &EmittingEntity) -> String {
    let key = encode_attribute(&emitter.key);
    format!("{};{};{key}", emitter.entity, emitter.version)
}

fn parse_entity(text: &str) -> Result<EmittingEntity, &'static str> {
    const MALFORMED: &str = "expected type;version;key";

    let (entity, rest) = text.split_once(';').ok_or(MALFORMED)?;
    let (version, key) = rest.split_once(';').ok_or(MALFORMED)?;
    check_token(entity).map_err(|_| MALFORMED)?;
    Ok(EmittingEntity {
        entity: entity.into(),
        version: Version(version.parse().map_err(|_| MALFORMED)?),
        key: key.into(),
    })
}
