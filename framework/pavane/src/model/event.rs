//! Turns an event into what is stored and sent. `pavane-events` has the trait, and reads events.

pub(crate) use pavane_events::__runtime::{Entity, Event, decode};
use pavane_protocol::Payload;

use super::error::Error;
use super::value;

/// Encodes an event, and refuses one that would not read back the same.
pub(crate) fn encode<E: Event>(event: &E) -> Result<Payload, Error> {
    let (body, secrets) = value::write(E::NAME, event)?;
    let mut payload = Payload {
        name: E::NAME.into(),
        version: E::VERSION,
        body,
        fields: E::FIELDS.into(),
    };
    for field in secrets {
        payload.mark_secret(field);
    }
    Ok(payload)
}
