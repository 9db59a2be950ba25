//! Publishes to streams, and waits until the server has stored each message.
//!
//! The client's own publish gives every message an address of its own for the answer, which costs it and the server
//! more than the message does. Here the messages of a window share one, and the answers are counted.

use async_nats::client::PublishErrorKind;
use async_nats::{StatusCode, Subject, jetstream};
use futures_util::StreamExt;
use serde::Deserialize;

use super::link::Link;
use super::{Message, SendError};

/// Far below a stream's ingest queue of 100,000 messages and 128 MiB, which all services share and which drops the rest.
const WINDOW: usize = 2000;
const WINDOW_BYTES: usize = 8 << 20;
const NO_STREAM: &str = "no stream takes the subject, or its leader is being elected";

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(default, borrow)]
    stream: std::borrow::Cow<'a, str>,
    #[serde(default)]
    seq: u64,
    error: Option<jetstream::Error>,
}

fn sequence(answer: &async_nats::Message) -> Result<u64, SendError> {
    match serde_json::from_slice(&answer.payload) {
        Ok(Answer {
            error: Some(error),
            stream,
            ..
        }) => Err(SendError::of(&stream, &error)),
        Ok(Answer {
            seq: sequence @ 1..,
            ..
        }) => Ok(sequence),
        _ if answer.status == Some(StatusCode::NO_RESPONDERS) => {
            Err(SendError::Other(NO_STREAM.into()))
        }
        _ => Err(SendError::Other("the answer is not a stream's".into())),
    }
}

pub(super) async fn publish(link: &Link, mut messages: Vec<Message>) -> Result<u64, SendError> {
    if messages.len() == 1 {
        // A request needs no subscription of its own.
        let Message {
            subject,
            headers,
            body,
        } = messages.remove(0);
        return match link.request(subject, headers, body).await? {
            Some(answer) => sequence(&answer),
            None => Err(SendError::Other(NO_STREAM.into())),
        };
    }
    let mut messages = messages.into_iter();
    let mut highest = 0;
    while messages.len() > 0 {
        highest = highest.max(window(link, &mut messages).await?);
    }
    Ok(highest)
}

async fn window(
    link: &Link,
    messages: &mut impl Iterator<Item = Message>,
) -> Result<u64, SendError> {
    let inbox = Subject::from(link.client.new_inbox());
    let mut answers = link.subscribe(inbox.clone()).await?;
    let mut denials = link.watch_denials();
    let mut subjects = Vec::new();
    let mut bytes = 0;
    while subjects.len() < WINDOW
        && bytes < WINDOW_BYTES
        && let Some(Message {
            subject,
            headers,
            body,
        }) = messages.next()
    {
        subjects.push(subject.clone());
        bytes += body.len();
        let sending =
            link.client
                .publish_with_reply_and_headers(subject, inbox.clone(), headers, body);
        link.in_time(sending)
            .await?
            .map_err(|error| match error.kind() {
                PublishErrorKind::MaxPayloadExceeded => SendError::TooLarge(error.to_string()),
                _ => SendError::Other(error.to_string()),
            })?;
    }

    // A denied message gets no answer. The others are waited for, since a cluster refuses a repeat of one on its way.
    let mut denied = None;
    let mut answered = 0;
    let mut highest = 0;
    while answered < subjects.len() {
        tokio::select! { biased;
            answer = link.in_time(answers.next()) => {
                let answer = answer?.ok_or_else(|| SendError::Other("the connection is closed".into()))?;
                highest = highest.max(sequence(&answer)?);
                answered += 1;
            }
            subject = denials.next(|denied| subjects.iter().any(|sent| sent.as_str() == denied)) => {
                subjects.retain(|sent| sent.as_str() != subject);
                denied = Some(subject);
            }
        }
    }
    denied.map_or(Ok(highest), |subject| Err(SendError::Denied(subject)))
}
