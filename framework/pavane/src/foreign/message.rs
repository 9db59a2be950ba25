//! Finds a foreign message's id, body and trace.

use base64::prelude::*;
use pavane_protocol::{Json, Trace, decode_attribute};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Identity, number};
use crate::bus::StoredMessage;

/// An [`Identity`], in the form that a store keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum IdRule {
    CloudEvent,
    Field(String),
    Header(String),
    Position,
    /// A field as release 0.1.0 read it, with numbers rounded to 64 bits.
    RoundedField(String),
}

impl From<&Identity> for IdRule {
    fn from(identity: &Identity) -> Self {
        match *identity {
            Identity::CloudEvent => Self::CloudEvent,
            Identity::Field(pointer) => Self::Field(pointer.into()),
            Identity::Header(name) => Self::Header(name.into()),
            Identity::Position => Self::Position,
        }
    }
}

pub(super) struct Content {
    /// What makes two messages the same event.
    pub id: String,
    pub body: Json,
    pub trace: Trace,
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
    /// These two may be of any type, since a broken trace is no reason to park an event.
    #[serde(default)]
    traceparent: Value,
    #[serde(default)]
    tracestate: Value,
}

impl IdRule {
    /// The rule that release 0.1.0 followed in this one's place, if it was another.
    pub fn with_rounded_numbers(&self) -> Option<Self> {
        match self {
            Self::Field(pointer) => Some(Self::RoundedField(pointer.clone())),
            _ => None,
        }
    }

    /// `None` for a CloudEvent of another type than `only_type`.
    pub(super) fn read(
        &self,
        stored: &StoredMessage,
        only_type: Option<&str>,
    ) -> Result<Option<Content>, String> {
        let body = Json(stored.message().body.clone());
        let trace = Trace::from_headers(stored.message().all_pairs());
        let id = match self {
            Self::CloudEvent => return cloud_event(stored, body, trace, only_type),
            Self::Position => format!("{}@{}", stored.sequence, stored.time),
            Self::Header(name) => required(stored, name)?.into(),
            Self::Field(pointer) | Self::RoundedField(pointer) => {
                match body
                    .parse::<Value>()
                    .map_err(|error| error.to_string())?
                    .pointer(pointer)
                {
                    Some(Value::String(text)) if !text.is_empty() => text.clone(),
                    Some(Value::Number(rounded))
                        if rounded.is_f64() && matches!(self, Self::Field(_)) =>
                    {
                        number::id(&body, pointer, rounded)?
                    }
                    Some(Value::Number(number)) => number.to_string(),
                    _ => return Err(format!("it has no text or number at {pointer}")),
                }
            }
        };
        Ok(Some(Content { id, body, trace }))
    }
}

fn header<'a>(stored: &'a StoredMessage, name: &str) -> Option<&'a str> {
    stored
        .message()
        .pairs()
        .find(|(other, _)| other.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.trim())
}

fn required<'a>(stored: &'a StoredMessage, name: &str) -> Result<&'a str, String> {
    header(stored, name)
        .filter(|value| !value.is_empty())
        .ok_or_else(|| format!("it has no {name} header"))
}

fn cloud_event(
    stored: &StoredMessage,
    mut body: Json,
    mut trace: Trace,
    only_type: Option<&str>,
) -> Result<Option<Content>, String> {
    let content_type = header(stored, "content-type")
        .unwrap_or_default()
        .to_lowercase();
    let is_structured =
        content_type.starts_with("application/cloudevents") || header(stored, "ce-id").is_none();
    let (id, source, kind) = if is_structured {
        let event: Structured = body
            .parse()
            .map_err(|error| format!("it is not a CloudEvent: {error}"))?;
        body = match event.data_base64 {
            Some(text) => Json(
                BASE64_STANDARD
                    .decode(text)
                    .map_err(|error| error.to_string())?
                    .into(),
            ),
            None => event.data.unwrap_or(Json("null".into())),
        };
        if trace.parent.is_empty() {
            trace = Trace::from_headers([
                (
                    "traceparent",
                    event.traceparent.as_str().unwrap_or_default(),
                ),
                ("tracestate", event.tracestate.as_str().unwrap_or_default()),
                ("baggage", &trace.baggage),
            ]);
        }
        (event.id, event.source, event.kind)
    } else {
        let attribute = |name| {
            decode_attribute(required(stored, name)?)
                .map(String::from)
                .map_err(|error| format!("{name}: {error}"))
        };
        (
            attribute("ce-id")?,
            attribute("ce-source")?,
            attribute("ce-type")?,
        )
    };
    if only_type.is_some_and(|only| only != kind) {
        return Ok(None);
    }
    if id.trim().is_empty() {
        return Err("its CloudEvents `id` is empty, so it cannot be told from other events".into());
    }
    Ok(Some(Content {
        id: format!("{}:{source}{id}", source.len()),
        body,
        trace,
    }))
}
