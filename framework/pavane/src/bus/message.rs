//! A NATS message, and how an event is written as one.

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, HeaderValue, Subject};
use bytes::Bytes;
use pavane_protocol::{Envelope, Timestamp, Trace};

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub subject: Subject,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Message {
    /// The subject of the events that have this name.
    pub fn subject_of(namespace: &str, name: &str) -> String {
        [namespace, ".event.", name].concat()
    }

    /// The message that carries an event.
    pub fn of(namespace: &str, event: &Envelope) -> Self {
        let subject = Self::subject_of(namespace, &event.payload.name);
        let mut message = Self::plain(subject, event.id, event.payload.body.0.clone());

        event.write_headers(|name, value| {
            // Converting first saves the copy that `insert` would make. It fails only for a line
            // break. Every value but the trace context is escaped, and a trace context with a line
            // break is of no use.
            if let Ok(value) = HeaderValue::try_from(value) {
                message.headers.insert(HeaderName::from_static(name), value);
            }
        });
        message
    }

    /// A message whose only header is `Nats-Msg-Id`, by which the stream drops a duplicate.
    pub fn plain(subject: String, id: impl ToString, body: Bytes) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_MESSAGE_ID, id.to_string());
        Self {
            subject: subject.into(),
            headers,
            body,
        }
    }

    /// Adds `salt`, if there is one, to the message's `Nats-Msg-Id`. A running server remembers the
    /// id of a message that was deleted, and would drop its replacement as a duplicate.
    pub fn salted(mut self, salt: Option<u64>) -> Self {
        if let Some(salt) = salt
            && let Some(id) = self.headers.get(NATS_MESSAGE_ID)
        {
            self.headers.insert(NATS_MESSAGE_ID, format!("{id}.{salt}"));
        }
        self
    }

    /// Each header's name and its first value.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers
            .iter()
            .filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str())))
    }

    /// Each header's name and value. A header that is repeated comes once for each value.
    pub fn all_pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().flat_map(|(name, values)| {
            values
                .iter()
                .map(move |value| (name.as_ref(), value.as_str()))
        })
    }

    /// The event in a message of Pavane's own stream, or why it is none. `stored` is the time when
    /// the broker stored the message.
    pub fn event(&self, stored: Timestamp) -> Result<Envelope, String> {
        let mut event = Envelope::read(self.pairs(), self.body.clone(), stored)
            .map_err(|error| error.to_string())?;

        // Only the trace's lists may be spread over several headers.
        if self.headers.iter().any(|(_, values)| values.len() > 1) {
            event.trace = Trace::from_headers(self.all_pairs());
        }

        // Permissions are by subject, so an event must not claim a name that it was not published
        // under.
        let name_in_subject = self.subject.splitn(3, '.').nth(2);
        if name_in_subject != Some(event.payload.name.as_str()) {
            return Err(format!(
                "ce-type is {:?}, which is not the name in the subject",
                event.payload.name
            ));
        }
        Ok(event)
    }
}
