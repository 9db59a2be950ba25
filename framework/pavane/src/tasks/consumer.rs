//! Takes events from a durable consumer into turns, and acknowledges each once its commit is in the journal.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_nats::Subject;
use pavane_protocol::{EventId, needs_newer_release};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::bus::{Ack, StoredMessage, Subscription};
use crate::handles::turns::Ticket;
use crate::record::key::Key;
use crate::shared::Shared;
use crate::turn::Commit;
use crate::turn::input::{Act, Held, Input, Manner};
use crate::{Error, handler::plain};

/// No more is asked for while this much is uncommitted. A message counts as at least `LEAST_BYTES`.
const HELD_BYTES: usize = 16 << 20;
const LEAST_BYTES: usize = 8 << 10;
/// Well within the consumer's ack wait.
const STILL_WORKING: Duration = Duration::from_secs(2);
/// One redelivery is any crash's doing. A second may be this event's.
const SUSPECT_DELIVERIES: u64 = 3;

/// Turns a message into an input, or passes over it.
pub(crate) type Translate =
    Arc<dyn Fn(&Shared, &StoredMessage, Manner) -> Option<Input> + Send + Sync>;

pub(crate) fn translate(_: &Shared, stored: &StoredMessage, manner: Manner) -> Option<Input> {
    Some(stored.event().map_or_else(
        |error| unreadable(stored, error),
        |event| Input::event(event, manner),
    ))
}

pub(crate) fn unreadable(stored: &StoredMessage, error: String) -> Input {
    let id = EventId::derived(
        &stored.message().subject,
        format!("{}@{}", stored.sequence, stored.time).as_bytes(),
    );
    let error = format!(
        "message {} on {} cannot be read: {error}",
        stored.sequence,
        stored.message().subject
    );
    Input::Task(
        Key::inbox(id, plain::HELD),
        Act::Hold(Held::unreadable(stored.message(), stored.time), error),
    )
}

#[derive(Default)]
struct Room {
    held: AtomicUsize,
    freed: Notify,
}

pub(crate) async fn run(shared: Arc<Shared>, subscription: Subscription, translate: Translate) {
    let room = Arc::new(Room::default());
    let part = format!("reading of the consumer `{}`", subscription.name);
    shared
        .lifecycle
        .supervisor(&part)
        .supervise(|| pump(&shared, &part, &subscription, &translate, &room))
        .await;
}

async fn pump(
    shared: &Arc<Shared>,
    part: &str,
    subscription: &Subscription,
    translate: &Translate,
    room: &Arc<Room>,
) -> Result<(), Error> {
    if shared.lifecycle.is_stopping() {
        return Ok(());
    }
    shared.bus.subscribe(subscription).await?;
    let mut feed = shared.bus.pull(subscription).await?;
    loop {
        let is_stopping = shared.lifecycle.is_stopping();
        let has_room = !is_stopping && room.held.load(Ordering::Relaxed) < HELD_BYTES;
        let batch = feed
            .next(has_room)
            .await
            .inspect_err(|_| shared.audit_wanted.notify_one())?;
        shared.lifecycle.stalls.clear(part);
        match (batch.is_empty(), has_room) {
            (true, _) if is_stopping => return Ok(()),
            (true, false) => room.freed.notified().await,
            (true, true) => {}
            (false, _) => {
                let bytes = batch
                    .iter()
                    .map(|stored| stored.message().body.len().max(LEAST_BYTES))
                    .sum();
                room.held.fetch_add(bytes, Ordering::Relaxed);
                shared.metrics.consumed(batch.len());
                let (mut held, mut passed_over) = (Vec::with_capacity(batch.len()), Vec::new());
                for stored in batch {
                    let manner = if stored.deliveries >= SUSPECT_DELIVERIES {
                        Manner::Suspect
                    } else {
                        Manner::Usual
                    };
                    if is_for_a_newer_replica(shared, &stored) {
                        continue;
                    }
                    match translate(shared, &stored, manner) {
                        Some(input) => {
                            held.push((shared.turns.enqueue(input).await, stored.receipt))
                        }
                        None => passed_over.extend(stored.receipt),
                    }
                }
                let (owner, room) = (shared.clone(), room.clone());
                shared.lifecycle.spawn_work(async move {
                    let (tickets, receipts): (Vec<_>, Vec<_>) = held.into_iter().unzip();
                    let applied = apply(&owner, tickets, receipts).await;
                    room.held.fetch_sub(bytes, Ordering::Relaxed);
                    room.freed.notify_one();
                    acknowledge(&owner, applied, passed_over).await;
                });
            }
        }
    }
}

/// During a deploy, an event that this release does not understand is left to be delivered again.
fn is_for_a_newer_replica(shared: &Shared, stored: &StoredMessage) -> bool {
    shared.membership.has_mixed_builds()
        && stored.event().is_err()
        && needs_newer_release(stored.message().pairs())
}

/// Waits for the inputs' turns, and returns the receipts of those that were committed.
async fn apply(
    shared: &Shared,
    tickets: Vec<Ticket>,
    receipts: Vec<Option<Subject>>,
) -> Vec<(Subject, Commit)> {
    /// Outlasts a database's restart. After that the broker's redelivery takes over.
    const TRIES: usize = 4;
    let mut applying = std::pin::pin!(shared.turns.wait_with_retries(tickets, TRIES));
    let results = loop {
        match timeout(STILL_WORKING, &mut applying).await {
            Ok(results) => break results,
            Err(_) => {
                shared
                    .bus
                    .acknowledge(receipts.iter().flatten().cloned().collect(), Ack::Working)
                    .await
            }
        }
    };
    receipts
        .into_iter()
        .zip(results)
        .filter_map(|(receipt, result)| receipt.zip(result.ok()))
        .collect()
}

/// What is not acknowledged here is delivered again.
async fn acknowledge(shared: &Shared, applied: Vec<(Subject, Commit)>, mut done: Vec<Subject>) {
    let (receipts, commits): (Vec<_>, Vec<_>) = applied.into_iter().unzip();
    let mut journalled = std::pin::pin!(shared.durability.until_durable(commits));
    loop {
        match timeout(STILL_WORKING, &mut journalled).await {
            Ok(Ok(())) => break done.extend(receipts),
            Ok(Err(_)) => break,
            Err(_) if shared.lifecycle.is_stopping() => break,
            Err(_) => shared.bus.acknowledge(receipts.clone(), Ack::Working).await,
        }
    }
    shared.bus.acknowledge(done, Ack::Done).await;
}
