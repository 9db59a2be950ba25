//! A replica's only source of randomness, so that a seed fixes a simulated run.

use parking_lot::Mutex;

/// Gives the random parts of ids and claim tokens, and the jitter of retries.
pub(crate) struct Random(Mutex<fastrand::Rng>);

impl Random {
    pub fn with_seed(seed: u64) -> Self {
        Self(Mutex::new(fastrand::Rng::with_seed(seed)))
    }

    pub fn u32(&self) -> u32 {
        self.0.lock().u32(..)
    }

    pub fn u64(&self) -> u64 {
        self.0.lock().u64(..)
    }

    /// A number from 0 to 1.
    pub fn jitter(&self) -> f64 {
        self.0.lock().f64()
    }
}
