//! What becomes of a failed attempt: a pause and another attempt, an undo, or parking.

use pavane_protocol::{Cause, ForwardResult, HandlerFailure, Notice, Phase, Role, StepIndex};

use super::work::parked_key;
use super::{Turn, timer};
use crate::Failure;
use crate::flaw::Flaw;
use crate::handler::definition::Policy;
use crate::handler::failure::Severity;
use crate::handler::failure::cut_short;
use crate::handler::registry::Handler;
use crate::record::key::Key;
use crate::record::{Job, JobState, Work};

impl Turn<'_> {
    pub(super) fn fail(&mut self, key: &Key, mut work: Work, phase: Phase, failure: Failure) {
        if let Severity::Until(later) = failure.severity {
            work.set(phase, JobState::Later(later));
            return self.save(key, &work);
        }
        let part = self.part(&work);
        let was_outside = work.step.is_in_flight();
        let had_begun = work.step.has_begun();
        work.step.call_failed();
        if let Some(begun) = part
            .as_ref()
            .and_then(|(_, role)| work.step.begun_pivot(role))
            .filter(|_| !had_begun)
        {
            self.say(&work.origin, begun, None);
        }
        work.set(phase, JobState::Ready { trusted: false });
        let asked_pause = match failure.severity {
            Severity::After(pause) => Some(pause),
            _ => None,
        };
        let mut is_first_failure = false;
        let attempts = work.job.as_mut().map_or(0, |job| {
            is_first_failure = job.error.is_empty();
            job.error = failure.message.clone();
            if asked_pause.is_none() {
                job.attempts = job.attempts.saturating_add(1);
            }
            job.attempts
        });
        let saga = work.origin.saga.as_ref().map(|saga| saga.id.as_str());
        if asked_pause.is_none() || is_first_failure {
            tracing::warn!(service = %self.shared.service.name, handler = %work.handler, %phase, saga, attempts, error = ?failure.message, "an attempt failed");
        }

        let policy = part.as_ref().map_or(&Policy::PUT_OFF, |(handler, _)| {
            handler.spec.policy_for(&failure)
        });
        let role = part.as_ref().map(|&(_, role)| role);
        let is_forward = matches!(phase, Phase::Forward | Phase::Then);
        // Past the pivot there is no way back, so the step is tried for as long as it takes.
        let is_endless = is_forward && role.is_some_and(|role| role.must_succeed());
        let is_spent = attempts >= policy.attempts && !is_endless && asked_pause.is_none();
        let step = role.and_then(|role| role.index());
        if role.is_some_and(|role| {
            work.step.next_action(&role) != Some(pavane_protocol::NextAction::Run(phase))
        }) {
            // An abort or a `finish` has overtaken the attempt.
        } else if let Some((handler, role)) = part
            .as_ref()
            .filter(|_| policy.at_most_once && was_outside && is_forward)
        {
            return self.give_up(key, work, handler, role, failure.message);
        } else if failure.severity == Severity::Fatal
            || is_spent
            || (was_outside && timer::is_orphan(key, &work))
        {
            self.park(key, &mut work, phase, step, failure.message);
            return self.save(key, &work);
        } else if let Some(pause) = asked_pause {
            work.set(
                phase,
                JobState::Later(
                    self.now() + pause.mul_f64(1.0 + self.shared.random.jitter() / 5.0),
                ),
            );
            if is_first_failure {
                let trouble = HandlerFailure {
                    attempts: attempts + 1,
                    ..trouble(key, &work, phase, step)
                };
                self.notify(&work.origin, &Notice::Failed(trouble));
            }
            return self.save(key, &work);
        } else {
            work.set(
                phase,
                JobState::Later(self.now() + policy.pause(attempts, self.shared.random.jitter())),
            );
            if attempts <= Policy::DEFAULT.attempts || attempts.is_power_of_two() {
                self.notify(
                    &work.origin,
                    &Notice::Failed(trouble(key, &work, phase, step)),
                );
            }
            return self.save(key, &work);
        }
        self.touch(key, work, false);
    }

    /// Ends an `at_most_once` step whose attempt may have had its effect. Past the pivot, that takes a person.
    pub(super) fn give_up(
        &mut self,
        key: &Key,
        mut work: Work,
        handler: &Handler,
        role: &Role,
        error: String,
    ) {
        if work.step.may_reject(role) || self.shared.service.has_flaw(Flaw::RejectsPastPivot) {
            let cause = Cause::Failed {
                step: handler.step.clone(),
                error,
            };
            self.conclude(
                &mut work,
                handler,
                role,
                ForwardResult::Rejected(cause),
                None,
            );
            self.touch(key, work, false);
        } else {
            let error = format!(
                "its one attempt may have had its effect, and the saga is past its pivot: {error}"
            );
            self.park(key, &mut work, Phase::Forward, role.index(), error);
            self.save(key, &work);
        }
    }

    pub(super) fn park(
        &mut self,
        key: &Key,
        work: &mut Work,
        phase: Phase,
        step: Option<StepIndex>,
        error: String,
    ) {
        let attempts = work.job.as_ref().map_or(0, |job| job.attempts);
        work.job = Some(Job {
            phase,
            attempts,
            error: cut_short(error),
            state: JobState::Ready { trusted: false },
        });
        let trouble = trouble(key, work, phase, step);
        let saga = work.origin.saga.as_ref().map(|saga| saga.id.as_str());
        tracing::error!(service = %self.shared.service.name, handler = %work.handler, %phase, saga, error = ?trouble.error, "work is parked");
        let parked = self.notify(&work.origin, &Notice::Parked(trouble));
        work.set(phase, JobState::Parked(parked));
        self.records.mint(parked_key(parked));
        self.records.put(&parked_key(parked), key, None);
    }
}

fn trouble(key: &Key, work: &Work, phase: Phase, step: Option<StepIndex>) -> HandlerFailure {
    let (attempts, error) = work
        .job
        .as_ref()
        .map(|job| (job.attempts, job.error.clone()))
        .unwrap_or_default();
    HandlerFailure {
        job: hex::encode(&key.0),
        handler: work.handler.clone(),
        step,
        phase,
        attempts,
        error,
    }
}
