//! Stores a piece of work, with the time at which it next needs attention.

use pavane_protocol::{Notice, Role, Timestamp};

use super::finish;
use crate::definition::ServiceDefinition;
use crate::handler::registered::Handler;
use crate::record::key::Tag;
use crate::record::{JobState, Origin, Work, WorkKey};
use crate::turn::agenda::{ChangedWork, Task};
use crate::turn::state::TurnState;

/// The handler that does a piece of work, and its place in the saga's own plan.
#[derive(Clone, Copy)]
pub(in crate::turn) struct Assignment<'t> {
    pub handler: &'t Handler,
    pub role: Role,
}

impl<'t> Assignment<'t> {
    /// Gives `None` if this build lacks the handler, or if the work is a step that has not heard of
    /// its saga yet.
    pub fn of(service: &'t ServiceDefinition, work: &Work) -> Option<Self> {
        let handler = service.registry.handlers.get(&work.handler)?;
        let role = handler.role(work.origin.saga.as_ref(), work.owes)?;
        Some(Self { handler, role })
    }
}

/// Stores the work. Work that is done is shrunk to an inbox record, or deleted.
pub(in crate::turn) fn save(turn: &mut TurnState<'_>, key: &WorkKey, work: &Work) {
    let due = next_due(turn, work);
    if work.job.is_some() {
        return turn.records.put(key, work, due);
    }

    let is_done = !work.step.is_open();
    if key.is(Tag::Timer) && is_done {
        turn.records.delete(key);
    } else if key.is(Tag::Inbox) && is_done {
        let latest = if work.is_forgettable {
            work.latest
        } else {
            turn.now()
        };
        turn.horizon
            .write_inbox_record(&mut turn.records, key, latest);
    } else if key.is(Tag::Step) && due.is_some_and(|due| due <= turn.now()) {
        if let Some(result) = &work.result {
            let why = "its step never came to wait for it";
            finish::park_unused(turn, key, work, result.event.clone(), why);
        }
        turn.horizon.forget(&mut turn.records, key, work.latest);
    } else {
        turn.records.put(key, work, due);
    }
}

fn next_due(turn: &TurnState<'_>, work: &Work) -> Option<Timestamp> {
    match work.job_state() {
        Some(JobState::Later(due) | JobState::Queued(due)) => Some(*due),
        Some(JobState::Claimed(claim)) => Some(claim.until),
        Some(JobState::Ready { .. } | JobState::Parked(_)) => None,
        None if work.is_forgettable => Some(turn.horizon.expiry(work.latest)),
        None => None,
    }
}

/// Stores the work, and has the turn ask its state machine what is to be done next.
pub(in crate::turn) fn save_and_revisit(turn: &mut TurnState<'_>, key: &WorkKey, work: Work) {
    let changed = ChangedWork {
        key: key.clone(),
        is_suspect: false,
    };
    revisit(turn, work, changed);
}

/// As [`save_and_revisit`], after an event that may be what kills the process.
pub(super) fn save_and_revisit_as_suspect(turn: &mut TurnState<'_>, key: &WorkKey, work: Work) {
    let changed = ChangedWork {
        key: key.clone(),
        is_suspect: true,
    };
    revisit(turn, work, changed);
}

fn revisit(turn: &mut TurnState<'_>, work: Work, changed: ChangedWork) {
    save(turn, &changed.key, &work);
    turn.records.cache_work(&changed.key, work);
    turn.agenda.note_changed(changed);
}

/// Removes the work's job. If it was parked, operators are told that it no longer is.
pub(in crate::turn) fn drop_job(turn: &mut TurnState<'_>, key: &WorkKey, work: &mut Work) {
    work.latest = work.latest.max(turn.now());
    let parking = work.parking();
    work.job = None;

    if let Some(parking) = parking {
        let origin = Origin {
            event: Some(parking),
            ..work.origin.clone()
        };
        turn.publish_notice(&origin, &Notice::Unparked(parking));
        turn.agenda
            .push(Task::Delete(Work::parked_key(parking).untyped()));
        tracing::info!(service = %turn.service.name, ?key, "parked work is released");
    }
}
