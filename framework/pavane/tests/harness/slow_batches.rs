//! Handlers that are quick one by one, and together outlast the time for which PostgreSQL lets a
//! transaction stand idle. Their work has to be committed in smaller turns.

use std::time::Duration;

use futures_util::future::join_all;
use pavane::ServiceBuilder;
use pavane::sqlx::PgPool;
use pavane_dev::Postgres;
use tokio::time::{sleep, timeout};

use crate::events;
use crate::fixtures::*;

events!(Tick = "slow.tick");

/// Together these take 5.6 s, and the server's limit is 4 s.
const INPUTS: i64 = 140;
const WORK: Duration = Duration::from_millis(40);

fn count_slowly(count: &mut One<Count>) {
    std::thread::sleep(WORK);
    count.or_default().0 += 1;
}

struct Timers;

#[pavane::handlers]
impl Timers {
    #[on(timer)]
    fn tick(&self, _: &Tick, #[key("ticks")] count: &mut One<Count>) {
        count_slowly(count);
    }
}

struct Ticks;

#[pavane::view("ticks")]
impl Ticks {
    #[on]
    fn tick(&self, _: &Tick, #[key("ticks")] count: &mut One<Count>) {
        count_slowly(count);
    }
}

async fn on_postgres(
    test: &Harness,
    server: &Postgres,
    add_handlers: fn(ServiceBuilder) -> ServiceBuilder,
) -> Service {
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let recipe = move |service: ServiceBuilder| add_handlers(service.pool(pool.clone()));
    test.service("slow", recipe).await
}

async fn until_all_are_counted(counted: impl AsyncFn() -> Option<i64>) {
    let waiting = async {
        while counted().await < Some(INPUTS) {
            sleep(Duration::from_millis(200)).await;
        }
    };
    let result = timeout(Duration::from_secs(90), waiting).await;
    assert!(result.is_ok(), "only {:?} are counted", counted().await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn timers_that_fall_due_together_all_fire() -> Result<()> {
    let server = Postgres::start()?;
    let test = Harness::with_databases();
    let service = on_postgres(&test, &server, |service| service.handle(Timers)).await;

    let set_timers = |_: &mut One<Count>, cx: &mut Context| {
        for key in 0..INPUTS {
            cx.schedule(&key.to_string(), Duration::from_secs(1), &Tick::default());
        }
        Ok(())
    };
    service.update("any", set_timers).await?;

    until_all_are_counted(async || Some(service.get::<Count>("ticks").await.ok()??.value.0)).await;
    assert_eq!(count(&service, "ticks").await, INPUTS);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn updates_that_come_together_all_commit() -> Result<()> {
    let server = Postgres::start()?;
    let test = Harness::with_databases();
    let service = on_postgres(&test, &server, |service| service).await;

    let add = |count: &mut One<Count>, _: &mut Context| {
        count_slowly(count);
        Ok(())
    };
    let updates = (0..INPUTS).map(|_| service.update("sum", add).into_future());
    for result in join_all(updates).await {
        result?;
    }

    assert_eq!(count(&service, "sum").await, INPUTS);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_view_that_is_far_behind_catches_up() -> Result<()> {
    let server = Postgres::start()?;
    let test = Harness::with_databases();
    let clock = test.service("clock", |service| service).await;
    for _ in 0..INPUTS {
        clock.emit(&Tick::default()).await?;
    }
    test.quiet().await;

    let service = on_postgres(&test, &server, |service| service.handle(Ticks)).await;
    let view = service.view("ticks")?;

    until_all_are_counted(async || Some(view.get::<Count>("ticks").await.ok()??.value.0)).await;
    assert_eq!(view.get::<Count>("ticks").await?.unwrap().value.0, INPUTS);
    Ok(())
}
