//! Publishes to streams, and waits until the server has stored each message.
//!
//! The client's own publish gives every message a subject of its own for the answer, which costs
//! the client and the server more than the message does. Here the messages are sent in windows.
//! Those of one window share a subject, and the answers are counted.

use std::borrow::Cow;

use async_nats::client::{PublishError, PublishErrorKind};
use async_nats::{StatusCode, Subject, Subscriber, jetstream};
use futures_util::StreamExt;
use serde::Deserialize;

use super::api_error::message_refused;
use super::link::{DenialWatch, Link};
use crate::bus::{Message, SendError};
use crate::model::cause::Cause;

/// A window is far smaller than a stream's ingest queue of 100,000 messages and 128 MiB. All
/// services share that queue, and it drops what does not fit.
const WINDOW: usize = 2000;
const WINDOW_BYTES: usize = 8 << 20;

/// See [`Bus::publish`](crate::bus::Bus::publish).
pub(super) async fn publish(link: &Link, mut messages: Vec<Message>) -> Result<u64, SendError> {
    if messages.len() == 1 {
        return publish_one(link, messages.remove(0)).await;
    }

    let mut messages = messages.into_iter();
    let mut highest = 0;
    while messages.len() > 0 {
        let window = Window::send(link, &mut messages).await?;
        highest = highest.max(window.until_stored(link).await?);
    }
    Ok(highest)
}

/// Sends the message as a request, which needs no subscription of its own.
async fn publish_one(link: &Link, message: Message) -> Result<u64, SendError> {
    let request = link.request(message.subject, message.headers, message.body);
    match request.await? {
        Some(answer) => read_sequence(&answer),
        None => Err(no_stream()),
    }
}

/// Messages that have been sent, and whose answers are awaited.
struct Window {
    /// The subject of each message that will be answered.
    subjects: Vec<Subject>,
    answers: Subscriber,
    denials: DenialWatch,
}

impl Window {
    /// Sends as many of the messages as fit one window.
    async fn send(
        link: &Link,
        messages: &mut impl Iterator<Item = Message>,
    ) -> Result<Self, SendError> {
        let inbox = Subject::from(link.client.new_inbox());
        let answers = link.subscribe(inbox.clone()).await?;
        let denials = link.watch_denials();

        let mut subjects = Vec::new();
        let mut bytes = 0;
        while subjects.len() < WINDOW && bytes < WINDOW_BYTES {
            let Some(message) = messages.next() else {
                break;
            };
            subjects.push(message.subject.clone());
            bytes += message.body.len();

            let sending = link.client.publish_with_reply_and_headers(
                message.subject,
                inbox.clone(),
                message.headers,
                message.body,
            );
            link.in_time(sending).await?.map_err(not_sent)?;
        }

        Ok(Self {
            subjects,
            answers,
            denials,
        })
    }

    /// Waits for the answers, and returns the highest sequence in them.
    ///
    /// A denied message gets no answer. The other answers are still waited for, because a cluster
    /// refuses the repeat of a message that is on its way.
    async fn until_stored(mut self, link: &Link) -> Result<u64, SendError> {
        let mut denied_subject = None;
        let mut answered = 0;
        let mut highest = 0;
        while answered < self.subjects.len() {
            let is_ours = |denied: &str| self.subjects.iter().any(|sent| sent.as_str() == denied);
            tokio::select! { biased;
                answer = link.in_time(self.answers.next()) => {
                    let Some(answer) = answer? else {
                        return Err(SendError::Unavailable("the connection is closed".into()));
                    };
                    highest = highest.max(read_sequence(&answer)?);
                    answered += 1;
                }
                denied = self.denials.next(is_ours) => {
                    self.subjects.retain(|sent| sent.as_str() != denied);
                    denied_subject = Some(denied);
                }
            }
        }

        match denied_subject {
            Some(subject) => Err(SendError::Denied(subject)),
            None => Ok(highest),
        }
    }
}

/// A stream's answer to a message. The client's own type would allocate for each answer, and has no
/// room for the stream's name beside an error.
#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(default, borrow)]
    stream: Cow<'a, str>,
    #[serde(default)]
    seq: u64,
    error: Option<jetstream::Error>,
}

/// The sequence at which a stream says that it has stored a message.
fn read_sequence(message: &async_nats::Message) -> Result<u64, SendError> {
    if let Ok(answer) = serde_json::from_slice::<Answer>(&message.payload) {
        if let Some(error) = answer.error {
            return Err(message_refused(&answer.stream, error));
        }
        if answer.seq > 0 {
            return Ok(answer.seq);
        }
    }

    if message.status == Some(StatusCode::NO_RESPONDERS) {
        return Err(no_stream());
    }
    Err(SendError::Refused("the answer is not a stream's".into()))
}

fn no_stream() -> SendError {
    SendError::Unavailable("no stream takes the subject, or its leader is being elected".into())
}

fn not_sent(error: PublishError) -> SendError {
    match error.kind() {
        PublishErrorKind::MaxPayloadExceeded => SendError::TooLarge(Cause::of(error)),
        _ => SendError::Unavailable(Cause::of(error)),
    }
}
