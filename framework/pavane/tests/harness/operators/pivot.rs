//! No command undoes a pivot that may have had its effect.

use super::*;

saga! {
    Wire {
        Open:   Order  => Placed;
        Send:   Placed => Paid | Declined, pivot;
        Notify: Paid   => Ping;
    }
}

struct Bank(Notes);

#[pavane::handlers]
impl Bank {
    #[step(Wire::Open, compensate = close)]
    fn open(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn close(&self) {
        self.0.add("close");
    }

    #[step(Wire::Send, compensate = none)]
    async fn send(&self, placed: &Placed) -> Outcome<Paid, Declined> {
        if placed.0 == "unclear" {
            fatal("the bank's answer cannot be read")
        } else {
            Ok(Paid("sent".into()))
        }
    }

    #[step(Wire::Notify, compensate = none)]
    fn notify(&self, _: &Paid) -> Outcome<Ping> {
        fatal("there is no such address")
    }
}

async fn parked_wire(script: &str) -> (Harness, Target, Notes) {
    let test = Harness::new();
    let notes = Notes::default();
    let bank = start_with_notes(&test, "bank", Bank, &notes).await;
    test.start::<Wire>("w", &order(script)).await;
    let parked = parked_job(&bank).await;
    (test, parked, notes)
}

#[tokio::test]
async fn a_pivot_that_has_begun_is_rejected_by_a_resolve_but_not_by_a_discard() {
    let (test, pivot, notes) = parked_wire("unclear").await;
    let error = test
        .order("bank", Action::Discard(pivot.clone()))
        .await
        .unwrap_err();
    assert!(error.contains("pivot has begun"));
    assert!(matches!(test.status::<Wire>("w").await, Status::Running));

    let not_sent = Resolution::Rejected(Json(r#""the bank has no record of it""#.into()));
    test.order("bank", Action::Resolve(pivot, not_sent))
        .await
        .unwrap();
    let status = test.status::<Wire>("w").await;
    assert!(matches!(
        status,
        Status::Settled(Verdict::Aborted(Abort::Rejected(_)))
    ));
    assert_eq!(notes.all(), ["close"]);
}

#[tokio::test]
async fn no_command_rejects_a_step_past_the_pivot() {
    let (test, step, notes) = parked_wire("clear").await;
    for action in [
        Action::Discard(step.clone()),
        Action::Resolve(step, Resolution::Rejected(Json("null".into()))),
    ] {
        let error = test.order("bank", action).await.unwrap_err();
        assert!(error.contains("past the pivot"));
    }
    let abort = Action::Abort {
        kind: "wire".into(),
        id: "w".into(),
    };
    let result = test.order("bank", abort).await;
    assert!(result.is_err());
    assert!(matches!(test.status::<Wire>("w").await, Status::Running));
    assert!(notes.all().is_empty());
}
