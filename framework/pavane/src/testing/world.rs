//! The simulated world's clock and dice, and the points at which a replica can crash.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::store::ANSWER_TIMEOUT;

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

/// One of the two servers that a replica needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Server {
    Store,
    Broker,
}

/// A while in which a replica cannot reach a server.
#[derive(Clone, Copy)]
pub(crate) struct Outage {
    pub server: Server,
    /// Requests hang until it is over, and are not refused.
    pub is_silent: bool,
    pub until: Instant,
}

pub(crate) struct World {
    began: Instant,
    beginning: Timestamp,
    pub random: Mutex<fastrand::Rng>,
    pub is_stormy: AtomicBool,
    /// The chance of each mishap at each point. Each seed has its own mix, with some left out.
    chances: [f64; 7],
    pub faults: AtomicU64,
    outages: Mutex<Vec<(Weak<Site>, Outage)>>,
}

impl World {
    pub fn new(seed: u64, beginning: Option<Timestamp>) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let chances = [0.004, 0.2, 0.0004, 0.02, 0.02, 0.1, 0.2].map(|most| {
            if random.u8(..4) == 0 {
                0.0
            } else {
                most * random.f64()
            }
        });
        let beginning = beginning.unwrap_or(Timestamp::from_micros(BEGINNING_MICROS));
        Arc::new(Self {
            began: Instant::now(),
            beginning,
            random: random.into(),
            is_stormy: false.into(),
            chances,
            faults: 0.into(),
            outages: Mutex::default(),
        })
    }

    /// The time, but for jumps and skews.
    pub fn elapsed(&self) -> Timestamp {
        self.beginning + self.began.elapsed()
    }

    pub fn is_stormy(&self) -> bool {
        self.is_stormy.load(Ordering::Relaxed)
    }

    pub fn count_fault(&self) {
        self.faults.fetch_add(1, Ordering::Relaxed);
    }

    /// In a storm, takes the time of a statement's way to a database and back. Now and then that is long.
    pub async fn round_trip(&self) {
        if self.is_stormy() && self.one_in(4) {
            sleep(self.up_to(Duration::from_millis(if self.one_in(4) { 100 } else { 3 }))).await;
        }
    }

    pub fn strikes(&self, mishap: Mishap) -> bool {
        let strikes = self.is_stormy() && self.random.lock().f64() < self.chances[mishap as usize];
        self.faults.fetch_add(strikes.into(), Ordering::Relaxed);
        strikes
    }

    pub fn below(&self, bound: u64) -> u64 {
        self.random.lock().u64(..bound.max(1))
    }

    pub fn one_in(&self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items = Vec::from_iter(items);
        let at = self.below(items.len() as u64) as usize;
        items.into_iter().nth(at)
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
    pub fn cut_off(self: &Arc<Self>, outage: Outage) {
        self.world
            .outages
            .lock()
            .push((Arc::downgrade(self), outage));
    }

    pub fn outage(&self, server: Server) -> Option<Outage> {
        let mut outages = self.world.outages.lock();
        outages.retain(|(_, outage)| Instant::now() < outage.until);
        let own = outages
            .iter()
            .find(|(site, outage)| std::ptr::eq(site.as_ptr(), self) && outage.server == server);
        own.map(|(_, outage)| *outage)
    }

    /// Sends a request, and tells whether it arrives.
    pub async fn reach(&self, server: Server) -> bool {
        self.pass().await;
        self.is_through(server).await
    }

    /// Waits for a silent connection, until it delivers late, breaks, or is given up on.
    pub async fn is_through(&self, server: Server) -> bool {
        let Some(outage) = self.outage(server) else {
            return true;
        };
        if !outage.is_silent {
            sleep(Duration::from_millis(100)).await;
            return false;
        }
        if outage.until > Instant::now() + ANSWER_TIMEOUT {
            sleep(ANSWER_TIMEOUT).await;
            return false;
        }
        sleep_until(outage.until).await;
        !self.killed.is_cancelled() && self.world.one_in(2)
    }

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
