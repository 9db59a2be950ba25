//! Handlers that fail, timers, and events that are too large or too old.

use std::time::Duration;

use pavane::{Error, Status};

use crate::events;
use crate::fixtures::*;

#[tokio::test]
async fn a_panic_is_a_failed_attempt_that_leaves_nothing_behind() {
    let (shop, _) = Shop::open().await;
    assert!(shop.run("panic").await.is_committed());
    assert_eq!(
        (
            count(&shop.inventory, "held").await,
            shop.test.events::<Ping>().len()
        ),
        (1, 1)
    );
    assert_eq!(
        notices(&shop.test, "failed")[1]["failed"]["error"],
        "the handler panicked: out of order"
    );
}

#[tokio::test]
async fn attempts_back_off_and_outlast_a_five_second_outage() {
    let (shop, _) = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Forward, Fault::Fail(7));
    assert!(shop.run("ok").await.is_committed());
    let times = Vec::from_iter(
        shop.test
            .history()
            .into_iter()
            .filter(|event| event.payload.name.ends_with(".failed"))
            .map(|event| event.time),
    );
    for (pair, doublings) in times.windows(2).zip(0..) {
        let (gap, planned) = (
            pair[1].since(pair[0]),
            Duration::from_millis(100 << doublings),
        );
        assert!(
            planned <= gap && gap <= planned.mul_f64(1.25),
            "{gap:?} for {planned:?}"
        );
    }
    assert!(
        times[6].since(times[0]) > Duration::from_secs(5)
            && notices(&shop.test, "parked").is_empty()
    );
}

#[tokio::test]
async fn an_undo_that_fails_once_is_done_exactly_once() {
    let (shop, _) = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Repeat(1));
    shop.run("declined").await;
    // The count exists only if the step ran. The undo ran twice, and only its second run was kept.
    assert_eq!(
        shop.inventory
            .get::<Count>("held")
            .await
            .unwrap()
            .map(|held| held.value),
        Some(Count(0))
    );
    assert_eq!(shop.deeds(), ["charge", "release", "release", "cancel"]);
    assert_eq!(notices(&shop.test, "failed").len(), 1);
}

#[tokio::test]
async fn a_huge_error_or_event_parks_its_step_and_holds_up_no_other_saga() -> Result<()> {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("fatal", &order("fatal")).await;
    shop.test
        .start::<Checkout>("too large", &order("too large"))
        .await;
    assert!(shop.run("ok").await.is_committed());
    let parked = shop.inventory.parked(9).await?;
    assert!(
        parked.len() == 2
            && parked[0].error.len() < 2100
            && parked[1].error.contains("and the limit is 1048576"),
        "{parked:?}"
    );

    // The deadline aborts them, which releases what was parked.
    shop.test.advance(MINUTE).await;
    assert!(matches!(
        shop.test.status::<Checkout>("fatal").await,
        Status::Settled(_)
    ));
    assert_eq!(
        (
            shop.inventory.parked(9).await?.len(),
            count(&shop.inventory, "held").await
        ),
        (0, 1)
    );
    Ok(())
}

#[tokio::test]
async fn a_start_whose_event_is_too_large_is_refused_whole() -> Result<()> {
    let (shop, _) = Shop::open().await;
    for bytes in [(1 << 20) - 100, 2 << 20] {
        assert!(matches!(
            shop.orders
                .start::<Checkout>("o", &order(&"x".repeat(bytes)))
                .await,
            Err(Error::TooLarge { .. })
        ));
        assert!(shop.orders.status::<Checkout>("o").await?.is_none());
    }
    assert!(matches!(
        shop.orders.start::<Checkout>("", &order("ok")).await,
        Err(Error::Invalid(_))
    ));
    assert!(
        shop.test
            .run::<Checkout>("o", &order(&"x".repeat(1_000_000)))
            .await
            .is_committed()
    );
    Ok(())
}

#[tokio::test]
async fn an_event_too_old_to_judge_is_parked_and_never_run() -> Result<()> {
    let (shop, _) = Shop::open().await;
    shop.run("ok").await;
    shop.test.advance(9 * DAY).await;
    assert_eq!(notices(&shop.test, "forgotten").len(), 1);
    let placed = shop
        .test
        .history()
        .into_iter()
        .find(|event| event.payload.name == "placed")
        .unwrap();
    shop.test.deliver(&placed).await;
    assert_eq!(count(&shop.inventory, "held").await, 1);
    assert!(shop.inventory.parked(9).await?[0].error.contains("too old"));
    Ok(())
}

events!(Alarm = "alarm", Broken = "broken");

struct Clock;

#[pavane::handlers]
impl Clock {
    #[on]
    fn first(&self, _: &Ping, #[key("first")] seen: &mut One<Count>) {
        seen.or_default().0 += 1;
    }

    #[on(name = "second", attempts = 1)]
    fn second(
        &self,
        ping: &Ping,
        #[key("second")] seen: &mut One<Count>,
        cx: &mut Context,
    ) -> Result<()> {
        seen.or_default().0 += 1;
        cx.emit(&Paid::default());
        cx.schedule("from second", MINUTE, &Alarm::default());
        if ping.0 == "fail" {
            Err("no good")?
        } else {
            Ok(())
        }
    }

    #[on(timer)]
    fn ring(&self, _: &Alarm, #[key] rung: &mut One<Count>) {
        rung.or_default().0 += 1;
    }

    #[on(timer, attempts = 3, backoff = "1s")]
    fn jam(&self, _: &Broken) -> Result<()> {
        Err("jammed")?
    }
}

async fn with(service: &Service, act: impl Fn(&mut Context) + Send + Sync + 'static) {
    let act = move |_: &mut One<Count>, cx: &mut Context| {
        act(cx);
        Ok(())
    };
    service.update("any", act).await.unwrap();
}

#[tokio::test]
async fn each_handler_has_its_own_inbox_and_a_failure_leaves_no_write_event_or_timer() -> Result<()>
{
    let test = Harness::new();
    let clock = test.service("clock", |service| service.handle(Clock)).await;
    clock.emit(&Ping("fail".into())).await?;
    test.advance(DAY).await;
    test.redeliver_all().await;
    assert_eq!(
        [
            count(&clock, "first").await,
            count(&clock, "second").await,
            count(&clock, "from second").await
        ],
        [1, 0, 0]
    );
    assert!(test.events::<Paid>().is_empty() && clock.parked(9).await?.len() == 1);
    Ok(())
}

#[tokio::test]
async fn timers_survive_a_crash_and_can_be_moved_or_cancelled() {
    let test = Harness::new();
    let clock = test.service("clock", |service| service.handle(Clock)).await;
    with(&clock, |cx| {
        ["kept", "moved", "cancelled"]
            .iter()
            .for_each(|key| cx.schedule(key, 3 * DAY, &Alarm::default()))
    })
    .await;
    with(&clock, |cx| {
        cx.schedule("moved", 5 * DAY, &Alarm::default())
    })
    .await;
    with(&clock, |cx| cx.unschedule::<Alarm>("cancelled")).await;
    let clock = test.crash("clock").await;
    let rung = async || {
        [
            count(&clock, "kept").await,
            count(&clock, "moved").await,
            count(&clock, "cancelled").await,
        ]
    };
    for (wait, expected) in [
        (3 * DAY - MINUTE, [0, 0, 0]),
        (2 * MINUTE, [1, 0, 0]),
        (30 * DAY, [1, 1, 0]),
    ] {
        test.advance(wait).await;
        assert_eq!(rung().await, expected);
    }
}

#[tokio::test]
async fn failing_timers_do_not_starve_a_healthy_one() -> Result<()> {
    let test = Harness::new();
    let clock = test.service("clock", |service| service.handle(Clock)).await;
    with(&clock, |cx| {
        (0..1100).for_each(|key| {
            cx.schedule(
                &key.to_string(),
                Duration::from_millis(10),
                &Broken::default(),
            )
        })
    })
    .await;
    with(&clock, |cx| {
        cx.schedule("healthy", Duration::from_millis(20), &Alarm::default())
    })
    .await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(count(&clock, "healthy").await, 1);
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert_eq!(clock.parked(2000).await?.len(), 1100);
    Ok(())
}

#[tokio::test]
async fn a_deadline_after_the_end_does_nothing() {
    let (shop, _) = Shop::open().await;
    shop.run("ok").await;
    let events = shop.test.history().len();
    shop.test.advance(60 * MINUTE).await;
    assert_eq!(shop.test.history().len(), events);
}
