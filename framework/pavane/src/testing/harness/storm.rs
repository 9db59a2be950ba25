//! What the scenario of a simulation is built from: a time of faults, random numbers, and
//! invariants.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Harness;
use crate::testing::checker;
use crate::testing::faults::FaultInjector;

/// Faults stop after this, so that the work can end however unlucky the seed is.
const MAX_FAULT_TIME: Duration = Duration::from_secs(90);
/// How long the work may go on after that.
const MAX_WORK_TIME: Duration = Duration::from_secs(1800);
/// This outlasts every lease, claim and wait for an acknowledgement, and gives the auditors time
/// for a round.
const RECOVERY_TIME: Duration = Duration::from_secs(25);
/// A jump that lets the retries fire which the faults have left behind.
const RETRY_TIME: Duration = Duration::from_secs(600);
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(1200);

impl Harness {
    /// Does the work while faults are injected, lets the services recover, and returns what the
    /// work returned.
    ///
    /// Replicas crash and freeze, clocks are skewed, and messages are lost, doubled and reordered.
    /// The seed of a [`Simulation`](crate::testing::Simulation) adds further faults, such as
    /// failovers, outages and losses of data. That type has an example. The faults stop when the
    /// work is done, or after 90 seconds.
    ///
    /// A replica can die at any moment of a storm. So call the services through [`Self::insist`],
    /// [`Self::cancel`] and [`Self::finish`], which ask again.
    ///
    /// # Panics
    ///
    /// If the work is still not done half an hour later. The message says what the unsettled sagas
    /// are waiting for.
    pub async fn storm<T>(&self, work: impl Future<Output = T>) -> T {
        let _fast_forward = self.cluster.pacer.fast_forward();
        self.quiet().await;
        self.skew_clocks();

        let environment = &self.cluster.environment;
        environment.enable_faults();
        let stop_faults = CancellationToken::new();
        let work = async {
            let result = self.within_time_limit(work).await;
            stop_faults.cancel();
            result
        };
        let end_of_faults = async {
            let _ = timeout(MAX_FAULT_TIME, stop_faults.cancelled()).await;
            stop_faults.cancel();
            environment.disable_faults();
        };
        let injector = FaultInjector::new(self, &stop_faults);

        // A debug build copies a future into each frame above it. Unboxed, these would not fit a
        // test's stack.
        let (result, (), ()) =
            tokio::join!(biased; Box::pin(work), end_of_faults, Box::pin(injector.run()));

        sleep(RECOVERY_TIME).await;
        self.advance(RETRY_TIME).await;
        result
    }

    async fn within_time_limit<T>(&self, work: impl Future<Output = T>) -> T {
        match timeout(MAX_FAULT_TIME + MAX_WORK_TIME, work).await {
            Ok(result) => result,
            Err(_) => {
                let sagas = Box::pin(checker::describe_unsettled(&self.cluster)).await;
                panic!("the work in the storm is not done {MAX_WORK_TIME:?} after it{sagas}");
            }
        }
    }

    /// Puts the clocks of about half of the stores ahead of the broker's. No clock is ever put
    /// back.
    fn skew_clocks(&self) {
        let environment = &self.cluster.environment;
        for service in self.cluster.services() {
            if !environment.one_in(2) {
                continue;
            }
            let skew = environment.up_to(MAX_CLOCK_SKEW).as_micros() as i64;
            let offset = &service.disk.clock_offset;
            let skew_so_far = offset.micros() - self.cluster.broker.clock_offset.micros();
            offset.add((skew - skew_so_far).max(0));
        }
    }

    /// A random number below `bound`, which comes from the simulation's seed.
    pub fn random(&self, bound: u64) -> u64 {
        self.cluster.environment.below(bound)
    }

    /// States one of your own invariants in a simulation. If it does not hold, `invariant` becomes
    /// one of the run's [violations](crate::testing::Report::violations), and the scenario goes on.
    ///
    /// Only a [`Simulation`](crate::testing::Simulation) reads these. In any other test, use
    /// `assert!`.
    pub fn require(&self, holds: bool, invariant: impl std::fmt::Display) {
        if !holds {
            self.broken_invariants.lock().push(invariant.to_string());
        }
    }
}
