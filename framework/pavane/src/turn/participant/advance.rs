//! Does what a participant's state machine calls for, up to the point where a handler has to run.

use pavane_protocol::{Cause, ForwardResult, NextAction, Phase, Signal};

use super::work::{self, Assignment};
use super::{failure, finish};
use crate::Failure;
use crate::record::{JobState, ResultKind, Work, WorkKey};
use crate::store::StoreResult;
use crate::turn::agenda::{OwnerMessage, Task};
use crate::turn::state::{StepEvent, TurnState};

/// Work for which a method of its handler is to run now.
pub(in crate::turn) struct Runnable<'t> {
    pub work: Work,
    pub assignment: Assignment<'t>,
    pub phase: Phase,
}

/// Follows the state machine until it is at rest, or calls for a method.
pub(in crate::turn) fn advance<'t>(
    turn: &mut TurnState<'t>,
    key: &WorkKey,
) -> StoreResult<Option<Runnable<'t>>> {
    let Some(mut work) = turn.records.take_work(key)? else {
        return Ok(None);
    };
    let Some(assignment) = Assignment::of(turn.service, &work) else {
        wait_for_handler(turn, key, work);
        return Ok(None);
    };
    let step_before = work.step.clone();
    let had_job = work.job.is_some();

    let wanted_phase = loop {
        match work.step.next_action(&assignment.role) {
            None => break None,
            Some(NextAction::Run(phase)) => break Some(phase),
            Some(NextAction::Reject(cause)) => {
                end_forward(
                    turn,
                    &mut work,
                    &assignment,
                    ForwardResult::Rejected(cause),
                    None,
                );
            }
            Some(NextAction::Finish) => {
                if !use_result(turn, &mut work, &assignment) {
                    park_rejection(turn, key, work, &assignment);
                    return Ok(None);
                }
            }
            Some(NextAction::SendVerdictToChild(verdict)) => {
                work.step.verdict_sent_to_child();
                if let Some(child) = &work.child {
                    let message = OwnerMessage::ParentVerdict(verdict, work.origin.clone());
                    turn.agenda.push(Task::Owner(child.clone(), message));
                }
            }
            Some(NextAction::Announce(settlement)) => {
                announce_settlement(turn, &mut work, settlement)
            }
        }
    };

    // An abort or a `finish` may have overtaken the job.
    let is_job_outdated = work
        .job
        .as_ref()
        .is_some_and(|job| Some(job.phase) != wanted_phase);
    if is_job_outdated && !work.step.is_in_flight() {
        work::drop_job(turn, key, &mut work);
    }
    let has_dropped_result = finish::drop_unusable_result(turn, key, &mut work);
    if work.step != step_before || work.job.is_some() != had_job || has_dropped_result {
        work::save(turn, key, &work);
    }

    match wanted_phase {
        Some(phase) if is_free_to_run(&work) => Ok(Some(Runnable {
            work,
            assignment,
            phase,
        })),
        _ => Ok(None),
    }
}

/// Whether the work is not claimed, parked, queued or waiting for a retry.
fn is_free_to_run(work: &Work) -> bool {
    matches!(work.job_state(), None | Some(JobState::Ready { .. }))
}

/// Puts off work whose handler this build lacks, so that a build which has it can do it.
fn wait_for_handler(turn: &mut TurnState<'_>, key: &WorkKey, work: Work) {
    let has_handler = turn.service.registry.handlers.contains_key(&work.handler);
    if !has_handler && is_free_to_run(&work) {
        let phase = work.phase();
        let missing = Failure::newer(format_args!("this build has no handler `{}`", work.handler));
        failure::record(turn, key, work, phase, missing);
    }
}

/// Ends the forward phase with the result that `finish` brought. It gives `false` if that is a
/// rejection, and the step may not reject.
fn use_result(turn: &mut TurnState<'_>, work: &mut Work, assignment: &Assignment<'_>) -> bool {
    let may_reject = work.step.may_reject_now(&assignment.role);
    let usable = work
        .result
        .take_if(|result| result.kind == ResultKind::Success || may_reject);
    let Some(result) = usable else {
        return false;
    };
    let forward_result = match result.kind {
        ResultKind::Success => ForwardResult::Succeeded,
        ResultKind::Rejection => ForwardResult::Rejected(Cause::Rejected(result.event.clone())),
    };
    end_forward(
        turn,
        work,
        assignment,
        forward_result,
        Some(result.event.into()),
    );
    true
}

fn park_rejection(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    assignment: &Assignment<'_>,
) {
    if work.parking().is_some() {
        work::save(turn, key, &work);
    } else {
        let step = assignment.role.index();
        failure::park(
            turn,
            key,
            &mut work,
            Phase::Forward,
            step,
            failure::CANNOT_REJECT.into(),
        );
    }
}

/// Says that the step has completed or compensated, and drops what it no longer needs.
fn announce_settlement(turn: &mut TurnState<'_>, work: &mut Work, settlement: Signal) {
    work.step.announced();
    turn.publish_signal(&work.origin, settlement, None);
    work.payloads.clear();
    work.abort = None;
    work.origin.trace = Default::default();
}

/// Ends the forward phase, and tells the saga's other participants. `event` is the user's event
/// that says so.
pub(in crate::turn) fn end_forward(
    turn: &mut TurnState<'_>,
    work: &mut Work,
    assignment: &Assignment<'_>,
    result: ForwardResult,
    event: Option<StepEvent>,
) {
    let Assignment { handler, role } = assignment;
    let had_result_waiting = work.step.next_action(role) == Some(NextAction::Finish);
    let signal = work.step.end_forward(role, result);

    if work.step.has_succeeded()
        && let Some(event) = &event
    {
        work.payloads.push(event.payload.clone());
    }
    if !work.step.is_open() {
        // A later build's methods may take events that this one's do not, so all are kept or none.
        let owes = work.owes.unwrap_or(handler.spec.obligations());
        if !owes.completion && !owes.compensation {
            work.payloads.clear();
        }
        // A result that is still here was parked, and an operator has now overruled it.
        if had_result_waiting {
            work.result = None;
        }
    }

    let Some(mut signal) = signal else {
        return;
    };
    if let Signal::Waiting { child, .. } = &mut signal
        && let Some(saga) = &work.origin.saga
        && let Some(child_saga) = handler.child()
    {
        *child = Some((child_saga.kind().into(), saga.run.child_id(&handler.step)));
    }
    work.origin.event = Some(turn.publish_signal(&work.origin, signal, event));
}
