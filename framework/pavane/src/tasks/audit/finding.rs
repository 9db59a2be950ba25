//! Decides what the event stream may have lost, from the saved position and what a round observes.

use std::time::Duration;

use super::observe::Observation;
use super::position::Position;
use crate::bus::StreamState;

/// A purge of messages that were this close to expiring is taken for expiry, which saves a search
/// of the stream.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

/// What has happened to the stream since the position was saved. A stream can lose its head and its
/// tail at once, so each has its own answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Finding {
    pub tail: Tail,
    pub removal: Removal,
    /// The consumer has passed sequences that the stream no longer has. It would skip the messages
    /// that get them next, so it must be replaced.
    pub is_consumer_past_end: bool,
}

/// Whether the stream may have lost its newest messages, and may use their sequences again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tail {
    /// The epoch is the same, so it has not.
    Intact,
    /// No restart was seen, but this broker does not show its restarts, or the stream seems shorter
    /// than it was. The checkpoints have to tell.
    Unconfirmed,
    /// The epoch has changed, or a message was deleted.
    Disrupted,
}

/// Whether messages were removed in a way that leaves the sequences as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Removal {
    None,
    /// The oldest messages have gone for another reason than the stream's limits, as by a purge.
    Head,
    /// A message between the first and the last was deleted.
    Hole,
}

impl Finding {
    pub fn new(saved: &Position, seen: &Observation, outbox_retention: Duration) -> Self {
        let stream = &seen.stream;
        let has_new_hole = saved.has_new_hole(stream);

        let tail = if stream.epoch != saved.epoch || has_new_hole {
            Tail::Disrupted
        } else if stream.epoch.is_none() || stream.last < saved.newest().sequence {
            Tail::Unconfirmed
        } else {
            Tail::Intact
        };

        // A repair of the head covers any hole too.
        let removal = if has_lost_head(saved, seen, outbox_retention) {
            Removal::Head
        } else if has_new_hole {
            Removal::Hole
        } else {
            Removal::None
        };

        Self {
            tail,
            removal,
            is_consumer_past_end: tail != Tail::Intact && seen.consumer.delivered > stream.last,
        }
    }
}

fn has_lost_head(saved: &Position, seen: &Observation, outbox_retention: Duration) -> bool {
    let stream = &seen.stream;
    if stream.first <= saved.first.max(1) || stream.evicts {
        return false;
    }
    if stream.messages == 0 {
        return true;
    }
    // Every message that has gone is older than the first one that is left.
    let least_age = seen.broker_time().since(stream.first_time);
    !has_expired(stream, least_age) && least_age < outbox_retention
}

/// Whether messages of this age have expired, or were about to.
fn has_expired(stream: &StreamState, age: Duration) -> bool {
    let Some(max_age) = stream.max_age else {
        return false;
    };
    age + EXPIRY_MARGIN.min(max_age / 4) >= max_age
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Timestamp;

    use super::*;
    use crate::bus::ConsumerState;
    use crate::tasks::audit::position::Checkpoint;

    const HOUR: Duration = Duration::from_secs(3600);
    const NOTHING_LOST: Finding = Finding {
        tail: Tail::Intact,
        removal: Removal::None,
        is_consumer_past_end: false,
    };

    fn now() -> Timestamp {
        Timestamp::default() + 1000 * HOUR
    }

    /// A position that was saved when the stream held the messages 5 to 20.
    fn saved() -> Position {
        Position {
            checkpoints: vec![Checkpoint {
                sequence: 20,
                ..Checkpoint::default()
            }],
            epoch: Some("a".into()),
            first: 5,
            ..Position::default()
        }
    }

    /// A stream of the saved epoch with no hole, whose first message is an hour old.
    fn stream(first: u64, last: u64) -> StreamState {
        StreamState {
            first,
            first_time: now() - HOUR,
            last,
            messages: last + 1 - first,
            epoch: Some("a".into()),
            ..StreamState::default()
        }
    }

    /// The finding when the consumer has passed the sequence 20, and the outbox keeps rows for a
    /// day.
    fn find(saved: &Position, stream: StreamState) -> Finding {
        let consumer = ConsumerState {
            delivered: 20,
            ..ConsumerState::default()
        };
        Finding::new(saved, &Observation::of(now(), stream, consumer), 24 * HOUR)
    }

    /// What it means that the stream now starts later, at a message of this age.
    fn later_start(first_age: Duration, max_age: Option<Duration>) -> Removal {
        let stream = StreamState {
            first_time: now() - first_age,
            max_age,
            ..stream(9, 20)
        };
        find(&saved(), stream).removal
    }

    #[test]
    fn a_stream_that_has_only_grown_has_lost_nothing() {
        assert_eq!(find(&saved(), stream(5, 30)), NOTHING_LOST);
    }

    #[test]
    fn a_new_epoch_is_a_disruption_even_if_the_stream_has_grown() {
        let restarted = StreamState {
            epoch: Some("b".into()),
            ..stream(5, 30)
        };
        assert_eq!(
            find(&saved(), restarted),
            Finding {
                tail: Tail::Disrupted,
                ..NOTHING_LOST
            }
        );
    }

    #[test]
    fn the_tail_is_never_taken_for_intact_where_restarts_cannot_be_seen() {
        let saved = Position {
            epoch: None,
            ..saved()
        };
        let stream = StreamState {
            epoch: None,
            ..stream(5, 30)
        };
        assert_eq!(find(&saved, stream).tail, Tail::Unconfirmed);
    }

    #[test]
    fn a_stream_that_is_shorter_leaves_its_consumer_past_the_end() {
        let finding = find(&saved(), stream(5, 19));
        assert_eq!(finding.tail, Tail::Unconfirmed);
        assert!(finding.is_consumer_past_end);
    }

    #[test]
    fn only_a_new_hole_is_a_loss() {
        let with_hole = || StreamState {
            messages: 15,
            ..stream(5, 20)
        };
        let finding = find(&saved(), with_hole());
        assert_eq!(finding.removal, Removal::Hole);
        assert_eq!(finding.tail, Tail::Disrupted);

        let knows_hole = Position {
            holes: 1,
            ..saved()
        };
        assert_eq!(find(&knows_hole, with_hole()), NOTHING_LOST);
    }

    #[test]
    fn a_purge_of_everything_loses_the_head_and_leaves_the_tail_intact() {
        assert_eq!(
            find(&saved(), stream(21, 20)),
            Finding {
                removal: Removal::Head,
                ..NOTHING_LOST
            }
        );
    }

    #[test]
    fn a_head_that_goes_before_it_expires_is_lost() {
        assert_eq!(later_start(HOUR, Some(168 * HOUR)), Removal::Head);
        assert_eq!(later_start(HOUR, None), Removal::Head);
    }

    #[test]
    fn expiry_is_no_loss_even_if_the_stream_keeps_events_no_longer_than_the_outbox() {
        assert_eq!(later_start(167 * HOUR, Some(168 * HOUR)), Removal::None);
        let almost_a_day = 24 * HOUR - Duration::from_secs(1);
        assert_eq!(later_start(almost_a_day, Some(24 * HOUR)), Removal::None);
    }

    #[test]
    fn eviction_is_no_loss() {
        let evicting = StreamState {
            evicts: true,
            max_age: Some(168 * HOUR),
            ..stream(9, 20)
        };
        assert_eq!(find(&saved(), evicting), NOTHING_LOST);
    }
}
