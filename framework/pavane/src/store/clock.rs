//! Guards against a store's clock that jumps.
//!
//! Deadlines, timers and expiries cannot be taken back. So a reading that is far from what the time since the last one
//! allows is not believed at first, and this process counts on from the last good reading.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::time::Instant;

/// A smaller step is believed at once. It is far more than a reading can spend on its way.
const TOLERANCE: Duration = Duration::from_secs(60);
/// Two machines' clocks that are merely badly set differ by less.
pub(crate) const FAR_AHEAD: Duration = Duration::from_secs(3600);
/// A larger step is believed once it has lasted this long.
const PROBATION: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Clock {
    state: Mutex<Option<State>>,
}

struct State {
    /// The last reading that was believed, and when it was made.
    believed: Timestamp,
    believed_at: Instant,
    doubt: Option<Doubt>,
}

struct Doubt {
    since: Instant,
    /// How far the latest reading was ahead of the time that is believed. It is negative if behind.
    ahead_micros: i64,
    /// Whether an earlier reading of the same clock is what speaks against it.
    has_jumped: bool,
}

impl Clock {
    /// The time to go by, given a reading of the store's clock.
    pub fn check(&self, reading: Timestamp) -> Timestamp {
        let now = Instant::now();
        let mut state = self.state.lock();
        if let Some(state) = state.as_mut() {
            let expected = state.believed + (now - state.believed_at);
            let ahead_micros = reading.micros() - expected.micros();
            // After `set_back`, the time that is expected comes from another machine's clock.
            let is_borrowed = state.doubt.as_ref().is_some_and(|doubt| !doubt.has_jumped);
            let tolerance = if is_borrowed { FAR_AHEAD } else { TOLERANCE };
            if Duration::from_micros(ahead_micros.unsigned_abs()) > tolerance {
                let doubt = state.doubt.get_or_insert_with(|| {
                    tracing::warn!(
                        "the store's clock says {reading} where {expected} was due, and is not believed yet"
                    );
                    Doubt { since: now, ahead_micros, has_jumped: true }
                });
                doubt.ahead_micros = ahead_micros;
                if now - doubt.since < PROBATION {
                    return expected;
                }
                tracing::warn!(
                    "the store's clock has kept to its new time, {reading}, and is now believed"
                );
            }
        }
        *state = Some(State {
            believed: reading,
            believed_at: now,
            doubt: None,
        });
        reading
    }

    /// At a start there is no earlier reading. This puts a clock that is far ahead of another on probation.
    pub fn set_back(&self, by: Duration) {
        if let Some(state) = &mut *self.state.lock() {
            state.believed = state.believed - by;
            state.doubt = Some(Doubt {
                since: Instant::now(),
                ahead_micros: 0,
                has_jumped: false,
            });
        }
    }

    /// What the store's clock says, if that is in doubt and `now` is the time that is believed.
    pub fn doubted(&self, now: Timestamp) -> Option<Timestamp> {
        let ahead_micros = self.state.lock().as_ref()?.doubt.as_ref()?.ahead_micros;
        Some(Timestamp::from_micros(now.micros() + ahead_micros))
    }

    /// Ends a probation early.
    pub fn believe(&self) {
        *self.state.lock() = None;
    }
}

/// How far a test has moved a store's clock on. Outside tests it is always zero.
#[derive(Default)]
pub(crate) struct ClockOffset(AtomicI64);

impl ClockOffset {
    pub fn apply(&self, time: Timestamp) -> Timestamp {
        Timestamp::from_micros(time.micros().saturating_add(self.micros()))
    }

    pub fn micros(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    #[cfg(feature = "testing")]
    pub fn add(&self, micros: i64) {
        self.0.fetch_add(micros, Ordering::Relaxed);
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use tokio::time::advance;

    use super::*;

    const DAY: u64 = 86_400;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(100 * DAY + seconds)
    }

    fn started() -> Clock {
        let clock = Clock::default();
        clock.check(at(0));
        clock
    }

    #[tokio::test(start_paused = true)]
    async fn a_brief_jump_is_never_seen() {
        let clock = started();
        advance(Duration::from_secs(5)).await;
        assert_eq!(clock.check(at(10 * DAY)), at(5));
        advance(Duration::from_secs(5)).await;
        assert_eq!(clock.check(at(11)), at(11));
        assert_eq!(clock.doubted(at(11)), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lasting_jump_is_believed_in_the_end() {
        let clock = started();
        assert_eq!(clock.check(at(DAY)), at(0));
        assert_eq!(clock.doubted(at(0)), Some(at(DAY)));
        advance(PROBATION).await;
        assert_eq!(clock.check(at(DAY + 300)), at(DAY + 300));
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_that_started_during_a_jump_rejoins_the_stores_clock_when_it_is_over() {
        let clock = Clock::default();
        clock.check(at(DAY + 600));
        // The broker's clock is ten minutes behind the store's usual time.
        clock.set_back(Duration::from_secs(DAY + 600));
        assert_eq!(clock.check(at(600)), at(600));
    }

    #[tokio::test(start_paused = true)]
    async fn one_wrong_broker_cannot_hold_a_new_process_back_for_long() {
        let clock = started();
        clock.set_back(Duration::from_secs(DAY));
        assert_eq!(clock.check(at(0)), at(0) - Duration::from_secs(DAY));
        advance(PROBATION).await;
        assert_eq!(clock.check(at(300)), at(300));
    }
}
