//! A cancel or a deadline that meets a pivot, and a step's own deadline.

use std::time::Duration;

use pavane::{Cancellation, Finish};

use crate::events;
use crate::fixtures::*;

events!(Shipped = "shipped");

saga! {
    Sale(deadline = "30s") {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined, pivot;
        Ship:   Paid   => Shipped;
    }
}

saga! {
    Timed {
        Place:  Order  => Placed;
        Charge: Placed => Paid | Declined, deadline = "500ms";
    }
}

struct Seller(Notes);

#[pavane::handlers]
impl Seller {
    #[step(Sale::Place, Timed::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn confirm(&self) {
        self.0.add("confirm");
    }

    fn cancel(&self) {
        self.0.add("cancel");
    }

    #[step(Sale::Ship, compensate = none, attempts = 2)]
    fn ship(&self, _: &Paid) -> Outcome<Shipped> {
        Ok(Shipped::default())
    }
}

struct Till;

#[pavane::handlers]
impl Till {
    #[step(Sale::Charge, Timed::Charge, compensate = none)]
    async fn charge(&self, placed: &Placed, call: &Call) -> Deferred<Paid, Declined> {
        match (placed.0.as_str(), call.attempt()) {
            ("wait", _) => wait(),
            ("lost, then declined", 1) => Err("connection reset")?,
            ("lost, then declined", _) => reject(Declined::default()),
            _ => Ok(Paid::default()),
        }
    }
}

async fn start_seller(test: &Harness) -> (Service, Notes) {
    let notes = Notes::default();
    let seller = start_with_notes(test, "seller", Seller, &notes).await;
    (seller, notes)
}

#[tokio::test]
async fn a_pivot_that_has_not_begun_rejects_when_asked() -> Result<()> {
    let test = Harness::new();
    let (seller, notes) = start_seller(&test).await;
    test.start::<Sale>("s", &order("ok")).await;
    let cancellation = seller.cancel::<Sale>("s", "stop").await?;
    assert_eq!(cancellation, Cancellation::Pending);

    test.quiet().await;
    test.service("till", |service| service.handle(Till)).await;
    let verdict = test.settled::<Sale>("s").await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Requested { .. })));
    assert_eq!(notes.all(), ["cancel"]);
    assert!(test.events::<Paid>().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_pivot_that_has_begun_succeeds_or_parks() -> Result<()> {
    let test = Harness::new();
    let (seller, notes) = start_seller(&test).await;
    let till = test.service("till", |service| service.handle(Till)).await;
    test.start::<Sale>("waits", &order("wait")).await;
    test.start::<Sale>("rejects", &order("lost, then declined"))
        .await;
    test.advance(5 * MINUTE).await;
    assert!(notes.all().is_empty());
    let parked = till.parked(9).await?;
    assert_eq!(parked.len(), 1);
    assert_eq!(parked[0].saga.as_deref(), Some("rejects"));

    // Past the pivot a step is tried for as long as it takes, whatever its `attempts`.
    test.inject(Sale::Ship, Phase::Forward, Fault::Fail(30));
    let token = seller.saga::<Sale>("waits").await?.unwrap().token();
    let finish = till
        .finish(Sale::Charge, token, Ok(Paid::default()))
        .await?;
    assert_eq!(finish, Finish::Accepted);

    test.quiet().await;
    let cancellation = seller.cancel::<Sale>("waits", "stop").await?;
    assert_eq!(cancellation, Cancellation::TooLate);
    assert!(test.settled::<Sale>("waits").await.is_committed());
    Ok(())
}

#[tokio::test]
async fn a_step_slower_than_its_deadline_brings_one_compensation_and_no_completion() {
    let test = Harness::new();
    let (_, notes) = start_seller(&test).await;
    test.service("till", |service| service.handle(Till)).await;
    let verdict = test.run::<Timed>("quick", &order("ok")).await;
    assert!(verdict.is_committed());

    test.inject(
        Timed::Charge,
        Phase::Forward,
        Fault::Delay(Duration::from_secs(2)),
    );
    let verdict = test.run::<Timed>("slow", &order("ok")).await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
    assert_eq!(notes.all(), ["confirm", "cancel"]);
}
