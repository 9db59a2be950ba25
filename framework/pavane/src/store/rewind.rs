//! Notices that a store has gone back in time under a running replica.
//!
//! A restart or a promotion changes a database's epoch, but not every restore does. So each replica also remembers the
//! newest log row that it has seen, its witness, and each transaction checks that the log still holds that row.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use pavane_protocol::Version;

/// The epoch of a store that is known to have gone back. It is never verified, so nothing runs in it.
pub(crate) const WENT_BACK: i64 = i64::MIN;

#[derive(Default)]
pub(crate) struct RewindDetector {
    witness: AtomicU64,
    went_back: AtomicBool,
}

/// What a read found in the log.
pub(crate) struct OutboxObservation {
    /// The witness as it was before the transaction began. A caller's transaction may be older, and so has none.
    pub witness: Option<Version>,
    /// The highest row that is not above the witness, or 0.
    pub nearest: Version,
    pub last_row: Version,
}

impl RewindDetector {
    pub fn witness(&self) -> Version {
        Version(self.witness.load(Ordering::SeqCst))
    }

    /// Takes note of a row that is committed.
    pub fn note_committed(&self, row: Version) {
        self.witness.fetch_max(row.0, Ordering::SeqCst);
    }

    /// The database's own `epoch`, unless the store has gone back.
    pub fn judge(&self, observation: OutboxObservation, epoch: i64) -> i64 {
        if let Some(witness) = observation.witness {
            // Pruning takes the oldest rows, and leaves the newest.
            let is_pruned = observation.nearest == Version(0) && observation.last_row > witness;
            if observation.nearest != witness && !is_pruned {
                self.report_missing_row();
            }
            self.note_committed(observation.last_row);
        }
        if self.went_back.load(Ordering::SeqCst) {
            WENT_BACK
        } else {
            epoch
        }
    }

    /// A row that was committed is missing.
    pub fn report_missing_row(&self) {
        self.went_back.store(true, Ordering::SeqCst);
    }

    /// Starts afresh, once the store itself records that it has to be compared with its journal.
    pub fn reset(&self) {
        self.witness.store(0, Ordering::SeqCst);
        self.went_back.store(false, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch_after(nearest: u64, last_row: u64) -> i64 {
        let rewind_detector = RewindDetector::default();
        rewind_detector.note_committed(Version(50));
        let observation = OutboxObservation {
            witness: Some(rewind_detector.witness()),
            nearest: Version(nearest),
            last_row: Version(last_row),
        };
        rewind_detector.judge(observation, 7)
    }

    #[test]
    fn a_witness_that_stands_or_was_pruned_is_no_alarm() {
        assert_eq!(
            [epoch_after(50, 50), epoch_after(50, 90), epoch_after(0, 90)],
            [7; 3]
        );
    }

    #[test]
    fn a_lost_witness_is_noticed_even_under_newer_rows() {
        assert_eq!(
            [epoch_after(40, 40), epoch_after(40, 90), epoch_after(0, 0)],
            [WENT_BACK; 3]
        );
    }
}
