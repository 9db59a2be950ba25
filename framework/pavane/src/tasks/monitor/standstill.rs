//! Looks for queues that stand still without any failure to show for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Error;
use crate::bus::{Bus, Subscription};
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::subscriptions::Subscriptions;

/// A queue whose first item has not changed for this long has stalled. It is longer than a handler
/// may take by default.
const STANDSTILL: Duration = Duration::from_secs(45);

/// The leader watches the outbox, the schedule and each consumer.
pub(crate) struct StandstillDetector {
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub lifecycle: Arc<Lifecycle>,
    pub membership: Arc<Membership>,
    pub subscriptions: Arc<Subscriptions>,
    /// By the name of each queue that is not empty.
    pub heads: BTreeMap<String, Head>,
}

/// The first item of a queue.
pub(crate) struct Head {
    id: u64,
    first_since: Instant,
}

impl StandstillDetector {
    pub async fn check(&mut self) {
        if !self.membership.is_leader() || self.observe_all().await.is_err() {
            // The queues are not being watched, so their waits have to be timed afresh.
            self.heads.clear();
        }
    }

    async fn observe_all(&mut self) -> Result<(), Error> {
        let unsent = self.database.read_session().await?.unsent_range().await?;
        let oldest_row = unsent.map(|rows| rows.start().0);
        self.observe("outbox", oldest_row, "its oldest commit");

        let schedule = self.database.read_session().await?.due(1).await?;
        let overdue = match schedule.records.first() {
            Some(first) if first.due <= schedule.now => Some(xxh3_64_with_seed(
                &first.key.0,
                first.due.micros().unsigned_abs(),
            )),
            _ => None,
        };
        self.observe(
            "schedule",
            overdue,
            "a timer, retry or deadline that is due",
        );

        for foreign in &self.subscriptions.service.clone().foreign {
            self.observe_consumer(self.subscriptions.foreign(foreign))
                .await?;
        }
        self.observe_consumer(self.subscriptions.events()).await
    }

    async fn observe_consumer(&mut self, subscription: Subscription) -> Result<(), Error> {
        let consumer = self.bus.subscribe(&subscription).await?;
        let head = (consumer.backlog > 0).then_some(consumer.acknowledged);
        let item = format!("the first of its {} events", consumer.backlog);
        self.observe(&format!("consumer `{}`", subscription.name), head, &item);
        Ok(())
    }

    /// `id` stands for the queue's first item, if it has one, and `item` describes that.
    fn observe(&mut self, queue: &str, id: Option<u64>, item: &str) {
        let earlier = self.heads.remove(queue);
        let Some(id) = id else {
            return;
        };
        let head = match earlier {
            Some(earlier) if earlier.id == id => earlier,
            _ => Head {
                id,
                first_since: Instant::now(),
            },
        };
        let waited = head.first_since.elapsed();
        if waited >= STANDSTILL {
            let cause = format!("{item} has waited for {} s", waited.as_secs());
            self.lifecycle.stalls.note_stall(queue, cause);
        }
        self.heads.insert(queue.to_owned(), head);
    }
}
