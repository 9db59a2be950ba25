//! The agency in a storm. Afterwards, bookings and money must agree.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use pavane::prelude::*;
use pavane::testing::Harness;
use tokio::sync::mpsc;

use super::billing::Billing;
use super::capacity::{self, Airline, Cars, Hotel};
use super::flow::{Charged, Trip};
use super::provider::{Answer, ChargeRequest, Ledger, Provider, Refund, WEBHOOK_DELAY, Webhook};
use super::traffic::{self, CAPACITY, SUPPLIERS};
use super::trips::Trips;

const CALLERS: usize = 64;

/// The provider, without HTTP. As part of the outside world, it loses nothing in a storm.
#[derive(Clone)]
struct Sandbox {
    ledgers: Arc<Mutex<BTreeMap<String, Ledger>>>,
    webhooks: mpsc::UnboundedSender<Webhook>,
}

impl Provider for Sandbox {
    async fn charge(&self, request: ChargeRequest) -> Result<Answer> {
        let answer = self
            .ledgers
            .lock()
            .entry(request.trip.clone())
            .or_default()
            .charge(&request);
        if answer == Some(Answer::Later) {
            let _ = self.webhooks.send(Webhook {
                token: request.token,
                cents: request.cents,
            });
        }
        tokio::time::sleep(WEBHOOK_DELAY / 10).await;
        match answer {
            Some(answer) => Ok(answer),
            None => std::future::pending().await,
        }
    }

    async fn refund(&self, refund: Refund) -> Result<()> {
        self.ledgers
            .lock()
            .entry(refund.trip)
            .or_default()
            .refund(&refund.key);
        Ok(())
    }
}

pub async fn trade(agency: &Harness, sagas: usize) {
    let (webhooks, mut due) = mpsc::unbounded_channel();
    let sandbox = Sandbox {
        ledgers: Arc::default(),
        webhooks,
    };
    let (ledgers, provider) = (sandbox.ledgers.clone(), sandbox);
    agency
        .service("trips", |service| service.handle(Trips))
        .await;
    agency
        .service("hotel", |service| service.handle(Hotel))
        .await;
    agency.service("car", |service| service.handle(Cars)).await;
    agency
        .service("flight", |service| service.handle(Airline))
        .await;
    agency
        .service("billing", move |service| {
            service.handle(Billing(provider.clone()))
        })
        .await;
    for supplier in SUPPLIERS {
        agency.require(
            capacity::set(&agency.replica(supplier).await, CAPACITY)
                .await
                .is_ok(),
            "the capacity could not be set",
        );
    }

    // Some webhooks overtake the answer that announces them. One that is not delivered leaves its trip to the deadline.
    let webhooks = stream::poll_fn(|cx| due.poll_recv(cx)).for_each_concurrent(
        None,
        async |Webhook { token, cents }| {
            tokio::time::sleep(WEBHOOK_DELAY * agency.random(2) as u32).await;
            let _ = agency
                .replica("billing")
                .await
                .finish(Trip::Charge, token, Ok(Charged { cents }))
                .await;
        },
    );
    let trips = stream::iter(0..sagas).map(async |number| {
        let (id, trip) = (
            format!("trip-{number}"),
            traffic::trip(|bound| agency.random(bound)),
        );
        (
            agency.insist::<Trip>(&id, &trip).await.is_committed(),
            id,
            trip,
        )
    });
    let trips = tokio::select! { biased;
        trips = agency.storm(trips.buffer_unordered(CALLERS).collect::<Vec<_>>()) => trips,
        () = webhooks => Vec::new(),
    };

    let mut booked = [0; 3];
    for (is_confirmed, id, trip) in trips {
        let (charged, owed) = (
            ledgers.lock().get(&id).map_or(0, Ledger::net_cents),
            trip.cents().filter(|_| is_confirmed).unwrap_or(0),
        );
        agency.require(
            charged == owed.into(),
            format_args!("{id:?} was charged {charged}, and owes {owed}"),
        );
        booked
            .iter_mut()
            .zip([trip.rooms, trip.cars, trip.seats])
            .filter(|_| is_confirmed)
            .for_each(|(sum, count)| *sum += count);
    }
    for (supplier, booked) in SUPPLIERS.into_iter().zip(booked) {
        let left = capacity::available(&agency.replica(supplier).await).await;
        agency.require(
            left == Ok(CAPACITY.checked_sub(booked)),
            format_args!("{supplier} has {left:?} left, and {booked} are booked"),
        );
    }
}
