//! Notices that a store has gone back in time under a running replica.
//!
//! A restart or a promotion changes a database's epoch, but not every restore does. So each replica
//! also remembers the newest outbox row that it has seen, which is called its witness. Each load
//! checks that the outbox still holds that row.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use pavane_protocol::Version;

/// The epoch of a store that is known to have gone back. This epoch is never verified, so no turn
/// runs in it.
pub(crate) const WENT_BACK: i64 = i64::MIN;

#[derive(Default)]
pub(crate) struct RewindDetector {
    witness: AtomicU64,
    went_back: AtomicBool,
}

/// What a load found in the outbox.
pub(crate) struct OutboxObservation {
    /// The witness as it was before the transaction began. A caller's transaction may have begun
    /// before any row that this replica knows, so a load inside one has no witness.
    pub witness: Option<Version>,
    /// The highest id that is not above the witness, or 0 if there is none.
    pub nearest: Version,
    /// The highest id of all, or 0 if the outbox is empty.
    pub last_row: Version,
}

impl OutboxObservation {
    /// Whether the witness is gone, and pruning does not explain that.
    fn has_lost(&self, witness: Version) -> bool {
        // Pruning takes the oldest rows, and leaves the newest.
        let is_pruned = self.nearest == Version(0) && self.last_row > witness;
        self.nearest != witness && !is_pruned
    }
}

impl RewindDetector {
    /// The newest outbox row that this replica knows to be committed.
    pub fn witness(&self) -> Version {
        Version(self.witness.load(Ordering::SeqCst))
    }

    pub fn note_committed(&self, row: Version) {
        self.witness.fetch_max(row.0, Ordering::SeqCst);
    }

    /// Takes in what a load found, and returns the load's epoch: the database's own, or
    /// [`WENT_BACK`].
    pub fn judge(&self, observation: OutboxObservation, database_epoch: i64) -> i64 {
        if let Some(witness) = observation.witness {
            if observation.has_lost(witness) {
                self.report_missing_row();
            }
            self.note_committed(observation.last_row);
        }

        if self.went_back.load(Ordering::SeqCst) {
            WENT_BACK
        } else {
            database_epoch
        }
    }

    /// Says that an outbox row which was committed is missing.
    pub fn report_missing_row(&self) {
        self.went_back.store(true, Ordering::SeqCst);
    }

    /// Starts afresh. Call this only once the store itself records that it has to be compared with
    /// its journal.
    pub fn reset(&self) {
        self.witness.store(0, Ordering::SeqCst);
        self.went_back.store(false, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATABASE_EPOCH: i64 = 7;

    /// The epoch that a replica with the witness 50 gives to a load.
    fn epoch_after(nearest: u64, last_row: u64) -> i64 {
        let detector = RewindDetector::default();
        detector.note_committed(Version(50));
        let observation = OutboxObservation {
            witness: Some(detector.witness()),
            nearest: Version(nearest),
            last_row: Version(last_row),
        };
        detector.judge(observation, DATABASE_EPOCH)
    }

    #[test]
    fn a_witness_that_stands_or_was_pruned_is_no_alarm() {
        assert_eq!(epoch_after(50, 50), DATABASE_EPOCH);
        assert_eq!(epoch_after(50, 90), DATABASE_EPOCH);
        assert_eq!(epoch_after(0, 90), DATABASE_EPOCH);
    }

    #[test]
    fn a_lost_witness_is_noticed_even_under_newer_rows() {
        assert_eq!(epoch_after(40, 40), WENT_BACK);
        assert_eq!(epoch_after(40, 90), WENT_BACK);
        assert_eq!(epoch_after(0, 0), WENT_BACK);
    }
}
