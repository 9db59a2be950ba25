//! What is taken from a foreign message, and how its headers are read.

use pavane_protocol::{Json, Trace};

use crate::bus::Message;

/// The parts of a foreign message from which an event is made.
pub(super) struct Content {
    /// Two messages with the same id are the same event.
    pub id: String,
    pub body: Json,
    pub trace: Trace,
}

/// A header's value. Other teams' clients differ in the case of names, and in the spaces around
/// values.
pub(super) fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    let (_, value) = message
        .pairs()
        .find(|(other, _)| other.eq_ignore_ascii_case(name))?;
    Some(value.trim())
}

/// As [`header`], for a header that must be there and must not be empty.
pub(super) fn required_header<'a>(message: &'a Message, name: &str) -> Result<&'a str, String> {
    match header(message, name) {
        Some(value) if !value.is_empty() => Ok(value),
        _ => Err(format!("it has no {name} header")),
    }
}
