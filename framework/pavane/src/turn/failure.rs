//! What becomes of a failed attempt: a pause and another attempt, an undo, or parking.

use pavane_protocol::{Cause, Ending, Notice, Phase, StepIndex, Trouble};

use super::Turn;
use super::work::parked_key;
use crate::Failure;
use crate::handler::outcome::{Severity, cut_short};
use crate::handler::spec::Policy;
use crate::key::Key;
use crate::record::{Job, JobState, Work};
use crate::shared::Flaw;

impl Turn<'_> {
    pub(super) fn fail(&mut self, key: &Key, mut work: Work, phase: Phase, failure: Failure) {
        if let Severity::Until(later) = failure.severity {
            work.set(phase, JobState::Later(later));
            return self.save(key, &work);
        }
        let part = self.part(&work);
        let was_outside = work.step.is_in_flight();
        if self.shared.has(Flaw::BegunCleared) {
            work.step.unbegin();
        }
        work.step.lose();
        work.set(phase, JobState::Ready { trusted: false });
        let attempts = work.job.as_mut().map_or(0, |job| {
            (job.attempts, job.error) = (job.attempts.saturating_add(1), failure.message.clone());
            job.attempts
        });
        let saga = work.origin.saga.as_ref().map(|saga| saga.id.as_str());
        tracing::warn!(service = %self.shared.name, handler = %work.handler, %phase, saga, attempts, error = ?failure.message, "an attempt failed");

        let policy = part.as_ref().map_or(&Policy::PUT_OFF, |(handler, _)| handler.spec.policy_for(&failure));
        let role = part.as_ref().map(|&(_, role)| role);
        let is_forward = matches!(phase, Phase::Forward | Phase::Then);
        // Past the pivot there is no way back, so the step is tried for as long as it takes.
        let is_spent = attempts >= policy.attempts && !(is_forward && role.is_some_and(|role| role.must_succeed()));
        let step = role.and_then(|role| role.index());
        if role.is_some_and(|role| work.step.next(&role) != Some(pavane_protocol::Next::Run(phase))) {
            // An abort or a `finish` has overtaken the attempt.
        } else if let Some((handler, role)) = part.as_ref().filter(|_| policy.at_most_once && was_outside && is_forward)
        {
            let cause = Cause::Failed { step: handler.step.clone(), error: failure.message };
            self.conclude(&mut work, handler, role, Ending::Rejected(cause), None);
        } else if failure.severity == Severity::Fatal || is_spent {
            self.park(key, &mut work, phase, step, failure.message);
            return self.save(key, &work);
        } else {
            work.set(phase, JobState::Later(self.now() + policy.pause(attempts, self.shared.jitter())));
            if attempts <= Policy::DEFAULT.attempts || attempts.is_power_of_two() {
                self.notify(&work.origin, &Notice::Failed(trouble(key, &work, phase, step)));
            }
            return self.save(key, &work);
        }
        self.touch(key, work, false);
    }

    pub(super) fn park(&mut self, key: &Key, work: &mut Work, phase: Phase, step: Option<StepIndex>, error: String) {
        let attempts = work.job.as_ref().map_or(0, |job| job.attempts);
        work.job = Some(Job { phase, attempts, error: cut_short(error), state: JobState::Ready { trusted: false } });
        let trouble = trouble(key, work, phase, step);
        let saga = work.origin.saga.as_ref().map(|saga| saga.id.as_str());
        tracing::error!(service = %self.shared.name, handler = %work.handler, %phase, saga, error = ?trouble.error, "work is parked");
        let parked = self.notify(&work.origin, &Notice::Parked(trouble));
        work.set(phase, JobState::Parked(parked));
        self.records.mint(parked_key(parked));
        self.records.put(&parked_key(parked), key, None);
    }
}

fn trouble(key: &Key, work: &Work, phase: Phase, step: Option<StepIndex>) -> Trouble {
    let (attempts, error) = work.job.as_ref().map(|job| (job.attempts, job.error.clone())).unwrap_or_default();
    Trouble { job: hex::encode(&key.0), handler: work.handler.clone(), step, phase, attempts, error }
}
