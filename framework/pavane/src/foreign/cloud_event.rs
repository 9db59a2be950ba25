//! Reads a foreign message as a CloudEvent.
//!
//! In *binary* mode the event's attributes are headers, and the body is its data. In *structured*
//! mode the body is a JSON object that holds both.

use base64::prelude::*;
use pavane_protocol::{Json, Trace, decode_attribute};
use serde::Deserialize;
use serde_json::Value;

use super::content::{Content, header, required_header};
use crate::bus::Message;

/// What is used of a CloudEvent of either mode.
struct CloudEvent {
    id: String,
    source: String,
    kind: String,
    data: Json,
    trace: Trace,
}

/// The body of a CloudEvent in structured mode.
#[derive(Deserialize)]
struct Structured {
    id: String,
    source: String,
    #[serde(rename = "type")]
    kind: String,
    data: Option<Json>,
    data_base64: Option<String>,
    /// This and `tracestate` may be of any type, since a broken trace is no reason to park an
    /// event.
    #[serde(default)]
    traceparent: Value,
    #[serde(default)]
    tracestate: Value,
}

/// Gives `None` for an event of another type than `only_type`. `trace` is the one in the headers.
pub(super) fn read(
    message: &Message,
    body: Json,
    trace: Trace,
    only_type: Option<&str>,
) -> Result<Option<Content>, String> {
    let event = if is_structured(message) {
        read_structured(&body, trace)?
    } else {
        read_binary(message, body, trace)?
    };
    let CloudEvent {
        id,
        source,
        kind,
        data,
        trace,
    } = event;
    if only_type.is_some_and(|only| only != kind) {
        return Ok(None);
    }
    if id.trim().is_empty() {
        return Err("its CloudEvents `id` is empty, so it cannot be told from other events".into());
    }
    Ok(Some(Content {
        // The length shows where the source ends, so that no two pairs give the same text.
        id: format!("{}:{source}{id}", source.len()),
        body: data,
        trace,
    }))
}

fn is_structured(message: &Message) -> bool {
    let content_type = header(message, "content-type")
        .unwrap_or_default()
        .to_lowercase();
    content_type.starts_with("application/cloudevents") || header(message, "ce-id").is_none()
}

fn read_binary(message: &Message, data: Json, trace: Trace) -> Result<CloudEvent, String> {
    Ok(CloudEvent {
        id: attribute(message, "ce-id")?,
        source: attribute(message, "ce-source")?,
        kind: attribute(message, "ce-type")?,
        data,
        trace,
    })
}

fn attribute(message: &Message, name: &str) -> Result<String, String> {
    match decode_attribute(required_header(message, name)?) {
        Ok(value) => Ok(value.into()),
        Err(error) => Err(format!("{name}: {error}")),
    }
}

fn read_structured(body: &Json, mut trace: Trace) -> Result<CloudEvent, String> {
    let event: Structured = body
        .parse()
        .map_err(|error| format!("it is not a CloudEvent: {error}"))?;
    let data = match event.data_base64 {
        Some(text) => {
            let bytes = BASE64_STANDARD
                .decode(text)
                .map_err(|error| error.to_string())?;
            Json(bytes.into())
        }
        None => event.data.unwrap_or(Json("null".into())),
    };

    // A trace in the headers comes before one in the body.
    if trace.parent.is_empty() {
        let parent = event.traceparent.as_str().unwrap_or_default();
        let state = event.tracestate.as_str().unwrap_or_default();
        trace = Trace::from_headers([
            ("traceparent", parent),
            ("tracestate", state),
            ("baggage", &trace.baggage),
        ]);
    }
    Ok(CloudEvent {
        id: event.id,
        source: event.source,
        kind: event.kind,
        data,
        trace,
    })
}
