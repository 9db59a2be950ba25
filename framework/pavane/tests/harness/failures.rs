//! Handlers that fail, and events that are too large or too old.

use std::time::Duration;

use pavane::{Error, Status};

use crate::fixtures::*;

#[tokio::test]
async fn a_panic_is_a_failed_attempt_that_leaves_nothing_behind() {
    let shop = Shop::open().await;
    assert!(shop.run("panic").await.is_committed());
    assert_eq!(count(&shop.inventory, "held").await, 1);
    assert_eq!(shop.test.events::<Ping>().len(), 1);
    assert_eq!(
        notices(&shop.test, "failed")[1]["failed"]["error"],
        "the handler panicked: out of order"
    );
}

#[tokio::test]
async fn attempts_back_off_and_outlast_a_five_second_outage() {
    let shop = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Forward, Fault::Fail(7));
    assert!(shop.run("ok").await.is_committed());

    let times: Vec<_> = shop
        .test
        .history()
        .into_iter()
        .filter(|event| event.payload.name.ends_with(".failed"))
        .map(|event| event.time)
        .collect();
    for (doublings, pair) in times.windows(2).enumerate() {
        let gap = pair[1].since(pair[0]);
        let planned = Duration::from_millis(100 << doublings);
        assert!(planned <= gap, "{gap:?} for {planned:?}");
        assert!(gap <= planned.mul_f64(1.25), "{gap:?} for {planned:?}");
    }
    assert!(times[6].since(times[0]) > Duration::from_secs(5));
    assert!(notices(&shop.test, "parked").is_empty());
}

#[tokio::test]
async fn a_compensation_that_fails_once_is_done_exactly_once() {
    let shop = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Repeat(1));
    shop.run("declined").await;

    // The count exists only if the step ran. The compensation ran twice, and only its second run
    // was kept.
    let held = shop.inventory.get::<Count>("held").await.unwrap();
    assert_eq!(held.map(|held| held.value), Some(Count(0)));
    assert_eq!(shop.calls(), ["charge", "release", "release", "cancel"]);
    assert_eq!(notices(&shop.test, "failed").len(), 1);
}

#[tokio::test]
async fn a_huge_error_or_event_parks_its_step_and_holds_up_no_other_saga() -> Result<()> {
    let shop = Shop::open().await;
    shop.test.start::<Checkout>("fatal", &order("fatal")).await;
    shop.test
        .start::<Checkout>("too large", &order("too large"))
        .await;
    assert!(shop.run("ok").await.is_committed());

    let parked = shop.inventory.parked(9).await?;
    assert!(parked.len() == 2, "{parked:?}");
    assert!(parked[0].error.len() < 2100, "{parked:?}");
    assert!(
        parked[1].error.contains("and the limit is 1048576"),
        "{parked:?}"
    );

    // The deadline aborts them, which releases what was parked.
    shop.test.advance(MINUTE).await;
    let status = shop.test.status::<Checkout>("fatal").await;
    assert!(matches!(status, Status::Settled(_)));
    assert_eq!(shop.inventory.parked(9).await?.len(), 0);
    assert_eq!(count(&shop.inventory, "held").await, 1);
    Ok(())
}

#[tokio::test]
async fn a_start_whose_event_is_too_large_is_refused_whole() -> Result<()> {
    let shop = Shop::open().await;
    for bytes in [(1 << 20) - 100, 2 << 20] {
        let started = shop
            .orders
            .start::<Checkout>("o", &order(&"x".repeat(bytes)))
            .await;
        assert!(matches!(started, Err(Error::TooLarge { .. })));
        assert!(shop.orders.status::<Checkout>("o").await?.is_none());
    }

    let verdict = shop
        .test
        .run::<Checkout>("o", &order(&"x".repeat(1_000_000)))
        .await;
    assert!(verdict.is_committed());
    Ok(())
}

#[tokio::test]
async fn a_start_with_an_empty_id_is_refused() {
    let shop = Shop::open().await;
    let started = shop.orders.start::<Checkout>("", &order("ok")).await;
    assert!(matches!(started, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn an_event_older_than_the_horizon_is_parked_and_never_run() -> Result<()> {
    let shop = Shop::open().await;
    shop.run("ok").await;
    shop.test.advance(9 * DAY).await;
    assert_eq!(notices(&shop.test, "forgotten").len(), 1);

    let placed = first_event(&shop.test, "placed");
    shop.test.deliver(&placed).await;
    assert_eq!(count(&shop.inventory, "held").await, 1);
    assert!(shop.inventory.parked(9).await?[0].error.contains("too old"));
    Ok(())
}

#[tokio::test]
async fn a_deadline_that_passes_after_the_saga_is_settled_does_nothing() {
    let shop = Shop::open().await;
    shop.run("ok").await;
    let events = shop.test.history().len();
    shop.test.advance(60 * MINUTE).await;
    assert_eq!(shop.test.history().len(), events);
}
