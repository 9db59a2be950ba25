//! The shop and the trip keep their books in the simulator, and the simulator notices when a
//! safeguard is taken out or a handler is wrong.

use pavane::prelude::*;
use pavane::testing::{Flaw, Harness, Report, Simulation};
use pavane_examples::shop::flow::*;
use pavane_examples::shop::payments::{Account, Payments};
use pavane_examples::{shop, trip};

const SAGAS: usize = 20;

async fn shop(test: &Harness) {
    shop::simulation::start_services(test).await;
    shop::simulation::place_orders_and_check(test, SAGAS).await;
}

async fn trip(test: &Harness) {
    trip::simulation::book_trips_and_check(test, SAGAS).await;
}

#[test]
fn the_shop_keeps_its_books() {
    Simulation::check(0..50, shop);
}

#[test]
fn the_trip_keeps_its_books() {
    Simulation::check(0..50, trip);
}

#[test]
fn the_same_seed_gives_the_same_run() {
    for seed in 0..2 {
        assert_eq!(
            Simulation::new(seed).run(trip),
            Simulation::new(seed).run(trip)
        );
        assert_ne!(
            Simulation::new(seed).run(shop).digest,
            Simulation::new(seed + 1).run(shop).digest
        );
    }
}

/// Runs seeds until one reports this violation. It turns the optional hazards off, since crashes
/// and delays are enough to expose the flaws in this file.
fn assert_caught(violation: &str, run: impl Fn(Simulation) -> Report) {
    for seed in 0..200 {
        let report = run(Simulation::new(seed).with_faults(&[]));
        if report
            .violations
            .iter()
            .any(|found| found.contains(violation))
        {
            return;
        }
    }
    panic!("no seed reports {violation}");
}

#[test]
fn the_simulator_catches_a_missing_inbox() {
    assert_caught("P1", |simulation| {
        simulation.with_flaw(Flaw::NoInbox).run(shop)
    });
}

#[test]
fn the_simulator_catches_a_step_that_runs_after_its_abort() {
    assert_caught("P4", |simulation| {
        simulation.with_flaw(Flaw::NoFence).run(trip)
    });
}

#[test]
fn the_simulator_catches_a_failed_outside_call_that_is_not_compensated() {
    assert_caught("P5", |simulation| {
        simulation.with_flaw(Flaw::BegunCleared).run(trip)
    });
}

/// Behaves as `Payments` does, but releases one cent too little.
struct ShortChange;

#[pavane::handlers]
impl ShortChange {
    #[step(Checkout::Charge, complete = capture, compensate = release)]
    fn hold(
        &self,
        order: &StockReserved,
        #[key(&order.customer)] account: &mut One<Account>,
    ) -> Outcome<PaymentHeld, PaymentDeclined> {
        Payments.hold(order, account)
    }

    fn capture(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        Payments.capture(held, account)
    }

    fn release(
        &self,
        held: &PaymentHeld,
        #[key(&held.customer)] account: &mut One<Account>,
    ) -> Result<()> {
        let short = PaymentHeld {
            customer: held.customer.clone(),
            cents: held.cents - 1,
        };
        Payments.release(&short, account)
    }
}

#[test]
fn the_simulator_catches_a_refund_of_the_wrong_amount() {
    assert_caught("and should have", |simulation| {
        simulation.run(async |test| {
            shop::simulation::start_services(test).await;
            test.service("payments", |service| service.handle(ShortChange))
                .await;
            shop::simulation::place_orders_and_check(test, SAGAS).await;
        })
    });
}
