//! Hides secret fields, and finds searchable ones. A secret never reaches the tracker's tables.

use pavane::tools::protocol::{Cause, Decision, Envelope, Json, Payload, Signal};
use serde_json::Value;

pub const MASK: &str = "•••";
/// Longer values are not what anyone types into a search box.
const MAX_TERM_BYTES: usize = 256;
const MAX_TERMS: usize = 64;

/// Calls `visit` with each field at any depth, parents first.
fn walk(value: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| {
            visit(name, value);
            walk(value, visit);
        }),
        Value::Array(items) => items.iter_mut().for_each(|item| walk(item, visit)),
        _ => {}
    }
}

/// Masks the payload, and returns the values of its searchable fields.
fn clean_payload(payload: &mut Payload) -> Vec<String> {
    if payload.fields.is_empty() {
        return Vec::new();
    }
    let mut terms = Vec::new();
    // A body that cannot be read cannot be masked either.
    let mut body = payload.body.parse().unwrap_or(Value::from(MASK));
    walk(&mut body, &mut |name, value| {
        if payload.is_secret(name) {
            *value = MASK.into();
        } else if payload.is_searchable(name) {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
            terms.extend(
                values.filter_map(|value| {
                    value.as_str().map(String::from).or(value.as_number().map(ToString::to_string))
                }),
            );
        }
    });
    if payload.fields.contains('!') {
        payload.body = Json::of(&body).unwrap_or_default();
    }
    terms.into_iter().filter(|term| term.len() <= MAX_TERM_BYTES).take(MAX_TERMS).collect()
}

/// Masks the event, and the rejection that it quotes if it does. Returns its searchable values.
pub fn clean(event: &mut Envelope) -> Vec<String> {
    let quotes = event.topic().is_own()
        && ["aborted", "ended", "rejected"].iter().any(|word| event.payload.name.ends_with(word));
    if quotes
        && let Ok(Some(mut signal)) = event.signal()
        && let Signal::Rejected { cause: Cause::Rejected(quoted), .. }
        | Signal::Decided { decision: Decision::Abort(Cause::Rejected(quoted)), .. }
        | Signal::Ended(Decision::Abort(Cause::Rejected(quoted))) = &mut signal
        && quoted.fields.contains('!')
    {
        clean_payload(quoted);
        event.payload.body = Json::of(&signal).unwrap_or_default();
    }
    event.trace.baggage.clear();
    clean_payload(&mut event.payload)
}
