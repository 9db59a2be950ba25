//! Records what came of a job: its effects, and the end of its phase.

use pavane_protocol::{Cause, ForwardResult, Payload, Phase};

use crate::handler::method::Answer;
use crate::handler::requests::ParentStep;
use crate::record::{Work, WorkKey};
use crate::turn::command::{Command, StartSaga};
use crate::turn::effects;
use crate::turn::participant::work::{self, Assignment};
use crate::turn::participant::{advance, failure, finish};
use crate::turn::replies::FreshStart;
use crate::turn::state::{StepEvent, TurnState};
use crate::{Context, Error, Failure, Result};
use pavane_events::dynamic::SagaDefinition;

/// `outcome` must have been through [`effects::validate`].
pub(super) fn record(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    context: Context,
    outcome: Result<Answer>,
) {
    let phase = context.call.phase;
    if phase == Phase::Forward
        && outcome.is_ok()
        && let Some(handler) = turn.service.registry.handlers.get(&work.handler)
    {
        work.promise(handler.spec.obligations());
    }
    let Some(assignment) = Assignment::of(turn.service, &work) else {
        return;
    };

    let fresh_start = turn.replies.take_fresh_start(key);
    let mut answer = match outcome {
        Ok(Answer::Rejected(_)) if !work.step.may_reject_now(&assignment.role) => {
            return failure::record(
                turn,
                key,
                work,
                phase,
                Failure::fatal(failure::CANNOT_REJECT),
            );
        }
        Ok(answer) => answer,
        Err(problem) => {
            if let Some(start) = fresh_start
                && let Some(error @ Error::TooLarge { .. }) = problem.downcast_ref()
            {
                return refuse_start(turn, key, &start, error);
            }
            return failure::record(turn, key, work, phase, problem);
        }
    };
    if phase == Phase::Forward {
        answer = finish::prefer_accepted_result(turn, key, &mut work, answer);
    }

    work.origin.trace = context.call.origin.trace;
    let mut emitter = None;
    if answer.keeps_effects() {
        emitter = effects::apply(turn, &work.origin, context.effects.into_inner()).emitter;
    }
    work::drop_job(turn, key, &mut work);

    if let Phase::Complete | Phase::Compensate = phase {
        work.step.verdict_carried_out();
    } else {
        let (result, payload) = match answer {
            Answer::Done => (ForwardResult::Succeeded, None),
            Answer::Succeeded(event) => (ForwardResult::Succeeded, Some(event)),
            Answer::Skipped(event) => (ForwardResult::Skipped, Some(event)),
            Answer::Rejected(event) => (
                ForwardResult::Rejected(Cause::Rejected(event.clone())),
                Some(event),
            ),
            Answer::Waits => (ForwardResult::Waits, None),
            Answer::Spawns(child, request) => {
                start_child(turn, key, &mut work, &assignment, &child, request);
                (ForwardResult::Spawned, None)
            }
        };
        let event = payload.map(|payload| StepEvent { payload, emitter });
        advance::end_forward(turn, &mut work, &assignment, result, event);
    }
    work::save_and_revisit(turn, key, work);
}

/// The first step's event can never be published, and the caller is still there to be told. So the
/// saga is not started at all.
fn refuse_start(turn: &mut TurnState<'_>, first_step: &WorkKey, start: &FreshStart, error: &Error) {
    turn.records.delete(&start.saga);
    turn.records.delete(first_step);
    turn.replies.refuse_start(start.caller, error);
}

fn start_child(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    work: &mut Work,
    assignment: &Assignment<'_>,
    child: &SagaDefinition,
    request: Payload,
) {
    let id = match &work.origin.saga {
        Some(saga) => saga.run.child_id(&assignment.handler.step),
        None => String::new(),
    };
    let start = StartSaga {
        cause: work.origin.event,
        trace: work.origin.trace.clone(),
        parent: Some(ParentStep {
            step: key.clone(),
            must_succeed: assignment.role.must_succeed(),
        }),
        ..StartSaga::of(child, id.into(), request)
    };
    work.child = Some(start.key());
    turn.agenda.push_command(Command::Start(start));
}
