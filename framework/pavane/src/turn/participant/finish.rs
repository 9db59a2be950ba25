//! Takes in the results that come for waiting steps, and parks those that no step will use.

use pavane_protocol::{EventId, Finish, ForwardResult, Payload};

use super::advance;
use super::work::{self, Assignment};
use crate::Error;
use crate::handler::method::Answer;
use crate::record::{Origin, ResultKind, StepResult, Work, WorkKey, built_in};
use crate::store::StoreResult;
use crate::turn::agenda::Task;
use crate::turn::command::{FinishStep, JoinAsGuest};
use crate::turn::replies::Caller;
use crate::turn::state::TurnState;

/// Keeps a result for its step, which uses it at once if it is waiting.
pub(in crate::turn) async fn accept(
    turn: &mut TurnState<'_>,
    finish: FinishStep,
    caller: Option<Caller>,
) -> StoreResult<Result<Finish, Error>> {
    let key = finish.key();
    let mut work = match turn.records.get(&key)? {
        Some(work) => work,
        None => work_for_early_result(turn, &finish).await?,
    };
    let StepResult { kind, event } = finish.result;
    let envelope = turn.new_event(&work.origin, event);
    if let Err(error) = turn.outgoing.check_size(&envelope) {
        return Ok(Err(error));
    }
    let event = envelope.payload;

    let answer = match work.step.finish() {
        Finish::Duplicate => compare_with_standing_result(&work, kind),
        answer => answer,
    };
    let knows_saga = work.origin.saga.is_some();
    // A handler's `finish` has no caller who would learn that its success came to nothing.
    let would_be_lost = kind == ResultKind::Success && caller.is_none();
    match answer {
        Finish::Accepted => {
            work.result = Some(StepResult { kind, event });
            work.accepted = Some(kind);
            work::save_and_revisit(turn, &key, work);
        }
        Finish::TooLate if would_be_lost => {
            park_unused(turn, &key, &work, event, "its saga was aborted first");
        }
        Finish::Conflict if would_be_lost => {
            park_unused(turn, &key, &work, event, "its step had ended otherwise");
        }
        _ => {}
    }

    if knows_saga || answer == Finish::Conflict {
        Ok(Ok(answer))
    } else {
        Ok(Ok(Finish::Unknown))
    }
}

/// The work of a step that has heard nothing yet. Another step of this service may know the saga.
async fn work_for_early_result(turn: &mut TurnState<'_>, finish: &FinishStep) -> StoreResult<Work> {
    let registry = &turn.service.registry;
    let handler = &registry.handlers[&finish.handler];
    let mut sibling_keys = Vec::new();
    for sibling in registry.participants_of(&finish.kind) {
        sibling_keys.push(Work::step_key(finish.run, &sibling.name));
    }
    turn.load(sibling_keys.iter().map(WorkKey::untyped).collect())
        .await?;

    let mut work = Work {
        handler: finish.handler.clone(),
        is_forgettable: true,
        latest: turn.now(),
        ..Work::default()
    };
    for key in &sibling_keys {
        // A sibling that may be forgotten, or knows of an abort, does not show that this step is
        // still open.
        if let Some(sibling) = turn.records.get(key)?
            && !sibling.is_forgettable
            && !sibling.step.is_aborted()
            && handler.role(sibling.origin.saga.as_ref(), None).is_some()
        {
            work.identity = Some(EventId(finish.run.0));
            work.origin = Origin::in_saga(sibling.origin.saga);
            work.is_forgettable = false;
        }
    }
    Ok(work)
}

/// The answer for a result that comes after another one, or after the step has ended.
fn compare_with_standing_result(work: &Work, kind: ResultKind) -> Finish {
    // A record of format 1 has only the result itself.
    let accepted = work
        .accepted
        .or(work.result.as_ref().map(|result| result.kind));
    let has_ended_so = match kind {
        ResultKind::Success => work.step.has_succeeded(),
        ResultKind::Rejection => work.step.has_rejected(),
    };
    if accepted == Some(kind) || has_ended_so {
        Finish::Duplicate
    } else if work.result.is_none() && work.step.is_open() {
        Finish::TooLate
    } else {
        Finish::Conflict
    }
}

/// Records that a guest has done its forward work, unless its saga is known to be aborted.
pub(in crate::turn) fn join(turn: &mut TurnState<'_>, join: JoinAsGuest) -> StoreResult<Finish> {
    let key = join.key();
    let mut work = turn.records.get(&key)?.unwrap_or_else(|| Work {
        handler: join.handler,
        identity: Some(EventId(join.saga.run.0)),
        origin: Origin::in_saga(Some(join.saga)),
        latest: turn.now(),
        ..Work::default()
    });

    let answer = work.step.finish();
    if answer == Finish::Accepted
        && let Some(assignment) = Assignment::of(turn.service, &work)
    {
        work.promise(assignment.handler.spec.obligations());
        let event = Some(join.event.into());
        advance::end_forward(
            turn,
            &mut work,
            &assignment,
            ForwardResult::Succeeded,
            event,
        );
        work::save_and_revisit(turn, &key, work);
    }
    Ok(answer)
}

/// A step has answered by itself, after a result was accepted for it. If both are successes, or
/// both rejections, the accepted result becomes the step's answer.
pub(in crate::turn) fn prefer_accepted_result(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    work: &mut Work,
    answer: Answer,
) -> Answer {
    if let Answer::Waits = answer {
        return answer;
    }
    let Some(accepted) = work.result.take() else {
        return answer;
    };
    match (answer, accepted.kind) {
        (Answer::Succeeded(_), ResultKind::Success) => Answer::Succeeded(accepted.event),
        (Answer::Rejected(_), ResultKind::Rejection) => Answer::Rejected(accepted.event),
        (answer, _) => {
            let why = "its step gave another answer, and did not wait";
            park_unused(turn, key, work, accepted.event, why);
            answer
        }
    }
}

/// Takes out an accepted result that the step can no longer use, and tells whether there was one.
pub(super) fn drop_unusable_result(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    work: &mut Work,
) -> bool {
    if !work.step.has_no_use_for_result() {
        return false;
    }
    let Some(result) = work.result.take() else {
        return false;
    };
    // A rejection has had its way if the step never succeeded.
    if result.kind == ResultKind::Success || work.step.has_succeeded() {
        park_unused(
            turn,
            key,
            work,
            result.event,
            "its step ended without waiting for it",
        );
    }
    true
}

/// Parks a result that no step used. Its sender was told that it is kept, or cannot be told that it
/// is not, so an operator has to see it.
pub(super) fn park_unused(
    turn: &mut TurnState<'_>,
    step_key: &WorkKey,
    step: &Work,
    result: Payload,
    why: &str,
) {
    // A result that comes several times gets the same id, and so is parked once.
    let id = EventId::derived(&result.name, &[&step_key.0[..], &result.body.0].concat());
    let error = format!(
        "the result `{}` for {} was not used, because {why}: deal with it by hand, and then \
         discard this",
        result.name, step.handler
    );
    let work = Work {
        handler: built_in::UNUSED_RESULT.into(),
        identity: Some(id),
        origin: step.origin.clone(),
        payloads: vec![result],
        is_forgettable: true,
        latest: turn.now(),
        ..Work::default()
    };
    turn.agenda.push(Task::ParkOnce {
        key: Work::inbox_key(id, built_in::UNUSED_RESULT),
        work: Box::new(work),
        error,
    });
}
