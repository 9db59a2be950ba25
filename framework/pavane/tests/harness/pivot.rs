//! Nothing aborts a saga past its pivot.

use pavane::{Cancellation, Status};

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
    let test = Harness::new();
    let notes = Notes::default();
    let ledger = start_with_notes(&test, "ledger", Ledger, &notes).await;
    test.service("wires", |service| service.handle(Wires)).await;
    test.start::<Payout>("p", &order(script)).await;
    (test, ledger, notes)
}

#[tokio::test]
async fn a_childs_at_most_once_step_past_the_pivot_is_parked_and_nothing_is_compensated()
-> Result<()> {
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
    let cancellation = ledger.cancel::<Payout>("p", "").await?;
    assert_eq!(cancellation, Cancellation::TooLate);
    Ok(())
}

#[tokio::test]
async fn a_cancel_is_too_late_for_a_pivot_that_has_lost_an_attempt() -> Result<()> {
    let (_test, ledger, _) = payout("lost").await;
    let cancellation = ledger.cancel::<Payout>("p", "").await?;
    assert_eq!(cancellation, Cancellation::TooLate);
    Ok(())
}

#[tokio::test]
async fn the_owner_does_not_take_a_rejection_from_past_the_pivot() {
    use pavane::protocol::{Cause, Json, Signal};

    let (test, _, notes) = payout("fine").await;
    let wired = first_event(&test, "wired");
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
    assert_eq!(notes.all(), ["send"]);
    assert_eq!(notices(&test, "overdue").len(), 1);
}
