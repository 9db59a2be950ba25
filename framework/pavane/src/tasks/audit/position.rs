//! The auditor's record of how the stream stood, and of how far the service had read it.

use std::collections::BTreeSet;
use std::time::Duration;

use pavane_protocol::Timestamp;
use serde::{Deserialize, Serialize};

use super::DISTRUST;
use crate::bus::{ConsumerState, StreamState};
use crate::record::RecordKey;

/// A quiet stream still gets this many checkpoints in each outbox retention, which show that the service kept up.
const QUIET_CHECKPOINTS: u32 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// When it was taken, by the store's clock.
    pub at: Timestamp,
    /// The stream's last message then. If that still stands, no sequence before it has been used twice.
    pub sequence: u64,
    pub time: Timestamp,
    /// Every subscribed event up to here has been committed to the store.
    pub read_to: u64,
}

/// Acks are not believed until this time, and until this sequence is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Distrust {
    pub until: Timestamp,
    pub sequence: u64,
}

impl Distrust {
    pub fn is_active(&self) -> bool {
        *self != Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Audit {
    /// Oldest first, and ever sparser with age.
    pub checkpoints: Vec<Checkpoint>,
    pub epoch: Option<String>,
    pub first: u64,
    pub holes: u64,
    /// When the consumer was created.
    pub consumer: Timestamp,
    /// The handlers and filters that `read_to` speaks for.
    pub covered: BTreeSet<(String, String)>,
    pub distrust: Distrust,
}

impl Audit {
    pub fn key() -> RecordKey<Self> {
        RecordKey::local("audit")
    }

    /// The newest checkpoint, or else one at the stream's beginning.
    pub fn newest(&self) -> Checkpoint {
        self.checkpoints.last().copied().unwrap_or_default()
    }

    /// The service has read every event that the stream had taken by this time.
    pub fn caught_up_at(&self) -> Option<Timestamp> {
        let read_to = self.newest().read_to;
        let read = self
            .checkpoints
            .iter()
            .rfind(|checkpoint| checkpoint.sequence <= read_to);
        read.or(self.checkpoints.first())
            .map(|checkpoint| checkpoint.at)
    }

    /// Undoes what a clock that was ahead has left in the record.
    pub fn forget_times_after(&mut self, now: Timestamp) {
        for checkpoint in &mut self.checkpoints {
            checkpoint.at = checkpoint.at.min(now);
        }
        self.distrust.until = self.distrust.until.min(now + DISTRUST);
    }

    /// Takes in what a round has found.
    pub fn note(
        &mut self,
        checkpoint: Checkpoint,
        state: &StreamState,
        consumer: &ConsumerState,
        retention: Duration,
    ) {
        let is_news = self.checkpoints.last().is_none_or(|newest| {
            newest.sequence != checkpoint.sequence
                || newest.read_to != checkpoint.read_to
                || checkpoint.at.since(newest.at) >= retention / QUIET_CHECKPOINTS
        });
        if is_news {
            self.checkpoints.push(checkpoint);
            self.thin(checkpoint.at);
        }
        self.first = state.first;
        self.holes = state.holes();
        self.epoch.clone_from(&state.epoch);
        self.consumer = consumer.created;
    }

    /// Keeps the gaps between checkpoints at up to half their age, so a few dozen span years.
    fn thin(&mut self, now: Timestamp) {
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

    #[test]
    fn a_record_of_format_1_opens() {
        // One checkpoint, the epoch "e", the counts, the consumer, one covered filter, and the distrust.
        let bytes = [
            1, 2, 3, 4, 5, 1, 1, b'e', 6, 7, 8, 1, 1, b'h', 1, b'f', 10, 11,
        ];
        let time = Timestamp::from_micros;
        let expected = Audit {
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
        assert_eq!(
            crate::record::format::decode::<Audit>("audit", &bytes).unwrap(),
            expected
        );
        assert_eq!(crate::record::format::encode(&expected), bytes[..]);
    }
}
