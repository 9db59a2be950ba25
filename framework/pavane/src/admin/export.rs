//! Messages of the event stream as `pavane export` writes them and `pavane import` reads them.

use bytes::Bytes;
use pavane_protocol::{Envelope, Json, Payload, Timestamp, decode_attribute};
use serde::{Deserialize, Serialize};

use super::Operator;
use crate::Error;
use crate::bus::{Message, Stored};

/// A message of the event stream, whether or not it can be read as an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RawMessage {
    /// Its sequence.
    pub sequence: u64,
    /// When the broker stored it.
    pub time: Timestamp,
    /// Its subject, without `<namespace>.event.`.
    pub name: String,
    /// Its headers.
    pub headers: std::collections::BTreeMap<String, String>,
    /// Its body. In JSON this is the field `body` if it is text, and else `body_base64`.
    #[serde(flatten, with = "body")]
    pub body: Bytes,
    /// Whether secret values of its body have been masked. Such a message cannot be imported.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
}

mod body {
    use base64::prelude::*;
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    enum Body {
        #[serde(rename = "body")]
        Text(String),
        #[serde(rename = "body_base64")]
        Binary(String),
    }

    pub fn serialize<S: Serializer>(body: &Bytes, to: S) -> Result<S::Ok, S::Error> {
        str::from_utf8(body)
            .map_or_else(
                |_| Body::Binary(BASE64_STANDARD.encode(body)),
                |text| Body::Text(text.into()),
            )
            .serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
        match Body::deserialize(from)
            .map_err(|_| serde::de::Error::custom("expected text in `body` or `body_base64`"))?
        {
            Body::Text(text) => Ok(text.into()),
            Body::Binary(text) => BASE64_STANDARD
                .decode(text)
                .map(Bytes::from)
                .map_err(serde::de::Error::custom),
        }
    }
}

impl RawMessage {
    pub(super) fn of(stored: &Stored) -> Self {
        let message = stored.message();
        Self {
            sequence: stored.sequence,
            time: stored.time,
            name: message
                .subject
                .splitn(3, '.')
                .nth(2)
                .unwrap_or_default()
                .into(),
            headers: message
                .pairs()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            body: message.body.clone(),
            masked: false,
        }
    }

    /// Masks the secret fields of its body. This goes by the marks alone, so the message need not be a sound event.
    pub fn mask(&mut self) {
        let mut payload = Payload::new(self.name.as_str(), Json(self.body.clone()));
        if let Some(marks) = self.header("ce-fields") {
            payload.fields = decode_attribute(marks.trim())
                .unwrap_or(marks.into())
                .into();
        }
        self.masked |= payload.mask();
        self.body = payload.body.0;
    }

    /// The id by which NATS tells a repeat of this message.
    pub fn id(&self) -> Option<&str> {
        self.headers.get("Nats-Msg-Id").map(String::as_str)
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    /// The event in it.
    pub fn event(&self) -> Result<Envelope, Error> {
        self.message("pavane")?
            .event(self.time)
            .map_err(Error::Invalid)
    }

    /// The same message, if it could be published.
    pub fn checked(self) -> Result<Self, Error> {
        self.publishable("pavane").map(|_| self)
    }

    fn publishable(&self, namespace: &str) -> Result<Message, Error> {
        if self.masked {
            let problem =
                "its secret fields are masked, and services would take the masks for real values";
            return Err(Error::Invalid(format!(
                "{problem}: make the export with `pavane export --with-secrets`"
            )));
        }
        self.message(namespace)
    }

    fn message(&self, namespace: &str) -> Result<Message, Error> {
        let wrong = |what: &str| Error::Invalid(format!("{what:?} cannot be part of a message"));
        if self
            .name
            .split('.')
            .any(|word| matches!(word, "" | "*" | ">") || word.contains(char::is_whitespace))
        {
            return Err(wrong(&self.name));
        }
        // Other headers of NATS's own would be instructions to the server.
        let headers = self.headers.iter().filter(|(name, _)| {
            *name == "Nats-Msg-Id" || !name.to_lowercase().starts_with("nats-")
        });
        let headers = headers.map(|(name, value)| {
            Ok((
                name.parse().map_err(|_| wrong(name))?,
                value.parse().map_err(|_| wrong(value))?,
            ))
        });
        let (subject, headers) = (
            Message::subject_of(namespace, &self.name).into(),
            headers.collect::<Result<_, Error>>()?,
        );
        Ok(Message {
            subject,
            headers,
            body: self.body.clone(),
        })
    }
}

impl Operator {
    /// Publishes messages as they are, in order. NATS drops one whose [id](RawMessage::id) it has lately seen.
    pub async fn import(&self, messages: &[RawMessage]) -> Result<(), Error> {
        self.publish(
            messages
                .iter()
                .map(|message| message.publishable(&self.namespace))
                .collect::<Result<_, _>>()?,
        )
        .await
    }
}
