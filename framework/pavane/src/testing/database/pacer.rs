//! Drives the clock of a simulation that uses real databases.
//!
//! Tokio's paused clock normally jumps to the next timer whenever every task waits. With a real
//! database, that would time out each request while its answer is on the way. The real clock would
//! do, but faults last for many seconds. So the pacer moves the paused clock itself: at real speed
//! while a database is at work, and faster while none is.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// The clock is moved once in this much real time.
const TICK: Duration = Duration::from_millis(1);
/// How much further a tick moves the clock while no database is at work. There is a bound because
/// the pacer cannot see the scenario's own queries, which must still have time to finish.
const SKIP: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(in crate::testing) struct Pacer {
    requests_in_flight: AtomicUsize,
    fast_forwards: AtomicUsize,
    skipped_micros: AtomicI64,
}

/// Keeps the clock at real speed until it is dropped.
pub(in crate::testing) struct RequestInFlight(Arc<Pacer>);

/// Lets the clock skip idle time until it is dropped.
pub(in crate::testing) struct FastForward(Arc<Pacer>);

impl Pacer {
    /// Moves the runtime's paused clock, for as long as the runtime lasts.
    pub async fn run(self: Arc<Self>) {
        let mut last_tick = Instant::now();
        loop {
            // Tokio does not move a paused clock by itself while a blocking task runs.
            let _ = tokio::task::spawn_blocking(|| std::thread::sleep(TICK)).await;

            let now = Instant::now();
            let mut step = now - last_tick;
            last_tick = now;
            if self.may_skip() {
                step += SKIP;
                self.skipped_micros
                    .fetch_add(SKIP.as_micros() as i64, Ordering::Relaxed);
            }
            tokio::time::advance(step).await;
        }
    }

    fn may_skip(&self) -> bool {
        self.fast_forwards.load(Ordering::Relaxed) > 0
            && self.requests_in_flight.load(Ordering::Relaxed) == 0
    }

    /// How far the simulated clock has got ahead of the real one.
    pub fn skipped_micros(&self) -> i64 {
        self.skipped_micros.load(Ordering::Relaxed)
    }

    pub fn begin_request(self: &Arc<Self>) -> RequestInFlight {
        self.requests_in_flight.fetch_add(1, Ordering::Relaxed);
        RequestInFlight(self.clone())
    }

    /// Only the simulator's own waits are sped up. Elsewhere the scenario sets up and checks its
    /// tables in real time.
    pub fn fast_forward(self: &Arc<Self>) -> FastForward {
        self.fast_forwards.fetch_add(1, Ordering::Relaxed);
        FastForward(self.clone())
    }
}

impl Drop for RequestInFlight {
    fn drop(&mut self) {
        self.0.requests_in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for FastForward {
    fn drop(&mut self) {
        self.0.fast_forwards.fetch_sub(1, Ordering::Relaxed);
    }
}
