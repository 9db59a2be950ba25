//! Each message of another team's stream counts once, through deploys and losses.

mod deploys;
mod identity;
mod losses;
mod work_queues;

use std::time::Duration;

use async_nats::jetstream::{self, stream::RetentionPolicy};
use pavane::prelude::*;
use pavane::{Config, Error, Foreign, Identity, ReadFrom, ServiceBuilder};
use pavane_tests::eventually;
use pavane_tests::system::{System, copy_folder};
use pavane_tests::wait_until;
use serde_json::json;

use crate::support::first_parked_error;
use crate::support::wait_for_audit;

const CONSUMER: &str = "pavane-ledger-paid";

#[derive(Event, Serialize, Deserialize)]
#[event("paid")]
struct Paid {
    cents: u32,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("payments")]
struct Payments(Vec<u32>);

struct Books;

#[pavane::handlers]
impl Books {
    #[on]
    fn book(&self, paid: &Paid, #[key("booked")] payments: &mut One<Payments>) {
        payments.or_default().0.push(paid.cents);
    }
}

struct Receipts;

#[pavane::handlers]
impl Receipts {
    #[on(name = "receipt")]
    fn send(&self, paid: &Paid, #[key("receipted")] payments: &mut One<Payments>) {
        payments.or_default().0.push(paid.cents);
    }
}

/// The other team, with its stream.
struct Bank {
    jetstream: jetstream::Context,
    stream: jetstream::stream::Stream,
}

impl Bank {
    async fn open(system: &System) -> Result<Self> {
        Self::with_retention(system, RetentionPolicy::Limits).await
    }

    async fn with_retention(system: &System, retention: RetentionPolicy) -> Result<Self> {
        let jetstream = system.jetstream().await;
        let subjects = vec!["bank.>".into()];
        let config = jetstream::stream::Config {
            name: "bank".into(),
            subjects,
            retention,
            ..Default::default()
        };
        Ok(Self {
            stream: jetstream.create_stream(config).await?,
            jetstream,
        })
    }

    async fn publish(&self, subject: &str, body: impl ToString) -> Result<()> {
        self.jetstream
            .publish(subject.to_owned(), body.to_string().into())
            .await?
            .await?;
        Ok(())
    }

    async fn pay(&self, amounts: impl IntoIterator<Item = u32>) -> Result<()> {
        for cents in amounts {
            self.publish("bank.paid", json!({ "cents": cents, "id": cents }))
                .await?;
        }
        Ok(())
    }

    async fn wait_for_acknowledgements(&self) {
        wait_until("all is acknowledged", async || {
            let consumer = self.stream.consumer_info(CONSUMER).await;
            consumer
                .is_ok_and(|consumer| consumer.num_pending == 0 && consumer.num_ack_pending == 0)
        })
        .await
    }
}

fn payments(subject: &str, identity: Identity) -> Foreign {
    Foreign::new::<Paid>("bank", subject, identity, ReadFrom::Beginning)
}

fn ledger_of(config: Config, foreign: Foreign) -> ServiceBuilder {
    Service::builder("ledger", config)
        .handle(Books)
        .consume(foreign)
}

fn ledger(config: Config) -> ServiceBuilder {
    ledger_of(config, payments("bank.paid", Identity::Position))
}

/// Starts the ledger on a store that was lost or put back on purpose, with each code that it asks
/// for.
async fn resumed_ledger(mut config: Config) -> Result<Service, Error> {
    loop {
        let error = match ledger(config.clone()).spawn().await {
            Ok(service) => return Ok(service),
            Err(error) => error,
        };
        let text = error.to_string();
        let code = text
            .split_once("PAVANE_RESUME=")
            .and_then(|(_, rest)| rest.split_whitespace().next());
        if code.is_none() || code == config.resume.as_deref() {
            return Err(error);
        }
        config.resume = code.map(String::from);
    }
}

async fn wait_for_ledgers_audit(system: &System) {
    wait_for_audit(system, "bank", CONSUMER).await;
}

/// Waits until the entity holds as many payments as are expected, and compares them. `expected`
/// must be sorted.
async fn assert_holds(ledger: &Service, key: &str, expected: impl IntoIterator<Item = u32>) {
    let expected: Vec<u32> = expected.into_iter().collect();
    let mut found = eventually(&format!("{expected:?} are {key}"), async || {
        let found = ledger.get::<Payments>(key).await.ok()??.value.0;
        if found.len() < expected.len() {
            return None;
        }
        Some(found)
    })
    .await;
    found.sort();
    assert_eq!(found, expected);
}

fn cloud_event(id: &str, kind: &str, cents: u32) -> serde_json::Value {
    json!({
        "specversion": "1.0",
        "id": id,
        "source": "/bank",
        "type": kind,
        "data": { "cents": cents },
    })
}
