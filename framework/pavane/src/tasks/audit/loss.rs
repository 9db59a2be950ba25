//! Works out which part of the stream a repair has to compare with the outbox.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::damage;
use super::finding::Removal;
use super::position::Position;
use crate::Error;
use crate::bus::{Bus, StreamState};
use crate::definition::ServiceDefinition;
use crate::handles::durability::Durability;
use crate::tasks::journal::SentMarks;

/// The part of the stream that may have lost events.
#[derive(Debug, PartialEq)]
pub(super) struct Loss {
    /// Events above this sequence may be gone.
    pub after: u64,
    /// Sequences that some reader could not get, although the stream counts them.
    pub unreadable: Vec<RangeInclusive<u64>>,
    /// There was a restart or a loss. Otherwise this is only the precaution that each round takes
    /// where restarts cannot be seen.
    pub is_certain: bool,
}

/// Where the stream may have lost its tail.
#[derive(Clone, Copy)]
pub(super) struct DoubtfulTail {
    /// The sequence of the newest checkpoint that holds.
    pub intact_to: u64,
    /// See [`Loss::is_certain`].
    pub is_certain: bool,
}

impl Loss {
    /// The one loss that covers a doubtful tail, a removed message and the unreadable ones.
    fn covering(
        tail: Option<DoubtfulTail>,
        first_removed: Option<u64>,
        unreadable: Vec<RangeInclusive<u64>>,
        stream: &StreamState,
    ) -> Option<Self> {
        let first_unreadable = unreadable.iter().map(|sequences| *sequences.start());
        let first_missing = first_unreadable.chain(first_removed).min();
        let before_missing = first_missing.map(|sequence| sequence.saturating_sub(1));

        let (mut after, is_certain) = match (tail, before_missing) {
            (None, None) => return None,
            (None, Some(before_missing)) => (before_missing, true),
            (Some(tail), None) => (tail.intact_to, tail.is_certain),
            (Some(tail), Some(before_missing)) => (tail.intact_to.min(before_missing), true),
        };
        if stream.evicts {
            // Putting back what was evicted would only push out newer events.
            after = after.max(stream.first.saturating_sub(1));
        }
        Some(Self {
            after,
            unreadable,
            is_certain,
        })
    }
}

/// Finds the extent of a loss, and makes the outbox ready to be compared with the stream.
pub(crate) struct LossFinder {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub durability: Arc<Durability>,
    pub sent_marks: Arc<SentMarks>,
}

impl LossFinder {
    /// When this returns a loss, every outbox row that was published before it has its sent mark.
    pub(super) async fn find(
        &self,
        position: &Position,
        stream: &StreamState,
        removal: Removal,
        tail: Option<DoubtfulTail>,
    ) -> Result<Option<Loss>, Error> {
        let namespace = &self.service.config.namespace;
        let audited_to = position.newest().sequence;
        let unreadable =
            damage::requested_sequences(&*self.bus, namespace, audited_to, stream.last).await?;
        let first_removed = match removal {
            Removal::None => None,
            Removal::Head => Some(1),
            Removal::Hole => Some(self.bus.first_hole(stream).await?),
        };
        let Some(loss) = Loss::covering(tail, first_removed, unreadable, stream) else {
            return Ok(None);
        };

        if first_removed.is_some() || !loss.unreadable.is_empty() {
            // NATS remembers the id of a removed message. If the relay sends that row again, it is
            // told that the event is stored. So such rows need their marks before the search
            // begins.
            self.durability.until_all_published().await;
        }
        self.sent_marks.save_all().await?;
        Ok(Some(loss))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRECAUTION: Option<DoubtfulTail> = Some(DoubtfulTail {
        intact_to: 50,
        is_certain: false,
    });

    #[test]
    fn without_a_doubt_or_a_missing_message_there_is_no_loss() {
        assert_eq!(
            Loss::covering(None, None, Vec::new(), &StreamState::default()),
            None
        );
    }

    #[test]
    fn a_precaution_alone_is_not_a_certain_loss() {
        let loss = Loss::covering(PRECAUTION, None, Vec::new(), &StreamState::default()).unwrap();
        assert_eq!(loss.after, 50);
        assert!(!loss.is_certain);
    }

    #[test]
    fn a_loss_begins_at_the_earliest_of_its_causes() {
        let after = |first_removed, unreadable| {
            let stream = StreamState::default();
            let loss =
                Loss::covering(PRECAUTION, Some(first_removed), vec![unreadable], &stream).unwrap();
            assert!(loss.is_certain);
            loss.after
        };
        assert_eq!(after(30, 40..=45), 29);
        assert_eq!(after(60, 40..=45), 39);
        assert_eq!(after(60, 70..=75), 50);
    }

    #[test]
    fn what_the_stream_has_evicted_is_not_put_back() {
        let stream = StreamState {
            evicts: true,
            first: 80,
            ..StreamState::default()
        };
        let loss = Loss::covering(PRECAUTION, None, Vec::new(), &stream).unwrap();
        assert_eq!(loss.after, 79);
    }
}
