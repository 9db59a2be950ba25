//! Decides what a foreign stream has lost, and what to read again, from the stored progress and
//! what a round observes.

use super::Progress;
use crate::bus::{ConsumerState, Retention, StreamState};

/// Whether each sequence still stands for the message that it stood for at the last round.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Continuity {
    Unbroken,
    /// The stream has lost its tail or been made again.
    GoneBack,
    /// The broker may have restarted. The stream has gone back if it now has another message at the
    /// sequence that was its last.
    DependsOnLastMessage,
}

pub(super) fn continuity(saved: &Progress, stream: &StreamState) -> Continuity {
    let is_same_epoch = stream.epoch.is_some() && stream.epoch == saved.epoch;
    if saved.last == 0 || is_same_epoch {
        Continuity::Unbroken
    } else if stream.last < saved.last || stream.created != saved.created {
        Continuity::GoneBack
    } else {
        Continuity::DependsOnLastMessage
    }
}

/// How a round finds out how far the handlers have read.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    FollowAcks,
    /// Read the messages up to this sequence, which the consumer has passed. It will deliver the
    /// rest.
    ReadAgain {
        to: u64,
    },
}

/// `doubts_acks` tells whether the auditor has a reason of its own, beyond those in the stored
/// record.
pub(super) fn plan(
    progress: &Progress,
    stream: &StreamState,
    consumer: &ConsumerState,
    doubts_acks: bool,
) -> Plan {
    let is_same_consumer = consumer.created == progress.consumer;
    if is_same_consumer && !progress.is_distrusted && !doubts_acks {
        return Plan::FollowAcks;
    }
    let to = if consumer.backlog == 0 {
        stream.last
    } else {
        consumer.delivered.min(stream.last)
    };
    Plan::ReadAgain { to }
}

/// Whether the stream's limits have dropped messages that came after the last round.
pub(super) fn has_dropped_unseen_messages(saved: &Progress, stream: &StreamState) -> bool {
    stream.retention == Retention::Limits
        && stream.created == saved.created
        && stream.first > saved.last + 1
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Timestamp;

    use super::*;

    /// The last round saw 20 messages.
    fn saved() -> Progress {
        Progress {
            epoch: Some("a".into()),
            last: 20,
            ..Progress::default()
        }
    }

    fn stream(epoch: &str, last: u64) -> StreamState {
        StreamState {
            epoch: Some(epoch.into()),
            first: 1,
            last,
            retention: Retention::Limits,
            ..StreamState::default()
        }
    }

    /// A consumer that has passed the sequence 25.
    fn consumer(backlog: u64) -> ConsumerState {
        ConsumerState {
            delivered: 25,
            backlog,
            ..ConsumerState::default()
        }
    }

    #[test]
    fn a_stream_cannot_go_back_within_an_epoch_or_before_any_message_was_seen() {
        assert_eq!(continuity(&saved(), &stream("a", 30)), Continuity::Unbroken);
        assert_eq!(
            continuity(&Progress::default(), &stream("b", 30)),
            Continuity::Unbroken
        );
    }

    #[test]
    fn a_stream_that_is_shorter_or_was_made_again_has_gone_back() {
        assert_eq!(continuity(&saved(), &stream("b", 19)), Continuity::GoneBack);

        let made_again = StreamState {
            created: Timestamp::from_micros(1),
            ..stream("b", 30)
        };
        assert_eq!(continuity(&saved(), &made_again), Continuity::GoneBack);
    }

    #[test]
    fn after_a_possible_restart_the_last_message_has_to_be_compared() {
        assert_eq!(
            continuity(&saved(), &stream("b", 20)),
            Continuity::DependsOnLastMessage
        );

        let saved = Progress {
            epoch: None,
            ..saved()
        };
        let stream = StreamState {
            epoch: None,
            ..stream("", 30)
        };
        assert_eq!(
            continuity(&saved, &stream),
            Continuity::DependsOnLastMessage
        );
    }

    #[test]
    fn acks_are_followed_only_while_nothing_is_in_doubt() {
        let stream = stream("a", 30);
        assert_eq!(
            plan(&saved(), &stream, &consumer(5), false),
            Plan::FollowAcks
        );

        let read_again = Plan::ReadAgain { to: 25 };
        assert_eq!(plan(&saved(), &stream, &consumer(5), true), read_again);

        let distrusted = Progress {
            is_distrusted: true,
            ..saved()
        };
        assert_eq!(plan(&distrusted, &stream, &consumer(5), false), read_again);

        let made_again = ConsumerState {
            created: Timestamp::from_micros(1),
            ..consumer(5)
        };
        assert_eq!(plan(&saved(), &stream, &made_again, false), read_again);
    }

    #[test]
    fn an_idle_consumer_has_passed_the_whole_stream() {
        assert_eq!(
            plan(&saved(), &stream("a", 30), &consumer(0), true),
            Plan::ReadAgain { to: 30 }
        );
    }

    #[test]
    fn messages_were_dropped_unseen_only_if_the_head_has_passed_the_last_round() {
        let starting_at = |first| StreamState {
            first,
            ..stream("a", 30)
        };
        assert!(!has_dropped_unseen_messages(&saved(), &starting_at(21)));
        assert!(has_dropped_unseen_messages(&saved(), &starting_at(22)));
    }
}
