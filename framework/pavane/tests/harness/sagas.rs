//! Verdicts, the order of compensations, and what an id names.

use pavane::{Cancellation, Error, Status};

use crate::fixtures::*;

#[tokio::test]
async fn a_commit_completes_every_step_once_however_often_events_come() {
    let shop = Shop::open().await;
    assert!(shop.run("ok").await.is_committed());

    shop.test.redeliver_all().await;
    assert_eq!(shop.calls(), ["charge", "confirm", "sell"]);
    assert_eq!(count(&shop.inventory, "held").await, 1);
}

#[tokio::test]
async fn a_rejection_compensates_the_upstream_steps_in_reverse_order() {
    let shop = Shop::open().await;
    let verdict = shop.run("declined").await;
    let Verdict::Aborted(Abort::Rejected(CheckoutRejection::Declined(declined))) = verdict else {
        panic!("the payment was not declined: {verdict:?}");
    };
    assert_eq!(declined.0, "no funds");

    shop.test.redeliver_all().await;
    assert_eq!(shop.calls(), ["charge", "release", "cancel"]);
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

#[tokio::test]
async fn a_rejection_or_a_skip_drops_what_the_step_did() {
    let shop = Shop::open().await;
    assert!(!shop.run("no stock").await.is_committed());
    assert!(shop.run("skip").await.is_committed());
    assert_eq!(shop.calls(), ["cancel", "charge", "confirm"]);
    assert_eq!(count(&shop.inventory, "held").await, 0);
    assert!(shop.test.events::<Ping>().is_empty());
}

#[tokio::test]
async fn a_step_that_finds_its_trigger_and_the_abort_both_waiting_does_not_run() {
    let shop = Shop::without_payments().await;
    shop.test.start::<Checkout>("o", &order("ok")).await;
    shop.test.advance(2 * MINUTE).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(
        status,
        Status::Decided(Verdict::Aborted(Abort::Deadline))
    ));
    assert_eq!(
        notices(&shop.test, "overdue"),
        [serde_json::json!({ "overdue": [0, 1, 2] })]
    );

    // Payments starts only now, and finds the request and the abort both waiting.
    shop.start_payments().await;
    shop.test.settled::<Checkout>("o").await;
    shop.test.redeliver_all().await;
    assert_eq!(shop.calls(), ["release", "cancel"]);
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

#[tokio::test]
async fn a_cancel_that_overtakes_the_start_prevents_it() {
    let shop = Shop::open().await;
    let cancellation = shop.orders.cancel::<Checkout>("o", "changed my mind").await;
    assert_eq!(cancellation, Ok(Cancellation::Unknown));

    let verdict = shop.test.run::<Checkout>("o", &order("ok")).await;
    assert!(matches!(verdict, Verdict::Aborted(Abort::Requested { .. })));
    assert!(shop.calls().is_empty());
}

#[tokio::test]
async fn an_id_names_one_saga_until_it_is_started_again_or_forgotten() -> Result<()> {
    let shop = Shop::open().await;
    let declined = order("declined");
    let fine = order("ok");
    let (first, second) = tokio::try_join!(
        shop.orders.start::<Checkout>("o", &declined),
        shop.orders.start::<Checkout>("o", &declined)
    )?;
    assert_eq!(first.token(), second.token());
    assert!(first.is_new());
    assert!(!second.is_new());

    let started = shop.orders.start::<Checkout>("o", &fine).await;
    assert!(matches!(started, Err(Error::Conflict(_))));
    assert!(!second.settled().await?.is_committed());

    let verdict = shop
        .orders
        .start::<Checkout>("o", &fine)
        .again()
        .await?
        .settled()
        .await?;
    assert!(verdict.is_committed());
    let repeat = shop.orders.start::<Checkout>("o", &fine).again().await?;
    assert!(!repeat.is_new());

    let cancellation = shop.orders.cancel::<Checkout>("o", "too late").await?;
    assert_eq!(cancellation, Cancellation::TooLate);

    shop.test.advance(7 * DAY).await;
    assert!(shop.orders.status::<Checkout>("o").await?.is_some());

    shop.test.advance(2 * DAY).await;
    assert!(shop.orders.status::<Checkout>("o").await?.is_none());
    Ok(())
}

#[tokio::test]
async fn a_steps_record_outlives_the_horizon_while_its_saga_is_open() -> Result<()> {
    let shop = Shop::open().await;
    shop.orders
        .start::<Checkout>("o", &order("wait"))
        .deadline(30 * DAY)
        .await?;
    shop.test.advance(29 * DAY).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Running));
    assert!(shop.orders.vitals().await?.oldest_saga_age > (28 * DAY).as_secs_f64());

    shop.test.settled::<Checkout>("o").await;
    assert_eq!(shop.calls(), ["charge", "refund", "release", "cancel"]);
    Ok(())
}

#[tokio::test]
async fn a_participant_can_ask_for_an_abort() {
    let shop = Shop::open().await;
    let verdict = shop.run("abort").await;
    let Verdict::Aborted(Abort::Requested { by, why }) = verdict else {
        panic!("no abort was requested: {verdict:?}");
    };
    assert_eq!(by, "inventory");
    assert_eq!(why, "it looks like fraud");
    assert_eq!(count(&shop.inventory, "held").await, 0);
}

struct ReleasesEarly(Notes);

#[pavane::handlers]
impl ReleasesEarly {
    #[step(Checkout::Reserve, compensate = release, early)]
    fn reserve(&self, _: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved::default())
    }

    fn release(&self) {
        self.0.add("release");
    }
}

#[tokio::test]
async fn an_early_compensation_does_not_wait_for_a_silent_service_but_its_settlement_does() {
    let shop = Shop::without_payments().await;
    start_with_notes(&shop.test, "inventory", ReleasesEarly, &shop.notes).await;
    shop.test.start::<Checkout>("o", &order("ok")).await;
    shop.test.advance(MINUTE).await;
    assert_eq!(shop.calls(), ["release"]);

    shop.start_payments().await;
    shop.test.settled::<Checkout>("o").await;
    assert_eq!(shop.calls(), ["release", "cancel"]);
}

#[tokio::test]
async fn another_teams_step_can_be_stubbed() {
    let shop = Shop::without_payments().await;
    shop.test
        .stub(Checkout::Charge, |call| {
            if call.saga_id() == "ok" {
                Ok(Paid::default())
            } else {
                reject(Declined::default())
            }
        })
        .await;
    assert!(shop.run("ok").await.is_committed());
    assert!(!shop.run("other").await.is_committed());
    assert!(
        shop.test
            .timeline()
            .contains("orders.pavane.saga.checkout.aborted")
    );
}
