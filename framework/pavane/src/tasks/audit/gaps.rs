//! Finds the sequences that a reading of every message in the stream did not give.

use std::ops::RangeInclusive;

use pavane_protocol::Timestamp;

/// Any further gap widens the last one, which keeps a request for them small.
const MAX_GAPS: usize = 256;

/// Sequences that the stream counts, and did not deliver.
#[derive(Debug, PartialEq)]
pub(super) struct Gap {
    pub sequences: RangeInclusive<u64>,
    /// Its messages were stored before this time.
    pub before: Timestamp,
}

/// Collects the gaps between the messages that it is told of, which come in order.
pub(super) struct Gaps {
    read_to: u64,
    found: Vec<Gap>,
}

impl Gaps {
    /// Gaps up to this sequence are of no interest.
    pub fn after(sequence: u64) -> Self {
        Self {
            read_to: sequence,
            found: Vec::new(),
        }
    }

    /// Takes note of a message that was read.
    pub fn note(&mut self, sequence: u64, time: Timestamp) {
        if sequence > self.read_to + 1 {
            let mut from = self.read_to + 1;
            if self.found.len() == MAX_GAPS
                && let Some(last) = self.found.pop()
            {
                from = *last.sequences.start();
            }
            self.found.push(Gap {
                sequences: from..=sequence - 1,
                before: time,
            });
        }
        self.read_to = self.read_to.max(sequence);
    }

    /// The gaps, oldest first, of a reading that should have reached the sequence `last`. No
    /// message up to there is newer than `last_time`.
    pub fn finish(mut self, last: u64, last_time: Timestamp) -> Vec<Gap> {
        self.note(last + 1, last_time);
        self.found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 64,
            ..Default::default()
        })]

        #[test]
        fn every_missing_sequence_lies_in_a_gap(
            is_read in prop::collection::vec(any::<bool>(), 0..2000),
            after in 0..9u64,
        ) {
            let mut gaps = Gaps::after(after);
            for (sequence, &is_read) in (1..).zip(&is_read) {
                if is_read {
                    gaps.note(sequence, Timestamp::default());
                }
            }
            let found = gaps.finish(is_read.len() as u64, Timestamp::default());

            prop_assert!(found.len() <= MAX_GAPS);
            for (sequence, is_read) in (1..).zip(is_read) {
                let is_in_gap = found.iter().any(|gap| gap.sequences.contains(&sequence));
                if !is_read && sequence > after {
                    prop_assert!(is_in_gap);
                } else if found.len() < MAX_GAPS {
                    prop_assert!(!is_in_gap);
                }
            }
        }
    }
}
