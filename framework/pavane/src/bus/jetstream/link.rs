//! A connection to NATS on which every wait has a deadline, and a denied subject is an error.
//!
//! NATS does not answer a message that the user may not publish. It complains on the connection
//! instead, and the client reports that as an event. If nobody watched those events, a missing
//! permission would look like a slow server.

use std::sync::Arc;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{
    Client, Event, HeaderMap, Request, RequestErrorKind, ServerError, Subject, Subscriber,
};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast};
use tokio::time::timeout;

use crate::bus::SendError;
use crate::model::cause::Cause;

/// How long the server may take to answer, or the client to take a message for sending.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// A [`DenialWatch`] that falls further behind than this misses the oldest denials.
const DENIALS_KEPT: usize = 256;
/// How the server's complaints begin.
const PUBLISH_DENIED: &str = "Permissions Violation for Publish to ";
const INBOX_DENIED: &str = "Permissions Violation for Subscription to \"_INBOX.";

/// The client's events, as far as they explain why an answer does not come.
pub(super) struct ConnectionEvents {
    denied_publishes: broadcast::Sender<String>,
    /// The server's complaint, if the connection may not listen for its own replies.
    denied_inbox: Mutex<Option<String>>,
    disconnected: Notify,
}

impl ConnectionEvents {
    pub fn new() -> Self {
        Self {
            denied_publishes: broadcast::Sender::new(DENIALS_KEPT),
            denied_inbox: Mutex::new(None),
            disconnected: Notify::new(),
        }
    }

    pub fn note(&self, event: &Event) {
        match event {
            Event::Disconnected => {
                *self.denied_inbox.lock() = None;
                self.disconnected.notify_waiters();
            }
            Event::ServerError(ServerError::Other(complaint)) => self.note_complaint(complaint),
            _ => {}
        }
    }

    fn note_complaint(&self, complaint: &str) {
        if let Some(quoted_subject) = complaint.strip_prefix(PUBLISH_DENIED) {
            let subject = quoted_subject.trim_matches('"').to_owned();
            // This fails only if nobody is watching.
            let _ = self.denied_publishes.send(subject);
        } else if complaint.starts_with(INBOX_DENIED) {
            *self.denied_inbox.lock() = Some(complaint.to_owned());
        }
    }

    /// The likeliest reason why an answer has not come.
    fn explain_silence(&self) -> SendError {
        match &*self.denied_inbox.lock() {
            Some(complaint) => SendError::RepliesDenied(complaint.clone()),
            None => SendError::Unavailable("the server does not answer".into()),
        }
    }
}

/// Hears of each subject that the server denies after the watch was made.
pub(super) struct DenialWatch(broadcast::Receiver<String>);

impl DenialWatch {
    /// Waits until the server denies a subject that `is_wanted`, and returns that subject.
    pub async fn next(&mut self, is_wanted: impl Fn(&str) -> bool) -> String {
        loop {
            match self.0.recv().await {
                Ok(subject) if is_wanted(&subject) => return subject,
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub client: Client,
    pub events: Arc<ConnectionEvents>,
}

impl Link {
    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// Call this before sending what must not wait in the client's queue until it has reconnected.
    pub fn check_connected(&self) -> Result<(), SendError> {
        if !self.is_connected() {
            return Err(SendError::Unavailable("not connected".into()));
        }
        Ok(())
    }

    pub fn watch_denials(&self) -> DenialWatch {
        DenialWatch(self.events.denied_publishes.subscribe())
    }

    /// Gives up on `work` once the server has been silent for too long, or the connection has
    /// broken.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, SendError> {
        tokio::select! { biased;
            outcome = timeout(ANSWER_TIMEOUT, work) => {
                outcome.map_err(|_| self.events.explain_silence())
            }
            () = self.events.disconnected.notified() => {
                Err(SendError::Unavailable("the connection broke".into()))
            }
        }
    }

    pub async fn subscribe(&self, subject: Subject) -> Result<Subscriber, SendError> {
        let subscribed = self.in_time(self.client.subscribe(subject)).await?;
        subscribed.map_err(|error| SendError::Unavailable(Cause::of(error)))
    }

    /// Sends a message that may be lost. None is queued while the connection is down.
    pub async fn send(&self, subject: Subject, body: Bytes) -> Result<(), SendError> {
        self.check_connected()?;
        let sent = self.in_time(self.client.publish(subject, body)).await?;
        sent.map_err(|error| SendError::Unavailable(Cause::of(error)))
    }

    /// The answer to a message, or `None` if nobody listens on its subject.
    pub async fn request(
        &self,
        subject: Subject,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Option<async_nats::Message>, SendError> {
        let mut denials = self.watch_denials();
        // The client's own timeout is not used, since it does not cover the wait to be sent.
        let request = Request::new().headers(headers).payload(body).timeout(None);
        let outcome = tokio::select! { biased;
            outcome = self.in_time(self.client.send_request(subject.clone(), request)) => outcome?,
            denied = denials.next(|denied| denied == subject.as_str()) => {
                return Err(SendError::Denied(denied));
            }
        };

        match outcome {
            Ok(answer) => Ok(Some(answer)),
            Err(error) => match error.kind() {
                RequestErrorKind::NoResponders => Ok(None),
                RequestErrorKind::MaxPayloadExceeded => Err(SendError::TooLarge(Cause::of(error))),
                _ => Err(SendError::Unavailable(Cause::of(error))),
            },
        }
    }
}
