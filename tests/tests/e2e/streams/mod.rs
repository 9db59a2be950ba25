//! The event stream is purged, damaged, limited or behind, and no event is missed without a notice.

mod filters;
mod losses;
mod readers;

use std::io::Write;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::stream::{Config as StreamConfig, DiscardPolicy};
use async_nats::jetstream::{self, consumer};
use futures_util::future::join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, Connection, PgConnection};
use pavane::{Config, Error, ReadFrom, Status};
use pavane_dev::{Nats, free_port};
use pavane_tests::eventually;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::support::{first_parked_error, wait_for_audit};

const EVENTS: &str = "pavane-events";
const SHORT_OUTBOX: Duration = Duration::from_secs(6);

#[derive(Event, Serialize, Deserialize)]
#[event("deposited")]
struct Deposited {
    note: String,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("notes")]
struct Notes(Vec<String>);

struct Ledger;

#[pavane::handlers]
impl Ledger {
    #[on]
    fn book(&self, deposited: &Deposited, #[key("all")] notes: &mut One<Notes>) {
        notes.or_default().0.push(deposited.note.clone());
    }
}

async fn spawn_ledger(config: Config) -> Result<Service, Error> {
    Service::builder("ledger", config)
        .handle(Ledger)
        .spawn()
        .await
}

async fn spawn_bank(config: Config) -> Result<Service, Error> {
    Service::builder("bank", config).spawn().await
}

/// Emits a deposit, and waits until the stream has it.
async fn deposit(system: &System, bank: &Service, note: &str) -> Result<()> {
    let mut reader = system
        .operator()
        .await
        .read(ReadFrom::Now, &["deposited"])
        .await?;
    bank.emit(&Deposited { note: note.into() }).await?;
    eventually("it is published", async || {
        reader.next().await.unwrap().pop()
    })
    .await;
    Ok(())
}

/// Waits until as many deposits are booked as are expected, and compares their notes. `expected`
/// must be sorted.
async fn assert_booked(ledger: &Service, expected: &[&str]) {
    let mut notes = eventually(&format!("{expected:?} are booked"), async || {
        let notes = ledger.get::<Notes>("all").await.ok()??.value.0;
        if notes.len() < expected.len() {
            return None;
        }
        Some(notes)
    })
    .await;
    notes.sort();
    assert_eq!(notes, expected);
}

async fn event_stream(system: &System) -> jetstream::stream::Stream {
    eventually("the stream answers", async || {
        jetstream::new(async_nats::connect(system.nats_url()).await.ok()?)
            .get_stream(EVENTS)
            .await
            .ok()
    })
    .await
}

async fn change_stream(system: &System, change: impl FnOnce(&mut StreamConfig)) -> Result<()> {
    let mut config = event_stream(system).await.cached_info().config.clone();
    change(&mut config);
    system.jetstream().await.update_stream(config).await?;
    Ok(())
}
