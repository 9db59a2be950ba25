//! Retries, discards or resolves a handler's work on an operator's order, if it is still as they saw it.

use pavane_protocol::{
    Action, ActionTaken, Cause, EventId, ForwardResult, Intervention, Json, NextAction,
    OperatorCommand, Payload, Phase, Precondition, Resolution, Role, Target, Timestamp, Version,
};

use super::Turn;
use super::operator::{Answer, Done, cause_of};
use crate::handler::call::Origin;
use crate::handler::definition::Serves;
use crate::handler::plain;
use crate::record::key::{Key, Tag};
use crate::record::{Job, JobState, Work};
use crate::store::StoreResult;
use pavane_events::dynamic::EventDefinition;
use pavane_events::dynamic::StepDefinition;

const NO_SUCH_WORK: &str = "there is no such work, or it is done";

impl Turn<'_> {
    pub(super) async fn intervene(
        &mut self,
        target: &Target,
        order: &OperatorCommand,
        given: Timestamp,
        origin: &mut Origin,
    ) -> StoreResult<Answer> {
        let Some(key) = key_of(target) else {
            return Ok(Err(NO_SUCH_WORK.into()));
        };
        self.load(vec![key.clone()]).await?;
        let Some(work) = self.records.get::<Work>(&key)? else {
            return Ok(Err(NO_SUCH_WORK.into()));
        };
        origin.saga = work.origin.saga.clone();
        origin.trace = work.origin.trace.clone();
        if let Some(claim) = work.claim() {
            return Ok(Err(format!(
                "replica {} has been running it since {}",
                claim.holder, claim.since
            )));
        }
        let role = self.part(&work).map(|(_, role)| role);
        let Some(phase) = phase_of(&work, role.as_ref()) else {
            return Ok(Err("it has nothing to do at present".into()));
        };
        if let Err(change) = check_unchanged(order, target, given, phase, work.parking()) {
            return Ok(Err(format!("{change}: look at it again")));
        }

        let action = match order.action {
            Action::Retry(_) => ActionTaken::Retried,
            Action::Discard(_) => ActionTaken::Discarded,
            _ => ActionTaken::Resolved,
        };
        let step = role.and_then(|role| role.index());
        let intervention = Intervention {
            action,
            handler: work.handler.clone(),
            step,
            phase,
        };
        let result = if work.handler == plain::HELD {
            self.release(&key, work, action == ActionTaken::Retried)?
        } else {
            self.take_action(&key, work, phase, order)
        };
        Ok(result.map(|()| Done {
            account: account(&intervention),
            intervention: Some(intervention),
        }))
    }

    fn take_action(
        &mut self,
        key: &Key,
        mut work: Work,
        phase: Phase,
        order: &OperatorCommand,
    ) -> Result<(), String> {
        let Some((handler, role)) = self.part(&work) else {
            // A saga waits for its step, so only a build that has the handler can end one.
            if !matches!(order.action, Action::Discard(_)) || key.is(Tag::Step) {
                return Err(format!("this build has no handler `{}`", work.handler));
            }
            self.drop_job(key, &mut work);
            self.mark(key, work.latest);
            return Ok(());
        };
        let is_closing = matches!(phase, Phase::Complete | Phase::Compensate);
        let (ending, event) = match (&order.action, &handler.spec.serves) {
            (Action::Retry(_), _) => return self.retry(key, work, phase),
            (_, Serves::Step { saga, index, .. }) if !is_closing => {
                step_ending(order, &work, &role, saga.step(*index))?
            }
            (Action::Resolve(_, Resolution::Done), _) => (ForwardResult::Succeeded, None),
            (Action::Resolve(..), _) => {
                return Err(format!(
                    "its {phase} phase has no output: resolve it as done"
                ));
            }
            // A guest that is discarded did nothing, and so has nothing to complete or undo.
            _ => (ForwardResult::Skipped, None),
        };
        self.drop_job(key, &mut work);
        if is_closing {
            work.step.verdict_carried_out();
        } else {
            self.conclude(
                &mut work,
                &handler,
                &role,
                ending,
                event.map(|event| (event, None)),
            );
        }
        self.touch(key, work, false);
        Ok(())
    }

    fn retry(&mut self, key: &Key, mut work: Work, phase: Phase) -> Result<(), String> {
        if work.job.is_none() {
            return Err("it has not failed".into());
        }
        self.drop_job(key, &mut work);
        work.set(phase, JobState::Ready { trusted: false });
        self.touch(key, work, false);
        Ok(())
    }
}

impl Work {
    /// The event that announced its parking, if it is parked.
    pub(crate) fn parking(&self) -> Option<EventId> {
        match self.job {
            Some(Job {
                state: JobState::Parked(parking),
                ..
            }) => Some(parking),
            _ => None,
        }
    }
}

/// The record that a target names, if that is a handler's work.
fn key_of(target: &Target) -> Option<Key> {
    let key = match target {
        Target::Job(job) => Key::of(&hex::decode(job.trim()).ok()?),
        Target::Step(run, handler) => Key::step(*run, handler),
    };
    [Tag::Step, Tag::Inbox, Tag::Timer]
        .into_iter()
        .any(|tag| key.is(tag))
        .then_some(key)
}

/// The phase that the work is in, unless it waits for an event.
fn phase_of(work: &Work, role: Option<&Role>) -> Option<Phase> {
    let Some(role) = role else {
        return Some(work.job.as_ref().map_or(Phase::Forward, |job| job.phase));
    };
    match work.step.next_action(role) {
        Some(NextAction::Run(phase)) => Some(phase),
        Some(NextAction::Finish) => Some(Phase::Forward),
        None if work.step.awaits_finish() => Some(Phase::Forward),
        _ => None,
    }
}

/// Says what has changed since the order was given, if anything has.
fn check_unchanged(
    order: &OperatorCommand,
    target: &Target,
    given: Timestamp,
    phase: Phase,
    parking: Option<EventId>,
) -> Result<(), String> {
    const PARKED_SINCE: &str = "it has been parked since the order was given";
    const RELEASED: &str = "it is no longer parked";
    if let Some(Precondition::Work {
        phase: seen_phase,
        parking: seen_parking,
    }) = order.seen
    {
        return match (seen_parking, parking) {
            _ if seen_phase != phase => Err(format!(
                "the order was given for its {seen_phase} phase, and it is now in its {phase} phase"
            )),
            (None, Some(_)) => Err(PARKED_SINCE.into()),
            (Some(_), None) => Err(RELEASED.into()),
            (Some(seen), Some(now)) if seen != now => {
                Err("it has been tried and parked again since".into())
            }
            _ => Ok(()),
        };
    }
    // The order does not say what was seen, so it holds only where it cannot have been meant for something else.
    match (&order.action, target, parking) {
        (Action::Retry(_), ..) => Ok(()),
        // Event ids rise with time.
        (.., Some(parking)) if parking.0 > Version::at(given).uuid(u64::MAX) => {
            Err(PARKED_SINCE.into())
        }
        (.., Some(_)) => Ok(()),
        (_, Target::Job(_), None) => Err(RELEASED.into()),
        // No phase comes before the forward one, and a step's resolution fits only one side of the verdict.
        (Action::Discard(_), ..) if matches!(phase, Phase::Complete | Phase::Compensate) => Err(
            format!("the order names no phase, and the step has moved on to its {phase} phase"),
        ),
        _ => Ok(()),
    }
}

/// How a discard or a resolve ends a step's forward phase, and the event that says so.
fn step_ending(
    order: &OperatorCommand,
    work: &Work,
    role: &Role,
    step: &StepDefinition,
) -> Result<(ForwardResult, Option<Payload>), String> {
    let checked = |info: &EventDefinition, body: &Json| {
        let event = info.payload(body.clone());
        info.check(&event)
            .map(|()| event)
            .map_err(|error| crate::Failure::from(error).message)
    };
    match &order.action {
        Action::Resolve(_, Resolution::Succeeded(body)) => Ok((ForwardResult::Succeeded, Some(checked(&step.output, body)?))),
        Action::Resolve(_, Resolution::Done) => {
            Err(format!("say how the step ended, with the body of `{}` or of its rejection", step.output.name))
        }
        _ if role.must_succeed() => Err("the step lies past the pivot, so it can only succeed".into()),
        // This is a person's statement that the step did not happen, so it holds for a pivot that has begun too.
        Action::Resolve(_, Resolution::Rejected(body)) => match &step.rejection {
            Some(rejection) => {
                let event = checked(rejection, body)?;
                Ok((ForwardResult::Rejected(Cause::Rejected(event.clone())), Some(event)))
            }
            None if work.step.may_reject(role) => Err("the step has no rejection: discard it to abort the saga".into()),
            // Such a pivot could otherwise never be recorded as not having happened.
            None => Ok((ForwardResult::Rejected(cause_of(order)), None)),
        },
        _ if !work.step.may_reject(role) => Err(
            "the pivot has begun, and may have taken effect: find out whether it did, and resolve it as succeeded or rejected"
                .into(),
        ),
        _ => Ok((ForwardResult::Rejected(cause_of(order)), None)),
    }
}

/// Says in words which action was taken.
fn account(
    Intervention {
        action,
        step,
        phase,
        ..
    }: &Intervention,
) -> String {
    match (action, phase) {
        (ActionTaken::Retried, _) => "it is being tried again".into(),
        (ActionTaken::Resolved, _) => format!("its {phase} phase is recorded as resolved by hand"),
        (ActionTaken::Discarded, Phase::Compensate) => {
            "its compensation is discarded, so it is not undone".into()
        }
        (ActionTaken::Discarded, Phase::Complete) => {
            "its completion is discarded, so it is not completed".into()
        }
        (ActionTaken::Discarded, _) if step.is_some() => {
            "the step is discarded, which aborts its saga".into()
        }
        (ActionTaken::Discarded, _) => "it is discarded".into(),
    }
}
