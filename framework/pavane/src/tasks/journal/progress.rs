//! Reports how far a store has caught up with its journal.
//!
//! The reports are `tracing` events, so the program decides whether and how they are shown.

use std::time::Duration;

use tokio::time::Instant;

/// The least time between two reports. A catch-up that is quicker than this makes none.
const INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Progress<'a> {
    service: &'a str,
    /// How many journal messages there are to read.
    total: u64,
    last_report: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(service: &'a str, total: u64) -> Self {
        Self {
            service,
            total,
            last_report: Instant::now(),
        }
    }

    /// Notes that `done` of the messages have been applied.
    pub fn report(&mut self, done: u64) {
        if self.last_report.elapsed() < INTERVAL {
            return;
        }
        self.last_report = Instant::now();
        let percent = done.saturating_mul(100) / self.total.max(1);
        tracing::info!(
            service = %self.service,
            done,
            total = self.total,
            "the store has applied {percent}% of the journal messages that it lacked"
        );
    }
}
