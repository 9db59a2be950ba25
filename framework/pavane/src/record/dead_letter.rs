//! What is parked without any handler having run.

use bytes::Bytes;
use pavane_protocol::stored::{As, Envelope1};
use pavane_protocol::{Envelope, Json, Payload, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Work, WorkKey, built_in, decode, encode};
use crate::bus::Message;
use crate::store::StoreResult;

/// It is stored as the only payload of a parked [`Work`], and its layout is frozen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum DeadLetter {
    /// A message that is no event. With an empty subject, it only tells of events that are lost.
    Unreadable {
        subject: String,
        headers: Vec<(String, String)>,
        body: Bytes,
        time: Timestamp,
    },
    /// An event that is too old to tell from a duplicate, or whose effects the store refuses.
    Unhandled(#[serde(with = "As::<Box<Envelope1>>")] Box<Envelope>),
    /// An event of this service that the broker refuses.
    Unsendable(#[serde(with = "As::<Box<Envelope1>>")] Box<Envelope>),
}

impl DeadLetter {
    pub fn unreadable(message: &Message, time: Timestamp) -> Self {
        let mut headers: Vec<(String, String)> = message
            .pairs()
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        headers.sort();
        Self::Unreadable {
            subject: message.subject.to_string(),
            headers,
            body: message.body.clone(),
            time,
        }
    }

    pub fn unhandled(event: &Envelope) -> Self {
        Self::Unhandled(Box::new(event.clone()))
    }

    pub fn to_payload(&self) -> Payload {
        Payload::new(built_in::DEAD_LETTER, Json(encode(self)))
    }

    /// The dead letter that this work holds, if it holds one.
    pub fn in_work(key: &WorkKey, work: &Work) -> StoreResult<Option<Self>> {
        match work.payloads.first() {
            Some(payload) if work.handler == built_in::DEAD_LETTER => {
                Ok(Some(decode(key, &payload.body.0)?))
            }
            _ => Ok(None),
        }
    }

    /// The event, if at least its headers can be read.
    pub fn event(&self) -> Result<Envelope, String> {
        match self {
            Self::Unhandled(event) | Self::Unsendable(event) => Ok(Envelope::clone(event)),
            Self::Unreadable {
                subject,
                headers,
                body,
                time,
            } => {
                let headers = headers
                    .iter()
                    .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
                let message = Message {
                    subject: subject.as_str().into(),
                    headers: headers.collect(),
                    body: body.clone(),
                };
                message.event(*time)
            }
        }
    }
}
