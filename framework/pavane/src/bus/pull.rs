//! Pulls from a consumer.
//!
//! The client's own pull stream buffers messages where their ack wait runs unseen, and can stall for half a minute
//! after a restart. This one asks only when told to, and gives up within two seconds of silence.

use std::time::Duration;

use async_nats::{StatusCode, Subject, Subscriber};
use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use pavane_protocol::Timestamp;

use super::calls::{Api, Temporary};
use super::link::{DenialWatch, Link};
use super::{BusResult, Feed, Message, SendError, StoredMessage};
use crate::Error;
use crate::ErrorKind;

const BATCH: usize = 512;
const BATCH_BYTES: usize = 4 << 20;
const EXPIRY: Duration = Duration::from_secs(1);

pub(super) struct Pull {
    link: Link,
    denials: DenialWatch,
    /// `.<stream>.<name>.`, by which the subjects of its acks are known.
    infix: String,
    subject: Subject,
    inbox: Subject,
    /// The most to ask for at once.
    batch: usize,
    batch_bytes: usize,
    messages: Subscriber,
    /// Asked for and not yet come.
    expected: usize,
    /// For a reader in order: how many messages it has had.
    count: Option<u64>,
    pending: u64,
    /// What it gives before it asks for anything.
    pub first_batch: Vec<StoredMessage>,
    /// For a reader: its consumer, which goes with it.
    pub temporary: Option<Temporary>,
}

pub(super) fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BrokerUnavailable, error.to_string())
}

impl Pull {
    /// `consumer` is `<stream>.<name>`. `pending` is given for a reader that must miss nothing.
    pub async fn open(api: &Api, consumer: &str, pending: Option<u64>) -> BusResult<Self> {
        let link = &api.link;
        let inbox = Subject::from(link.client.new_inbox());
        Ok(Self {
            link: link.clone(),
            denials: link.watch_denials(),
            infix: format!(".{consumer}."),
            subject: format!("{}.CONSUMER.MSG.NEXT.{consumer}", api.prefix).into(),
            messages: link.subscribe(inbox.clone()).await.map_err(failed)?,
            inbox,
            batch: BATCH,
            batch_bytes: BATCH_BYTES.max(2 * link.client.max_payload()),
            expected: 0,
            count: pending.map(|_| 0),
            pending: pending.unwrap_or(0),
            first_batch: Vec::new(),
            temporary: None,
        })
    }

    fn take(
        &mut self,
        message: async_nats::Message,
        batch: &mut Vec<StoredMessage>,
    ) -> BusResult<()> {
        let async_nats::Message {
            subject,
            reply,
            payload,
            headers,
            status,
            description,
            ..
        } = message;
        // A stored message may carry a status line of its own, but the server's notices have nothing to reply to.
        let Some([deliveries, sequence, count, nanos, pending]) =
            reply.as_deref().and_then(numbers)
        else {
            let unserved = headers
                .as_ref()
                .and_then(|headers| headers.get("Nats-Pending-Messages"));
            let description = description.unwrap_or_default();
            if let Some(Ok(limit @ 1..)) = description
                .strip_prefix("Exceeded MaxRequestBatch of ")
                .map(str::parse)
            {
                (self.batch, self.expected) = (limit, 0);
                return Ok(());
            }
            let is_spent = status == Some(StatusCode::TIMEOUT)
                || description.contains("MaxBytes")
                || description.contains("Completed");
            if !is_spent {
                return Err(failed(format_args!(
                    "the consumer is gone or moving ({} {description})",
                    status.unwrap_or_default()
                )));
            }
            let unserved = unserved.and_then(|count| count.as_str().parse().ok());
            if description.contains("MaxBytes") && unserved == Some(self.batch) {
                // The next message alone is too large, as one is that was stored under a higher `max_payload`.
                self.batch_bytes = self.batch_bytes.saturating_mul(2);
            }
            self.expected = self
                .expected
                .saturating_sub(unserved.unwrap_or(self.expected));
            return Ok(());
        };
        if self
            .count
            .as_mut()
            .is_some_and(|seen| std::mem::replace(seen, count) + 1 != count)
        {
            return Err(failed("a reader missed a message"));
        }
        self.expected = self.expected.saturating_sub(1);
        self.pending = pending;
        let message = Message {
            subject,
            headers: headers.unwrap_or_default(),
            body: payload,
        };
        let time = Timestamp::from_micros((nanos / 1000) as i64);
        batch.push(StoredMessage::new(sequence, time, message).delivered(deliveries, reply));
        Ok(())
    }
}

/// The numbers in an acknowledgement's subject, which has two more words before them in its longer form.
fn numbers(reply: &str) -> Option<[u64; 5]> {
    let before = if reply.bytes().filter(|&byte| byte == b'.').count() == 8 {
        4
    } else {
        6
    };
    let mut words = reply.split('.').skip(before).map(|word| word.parse().ok());
    Some([
        words.next()??,
        words.next()??,
        words.next()??,
        words.next()??,
        words.next()??,
    ])
}

#[async_trait]
impl Feed for Pull {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        if !self.first_batch.is_empty() {
            return Ok(std::mem::take(&mut self.first_batch));
        }
        if ask_for_more && self.expected <= self.batch / 2 {
            let Self {
                batch, batch_bytes, ..
            } = *self;
            let request = format!(
                r#"{{"batch":{batch},"max_bytes":{batch_bytes},"expires":{}}}"#,
                EXPIRY.as_nanos()
            );
            let sent = self.link.client.publish_with_reply(
                self.subject.clone(),
                self.inbox.clone(),
                request.into(),
            );
            self.link
                .in_time(sent)
                .await
                .map_err(failed)?
                .map_err(failed)?;
            self.expected += batch;
        }
        let mut batch = Vec::new();
        while self.expected > 0 && batch.is_empty() {
            // With its acks denied, a consumer would deliver the same messages for ever.
            let is_own =
                |denied: &str| denied == self.subject.as_str() || denied.contains(&self.infix);
            let first = tokio::select! { biased;
                first = tokio::time::timeout(2 * EXPIRY, self.messages.next()) => first.ok().flatten(),
                denied = self.denials.next(is_own) => {
                    return Err(SendError::Denied(denied).into_error("a consumer cannot be used"));
                }
            };
            self.take(
                first.ok_or_else(|| failed("the consumer does not answer"))?,
                &mut batch,
            )?;
            while let Some(Some(message)) =
                tokio::task::unconstrained(self.messages.next()).now_or_never()
            {
                self.take(message, &mut batch)?;
            }
        }
        Ok(batch)
    }

    fn is_at_end(&self) -> bool {
        self.pending == 0
    }
}
