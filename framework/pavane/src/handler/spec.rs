//! A handler with its types erased, as the macros describe it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pavane_protocol::{Payload, Phase, StepIndex};

use super::outcome::Severity;
use crate::model::event::EventInfo;
use crate::model::saga::SagaInfo;
use crate::record::Obligations;
use crate::record::key::Key;
pub use crate::store::Database;
use crate::{Call, Context, Failure, Result, Saga, Sql, Step};

/// What a handler serves.
#[derive(Clone, Copy)]
pub enum Serves {
    Step {
        saga: &'static SagaInfo,
        index: StepIndex,
        may_wait: bool,
    },
    Guest(&'static SagaInfo, EventInfo),
    Event(EventInfo),
    Timer(EventInfo),
}

impl Serves {
    pub fn step<T: Step>(_: T, may_wait: bool) -> Self {
        Self::Step {
            saga: T::Saga::INFO,
            index: T::INDEX,
            may_wait,
        }
    }
}

/// The options of `#[step]`, `#[guest]` and `#[on]`.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    pub timeout: Duration,
    pub concurrency: u32,
    pub early: bool,
    pub at_most_once: bool,
    pub replayable: bool,
}

impl Policy {
    /// The attempts span about ten minutes, which outlasts a dependency's restart or failover.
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

    /// Work that waits for a newer build gets about an hour, however few attempts its handler allows.
    pub(crate) const PUT_OFF: Self = Self {
        attempts: 1800,
        backoff: Duration::from_secs(2),
        max_backoff: Duration::from_secs(2),
        ..Self::DEFAULT
    };

    /// The pause after a failed attempt. `jitter`, from 0 to 1, lengthens it by up to a fifth.
    pub(crate) fn pause(&self, attempts: u32, jitter: f64) -> Duration {
        let doubled = self
            .backoff
            .saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1)));
        doubled
            .min(self.max_backoff.max(self.backoff))
            .mul_f64(1.0 + jitter / 5.0)
    }
}

/// Where a method runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Sql(Database),
    Outside,
}

/// What a method returned.
#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    Succeeded(Payload),
    Skipped(Payload),
    Rejected(Payload),
    Waits,
    Spawns(&'static SagaInfo, Payload),
}

impl Answer {
    /// Whether what the method wrote and emitted is kept.
    pub(crate) fn keeps_effects(&self) -> bool {
        !matches!(self, Self::Skipped(_) | Self::Rejected(_))
    }

    pub(crate) fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Succeeded(event)
            | Self::Skipped(event)
            | Self::Rejected(event)
            | Self::Spawns(_, event) => Some(event),
            Self::Done | Self::Waits => None,
        }
    }
}

type Run = Box<
    dyn for<'a> FnOnce(&'a mut Context, Option<Sql<'a>>) -> BoxFuture<'a, Result<Answer>>
        + Send
        + Sync,
>;

/// A call whose events are decoded and whose keys are known.
pub struct Prepared {
    pub(crate) keys: Vec<Key>,
    run: Run,
}

impl Prepared {
    pub fn new(
        keys: Vec<Key>,
        run: impl for<'a> FnOnce(&'a mut Context, Option<Sql<'a>>) -> BoxFuture<'a, Result<Answer>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self {
            keys,
            run: Box::new(run),
        }
    }

    pub(crate) async fn run(self, cx: &mut Context, sql: Option<Sql<'_>>) -> Result<Answer> {
        let mut sql = sql;
        let answer = AssertUnwindSafe((self.run)(cx, sql.as_mut().map(Sql::reborrow)))
            .catch_unwind()
            .await;
        let answer = answer.map_err(Failure::panicked)??;
        match cx.effects.failure.take() {
            Some(failure) if answer.keeps_effects() => Err(failure),
            _ => Ok(answer),
        }
    }

    pub(crate) async fn run_within(
        self,
        limit: Duration,
        cx: &mut Context,
        sql: Option<Sql<'_>>,
    ) -> Result<Answer> {
        let late = |_| {
            Failure::retry(format_args!(
                "no answer within {}",
                humantime::format_duration(limit)
            ))
        };
        tokio::time::timeout(limit, self.run(cx, sql))
            .await
            .map_err(late)?
    }
}

type Prepare = Box<dyn Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync>;

pub struct Method {
    pub(crate) mode: Mode,
    /// The names of the events that it takes.
    pub(crate) reads: Vec<&'static str>,
    prepare: Prepare,
}

impl Method {
    pub fn new(
        mode: Mode,
        reads: Vec<&'static str>,
        prepare: impl Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static,
    ) -> Self {
        Self {
            mode,
            reads,
            prepare: Box::new(prepare),
        }
    }

    pub(crate) fn prepare(&self, call: &Call, payloads: &[Payload]) -> Result<Prepared> {
        catch_unwind(AssertUnwindSafe(|| (self.prepare)(call, payloads)))
            .map_err(Failure::panicked)?
    }
}

pub struct Spec {
    pub serves: Serves,
    pub name: Option<&'static str>,
    pub policy: Policy,
    pub forward: Method,
    pub then: Option<Method>,
    pub complete: Option<Method>,
    pub compensate: Option<Method>,
}

impl Spec {
    /// A handler with only a forward method.
    pub fn new(serves: Serves, name: Option<&'static str>, forward: Method) -> Self {
        Self {
            serves,
            name,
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
        [&self.forward]
            .into_iter()
            .chain(&self.then)
            .chain(&self.complete)
            .chain(&self.compensate)
    }

    /// What running its forward method promises.
    pub(crate) fn obligations(&self) -> Obligations {
        Obligations {
            completion: self.complete.is_some(),
            compensation: self.compensate.is_some(),
        }
    }

    pub(crate) fn policy_for(&self, failure: &Failure) -> &Policy {
        if failure.severity == Severity::Newer {
            &Policy::PUT_OFF
        } else {
            &self.policy
        }
    }
}
