//! Pulls messages from a consumer.
//!
//! The client's own pull stream buffers messages, where their time to be acknowledged runs out
//! unseen. It can also stall for half a minute after a restart of the server. This one asks for
//! messages only when it is told to, and gives up after two seconds of silence.

use std::time::Duration;

use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::{StatusCode, Subject, Subscriber};
use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use pavane_protocol::Timestamp;
use tokio::time::timeout;

use super::api::Api;
use super::consumers::{ConsumerId, TemporaryConsumer};
use super::link::{DenialWatch, Link};
use crate::bus::error::unavailable;
use crate::bus::{BusResult, Feed, Message, SendError, StoredMessage};
use crate::model::cause::Cause;

const BATCH: usize = 512;
const BATCH_BYTES: usize = 4 << 20;
/// The server ends a request after this long, and says so. That shows that the consumer is alive.
const REQUEST_EXPIRY: Duration = Duration::from_secs(1);

pub(super) struct Pull {
    link: Link,
    denials: DenialWatch,
    /// `.<stream>.<name>.`, which is in the subject of each of the consumer's acks.
    ack_infix: String,
    /// Where requests for messages go.
    request_subject: Subject,
    /// Where the messages come, together with the server's notices about the requests.
    inbox: Subject,
    messages: Subscriber,
    /// The most messages and bytes that one request asks for.
    batch: usize,
    batch_bytes: usize,
    /// How many messages have been asked for and have not come yet.
    expected: usize,
    /// How many more messages the consumer had when it delivered the last one.
    pending: u64,
    /// What the feed gives before it asks for anything.
    first_batch: Vec<StoredMessage>,
    in_order: Option<InOrder>,
}

/// The state of a feed that has its consumer to itself, and must miss no message.
struct InOrder {
    received: u64,
    _consumer: TemporaryConsumer,
}

impl Pull {
    /// A feed from a durable consumer, which gives `first_batch` before anything else.
    pub async fn shared(
        api: &Api,
        consumer: &ConsumerId,
        first_batch: Vec<StoredMessage>,
    ) -> BusResult<Self> {
        let mut pull = Self::open(api, consumer).await?;
        pull.first_batch = first_batch;
        Ok(pull)
    }

    /// A feed from a new consumer that has `pending` messages. It fails if one is lost on the way.
    pub async fn in_order(api: &Api, consumer: TemporaryConsumer, pending: u64) -> BusResult<Self> {
        let mut pull = Self::open(api, &consumer.id).await?;
        pull.pending = pending;
        pull.in_order = Some(InOrder {
            received: 0,
            _consumer: consumer,
        });
        Ok(pull)
    }

    async fn open(api: &Api, consumer: &ConsumerId) -> BusResult<Self> {
        let link = &api.link;
        let denials = link.watch_denials();
        let inbox = Subject::from(link.client.new_inbox());
        let subscribed = link.subscribe(inbox.clone()).await;

        Ok(Self {
            link: link.clone(),
            denials,
            ack_infix: format!(".{consumer}."),
            request_subject: api.subject(&format!("CONSUMER.MSG.NEXT.{consumer}")),
            inbox,
            messages: subscribed.map_err(SendError::into_outage)?,
            batch: BATCH,
            batch_bytes: BATCH_BYTES.max(2 * link.client.max_payload()),
            expected: 0,
            pending: 0,
            first_batch: Vec::new(),
            in_order: None,
        })
    }

    async fn request_batch(&mut self) -> BusResult<()> {
        let request = BatchConfig {
            batch: self.batch,
            max_bytes: self.batch_bytes,
            expires: Some(REQUEST_EXPIRY),
            ..BatchConfig::default()
        };
        let body = serde_json::to_vec(&request).map_err(|error| unavailable(Cause::of(error)))?;

        let subject = self.request_subject.clone();
        let client = &self.link.client;
        let sending = client.publish_with_reply(subject, self.inbox.clone(), body.into());
        let sent = self.link.in_time(sending).await;
        sent.map_err(SendError::into_outage)?
            .map_err(|error| unavailable(Cause::of(error)))?;

        self.expected += self.batch;
        Ok(())
    }

    /// Waits for a message or a notice.
    async fn receive(&mut self) -> BusResult<async_nats::Message> {
        // Denied acks count too, since the consumer would deliver the same messages for ever.
        let is_ours = |denied: &str| {
            denied == self.request_subject.as_str() || denied.contains(&self.ack_infix)
        };
        tokio::select! { biased;
            received = timeout(2 * REQUEST_EXPIRY, self.messages.next()) => match received {
                Ok(Some(message)) => Ok(message),
                Ok(None) | Err(_) => Err(unavailable("the consumer does not answer")),
            },
            denied = self.denials.next(is_ours) => {
                Err(SendError::Denied(denied).into_error("a consumer cannot be used"))
            }
        }
    }

    /// A message or a notice that has come already.
    fn try_receive(&mut self) -> Option<async_nats::Message> {
        // Without `unconstrained`, tokio's budget for this task would cut the batch short.
        tokio::task::unconstrained(self.messages.next()).now_or_never()?
    }

    /// Adds a message to `batch`, or acts on a notice.
    fn accept(
        &mut self,
        received: async_nats::Message,
        batch: &mut Vec<StoredMessage>,
    ) -> BusResult<()> {
        // A stored message may carry a status line of its own. So a notice is known by having no
        // subject to acknowledge it on.
        let Some(delivery) = received.reply.as_deref().and_then(Delivery::parse) else {
            return self.accept_notice(&received);
        };

        if let Some(in_order) = &mut self.in_order {
            if delivery.consumer_sequence != in_order.received + 1 {
                return Err(unavailable("a reader missed a message"));
            }
            in_order.received = delivery.consumer_sequence;
        }
        self.expected = self.expected.saturating_sub(1);
        self.pending = delivery.pending;

        let message = Message {
            subject: received.subject,
            headers: received.headers.unwrap_or_default(),
            body: received.payload,
        };
        let stored = StoredMessage::new(delivery.stream_sequence, delivery.time, message);
        batch.push(stored.delivered(delivery.deliveries, received.reply));
        Ok(())
    }

    /// A notice says that a request has ended, or that the consumer cannot serve it. The server has
    /// one status for most of these, so they are told apart by their description.
    fn accept_notice(&mut self, notice: &async_nats::Message) -> BusResult<()> {
        let description = notice.description.as_deref().unwrap_or_default();
        if let Some(limit) = description.strip_prefix("Exceeded MaxRequestBatch of ")
            && let Ok(limit @ 1..) = limit.parse()
        {
            self.batch = limit;
            self.expected = 0;
            return Ok(());
        }

        let reached_max_bytes = description.contains("MaxBytes");
        let has_request_ended = notice.status == Some(StatusCode::TIMEOUT)
            || reached_max_bytes
            || description.contains("Completed");
        if !has_request_ended {
            let status = notice.status.unwrap_or_default();
            return Err(unavailable(format!(
                "the consumer is gone or moving ({status} {description})"
            )));
        }

        let unserved = unserved_messages(notice);
        if reached_max_bytes && unserved == Some(self.batch) {
            // The next message alone is too large. That happens if it was stored while the server
            // had a higher `max_payload`.
            self.batch_bytes = self.batch_bytes.saturating_mul(2);
        }
        self.expected = match unserved {
            Some(unserved) => self.expected.saturating_sub(unserved),
            None => 0,
        };
        Ok(())
    }
}

/// How many of the messages that a request asked for will not come.
fn unserved_messages(notice: &async_nats::Message) -> Option<usize> {
    let count = notice.headers.as_ref()?.get("Nats-Pending-Messages")?;
    count.as_str().parse().ok()
}

#[async_trait]
impl Feed for Pull {
    async fn next(&mut self, ask_for_more: bool) -> BusResult<Vec<StoredMessage>> {
        if !self.first_batch.is_empty() {
            return Ok(std::mem::take(&mut self.first_batch));
        }
        if ask_for_more && self.expected <= self.batch / 2 {
            self.request_batch().await?;
        }

        let mut batch = Vec::new();
        while self.expected > 0 && batch.is_empty() {
            let first = self.receive().await?;
            self.accept(first, &mut batch)?;
            while let Some(next) = self.try_receive() {
                self.accept(next, &mut batch)?;
            }
        }
        Ok(batch)
    }

    fn is_at_end(&self) -> bool {
        self.pending == 0
    }
}

/// What the subject for acknowledging a message says about it.
#[derive(Debug, PartialEq)]
struct Delivery {
    deliveries: u64,
    stream_sequence: u64,
    /// How many deliveries the consumer has made, this one included.
    consumer_sequence: u64,
    time: Timestamp,
    pending: u64,
}

impl Delivery {
    /// The subject is `$JS.ACK.<stream>.<consumer>` and five numbers. Its longer form has a domain
    /// and an account before the stream.
    fn parse(subject: &str) -> Option<Self> {
        let words = subject.bytes().filter(|&byte| byte == b'.').count() + 1;
        let words_before_numbers = if words == 9 { 4 } else { 6 };
        let mut numbers = subject.split('.').skip(words_before_numbers);
        let mut next = || numbers.next()?.parse::<u64>().ok();

        Some(Self {
            deliveries: next()?,
            stream_sequence: next()?,
            consumer_sequence: next()?,
            time: Timestamp::from_micros((next()? / 1000) as i64),
            pending: next()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_an_acks_subject_are_read() {
        let expected = Some(Delivery {
            deliveries: 2,
            stream_sequence: 30,
            consumer_sequence: 4,
            time: Timestamp::from_micros(5),
            pending: 6,
        });

        let short = "$JS.ACK.events.bank.2.30.4.5000.6";
        let long = "$JS.ACK.hub.ACCOUNT.events.bank.2.30.4.5000.6.token";
        assert_eq!(Delivery::parse(short), expected);
        assert_eq!(Delivery::parse(long), expected);
        assert_eq!(Delivery::parse("_INBOX.bank.1"), None);
    }
}
