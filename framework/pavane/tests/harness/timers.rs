//! Timers, and several handlers for one event.

use std::time::Duration;

use crate::events;
use crate::fixtures::*;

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

/// Runs a closure in an update of no interest, to give it a [`Context`].
async fn with_context(service: &Service, act: impl Fn(&mut Context) + Send + Sync + 'static) {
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
    assert_eq!(count(&clock, "first").await, 1);
    assert_eq!(count(&clock, "second").await, 0);
    assert_eq!(count(&clock, "from second").await, 0);
    assert!(test.events::<Paid>().is_empty());
    assert_eq!(clock.parked(9).await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn timers_survive_a_crash_and_can_be_moved_or_cancelled() {
    let test = Harness::new();
    let clock = test.service("clock", |service| service.handle(Clock)).await;
    with_context(&clock, |cx| {
        for key in ["kept", "moved", "cancelled"] {
            cx.schedule(key, 3 * DAY, &Alarm::default());
        }
    })
    .await;
    with_context(&clock, |cx| {
        cx.schedule("moved", 5 * DAY, &Alarm::default())
    })
    .await;
    with_context(&clock, |cx| cx.unschedule::<Alarm>("cancelled")).await;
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
    with_context(&clock, |cx| {
        for key in 0..1100 {
            cx.schedule(
                &key.to_string(),
                Duration::from_millis(10),
                &Broken::default(),
            );
        }
    })
    .await;
    with_context(&clock, |cx| {
        cx.schedule("healthy", Duration::from_millis(20), &Alarm::default())
    })
    .await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(count(&clock, "healthy").await, 1);

    tokio::time::sleep(Duration::from_secs(10)).await;
    assert_eq!(clock.parked(2000).await?.len(), 1100);
    Ok(())
}
