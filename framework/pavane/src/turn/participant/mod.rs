//! Drives the state machine of each step, guest, reaction and timer.
//!
//! This file takes in what happens to a piece of work. [`advance`] then asks the state machine what
//! is to be done, and does all of that which runs no handler.

pub(super) mod advance;
pub(super) mod failure;
pub(super) mod finish;
pub(super) mod timer;
pub(super) mod work;

use pavane_protocol::{
    Cause, EventId, ForwardResult, NextAction, Phase, RawVerdict, Role, Signal, Topic,
    VerdictMethods,
};

use self::work::Assignment;
use super::agenda::{ParticipantMessage, Task};
use super::input::{Delivery, NewDeadLetter, Provenance};
use super::state::TurnState;
use crate::Failure;
use crate::handler::registered::Handler;
use crate::record::key::Tag;
use crate::record::{DeadLetter, JobState, Origin, Work, WorkKey};
use crate::store::StoreResult;

pub(super) fn receive(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    message: ParticipantMessage,
) -> StoreResult<()> {
    let existing = turn.records.get(key)?;
    match (message, existing) {
        (ParticipantMessage::Trigger(handler, delivery), existing) => {
            receive_event(turn, key, existing, &handler, &delivery, None);
        }
        (ParticipantMessage::Signal(handler, delivery, signal), mut existing) => {
            // A result that was accepted earlier in this turn is announced before an abort can
            // silence the step.
            let has_result = existing.as_ref().is_some_and(|work| work.result.is_some());
            if has_result && abort_cause(&signal).is_some() {
                advance::advance(turn, key)?;
                existing = turn.records.get(key)?;
            }
            receive_event(turn, key, existing, &handler, &delivery, Some(&signal));
        }
        // The other messages mean nothing to work that does not exist.
        (_, None) => {}
        (ParticipantMessage::VerdictWithoutHandler(verdict), Some(work)) => {
            keep_what_is_owed(turn, key, work, &verdict);
        }
        (ParticipantMessage::ChildReady { outputs, origin }, Some(mut work)) => {
            work.step.child_ready();
            work.payloads.extend(outputs);
            work.origin.trace = origin.trace;
            work::save_and_revisit(turn, key, work);
        }
        (
            ParticipantMessage::ChildVerdict {
                verdict,
                is_settled,
                origin,
            },
            Some(mut work),
        ) => {
            work.origin.trace = origin.trace;
            if let RawVerdict::Abort(cause) = verdict {
                reject_for_child(turn, &mut work, cause);
            }
            if is_settled {
                work.step.child_settled();
            }
            work::save_and_revisit(turn, key, work);
        }
        (ParticipantMessage::RunForgotten, Some(mut work)) => {
            work.is_forgettable = true;
            work::save(turn, key, &work);
        }
    }
    Ok(())
}

/// Takes in a signal, or without one the event that triggers a guest or a reaction.
fn receive_event(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    existing: Option<Work>,
    handler: &Handler,
    delivery: &Delivery,
    signal: Option<&Signal>,
) {
    let event = &delivery.event;
    let Some(role) = handler.role(event.saga.as_ref(), None) else {
        return;
    };

    let stored = match &existing {
        Some(work) if work.identity.is_some() => Stored::Work,
        Some(_) => Stored::OnlyResult,
        None if turn.records.exists(key) => Stored::InboxRecord,
        None => Stored::Nothing,
    };
    let is_commit_for_step = role.index().is_some()
        && matches!(
            signal,
            Some(Signal::Verdict {
                verdict: RawVerdict::Commit,
                ..
            })
        );
    match dedupe(
        stored,
        turn.horizon.is_too_old(delivery),
        is_commit_for_step,
    ) {
        Dedupe::Accept => {}
        Dedupe::Ignore => return,
        Dedupe::TooOld => return park_as_too_old(turn, delivery),
    }

    let mut work = existing.unwrap_or_else(|| Work {
        handler: handler.name.clone(),
        is_forgettable: key.is(Tag::Inbox),
        ..Work::default()
    });
    let before = work.step.clone();
    match signal {
        None => work.step.trigger(),
        Some(verdict) if matches!(event.topic(), Topic::Verdict(_)) => {
            work.step.receive_reminder(&role, verdict);
        }
        Some(signal) => work.step.receive(&role, signal),
    }
    if work.step == before {
        return;
    }

    keep_from_event(turn, key, &mut work, handler, delivery, signal);
    // The owner would not ask the pivot to reject if it had heard that the pivot has begun.
    if let Some(Signal::CancelPivot(_)) = signal
        && let Some(has_begun) = work.step.begun_pivot(&role)
    {
        turn.publish_signal(&work.origin, has_begun, None);
    }
    if delivery.provenance == Provenance::Suspect {
        work::save_and_revisit_as_suspect(turn, key, work);
    } else {
        work::save_and_revisit(turn, key, work);
    }
}

/// What the store holds for the handler that an event is offered to.
#[derive(Clone, Copy)]
enum Stored {
    Nothing,
    /// The handler has dealt with this event.
    InboxRecord,
    /// Work that only a `finish` has made. It does not show that the step has not run already, and
    /// been forgotten.
    OnlyResult,
    Work,
}

#[derive(Debug, PartialEq, Eq)]
enum Dedupe {
    /// The state machine gets the event, and can tell by itself if it is a duplicate.
    Accept,
    Ignore,
    /// Nobody can tell whether the event has been handled.
    TooOld,
}

fn dedupe(stored: Stored, is_too_old: bool, is_commit_for_step: bool) -> Dedupe {
    match stored {
        Stored::Work => Dedupe::Accept,
        Stored::InboxRecord => Dedupe::Ignore,
        Stored::Nothing | Stored::OnlyResult if is_too_old => Dedupe::TooOld,
        // A step runs before its saga commits, so this one has been forgotten. A new record would
        // let its trigger in again.
        Stored::Nothing if is_commit_for_step => Dedupe::Ignore,
        Stored::Nothing | Stored::OnlyResult => Dedupe::Accept,
    }
}

fn park_as_too_old(turn: &mut TurnState<'_>, delivery: &Delivery) {
    if delivery.provenance == Provenance::History {
        return;
    }
    let event = &delivery.event;
    let error = format!(
        "the event is from {}, too old to tell whether it has been handled",
        event.time
    );
    let letter = NewDeadLetter::new(event.id, DeadLetter::unhandled(event), error);
    turn.agenda.push(Task::DeadLetter(letter));
}

/// Copies into the work what its methods will need of an event that has changed its state.
fn keep_from_event(
    turn: &TurnState<'_>,
    key: &WorkKey,
    work: &mut Work,
    handler: &Handler,
    delivery: &Delivery,
    signal: Option<&Signal>,
) {
    let event = &delivery.event;
    let is_trigger = matches!(signal, None | Some(Signal::Succeeded { .. }));
    if is_trigger && work.step.is_open() {
        work.payloads.push(event.payload.clone());
    }
    if let Some(cause) = signal.and_then(abort_cause) {
        let owes = work.owes.unwrap_or(handler.spec.obligations());
        work.abort = owes.compensation.then(|| cause.clone());
    }

    work.identity = Some(event.id);
    if key.is(Tag::Step) {
        if let Some(saga) = &event.saga {
            work.identity = Some(EventId(saga.run.0));
        }
        // If a `finish` made the record, it could not know that the saga exists.
        if work.origin.saga.is_none() {
            work.is_forgettable = false;
        }
    }

    // A guest's bare `#[key]` must mean the same in each of its phases, so the first address stays.
    let to = work.origin.to.take().or(event.to.clone());
    work.origin = Origin {
        to,
        ..Origin::of(event)
    };
    work.latest = work.latest.max(event.time).max(turn.now());
}

fn abort_cause(signal: &Signal) -> Option<&Cause> {
    match signal {
        Signal::Verdict {
            verdict: RawVerdict::Abort(cause),
            ..
        } => Some(cause),
        _ => None,
    }
}

/// Makes a job of the completion or compensation that a removed handler owes. The job waits for a
/// build that has the handler, and is parked if none comes.
fn keep_what_is_owed(turn: &mut TurnState<'_>, key: &WorkKey, mut work: Work, verdict: &Signal) {
    let owes = work.owes.unwrap_or_default();
    // A guest waits for nobody, so that role shows whether there is anything to do at all.
    let role = Role::guest(VerdictMethods {
        compensates: owes.compensation,
        early: true,
        completes: owes.completion,
    });
    work.step.receive(&role, verdict);
    let Some(NextAction::Run(phase @ (Phase::Complete | Phase::Compensate))) =
        work.step.next_action(&role)
    else {
        return;
    };
    if work.job.as_ref().is_some_and(|job| job.phase == phase) {
        return;
    }

    if let Some(cause) = abort_cause(verdict) {
        work.abort = Some(cause.clone());
    }
    work::drop_job(turn, key, &mut work);
    work.set_job_state(phase, JobState::Ready { trusted: false });
    work::save_and_revisit(turn, key, work);
}

/// A step whose child saga is aborted rejects, with the child's cause.
fn reject_for_child(turn: &mut TurnState<'_>, work: &mut Work, cause: Cause) {
    if work.step.is_open()
        && let Some(assignment) = Assignment::of(turn.service, work)
    {
        advance::end_forward(
            turn,
            work,
            &assignment,
            ForwardResult::Rejected(cause),
            None,
        );
    }
}

/// Does whatever [`work::save`] had the record wait for.
pub(super) fn work_is_due(turn: &mut TurnState<'_>, key: &WorkKey) -> StoreResult<()> {
    let Some(mut work) = turn.records.get(key)? else {
        turn.horizon.expire(&mut turn.records, key);
        return Ok(());
    };
    let phase = work.phase();
    match work.job_state() {
        Some(JobState::Claimed(claim)) => {
            let lost = Failure::retry(format_args!(
                "the attempt on replica {} was never heard of again",
                claim.holder
            ));
            failure::record(turn, key, work, phase, lost);
        }
        Some(JobState::Later(due) | JobState::Queued(due)) => {
            // Work that fell due before this process started may be what ended the last one.
            let trusted = work.failed_attempts() == 0 && !turn.may_have_crashed_on(*due);
            work.set_job_state(phase, JobState::Ready { trusted });
            work::save_and_revisit(turn, key, work);
        }
        // Saving work whose time is up deletes it.
        _ => work::save(turn, key, &work),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_event_is_trusted_only_to_work_that_remembers_its_saga() {
        assert_eq!(dedupe(Stored::Work, true, false), Dedupe::Accept);
        assert_eq!(dedupe(Stored::InboxRecord, true, false), Dedupe::Ignore);
        assert_eq!(dedupe(Stored::OnlyResult, true, false), Dedupe::TooOld);
        assert_eq!(dedupe(Stored::Nothing, true, false), Dedupe::TooOld);
    }

    #[test]
    fn a_recent_event_is_accepted_unless_it_has_been_handled() {
        assert_eq!(dedupe(Stored::Nothing, false, false), Dedupe::Accept);
        assert_eq!(dedupe(Stored::OnlyResult, false, false), Dedupe::Accept);
        assert_eq!(dedupe(Stored::InboxRecord, false, false), Dedupe::Ignore);
    }

    #[test]
    fn a_commit_makes_no_record_for_a_step_that_has_been_forgotten() {
        assert_eq!(dedupe(Stored::Nothing, false, true), Dedupe::Ignore);
        assert_eq!(dedupe(Stored::Work, false, true), Dedupe::Accept);
    }
}
