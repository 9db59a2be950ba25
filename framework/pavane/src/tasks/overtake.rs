//! Lets live sagas overtake a backlog of sagas that are past their deadline.
//!
//! The consumer delivers in order, so after a long outage new sagas would miss their deadlines behind the lost ones.
//! While it works through those, the leader also reads the newest events, and handles the ones that are still in time.
//! When the consumer comes to them, they are duplicates.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use crate::bus::{Start, StoredMessage, Stream};
use crate::shared::Shared;
use crate::turn::input::{Input, Manner};
use crate::{Error, tasks::subscription};

/// This many events of expired sagas lead to a look at the consumer.
const EXPIRED: usize = 200;
/// A shorter backlog is soon gone by itself.
const LONG_BACKLOG: u64 = 2000;
/// How many of the newest events are searched for live sagas.
const SEARCHED: u64 = 20_000;
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// Counts the events of expired sagas that turns have handled.
#[derive(Default)]
pub(crate) struct Expired {
    count: AtomicUsize,
    many: Notify,
}

impl Expired {
    pub fn add(&self, count: usize) {
        if count > 0 && self.count.fetch_add(count, Ordering::Relaxed) + count >= EXPIRED {
            self.many.notify_one();
        }
    }
}

pub(crate) async fn run(shared: &Shared) {
    let rounds = || async {
        loop {
            shared.expired.many.notified().await;
            if let Some(delivered) = backlog_after(shared).await? {
                tokio::select! { biased;
                    result = until_drained(shared) => result?,
                    result = read_ahead(shared, delivered) => result?,
                }
            }
        }
    };
    shared
        .lifecycle
        .supervisor("reader of live sagas")
        .supervise(rounds)
        .await;
}

/// The consumer's position, if it is far behind and is meeting expired sagas.
async fn backlog_after(shared: &Shared) -> Result<Option<u64>, Error> {
    if shared.expired.count.swap(0, Ordering::Relaxed) == 0 {
        return Ok(None);
    }
    let consumer = shared
        .bus
        .subscribe(&subscription::of(shared, false))
        .await?;
    Ok((consumer.backlog >= LONG_BACKLOG).then_some(consumer.delivered))
}

async fn until_drained(shared: &Shared) -> Result<(), Error> {
    loop {
        sleep(LOOK_AGAIN).await;
        if backlog_after(shared).await?.is_none() {
            return Ok(());
        }
    }
}

async fn read_ahead(shared: &Shared, delivered: u64) -> Result<(), Error> {
    let last = shared.bus.state(&Stream::Events).await?.last;
    let start = Start::Sequence(delivered.max(last.saturating_sub(SEARCHED)) + 1);
    let filters = Vec::from_iter(subscription::of(shared, false).filters);
    let mut feed = shared.bus.read(&Stream::Events, start, &filters).await?;
    while !shared.lifecycle.is_stopping() {
        let batch = feed.next(true).await?;
        shared
            .turns
            .submit_all(
                batch
                    .iter()
                    .filter_map(|stored| live_input(shared, stored))
                    .collect(),
            )
            .await?;
    }
    Ok(())
}

fn live_input(shared: &Shared, stored: &StoredMessage) -> Option<Input> {
    let event = stored.event().ok()?;
    let deadline = event.saga.as_ref()?.deadline?;
    // An event that may be what ends the process is left to the consumer, which counts its deliveries.
    let is_live = deadline > shared.membership.store_time();
    (is_live && !shared.membership.may_have_crashed_on(stored.time))
        .then(|| Input::event(event, Manner::Usual))
}
