//! When a saga does not settle, the harness and the simulator say what it is waiting for.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use pavane::prelude::*;
use pavane::testing::{Fault, Harness, Phase, Simulation};

use crate::events;

events!(
    Order = "order",
    Placed = "placed",
    Paid = "paid",
    Declined = "declined",
    Shipped = "shipped",
    Parcel = "parcel",
    Labelled = "labelled",
    Collected = "collected",
);

saga! {
    Purchase {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined;
        Ship:   Paid   => Shipped, child = Delivery;
    }
}

saga! {
    Delivery {
        Label:   Parcel   => Labelled;
        Collect: Labelled => Collected;
    }
}

saga! {
    Offer(deadline = "30s") {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined;
    }
}

struct Shop;

#[pavane::handlers]
impl Shop {
    #[step(Purchase::Place, Offer::Place, compensate = none)]
    fn place(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0))
    }

    #[step(Purchase::Ship, then = shipped)]
    fn ship(&self) -> Child<Delivery, Shipped> {
        Ok(Parcel(0))
    }

    fn shipped(&self) -> Result<Shipped> {
        Ok(Shipped(0))
    }

    #[step(Delivery::Label, compensate = none)]
    fn label(&self) -> Outcome<Labelled> {
        Ok(Labelled(0))
    }
}

/// The bank pays for this order at once.
const SMALL: Order = Order(1);
/// The bank waits for a clerk to approve this order.
const LARGE: Order = Order(1000);

struct Bank;

#[pavane::handlers]
impl Bank {
    #[step(Purchase::Charge, complete = capture, compensate = none)]
    fn charge(&self, placed: &Placed) -> Deferred<Paid, Declined> {
        if placed.0 == LARGE.0 {
            return wait();
        }
        Ok(Paid(placed.0))
    }

    fn capture(&self) -> Result<()> {
        fatal("the account is closed")
    }
}

async fn open_shop(test: &Harness) {
    test.service("shop", |service| service.handle(Shop)).await;
}

async fn shop_and_bank() -> Harness {
    let test = Harness::new();
    open_shop(&test).await;
    test.service("bank", |service| service.handle(Bank)).await;
    test
}

/// The message with which the work panics.
async fn panic_of<T>(work: impl Future<Output = T>) -> String {
    match AssertUnwindSafe(work).catch_unwind().await {
        Ok(_) => panic!("the work did not panic"),
        Err(panic) => *panic.downcast::<String>().expect("the panic has a message"),
    }
}

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(
        message.contains(expected),
        "{message:?} does not say {expected:?}"
    );
}

#[tokio::test]
async fn a_step_that_nobody_serves_is_named() {
    let test = Harness::new();
    open_shop(&test).await;

    let message = panic_of(test.run::<Purchase>("p", &SMALL)).await;
    assert_eq!(
        message,
        "the purchase \"p\" does not settle: it waits for `purchase.Charge`, which no service serves \
         (start one with `Harness::service`, or stand in for the step with `Harness::stub`)"
    );
}

#[tokio::test]
async fn a_step_that_nobody_serves_is_named_after_the_deadline_too() {
    let test = Harness::new();
    open_shop(&test).await;

    let message = panic_of(test.run::<Offer>("o", &SMALL)).await;
    assert_says(
        &message,
        "it is aborted, and waits for `offer.Charge`, which no service serves",
    );
}

#[tokio::test]
async fn a_stopped_service_is_named() {
    let test = shop_and_bank().await;
    test.stop("bank");

    let message = panic_of(test.run::<Purchase>("p", &SMALL)).await;
    assert_says(
        &message,
        "`purchase.Charge`, whose service `bank` is stopped",
    );
}

#[tokio::test]
async fn a_step_that_waits_for_a_finish_is_named() {
    let test = shop_and_bank().await;

    let message = panic_of(test.run::<Purchase>("p", &LARGE)).await;
    assert_says(
        &message,
        "`purchase.Charge`, which waits in `bank` for a call of `finish`",
    );
}

#[tokio::test]
async fn a_child_saga_is_followed_to_the_step_that_holds_it_up() {
    let test = shop_and_bank().await;

    let message = panic_of(test.run::<Purchase>("p", &SMALL)).await;
    assert_says(
        &message,
        "it waits for `purchase.Ship`, whose child, the delivery ",
    );
    assert_says(
        &message,
        "it waits for `delivery.Collect`, which no service serves",
    );
}

#[tokio::test]
async fn a_parked_step_is_named_with_its_error() {
    let test = shop_and_bank().await;
    test.stub(Delivery::Collect, |_| Ok(Collected(0))).await;

    let message = panic_of(test.run::<Purchase>("p", &SMALL)).await;
    assert_eq!(
        message,
        "the purchase \"p\" does not settle: it is committed, and waits for `purchase.Charge`, whose complete \
         phase is parked in `bank` until an operator's command: the account is closed"
    );
}

#[tokio::test]
async fn a_caller_who_insists_gives_up_and_names_the_step() {
    let test = Harness::new();
    open_shop(&test).await;

    let message = panic_of(test.insist::<Purchase>("p", &SMALL)).await;
    assert_says(&message, "`purchase.Charge`, which no service serves");
}

#[test]
fn a_simulation_names_the_step_that_nobody_serves() {
    let report = Simulation::new(0).with_faults(&[]).run(async |test| {
        open_shop(test).await;
        test.storm(test.insist::<Purchase>("p", &SMALL)).await;
    });

    let [unsettled, panic] = &report.violations[..] else {
        panic!("{:?}", report.violations);
    };
    let reason = "it waits for `purchase.Charge`, which no service serves";
    assert_says(
        unsettled,
        &format!("P6: purchase \"p\": it never settled: {reason}"),
    );
    assert_says(
        panic,
        &format!("the purchase \"p\" does not settle: {reason}"),
    );
}

#[test]
fn a_simulation_names_a_step_that_keeps_failing() {
    let report = Simulation::new(0).with_faults(&[]).run(async |test| {
        open_shop(test).await;
        test.service("bank", |service| service.handle(Bank)).await;
        test.inject(Purchase::Charge, Phase::Forward, Fault::Fail(u32::MAX));
        test.start::<Purchase>("p", &SMALL).await;
    });

    assert_says(
        &report.violations.join("\n"),
        "`purchase.Charge`, whose forward phase keeps failing in `bank`: the test made \
         this attempt fail",
    );
}
