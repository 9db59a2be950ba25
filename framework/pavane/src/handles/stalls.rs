//! Which of a replica's tasks keep failing, and what the other replicas say of theirs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::time::Instant;

use crate::model::throttle::LogThrottle;

/// A task has stalled once it has failed this often, over this long. A deploy or an election causes
/// less than that.
const STALL_FAILURES: u32 = 3;
const STALL_DURATION: Duration = Duration::from_secs(5);
/// An attempt that cannot succeed fails sooner than this, so a task that has not failed for so long
/// is working.
const RECOVERED_AFTER: Duration = Duration::from_secs(12);
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Stalls {
    service: Name,
    /// By the name of each task that has failed lately.
    tasks: Mutex<BTreeMap<String, Failures>>,
    /// The last report of each other replica.
    peers: Mutex<BTreeMap<Name, PeerReport>>,
}

/// One task's failures since it last made progress.
struct Failures {
    first: Instant,
    last: Instant,
    count: u32,
    last_cause: String,
    is_stall: bool,
    log: LogThrottle,
}

impl Failures {
    fn new() -> Self {
        Self {
            first: Instant::now(),
            last: Instant::now(),
            count: 0,
            last_cause: String::new(),
            is_stall: false,
            log: LogThrottle::default(),
        }
    }

    fn are_recent(&self) -> bool {
        self.last.elapsed() < RECOVERED_AFTER
    }

    fn is_current_stall(&self) -> bool {
        self.is_stall && self.are_recent()
    }
}

struct PeerReport {
    received: Instant,
    problem: String,
}

impl PeerReport {
    fn is_recent(&self) -> bool {
        self.received.elapsed() < RECOVERED_AFTER
    }
}

impl Stalls {
    pub fn new(service: Name) -> Self {
        Self {
            service,
            tasks: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    /// Counts a failure, which becomes a stall if the task keeps failing.
    pub fn note_failure(&self, task: &str, cause: impl Display) {
        self.note(task, cause.to_string(), |failures| {
            failures.count >= STALL_FAILURES && failures.first.elapsed() >= STALL_DURATION
        });
    }

    /// For a task or a queue that is already known to have stalled.
    pub fn note_stall(&self, task: &str, cause: impl Display) {
        self.note(task, cause.to_string(), |_| true);
    }

    fn note(&self, task: &str, cause: String, is_stall: impl FnOnce(&Failures) -> bool) {
        let mut tasks = self.tasks.lock();
        tasks.retain(|_, failures| failures.are_recent());
        let failures = tasks.entry(task.to_owned()).or_insert_with(Failures::new);
        failures.last = Instant::now();
        failures.count = failures.count.saturating_add(1);
        failures.last_cause = cause;
        if is_stall(failures) {
            failures.is_stall = true;
        }

        let cause = &failures.last_cause;
        if !failures.is_stall {
            tracing::debug!(service = %self.service, "the {task} will try again: {cause}");
        } else if failures.log.allows(LOG_PERIOD) {
            tracing::warn!(service = %self.service, "the {task} makes no progress: {cause}");
        }
    }

    /// The task has made progress.
    pub fn clear(&self, task: &str) {
        self.tasks.lock().remove(task);
    }

    pub fn has_stalled(&self, task: &str) -> bool {
        self.tasks
            .lock()
            .get(task)
            .is_some_and(Failures::is_current_stall)
    }

    /// A sentence for each of this replica's tasks that has stalled.
    pub fn own(&self) -> Vec<String> {
        let mut stalls = Vec::new();
        for (task, failures) in self.tasks.lock().iter() {
            if failures.is_current_stall() {
                stalls.push(format!(
                    "the {task} makes no progress: {}",
                    failures.last_cause
                ));
            }
        }
        stalls
    }

    /// Keeps what another replica has said of its own stalls.
    pub fn note_peer_stall(&self, replica: Name, problem: String) {
        let mut peers = self.peers.lock();
        peers.retain(|_, report| report.is_recent());
        peers.insert(
            replica,
            PeerReport {
                received: Instant::now(),
                problem,
            },
        );
    }

    /// The other replicas that have a problem, each with what it is.
    pub fn of_peers(&self) -> Vec<(Name, String)> {
        let peers = self.peers.lock();
        let recent = peers.iter().filter(|(_, report)| report.is_recent());
        recent
            .map(|(replica, report)| (replica.clone(), report.problem.clone()))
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
