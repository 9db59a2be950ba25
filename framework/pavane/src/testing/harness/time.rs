//! Waits until the services are idle, and moves time on.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Harness;

/// What has not happened after this long, with no jump in time, never will.
pub(super) const WAIT_LIMIT: Duration = Duration::from_secs(3600);
const MIN_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(250);

impl Harness {
    /// Runs until no service has anything to do now. What is due later, such as a retry, stays
    /// undone.
    ///
    /// # Panics
    ///
    /// If a service has stopped by itself, or is still busy after an hour of the harness's time.
    /// The message names the service, and says what it is doing.
    pub async fn quiet(&self) {
        self.wait_until_idle().await;
    }

    /// Jumps ahead in time, which takes no real time. Each timer, retry and deadline on the way
    /// fires in its turn.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// use std::time::Duration;
    ///
    /// use pavane::testing::{Fault, Phase};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// const DAY: Duration = Duration::from_secs(24 * 3600);
    ///
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    /// test.inject(Checkout::Charge, Phase::Forward, Fault::Delay(2 * DAY));
    /// test.start::<Checkout>("order-1", &Order { cents: 500 }).await;
    ///
    /// test.advance(DAY).await;
    /// assert!(test.events::<Paid>().is_empty());
    /// test.advance(2 * DAY).await;
    /// assert_eq!(test.events::<Paid>().len(), 1);
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// As [`Self::quiet`] does.
    pub async fn advance(&self, by: Duration) {
        let mut remaining = by;
        while !remaining.is_zero() {
            let step = self.wait_until_idle().await.min(remaining);
            self.cluster.pass_time(step).await;
            remaining -= step;
        }
        self.quiet().await;
    }

    /// Waits until nothing is going on, and returns how long it is until something falls due.
    pub(super) async fn wait_until_idle(&self) -> Duration {
        let began = Instant::now();
        loop {
            match self.cluster.idle_time().await {
                Ok(idle_time) => return idle_time,
                Err(busy) => {
                    self.back_off(began, || format!("the services are still busy: {busy}"))
                        .await;
                }
            }
        }
    }

    /// Sleeps between two looks at a condition, and longer the longer the wait has lasted. It
    /// panics if the run has failed, or with the `problem` once the wait has lasted too long.
    pub(super) async fn back_off(&self, began: Instant, problem: impl FnOnce() -> String) {
        let failures = self.cluster.failures();
        assert!(failures.is_empty(), "{}", failures.join("\n"));

        let waited = began.elapsed();
        assert!(waited < WAIT_LIMIT, "after {WAIT_LIMIT:?}, {}", problem());
        sleep((waited / 8).clamp(MIN_BACKOFF, MAX_BACKOFF)).await;
    }
}
