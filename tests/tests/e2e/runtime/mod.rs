//! Services in the test's own process, on real servers.

mod messages;
mod sql;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use async_nats::jetstream;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane::{Config, Error, Foreign, Identity, ReadFrom};
use pavane_tests::system::System;
use pavane_tests::{eventually, spawn_with_resume_code};

use crate::support::{postgres_pool, sqlite_pool};

#[derive(Event, Serialize, Deserialize)]
#[event("ping")]
struct Ping {
    text: String,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("count")]
struct Count(u32);

fn ping(text: &str) -> Ping {
    Ping { text: text.into() }
}

struct Counter;

#[pavane::handlers]
impl Counter {
    #[on]
    fn count(&self, ping: &Ping, #[key("all")] all: &mut One<Count>, cx: &mut Context) {
        all.or_default().0 += 1;
        if ping.text == "forward" {
            cx.publish("theirs.out", &all.or_default().0);
        }
    }
}

async fn assert_counted(service: &Service, expected: u32) {
    let count = async || {
        service
            .get::<Count>("all")
            .await
            .ok()?
            .map(|count| count.value.0)
            .filter(|&count| count >= expected)
    };
    assert_eq!(eventually("all are counted", count).await, expected);
}

async fn spawn_counter(config: Config) -> Result<Service, Error> {
    Service::builder("counter", config)
        .handle(Counter)
        .spawn()
        .await
}

#[tokio::test]
async fn with_the_journal_off_an_outdated_store_is_still_refused() -> Result<()> {
    let system = System::on_sqlite();
    let mut config = system.config();
    config.journal = false;
    let store = system.folder().join("counter");
    let backup = system.folder().join("backup");

    // The first round ends with a backup, and the second with putting that backup in place.
    for count in 1..=2 {
        let service = spawn_counter(config.clone()).await?;
        service.emit(&ping("")).await?;
        assert_counted(&service, count).await;
        service.stop().await?;
        let pool = sqlite_pool(&service);
        pool.close().await;
        if count == 1 {
            pavane_tests::system::copy_folder(&store, &backup)
        } else {
            pavane_tests::system::copy_folder(&backup, &store)
        }
    }
    let error = spawn_counter(config).await.unwrap_err().to_string();
    assert!(error.contains("its journal is switched off"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_stops_hands_over_without_waiting_for_its_lease() -> Result<()> {
    let system = System::on_postgres();
    let first = spawn_counter(system.config()).await?;
    let second = spawn_counter(system.config()).await?;
    let leader = second.vitals().await?.leader;
    first.stop().await?;
    let vitals = second.vitals().await?;
    assert!(vitals.replicas.len() == 1, "{vitals:?}");
    assert!(vitals.leader != leader, "{vitals:?}");

    second.emit(&ping("")).await?;
    assert_counted(&second, 1).await;
    Ok(second.stop().await?)
}
