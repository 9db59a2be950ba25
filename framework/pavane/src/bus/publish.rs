//! Publishes to streams, and waits until the server has stored each message.
//!
//! The client's own publish gives every message an address of its own for the answer, which costs it and the server
//! more than the message does. Here the messages of a window share one, and the answers are counted.

use std::time::Duration;

use async_nats::client::PublishErrorKind;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, Request, RequestErrorKind, StatusCode, Subject};
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Message, Refusal};

/// Far below a stream's ingest queue of 100,000 messages and 128 MiB, which all services share and which drops the rest.
const WINDOW: usize = 2000;
const WINDOW_BYTES: usize = 8 << 20;
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    seq: u64,
    error: Option<jetstream::Error>,
}

fn refused(is_too_large: bool, error: impl ToString) -> Refusal {
    if is_too_large { Refusal::TooLarge(error.to_string()) } else { Refusal::Other(error.to_string()) }
}

fn sequence(answer: &async_nats::Message) -> Result<u64, Refusal> {
    let too_large = [ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM, ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM];
    match serde_json::from_slice(&answer.payload) {
        Ok(Answer { error: Some(error), .. }) => Err(refused(too_large.contains(&error.error_code()), error)),
        Ok(Answer { seq: sequence @ 1.., .. }) => Ok(sequence),
        _ if answer.status == Some(StatusCode::NO_RESPONDERS) => Err(refused(false, NO_STREAM)),
        _ => Err(refused(false, "the answer is not a stream's")),
    }
}

const NO_STREAM: &str = "no stream takes the subject, or its leader is being elected";

pub(super) async fn publish(client: &Client, mut messages: Vec<Message>) -> Result<u64, Refusal> {
    if messages.len() == 1 {
        return alone(client, messages.remove(0)).await;
    }
    let (mut messages, mut highest) = (messages.into_iter(), 0);
    while messages.len() > 0 {
        highest = highest.max(window(client, &mut messages).await?);
    }
    Ok(highest)
}

/// A request needs no subscription of its own, but its timeout does not cover the wait to be sent.
async fn alone(client: &Client, Message { subject, headers, body }: Message) -> Result<u64, Refusal> {
    let request = Request::new().headers(headers).payload(body).timeout(None);
    match in_time(client.send_request(subject, request)).await? {
        Ok(answer) => sequence(&answer),
        Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(refused(false, NO_STREAM)),
        Err(error) => Err(refused(error.kind() == RequestErrorKind::MaxPayloadExceeded, error)),
    }
}

async fn window(client: &Client, messages: &mut impl Iterator<Item = Message>) -> Result<u64, Refusal> {
    let inbox = Subject::from(client.new_inbox());
    let mut answers = in_time(client.subscribe(inbox.clone())).await?.map_err(|error| refused(false, error))?;
    let (mut sent, mut bytes, mut highest) = (0, 0, 0);
    while sent < WINDOW
        && bytes < WINDOW_BYTES
        && let Some(Message { subject, headers, body }) = messages.next()
    {
        (sent, bytes) = (sent + 1, bytes + body.len());
        let result = in_time(client.publish_with_reply_and_headers(subject, inbox.clone(), headers, body)).await?;
        result.map_err(|error| refused(error.kind() == PublishErrorKind::MaxPayloadExceeded, error))?;
    }
    for _ in 0..sent {
        let answer = in_time(answers.next()).await?.ok_or_else(|| refused(false, "the connection is closed"))?;
        highest = highest.max(sequence(&answer)?);
    }
    Ok(highest)
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Refusal> {
    timeout(SILENCE, work).await.map_err(|_| refused(false, "the server does not answer"))
}
