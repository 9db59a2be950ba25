//! Runs the agency in Pavane's simulator, and checks afterwards that bookings and money agree.
//!
//! This file shows how to simulate a step that calls the outside world: `billing` is given a
//! provider that lives in memory, and the scenario delivers that provider's webhooks.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use pavane::prelude::*;
use pavane::testing::Harness;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::billing::Billing;
use super::capacity;
use super::flow::{BookTrip, Charged, Trip};
use super::provider::{ChargeAnswer, ChargeRequest, Provider, RefundRequest, Webhook};
use super::sandbox::{Ledger, WEBHOOK_DELAY};
use super::suppliers::{Airline, CarHire, Hotel};
use super::traffic::{self, INITIAL_CAPACITY, SUPPLIERS};
use super::trips::Trips;

/// How many trips are in flight at once.
const CALLERS: usize = 64;

/// The sandbox provider, without HTTP. It is outside Pavane, so no simulated fault loses its data.
#[derive(Clone)]
struct InMemoryProvider {
    /// The ledger of each trip, by the trip's id.
    ledgers: Arc<Mutex<BTreeMap<String, Ledger>>>,
    webhooks: UnboundedSender<Webhook>,
}

impl Provider for InMemoryProvider {
    async fn charge(&self, request: ChargeRequest) -> Result<ChargeAnswer> {
        let answer = {
            let mut ledgers = self.ledgers.lock();
            let ledger = ledgers.entry(request.trip.clone()).or_default();
            ledger.charge(&request)
        };
        if answer == Some(ChargeAnswer::Later) {
            // This fails only once the scenario has stopped delivering webhooks.
            let _ = self.webhooks.send(Webhook {
                token: request.token,
                cents: request.cents,
            });
        }

        // The answer takes a moment, so that a webhook can overtake it.
        tokio::time::sleep(WEBHOOK_DELAY / 10).await;
        match answer {
            Some(answer) => Ok(answer),
            None => std::future::pending().await,
        }
    }

    async fn refund(&self, request: RefundRequest) -> Result<()> {
        let mut ledgers = self.ledgers.lock();
        let ledger = ledgers.entry(request.trip).or_default();
        ledger.refund(&request.key);
        Ok(())
    }
}

struct SettledTrip {
    id: String,
    request: BookTrip,
    is_confirmed: bool,
}

/// Starts the services, books trips while faults strike, and then checks the books.
pub async fn book_trips_and_check(agency: &Harness, count: usize) {
    let (webhook_sender, webhook_receiver) = mpsc::unbounded_channel();
    let provider = InMemoryProvider {
        ledgers: Arc::default(),
        webhooks: webhook_sender,
    };
    start_services(agency, provider.clone()).await;

    // Without `biased`, `select!` polls in a random order, and a seed would not repeat its run.
    let trips = tokio::select! {
        biased;
        trips = agency.storm(book_trips(agency, count)) => trips,
        () = deliver_webhooks(agency, webhook_receiver) => unreachable!("the provider is alive"),
    };

    check_charges(agency, &provider, &trips);
    check_capacities(agency, &trips).await;
}

async fn start_services(agency: &Harness, provider: InMemoryProvider) {
    agency
        .service("trips", |builder| builder.handle(Trips))
        .await;
    agency
        .service("hotel", |builder| builder.handle(Hotel))
        .await;
    agency
        .service("car", |builder| builder.handle(CarHire))
        .await;
    agency
        .service("flight", |builder| builder.handle(Airline))
        .await;
    agency
        .service("billing", move |builder| {
            let provider = provider.clone();
            builder.handle(Billing { provider })
        })
        .await;

    for name in SUPPLIERS {
        let supplier = agency.replica(name).await;
        let seeded = capacity::set_available(&supplier, INITIAL_CAPACITY).await;
        agency.require(seeded.is_ok(), "the capacity could not be set");
    }
}

async fn book_trips(agency: &Harness, count: usize) -> Vec<SettledTrip> {
    stream::iter(0..count)
        .map(|number| book_trip(agency, number))
        .buffer_unordered(CALLERS)
        .collect()
        .await
}

async fn book_trip(agency: &Harness, number: usize) -> SettledTrip {
    let id = format!("trip-{number}");
    let request = traffic::random_trip(|bound| agency.random(bound));
    let verdict = agency.insist::<Trip>(&id, &request).await;
    SettledTrip {
        id,
        request,
        is_confirmed: verdict.is_committed(),
    }
}

/// Delivers the provider's webhooks, many at a time, for as long as the provider exists.
async fn deliver_webhooks(agency: &Harness, mut receiver: UnboundedReceiver<Webhook>) {
    let webhooks = stream::poll_fn(|cx| receiver.poll_recv(cx));
    webhooks
        .for_each_concurrent(None, |webhook| deliver_webhook(agency, webhook))
        .await;
}

async fn deliver_webhook(agency: &Harness, Webhook { token, cents }: Webhook) {
    // Half of the webhooks have no delay, and so arrive before the answer that announces them.
    let delay = WEBHOOK_DELAY * agency.random(2) as u32;
    tokio::time::sleep(delay).await;

    // If a fault makes this fail, the webhook is lost, and the trip's deadline aborts it.
    let billing = agency.replica("billing").await;
    let result = Ok(Charged { cents });
    let _ = billing.finish(Trip::Charge, token, result).await;
}

/// A confirmed trip was charged its price, and any other trip was charged nothing.
fn check_charges(agency: &Harness, provider: &InMemoryProvider, trips: &[SettledTrip]) {
    let ledgers = provider.ledgers.lock();
    for trip in trips {
        let charged = ledgers.get(&trip.id).map_or(0, Ledger::net_cents);
        let owed = if trip.is_confirmed {
            trip.request.price_cents().unwrap_or(0)
        } else {
            0
        };
        agency.require(
            charged == u128::from(owed),
            format!("{:?} was charged {charged}, and owes {owed}", trip.id),
        );
    }
}

/// Each supplier has given out exactly what the confirmed trips asked for.
async fn check_capacities(agency: &Harness, trips: &[SettledTrip]) {
    let mut rooms = 0;
    let mut cars = 0;
    let mut seats = 0;
    for trip in trips {
        if trip.is_confirmed {
            rooms += trip.request.rooms;
            cars += trip.request.cars;
            seats += trip.request.seats;
        }
    }

    for (name, booked) in [("hotel", rooms), ("car", cars), ("flight", seats)] {
        let supplier = agency.replica(name).await;
        let left = capacity::available(&supplier).await;
        agency.require(
            left == Ok(INITIAL_CAPACITY.checked_sub(booked)),
            format!("{name} has {left:?} left, and {booked} are booked"),
        );
    }
}
