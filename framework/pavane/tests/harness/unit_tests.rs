//! Handlers that are called as ordinary methods, with a `Call` and a `Context` made for the test.

use std::time::{Duration, SystemTime};

use pavane::TimerChange;
use pavane::prelude::*;
use pavane::testing::Harness;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("loans.asked")]
pub struct Asked;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("loans.granted")]
pub struct Granted;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("loans.refused")]
pub struct Refused;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("loans.due")]
pub struct Due;

#[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
#[event("loans.reminded")]
pub struct Reminded {
    loan: String,
}

#[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("balance")]
struct Balance(u64);

saga! {
    Loan {
        Grant: Asked => Granted | Refused;
    }
}

const TERM: Duration = Duration::from_secs(600);

struct Lender;

#[pavane::handlers]
impl Lender {
    #[step(Loan::Grant, compensate = withdraw)]
    fn grant(&self, cx: &mut Context) -> Outcome<Granted, Refused> {
        cx.schedule(cx.saga_id(), TERM, &Due);
        cx.update(cx.saga_id(), |balance: &mut One<Balance>| {
            balance.or_default().0 += 5
        });
        cx.update(cx.saga_id(), |balance: &mut One<Balance>| {
            balance.or_default().0 *= 2
        });
        Ok(Granted)
    }

    fn withdraw(&self, cx: &mut Context) {
        cx.unschedule::<Due>(cx.saga_id());
    }

    #[on(timer)]
    fn remind(&self, _due: &Due, cx: &mut Context) -> Result<()> {
        let loan = cx.key()?.to_owned();
        cx.send(cx.key()?, &Reminded { loan });
        Ok(())
    }
}

fn in_loan(id: &str) -> Call {
    Call::for_test().in_saga::<Loan>(id)
}

#[tokio::test]
async fn a_timer_and_an_update_can_be_keyed_by_the_contexts_own_saga_id() -> Result<()> {
    let harness = Harness::new();
    let lender = harness
        .service("lender", |service| service.handle(Lender))
        .await;

    harness.run::<Loan>("loan-1", &Asked).await;
    harness.advance(TERM * 2).await;

    let loan = "loan-1".into();
    assert_eq!(harness.events::<Reminded>(), [Reminded { loan }]);
    assert_eq!(lender.get::<Balance>("loan-1").await?.unwrap().value.0, 10);
    Ok(())
}

#[test]
fn the_last_change_of_a_timer_is_seen() {
    let mut cx = Context::new(in_loan("loan-1"));

    assert_eq!(Lender.grant(&mut cx).unwrap(), Granted);
    let set = TimerChange::Set {
        after: TERM,
        event: Due,
    };
    assert_eq!(cx.inspect().timer::<Due>("loan-1"), set);
    assert_eq!(cx.inspect().timer::<Due>("loan-2"), TimerChange::Untouched);

    Lender.withdraw(&mut cx);
    assert_eq!(cx.inspect().timer::<Due>("loan-1"), TimerChange::Cancelled);
}

#[test]
fn updates_are_applied_in_order_and_only_to_their_own_key() -> Result<()> {
    let mut cx = Context::new(in_loan("loan-1"));
    Lender.grant(&mut cx).unwrap();

    let mut own = One::new("loan-1", Some(Balance(1)));
    let mut other = One::new("loan-2", Some(Balance(1)));
    cx.inspect().apply_updates(&mut own)?;
    cx.inspect().apply_updates(&mut other)?;

    assert_eq!(*own, Some(Balance(12)));
    assert_eq!(*other, Some(Balance(1)));
    Ok(())
}

#[test]
fn a_sent_event_is_told_from_an_emitted_one() -> Result<()> {
    let mut cx = Context::new(Call::for_test().addressed_to("loan-1"));

    Lender.remind(&Due, &mut cx)?;

    let loan = "loan-1".into();
    assert_eq!(cx.inspect().sent::<Reminded>("loan-1"), [Reminded { loan }]);
    assert_eq!(cx.inspect().emitted::<Reminded>(), []);
    cx.inspect().check()
}

#[test]
fn what_a_service_would_refuse_is_reported() {
    // Outside a saga, the saga's id is empty, which no key may be.
    let mut cx = Context::new(Call::for_test());
    Lender.grant(&mut cx).unwrap();

    assert!(cx.inspect().check().unwrap_err().is_fatal());
    assert_eq!(cx.inspect().timer::<Due>(""), TimerChange::Untouched);
}

#[test]
fn a_compensations_call_has_its_cause_and_the_forward_key() {
    let now = SystemTime::UNIX_EPOCH + TERM;
    let forward = in_loan("loan-1");
    let compensation = forward.clone().after_rejection(&Refused).at(now);

    assert!(matches!(
        compensation.aborted_by::<Loan>(),
        Some(Abort::Rejected(LoanRejection::Refused(Refused)))
    ));
    assert_eq!(compensation.now(), now);
    assert_eq!(compensation.forward_key(), forward.idempotency_key());
    assert_ne!(compensation.idempotency_key(), forward.idempotency_key());
    assert_ne!(
        in_loan("loan-2").idempotency_key(),
        forward.idempotency_key()
    );
}
