//! A storm: the scenario's work and the faults run side by side, and then everything heals.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Harness;
use super::weather::Weather;

/// A storm blows out after this, so that the work in it can end whatever the dice say.
const LONGEST_STORM: Duration = Duration::from_secs(90);
/// Outlasts every lease, claim and ack wait, and gives the auditors time for a round.
pub(super) const HEALING: Duration = Duration::from_secs(25);
const LONGEST_WORK: Duration = Duration::from_secs(1800);
const MOST_SKEW: Duration = Duration::from_secs(1200);

impl Harness {
    /// Does the work while replicas crash and freeze, clocks are skewed, and messages are lost, doubled and reordered.
    /// The seed adds further faults, such as failovers, outages and losses of data. Then it lets everything heal.
    pub async fn storm<T>(&self, work: impl Future<Output = T>) -> T {
        let world = &self.cluster.world;
        self.quiet().await;
        for member in self.cluster.members() {
            let skew = if world.one_in(2) {
                world.up_to(MOST_SKEW)
            } else {
                Duration::ZERO
            };
            let skew_so_far = member.disk.shift.micros() - self.cluster.broker.shift.micros();
            member
                .disk
                .shift
                .add((skew.as_micros() as i64 - skew_so_far).max(0));
        }
        world.is_stormy.store(true, Ordering::Relaxed);
        let calm = CancellationToken::new();
        let work = async {
            let result = timeout(LONGEST_STORM + LONGEST_WORK, work).await;
            calm.cancel();
            result.unwrap_or_else(|_| {
                panic!("the work in the storm is not done {LONGEST_WORK:?} after it")
            })
        };
        let blow_out = async {
            let _ = timeout(LONGEST_STORM, calm.cancelled()).await;
            calm.cancel();
            world.is_stormy.store(false, Ordering::Relaxed);
        };
        let weather = Weather {
            harness: self,
            cluster: &self.cluster,
            world,
            calm: &calm,
        };
        // A debug build copies a future in each frame above it, and these would not fit a test's stack.
        let (result, (), ()) =
            tokio::join!(biased; Box::pin(work), blow_out, Box::pin(weather.blow()));
        sleep(HEALING).await;
        self.advance(Duration::from_secs(600)).await;
        result
    }
}
