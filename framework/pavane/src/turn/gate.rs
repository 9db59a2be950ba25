//! Keeps each handler's outside calls within its limits of count and size, and decides which job
//! goes next.
//!
//! Jobs go in the order of their coming. But under overload that would start each one just too late
//! for its deadline. So a job that has used up half of its time to spare gives way to those that
//! have not.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::handler::method::Mode;
use crate::handler::registry::Registry;
use crate::record::WorkKey;

/// No further call begins while the events of those under way take this much.
const MAX_BYTES: usize = 64 << 20;
/// Jobs past these limits are not kept in memory. The scheduler finds them again by their due time.
const MAX_JOBS_IN_TIME: usize = 200_000;
const MAX_LATE_JOBS: usize = 20_000;
/// How many calls' lengths are remembered, and for how long. Forgetting them lets a call through
/// that can show that the other side has recovered.
const SAMPLES: usize = 16;
const SAMPLE_LIFE: Duration = Duration::from_secs(10);

/// A gate for each handler that makes outside calls.
pub(crate) struct Gates(BTreeMap<Name, Gate>);

impl Gates {
    pub fn new(registry: &Registry) -> Self {
        let mut gates = BTreeMap::new();
        for (name, handler) in &registry.handlers {
            if handler
                .spec
                .methods()
                .any(|method| method.mode == Mode::Outside)
            {
                gates.insert(name.clone(), Gate::new(handler.spec.policy.concurrency));
            }
        }
        Self(gates)
    }

    pub fn handlers(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
    }

    pub fn of(&self, handler: &str) -> &Gate {
        &self.0[handler]
    }
}

/// A job that found no room, and is stored as queued.
pub(crate) struct QueuedJob {
    pub handler: Name,
    pub key: WorkKey,
    pub urgency: Urgency,
    /// The size of its events.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// It keeps its place in the queue until then, or for good.
    InTime { until: Option<Instant> },
    /// It gets only the room that nobody else wants.
    Late,
}

/// One handler's room for outside calls on this replica, and the jobs that wait for it.
pub(crate) struct Gate {
    limit: usize,
    usage: Arc<Usage>,
    queue: Mutex<Queue>,
    queued: Notify,
    /// The latest successful calls.
    samples: Mutex<VecDeque<Sample>>,
}

struct Sample {
    ended: Instant,
    took: Duration,
}

#[derive(Default)]
struct Usage {
    load: Mutex<Load>,
    freed: Notify,
}

/// The calls that are under way.
#[derive(Clone, Copy, Default)]
struct Load {
    calls: usize,
    bytes: usize,
}

impl Load {
    fn add(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes;
    }
}

/// One call's share of a gate, until it is dropped.
pub(crate) struct Permit {
    usage: Arc<Usage>,
    /// The size of the call's events.
    pub bytes: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut load = self.usage.load.lock();
        load.calls -= 1;
        load.bytes -= self.bytes;
        self.usage.freed.notify_one();
    }
}

#[derive(Default)]
struct Queue {
    /// Each with the time at which it becomes late.
    in_time: VecDeque<(WorkKey, Option<Instant>)>,
    /// The newest go first, since they have the most time left.
    late: VecDeque<WorkKey>,
    /// The size of the events of each job in either list.
    bytes: BTreeMap<WorkKey, usize>,
}

impl Queue {
    fn push_late(&mut self, key: WorkKey) {
        self.late.push_back(key);
        if self.late.len() > MAX_LATE_JOBS
            && let Some(oldest) = self.late.pop_front()
        {
            self.bytes.remove(&oldest);
        }
    }

    /// The next job, and its size.
    fn pop(&mut self) -> Option<(WorkKey, usize)> {
        while let Some((key, late_at)) = self.in_time.pop_front() {
            if late_at.is_none_or(|late_at| Instant::now() < late_at) {
                return self.bytes.remove_entry(&key);
            }
            self.push_late(key);
        }
        let key = self.late.pop_back()?;
        self.bytes.remove_entry(&key)
    }
}

impl Gate {
    fn new(limit: u32) -> Self {
        Self {
            limit: limit as usize,
            usage: Arc::default(),
            queue: Mutex::default(),
            queued: Notify::new(),
            samples: Mutex::default(),
        }
    }

    fn has_room(&self, load: Load) -> bool {
        load.calls < self.limit && load.bytes < MAX_BYTES
    }

    /// Gives a call room, unless there is none or a job that is still in time waits for it.
    pub fn enter(&self, bytes: usize) -> Option<Permit> {
        if !self.queue.lock().in_time.is_empty() {
            return None;
        }
        self.enter_ahead_of_queue(bytes)
    }

    /// Gives a call room if there is any, whoever waits.
    pub fn enter_ahead_of_queue(&self, bytes: usize) -> Option<Permit> {
        let mut load = self.usage.load.lock();
        if !self.has_room(*load) {
            return None;
        }
        load.add(bytes);
        Some(Permit {
            usage: self.usage.clone(),
            bytes,
        })
    }

    pub fn enqueue(&self, job: QueuedJob) {
        let mut queue = self.queue.lock();
        if queue.in_time.len() >= MAX_JOBS_IN_TIME {
            return;
        }
        let was_queued = queue.bytes.insert(job.key.clone(), job.bytes).is_some();
        if was_queued {
            return;
        }
        match job.urgency {
            Urgency::InTime { until } => queue.in_time.push_back((job.key, until)),
            Urgency::Late => queue.push_late(job.key),
        }
        self.queued.notify_one();
    }

    /// Takes as many jobs off the queue as there is room for.
    pub fn take_jobs_with_room(&self) -> Vec<WorkKey> {
        let mut load = *self.usage.load.lock();
        let mut queue = self.queue.lock();
        let mut keys = Vec::new();
        while self.has_room(load)
            && let Some((key, bytes)) = queue.pop()
        {
            load.add(bytes);
            keys.push(key);
        }
        keys
    }

    /// Waits until a job is queued or a call ends.
    pub async fn changed(&self) {
        tokio::select! { biased;
            () = self.queued.notified() => {}
            () = self.usage.freed.notified() => {}
        }
    }

    /// What to add to a queued job's due time, so that a long queue does not fall due all at once.
    pub fn spacing(&self) -> Duration {
        Duration::from_millis(self.queue.lock().bytes.len() as u64)
    }

    pub fn note_successful_call(&self, took: Duration) {
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample {
            ended: Instant::now(),
            took,
        });
    }

    /// The least time that a call has taken lately. It is zero until there are enough to go by.
    pub fn shortest_call(&self) -> Duration {
        let samples = self.samples.lock();
        let is_recent = samples
            .back()
            .is_some_and(|last| last.ended.elapsed() < SAMPLE_LIFE);
        if samples.len() < SAMPLES || !is_recent {
            return Duration::ZERO;
        }
        samples
            .iter()
            .map(|sample| sample.took)
            .min()
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Work;

    fn key(name: &str) -> WorkKey {
        Work::timer_key("tick", name)
    }

    fn job(name: &str, urgency: Urgency) -> QueuedJob {
        QueuedJob {
            handler: "tick".into(),
            key: key(name),
            urgency,
            bytes: MAX_BYTES / 4,
        }
    }

    #[test]
    fn large_calls_fill_a_gate_before_its_count_does() {
        let gate = Gate::new(1000);
        let mut permits = Vec::new();
        while let Some(permit) = gate.enter(MAX_BYTES / 4) {
            permits.push(permit);
        }
        assert_eq!(permits.len(), 4);

        for name in ["a", "b", "c"] {
            gate.enqueue(job(name, Urgency::InTime { until: None }));
        }
        assert_eq!(gate.take_jobs_with_room(), []);
        permits.truncate(2);
        assert_eq!(gate.take_jobs_with_room(), [key("a"), key("b")]);
    }

    #[test]
    fn late_jobs_go_last_and_the_newest_of_them_first() {
        let gate = Gate::new(1000);
        gate.enqueue(job("old", Urgency::Late));
        gate.enqueue(job("new", Urgency::Late));
        gate.enqueue(job("in time", Urgency::InTime { until: None }));
        assert_eq!(
            gate.take_jobs_with_room(),
            [key("in time"), key("new"), key("old")]
        );
    }
}
