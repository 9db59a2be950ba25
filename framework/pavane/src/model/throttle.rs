//! Keeps a problem that lasts from filling the log.

use std::time::Duration;

use tokio::time::Instant;

/// Lets a message through at most once in each period.
#[derive(Default)]
pub(crate) struct LogThrottle {
    last_logged: Option<Instant>,
}

impl LogThrottle {
    /// Whether the message should be logged now. If so, it counts as logged.
    pub fn allows(&mut self, period: Duration) -> bool {
        if self.last_logged.is_some_and(|last| last.elapsed() < period) {
            return false;
        }
        self.last_logged = Some(Instant::now());
        true
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_message_that_is_held_back_does_not_start_a_new_period() {
        let period = Duration::from_secs(10);
        let mut throttle = LogThrottle::default();

        assert!(throttle.allows(period));
        tokio::time::advance(period / 2).await;
        assert!(!throttle.allows(period));
        tokio::time::advance(period / 2).await;
        assert!(throttle.allows(period));
    }
}
