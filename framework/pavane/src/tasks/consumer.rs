//! Takes events from a durable consumer into turns.
//!
//! An event is acknowledged only once its commit is in the journal. Until then the store could
//! still lose that commit, and the broker's redelivery is what would make up for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_nats::Subject;
use pavane_protocol::needs_newer_release;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Error;
use crate::bus::{Ack, Bus, StoredMessage, Subscription};
use crate::foreign::Foreign;
use crate::handles::durability::Durability;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::subscriptions::Subscriptions;
use crate::handles::supervisor::Supervisor;
use crate::handles::turns::{Ticket, Turns};
use crate::metrics::Metrics;
use crate::turn::{Commit, Input, Provenance};

/// No more messages are asked for while this much is uncommitted.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;
/// A message counts as at least this large.
const MIN_MESSAGE_BYTES: usize = 8 << 10;
/// How often the broker is told that messages are still being worked on. It is well within the
/// consumer's ack wait.
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);
/// One redelivery may be any crash's doing. A second may be this event's.
const SUSPECT_DELIVERIES: u64 = 3;
/// This many attempts outlast a database's restart. After that the broker's redelivery takes over.
const COMMIT_ATTEMPTS: usize = 4;

pub(crate) struct Consumer {
    /// The foreign stream that it reads. With `None` it reads the event stream.
    pub foreign: Option<Foreign>,
    pub subscriptions: Arc<Subscriptions>,
    pub bus: Arc<dyn Bus>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub turns: Arc<Turns>,
    pub durability: Arc<Durability>,
    pub metrics: Arc<Metrics>,
    pub audit_wanted: Arc<Notify>,
    pub uncommitted: Uncommitted,
}

/// The size of the messages that have been received and not yet committed.
#[derive(Default)]
pub(crate) struct Uncommitted {
    bytes: AtomicUsize,
    shrunk: Notify,
}

/// Messages that were received together, and are on their way into turns.
#[derive(Default)]
struct Batch {
    tickets: Vec<Ticket>,
    /// The address at which to acknowledge each ticket's message.
    receipts: Vec<Option<Subject>>,
    /// The same for messages that the service has no use for.
    ignored: Vec<Subject>,
    bytes: usize,
}

impl Consumer {
    pub async fn run(self) {
        let subscription = match &self.foreign {
            Some(foreign) => self.subscriptions.foreign(foreign),
            None => self.subscriptions.events(),
        };
        let consumer = Arc::new(self);
        let name = format!("reading of the consumer `{}`", subscription.name);
        let supervisor = consumer.lifecycle.supervisor(name);
        supervisor
            .supervise(|| consumer.receive(&subscription, &supervisor))
            .await;
    }

    /// Returns once the replica is stopping, and has taken all the messages that it had asked for.
    async fn receive(
        self: &Arc<Self>,
        subscription: &Subscription,
        supervisor: &Supervisor,
    ) -> Result<(), Error> {
        if self.lifecycle.is_stopping() {
            return Ok(());
        }
        self.bus.subscribe(subscription).await?;
        let mut feed = self.bus.pull(subscription).await?;
        loop {
            let is_stopping = self.lifecycle.is_stopping();
            let has_room = self.uncommitted.bytes.load(Ordering::Relaxed) < MAX_UNCOMMITTED_BYTES;
            let messages = match feed.next(has_room && !is_stopping).await {
                Ok(messages) => messages,
                Err(error) => {
                    // Whatever broke the feed may also have lost messages.
                    self.audit_wanted.notify_one();
                    return Err(error);
                }
            };
            supervisor.note_progress();

            if !messages.is_empty() {
                let batch = self.enqueue(messages).await;
                self.lifecycle
                    .spawn_work(self.clone().commit_and_acknowledge(batch));
            } else if is_stopping {
                return Ok(());
            } else if !has_room {
                self.uncommitted.shrunk.notified().await;
            }
        }
    }

    async fn enqueue(&self, messages: Vec<StoredMessage>) -> Batch {
        let sizes = messages
            .iter()
            .map(|stored| stored.message().body.len().max(MIN_MESSAGE_BYTES));
        let mut batch = Batch {
            tickets: Vec::with_capacity(messages.len()),
            receipts: Vec::with_capacity(messages.len()),
            ignored: Vec::new(),
            bytes: sizes.sum(),
        };
        self.uncommitted
            .bytes
            .fetch_add(batch.bytes, Ordering::Relaxed);
        self.metrics.consumed(messages.len());

        for stored in messages {
            if self.is_for_a_newer_replica(&stored) {
                continue;
            }
            if let Some(input) = self.input_for(&stored) {
                batch.tickets.push(self.turns.enqueue(input).await);
                batch.receipts.push(stored.receipt);
            } else if let Some(receipt) = stored.receipt {
                batch.ignored.push(receipt);
            }
        }
        batch
    }

    /// During a deploy, an event that this release cannot read is left to be delivered again.
    fn is_for_a_newer_replica(&self, stored: &StoredMessage) -> bool {
        self.membership.has_mixed_builds()
            && stored.event().is_err()
            && needs_newer_release(stored.message().pairs())
    }

    /// Gives `None` for a foreign message that the subscription ignores.
    fn input_for(&self, stored: &StoredMessage) -> Option<Input> {
        let provenance = if stored.deliveries >= SUSPECT_DELIVERIES {
            Provenance::Suspect
        } else {
            Provenance::Usual
        };
        let Some(foreign) = &self.foreign else {
            return Some(Input::from_message(stored, provenance));
        };
        match foreign.read(stored) {
            Ok(Some(event)) => Some(Input::event(
                event,
                self.subscriptions.foreign_provenance(foreign, provenance),
            )),
            Ok(None) => None,
            Err(error) => Some(Input::unreadable(stored, &error)),
        }
    }

    /// Whatever this does not acknowledge is delivered again.
    async fn commit_and_acknowledge(self: Arc<Self>, batch: Batch) {
        let results = self.until_committed(batch.tickets, &batch.receipts).await;
        self.uncommitted
            .bytes
            .fetch_sub(batch.bytes, Ordering::Relaxed);
        self.uncommitted.shrunk.notify_one();

        let mut committed = Vec::with_capacity(results.len());
        let mut commits = Vec::with_capacity(results.len());
        for (receipt, result) in batch.receipts.into_iter().zip(results) {
            if let (Some(receipt), Ok(commit)) = (receipt, result) {
                committed.push(receipt);
                commits.push(commit);
            }
        }

        let mut done = batch.ignored;
        if self.until_durable(commits, &committed).await {
            done.append(&mut committed);
        }
        self.bus.acknowledge(done, Ack::Done).await;
    }

    async fn until_committed(
        &self,
        tickets: Vec<Ticket>,
        receipts: &[Option<Subject>],
    ) -> Vec<Result<Commit, Error>> {
        let mut committing = std::pin::pin!(self.turns.wait_with_retries(tickets, COMMIT_ATTEMPTS));
        loop {
            if let Ok(results) = timeout(PROGRESS_PERIOD, &mut committing).await {
                return results;
            }
            let receipts = receipts.iter().flatten().cloned().collect();
            self.bus.acknowledge(receipts, Ack::Working).await;
        }
    }

    /// Tells whether the commits have reached the journal. A shutdown does not wait long for that.
    async fn until_durable(&self, commits: Vec<Commit>, receipts: &[Subject]) -> bool {
        let mut journalling = std::pin::pin!(self.durability.until_durable(commits));
        loop {
            if let Ok(result) = timeout(PROGRESS_PERIOD, &mut journalling).await {
                return result.is_ok();
            }
            if self.lifecycle.is_stopping() {
                return false;
            }
            self.bus.acknowledge(receipts.to_vec(), Ack::Working).await;
        }
    }
}
