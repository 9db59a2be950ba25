//! One method of a handler, with its types erased.
//!
//! A method runs in two stages. Preparing it decodes its events and names the entities that it
//! needs. The turn then loads those, and runs the prepared call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pavane_events::dynamic::SagaDefinition;
use pavane_protocol::{Name, Payload};

use super::call::Call;
use super::context::Context;
use super::failure::Failure;
use super::masking::masking_errors;
use super::outcome::Result;
use crate::record::key::Key;
use crate::store::{Database, Sql};

/// Where a method runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Inside a turn.
    Plain,
    /// Inside a turn, with a connection to this kind of database.
    Sql(Database),
    /// Outside any transaction.
    Outside,
}

/// What a method returned, unless it failed.
///
/// A step's forward method answers with anything but [`Answer::Done`], and `then` with
/// [`Answer::Succeeded`]. Every other method answers [`Answer::Done`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Answer {
    /// The method has done its work, and has no output.
    Done,
    /// The step succeeded, with this event as its output.
    Succeeded(Payload),
    /// The step had nothing to do, and has this event as its output. See [`skip`](crate::skip).
    Skipped(Payload),
    /// The step rejected with this event. See [`reject`](crate::reject).
    Rejected(Payload),
    /// The step will be finished from outside. See [`wait`](crate::wait).
    Waits,
    /// The step starts its child saga with this request.
    Spawns(SagaDefinition, Payload),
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

type Prepare = Box<dyn Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync>;

/// One method of a handler.
///
/// A method is given the events that its step or reaction has: the triggers, and after the step's
/// success also its output. Its failures never quote a secret field of those events.
pub struct Method {
    pub(crate) mode: Mode,
    /// The names of the events that it takes.
    pub(crate) reads: Vec<Name>,
    prepare: Prepare,
}

impl Method {
    /// A method that runs inside a commit, like a plain `fn` in `#[handlers]`. It must not block or
    /// reach the outside.
    ///
    /// `reads` names the events that it takes. If one is the step's output, and the build that ran
    /// the step did not keep that, the work is parked.
    pub fn plain<F>(reads: Vec<Name>, run: F) -> Self
    where
        F: Fn(&mut Context, &[Payload]) -> Result<Answer> + Send + Sync + 'static,
    {
        Self::untyped(Mode::Plain, reads, move |cx, events| {
            Box::pin(std::future::ready(run(cx, events)))
        })
    }

    /// A method that runs outside any commit and at least once, like an `async fn` without SQL in
    /// `#[handlers]`. `reads` is as for [`Self::plain`].
    pub fn outside<F>(reads: Vec<Name>, run: F) -> Self
    where
        F: for<'a> Fn(&'a mut Context, &'a [Payload]) -> BoxFuture<'a, Result<Answer>>,
        F: Send + Sync + 'static,
    {
        Self::untyped(Mode::Outside, reads, run)
    }

    /// A method that takes its events undecoded, and no entity.
    fn untyped<F>(mode: Mode, reads: Vec<Name>, run: F) -> Self
    where
        F: for<'a> Fn(&'a mut Context, &'a [Payload]) -> BoxFuture<'a, Result<Answer>>,
        F: Send + Sync + 'static,
    {
        let run = Arc::new(run);
        let prepare = masking_errors(move |_call, events| {
            let run = run.clone();
            let events = events.to_vec();
            Ok(Prepared::new(Vec::new(), move |cx, _sql| {
                Box::pin(async move { run(cx, &events).await })
            }))
        });
        Self::new(mode, reads, prepare)
    }

    pub(crate) fn new(
        mode: Mode,
        reads: Vec<Name>,
        prepare: impl Fn(&Call, &[Payload]) -> Result<Prepared> + Send + Sync + 'static,
    ) -> Self {
        Self {
            mode,
            reads,
            prepare: Box::new(prepare),
        }
    }

    /// Decodes the events and names the entities. A panic in a key's expression is a failure.
    pub(crate) fn prepare(&self, call: &Call, payloads: &[Payload]) -> Result<Prepared> {
        catch_unwind(AssertUnwindSafe(|| (self.prepare)(call, payloads)))
            .map_err(Failure::panicked)?
    }
}

type Run = Box<
    dyn for<'a> FnOnce(&'a mut Context, Option<Sql<'a>>) -> BoxFuture<'a, Result<Answer>>
        + Send
        + Sync,
>;

/// A call of a method whose events are decoded, and whose entities' keys are known.
pub struct Prepared {
    pub(crate) keys: Vec<Key>,
    run: Run,
}

impl Prepared {
    /// `keys` are those of the entities that `run` expects to find loaded.
    pub fn new<F>(keys: Vec<Key>, run: F) -> Self
    where
        F: for<'a> FnOnce(&'a mut Context, Option<Sql<'a>>) -> BoxFuture<'a, Result<Answer>>,
        F: Send + Sync + 'static,
    {
        Self {
            keys,
            run: Box::new(run),
        }
    }

    /// Runs the method. A panic is a failure, and so is an effect that could not be recorded,
    /// unless the answer drops the effects anyway.
    pub(crate) async fn run(self, cx: &mut Context, mut sql: Option<Sql<'_>>) -> Result<Answer> {
        let running = (self.run)(cx, sql.as_mut().map(Sql::reborrow));
        let answer = match AssertUnwindSafe(running).catch_unwind().await {
            Ok(result) => result?,
            Err(panic) => return Err(Failure::panicked(panic)),
        };
        match cx.effects.get_mut().failure.take() {
            Some(failure) if answer.keeps_effects() => Err(failure),
            _ => Ok(answer),
        }
    }

    /// Runs the method, and fails the attempt if it takes longer than `timeout`.
    pub(crate) async fn run_within(
        self,
        timeout: Duration,
        cx: &mut Context,
        sql: Option<Sql<'_>>,
    ) -> Result<Answer> {
        match tokio::time::timeout(timeout, self.run(cx, sql)).await {
            Ok(result) => result,
            Err(_elapsed) => {
                let timeout = humantime::format_duration(timeout);
                Err(Failure::retry(format_args!("no answer within {timeout}")))
            }
        }
    }
}
