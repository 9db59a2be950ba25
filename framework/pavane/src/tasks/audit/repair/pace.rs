//! Decides when a repair may take its next step, so that live events keep flowing beside it.

use std::time::Duration;

use tokio::time::Instant;

use crate::tasks::audit::ROUND_INTERVAL;

/// Repairs slow down when the stream takes more messages than this in a second, from all services
/// together.
const STREAM_RATE: f64 = 5000.0;
/// A repair rests for this many times as long as it has worked.
const REST_FACTOR: u32 = 2;
/// However busy the stream is, a repair takes a step this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A consumer with more events waiting than this is not keeping up.
const BUSY_BACKLOG: u64 = 1024;

/// The time of a repair's next step. It is told the time, and reads no clock.
pub(super) struct Pace {
    next_step_at: Instant,
    /// The stream's last sequence at the latest round.
    stream_last: u64,
    /// The backlog of the service's own consumer at the latest round.
    backlog: u64,
    /// The stream's last sequence after the latest step of this repair that published.
    published_to: Option<u64>,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            next_step_at: now,
            stream_last: 0,
            backlog: 0,
            published_to: None,
        }
    }

    pub fn next_step_at(&self) -> Instant {
        self.next_step_at
    }

    pub fn note_round(&mut self, stream_last: u64, backlog: u64) {
        self.stream_last = stream_last;
        self.backlog = backlog;
    }

    pub fn begin_step(&mut self, now: Instant) {
        self.next_step_at = now;
    }

    /// The step has published `count` events, up to the sequence `published_to`. The more that the
    /// stream has taken from all services since the step before, the later the next one comes.
    pub fn note_published(&mut self, count: usize, published_to: u64) {
        let before = self.published_to.unwrap_or(self.stream_last);
        self.published_to = Some(published_to);

        let growth = published_to.saturating_sub(before).max(count as u64);
        self.next_step_at += Duration::from_secs_f64(growth as f64 / STREAM_RATE);
        if self.backlog > BUSY_BACKLOG {
            self.next_step_at += ROUND_INTERVAL;
        }
    }

    pub fn end_step(&mut self, began: Instant, now: Instant) {
        let rested = now + REST_FACTOR * (now - began);
        self.next_step_at = self.next_step_at.max(rested).min(now + LONGEST_PAUSE);
    }

    pub fn end_repair(&mut self) {
        self.published_to = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The pause after a step that takes the time `work`, while the stream grows by `growth`
    /// messages.
    fn pause_after(work: Duration, growth: u64, backlog: u64) -> Duration {
        let began = Instant::now();
        let mut pace = Pace::new(began);
        pace.note_round(100, backlog);
        pace.begin_step(began);
        pace.note_published(1, 100 + growth);
        pace.end_step(began, began + work);
        pace.next_step_at() - (began + work)
    }

    #[test]
    fn a_repair_rests_twice_as_long_as_it_has_worked() {
        assert_eq!(pause_after(SECOND, 1, 0), 2 * SECOND);
    }

    #[test]
    fn what_other_services_publish_slows_a_repair_down() {
        assert_eq!(pause_after(Duration::ZERO, 15_000, 0), 3 * SECOND);
    }

    #[test]
    fn a_consumer_that_falls_behind_slows_a_repair_down() {
        assert_eq!(pause_after(Duration::ZERO, 5000, BUSY_BACKLOG), SECOND);
        assert_eq!(
            pause_after(Duration::ZERO, 5000, BUSY_BACKLOG + 1),
            2 * SECOND
        );
    }

    #[test]
    fn a_repair_never_stops() {
        assert_eq!(pause_after(60 * SECOND, 1_000_000, u64::MAX), LONGEST_PAUSE);
    }
}
