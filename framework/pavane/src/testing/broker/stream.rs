//! One stream of the broker in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pavane_protocol::Timestamp;
use tokio::time::Instant;

use super::consumer::Consumer;
use crate::bus::{Message, Retention, Start, StoredMessage, StreamState, subject_matches};

#[derive(Default)]
pub(in crate::testing) struct MemoryStream {
    pub messages: BTreeMap<u64, StoredMessage>,
    /// The last sequence that was given out. Its message may be gone.
    pub last: u64,
    /// The message ids that the stream remembers, in order to drop copies.
    pub(super) sequences_by_id: foldhash::HashMap<String, u64>,
    pub consumers: BTreeMap<String, Consumer>,
    created: Timestamp,
    /// Messages that the stream still counts, but passes over when they are read.
    pub(super) damaged: BTreeSet<u64>,
    /// A node that is behind, on which a new reader may land.
    pub follower: Option<Follower>,
    pub retention: Retention,
}

/// A node whose copy of a stream is behind the leader's.
#[derive(Clone, Copy)]
pub(in crate::testing) struct Follower {
    /// Its copy ends at this sequence, until it has caught up.
    pub last: u64,
    pub catches_up: Instant,
}

impl MemoryStream {
    pub(super) fn new(created: Timestamp) -> Self {
        Self {
            created,
            ..Self::default()
        }
    }

    pub fn get(&self, sequence: u64) -> Option<&StoredMessage> {
        if self.damaged.contains(&sequence) {
            return None;
        }
        self.messages.get(&sequence)
    }

    /// The last sequence of a follower's copy, or with `None` of the leader's.
    pub fn end_at(&self, follower: Option<Follower>) -> u64 {
        match follower {
            Some(follower) if Instant::now() < follower.catches_up => follower.last.min(self.last),
            _ => self.last,
        }
    }

    /// Appends a message, and returns its sequence.
    pub fn push(&mut self, mut time: Timestamp, message: Message) -> u64 {
        // Times rise strictly, as on a real server. So a sequence that is used again after a loss
        // has another time.
        if let Some(latest) = self.messages.values().next_back() {
            time = time.max(latest.time + Duration::from_micros(1));
        }

        self.last += 1;
        let stored = StoredMessage::new(self.last, time, message);
        self.messages.insert(self.last, stored);
        self.last
    }

    pub fn state(&self) -> StreamState {
        let oldest = self.messages.values().next();
        let newest = self.messages.values().next_back();
        let first = match oldest {
            Some(oldest) => oldest.sequence,
            None if self.last == 0 => 0,
            None => self.last + 1,
        };

        StreamState {
            first,
            first_time: oldest.map(|stored| stored.time).unwrap_or_default(),
            last: self.last,
            last_time: newest.map(|stored| stored.time).unwrap_or_default(),
            messages: self.messages.len() as u64,
            created: self.created,
            retention: self.retention,
            is_replicated: self.follower.is_some(),
            ..StreamState::default()
        }
    }

    /// The sequence just before the one at which a reader starts.
    pub fn before(&self, start: Start) -> u64 {
        match start {
            Start::Sequence(sequence) => sequence.saturating_sub(1),
            Start::Time(time) => self
                .messages
                .values()
                .rfind(|stored| stored.time < time)
                .map_or(0, |stored| stored.sequence),
            Start::New => self.last,
        }
    }

    /// The readable messages after a sequence that match a filter. With no filters, all of them
    /// match.
    pub fn matching<'a>(
        &'a self,
        after: u64,
        filters: &'a [String],
    ) -> impl Iterator<Item = &'a StoredMessage> {
        self.messages
            .range(after + 1..)
            .map(|(_, stored)| stored)
            .filter(|stored| !self.damaged.contains(&stored.sequence))
            .filter(|stored| matches_any(filters, &stored.message().subject))
    }
}

fn matches_any(filters: &[String], subject: &str) -> bool {
    filters.is_empty()
        || filters
            .iter()
            .any(|filter| subject_matches(filter, subject))
}
