//! The answer to an update, which is stored if the caller gave the request an id.

use pavane_protocol::{EventId, Json, Version};
use serde::{Deserialize, Serialize};

use super::RecordKey;
use super::key::{Key, Tag};

/// It is kept for the horizon, so that a repeat of the request gets the same answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct UpdateAnswer {
    /// What the caller's closure returned.
    pub answer: Json,
    /// The entity's version afterwards, if it exists.
    pub version: Option<Version>,
    /// The events that the closure emitted.
    pub events: Vec<EventId>,
}

impl UpdateAnswer {
    pub fn key(request_id: &str, entity: &Key) -> RecordKey<Self> {
        let length = (request_id.len() as u16).to_be_bytes();
        RecordKey::new(Tag::Answer, &[&length, request_id.as_bytes(), &entity.0])
    }
}
