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
    Simulation::check(0..150, shop);
}

#[test]
fn the_trip_keeps_its_books() {
    Simulation::check(0..150, trip);
}

#[test]
fn the_same_seed_gives_the_same_run() {
    for seed in 0..4 {
        assert_eq!(Simulation::new(seed).run(trip), Simulation::new(seed).run(trip));
        assert_ne!(Simulation::new(seed).run(shop).digest, Simulation::new(seed + 1).run(shop).digest);
    }
}

/// The violations of the first seed that has any.
fn caught(run: impl Fn(Simulation) -> Report) -> String {
    let violations = (0..200).map(|seed| run(Simulation::new(seed)).violations).find(|violations| !violations.is_empty());
    violations.expect("no seed caught it").join("\n")
}

#[test]
fn it_catches_each_safeguard_taken_out() {
    assert!(caught(|it| it.with_flaw(Flaw::NoInbox).run(shop)).contains("P1"));
    assert!(caught(|it| it.with_flaw(Flaw::NoFence).run(trip)).contains("P4"));
    assert!(caught(|it| it.with_flaw(Flaw::BegunCleared).run(trip)).contains("P5"));
    assert!(caught(|it| it.with_flaw(Flaw::NoAuditor).run(shop)).contains("P7"));
    assert!(caught(|it| it.with_flaw(Flaw::AckBeforeCommit).run(shop)).contains("P6"));
}

struct ShortChange;

#[pavane::handlers]
impl ShortChange {
    #[step(Checkout::Charge, complete = capture, compensate = release)]
    fn hold(&self, order: &StockReserved, #[key(&order.customer)] account: &mut One<Account>) -> Outcome<PaymentHeld, PaymentDeclined> {
        Payments.hold(order, account)
    }

    fn capture(&self, held: &PaymentHeld, #[key(&held.customer)] account: &mut One<Account>) -> Result<()> {
        Payments.capture(held, account)
    }

    fn release(&self, held: &PaymentHeld, #[key(&held.customer)] account: &mut One<Account>) -> Result<()> {
        Payments.release(&PaymentHeld { customer: held.customer.clone(), cents: held.cents - 1 }, account)
    }
}

#[test]
fn it_catches_a_refund_of_the_wrong_amount() {
    let violations = caught(|simulation| {
        simulation.run(async |test| {
            shop::simulation::open(test).await;
            test.service("payments", |service| service.handle(ShortChange)).await;
            shop::simulation::trade(test, SAGAS).await;
        })
    });
    assert!(violations.contains("and should have"), "{violations}");
}
