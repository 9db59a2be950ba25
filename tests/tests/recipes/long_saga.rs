//! A saga that lasts for weeks, and is moved on by a timer.

use std::time::Duration;

use pavane::Token;
use pavane::prelude::*;

#[derive(Event, Serialize, Deserialize)]
#[event("trials.requested")]
pub struct SignUp {
    customer: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("trials.expired")]
pub struct TrialExpired {}

#[derive(Event, Serialize, Deserialize)]
#[event("billing.charged")]
pub struct Charged {}

saga! {
    pub Subscription(deadline = "40days") {
        Trial:  SignUp       => TrialExpired;
        Charge: TrialExpired => Charged;
    }
}

const TRIAL: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Event, Serialize, Deserialize)]
#[event("trials.time_is_up")]
struct TimeIsUp {
    token: Token,
}

struct Trials;

#[pavane::handlers]
impl Trials {
    #[step(Subscription::Trial, compensate = stop_timer)]
    fn begin(&self, cx: &mut Context) -> Deferred<TrialExpired> {
        let timer = TimeIsUp { token: cx.token() };
        cx.schedule(cx.saga_id(), TRIAL, &timer);
        wait()
    }

    #[on(timer)]
    fn expire(&self, timer: &TimeIsUp, cx: &mut Context) {
        cx.finish(Subscription::Trial, timer.token, Ok(TrialExpired {}));
    }

    fn stop_timer(&self, cx: &mut Context) {
        cx.unschedule::<TimeIsUp>(cx.saga_id());
    }
}

mod tests {
    use pavane::testing::Harness;

    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    async fn sign_up(test: &Harness) {
        test.service("trials", |service| service.handle(Trials))
            .await;
        test.stub(Subscription::Charge, |_| Ok(Charged {})).await;
        let request = SignUp {
            customer: "customer-1".into(),
        };
        test.start::<Subscription>("s-1", &request).await;
    }

    #[tokio::test]
    async fn the_customer_is_charged_once_after_thirty_days_and_a_crash() {
        let test = Harness::new();
        sign_up(&test).await;

        test.advance(15 * DAY).await;
        test.crash("trials").await;
        test.advance(14 * DAY).await;
        assert!(test.events::<Charged>().is_empty());

        test.advance(2 * DAY).await;
        assert_eq!(test.events::<Charged>().len(), 1);
        assert!(test.settled::<Subscription>("s-1").await.is_committed());
    }

    #[tokio::test]
    async fn a_cancelled_trial_charges_nothing_and_parks_nothing() -> Result<()> {
        let test = Harness::new();
        sign_up(&test).await;
        test.advance(25 * DAY).await;

        test.cancel::<Subscription>("s-1").await;
        assert!(!test.settled::<Subscription>("s-1").await.is_committed());
        test.advance(6 * DAY).await;

        assert!(test.events::<Charged>().is_empty());
        assert!(test.replica("trials").await.parked(10).await?.is_empty());
        Ok(())
    }
}
