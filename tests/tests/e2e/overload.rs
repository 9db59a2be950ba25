//! Under more work than it can do, a service keeps its claims, puts live sagas first, and tells
//! callers that it is busy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use pavane::Error;
use pavane::prelude::*;
use pavane_tests::eventually;
use pavane_tests::system::Database;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::bank::{self, Deposit};
use crate::support::wait_until_published;

#[derive(Event, Serialize, Deserialize)]
#[event("ordered")]
struct Ordered;

#[derive(Event, Serialize, Deserialize)]
#[event("taken")]
struct Taken;

#[derive(Event, Serialize, Deserialize)]
#[event("made")]
struct Made;

saga! {
    Job(deadline = "1h") {
        Take: Ordered => Taken;
        Make: Taken   => Made;
    }
}

struct Counter;

#[pavane::handlers]
impl Counter {
    #[step(Job::Take, compensate = none)]
    fn take(&self) -> Outcome<Taken> {
        Ok(Taken)
    }
}

#[derive(Default)]
struct SlowProvider {
    calls: AtomicUsize,
}

#[pavane::handlers]
impl SlowProvider {
    #[step(Job::Make, compensate = none, concurrency = 10000)]
    async fn make(&self) -> Outcome<Made> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        // A claim has to be renewed several times during so long a call.
        tokio::time::sleep(Duration::from_secs(10)).await;
        Ok(Made)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_slow_calls_far_from_the_database_are_each_made_once() -> Result<()> {
    const CALLS: usize = 1000;
    let system = System::new(1, Database::PostgresBehindProxy);
    let provider = Arc::<SlowProvider>::default();
    let service = Service::builder("works", system.config())
        .handle(Counter)
        .handle_shared(provider.clone())
        .spawn()
        .await?;
    let proxy = system.postgres().proxy().unwrap();
    proxy.delay(Duration::from_millis(10));

    let run = async |number: usize| {
        service
            .start::<Job>(&number.to_string(), &Ordered)
            .await?
            .verdict()
            .await
    };
    let verdicts = try_join_all((0..CALLS).map(run)).await?;
    assert!(
        verdicts
            .iter()
            .all(|verdict| matches!(verdict, Verdict::Committed))
    );
    assert_eq!(provider.calls.load(Ordering::SeqCst), CALLS);
    Ok(())
}

#[derive(Default)]
struct Workshop {
    made: Mutex<Vec<String>>,
}

#[pavane::handlers]
impl Workshop {
    #[step(Job::Make, compensate = none)]
    fn make(&self, call: &Call) -> Outcome<Made> {
        self.made.lock().push(call.saga_id().into());
        std::thread::sleep(Duration::from_micros(500));
        Ok(Made)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_live_saga_overtakes_a_backlog_of_expired_ones() -> Result<()> {
    const EXPIRED: usize = 12_000;
    let system = System::on_sqlite();
    let counter = Service::builder("counter", system.config())
        .handle(Counter)
        .spawn()
        .await?;
    let start = async |number: usize| {
        counter
            .start::<Job>(&number.to_string(), &Ordered)
            .deadline(Duration::from_millis(1))
            .await
    };
    try_join_all((0..EXPIRED).map(start)).await?;
    let live = counter.start::<Job>("live", &Ordered).await?;
    wait_until_published(&counter).await;

    let workshop = Arc::<Workshop>::default();
    let _service = Service::builder("workshop", system.config())
        .handle_shared(workshop.clone())
        .spawn()
        .await?;
    assert!(matches!(live.verdict().await?, Verdict::Committed));

    let position = workshop
        .made
        .lock()
        .iter()
        .position(|id| id == "live")
        .unwrap();
    wait_until("the consumer goes on with the others", async || {
        workshop.made.lock().len() > position + 1
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn past_the_limit_of_the_outbox_callers_are_told_to_come_back() -> Result<()> {
    let mut system = System::on_sqlite();
    let mut config = system.config();
    config.max_outbox = 5;
    let service = bank::spawn(config).await?;
    system.nats[0].kill();
    let refusal = eventually("an event is refused", async || {
        service.emit(&Deposit(1)).await.err()
    })
    .await;
    assert!(
        matches!(&refusal, Error::Busy { cause, .. } if cause.contains("PAVANE_MAX_OUTBOX")),
        "{refusal}"
    );

    system.nats[0].restart().unwrap();
    bank::deposit(&service).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn past_the_limit_of_open_sagas_a_start_is_refused_and_a_cancel_is_not() -> Result<()> {
    let system = System::on_sqlite();
    let mut config = system.config();
    config.max_open_sagas = 2;
    let counter = Service::builder("counter", config)
        .handle(Counter)
        .spawn()
        .await?;
    for id in ["first", "second"] {
        counter.start::<Job>(id, &Ordered).await?;
    }
    let refusal = eventually("a start is refused", async || {
        counter.start::<Job>("first", &Ordered).await.err()
    })
    .await;
    assert!(
        matches!(&refusal, Error::Busy { cause, .. } if cause.contains("2 sagas are open")),
        "{refusal}"
    );

    counter.cancel::<Job>("first", "it waits too long").await?;
    Ok(())
}
