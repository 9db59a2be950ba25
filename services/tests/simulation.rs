//! The shop and the trip in the simulator, and proof that the simulator notices when a safeguard is gone.

use pavane::prelude::*;
use pavane::testing::{Flaw, Harness, Report, Simulation};
use pavane_examples::shop::flow::*;
use pavane_examples::shop::payments::{Account, Payments};
use pavane_examples::{shop, trip};

const SAGAS: usize = 20;

async fn shop(test: &Harness) {
    shop::simulation::open(test).await;
    shop::simulation::trade(test, SAGAS).await;
}

async fn trip(test: &Harness) {
    trip::simulation::trade(test, SAGAS).await;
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

/// Runs seeds until one reports this violation. Crashes and delays are enough for these.
fn assert_caught(violation: &str, run: impl Fn(Simulation) -> Report) {
    let is_caught = |seed| {
        run(Simulation::new(seed).with_hazards(&[]))
            .violations
            .iter()
            .any(|found| found.contains(violation))
    };
    assert!((0..200).any(is_caught), "no seed reports {violation}");
}

#[test]
fn it_catches_each_safeguard_taken_out() {
    assert_caught("P1", |it| it.with_flaw(Flaw::NoInbox).run(shop));
    assert_caught("P4", |it| it.with_flaw(Flaw::NoFence).run(trip));
    assert_caught("P5", |it| it.with_flaw(Flaw::BegunCleared).run(trip));
}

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
        Payments.release(
            &PaymentHeld {
                customer: held.customer.clone(),
                cents: held.cents - 1,
            },
            account,
        )
    }
}

#[test]
fn it_catches_a_refund_of_the_wrong_amount() {
    assert_caught("and should have", |simulation| {
        simulation.run(async |test| {
            shop::simulation::open(test).await;
            test.service("payments", |service| service.handle(ShortChange))
                .await;
            shop::simulation::trade(test, SAGAS).await;
        })
    });
}
