//! The auditor's stored record of the event stream, and of how far the service has read it.
//!
//! The layouts of the types in this file are frozen.

use std::collections::BTreeSet;
use std::time::Duration;

use pavane_protocol::Timestamp;
use serde::{Deserialize, Serialize};

use super::DISTRUST_PERIOD;
use super::observe::Observation;
use crate::bus::StreamState;
use crate::record::RecordKey;

/// A quiet stream still gets this many checkpoints in each outbox retention. They show that the
/// service kept up with it.
const QUIET_CHECKPOINTS: u32 = 8;

/// A stream that has lost its tail and gone quiet may never reach its old length. So distrust of an
/// idle consumer ends this long after its time is up.
const QUIET_DISTRUST: Duration = DISTRUST_PERIOD.saturating_mul(30);

/// The end of the stream, as one round saw it.
///
/// A checkpoint *holds* while the stream has a message of that time at that sequence. No sequence
/// up to there can then have been used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// When the checkpoint was taken, by the store's clock.
    pub at: Timestamp,
    /// The sequence of the stream's last message.
    pub sequence: u64,
    /// The broker's time of that message.
    pub time: Timestamp,
    /// Every subscribed event up to this sequence has been committed to the store.
    pub read_to: u64,
}

/// The consumer's acks are not trusted until this time has come and this sequence has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Distrust {
    pub until: Timestamp,
    pub sequence: u64,
}

impl Distrust {
    pub fn is_active(&self) -> bool {
        *self != Self::default()
    }

    /// Whether the acks can be trusted again, after a round that has read up to `read_to`.
    pub fn can_end(&self, seen: &Observation, read_to: u64) -> bool {
        if seen.now < self.until {
            return false;
        }
        let has_gone_quiet = seen.consumer.backlog == 0 && seen.now >= self.until + QUIET_DISTRUST;
        read_to >= self.sequence || has_gone_quiet
    }
}

/// What the rounds so far have found. The next round compares the stream with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    /// Oldest first. The older they are, the further apart they lie.
    pub checkpoints: Vec<Checkpoint>,
    /// The stream's epoch.
    pub epoch: Option<String>,
    /// The stream's first sequence.
    pub first: u64,
    /// How many of the stream's sequences held no message.
    pub holes: u64,
    /// When the consumer was created.
    pub consumer: Timestamp,
    /// The pairs of a handler and a filter for which [`Checkpoint::read_to`] is true.
    pub covered: BTreeSet<(String, String)>,
    pub distrust: Distrust,
}

impl Position {
    pub fn key() -> RecordKey<Self> {
        RecordKey::local("audit")
    }

    /// Whether it has any checkpoint.
    pub fn has_history(&self) -> bool {
        !self.checkpoints.is_empty()
    }

    /// The newest checkpoint, or else one at the stream's beginning.
    pub fn newest(&self) -> Checkpoint {
        self.checkpoints.last().copied().unwrap_or_default()
    }

    pub fn has_new_hole(&self, stream: &StreamState) -> bool {
        stream.holes() > self.holes
    }

    /// The service has read every event that the stream had taken by this time.
    pub fn caught_up_at(&self) -> Option<Timestamp> {
        let read_to = self.newest().read_to;
        let newest_read = self
            .checkpoints
            .iter()
            .rfind(|checkpoint| checkpoint.sequence <= read_to);
        let checkpoint = newest_read.or(self.checkpoints.first())?;
        Some(checkpoint.at)
    }

    /// How far the service had read at the last checkpoint before this time.
    pub fn read_to_before(&self, time: Timestamp) -> u64 {
        match self
            .checkpoints
            .iter()
            .rfind(|checkpoint| checkpoint.at < time)
        {
            Some(checkpoint) => checkpoint.read_to,
            None => 0,
        }
    }

    /// Undoes what a clock that was ahead has left in the record.
    pub fn forget_times_after(&mut self, now: Timestamp) {
        for checkpoint in &mut self.checkpoints {
            checkpoint.at = checkpoint.at.min(now);
        }
        self.distrust.until = self.distrust.until.min(now + DISTRUST_PERIOD);
    }

    /// Distrusts the consumer's acks for every sequence that the stream may now use a second time.
    pub fn distrust_reused_sequences(&mut self, seen: &Observation) {
        if !self.has_history() {
            return;
        }
        let highest_used = self.newest().sequence.max(seen.consumer.delivered);
        self.distrust.until = seen.now + DISTRUST_PERIOD;
        self.distrust.sequence = self.distrust.sequence.max(highest_used);
    }

    /// Takes in what a round has found.
    pub fn note_round(
        &mut self,
        checkpoint: Checkpoint,
        seen: &Observation,
        outbox_retention: Duration,
    ) {
        if self.is_worth_keeping(&checkpoint, outbox_retention) {
            self.checkpoints.push(checkpoint);
            self.thin_out(checkpoint.at);
        }
        self.first = seen.stream.first;
        self.holes = seen.stream.holes();
        self.epoch.clone_from(&seen.stream.epoch);
        self.consumer = seen.consumer.created;
    }

    fn is_worth_keeping(&self, checkpoint: &Checkpoint, outbox_retention: Duration) -> bool {
        let Some(newest) = self.checkpoints.last() else {
            return true;
        };
        newest.sequence != checkpoint.sequence
            || newest.read_to != checkpoint.read_to
            || checkpoint.at.since(newest.at) >= outbox_retention / QUIET_CHECKPOINTS
    }

    /// Lets the gap between two checkpoints grow to half their age, so that a few dozen span years.
    fn thin_out(&mut self, now: Timestamp) {
        for index in (1..self.checkpoints.len().saturating_sub(1)).rev() {
            let before = self.checkpoints[index - 1].at;
            let after = self.checkpoints[index + 1].at;
            if after.since(before) * 2 < now.since(after) {
                self.checkpoints.remove(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bus::ConsumerState;
    use crate::record::format::{decode, encode};

    #[test]
    fn a_record_of_format_1_opens() {
        // One checkpoint, the epoch "e", the counts, the consumer, one covered filter, and the
        // distrust.
        let bytes = [
            1, 2, 3, 4, 5, 1, 1, b'e', 6, 7, 8, 1, 1, b'h', 1, b'f', 10, 11,
        ];
        let time = Timestamp::from_micros;
        let expected = Position {
            checkpoints: vec![Checkpoint {
                at: time(1),
                sequence: 3,
                time: time(2),
                read_to: 5,
            }],
            epoch: Some("e".into()),
            first: 6,
            holes: 7,
            consumer: time(4),
            covered: [("h".into(), "f".into())].into(),
            distrust: Distrust {
                until: time(5),
                sequence: 11,
            },
        };
        assert_eq!(decode::<Position>("audit", &bytes).unwrap(), expected);
        assert_eq!(encode(&expected), bytes[..]);
    }

    /// Whether distrust until the second 100 and the sequence 50 can end.
    fn distrust_can_end(seconds: u64, read_to: u64, backlog: u64) -> bool {
        let time = |seconds| Timestamp::default() + Duration::from_secs(seconds);
        let distrust = Distrust {
            until: time(100),
            sequence: 50,
        };
        let consumer = ConsumerState {
            backlog,
            ..ConsumerState::default()
        };
        let seen = Observation::of(time(seconds), StreamState::default(), consumer);
        distrust.can_end(&seen, read_to)
    }

    #[test]
    fn distrust_lasts_until_both_its_time_and_its_sequence_are_reached() {
        assert!(!distrust_can_end(99, 50, 0));
        assert!(!distrust_can_end(100, 49, 0));
        assert!(distrust_can_end(100, 50, 1));
    }

    #[test]
    fn distrust_of_an_idle_consumer_ends_although_the_stream_stays_short() {
        assert!(!distrust_can_end(699, 49, 0));
        assert!(!distrust_can_end(700, 49, 1));
        assert!(distrust_can_end(700, 49, 0));
    }
}
