//! More sagas come than a step can serve.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use pavane::prelude::*;
use pavane::testing::Harness;
use tokio::time::sleep;

#[derive(Event, Serialize, Deserialize)]
#[event("asked")]
struct Asked;

#[derive(Event, Serialize, Deserialize)]
#[event("taken")]
struct Taken;

#[derive(Event, Serialize, Deserialize)]
#[event("done")]
struct Done;

saga! {
    Job(deadline = "10s") {
        Take: Asked => Taken;
        Work: Taken => Done;
    }
}

struct Desk;

#[pavane::handlers]
impl Desk {
    #[step(Job::Take, compensate = none)]
    fn take(&self) -> Outcome<Taken> {
        Ok(Taken)
    }
}

#[derive(Default)]
struct Provider {
    calls: AtomicUsize,
}

#[pavane::handlers]
impl Provider {
    /// With 20 calls at once, of two seconds each, it serves ten sagas a second.
    #[step(Job::Work, compensate = none, concurrency = 20)]
    async fn work(&self) -> Outcome<Done> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        sleep(Duration::from_secs(2)).await;
        Ok(Done)
    }
}

async fn desk_and_provider(test: &Harness) -> (Service, Arc<Provider>) {
    let provider = Arc::<Provider>::default();
    let handlers = provider.clone();
    test.service("provider", move |service| {
        service.handle_shared(handlers.clone())
    })
    .await;
    let desk = test.service("desk", |service| service.handle(Desk)).await;
    (desk, provider)
}

async fn commits(desk: &Service, id: &str, deadline: Duration) -> bool {
    let saga = desk
        .start::<Job>(id, &Asked)
        .deadline(deadline)
        .await
        .unwrap();
    matches!(saga.verdict().await.unwrap(), Verdict::Committed)
}

#[tokio::test]
async fn at_three_times_its_capacity_a_steps_calls_still_end_in_commits() {
    let test = Harness::new();
    let (desk, provider) = desk_and_provider(&test).await;
    let run = async |number: u32| {
        sleep(Duration::from_secs(1) * number / 30).await;
        commits(&desk, &number.to_string(), Duration::from_secs(10)).await
    };

    // Thirty sagas start each second, for a minute.
    let outcomes = join_all((0..30 * 60).map(run)).await;
    let committed = outcomes.iter().filter(|&&committed| committed).count();
    assert!(committed >= 10 * 60, "{committed}");
    assert_eq!(provider.calls.load(Ordering::SeqCst), committed);
}

#[tokio::test]
async fn a_call_that_cannot_end_before_the_deadline_is_not_begun() {
    let test = Harness::new();
    let (desk, provider) = desk_and_provider(&test).await;
    let run =
        async |number: u32| commits(&desk, &number.to_string(), Duration::from_secs(10)).await;
    assert_eq!(join_all((0..20).map(run)).await, [true; 20]);
    assert!(!commits(&desk, "hurried", Duration::from_secs(1)).await);

    test.settled::<Job>("hurried").await;
    assert_eq!(provider.calls.load(Ordering::SeqCst), 20);
}
