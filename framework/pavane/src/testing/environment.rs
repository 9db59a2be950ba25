//! The clock and the random numbers of one run, and whether faults are being injected at present.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::time::{Instant, sleep};

/// Virtual time starts on 2030-01-01.
const VIRTUAL_START_MICROS: i64 = 1_893_456_000_000_000;

/// A fault that can happen to any single request or delivery. Each seed gives each of them a
/// probability.
#[derive(Clone, Copy, Debug)]
pub(super) enum RandomFault {
    Crash,
    Delay,
    /// A delay that can be longer than any lease or claim.
    Freeze,
    CommitFails,
    AnswerLost,
    Duplicate,
    Reorder,
}

impl RandomFault {
    /// In the order of their declaration, so that a fault's number is its index.
    const ALL: [Self; 7] = [
        Self::Crash,
        Self::Delay,
        Self::Freeze,
        Self::CommitFails,
        Self::AnswerLost,
        Self::Duplicate,
        Self::Reorder,
    ];

    fn max_probability(self) -> f64 {
        match self {
            Self::Crash => 0.004,
            Self::Freeze => 0.0004,
            Self::CommitFails | Self::AnswerLost => 0.02,
            Self::Duplicate => 0.1,
            Self::Delay | Self::Reorder => 0.2,
        }
    }
}

/// The only source of time and randomness for the simulated broker, stores and faults.
pub(super) struct Environment {
    start_instant: Instant,
    start_time: Timestamp,
    random: Mutex<fastrand::Rng>,
    /// The probability of each [`RandomFault`] at each point where it can happen.
    probabilities: [f64; RandomFault::ALL.len()],
    faults_enabled: AtomicBool,
    faults_injected: AtomicU64,
}

impl Environment {
    /// An environment whose clock starts at a fixed date, so that the seed fixes every time and id.
    pub fn new(seed: u64) -> Arc<Self> {
        Self::starting_at(seed, Timestamp::from_micros(VIRTUAL_START_MICROS))
    }

    /// An environment whose clock starts at the present, as that of a real database does.
    pub fn at_present(seed: u64) -> Arc<Self> {
        Self::starting_at(seed, std::time::SystemTime::now().into())
    }

    fn starting_at(seed: u64, start_time: Timestamp) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);

        // Each seed leaves some faults out, because a frequent fault can hide the bugs that a rare
        // one would show.
        let mut probabilities = [0.0; RandomFault::ALL.len()];
        for fault in RandomFault::ALL {
            let is_left_out = random.u8(..4) == 0;
            if !is_left_out {
                probabilities[fault as usize] = fault.max_probability() * random.f64();
            }
        }

        Arc::new(Self {
            start_instant: Instant::now(),
            start_time,
            random: Mutex::new(random),
            probabilities,
            faults_enabled: AtomicBool::new(false),
            faults_injected: AtomicU64::new(0),
        })
    }

    /// The time before any jump or skew. The broker and each store add an offset of their own.
    pub fn now(&self) -> Timestamp {
        self.start_time + self.start_instant.elapsed()
    }

    /// Whether a [storm](super::Harness::storm) is on.
    pub fn faults_enabled(&self) -> bool {
        self.faults_enabled.load(Ordering::Relaxed)
    }

    pub fn enable_faults(&self) {
        self.faults_enabled.store(true, Ordering::Relaxed);
    }

    pub fn disable_faults(&self) {
        self.faults_enabled.store(false, Ordering::Relaxed);
    }

    pub fn count_fault(&self) {
        self.faults_injected.fetch_add(1, Ordering::Relaxed);
    }

    pub fn faults_injected(&self) -> u64 {
        self.faults_injected.load(Ordering::Relaxed)
    }

    /// Decides whether this fault happens now, and counts it if so.
    pub fn should_inject(&self, fault: RandomFault) -> bool {
        if !self.faults_enabled() {
            return false;
        }
        let happens = self.random.lock().f64() < self.probabilities[fault as usize];
        if happens {
            self.count_fault();
        }
        happens
    }

    /// While faults are enabled, a statement may take time to reach its database and come back. Now
    /// and then it takes long.
    pub async fn round_trip(&self) {
        if self.faults_enabled() && self.one_in(4) {
            let max_millis = if self.one_in(4) { 100 } else { 3 };
            sleep(self.up_to(Duration::from_millis(max_millis))).await;
        }
    }

    /// A random number below `bound`, or 0 if the bound is 0.
    pub fn below(&self, bound: u64) -> u64 {
        self.random.lock().u64(..bound.max(1))
    }

    /// Is true once in `count` times.
    pub fn one_in(&self, count: u64) -> bool {
        self.below(count) == 0
    }

    /// One of the items at random, if there are any.
    pub fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<T> = items.into_iter().collect();
        let index = self.below(items.len() as u64) as usize;
        items.into_iter().nth(index)
    }

    /// A random duration from one millisecond to `max`.
    pub fn up_to(&self, max: Duration) -> Duration {
        Duration::from_millis(1 + self.below(max.as_millis() as u64))
    }
}
