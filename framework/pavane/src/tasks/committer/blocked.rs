//! Inputs that wait for a record that someone else has locked, such as a caller in an open transaction.
//!
//! They are set aside and tried again now and then, so that they hold up no other input.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::Request;

const PAUSE: Duration = Duration::from_millis(50);
/// A lock that is held for this long is no other turn's.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);
/// How long turns keep from waiting for locks after one has met such a lock.
const HURRIED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Blocked {
    /// Each with the time when it was first tried.
    requests: VecDeque<(Request, Instant)>,
    last_try: Option<Instant>,
    hurried_until: Option<Instant>,
}

impl Blocked {
    pub fn note_long_wait(&mut self) {
        self.hurried_until = Some(Instant::now() + HURRIED_FOR);
    }

    /// Whether turns should give up on a lock at once.
    pub fn is_hurried(&self) -> bool {
        self.hurried_until
            .is_some_and(|until| Instant::now() < until)
    }

    pub fn add(&mut self, request: Request, since: Instant) {
        if since.elapsed() >= LONG_WAIT {
            self.note_long_wait();
        }
        if self.requests.is_empty() {
            self.pause();
        }
        self.requests.push_back((request, since));
    }

    pub fn pause(&mut self) {
        self.last_try = Some(Instant::now());
    }

    /// When to try again, if any input waits.
    pub fn next_try(&self) -> Option<Instant> {
        self.last_try
            .filter(|_| !self.requests.is_empty())
            .map(|last| last + PAUSE)
    }

    pub fn next(&mut self) -> Option<(Request, Instant)> {
        self.requests.pop_front()
    }

    /// Removes those that have waited for this long.
    pub fn take_older_than(&mut self, patience: Duration) -> Vec<Request> {
        let (old, young): (VecDeque<_>, _) = self
            .requests
            .drain(..)
            .partition(|(_, since)| since.elapsed() >= patience);
        self.requests = young;
        old.into_iter().map(|(request, _)| request).collect()
    }
}
