//! A handler as a value: what it serves, its methods, and how they are retried.

use std::time::Duration;

use pavane_events::Saga;
use pavane_events::Step;
use pavane_events::dynamic::{EventDefinition, SagaDefinition};
use pavane_protocol::{Name, Phase, StepIndex};

use super::failure::{Failure, Severity};
use super::method::Method;
use crate::record::Obligations;

/// What a handler serves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Serves {
    /// A step of a saga, as `#[step]` does.
    Step {
        /// The saga.
        saga: SagaDefinition,
        /// The step's position in the saga's plan.
        index: StepIndex,
        /// Whether the step may answer that it waits, and be finished from outside.
        may_wait: bool,
    },
    /// A guest that joins the saga when this event comes, as `#[guest]` does.
    Guest(SagaDefinition, EventDefinition),
    /// A reaction to this event, as `#[on]` does.
    Event(EventDefinition),
    /// The timers that carry this event, as `#[on(timer)]` does.
    Timer(EventDefinition),
}

impl Serves {
    /// A step of a saga that `saga!` declared, such as `Checkout::Reserve`.
    pub fn step<T: Step>(_step: T, may_wait: bool) -> Self {
        Self::Step {
            saga: T::Saga::definition().clone(),
            index: T::INDEX,
            may_wait,
        }
    }
}

/// How a handler is retried and limited: the options of `#[step]`, `#[guest]` and `#[on]`.
///
/// Start from [`Policy::DEFAULT`], and set the fields that differ.
// A new option is also read in the macros' `attribute.rs`, and checked in `Registry::check_step`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// How many attempts a method gets before its work is parked. It is at least 1.
    pub attempts: u32,
    /// The pause after the first failed attempt. It doubles after each further one.
    pub backoff: Duration,
    /// The longest pause between two attempts.
    pub max_backoff: Duration,
    /// How long one attempt of an asynchronous method may take.
    pub timeout: Duration,
    /// How many outside calls each replica makes at once. It is at least 1.
    pub concurrency: u32,
    /// The compensation does not wait for those of the downstream steps.
    pub early: bool,
    /// An outside step that fails is compensated, not retried.
    pub at_most_once: bool,
    /// The handler's SQL gives the same result when it is run again, so a recovery may redo it.
    pub replayable: bool,
}

impl Policy {
    /// The attempts span about 12 minutes, which outlasts a dependency's restart or failover.
    pub const DEFAULT: Self = Self {
        attempts: 20,
        backoff: Duration::from_millis(100),
        max_backoff: Duration::from_secs(60),
        timeout: Duration::from_secs(30),
        concurrency: 1024,
        early: false,
        at_most_once: false,
        replayable: false,
    };

    /// Work that waits for a newer build gets about an hour, however few attempts its handler has.
    pub(crate) const AWAITING_NEWER_BUILD: Self = Self {
        attempts: 1800,
        backoff: Duration::from_secs(2),
        max_backoff: Duration::from_secs(2),
        ..Self::DEFAULT
    };

    /// The pause after this many failed attempts. `jitter`, from 0 to 1, lengthens it by up to a
    /// fifth.
    pub(crate) fn pause(&self, attempts: u32, jitter: f64) -> Duration {
        let doublings = attempts.saturating_sub(1);
        let doubled = self.backoff.saturating_mul(2u32.saturating_pow(doublings));
        let pause = doubled.min(self.max_backoff.max(self.backoff));
        with_jitter(pause, jitter)
    }
}

/// Lengthens a pause by up to a fifth, so that work which failed together is not retried together.
/// `jitter` is from 0 to 1.
pub(crate) fn with_jitter(pause: Duration, jitter: f64) -> Duration {
    pause.saturating_add(pause.mul_f64(jitter / 5.0))
}

impl Default for Policy {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// A handler with its types erased. [`Registry::add`](super::registry::Registry::add) takes it.
#[non_exhaustive]
pub struct HandlerDefinition {
    /// The step or event that it serves.
    pub serves: Serves,
    /// Tells two guests or reactions of one event apart. Without it, the event's name is used. It
    /// is stored, so it must not change.
    pub name: Option<Name>,
    /// How its methods are retried and limited.
    pub policy: Policy,
    /// Runs when the step's triggers, the event or the timer have come.
    pub forward: Method,
    /// For a step that is a child saga: makes the step's output once the child has succeeded.
    pub then: Option<Method>,
    /// For a step or guest: runs after the saga is committed.
    pub complete: Option<Method>,
    /// For a step or guest: runs after the saga is aborted.
    pub compensate: Option<Method>,
}

impl HandlerDefinition {
    /// A handler with the default policy and only a forward method. Set its fields to add more.
    pub fn new(serves: Serves, forward: Method) -> Self {
        Self {
            serves,
            name: None,
            policy: Policy::DEFAULT,
            forward,
            then: None,
            complete: None,
            compensate: None,
        }
    }

    pub(crate) fn method(&self, phase: Phase) -> Option<&Method> {
        match phase {
            Phase::Forward => Some(&self.forward),
            Phase::Then => self.then.as_ref(),
            Phase::Complete => self.complete.as_ref(),
            Phase::Compensate => self.compensate.as_ref(),
        }
    }

    pub(crate) fn methods(&self) -> impl Iterator<Item = &Method> {
        std::iter::once(&self.forward)
            .chain(&self.then)
            .chain(&self.complete)
            .chain(&self.compensate)
    }

    /// What the handler will have to do about a verdict, once its forward method has run.
    pub(crate) fn obligations(&self) -> Obligations {
        Obligations {
            completion: self.complete.is_some(),
            compensation: self.compensate.is_some(),
        }
    }

    /// The policy by which this failure is retried.
    pub(crate) fn policy_for(&self, failure: &Failure) -> &Policy {
        if failure.severity == Severity::Newer {
            &Policy::AWAITING_NEWER_BUILD
        } else {
            &self.policy
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_limit_and_jitter_adds_a_fifth() {
        let pause = |attempts, jitter| Policy::DEFAULT.pause(attempts, jitter).as_millis();
        assert_eq!(pause(1, 0.0), 100);
        assert_eq!(pause(4, 0.0), 800);
        assert_eq!(pause(u32::MAX, 0.0), 60_000);
        assert_eq!(pause(u32::MAX, 1.0), 72_000);
    }
}
