//! What becomes of a failed attempt: another attempt, an abort of its saga, or parking.

use std::time::Duration;

use pavane_protocol::{Cause, ForwardResult, HandlerFailure, NextAction, Notice, Phase, StepIndex};

use super::work::{self, Assignment};
use super::{advance, timer};
use crate::Failure;
use crate::flaw::Flaw;
use crate::handler::definition::{Policy, with_jitter};
use crate::handler::failure::{Severity, cut_short};
use crate::record::{JobState, Work, WorkKey};
use crate::turn::state::TurnState;

pub(in crate::turn) const CANNOT_REJECT: &str = "the step rejected, but it is the pivot and has begun, or lies past the pivot: \
     resolve it by hand";

/// All that decides what follows a failed attempt.
#[derive(Clone, Copy)]
struct FailedAttempt<'a> {
    severity: Severity,
    policy: &'a Policy,
    /// The attempts that have failed, with this one.
    attempts: u32,
    /// The work no longer calls for this method, because an abort or a `finish` came meanwhile.
    is_overtaken: bool,
    /// It was the step itself, and not its completion or compensation.
    is_forward: bool,
    /// It ran outside the turn, and so may have had an effect.
    was_outside: bool,
    /// The step lies past the pivot. If it does not, it still may not be able to reject: see
    /// `Participant::may_reject_now`.
    must_succeed: bool,
    /// It was the call of a timer that has been changed or cancelled since.
    has_lost_its_timer: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Consequence {
    /// The work goes on to whatever it now calls for.
    MoveOn,
    /// The step is `at_most_once`, and this was its attempt.
    NoSecondAttempt,
    Park,
    /// The handler has asked for this pause, which uses no attempt.
    RetryAfter(Duration),
    RetryWithBackoff,
}

fn decide(attempt: FailedAttempt<'_>) -> Consequence {
    if attempt.is_overtaken {
        return Consequence::MoveOn;
    }
    if attempt.policy.at_most_once && attempt.was_outside && attempt.is_forward {
        return Consequence::NoSecondAttempt;
    }
    if attempt.severity == Severity::Fatal || (attempt.was_outside && attempt.has_lost_its_timer) {
        return Consequence::Park;
    }
    if let Severity::After(pause) = attempt.severity {
        return Consequence::RetryAfter(pause);
    }
    // Past the pivot there is no way back, so the step is tried for as long as it takes.
    let is_tried_for_ever = attempt.is_forward && attempt.must_succeed;
    if attempt.attempts >= attempt.policy.attempts && !is_tried_for_ever {
        return Consequence::Park;
    }
    Consequence::RetryWithBackoff
}

/// Records that an attempt has failed, and arranges what follows.
pub(in crate::turn) fn record(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    phase: Phase,
    failure: Failure,
) {
    // Only a test's delay is like this. Nothing has run, so there is nothing to record.
    if let Severity::Until(time) = failure.severity {
        work.set_job_state(phase, JobState::Later(time));
        return work::save(turn, key, &work);
    }

    let assignment = Assignment::of(turn.service, &work);
    let role = assignment.map(|assignment| assignment.role);
    let was_outside = work.step.is_in_flight();
    let had_begun = work.step.has_begun();
    work.step.call_failed();
    if !had_begun
        && let Some(role) = &role
        && let Some(has_begun) = work.step.begun_pivot(role)
    {
        turn.publish_signal(&work.origin, has_begun, None);
    }
    let is_first_failure = count_attempt(turn, &mut work, phase, &failure);

    let attempts = work.failed_attempts();
    let policy = match assignment {
        Some(assignment) => assignment.handler.spec.policy_for(&failure),
        None => &Policy::AWAITING_NEWER_BUILD,
    };
    let consequence = decide(FailedAttempt {
        severity: failure.severity,
        policy,
        attempts,
        is_overtaken: role
            .is_some_and(|role| work.step.next_action(&role) != Some(NextAction::Run(phase))),
        is_forward: matches!(phase, Phase::Forward | Phase::Then),
        was_outside,
        must_succeed: role.is_some_and(|role| role.must_succeed()),
        has_lost_its_timer: timer::is_orphan(key, &work),
    });

    let step = role.and_then(|role| role.index());
    let (pause, attempt_to_announce) = match consequence {
        Consequence::MoveOn => return work::save_and_revisit(turn, key, work),
        Consequence::Park => return park(turn, key, &mut work, phase, step, failure.message),
        Consequence::NoSecondAttempt => {
            let assignment = assignment.expect("only a handler's own policy is `at_most_once`");
            return end_only_attempt(turn, key, work, &assignment, failure.message);
        }
        Consequence::RetryAfter(pause) => {
            let pause = with_jitter(pause, turn.random.jitter());
            (pause, is_first_failure.then_some(attempts + 1))
        }
        Consequence::RetryWithBackoff => {
            let pause = policy.pause(attempts, turn.random.jitter());
            // Work that is tried for ever is announced less and less often.
            let is_news = attempts <= Policy::DEFAULT.attempts || attempts.is_power_of_two();
            (pause, is_news.then_some(attempts))
        }
    };
    work.set_job_state(phase, JobState::Later(turn.now() + pause));
    if let Some(attempts) = attempt_to_announce {
        let failed = HandlerFailure {
            attempts,
            ..describe(key, &work, phase, step)
        };
        turn.publish_notice(&work.origin, &Notice::Failed(failed));
    }
    work::save(turn, key, &work);
}

/// Notes the failure in the work's job and in the log, and tells whether it is the job's first.
fn count_attempt(turn: &TurnState<'_>, work: &mut Work, phase: Phase, failure: &Failure) -> bool {
    let uses_attempt = !matches!(failure.severity, Severity::After(_));
    let job = work.set_job_state(phase, JobState::Ready { trusted: false });
    let is_first_failure = job.error.is_empty();
    job.error = failure.message.clone();
    if uses_attempt {
        job.attempts = job.attempts.saturating_add(1);
    }

    if uses_attempt || is_first_failure {
        tracing::warn!(
            service = %turn.service.name,
            handler = %work.handler,
            %phase,
            saga = work.origin.saga_id(),
            attempts = work.failed_attempts(),
            error = ?failure.message,
            "an attempt failed"
        );
    }
    is_first_failure
}

/// Ends an `at_most_once` step whose attempt may have had its effect. It rejects, and is then
/// compensated. Past the pivot it cannot, so it is parked.
pub(in crate::turn) fn end_only_attempt(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    assignment: &Assignment<'_>,
    error: String,
) {
    if work.step.may_reject_now(&assignment.role) || turn.service.has_flaw(Flaw::RejectsPastPivot) {
        let step = assignment.handler.step.clone();
        let rejected = ForwardResult::Rejected(Cause::Failed { step, error });
        advance::end_forward(turn, &mut work, assignment, rejected, None);
        work::save_and_revisit(turn, key, work);
    } else {
        let error = format!(
            "its one attempt may have had its effect, and the saga is past its pivot: {error}"
        );
        park(
            turn,
            key,
            &mut work,
            Phase::Forward,
            assignment.role.index(),
            error,
        );
    }
}

/// Stores the work as waiting for an operator, and announces that.
pub(in crate::turn) fn park(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    work: &mut Work,
    phase: Phase,
    step: Option<StepIndex>,
    error: String,
) {
    let job = work.set_job_state(phase, JobState::Ready { trusted: false });
    job.phase = phase;
    job.error = cut_short(error);

    let failure = describe(key, work, phase, step);
    tracing::error!(
        service = %turn.service.name,
        handler = %work.handler,
        %phase,
        saga = work.origin.saga_id(),
        error = ?failure.error,
        "work is parked"
    );
    let parking = turn.publish_notice(&work.origin, &Notice::Parked(failure));
    work.set_job_state(phase, JobState::Parked(parking));

    let listing = Work::parked_key(parking);
    turn.records.mint(&listing);
    turn.records.put(&listing, key, None);
    work::save(turn, key, work);
}

/// Parks work that belongs to no step, unless its record exists already.
pub(in crate::turn) fn park_once(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    error: String,
) {
    if !turn.records.exists(key) {
        park(turn, key, &mut work, Phase::Forward, None, error);
    }
}

fn describe(key: &WorkKey, work: &Work, phase: Phase, step: Option<StepIndex>) -> HandlerFailure {
    HandlerFailure {
        job: hex::encode(&key.0),
        handler: work.handler.clone(),
        step,
        phase,
        attempts: work.failed_attempts(),
        error: work
            .job
            .as_ref()
            .map(|job| job.error.clone())
            .unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE_ATTEMPTS: Policy = Policy {
        attempts: 3,
        ..Policy::DEFAULT
    };
    const AT_MOST_ONCE: Policy = Policy {
        at_most_once: true,
        ..Policy::DEFAULT
    };
    const FIRST: FailedAttempt<'static> = FailedAttempt {
        severity: Severity::Transient,
        policy: &THREE_ATTEMPTS,
        attempts: 1,
        is_overtaken: false,
        is_forward: true,
        was_outside: false,
        must_succeed: false,
        has_lost_its_timer: false,
    };

    #[test]
    fn work_is_retried_until_its_attempts_are_spent() {
        assert_eq!(
            decide(FailedAttempt {
                attempts: 2,
                ..FIRST
            }),
            Consequence::RetryWithBackoff
        );
        assert_eq!(
            decide(FailedAttempt {
                attempts: 3,
                ..FIRST
            }),
            Consequence::Park
        );
    }

    #[test]
    fn a_step_past_the_pivot_is_retried_for_ever_but_its_completion_is_not() {
        let spent = FailedAttempt {
            attempts: 1000,
            must_succeed: true,
            ..FIRST
        };
        assert_eq!(decide(spent), Consequence::RetryWithBackoff);
        assert_eq!(
            decide(FailedAttempt {
                is_forward: false,
                ..spent
            }),
            Consequence::Park
        );
    }

    #[test]
    fn a_fatal_failure_parks_at_once_even_past_the_pivot() {
        let fatal = FailedAttempt {
            severity: Severity::Fatal,
            must_succeed: true,
            ..FIRST
        };
        assert_eq!(decide(fatal), Consequence::Park);
    }

    #[test]
    fn a_pause_that_the_handler_asks_for_is_granted_whatever_the_attempts() {
        let pause = Duration::from_secs(7);
        let asked = FailedAttempt {
            severity: Severity::After(pause),
            attempts: 3,
            ..FIRST
        };
        assert_eq!(decide(asked), Consequence::RetryAfter(pause));
    }

    #[test]
    fn an_at_most_once_step_gives_up_only_if_its_forward_call_was_made() {
        let made = FailedAttempt {
            policy: &AT_MOST_ONCE,
            was_outside: true,
            ..FIRST
        };
        assert_eq!(decide(made), Consequence::NoSecondAttempt);
        assert_eq!(
            decide(FailedAttempt {
                was_outside: false,
                ..made
            }),
            Consequence::RetryWithBackoff
        );
        assert_eq!(
            decide(FailedAttempt {
                is_forward: false,
                ..made
            }),
            Consequence::RetryWithBackoff
        );
    }

    #[test]
    fn a_failure_counts_for_nothing_once_an_abort_has_overtaken_it() {
        let overtaken = FailedAttempt {
            severity: Severity::Fatal,
            is_overtaken: true,
            ..FIRST
        };
        assert_eq!(decide(overtaken), Consequence::MoveOn);
    }

    #[test]
    fn the_call_of_a_cancelled_timer_is_parked_and_not_made_again() {
        let orphan = FailedAttempt {
            was_outside: true,
            has_lost_its_timer: true,
            ..FIRST
        };
        assert_eq!(decide(orphan), Consequence::Park);
    }
}
