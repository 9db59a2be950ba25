//! Finds a foreign message's id, body and trace.

use pavane_protocol::{Json, Trace};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::content::{Content, required_header};
use super::{Identity, cloud_event, number};
use crate::bus::StoredMessage;

/// An [`Identity`], in the form that a store keeps. Its layout is frozen.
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

impl IdRule {
    /// The rule that release 0.1.0 followed in this one's place, if it was another.
    pub fn with_rounded_numbers(&self) -> Option<Self> {
        match self {
            Self::Field(pointer) => Some(Self::RoundedField(pointer.clone())),
            _ => None,
        }
    }

    /// Reads a message, or says why it cannot be read. It gives `None` for a CloudEvent of another
    /// type than `only_type`.
    pub(super) fn read(
        &self,
        stored: &StoredMessage,
        only_type: Option<&str>,
    ) -> Result<Option<Content>, String> {
        let message = stored.message();
        let body = Json(message.body.clone());
        let trace = Trace::from_headers(message.all_pairs());
        let id = match self {
            Self::CloudEvent => return cloud_event::read(message, body, trace, only_type),
            // The time tells the message from one that gets its sequence after the stream has lost
            // it.
            Self::Position => format!("{}@{}", stored.sequence, stored.time),
            Self::Header(name) => required_header(message, name)?.into(),
            Self::Field(pointer) | Self::RoundedField(pointer) => {
                self.id_in_field(&body, pointer)?
            }
        };
        Ok(Some(Content { id, body, trace }))
    }

    fn id_in_field(&self, body: &Json, pointer: &str) -> Result<String, String> {
        let document: Value = body.parse().map_err(|error| error.to_string())?;
        let keeps_all_digits = matches!(self, Self::Field(_));
        match document.pointer(pointer) {
            Some(Value::String(text)) if !text.is_empty() => Ok(text.clone()),
            Some(Value::Number(rounded)) if rounded.is_f64() && keeps_all_digits => {
                number::id(body, pointer, rounded)
            }
            Some(Value::Number(number)) => Ok(number.to_string()),
            _ => Err(format!("it has no text or number at {pointer}")),
        }
    }
}
