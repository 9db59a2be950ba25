//! Messages of the event stream as `pavane export` writes them and `pavane import` reads them.

use std::collections::BTreeMap;

use bytes::Bytes;
use pavane_protocol::{Envelope, Json, Payload, Timestamp, decode_attribute};
use serde::{Deserialize, Serialize};

use crate::bus::{Message, StoredMessage};
use crate::model::error::Error;

/// The header by which NATS recognises a repeated message.
const MESSAGE_ID: &str = "Nats-Msg-Id";

/// Stands in for the namespace where a message is only read or checked, and not published.
const ANY_NAMESPACE: &str = "pavane";

/// A message of the event stream, whether or not it can be read as an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RawMessage {
    /// Its sequence in the stream.
    pub sequence: u64,
    /// When the broker stored it.
    pub time: Timestamp,
    /// Its subject, without `<namespace>.event.`.
    pub name: String,
    /// Its headers.
    pub headers: BTreeMap<String, String>,
    /// Its body. In JSON this is the field `body` if it is text, and else `body_base64`.
    #[serde(flatten, with = "body")]
    pub body: Bytes,
    /// Whether secret values of its body have been masked. Such a message cannot be imported.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
}

impl RawMessage {
    pub(super) fn from_stored(stored: &StoredMessage) -> Self {
        let message = stored.message();
        let name = message.subject.splitn(3, '.').nth(2).unwrap_or_default();
        let headers = message
            .pairs()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self {
            sequence: stored.sequence,
            time: stored.time,
            name: name.into(),
            headers,
            body: message.body.clone(),
            masked: false,
        }
    }

    /// Masks the secret fields of its body.
    ///
    /// Only the header that lists those fields is read, so the message need not be a valid event.
    pub fn mask(&mut self) {
        let mut payload = Payload::new(self.name.as_str(), Json(self.body.clone()));
        if let Some(fields) = self.header("ce-fields") {
            let decoded = decode_attribute(fields.trim());
            payload.fields = decoded.unwrap_or(fields.into()).into();
        }
        self.masked |= payload.mask();
        self.body = payload.body.0;
    }

    /// The id by which NATS recognises a repeat of this message.
    pub fn id(&self) -> Option<&str> {
        self.headers.get(MESSAGE_ID).map(String::as_str)
    }

    /// The event in it. It fails if the message is not a valid event.
    pub fn event(&self) -> Result<Envelope, Error> {
        let message = self.to_message(ANY_NAMESPACE)?;
        message.event(self.time).map_err(Error::Invalid)
    }

    /// Fails if the message is masked, or if NATS would not take its name or its headers.
    pub fn check_publishable(&self) -> Result<(), Error> {
        self.to_publishable(ANY_NAMESPACE)?;
        Ok(())
    }

    pub(super) fn to_publishable(&self, namespace: &str) -> Result<Message, Error> {
        if self.masked {
            let problem = "its secret fields are masked, and services would take the masks for \
                           real values: make the export with `pavane export --with-secrets`";
            return Err(Error::Invalid(problem.into()));
        }
        self.to_message(namespace)
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    fn to_message(&self, namespace: &str) -> Result<Message, Error> {
        let invalid = |text: &str| Error::Invalid(format!("{text:?} cannot be part of a message"));
        if !self.name.split('.').all(is_literal_word) {
            return Err(invalid(&self.name));
        }

        let mut headers = Vec::new();
        for (name, value) in &self.headers {
            // NATS's other headers would be instructions to the server.
            if name != MESSAGE_ID && name.to_lowercase().starts_with("nats-") {
                continue;
            }
            let name = name.parse().map_err(|_| invalid(name))?;
            let value = value.parse().map_err(|_| invalid(value))?;
            headers.push((name, value));
        }

        Ok(Message {
            subject: Message::subject_of(namespace, &self.name).into(),
            headers: headers.into_iter().collect(),
            body: self.body.clone(),
        })
    }
}

/// Whether this can stand between the dots of a subject on which a message is published.
fn is_literal_word(word: &str) -> bool {
    !matches!(word, "" | "*" | ">") && !word.contains(char::is_whitespace)
}

/// Writes a body as text where it is text, and else in Base64.
mod body {
    use base64::prelude::*;
    use bytes::Bytes;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    enum Body {
        #[serde(rename = "body")]
        Text(String),
        #[serde(rename = "body_base64")]
        Base64(String),
    }

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        let body = match str::from_utf8(bytes) {
            Ok(text) => Body::Text(text.into()),
            Err(_) => Body::Base64(BASE64_STANDARD.encode(bytes)),
        };
        body.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        match Body::deserialize(deserializer) {
            Ok(Body::Text(text)) => Ok(text.into()),
            Ok(Body::Base64(text)) => {
                let bytes = BASE64_STANDARD.decode(text).map_err(Error::custom)?;
                Ok(bytes.into())
            }
            Err(_) => Err(Error::custom("expected text in `body` or `body_base64`")),
        }
    }
}
