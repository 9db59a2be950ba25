//! Looks for work that waits without any failure to show for it, and publishes how the replica is doing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Gauge;
use tokio::time::{Instant, sleep};

use crate::handles::peers::Note;
use crate::shared::Shared;
use crate::store::{DueRecord, Schedule};
use crate::tasks::peers;
use crate::{Error, record, tasks::subscription};

const PERIOD: Duration = Duration::from_secs(5);
/// Longer than a handler may take by default.
const STANDSTILL: Duration = Duration::from_secs(45);

/// The two loops are apart, so that a store that does not answer cannot keep the replica from saying so.
pub(crate) async fn run(shared: Arc<Shared>) {
    tokio::join!(biased; report(&shared), measure(&shared));
}

fn gauge(name: &'static str, unit: &'static str, about: &'static str) -> Gauge<f64> {
    opentelemetry::global::meter("pavane")
        .f64_gauge(name)
        .with_unit(unit)
        .with_description(about)
        .build()
}

async fn report(shared: &Shared) {
    let stalled = gauge(
        "pavane.stalled",
        "",
        "1 while the replica's health names a problem",
    );
    let service = [KeyValue::new("service", shared.service.name.to_string())];
    loop {
        let problem = shared
            .health()
            .problem
            .filter(|_| !shared.lifecycle.is_stopping());
        stalled.record(if problem.is_some() { 1.0 } else { 0.0 }, &service);
        // A store that is being compared is every replica's own news, and is over in a moment.
        let stalls = shared.lifecycle.stalls.own();
        if !stalls.is_empty() {
            let note = Note::Stalled {
                replica: shared.membership.replica.clone(),
                problem: stalls.join("; "),
            };
            shared.bus.broadcast(record::encode(&note)).await;
        }
        sleep(PERIOD).await;
    }
}

async fn measure(shared: &Shared) {
    if shared.service.is_passive {
        return;
    }
    let parked = gauge("pavane.parked", "", "Work that waits for a person");
    let oldest_saga = gauge(
        "pavane.saga.oldest_age",
        "s",
        "How long the oldest unsettled saga has been open",
    );
    let outbox = gauge(
        "pavane.outbox.age",
        "s",
        "How long the oldest unpublished commit has waited",
    );
    let lag = gauge(
        "pavane.consumer.lag",
        "",
        "Events that the service has yet to handle",
    );
    let service = [KeyValue::new("service", shared.service.name.to_string())];
    let mut queues = Queues::default();
    loop {
        if let Ok(vitals) = peers::vitals(shared).await {
            parked.record(vitals.parked as f64, &service);
            oldest_saga.record(vitals.oldest_saga_age, &service);
            outbox.record(vitals.outbox_age, &service);
            if let Some(events) = vitals.lag {
                lag.record(events as f64, &service);
            }
        }
        // If a server fails, the tasks that need it say so.
        let leads = shared.membership.is_leader();
        if !leads || queues.check(shared).await.is_err() {
            queues = Queues::default();
        }
        sleep(PERIOD).await;
    }
}

/// For each part that has work waiting, the place of the first item, and since when that has been the first.
#[derive(Default)]
struct Queues(BTreeMap<String, (u64, Instant)>);

impl Queues {
    async fn check(&mut self, shared: &Shared) -> Result<(), Error> {
        let unsent = shared.database.read_session().await?.unsent_range().await?;
        self.observe(
            shared,
            "outbox",
            unsent.map(|rows| rows.start().0),
            "its oldest commit",
        );

        let Schedule {
            now,
            records: first,
        } = shared.database.read_session().await?.due(1).await?;
        let overdue =
            first
                .first()
                .filter(|record| record.due <= now)
                .map(|DueRecord { key, due }| {
                    xxhash_rust::xxh3::xxh3_64_with_seed(&key.0, due.micros().unsigned_abs())
                });
        self.observe(
            shared,
            "schedule",
            overdue,
            "a timer, retry or deadline that is due",
        );

        let foreign = shared
            .service
            .foreign
            .iter()
            .map(|foreign| foreign.subscription(shared));
        for subscription in foreign.chain([subscription::of(shared, false)]) {
            let consumer = shared.bus.subscribe(&subscription).await?;
            let floor = (consumer.backlog > 0).then_some(consumer.acknowledged);
            let item = format!("the first of its {} events", consumer.backlog);
            self.observe(
                shared,
                &format!("consumer `{}`", subscription.name),
                floor,
                &item,
            );
        }
        Ok(())
    }

    fn observe(&mut self, shared: &Shared, part: &str, first: Option<u64>, item: &str) {
        let earlier = self.0.remove(part);
        let Some(first) = first else { return };
        let since = earlier
            .filter(|&(place, _)| place == first)
            .map_or_else(Instant::now, |(_, since)| since);
        self.0.insert(part.into(), (first, since));
        if since.elapsed() >= STANDSTILL {
            shared.lifecycle.stalls.note_stall(
                part,
                format_args!("{item} has waited for {} s", since.elapsed().as_secs()),
            );
        }
    }
}
