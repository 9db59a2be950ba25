//! Inputs that wait for a record that someone else has locked, such as a caller with an open
//! transaction.
//!
//! They are set aside and tried again now and then, so that they hold up no other input.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::handles::turns::Request;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A lock that is held for this long is no other turn's.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);
/// After a turn has met such a lock, the lane's turns wait for no lock for this long.
const AVOID_WAITS_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Blocked {
    requests: VecDeque<BlockedRequest>,
    last_try: Option<Instant>,
    avoids_waits_until: Option<Instant>,
}

pub(super) struct BlockedRequest {
    pub request: Request,
    /// When it was first tried.
    pub since: Instant,
}

impl Blocked {
    pub fn note_long_wait(&mut self) {
        self.avoids_waits_until = Some(Instant::now() + AVOID_WAITS_FOR);
    }

    /// Whether turns should give up on a lock at once.
    pub fn avoids_waits(&self) -> bool {
        self.avoids_waits_until
            .is_some_and(|until| Instant::now() < until)
    }

    pub fn push(&mut self, blocked: BlockedRequest) {
        if blocked.since.elapsed() >= LONG_WAIT {
            self.note_long_wait();
        }
        if self.requests.is_empty() {
            self.note_try();
        }
        self.requests.push_back(blocked);
    }

    pub fn pop(&mut self) -> Option<BlockedRequest> {
        self.requests.pop_front()
    }

    pub fn note_try(&mut self) {
        self.last_try = Some(Instant::now());
    }

    /// When to try again, if any input is blocked.
    pub fn next_try(&self) -> Option<Instant> {
        if self.requests.is_empty() {
            return None;
        }
        Some(self.last_try? + RETRY_PAUSE)
    }

    /// Removes those that have been blocked for this long.
    pub fn take_older_than(&mut self, age: Duration) -> Vec<Request> {
        let mut old = Vec::new();
        for blocked in std::mem::take(&mut self.requests) {
            if blocked.since.elapsed() >= age {
                old.push(blocked.request);
            } else {
                self.requests.push_back(blocked);
            }
        }
        old
    }
}
