//! Looks for queues that stand still without any failure to show for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Error;
use crate::bus::{Bus, ConsumerState};
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::subscriptions::Subscriptions;
use crate::tasks::vitals::Reading;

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
    pub async fn check(&mut self, reading: &Reading) {
        if !self.membership.is_leader() || self.observe_all(reading).await.is_err() {
            self.reset();
        }
    }

    /// Starts afresh, after a time in which the queues could not be watched.
    pub fn reset(&mut self) {
        self.heads.clear();
    }

    async fn observe_all(&mut self, reading: &Reading) -> Result<(), Error> {
        let Some(consumer) = &reading.consumer else {
            self.reset();
            return Ok(());
        };
        let oldest_row = reading.oldest_unsent_row.map(|row| row.0);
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

        let service = self.subscriptions.service.clone();
        for foreign in &service.foreign {
            let subscription = self.subscriptions.foreign(foreign);
            let consumer = self.bus.subscribe(&subscription).await?;
            self.observe_consumer(&subscription.name, &consumer);
        }
        self.observe_consumer(&service.name, consumer);
        Ok(())
    }

    fn observe_consumer(&mut self, name: &str, consumer: &ConsumerState) {
        let head = if consumer.backlog > 0 {
            Some(consumer.acknowledged)
        } else {
            None
        };
        let item = format!("the first of its {} events", consumer.backlog);
        self.observe(&format!("consumer `{name}`"), head, &item);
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
