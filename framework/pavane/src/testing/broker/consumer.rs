//! The durable consumers of a stream in memory. They deliver late, out of order and more than once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pavane_protocol::Timestamp;
use tokio::time::Instant;

use super::MemoryStream;
use crate::bus::{ACK_WAIT, Ack, BusResult, ConsumerState, Retention, StoredMessage, Subscription};
use crate::testing::environment::{Environment, RandomFault};
use crate::{Error, ErrorKind};

/// How many new messages a consumer takes from its stream for one delivery.
const MAX_NEW_MESSAGES: usize = 256;
/// How long a message is held back, so that later ones overtake it.
const MAX_REORDER_DELAY: Duration = Duration::from_secs(3);

pub(in crate::testing) struct Consumer {
    filters: Vec<String>,
    created: Timestamp,
    /// The highest sequence that it has taken from the stream.
    delivered: u64,
    /// No message between `delivered` and this sequence matches a filter, so none needs to be
    /// looked at again.
    scanned: u64,
    /// The messages that it has taken and that are not acknowledged, by their sequences.
    pending: BTreeMap<u64, Pending>,
}

struct Pending {
    next_delivery: Instant,
    deliveries: u64,
}

impl Consumer {
    /// New messages come after this sequence.
    fn position(&self) -> u64 {
        self.delivered.max(self.scanned)
    }

    /// Forgets the messages after `last`, which the stream has lost. The consumer keeps its place,
    /// as a real one does, and so skips the messages that come to have the same sequences.
    pub(super) fn forget_after(&mut self, last: u64) {
        self.scanned = self.scanned.min(last);
        self.pending.retain(|&sequence, _| sequence <= last);
    }
}

impl MemoryStream {
    /// Creates the consumer if it is missing, and updates its filters.
    pub fn subscribe(&mut self, subscription: &Subscription, now: Timestamp) -> ConsumerState {
        let new = Consumer {
            filters: Vec::new(),
            created: now,
            delivered: self.before(subscription.start),
            scanned: 0,
            pending: BTreeMap::new(),
        };
        let consumer = self
            .consumers
            .entry(subscription.name.clone())
            .or_insert(new);

        let existing: BTreeSet<String> = consumer.filters.iter().cloned().collect();
        let wanted = subscription.filters_over(&existing);
        if wanted != existing {
            consumer.filters = wanted.into_iter().collect();
            consumer.scanned = 0;
        }
        self.consumer_state(&self.consumers[&subscription.name])
    }

    fn consumer_state(&self, consumer: &Consumer) -> ConsumerState {
        let acknowledged = match consumer.pending.keys().next() {
            Some(first_pending) => first_pending - 1,
            None => consumer.delivered,
        };
        ConsumerState {
            created: consumer.created,
            delivered: consumer.delivered,
            acknowledged,
            backlog: self.backlog(consumer),
            filters: consumer.filters.iter().cloned().collect(),
        }
    }

    /// How many messages the consumer has yet to acknowledge.
    pub(super) fn backlog(&self, consumer: &Consumer) -> u64 {
        let waiting = self.matching(consumer.position(), &consumer.filters);
        (consumer.pending.len() + waiting.count()) as u64
    }

    /// The messages that the consumer delivers now. `stream_name` goes into their receipts.
    pub fn deliver(
        &mut self,
        stream_name: &str,
        consumer_name: &str,
        environment: &Environment,
    ) -> BusResult<Vec<StoredMessage>> {
        let Some(mut consumer) = self.consumers.remove(consumer_name) else {
            return Err(Error::new(ErrorKind::BrokerRefused, "the consumer is gone"));
        };
        // A message that is purged or damaged is never delivered again.
        consumer
            .pending
            .retain(|&sequence, _| self.get(sequence).is_some());
        self.take_new_messages(&mut consumer, environment);

        let now = Instant::now();
        let mut batch = Vec::new();
        for (sequence, pending) in &mut consumer.pending {
            if pending.next_delivery > now {
                continue;
            }
            pending.next_delivery = now + ACK_WAIT;
            pending.deliveries += 1;

            let receipt = format!("{stream_name} {consumer_name} {sequence}");
            let message = self.messages[sequence]
                .clone()
                .delivered(pending.deliveries, Some(receipt.into()));
            if environment.should_inject(RandomFault::Duplicate) {
                batch.push(message.clone());
            }
            batch.push(message);
        }

        self.consumers.insert(consumer_name.into(), consumer);
        Ok(batch)
    }

    fn take_new_messages(&self, consumer: &mut Consumer, environment: &Environment) {
        let mut new_messages = self.matching(consumer.position(), &consumer.filters);
        for stored in new_messages.by_ref().take(MAX_NEW_MESSAGES) {
            let mut next_delivery = Instant::now();
            if environment.should_inject(RandomFault::Reorder) {
                next_delivery += environment.up_to(MAX_REORDER_DELAY);
            }
            let pending = Pending {
                next_delivery,
                deliveries: 0,
            };
            consumer.pending.insert(stored.sequence, pending);
            consumer.delivered = stored.sequence;
        }

        consumer.scanned = match new_messages.next() {
            Some(next) => next.sequence - 1,
            None => self.last,
        };
    }

    pub(super) fn acknowledge(&mut self, consumer_name: &str, sequence: u64, ack: Ack) {
        let Some(consumer) = self.consumers.get_mut(consumer_name) else {
            return;
        };
        if ack == Ack::Working {
            if let Some(pending) = consumer.pending.get_mut(&sequence) {
                pending.next_delivery = Instant::now() + ACK_WAIT;
            }
            return;
        }

        consumer.pending.remove(&sequence);
        if self.retention == Retention::WorkQueue {
            self.messages.remove(&sequence);
        }
    }
}
