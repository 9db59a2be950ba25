//! Starts, reads, cancels and finishes sagas that have a definition and no Rust types.

use std::time::Duration;

use pavane_events::dynamic::SagaDefinition;
use pavane_protocol::{
    Cancellation, Finish, Json, Payload, RawVerdict, RunId, SagaRef, StepIndex, handler_name,
};

use super::{Service, status};
use crate::handles::saga_watch::{Milestone, Wanted};
use crate::model::error::{Error, ErrorKind};
use crate::record::{self, ResultKind, SagaKey, Work};

use crate::turn::command::{FinishStep, JoinAsGuest, StartSaga};

/// Does for one [`SagaDefinition`] what [`Service`] does for a saga that `saga!` declared.
///
/// The [module's documentation](crate::dynamic) has an example.
pub struct SagaClient<'a> {
    service: &'a Service,
    saga: &'a SagaDefinition,
}

/// Where a saga stands, as its owner knows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SagaStatus {
    /// The saga's present run.
    pub run: RunId,
    /// `None` while the saga is running.
    pub verdict: Option<RawVerdict>,
    /// Whether every step has completed or compensated.
    pub is_settled: bool,
}

/// What [`SagaClient::start`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Started {
    /// Where the saga stood when the wait was over.
    pub status: SagaStatus,
    /// False if an earlier call with the same id and request had started the saga.
    pub is_new: bool,
}

/// The result of a waiting step, with the body of its event.
#[derive(Clone, Debug)]
pub enum StepResult {
    /// The body of the step's output.
    Succeeded(Json),
    /// The body of the step's rejection.
    Rejected(Json),
}

impl<'a> SagaClient<'a> {
    /// A client for sagas of one kind, which acts through this service.
    pub fn new(service: &'a Service, saga: &'a SagaDefinition) -> Self {
        Self { service, saga }
    }

    /// Starts a saga, and waits up to `wait` for it to settle. It fails as [`Service::start`] does.
    ///
    /// Two requests are the same if they differ only in spacing, in the order of keys, or in how
    /// they spell a number or a string.
    pub async fn start(&self, id: &str, request: Json, wait: Duration) -> Result<Started, Error> {
        let start = StartSaga::untyped(self.saga, id, request)?;
        let kind = self.saga.kind();
        let handle = self.service.start_saga::<()>(kind, id, Ok(start)).await?;

        let settled = handle.until(Milestone::Settled);
        let status = match tokio::time::timeout(wait, settled).await {
            Ok(Ok(verdict)) => SagaStatus {
                run: handle.started.run,
                verdict: Some(verdict),
                is_settled: true,
            },
            _ => self.status(id, Duration::ZERO).await?,
        };
        Ok(Started {
            status,
            is_new: handle.started.is_new,
        })
    }

    /// Where a saga stands, after waiting up to `wait` for it to settle.
    ///
    /// It fails with [`Error::NotFound`] if the saga never started or is forgotten, and otherwise
    /// as [`Service::status`] does.
    pub async fn status(&self, id: &str, wait: Duration) -> Result<SagaStatus, Error> {
        let key = self.service.saga_key(self.saga, id)?;
        // The watch begins before the first read, so that no change falls between the two.
        let watch = self.service.watch(key.clone());
        let status = self.read_status(&key, id).await?;
        if wait.is_zero() || status.is_settled {
            return Ok(status);
        }

        let settled = watch.until(Wanted {
            run: status.run,
            milestone: Milestone::Settled,
            is_new: false,
        });
        // However the wait ends, the store says where the saga stands.
        let _ = tokio::time::timeout(wait, settled).await;
        self.read_status(&key, id).await
    }

    async fn read_status(&self, key: &SagaKey, id: &str) -> Result<SagaStatus, Error> {
        let Some(progress) = self.service.progress(key).await? else {
            return Err(self.not_found(id));
        };
        Ok(SagaStatus {
            run: progress.saga.run,
            verdict: progress.verdict,
            is_settled: progress.is_settled,
        })
    }

    /// Asks for a saga to be aborted. It answers and fails as [`Service::cancel`] does.
    pub async fn cancel(&self, id: &str, why: &str) -> Result<Cancellation, Error> {
        self.service.cancel_saga(self.saga, id, why).await
    }

    /// Gives the waiting step at this position of the plan its result.
    ///
    /// It fails with [`Error::Invalid`] if the plan has no such step, if the step has no rejection
    /// to give, or if the body does not fit the event. Otherwise it answers and fails as
    /// [`Service::finish`] does.
    pub async fn finish(
        &self,
        index: StepIndex,
        run: RunId,
        result: StepResult,
    ) -> Result<Finish, Error> {
        let kind = self.saga.kind();
        let Some(step) = self.saga.steps().get(usize::from(index)) else {
            return Err(Error::Invalid(format!(
                "`{kind}` has no step at the index {index}"
            )));
        };
        let handler = self.saga.handler_name(index);

        let (result_kind, definition, body) = match (result, &step.rejection) {
            (StepResult::Succeeded(body), _) => (ResultKind::Success, &step.output, body),
            (StepResult::Rejected(body), Some(rejection)) => {
                (ResultKind::Rejection, rejection, body)
            }
            (StepResult::Rejected(_), None) => {
                return Err(Error::Invalid(format!("{handler} has no rejection")));
            }
        };
        let mut event = definition.payload(body);
        if let Err(error) = definition.check(&event) {
            return Err(Error::Invalid(error.to_string()));
        }

        // A field that is secret in the step's triggers is secret in its result too.
        if let Some(work) = self.read_work(run, &handler).await? {
            for field in work.payloads.iter().flat_map(Payload::secret_fields) {
                event.mark_secret(field);
            }
        }

        let finish = FinishStep {
            kind: kind.into(),
            handler,
            run,
            result: record::StepResult {
                kind: result_kind,
                event,
            },
        };
        self.service.finish_step(Ok(finish)).await
    }

    /// Records that a guest has done its part outside, unless the saga is known to be aborted. The
    /// guest's completion or compensation is later given `event`.
    ///
    /// `guest` is the [name](crate::dynamic::HandlerDefinition::name) of one of this service's
    /// guests, and any other fails with [`ErrorKind::WrongService`]. A service that does not own
    /// the saga finds it only by `run`, in the records of its own steps and guests. It fails with
    /// [`Error::NotFound`] if the saga cannot be found.
    pub async fn join(
        &self,
        guest: &str,
        id: &str,
        run: Option<RunId>,
        event: Payload,
    ) -> Result<Finish, Error> {
        let replica = &self.service.replica;
        let handler = handler_name::guest(self.saga.kind(), guest);
        if !replica.service.registry.handlers.contains_key(&handler) {
            let message = format!("this service has no guest `{handler}`");
            return Err(Error::new(ErrorKind::WrongService, message));
        }
        let saga = match self.find(id, run).await? {
            Some(saga) if saga.id == id => saga,
            _ => return Err(self.not_found(id)),
        };

        replica
            .turns
            .submit(JoinAsGuest {
                handler,
                saga,
                event,
            })
            .await
    }

    /// Finds the given run of a saga, or else its present run if this service owns it.
    async fn find(&self, id: &str, run: Option<RunId>) -> Result<Option<SagaRef>, Error> {
        let replica = &self.service.replica;
        if replica.service.check_owns(self.saga).is_ok() {
            let key = self.service.saga_key(self.saga, id)?;
            if let Some(saga) = status::find(&replica.database, &key).await?
                && run.is_none_or(|run| run == saga.run)
            {
                return Ok(Some(saga));
            }
        }

        let Some(run) = run else {
            return Ok(None);
        };
        for handler in replica.service.registry.participants_of(self.saga.kind()) {
            if let Some(work) = self.read_work(run, &handler.name).await?
                && work.origin.saga.is_some()
            {
                return Ok(work.origin.saga);
            }
        }
        Ok(None)
    }

    async fn read_work(&self, run: RunId, handler: &str) -> Result<Option<Work>, Error> {
        let key = Work::step_key(run, handler);
        Ok(self.service.replica.database.read(&key).await?)
    }

    fn not_found(&self, id: &str) -> Error {
        Error::NotFound(format!("there is no {} {id:?}", self.saga.kind()))
    }
}
