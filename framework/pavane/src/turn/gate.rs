//! Keeps each handler's outside calls within its limits of count and size, and decides which job gets the room.
//!
//! Jobs go in the order of their coming. But under overload that would start each one just too late for its deadline.
//! So a job that has used up half of its time to spare gives way to those that have not.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::record::key::Key;
use crate::shared::Shared;
use crate::turn::input::{Act, Input};

/// No further call begins while the events of those under way take this much.
const MOST_BYTES: usize = 64 << 20;
/// Past these, jobs are found again by their due time.
const MOST_IN_TIME: usize = 200_000;
const MOST_LATE: usize = 20_000;
/// A job whose record is locked keeps the others waiting for no longer.
const WAKE_PATIENCE: Duration = Duration::from_secs(2);
/// How many calls' lengths are remembered, and for how long. Forgetting them lets a call through that shows a recovery.
const SAMPLES: usize = 16;
const SAMPLE_LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// It keeps its place in the queue until then, or for good.
    InTime { until: Option<Instant> },
    /// It gets only the room that nobody else wants.
    Late,
}

/// One handler's room for outside calls, and the jobs that wait for it.
pub(crate) struct Gate {
    limit: usize,
    usage: Arc<Usage>,
    waiting: Mutex<Waiting>,
    queued: Notify,
    /// When each of the latest successful calls ended, and how long it took.
    samples: Mutex<VecDeque<(Instant, Duration)>>,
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
pub(crate) struct Room {
    usage: Arc<Usage>,
    /// The size of the call's events.
    pub bytes: usize,
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut load = self.usage.load.lock();
        load.calls -= 1;
        load.bytes -= self.bytes;
        self.usage.freed.notify_one();
    }
}

#[derive(Default)]
struct Waiting {
    in_time: VecDeque<(Key, Option<Instant>)>,
    /// The newest go first, since they have the most time left.
    late: VecDeque<Key>,
    /// The jobs of both queues, with the size of each one's events.
    members: BTreeMap<Key, usize>,
}

impl Waiting {
    fn add_late(&mut self, key: Key) {
        self.late.push_back(key);
        if self.late.len() > MOST_LATE
            && let Some(oldest) = self.late.pop_front()
        {
            self.members.remove(&oldest);
        }
    }

    fn next(&mut self) -> Option<(Key, usize)> {
        let key = loop {
            match self.in_time.pop_front() {
                Some((key, Some(until))) if until <= Instant::now() => self.add_late(key),
                Some((key, _)) => break key,
                None => break self.late.pop_back()?,
            }
        };
        self.members.remove_entry(&key)
    }
}

impl Gate {
    pub fn new(limit: u32) -> Self {
        Self {
            limit: limit as usize,
            usage: Arc::default(),
            waiting: Mutex::default(),
            queued: Notify::new(),
            samples: Mutex::default(),
        }
    }

    fn has_room(&self, load: Load) -> bool {
        load.calls < self.limit && load.bytes < MOST_BYTES
    }

    /// Only a job that has had its wait may go ahead of those that are waiting and in time.
    pub fn enter(&self, goes_first: bool, bytes: usize) -> Option<Room> {
        if !goes_first && !self.waiting.lock().in_time.is_empty() {
            return None;
        }
        let mut load = self.usage.load.lock();
        if !self.has_room(*load) {
            return None;
        }
        load.add(bytes);
        Some(Room {
            usage: self.usage.clone(),
            bytes,
        })
    }

    /// Takes as many jobs off the queue as there is room for.
    fn take(&self) -> Vec<Key> {
        let mut load = *self.usage.load.lock();
        let mut waiting = self.waiting.lock();
        let mut keys = Vec::new();
        while self.has_room(load)
            && let Some((key, bytes)) = waiting.next()
        {
            load.add(bytes);
            keys.push(key);
        }
        keys
    }

    /// Spaces out the fallback wake-ups of a long queue.
    pub fn backlog(&self) -> Duration {
        Duration::from_millis(self.waiting.lock().members.len() as u64)
    }

    pub fn queue(&self, key: Key, urgency: Urgency, bytes: usize) {
        let mut waiting = self.waiting.lock();
        if waiting.in_time.len() >= MOST_IN_TIME
            || waiting.members.insert(key.clone(), bytes).is_some()
        {
            return;
        }
        match urgency {
            Urgency::InTime { until } => waiting.in_time.push_back((key, until)),
            Urgency::Late => waiting.add_late(key),
        }
        self.queued.notify_one();
    }

    pub fn note_call(&self, took: Duration) {
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back((Instant::now(), took));
    }

    /// The least time that a call has taken of late. It is zero until there are enough calls to go by.
    pub fn shortest_call(&self) -> Duration {
        let samples = self.samples.lock();
        let is_known = samples.len() == SAMPLES
            && samples
                .back()
                .is_some_and(|(at, _)| at.elapsed() < SAMPLE_LIFE);
        samples
            .iter()
            .map(|&(_, took)| took)
            .min()
            .filter(|_| is_known)
            .unwrap_or_default()
    }
}

/// Wakes a handler's queued jobs as room comes free.
pub(crate) async fn admit(shared: Arc<Shared>, handler: Name) {
    let gate = &shared.gates[&handler];
    while !shared.lifecycle.is_stopping() {
        let inputs = Vec::from_iter(
            gate.take()
                .into_iter()
                .map(|key| Input::Task(key, Act::Wake)),
        );
        if inputs.is_empty() {
            tokio::select! { biased;
                () = gate.queued.notified() => {}
                () = gate.usage.freed.notified() => {}
            }
        } else {
            // Jobs that this fails to wake are found again by their due time.
            let _ = timeout(WAKE_PATIENCE, shared.turns.submit_all(inputs)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_calls_fill_a_gate_before_its_count_does() {
        let gate = Gate::new(1000);
        let mut rooms = Vec::from_iter(std::iter::from_fn(|| gate.enter(false, MOST_BYTES / 4)));
        assert_eq!(rooms.len(), 4);
        for name in [b"a", b"b", b"c"] {
            gate.queue(
                Key::of(name),
                Urgency::InTime { until: None },
                MOST_BYTES / 4,
            );
        }
        assert_eq!(gate.take(), []);
        rooms.truncate(2);
        assert_eq!(gate.take(), [Key::of(b"a"), Key::of(b"b")]);
    }
}
