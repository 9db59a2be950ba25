//! A NATS message, and the event in it.

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, Subject};
use bytes::Bytes;
use pavane_protocol::{Envelope, Timestamp};

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub subject: Subject,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Message {
    pub fn subject_of(namespace: &str, name: &str) -> String {
        [namespace, ".event.", name].concat()
    }

    pub fn of(namespace: &str, event: &Envelope) -> Self {
        let mut message =
            Self::plain(Self::subject_of(namespace, &event.payload.name), event.id, event.payload.body.0.clone());
        event.write_headers(|name, value| message.headers.insert(HeaderName::from_static(name), value));
        message
    }

    pub fn plain(subject: String, id: impl ToString, body: Bytes) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_MESSAGE_ID, id.to_string());
        Self { subject: subject.into(), headers, body }
    }

    /// Gives the message another `Nats-Msg-Id`. A running server remembers the id of one that was deleted, and would
    /// drop its replacement as a duplicate.
    pub fn salted(mut self, salt: Option<u64>) -> Self {
        if let Some((salt, id)) = salt.and_then(|salt| Some((salt, self.headers.get(NATS_MESSAGE_ID)?))) {
            self.headers.insert(NATS_MESSAGE_ID, format!("{id}.{salt}"));
        }
        self
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str())))
    }

    /// The event in a message of Pavane's own stream.
    pub fn event(&self, stored: Timestamp) -> Result<Envelope, String> {
        let event = Envelope::read(self.pairs(), self.body.clone(), stored).map_err(|error| error.to_string())?;
        // Permissions are by subject, so an event must not claim a name that it was not published under.
        match self.subject.splitn(3, '.').nth(2) {
            Some(name) if name == event.payload.name => Ok(event),
            _ => Err(format!("ce-type is {:?}, which is not the name in the subject", event.payload.name)),
        }
    }
}

/// Whether a filter with NATS wildcards matches a subject.
pub(crate) fn subject_matches(filter: &str, subject: &str) -> bool {
    let mut words = subject.split('.');
    for wanted in filter.split('.') {
        match words.next() {
            Some(_) if wanted == ">" => return true,
            Some(word) if wanted == "*" || wanted == word => {}
            _ => return false,
        }
    }
    words.next().is_none()
}
