//! A message that was read from a stream.

use std::sync::{Arc, OnceLock};

use async_nats::Subject;
use pavane_protocol::{Envelope, Timestamp};

use super::Message;

/// A message as a stream holds it. Cloning is cheap.
#[derive(Clone, Debug)]
pub(crate) struct StoredMessage {
    pub sequence: u64,
    /// When the broker stored it.
    pub time: Timestamp,
    /// How often its consumer has delivered it, this time included.
    pub deliveries: u64,
    /// The subject by which it is acknowledged, if a consumer delivered it.
    pub receipt: Option<Subject>,
    /// The client cannot parse its headers or its subject, so a consumer that delivers it breaks
    /// the connection.
    pub(super) is_malformed: bool,
    content: Arc<Content>,
}

#[derive(Debug)]
struct Content {
    message: Message,
    event: OnceLock<Result<Arc<Envelope>, String>>,
}

impl StoredMessage {
    pub fn new(sequence: u64, time: Timestamp, message: Message) -> Self {
        Self {
            sequence,
            time,
            deliveries: 1,
            receipt: None,
            is_malformed: false,
            content: Arc::new(Content {
                message,
                event: OnceLock::new(),
            }),
        }
    }

    /// The same message, as a consumer delivers it.
    pub fn delivered(self, deliveries: u64, receipt: Option<Subject>) -> Self {
        Self {
            deliveries,
            receipt,
            ..self
        }
    }

    pub fn message(&self) -> &Message {
        &self.content.message
    }

    /// The event in the message, or why it is none. It is parsed once, however many simulated
    /// services are given the message.
    pub fn event(&self) -> Result<Arc<Envelope>, String> {
        let parse = || self.message().event(self.time).map(Arc::new);
        self.content.event.get_or_init(parse).clone()
    }
}
