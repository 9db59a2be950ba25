//! Nothing aborts a saga past its pivot, and a call that is under way keeps its result.

use std::time::Duration;

use pavane::{Cancellation, Status};
use tokio::time::sleep;

use crate::events;
use crate::fixtures::*;

events!(
    Wired = "wired",
    Told = "told",
    Text = "text",
    Texted = "texted"
);

saga! {
    Payout {
        Debit: Order  => Placed;
        Wire:  Placed => Wired | Declined, pivot;
        Tell:  Wired  => Told, child = Sms;
    }
}
saga! { Sms { Send: Text => Texted; } }

struct Ledger(Notes);

#[pavane::handlers]
impl Ledger {
    #[step(Payout::Debit, compensate = refund)]
    fn debit(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn refund(&self) {
        self.0.add("refund");
    }

    #[step(Payout::Tell, then = told)]
    fn tell(&self) -> Child<Sms, Told> {
        Ok(Text::default())
    }

    fn told(&self) -> Result<Told> {
        Ok(Told::default())
    }

    #[step(Sms::Send, compensate = none, at_most_once)]
    async fn send(&self) -> Outcome<Texted> {
        self.0.add("send");
        Err("the provider did not answer")?
    }
}

struct Wires;

#[pavane::handlers]
impl Wires {
    #[step(Payout::Wire, compensate = none)]
    async fn wire(&self, placed: &Placed) -> Deferred<Wired, Declined> {
        match placed.0.as_str() {
            "wait" => wait(),
            "lost" => Err("the connection was reset")?,
            _ => Ok(Wired::default()),
        }
    }
}

async fn payout(script: &str) -> (Harness, Service, Notes) {
    let (test, notes) = (Harness::new(), Notes::default());
    let shared = notes.clone();
    let ledger = test
        .service("ledger", move |service| {
            service.handle(Ledger(shared.clone()))
        })
        .await;
    test.service("wires", |service| service.handle(Wires)).await;
    test.start::<Payout>("p", &order(script)).await;
    (test, ledger, notes)
}

#[tokio::test]
async fn a_childs_only_attempt_past_the_pivot_is_parked_and_nothing_is_undone() -> Result<()> {
    let (test, ledger, notes) = payout("fine").await;
    test.advance(DAY).await;
    assert!(matches!(test.status::<Payout>("p").await, Status::Running));
    assert!(ledger.parked(9).await?[0].error.contains("past its pivot"));
    assert_eq!(notes.all(), ["send"]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_is_too_late_for_a_pivot_that_waits() -> Result<()> {
    let (_test, ledger, _) = payout("wait").await;
    assert_eq!(
        ledger.cancel::<Payout>("p", "").await?,
        Cancellation::TooLate
    );
    Ok(())
}

#[tokio::test]
async fn a_cancel_is_too_late_for_a_pivot_that_has_lost_an_attempt() -> Result<()> {
    let (_test, ledger, _) = payout("lost").await;
    assert_eq!(
        ledger.cancel::<Payout>("p", "").await?,
        Cancellation::TooLate
    );
    Ok(())
}

#[tokio::test]
async fn the_owner_does_not_take_a_rejection_from_past_the_pivot() {
    use pavane::protocol::{Cause, Json, Signal};

    let (test, _, notes) = payout("fine").await;
    let wired = test
        .history()
        .into_iter()
        .find(|event| event.payload.name == "wired")
        .unwrap();
    let rejection = Json::of(&Signal::Rejected {
        step: 2,
        begun: true,
        cause: Cause::Parent,
    })
    .unwrap();
    let payload = pavane::Payload::new("stranger.pavane.saga.payout.rejected", rejection);
    let id = pavane::EventId::derived("stranger", b"1");
    test.deliver(&Envelope {
        id,
        payload,
        outcome: None,
        ..wired
    })
    .await;
    test.advance(5 * MINUTE).await;
    assert!(matches!(test.status::<Payout>("p").await, Status::Running));
    assert_eq!(
        (notes.all(), notices(&test, "overdue").len()),
        (vec!["send".into()], 1)
    );
}

events!(Renew = "renew");

struct Billing(Notes);

#[pavane::handlers]
impl Billing {
    #[on(timer)]
    async fn renew(&self, renew: &Renew, cx: &mut Context) -> Result<()> {
        self.0.add(&renew.0);
        if renew.0 == "fail at once" {
            return fatal("no answer");
        }
        // Long enough for its claim to be renewed.
        sleep(Duration::from_secs(10)).await;
        if renew.0 == "fail" {
            Err("no answer")?
        }
        cx.update("booked", |booked: &mut One<Count>| {
            booked.or_default().0 += 1
        });
        cx.schedule("plan", DAY, renew);
        Ok(())
    }
}

/// Cancels a subscription while its renewal is being charged.
async fn cancelled_during_the_call(script: &'static str) -> Result<(Harness, Service, Notes)> {
    let (test, notes) = (Harness::new(), Notes::default());
    let shared = notes.clone();
    let billing = test
        .service("billing", move |service| {
            service.handle(Billing(shared.clone()))
        })
        .await;
    let set = move |_: &mut One<Count>, cx: &mut Context| {
        cx.schedule("plan", Duration::from_secs(1), &Renew(script.into()));
        Ok(())
    };
    billing.update("plan", set).await?;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(notes.all(), [script]);
    let cancel = |_: &mut One<Count>, cx: &mut Context| {
        cx.unschedule::<Renew>("plan");
        Ok(())
    };
    billing.update("plan", cancel).await?;
    test.advance(3 * DAY).await;
    Ok((test, billing, notes))
}

#[tokio::test]
async fn a_call_whose_timer_is_cancelled_is_booked_and_does_not_set_the_timer_again() -> Result<()>
{
    let (_test, billing, notes) = cancelled_during_the_call("fine").await?;
    assert_eq!((count(&billing, "booked").await, notes.all().len()), (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_call_whose_timer_is_cancelled_is_parked_if_it_fails() -> Result<()> {
    let (_test, billing, notes) = cancelled_during_the_call("fail").await?;
    assert_eq!((billing.parked(9).await?.len(), notes.all().len()), (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_call_that_was_parked_stays_parked_when_its_timer_is_cancelled() -> Result<()> {
    let (_test, billing, _) = cancelled_during_the_call("fail at once").await?;
    assert!(
        billing.parked(9).await?[0]
            .error
            .contains("may have had its effect")
    );
    Ok(())
}
