//! What a service has promised holds through outages of NATS, changes of settings, and damage to
//! its store.

mod damage;
mod horizon;
mod verdicts;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pavane::admin::CommandOutcome;
use pavane::prelude::*;
use pavane::protocol::{Action, OperatorCommand};
use pavane::sqlx;
use pavane::{Cancellation, Config, Error, Status};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, spawn_with_resume_code};

use crate::bank::{self, Balance, Deposit, balance, in_folder, stop_and_close};
use crate::support::sqlite_pool;

#[derive(Event, Serialize, Deserialize)]
#[event("asked")]
struct Asked;

#[derive(Event, Serialize, Deserialize)]
#[event("charged")]
struct Charged;

#[derive(Event, Serialize, Deserialize)]
#[event("shipped")]
struct Shipped;

saga! {
    Sale {
        Charge: Asked   => Charged;
        Hold:   Charged => Deposit;
        Ship:   Deposit => Shipped;
    }
}

#[derive(Default)]
struct Card {
    charges: AtomicU32,
    refunds: AtomicU32,
}

#[pavane::handlers]
impl Card {
    #[step(Sale::Charge, compensate = refund)]
    async fn charge(&self) -> Outcome<Charged> {
        self.charges.fetch_add(1, Ordering::SeqCst);
        Ok(Charged)
    }

    async fn refund(&self) {
        self.refunds.fetch_add(1, Ordering::SeqCst);
    }
}

struct Stock;

#[pavane::handlers]
impl Stock {
    #[step(Sale::Hold, compensate = release, early)]
    fn hold(&self, #[key("held")] held: &mut One<Balance>) -> Outcome<Deposit> {
        held.or_default().0 += 1;
        Ok(Deposit(1))
    }

    fn release(&self, #[key("held")] held: &mut One<Balance>) {
        held.or_default().0 -= 1;
    }
}

async fn spawn_card(config: Config) -> (Service, Arc<Card>) {
    let card = Arc::<Card>::default();
    let builder = Service::builder("card", config).handle_shared(card.clone());
    (builder.spawn().await.unwrap(), card)
}
