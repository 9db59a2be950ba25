//! A connection to NATS on which every wait has a deadline, and a denied subject is an error.
//!
//! NATS does not answer a message that the user may not publish. It complains on the connection instead, and the client
//! reports that as an event. Without watching those, a missing permission would look like a server that is slow.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{
    Client, Event, HeaderMap, Request, RequestErrorKind, ServerError, Subject, Subscriber,
};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use tokio::time::timeout;

use super::SendError;

/// How long the server may take to answer, or the client to take a message for sending.
const SILENCE: Duration = Duration::from_secs(3);
const DENIALS_KEPT: usize = 256;

/// What the client reports of the connection, as far as it explains why an answer does not come.
pub(super) struct Incidents {
    denied_publishes: broadcast::Sender<String>,
    /// The server's words, if the connection may not listen for its own replies.
    denied_inbox: Mutex<Option<String>>,
    disconnected: Notify,
}

impl Incidents {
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
            Event::ServerError(ServerError::Other(complaint)) => {
                if let Some(subject) =
                    complaint.strip_prefix("Permissions Violation for Publish to ")
                {
                    let _ = self
                        .denied_publishes
                        .send(subject.trim_matches('"').to_owned());
                } else if complaint
                    .starts_with("Permissions Violation for Subscription to \"_INBOX.")
                {
                    *self.denied_inbox.lock() = Some(complaint.clone());
                }
            }
            _ => {}
        }
    }
}

/// Hears the denials that come after it was made.
pub(super) struct DenialWatch(broadcast::Receiver<String>);

impl DenialWatch {
    /// Waits until the server denies a subject that is `wanted`, and returns that subject.
    pub async fn next(&mut self, wanted: impl Fn(&str) -> bool) -> String {
        loop {
            match self.0.recv().await {
                Ok(subject) if wanted(&subject) => return subject,
                Ok(_) | Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub client: Client,
    pub incidents: Arc<Incidents>,
}

impl Link {
    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    pub fn watch_denials(&self) -> DenialWatch {
        DenialWatch(self.incidents.denied_publishes.subscribe())
    }

    /// Gives up on `work` once the server has been silent for too long, or the connection has broken.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, SendError> {
        let outcome = tokio::select! { biased;
            outcome = timeout(SILENCE, work) => outcome,
            () = self.incidents.disconnected.notified() => return Err(SendError::Other("the connection broke".into())),
        };
        outcome.map_err(|_| match &*self.incidents.denied_inbox.lock() {
            Some(complaint) => SendError::RepliesDenied(complaint.clone()),
            None => SendError::Other("the server does not answer".into()),
        })
    }

    pub async fn subscribe(&self, subject: impl Into<Subject>) -> Result<Subscriber, SendError> {
        self.in_time(self.client.subscribe(subject.into()))
            .await?
            .map_err(|error| SendError::Other(error.to_string()))
    }

    /// Sends a message that may be lost. None is queued while the connection is down.
    pub async fn send(&self, subject: Subject, body: Bytes) -> Result<(), SendError> {
        if !self.is_connected() {
            return Err(SendError::Other("not connected".into()));
        }
        self.in_time(self.client.publish(subject, body))
            .await?
            .map_err(|error| SendError::Other(error.to_string()))
    }

    /// The answer to a message, or `None` if nobody listens on its subject.
    pub async fn request(
        &self,
        subject: Subject,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Option<async_nats::Message>, SendError> {
        let mut denials = self.watch_denials();
        // The client's own timeout does not cover the wait to be sent.
        let request = Request::new().headers(headers).payload(body).timeout(None);
        let answer = tokio::select! { biased;
            answer = self.in_time(self.client.send_request(subject.clone(), request)) => answer?,
            denied = denials.next(|denied| denied == subject.as_str()) => return Err(SendError::Denied(denied)),
        };
        match answer {
            Ok(answer) => Ok(Some(answer)),
            Err(error) => match error.kind() {
                RequestErrorKind::NoResponders => Ok(None),
                RequestErrorKind::MaxPayloadExceeded => Err(SendError::TooLarge(error.to_string())),
                _ => Err(SendError::Other(error.to_string())),
            },
        }
    }
}
