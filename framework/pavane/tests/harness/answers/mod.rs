//! What `cancel`, `finish` and `status` answer is true, and stays true.

mod early_and_late;

use std::time::Duration;

use pavane::{Cancellation, Finish, Status};

use crate::events;
use crate::fixtures::*;

fn paid() -> Result<Paid, Declined> {
    Ok(Paid("by transfer".into()))
}

/// The name of the first event of each piece of parked work.
async fn parked_events(service: &Service) -> Vec<String> {
    let parked = service.parked(9).await.unwrap();
    parked
        .iter()
        .map(|work| work.events[0].name.to_string())
        .collect()
}

#[tokio::test]
async fn a_cancel_of_a_forgotten_or_mistyped_id_says_unknown_and_announces_nothing() -> Result<()> {
    let shop = Shop::open().await;
    assert!(shop.run("old").await.is_committed());

    shop.test.advance(9 * DAY).await;
    for id in ["old", "mistyped", "mistyped"] {
        let cancellation = shop.orders.cancel::<Checkout>(id, "why not").await?;
        assert_eq!(cancellation, Cancellation::Unknown);
        assert!(shop.orders.status::<Checkout>(id).await?.is_none());
    }
    shop.test.advance(9 * DAY).await;
    assert!(notices(&shop.test, "aborted").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_cancel_holds_against_a_request_that_asks_to_run_again() -> Result<()> {
    let shop = Shop::open().await;
    shop.orders.cancel::<Checkout>("o", "too slow").await?;
    let saga = shop
        .orders
        .start::<Checkout>("o", &order("fine"))
        .again()
        .await?;
    let verdict = saga.settled().await?;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Requested { .. })));

    let cancellation = shop.orders.cancel::<Checkout>("o", "still").await?;
    assert_eq!(cancellation, Cancellation::Aborted);

    shop.test.quiet().await;
    assert!(shop.test.history().iter().all(|event| event.saga.is_none()));

    let saga = shop
        .orders
        .start::<Checkout>("o", &order("fine"))
        .again()
        .await?;
    let verdict = saga.settled().await?;
    assert!(
        verdict.is_committed(),
        "a request after the one that was cancelled runs"
    );
    Ok(())
}

#[tokio::test]
async fn a_second_result_is_told_whether_it_agrees_with_the_first() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let token = shop.token("o").await;
    let finish = payments.finish(Checkout::Charge, token, paid()).await?;
    assert_eq!(finish, Finish::Accepted);

    let finish = payments.finish(Checkout::Charge, token, paid()).await?;
    assert_eq!(finish, Finish::Duplicate);

    let finish = payments
        .finish(Checkout::Charge, token, Err(Declined::default()))
        .await?;
    assert_eq!(finish, Finish::Conflict);
    Ok(())
}

#[tokio::test]
async fn a_result_for_a_forgotten_saga_is_unknown_and_ends_up_parked() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    assert!(!shop.run("wait").await.is_committed());

    let token = shop.token("wait").await;
    let finish = payments.finish(Checkout::Charge, token, paid()).await?;
    assert_eq!(finish, Finish::TooLate);

    shop.test.advance(9 * DAY).await;
    for _ in 0..2 {
        let finish = payments.finish(Checkout::Charge, token, paid()).await?;
        assert_eq!(finish, Finish::Unknown);
    }
    shop.test.advance(9 * DAY).await;
    assert_eq!(parked_events(&payments).await, ["paid"]);

    let job = Target::Job(payments.parked(1).await?.remove(0).job);
    let result = shop.test.order("payments", Action::Discard(job)).await;
    assert!(result.is_ok());
    assert!(parked_events(&payments).await.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_late_result_does_not_let_a_forgotten_step_run_again() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    assert!(shop.run("fine").await.is_committed());

    let token = shop.token("fine").await;
    let trigger = first_event(&shop.test, "reserved");
    shop.test.advance(9 * DAY).await;
    let finish = payments.finish(Checkout::Charge, token, paid()).await?;
    assert_eq!(finish, Finish::Unknown);

    shop.test.deliver(&trigger).await;
    assert_eq!(
        shop.calls().iter().filter(|call| *call == "charge").count(),
        1
    );
    assert_eq!(parked_events(&payments).await, ["reserved"]);
    Ok(())
}

#[tokio::test]
async fn a_step_that_was_never_triggered_knows_of_the_abort() -> Result<()> {
    let (shop, payments) = Shop::open_with_payments().await;
    assert!(!shop.run("no stock").await.is_committed());

    let finish = payments
        .finish(Checkout::Charge, shop.token("no stock").await, paid())
        .await?;
    assert_eq!(finish, Finish::TooLate);
    Ok(())
}

#[tokio::test]
async fn each_cancel_of_an_unknown_id_holds_for_a_whole_horizon() -> Result<()> {
    let shop = Shop::open().await;
    for _ in 0..2 {
        let cancellation = shop.orders.cancel::<Checkout>("fine", "no").await?;
        assert_eq!(cancellation, Cancellation::Unknown);
        shop.test.advance(7 * DAY).await;
    }
    assert!(!shop.run("fine").await.is_committed());
    Ok(())
}

struct Counter;

#[pavane::handlers]
impl Counter {
    #[on]
    fn count(&self, _: &Ping, #[key("pings")] pings: &mut One<Count>) {
        pings.or_default().0 += 1;
    }
}

#[tokio::test]
async fn a_forgotten_event_is_parked_and_a_fresh_one_handled() -> Result<()> {
    let test = Harness::new();
    let counter = test
        .service("counter", |service| service.handle(Counter))
        .await;
    counter.emit(&Ping::default()).await?;
    test.advance(8 * DAY + Duration::from_secs(5)).await;
    let old = first_event(&test, "ping");
    test.deliver(&old).await;
    counter.emit(&Ping::default()).await?;
    test.quiet().await;
    assert_eq!(count(&counter, "pings").await, 2);
    assert_eq!(parked_events(&counter).await, ["ping"]);
    Ok(())
}
