//! Which parts of a replica keep failing, and what the other replicas say of theirs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::time::Instant;

use crate::model::throttle::LogThrottle;

/// A part has stalled once it has failed this often, over this long. Less is what a deploy or an election causes.
const FAILURES: u32 = 3;
const LASTING: Duration = Duration::from_secs(5);
/// An attempt that cannot succeed fails sooner than this, so a part that has not failed for so long is working.
const RECOVERED_AFTER: Duration = Duration::from_secs(12);
const LOG_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Stalls {
    service: Name,
    parts: Mutex<BTreeMap<String, Failing>>,
    /// Each other replica's last report, and when it came.
    peers: Mutex<BTreeMap<Name, (Instant, String)>>,
}

struct Failing {
    first: Instant,
    last: Instant,
    count: u32,
    cause: String,
    has_stalled: bool,
    log_throttle: LogThrottle,
}

impl Failing {
    fn is_current(&self) -> bool {
        self.last.elapsed() < RECOVERED_AFTER
    }
}

impl Stalls {
    pub fn new(service: Name) -> Self {
        Self {
            service,
            parts: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    pub fn note_failure(&self, part: &str, cause: impl Display) {
        self.note(part, cause.to_string(), false);
    }

    /// For a part that is already known to have stalled.
    pub fn note_stall(&self, part: &str, cause: impl Display) {
        self.note(part, cause.to_string(), true);
    }

    fn note(&self, part: &str, cause: String, has_stalled: bool) {
        let now = Instant::now();
        let mut parts = self.parts.lock();
        parts.retain(|_, failing| failing.is_current());
        let fresh = Failing {
            first: now,
            last: now,
            count: 0,
            cause: String::new(),
            has_stalled,
            log_throttle: LogThrottle::default(),
        };
        let failing = parts.entry(part.into()).or_insert(fresh);
        failing.last = now;
        failing.count = failing.count.saturating_add(1);
        failing.cause = cause;
        failing.has_stalled |=
            has_stalled || (failing.count >= FAILURES && now - failing.first >= LASTING);
        if !failing.has_stalled {
            tracing::debug!(service = %self.service, "the {part} will try again: {}", failing.cause);
        } else if failing.log_throttle.allows(LOG_PAUSE) {
            tracing::warn!(service = %self.service, "the {part} makes no progress: {}", failing.cause);
        }
    }

    /// The part has made progress.
    pub fn clear(&self, part: &str) {
        self.parts.lock().remove(part);
    }

    pub fn has_stalled(&self, part: &str) -> bool {
        self.parts
            .lock()
            .get(part)
            .is_some_and(|failing| failing.has_stalled && failing.is_current())
    }

    /// A sentence for each part of this replica that has stalled.
    pub fn own(&self) -> Vec<String> {
        let parts = self.parts.lock();
        let stalled = parts
            .iter()
            .filter(|(_, failing)| failing.has_stalled && failing.is_current());
        stalled
            .map(|(part, failing)| format!("the {part} makes no progress: {}", failing.cause))
            .collect()
    }

    /// Keeps what another replica has said of its own stalls.
    pub fn note_peer_stall(&self, replica: Name, problem: String) {
        let mut peers = self.peers.lock();
        peers.retain(|_, (heard, _)| heard.elapsed() < RECOVERED_AFTER);
        peers.insert(replica, (Instant::now(), problem));
    }

    /// The other replicas that have a problem, with what it is.
    pub fn of_peers(&self) -> Vec<(Name, String)> {
        let peers = self.peers.lock();
        let current = peers
            .iter()
            .filter(|(_, (heard, _))| heard.elapsed() < RECOVERED_AFTER);
        current
            .map(|(replica, (_, problem))| (replica.clone(), problem.clone()))
            .collect()
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_failures_that_last_are_a_stall_and_it_ends_with_them() {
        let stalls = Stalls::new("till".into());
        for _ in 0..5 {
            stalls.note_failure("relay", "an election");
            advance(Duration::from_secs(1)).await;
        }
        assert!(stalls.own().is_empty());
        stalls.note_failure("relay", "the stream is full");
        assert_eq!(
            stalls.own(),
            ["the relay makes no progress: the stream is full"]
        );
        advance(RECOVERED_AFTER).await;
        assert!(stalls.own().is_empty());
        stalls.note_failure("relay", "an election");
        assert!(!stalls.has_stalled("relay"));
    }
}
