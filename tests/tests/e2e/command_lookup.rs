//! The `pavane` command finds a saga by its id alone, and parked work by its handler.

use std::time::{Duration, SystemTime};

use pavane::Config;
use pavane::prelude::*;
use pavane_tests::http;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use serde_json::Value;

use crate::support::printed;

#[derive(Event, Serialize, Deserialize)]
#[event("desk.asked")]
struct Asked;

#[derive(Event, Serialize, Deserialize)]
#[event("desk.rented")]
struct Rented;

#[derive(Event, Serialize, Deserialize)]
#[event("desk.sold")]
struct Sold;

#[derive(Event, Serialize, Deserialize)]
#[event("desk.opened")]
struct Opened;

#[derive(Event, Serialize, Deserialize)]
#[event("desk.closed")]
struct Closed;

saga! {
    Rental {
        Rent: Asked => Rented;
    }
}

saga! {
    Sale {
        Sell: Asked => Sold;
    }
}

struct Desk;

#[pavane::handlers]
impl Desk {
    #[step(Rental::Rent, compensate = none)]
    fn rent(&self, _: &Asked) -> Outcome<Rented> {
        Ok(Rented)
    }

    #[step(Sale::Sell, compensate = none)]
    fn sell(&self, _: &Asked) -> Outcome<Sold> {
        Ok(Sold)
    }

    #[on]
    fn open(&self, _: &Opened) -> Result<()> {
        fatal("the door is stuck")
    }

    #[on]
    fn close(&self, _: &Closed) -> Result<()> {
        fatal("the door is stuck")
    }
}

async fn desk(config: Config) -> Service {
    let builder = Service::builder("desk", config).handle(Desk);
    builder.spawn().await.unwrap()
}

async fn settle<S: Saga<Request = Asked>>(desk: &Service, id: &str) {
    let saga = desk.start::<S>(id, &Asked).await.unwrap();
    saga.settled().await.unwrap();
}

/// What the command printed, once it has exited with this code.
fn pavane(system: &System, arguments: &[&str], code: i32) -> String {
    printed(system.pavane(arguments), code)
}

/// Waits until the tracker lists this many sagas or pieces of parked work.
async fn until_listed(system: &System, list: &str, count: usize) {
    let url = system.url("tracker", &format!("/api/{list}"));
    let has_count = |page: &Value| page[list].as_array().map(Vec::len) == Some(count);
    http::until(&url, has_count).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_is_shown_by_its_id_alone_unless_several_kinds_have_that_id() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let desk = desk(system.config()).await;
    settle::<Rental>(&desk, "a").await;
    settle::<Sale>(&desk, "A").await;
    settle::<Sale>(&desk, "a/b & ü?").await;
    settle::<Rental>(&desk, "shared").await;
    settle::<Sale>(&desk, "shared").await;
    until_listed(&system, "sagas", 5).await;

    for (id, kind) in [("a", "rental"), ("A", "sale"), ("a/b & ü?", "sale")] {
        pavane(&system, &["sagas", "watch", id], 0);
        let shown = pavane(&system, &["sagas", "show", id], 0);
        assert!(shown.starts_with(&format!("{kind} {id}: ")), "{shown}");
    }

    for command in ["show", "watch"] {
        let refusal = pavane(&system, &["sagas", command, "shared"], 1);
        assert!(refusal.contains(r#""shared": rental, sale"#), "{refusal}");
    }
    let shown = pavane(&system, &["sagas", "show", "sale", "--json", "shared"], 0);
    let saga: Value = serde_json::from_str(&shown).unwrap();
    assert_eq!(saga["kind"], "sale");

    for unknown in ["share", "rental", ""] {
        let refusal = pavane(&system, &["sagas", "show", unknown], 1);
        let expected = format!("knows no saga {unknown:?}");
        assert!(refusal.contains(&expected), "{refusal}");
    }

    // A command that cannot be taken back does not guess the kind.
    pavane(&system, &["sagas", "abort", "a", "--why", "a test"], 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_that_is_older_than_the_stream_is_found_by_its_id_alone() {
    let mut system = System::on_sqlite();
    system.environment.extend([
        ("PAVANE_STREAM_RETENTION".into(), "6s".into()),
        ("PAVANE_OUTBOX_RETENTION".into(), "2s".into()),
    ]);
    let mut config = system.config();
    config.stream_retention = Duration::from_secs(6);
    config.outbox_retention = Duration::from_secs(2);
    let desk = desk(config).await;
    settle::<Sale>(&desk, "old").await;
    settle::<Sale>(&desk, "shared").await;

    let operator = system.operator().await;
    let settled = SystemTime::now().into();
    wait_until("the events have left the stream", async || {
        let extent = operator.extent().await;
        extent.is_ok_and(|extent| extent.reaches_back_to > settled)
    })
    .await;

    system.add(["tracker"]).await;
    let services = system.url("tracker", "/api/services");
    http::until(&services, |services| services[0]["name"] == "desk").await;

    settle::<Rental>(&desk, "shared").await;
    until_listed(&system, "sagas", 1).await;

    let shown = pavane(&system, &["sagas", "show", "old"], 0);
    assert!(shown.starts_with("sale old: completed"), "{shown}");

    let refusal = pavane(&system, &["sagas", "show", "shared"], 1);
    assert!(refusal.contains("rental, sale"), "{refusal}");

    desk.stop().await.unwrap();
    let refusal = pavane(&system, &["sagas", "show", "other"], 1);
    assert!(refusal.contains("desk could not be asked"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_handler_filter_limits_what_is_listed_and_what_is_discarded() {
    let mut system = System::on_sqlite();
    system.add(["tracker"]).await;
    let desk = desk(system.config()).await;
    desk.emit(&Opened).await.unwrap();
    desk.emit(&Closed).await.unwrap();
    desk.emit(&Opened).await.unwrap();
    until_listed(&system, "parked", 3).await;

    let count = |filters: &[&str]| {
        let arguments = [&["parked", "list", "--json"], filters].concat();
        let list: Value = serde_json::from_str(&pavane(&system, &arguments, 0)).unwrap();
        list["parked"].as_array().unwrap().len()
    };
    assert_eq!(count(&["--handler", "on:desk.opened"]), 2);
    assert_eq!(count(&["--handler", "ON:Desk.Closed"]), 1);
    assert_eq!(count(&["--handler", "on:desk"]), 0);
    assert_eq!(count(&["--handler", ""]), 0);
    assert_eq!(
        count(&["--handler", "on:desk.opened", "--error", "fire"]),
        0
    );

    let discard = "parked discard --all --handler on:desk.opened --why stuck";
    pavane(&system, &discard.split(' ').collect::<Vec<_>>(), 0);
    let left = desk.parked(10).await.unwrap();
    assert_eq!(left.len(), 1);
    assert_eq!(left[0].handler, "on:desk.closed");
}
