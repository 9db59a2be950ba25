//! Reads the events that the durable consumer may have skipped.

use std::collections::BTreeSet;

use pavane_protocol::{Envelope, Timestamp};

use super::damage::Gaps;
use super::position::{Audit, Distrust};
use super::scan::Scan;
use super::{DISTRUST, notices};
use crate::Error;
use crate::bus::{
    ConsumerState, StoredMessage, StreamState, Subscription, first_match, subject_matches,
};
use crate::shared::Shared;
use crate::turn::{Input, Provenance};

/// What a round has reason to doubt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Doubt {
    None,
    /// That the store holds every event that was acknowledged.
    Acks,
    /// Also that the stream can deliver the events that are waiting, which may have been damaged on its disk.
    AcksAndBacklog,
}

/// Hands to turns whatever the consumer cannot be trusted to have delivered, and returns the new `read_to`.
pub(super) async fn read(
    shared: &Shared,
    audit: &mut Audit,
    state: &StreamState,
    subscription: &Subscription,
    consumer: &ConsumerState,
    now: Timestamp,
    doubt: Doubt,
) -> Result<u64, Error> {
    let newest = audit.newest();
    let has_history = !audit.checkpoints.is_empty();
    if has_history && state.first > newest.read_to + 1 {
        notices::left_unread(
            shared,
            newest.read_to + 1..=state.first - 1,
            state.created,
            now,
        )
        .await?;
    }
    let uncovered_after = cover_new_handlers(shared, audit);
    if shared.membership.has_mixed_builds() {
        audit.distrust.until = now + DISTRUST;
    }
    let floor = newest.read_to.max(state.first.saturating_sub(1));
    let is_trusted = doubt == Doubt::None
        && uncovered_after.is_none()
        && consumer.created == audit.consumer
        && !audit.distrust.is_active();
    if is_trusted {
        // The consumer was asked before the stream, so an empty backlog speaks only for the round before.
        let read_to = acknowledged_to(
            shared,
            subscription,
            consumer,
            state,
            floor,
            newest.sequence,
        )
        .await?;
        return Ok(read_to.min(state.last));
    }

    let idle_to = if consumer.backlog == 0 {
        newest.sequence
    } else {
        0
    };
    let from = uncovered_after.unwrap_or(newest.read_to);
    let to = consumer.delivered.max(idle_to).max(floor).min(state.last);
    let checked_to = if doubt == Doubt::AcksAndBacklog && has_history {
        state.last
    } else {
        to
    };
    let provenance = if from < newest.read_to || from == 0 {
        Provenance::History
    } else {
        Provenance::Usual
    };
    let mut gaps = Gaps::after(floor);
    let mut scan = Scan::events(shared, from, checked_to).await?;
    while let Some(batch) = scan.next().await? {
        batch.iter().for_each(|stored| gaps.note(stored));
        let passed = batch.iter().filter(|stored| stored.sequence <= to);
        let inputs = Vec::from_iter(passed.filter_map(|stored| {
            // An event that was delivered and never acknowledged may be what keeps ending the process.
            let is_suspect = stored.sequence > consumer.acknowledged
                && shared.membership.may_have_crashed_on(stored.time);
            input(
                shared,
                subscription,
                stored,
                if is_suspect {
                    Provenance::Suspect
                } else {
                    provenance
                },
            )
        }));
        if !inputs.is_empty() {
            shared.turns.apply_all_durably(inputs).await?;
        }
    }
    gaps.report(shared, checked_to, state, now).await?;

    let Distrust { until, sequence } = audit.distrust;
    // A stream that has lost its tail and gone quiet may never reach its old length.
    if now >= until && (to >= sequence || consumer.backlog == 0 && now >= until + 30 * DISTRUST) {
        audit.distrust = Distrust::default();
    }
    Ok(to)
}

/// Records this build's handlers as covered. If some were not, returns where to start reading for them: NATS does not
/// rewind a consumer for a new filter, and an older replica may have acknowledged events that a new handler needs.
fn cover_new_handlers(shared: &Shared, audit: &mut Audit) -> Option<u64> {
    let mut covered = BTreeSet::new();
    for handler in shared
        .service
        .registry
        .handlers
        .values()
        .filter(|handler| handler.view.is_none())
    {
        covered.extend(
            handler
                .filters()
                .into_iter()
                .map(|filter| (handler.name.to_string(), filter.to_string())),
        );
    }
    let since = covered
        .difference(&audit.covered)
        .map(|(handler, _)| shared.history.first_seen(handler))
        .min();
    audit.covered = covered;
    let since = since?;
    Some(
        audit
            .checkpoints
            .iter()
            .rfind(|checkpoint| checkpoint.at < since)
            .map_or(0, |checkpoint| checkpoint.read_to),
    )
}

/// The sequence up to which a consumer has acknowledged all that there is for it, which is at least `floor`.
/// `last_before` is a sequence that the stream had reached before the consumer was asked.
pub(super) async fn acknowledged_to(
    shared: &Shared,
    subscription: &Subscription,
    consumer: &ConsumerState,
    state: &StreamState,
    floor: u64,
    last_before: u64,
) -> Result<u64, Error> {
    let acknowledged = consumer.acknowledged.max(floor);
    if consumer.backlog > 0 || acknowledged >= last_before {
        return Ok(acknowledged);
    }
    if !state.is_replicated {
        return Ok(last_before);
    }
    // The consumer may run on a node that is behind, and has yet to see its next message.
    let filters = Vec::from_iter(consumer.filters.iter().cloned());
    let after = acknowledged.max(consumer.delivered);
    let next = first_match(&*shared.bus, &subscription.stream, after, &filters).await?;
    Ok(next.map_or(last_before, |next| last_before.min(next - 1)))
}

fn input(
    shared: &Shared,
    subscription: &Subscription,
    stored: &StoredMessage,
    provenance: Provenance,
) -> Option<Input> {
    match stored.event() {
        Ok(event) => is_for(shared, &event).then(|| Input::event(event, provenance)),
        Err(error) => {
            let subject = &stored.message().subject;
            let is_subscribed = subscription
                .filters
                .iter()
                .any(|filter| subject_matches(filter, subject));
            is_subscribed.then(|| Input::unreadable(stored, &error))
        }
    }
}

/// A saga's events are routed by the plan that they carry, which may name events that this build does not.
fn is_for(shared: &Shared, event: &Envelope) -> bool {
    let registry = &shared.service.registry;
    event.topic().is_internal()
        || event
            .saga
            .as_ref()
            .is_some_and(|saga| registry.participants.contains_key(saga.kind.as_str()))
        || registry.reactions.contains_key(&event.payload.name)
}
