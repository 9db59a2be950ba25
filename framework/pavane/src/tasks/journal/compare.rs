//! Decides whether a store is intact, behind its journal, or a stranger to it. It does no I/O.

use super::Identity;
use super::dry_run::DryRun;
use super::frame::Frame;
use super::reader::{LastFrame, Span};
use crate::bus::StreamState;

/// What has been read from a store, and from a journal that is not empty.
pub(super) struct Facts<'a> {
    /// The store's identity. A store that has never run has none.
    pub saved: Option<&'a Identity>,
    pub journal: &'a StreamState,
    pub last: &'a LastFrame,
    /// The frame that the journal holds at the store's saved position.
    pub at_position: Option<&'a Frame>,
}

/// How a store stands to its journal.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Comparison {
    /// The store holds all that the journal does.
    Intact {
        /// The journal also holds all that it takes to rebuild the store.
        can_rebuild: bool,
    },
    /// The journal goes on past the store's position. Only a dry run can tell whether the store
    /// lacks any of that.
    MayBeBehind { relation: Relation, span: Span },
    /// The journal was last written by a store with another history, so this one cannot catch up.
    Stranger,
}

/// Why a journal can go on past the position of a store that is no stranger to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    /// The last frame was written by this store, or by one whose history this store continues.
    Own,
    /// This store has never run.
    Empty,
    /// Another store has continued this store's history.
    Replaced,
}

/// What is done about a store that may be behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    /// It lacks nothing. Only its position had not been saved yet.
    NotNeeded,
    /// It catches up with its own journal, which loses nothing, so nobody is asked.
    CatchUp,
    /// It catches up in full and takes another store's place, if a person agrees.
    TakeOver,
    /// It catches up as far as it can, if a person accepts the loss of the rest.
    AcceptLoss,
}

pub(super) fn compare(facts: &Facts) -> Comparison {
    let last = &facts.last.frame;
    let Some(saved) = facts.saved else {
        return facts.may_be_behind(Relation::Empty);
    };

    if saved.is_or_continues(last.store) {
        if last.count > saved.count {
            return facts.may_be_behind(Relation::Own);
        }
        let has_whole_tail = last.count == saved.count && facts.last.sequence == facts.journal.last;
        return Comparison::Intact {
            can_rebuild: has_whole_tail && facts.has_snapshot(),
        };
    }

    let is_continued = match &last.writer {
        Some(writer) => writer.ancestors.contains(&saved.store),
        // A frame of format 1 does not name its writer's ancestors.
        None => facts.is_position_in_journal() && last.count > saved.count,
    };
    if is_continued {
        facts.may_be_behind(Relation::Replaced)
    } else {
        Comparison::Stranger
    }
}

pub(super) fn choose_remedy(relation: Relation, dry_run: &DryRun) -> Remedy {
    if relation == Relation::Own && !dry_run.is_outdated {
        Remedy::NotNeeded
    } else if dry_run.obstacle().is_some() {
        Remedy::AcceptLoss
    } else if relation == Relation::Own {
        Remedy::CatchUp
    } else {
        Remedy::TakeOver
    }
}

/// Whether a stranger may take the journal back without asking a person.
///
/// A store that finds the journal empty takes the service over without knowing it. If that was the
/// last writer and this replica was running all along, then this store is the right one.
pub(super) fn may_take_back_unasked(last: &Frame, has_started: bool) -> bool {
    has_started && last.writer.as_ref().is_some_and(|writer| !writer.is_chosen)
}

impl Facts<'_> {
    /// Whether the journal still holds the store's newest snapshot, and has no hole.
    pub fn has_snapshot(&self) -> bool {
        let snapshot = self.saved.and_then(|saved| saved.snapshot);
        snapshot.is_some_and(|snapshot| snapshot.is_intact(self.journal))
    }

    /// Whether the frame at the store's position is still the one that was written there.
    fn is_position_in_journal(&self) -> bool {
        let (Some(saved), Some(frame)) = (self.saved, self.at_position) else {
            return false;
        };
        frame.count == saved.count && saved.is_or_continues(frame.store)
    }

    fn may_be_behind(&self, relation: Relation) -> Comparison {
        let first = match self.saved {
            Some(saved) if self.is_position_in_journal() => saved.sequence + 1,
            _ => self.journal.first,
        };
        let span = Span {
            first,
            last: self.last.sequence,
            after_count: Some(self.saved.map_or(0, |saved| saved.count)),
        };
        Comparison::MayBeBehind { relation, span }
    }
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Timestamp;
    use uuid::Uuid;

    use super::*;
    use crate::tasks::journal::frame::{self, Entry};
    use crate::tasks::journal::identity::SnapshotStart;

    const OURS: Uuid = Uuid::from_u128(1);
    const OTHER: Uuid = Uuid::from_u128(2);

    /// A frame's stream sequence is its count plus this, so that a test notices a mix-up.
    const OFFSET: u64 = 100;

    fn frame(store: Uuid, ancestors: &[Uuid], count: u64) -> Frame {
        let writer = Identity {
            store,
            ancestors: ancestors.to_vec(),
            count: count - 1,
            ..Identity::default()
        };
        let bodies = frame::split(&writer, &Entry::Begin, 1 << 20);
        Frame::read(&bodies[0]).unwrap().unwrap()
    }

    struct Case {
        saved: Option<Identity>,
        journal: StreamState,
        last: LastFrame,
        at_position: Option<Frame>,
    }

    impl Case {
        /// Our store has saved its position at frame 5, and the journal ends in this frame.
        fn ending_in(last: Frame) -> Self {
            let time = Timestamp::default();
            let sequence = OFFSET + last.count;
            Self {
                saved: Some(Identity {
                    store: OURS,
                    count: 5,
                    sequence: OFFSET + 5,
                    snapshot: Some(SnapshotStart {
                        sequence: OFFSET + 1,
                        time,
                    }),
                    ..Identity::default()
                }),
                journal: StreamState {
                    first: OFFSET + 1,
                    last: sequence,
                    messages: last.count,
                    ..StreamState::default()
                },
                at_position: Some(frame(OURS, &[], 5)),
                last: LastFrame {
                    sequence,
                    time,
                    frame: last,
                },
            }
        }

        fn compare(&self) -> Comparison {
            compare(&Facts {
                saved: self.saved.as_ref(),
                journal: &self.journal,
                last: &self.last,
                at_position: self.at_position.as_ref(),
            })
        }
    }

    /// The journal has to be read from one frame up to frame 9.
    fn behind(relation: Relation, first_frame: u64, after_count: u64) -> Comparison {
        let span = Span {
            first: OFFSET + first_frame,
            last: OFFSET + 9,
            after_count: Some(after_count),
        };
        Comparison::MayBeBehind { relation, span }
    }

    const NEEDS_SNAPSHOT: Comparison = Comparison::Intact { can_rebuild: false };

    #[test]
    fn a_store_at_the_end_of_its_journal_is_intact() {
        let case = Case::ending_in(frame(OURS, &[], 5));
        assert_eq!(case.compare(), Comparison::Intact { can_rebuild: true });
    }

    #[test]
    fn a_journal_that_has_lost_its_end_cannot_rebuild_the_store() {
        let mut case = Case::ending_in(frame(OURS, &[], 3));
        case.at_position = None;
        assert_eq!(case.compare(), NEEDS_SNAPSHOT);
    }

    #[test]
    fn a_journal_that_has_lost_its_snapshot_or_has_a_hole_cannot_rebuild_the_store() {
        let mut case = Case::ending_in(frame(OURS, &[], 5));
        case.journal.messages -= 1;
        assert_eq!(case.compare(), NEEDS_SNAPSHOT);

        case.journal.first += 1;
        assert_eq!(case.journal.holes(), 0);
        assert_eq!(case.compare(), NEEDS_SNAPSHOT);
    }

    #[test]
    fn a_store_that_may_be_behind_is_checked_from_its_position() {
        let case = Case::ending_in(frame(OURS, &[], 9));
        assert_eq!(case.compare(), behind(Relation::Own, 6, 5));
    }

    #[test]
    fn a_position_that_holds_another_frame_is_not_trusted() {
        let mut case = Case::ending_in(frame(OURS, &[], 9));
        case.at_position = Some(frame(OURS, &[], 7));
        assert_eq!(case.compare(), behind(Relation::Own, 1, 5));
    }

    #[test]
    fn an_empty_store_is_behind_the_whole_journal() {
        let mut case = Case::ending_in(frame(OTHER, &[], 9));
        case.saved = None;
        assert_eq!(case.compare(), behind(Relation::Empty, 1, 0));
    }

    #[test]
    fn an_ancestors_journal_is_the_stores_own() {
        let mut case = Case::ending_in(frame(OTHER, &[], 9));
        case.saved.as_mut().unwrap().ancestors = vec![OTHER];
        assert_eq!(case.compare(), behind(Relation::Own, 6, 5));
    }

    #[test]
    fn a_store_can_follow_only_a_writer_that_continued_its_history() {
        let continued = Case::ending_in(frame(OTHER, &[OURS], 9));
        assert_eq!(continued.compare(), behind(Relation::Replaced, 6, 5));

        let unrelated = Case::ending_in(frame(OTHER, &[], 9));
        assert_eq!(unrelated.compare(), Comparison::Stranger);
    }

    #[test]
    fn a_writer_of_format_1_continued_the_history_if_the_position_is_still_there() {
        let mut case = Case::ending_in(frame(OTHER, &[], 9));
        case.last.frame.writer = None;
        assert_eq!(case.compare(), behind(Relation::Replaced, 6, 5));

        case.at_position = None;
        assert_eq!(case.compare(), Comparison::Stranger);
    }

    #[test]
    fn only_a_full_catch_up_with_its_own_journal_needs_no_person() {
        let mut dry_run = DryRun::default();
        assert_eq!(choose_remedy(Relation::Own, &dry_run), Remedy::NotNeeded);
        assert_eq!(choose_remedy(Relation::Empty, &dry_run), Remedy::TakeOver);

        dry_run.is_outdated = true;
        assert_eq!(choose_remedy(Relation::Own, &dry_run), Remedy::CatchUp);
        assert_eq!(
            choose_remedy(Relation::Replaced, &dry_run),
            Remedy::TakeOver
        );

        dry_run.has_gap = true;
        assert_eq!(choose_remedy(Relation::Own, &dry_run), Remedy::AcceptLoss);
        assert_eq!(choose_remedy(Relation::Empty, &dry_run), Remedy::AcceptLoss);
    }

    #[test]
    fn only_a_running_store_takes_the_journal_back_from_one_that_nobody_chose() {
        let mut last = frame(OTHER, &[], 9);
        assert!(may_take_back_unasked(&last, true));
        assert!(!may_take_back_unasked(&last, false));

        last.writer.as_mut().unwrap().is_chosen = true;
        assert!(!may_take_back_unasked(&last, true));
    }
}
