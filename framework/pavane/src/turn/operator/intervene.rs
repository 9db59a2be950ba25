//! Retries, discards or resolves a handler's work at an operator's command.

use pavane_protocol::{
    Action, ActionTaken, Cause, ForwardResult, Intervention, Json, NextAction, OperatorCommand,
    Payload, Phase, Resolution, Role, Target, Timestamp,
};

use super::precondition::{self, WorkStatus};
use super::{Response, cause_of};
use crate::Failure;
use crate::handler::definition::Serves;
use crate::record::key::{Key, Tag};
use crate::record::{JobState, Origin, Work, WorkKey, built_in};
use crate::store::StoreResult;
use crate::turn::dead_letter;
use crate::turn::participant::advance;
use crate::turn::participant::work::{self, Assignment};
use crate::turn::state::TurnState;
use pavane_events::dynamic::EventDefinition;
use pavane_events::dynamic::StepDefinition;

const NO_SUCH_WORK: &str = "there is no such work, or it is done";

pub(super) async fn intervene(
    turn: &mut TurnState<'_>,
    target: &Target,
    command: &OperatorCommand,
    given_at: Timestamp,
    origin: &mut Origin,
) -> StoreResult<Response> {
    let Some(key) = key_of(target) else {
        return Ok(Response::Refused(NO_SUCH_WORK.into()));
    };
    let Some(work) = turn.records.fetch(&key).await? else {
        return Ok(Response::Refused(NO_SUCH_WORK.into()));
    };
    origin.saga = work.origin.saga.clone();
    origin.trace = work.origin.trace.clone();

    if let Some(claim) = work.claim() {
        let reason = format!(
            "replica {} has been running it since {}",
            claim.holder, claim.since
        );
        return Ok(Response::Refused(reason));
    }
    let role = Assignment::of(turn.service, &work).map(|assignment| assignment.role);
    let Some(phase) = current_phase(&work, role.as_ref()) else {
        return Ok(Response::Refused("it has nothing to do at present".into()));
    };
    let status = WorkStatus {
        phase,
        parking: work.parking(),
    };
    if let Err(change) = precondition::check(command, given_at, status) {
        return Ok(Response::Refused(format!("{change}: look at it again")));
    }

    let intervention = Intervention {
        action: match command.action {
            Action::Retry(_) => ActionTaken::Retried,
            Action::Discard(_) => ActionTaken::Discarded,
            _ => ActionTaken::Resolved,
        },
        handler: work.handler.clone(),
        step: role.and_then(|role| role.index()),
        phase,
    };
    let result = if work.handler == built_in::DEAD_LETTER {
        dead_letter::release(turn, &key, work, intervention.action)?
    } else {
        take_action(turn, &key, work, phase, command)
    };
    match result {
        Ok(()) => Ok(Response::Intervened(describe(&intervention), intervention)),
        Err(reason) => Ok(Response::Refused(reason)),
    }
}

/// The record that a target names, if that can be a handler's work.
fn key_of(target: &Target) -> Option<WorkKey> {
    match target {
        Target::Step(run, handler) => Some(Work::step_key(*run, handler)),
        Target::Job(job) => {
            let key = Key::of(&hex::decode(job.trim()).ok()?);
            match key.tag()? {
                Tag::Step | Tag::Inbox | Tag::Timer => Some(WorkKey::assume(key)),
                _ => None,
            }
        }
    }
}

/// The phase that the work is in, unless it waits for an event.
fn current_phase(work: &Work, role: Option<&Role>) -> Option<Phase> {
    let Some(role) = role else {
        return Some(work.phase());
    };
    match work.step.next_action(role) {
        Some(NextAction::Run(phase)) => Some(phase),
        Some(NextAction::Finish) => Some(Phase::Forward),
        None if work.step.awaits_finish() => Some(Phase::Forward),
        _ => None,
    }
}

/// The error says why the command is refused.
fn take_action(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    phase: Phase,
    command: &OperatorCommand,
) -> Result<(), String> {
    let Some(assignment) = Assignment::of(turn.service, &work) else {
        return discard_without_handler(turn, key, work, &command.action);
    };

    if let Action::Retry(_) = command.action {
        if work.job.is_none() {
            return Err("it has not failed".into());
        }
        work::drop_job(turn, key, &mut work);
        work.set_job_state(phase, JobState::Ready { trusted: false });
    } else if let Phase::Complete | Phase::Compensate = phase {
        check_gives_no_event(&command.action, phase)?;
        work::drop_job(turn, key, &mut work);
        work.step.verdict_carried_out();
    } else {
        let (result, event) = forward_result(command, &work, &assignment, phase)?;
        work::drop_job(turn, key, &mut work);
        advance::end_forward(turn, &mut work, &assignment, result, event.map(Into::into));
    }
    work::save_and_revisit(turn, key, work);
    Ok(())
}

fn discard_without_handler(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    action: &Action,
) -> Result<(), String> {
    // A saga waits for its step, so only a build that has the handler can end a step.
    if !matches!(action, Action::Discard(_)) || key.is(Tag::Step) {
        return Err(format!("this build has no handler `{}`", work.handler));
    }
    work::drop_job(turn, key, &mut work);
    turn.horizon
        .write_inbox_record(&mut turn.records, key, work.latest);
    Ok(())
}

/// Only the forward phase of a step ends with an event.
fn check_gives_no_event(action: &Action, phase: Phase) -> Result<(), String> {
    match action {
        Action::Resolve(_, Resolution::Succeeded(_) | Resolution::Rejected(_)) => Err(format!(
            "its {phase} phase has no output: resolve it as done"
        )),
        _ => Ok(()),
    }
}

/// How a discard or a resolve ends a forward phase, and the event that says so.
fn forward_result(
    command: &OperatorCommand,
    work: &Work,
    assignment: &Assignment<'_>,
    phase: Phase,
) -> Result<(ForwardResult, Option<Payload>), String> {
    if let Serves::Step { saga, index, .. } = &assignment.handler.spec.serves {
        return step_result(command, work, &assignment.role, saga.step(*index));
    }
    check_gives_no_event(&command.action, phase)?;
    match command.action {
        Action::Resolve(..) => Ok((ForwardResult::Succeeded, None)),
        // A guest that is discarded did nothing, and so has nothing to complete or compensate.
        _ => Ok((ForwardResult::Skipped, None)),
    }
}

fn step_result(
    command: &OperatorCommand,
    work: &Work,
    role: &Role,
    step: &StepDefinition,
) -> Result<(ForwardResult, Option<Payload>), String> {
    let may_reject = work.step.may_reject_now(role);
    let failed_by_command = (ForwardResult::Rejected(cause_of(command)), None);
    match &command.action {
        Action::Resolve(_, Resolution::Succeeded(body)) => Ok((
            ForwardResult::Succeeded,
            Some(checked_event(&step.output, body)?),
        )),
        Action::Resolve(_, Resolution::Done) => Err(format!(
            "say how the step ended, with the body of `{}` or of its rejection",
            step.output.name
        )),
        _ if role.must_succeed() => {
            Err("the step lies past the pivot, so it can only succeed".into())
        }
        // The operator states that the step did not happen, so this holds for a pivot that has
        // begun.
        Action::Resolve(_, Resolution::Rejected(body)) => match &step.rejection {
            Some(rejection) => {
                let event = checked_event(rejection, body)?;
                Ok((
                    ForwardResult::Rejected(Cause::Rejected(event.clone())),
                    Some(event),
                ))
            }
            None if may_reject => {
                Err("the step has no rejection: discard it to abort the saga".into())
            }
            // Such a pivot could otherwise never be recorded as not having happened.
            None => Ok(failed_by_command),
        },
        _ if may_reject => Ok(failed_by_command),
        _ => Err(
            "the pivot has begun, and may have taken effect: find out whether it did, and \
                  resolve it as succeeded or rejected"
                .into(),
        ),
    }
}

/// The event with this body, provided that the body fits the event's type.
fn checked_event(definition: &EventDefinition, body: &Json) -> Result<Payload, String> {
    let event = definition.payload(body.clone());
    definition
        .check(&event)
        .map_err(|error| Failure::from(error).message)?;
    Ok(event)
}

/// Says in words which action was taken.
fn describe(intervention: &Intervention) -> String {
    let phase = intervention.phase;
    match (intervention.action, phase) {
        (ActionTaken::Retried, _) => "it is being tried again".into(),
        (ActionTaken::Resolved, _) => format!("its {phase} phase is recorded as resolved by hand"),
        (ActionTaken::Discarded, Phase::Compensate) => {
            "its compensation is discarded, so it is not undone".into()
        }
        (ActionTaken::Discarded, Phase::Complete) => {
            "its completion is discarded, so it is not completed".into()
        }
        (ActionTaken::Discarded, _) if intervention.step.is_some() => {
            "the step is discarded, which aborts its saga".into()
        }
        (ActionTaken::Discarded, _) => "it is discarded".into(),
    }
}
