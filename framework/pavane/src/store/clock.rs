//! Guards against a store's clock that jumps.
//!
//! A deadline that has passed, a timer that has fired and an expiry cannot be taken back. So when a
//! reading of the store's clock is far from what the time since the last reading allows, it is not
//! believed at first. During that probation, this process counts on from the last good reading.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Timestamp;
use tokio::time::Instant;

/// A smaller jump is believed at once. This is far more than a reading can spend on its way.
const TOLERANCE: Duration = Duration::from_secs(60);
/// The clocks of two machines that are merely badly set differ by less than this.
pub(crate) const FAR_AHEAD: Duration = Duration::from_secs(3600);
/// A larger jump is believed once it has lasted this long.
const PROBATION: Duration = Duration::from_secs(300);

/// What this process believes about the store's time.
#[derive(Default)]
pub(crate) struct Clock {
    /// `None` until the first reading, which is always believed.
    belief: Mutex<Option<Belief>>,
}

struct Belief {
    /// The last reading that was believed.
    time: Timestamp,
    /// When that reading was made.
    read_at: Instant,
    doubt: Option<Doubt>,
}

struct Doubt {
    since: Instant,
    /// How far the latest reading was ahead of the time that is believed. It is negative if the
    /// reading was behind.
    ahead_micros: i64,
    /// How near to the time that is believed a reading must come to end the doubt.
    tolerance: Duration,
}

impl Belief {
    /// The time to go by in place of `reading`, if that is not believed.
    fn overrule(&mut self, reading: Timestamp, now: Instant) -> Option<Timestamp> {
        let expected = self.time + (now - self.read_at);
        let ahead_micros = reading.micros() - expected.micros();
        let tolerance = match &self.doubt {
            Some(doubt) => doubt.tolerance,
            None => TOLERANCE,
        };
        if Duration::from_micros(ahead_micros.unsigned_abs()) <= tolerance {
            return None;
        }

        let doubt = self.doubt.get_or_insert_with(|| {
            tracing::warn!(
                "the store's clock says {reading} where {expected} was due, and is not believed yet"
            );
            Doubt {
                since: now,
                ahead_micros,
                tolerance,
            }
        });
        doubt.ahead_micros = ahead_micros;
        if now - doubt.since < PROBATION {
            return Some(expected);
        }

        tracing::warn!(
            "the store's clock has kept to its new time, {reading}, and is now believed"
        );
        None
    }
}

impl Clock {
    /// The time to go by, given a reading of the store's clock.
    pub fn check(&self, reading: Timestamp) -> Timestamp {
        let now = Instant::now();
        let mut belief = self.belief.lock();
        if let Some(belief) = belief.as_mut()
            && let Some(expected) = belief.overrule(reading, now)
        {
            return expected;
        }

        *belief = Some(Belief {
            time: reading,
            read_at: now,
            doubt: None,
        });
        reading
    }

    /// Puts the store's clock on probation, because it is ahead of another machine's by `by`. This
    /// is for a start, where there is no earlier reading to compare with.
    pub fn set_back(&self, by: Duration) {
        if let Some(belief) = self.belief.lock().as_mut() {
            belief.time = belief.time - by;
            belief.doubt = Some(Doubt {
                since: Instant::now(),
                ahead_micros: 0,
                // The time that is believed now comes from another machine's clock.
                tolerance: FAR_AHEAD,
            });
        }
    }

    /// What the store's clock says, if that is in doubt. `now` is the time that is believed.
    pub fn doubted(&self, now: Timestamp) -> Option<Timestamp> {
        let belief = self.belief.lock();
        let doubt = belief.as_ref()?.doubt.as_ref()?;
        Some(Timestamp::from_micros(now.micros() + doubt.ahead_micros))
    }

    /// Ends a probation early: the next reading is believed.
    pub fn believe(&self) {
        *self.belief.lock() = None;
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
