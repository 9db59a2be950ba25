//! The simulated world's clock and dice, and the points at which a replica can crash.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// 2030-01-01.
const BEGINNING_MICROS: i64 = 1_893_456_000_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mishap {
    Crash,
    Delay,
    /// A delay longer than any lease or claim.
    Freeze,
    CommitFails,
    AnswerLost,
    Duplicate,
    Reorder,
}

pub(crate) struct World {
    began: Instant,
    beginning: Timestamp,
    pub random: Mutex<fastrand::Rng>,
    pub is_stormy: AtomicBool,
    /// The chance of each mishap at each point. Each seed has its own mix, with some left out.
    chances: [f64; 7],
    pub faults: AtomicU64,
}

impl World {
    pub fn new(seed: u64, beginning: Option<Timestamp>) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let chances = [0.004, 0.2, 0.0004, 0.02, 0.02, 0.1, 0.2]
            .map(|most| if random.u8(..4) == 0 { 0.0 } else { most * random.f64() });
        let beginning = beginning.unwrap_or(Timestamp::from_micros(BEGINNING_MICROS));
        Arc::new(Self {
            began: Instant::now(),
            beginning,
            random: random.into(),
            is_stormy: false.into(),
            chances,
            faults: 0.into(),
        })
    }

    /// The time, but for jumps and skews.
    pub fn elapsed(&self) -> Timestamp {
        self.beginning + self.began.elapsed()
    }

    pub fn strikes(&self, mishap: Mishap) -> bool {
        let strikes =
            self.is_stormy.load(Ordering::Relaxed) && self.random.lock().f64() < self.chances[mishap as usize];
        self.faults.fetch_add(strikes.into(), Ordering::Relaxed);
        strikes
    }

    pub fn below(&self, bound: u64) -> u64 {
        self.random.lock().u64(..bound.max(1))
    }

    pub fn up_to(&self, most: Duration) -> Duration {
        Duration::from_millis(1 + self.below(most.as_millis() as u64))
    }
}

/// One life of one replica.
pub(crate) struct Site {
    pub world: Arc<World>,
    pub killed: CancellationToken,
}

impl Site {
    /// Lies before and after each commit, publish, delivery and ack. A dead replica gets no further.
    pub async fn pass(&self) {
        if self.world.strikes(Mishap::Crash) {
            self.killed.cancel();
        } else if self.world.strikes(Mishap::Freeze) {
            sleep(self.world.up_to(Duration::from_secs(15))).await;
        } else if self.world.strikes(Mishap::Delay) {
            sleep(self.world.up_to(Duration::from_millis(20))).await;
        }
        if self.killed.is_cancelled() {
            std::future::pending().await
        }
    }
}
