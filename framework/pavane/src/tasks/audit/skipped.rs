//! Reads the events that the durable consumer may have skipped.
//!
//! While the consumer's acks can be trusted, the auditor's position follows them. Otherwise the
//! auditor reads the events that the consumer has passed, and hands them to turns, whose inbox
//! records drop those that were handled already.

use std::collections::BTreeSet;
use std::sync::Arc;

use pavane_protocol::Envelope;

use super::acks::acknowledged_to;
use super::finding::Tail;
use super::gaps::Gaps;
use super::observe::Observation;
use super::position::{Distrust, Position};
use super::range_reader::RangeReader;
use super::{DISTRUST_PERIOD, DamageReporter, Notices};
use crate::Error;
use crate::bus::{Bus, StoredMessage, subject_matches};
use crate::definition::ServiceDefinition;
use crate::handles::history::History;
use crate::handles::membership::Membership;
use crate::handles::turns::Turns;
use crate::turn::{Input, Provenance};

/// What a round has reason to doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    None,
    /// That the store holds every event that was acknowledged.
    Acks,
    /// Also that the stream can deliver the events that are waiting, which may have been damaged on
    /// its disk.
    AcksAndBacklog,
}

impl Doubt {
    pub fn new(tail: Tail, is_first_round: bool) -> Self {
        if is_first_round {
            return Self::AcksAndBacklog;
        }
        match tail {
            Tail::Intact => Self::None,
            Tail::Unconfirmed => Self::Acks,
            Tail::Disrupted => Self::AcksAndBacklog,
        }
    }
}

/// How a round finds out how far the service has read.
#[derive(Debug, PartialEq, Eq)]
enum Plan {
    FollowAcks,
    ReadAgain(Reading),
}

/// A part of the stream that the auditor reads for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Reading {
    /// It begins after this sequence.
    after: u64,
    /// The events up to this sequence go to turns. The consumer will deliver the later ones.
    handle_to: u64,
    /// The messages up to this sequence are read, to see whether any is damaged.
    check_to: u64,
    provenance: Provenance,
}

/// `new_handlers_after` is where to start reading for the handlers that the position does not
/// cover.
fn plan(
    position: &Position,
    seen: &Observation,
    doubt: Doubt,
    new_handlers_after: Option<u64>,
) -> Plan {
    let Observation {
        consumer, stream, ..
    } = seen;
    let are_acks_trusted = doubt == Doubt::None
        && new_handlers_after.is_none()
        && consumer.created == position.consumer
        && !position.distrust.is_active();
    if are_acks_trusted {
        return Plan::FollowAcks;
    }

    let newest = position.newest();
    let mut passed_to = consumer.delivered.max(nothing_to_read_to(position, seen));
    if consumer.backlog == 0 {
        // The consumer was asked before the stream, so this speaks only for the round before.
        passed_to = passed_to.max(newest.sequence);
    }
    let handle_to = passed_to.min(stream.last);
    let checks_backlog = doubt == Doubt::AcksAndBacklog && position.has_history();

    let after = new_handlers_after.unwrap_or(newest.read_to);
    let is_history = after < newest.read_to || after == 0;
    Plan::ReadAgain(Reading {
        after,
        handle_to,
        check_to: if checks_backlog {
            stream.last
        } else {
            handle_to
        },
        provenance: if is_history {
            Provenance::History
        } else {
            Provenance::Usual
        },
    })
}

/// Every message up to this sequence has been read, or has left the stream.
fn nothing_to_read_to(position: &Position, seen: &Observation) -> u64 {
    position
        .newest()
        .read_to
        .max(seen.stream.first.saturating_sub(1))
}

/// Hands to turns whatever the consumer cannot be trusted to have delivered.
pub(crate) struct SkippedEvents {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub history: Arc<History>,
    pub membership: Arc<Membership>,
    pub turns: Arc<Turns>,
    pub notices: Notices,
    pub damage: DamageReporter,
}

impl SkippedEvents {
    /// Returns the sequence up to which every subscribed event is now committed to the store.
    pub(super) async fn read(
        &self,
        position: &mut Position,
        seen: &Observation,
        doubt: Doubt,
    ) -> Result<u64, Error> {
        self.report_left_unread(position, seen).await?;
        let new_handlers_after = self.cover_new_handlers(position);
        if self.membership.has_mixed_builds() {
            // Another build may acknowledge events that only this one handles.
            position.distrust.until = seen.now + DISTRUST_PERIOD;
        }

        let known_read_to = nothing_to_read_to(position, seen);
        match plan(position, seen, doubt, new_handlers_after) {
            Plan::FollowAcks => {
                // The consumer was asked before the stream, so an empty backlog speaks only for the
                // messages that the round before saw.
                let stream_last = position.newest().sequence;
                let Observation {
                    subscription,
                    consumer,
                    stream,
                    ..
                } = seen;
                let acknowledged = acknowledged_to(
                    &*self.bus,
                    subscription,
                    consumer,
                    stream,
                    known_read_to,
                    stream_last,
                )
                .await?;
                Ok(acknowledged.min(stream.last))
            }
            Plan::ReadAgain(reading) => {
                let mut gaps = Gaps::after(known_read_to);
                self.read_again(reading, seen, &mut gaps).await?;
                self.damage.report(gaps, reading.check_to, seen).await?;
                if position.distrust.can_end(seen, reading.handle_to) {
                    position.distrust = Distrust::default();
                }
                Ok(reading.handle_to)
            }
        }
    }

    /// Parks a notice if messages have left the head of the stream before the service read them.
    async fn report_left_unread(
        &self,
        position: &Position,
        seen: &Observation,
    ) -> Result<(), Error> {
        let first_unread = position.newest().read_to + 1;
        if position.has_history() && seen.stream.first > first_unread {
            let sequences = first_unread..=seen.stream.first - 1;
            self.notices
                .left_unread(sequences, seen.stream.created, seen.now)
                .await?;
        }
        Ok(())
    }

    /// Records this build's handlers as covered. If some were not, it returns the sequence after
    /// which to read for them. NATS does not rewind a consumer for a new filter, and an older
    /// replica may have acknowledged events that a new handler needs.
    fn cover_new_handlers(&self, position: &mut Position) -> Option<u64> {
        let mut covered = BTreeSet::new();
        for handler in self.service.registry.handlers.values() {
            // A view reads the stream by itself.
            if handler.view.is_some() {
                continue;
            }
            for filter in handler.filters() {
                covered.insert((handler.name.to_string(), filter.to_string()));
            }
        }
        let earliest_added = covered
            .difference(&position.covered)
            .map(|(handler, _)| self.history.first_seen(handler))
            .min();
        position.covered = covered;
        Some(position.read_to_before(earliest_added?))
    }

    async fn read_again(
        &self,
        reading: Reading,
        seen: &Observation,
        gaps: &mut Gaps,
    ) -> Result<(), Error> {
        let mut reader = RangeReader::events(&*self.bus, reading.after, reading.check_to).await?;
        while let Some(batch) = reader.next_batch().await? {
            let mut inputs = Vec::new();
            for stored in &batch {
                gaps.note(stored.sequence, stored.time);
                if stored.sequence <= reading.handle_to
                    && let Some(input) = self.input(stored, reading.provenance, seen)
                {
                    inputs.push(input);
                }
            }
            if !inputs.is_empty() {
                self.turns.apply_all_durably(inputs).await?;
            }
        }
        Ok(())
    }

    /// What to give a turn for this message, or `None` if it does not concern the service.
    fn input(
        &self,
        stored: &StoredMessage,
        provenance: Provenance,
        seen: &Observation,
    ) -> Option<Input> {
        let event = match stored.event() {
            Ok(event) => event,
            Err(error) => {
                let subject = &stored.message().subject;
                let filters = &seen.subscription.filters;
                if !filters
                    .iter()
                    .any(|filter| subject_matches(filter, subject))
                {
                    return None;
                }
                return Some(Input::unreadable(stored, &error));
            }
        };
        if !self.concerns_service(&event) {
            return None;
        }

        // An event that was delivered and never acknowledged may be what keeps ending the process.
        let is_unacknowledged = stored.sequence > seen.consumer.acknowledged;
        if is_unacknowledged && self.membership.may_have_crashed_on(stored.time) {
            return Some(Input::event(event, Provenance::Suspect));
        }
        Some(Input::event(event, provenance))
    }

    fn concerns_service(&self, event: &Envelope) -> bool {
        let registry = &self.service.registry;
        // A saga's events are routed by the plan that they carry, which may name events that this
        // build does not.
        let takes_part_in_saga = match &event.saga {
            Some(saga) => registry.participants.contains_key(saga.kind.as_str()),
            None => false,
        };
        event.topic().is_internal()
            || takes_part_in_saga
            || registry.reactions.contains_key(&event.payload.name)
    }
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Timestamp;

    use super::*;
    use crate::bus::{ConsumerState, StreamState};
    use crate::tasks::audit::position::Checkpoint;

    /// The last round saw 30 messages, and the service had read 10 of them.
    fn position() -> Position {
        Position {
            checkpoints: vec![Checkpoint {
                sequence: 30,
                read_to: 10,
                ..Checkpoint::default()
            }],
            ..Position::default()
        }
    }

    /// The stream now has 40 messages, and the consumer has passed 20 and has more waiting.
    fn seen() -> Observation {
        let stream = StreamState {
            first: 1,
            last: 40,
            ..StreamState::default()
        };
        let consumer = ConsumerState {
            delivered: 20,
            backlog: 5,
            ..ConsumerState::default()
        };
        Observation::of(Timestamp::default(), stream, consumer)
    }

    const WHAT_WAS_PASSED: Reading = Reading {
        after: 10,
        handle_to: 20,
        check_to: 20,
        provenance: Provenance::Usual,
    };

    #[test]
    fn acks_are_followed_only_while_nothing_is_in_doubt() {
        assert_eq!(
            plan(&position(), &seen(), Doubt::None, None),
            Plan::FollowAcks
        );

        let read_again = Plan::ReadAgain(WHAT_WAS_PASSED);
        assert_eq!(plan(&position(), &seen(), Doubt::Acks, None), read_again);

        let mut distrusting = position();
        distrusting.distrust.sequence = 30;
        assert_eq!(plan(&distrusting, &seen(), Doubt::None, None), read_again);

        let mut new_consumer = seen();
        new_consumer.consumer.created = Timestamp::from_micros(1);
        assert_eq!(
            plan(&position(), &new_consumer, Doubt::None, None),
            read_again
        );
    }

    #[test]
    fn a_doubtful_backlog_is_checked_for_damage_and_left_to_the_consumer() {
        let expected = Reading {
            check_to: 40,
            ..WHAT_WAS_PASSED
        };
        assert_eq!(
            plan(&position(), &seen(), Doubt::AcksAndBacklog, None),
            Plan::ReadAgain(expected)
        );
    }

    #[test]
    fn an_idle_consumer_has_passed_only_what_the_round_before_saw() {
        let mut idle = seen();
        idle.consumer.backlog = 0;
        let expected = Reading {
            handle_to: 30,
            check_to: 30,
            ..WHAT_WAS_PASSED
        };
        assert_eq!(
            plan(&position(), &idle, Doubt::Acks, None),
            Plan::ReadAgain(expected)
        );
    }

    #[test]
    fn events_that_were_read_before_come_to_a_new_handler_as_history() {
        let expected = Reading {
            after: 4,
            provenance: Provenance::History,
            ..WHAT_WAS_PASSED
        };
        assert_eq!(
            plan(&position(), &seen(), Doubt::None, Some(4)),
            Plan::ReadAgain(expected)
        );
    }
}
