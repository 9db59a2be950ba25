//! Lets live sagas overtake a backlog of sagas that are past their deadline.
//!
//! The consumer delivers in order, so after a long outage new sagas would miss their deadlines
//! behind the expired ones. While it works through those, the leader also reads the newest events,
//! and handles the ones that are still in time. When the consumer comes to them, they are
//! duplicates.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Error;
use crate::bus::{Bus, Start, StoredMessage, Stream, Subscription};
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::turns::Turns;
use crate::turn::{Input, Provenance};

/// This many events of expired sagas lead to a look at the consumer.
const MANY_EXPIRED: usize = 200;
/// A shorter backlog is soon gone by itself.
const LONG_BACKLOG: u64 = 2000;
/// How many of the newest events are searched for live sagas.
const SEARCHED: u64 = 20_000;
const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// Counts the events of expired sagas that turns have handled.
#[derive(Default)]
pub(crate) struct ExpiredEvents {
    count: AtomicUsize,
    many: Notify,
}

impl ExpiredEvents {
    pub fn add(&self, count: usize) {
        if count == 0 {
            return;
        }
        let total = self.count.fetch_add(count, Ordering::Relaxed) + count;
        if total >= MANY_EXPIRED {
            self.many.notify_one();
        }
    }
}

pub(crate) struct Overtaker {
    /// The service's subscription to the event stream.
    pub subscription: Subscription,
    pub expired_events: Arc<ExpiredEvents>,
    pub bus: Arc<dyn Bus>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub turns: Arc<Turns>,
}

impl Overtaker {
    pub async fn run(self) {
        let supervisor = self.lifecycle.supervisor("reader of live sagas");
        supervisor.supervise(|| self.overtake_each_backlog()).await;
    }

    async fn overtake_each_backlog(&self) -> Result<(), Error> {
        loop {
            self.expired_events.many.notified().await;
            if let Some(position) = self.position_in_backlog().await? {
                tokio::select! { biased;
                    result = self.until_backlog_is_gone() => result?,
                    result = self.read_ahead(position) => result?,
                }
            }
        }
    }

    /// The consumer's position, if it is far behind and has met expired sagas since the last look.
    async fn position_in_backlog(&self) -> Result<Option<u64>, Error> {
        if self.expired_events.count.swap(0, Ordering::Relaxed) == 0 {
            return Ok(None);
        }
        let consumer = self.bus.subscribe(&self.subscription).await?;
        if consumer.backlog < LONG_BACKLOG {
            return Ok(None);
        }
        Ok(Some(consumer.delivered))
    }

    async fn until_backlog_is_gone(&self) -> Result<(), Error> {
        loop {
            sleep(CHECK_PERIOD).await;
            if self.position_in_backlog().await?.is_none() {
                return Ok(());
            }
        }
    }

    async fn read_ahead(&self, position: u64) -> Result<(), Error> {
        let last = self.bus.state(&Stream::Events).await?.last;
        let start = Start::Sequence(position.max(last.saturating_sub(SEARCHED)) + 1);
        let filters: Vec<String> = self.subscription.filters.iter().cloned().collect();
        let mut feed = self.bus.read(&Stream::Events, start, &filters).await?;
        while !self.lifecycle.is_stopping() {
            let messages = feed.next(true).await?;
            let inputs = messages.iter().filter_map(|stored| self.live_input(stored));
            self.turns.apply_all(inputs.collect()).await?;
        }
        Ok(())
    }

    /// The message's event, if its saga has a deadline that has not passed.
    fn live_input(&self, stored: &StoredMessage) -> Option<Input> {
        let event = stored.event().ok()?;
        let deadline = event.saga.as_ref()?.deadline?;
        if deadline <= self.membership.store_time() {
            return None;
        }
        // An event that may be what kills the process is left to the consumer, which counts its
        // deliveries.
        if self.membership.may_have_crashed_on(stored.time) {
            return None;
        }
        Some(Input::event(event, Provenance::Usual))
    }
}
