//! An outside call that is under way keeps its result when its timer is cancelled.

use std::time::Duration;

use tokio::time::sleep;

use crate::events;
use crate::fixtures::*;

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
        // This is long enough for the call's claim to be renewed.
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
    let test = Harness::new();
    let notes = Notes::default();
    let billing = start_with_notes(&test, "billing", Billing, &notes).await;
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
    assert_eq!(count(&billing, "booked").await, 1);
    assert_eq!(notes.all().len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_call_whose_timer_is_cancelled_is_parked_if_it_fails() -> Result<()> {
    let (_test, billing, notes) = cancelled_during_the_call("fail").await?;
    assert_eq!(billing.parked(9).await?.len(), 1);
    assert_eq!(notes.all().len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_call_that_was_parked_stays_parked_when_its_timer_is_cancelled() -> Result<()> {
    let (_test, billing, _) = cancelled_during_the_call("fail at once").await?;
    let parked = billing.parked(9).await?;
    assert!(parked[0].error.contains("may have had its effect"));
    Ok(())
}
