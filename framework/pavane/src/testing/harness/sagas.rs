//! Starts sagas and follows them to their end, while no storm is on.

use std::time::Duration;

use super::Harness;
use crate::testing::checker;
use crate::{Saga, Status, Verdict};

/// How far [`Harness::settled`] moves the clock before it gives up on a saga.
const SETTLE_LIMIT: Duration = Duration::from_secs(400 * 24 * 3600);

impl Harness {
    /// Starts a saga, moves time on through its retries and deadlines, and returns its verdict once
    /// it is settled.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    ///
    /// let verdict = test.run::<Checkout>("order-1", &Order { cents: 5000 }).await;
    /// assert!(!verdict.is_committed());
    /// assert_eq!(test.events::<Declined>().len(), 1);
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the saga cannot [start](Self::start), or does not [settle](Self::settled).
    pub async fn run<S: Saga>(&self, id: &str, request: &S::Request) -> Verdict<S> {
        self.start::<S>(id, request).await;
        self.settled(id).await
    }

    /// Starts a saga at its owner, and runs until all is [quiet](Self::quiet). Time does not jump,
    /// so a saga that waits for a retry or for a `finish` is still open afterwards.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::Status;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    ///
    /// test.start::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// let status = test.status::<Checkout>("order-1").await;
    /// assert!(matches!(status, Status::Running));
    ///
    /// // The saga goes on once there is a bank.
    /// test.service("bank", |service| service.handle(Bank)).await;
    /// assert!(test.settled::<Checkout>("order-1").await.is_committed());
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If no running service serves the saga's first step, or if the owner refuses the start. It
    /// refuses an id that is in use for another request, for instance.
    pub async fn start<S: Saga>(&self, id: &str, request: &S::Request) {
        let owner = self.owner_of::<S>().await.handle;
        if let Err(error) = owner.start::<S>(id, request).await {
            panic!("{id} did not start: {error}");
        }
        self.quiet().await;
    }

    /// Where a saga stands now. [`Self::start`] has an example.
    ///
    /// # Panics
    ///
    /// If the saga's owner is not running, or knows no saga of this id.
    pub async fn status<S: Saga>(&self, id: &str) -> Status<S> {
        let owner = self.owner_of::<S>().await.handle;
        match owner.status(id).await {
            Ok(Some(status)) => status,
            Ok(None) => panic!("there is no {} {id:?}", S::KIND),
            Err(error) => panic!(
                "the status of the {} {id:?} cannot be read: {error}",
                S::KIND
            ),
        }
    }

    /// Moves time on, through retries and deadlines, until the saga is settled, and returns its
    /// verdict.
    ///
    /// # Panics
    ///
    /// If the saga is not settled after 400 days. The message names each step that the saga waits
    /// for, and says why the step does not go on: no service serves it, its service is stopped, it
    /// is parked or keeps failing, or it waits for a `finish` or a child saga.
    pub async fn settled<S: Saga>(&self, id: &str) -> Verdict<S> {
        let mut remaining = SETTLE_LIMIT;
        loop {
            let idle_time = self.wait_until_idle().await;
            if let Status::Settled(verdict) = self.status::<S>(id).await {
                return verdict;
            }
            if idle_time > remaining {
                self.fail_as_unsettled::<S>(id).await;
            }
            remaining -= idle_time;
            self.cluster.pass_time(idle_time).await;
        }
    }

    /// Panics, and says what the saga is waiting for.
    pub(super) async fn fail_as_unsettled<S: Saga>(&self, id: &str) -> ! {
        let reason = Box::pin(checker::why_unsettled(&self.cluster, S::KIND, id)).await;
        panic!("the {} {id:?} does not settle: {reason}", S::KIND);
    }
}
