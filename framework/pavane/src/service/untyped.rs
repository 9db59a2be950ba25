//! Sagas whose plans are known only at run time, for the gateway.

use std::time::Duration;

use pavane_protocol::{Cancellation, Finish, Json, Payload, RawVerdict, RunId, StepIndex};

use super::{Service, status};
use crate::handles::saga_watch::{Milestone, SagaWatch, Wanted};
use crate::model::saga::SagaInfo;
use crate::record::Work;
use crate::record::key::Key;
use crate::turn::input::{Act, Finishing, Input, Reply, Start};
use crate::{Error, Failure};

#[doc(hidden)]
pub struct Untyped<'a> {
    service: &'a Service,
    saga: &'static SagaInfo,
}

#[doc(hidden)]
pub struct UntypedStatus {
    pub run: RunId,
    pub decision: Option<RawVerdict>,
    pub is_settled: bool,
}

impl<'a> Untyped<'a> {
    pub fn new(service: &'a Service, saga: &'static SagaInfo) -> Self {
        Self { service, saga }
    }

    /// Also tells whether the saga is new.
    pub async fn start(
        &self,
        id: &str,
        request: Json,
        wait: Duration,
    ) -> Result<(UntypedStatus, bool), Error> {
        let start = Start::untyped(self.saga, id, request)?;
        let handle = self
            .service
            .start_as::<()>(self.saga.kind, id, Ok(start))
            .await?;
        let settled = tokio::time::timeout(
            wait,
            handle.watch.until(Wanted {
                run: handle.run,
                milestone: Milestone::Settled,
                is_new: handle.is_new,
            }),
        )
        .await;
        let status = match settled.ok().and_then(Result::ok) {
            Some(decision) => UntypedStatus {
                run: handle.run,
                decision: Some(decision),
                is_settled: true,
            },
            None => self.status(id, Duration::ZERO).await?,
        };
        Ok((status, handle.is_new))
    }

    pub async fn status(&self, id: &str, wait: Duration) -> Result<UntypedStatus, Error> {
        let key = self.service.owner_key(self.saga, id)?;
        let shared = &self.service.shared;
        let watch = SagaWatch::new(shared.durability.clone(), key.clone());
        let find = async || {
            status::progress(shared, &key)
                .await?
                .ok_or_else(|| self.unknown(id))
        };
        let mut progress = find().await?;
        if !wait.is_zero() && !progress.is_settled {
            let _ = tokio::time::timeout(
                wait,
                watch.until(Wanted {
                    run: progress.saga.run,
                    milestone: Milestone::Settled,
                    is_new: false,
                }),
            )
            .await;
            progress = find().await?;
        }
        Ok(UntypedStatus {
            run: progress.saga.run,
            decision: progress.decision,
            is_settled: progress.is_settled,
        })
    }

    fn unknown(&self, id: &str) -> Error {
        Error::NotFound(format!("there is no {} {id:?}", self.saga.kind))
    }

    pub async fn cancel(&self, id: &str, why: &str) -> Result<Cancellation, Error> {
        self.service.cancel_as(self.saga, id, why).await
    }

    pub async fn finish(
        &self,
        index: StepIndex,
        run: RunId,
        result: Result<Json, Json>,
    ) -> Result<Finish, Error> {
        let (step, handler) = (self.saga.step(index), self.saga.handler_name(index));
        let info = if result.is_ok() {
            Some(step.output)
        } else {
            step.rejection
        };
        let info = info.ok_or_else(|| Error::Invalid(format!("{handler} has no rejection")))?;
        let (succeeded, Ok(body) | Err(body)) = (result.is_ok(), result);
        (info.check)(&info.payload(body.clone())).map_err(Failure::into_error)?;
        // A field that is secret in the events of the call is secret in its result too.
        let mut event = info.payload(body);
        let work = self
            .service
            .shared
            .database
            .read::<Work>(&Key::step(run, &handler))
            .await?;
        for sent in work.iter().flat_map(|work| &work.payloads) {
            sent.secret_fields()
                .for_each(|field| event.mark_secret(field));
        }
        self.service
            .finish_as(Ok(Finishing {
                kind: self.saga.kind,
                handler,
                run,
                succeeded,
                event,
            }))
            .await
    }

    /// Records that a guest has done its part, unless the saga is known to be aborted.
    pub async fn join(
        &self,
        guest: &str,
        id: &str,
        run: Option<RunId>,
        event: Payload,
    ) -> Result<Finish, Error> {
        let shared = &self.service.shared;
        let mut saga = if shared.service.check_owns(self.saga).is_ok() {
            status::saga(shared, &self.service.owner_key(self.saga, id)?).await?
        } else {
            None
        };
        for handler in &shared.service.registry.participants[self.saga.kind] {
            if let Some(run) = run.filter(|&run| saga.as_ref().is_none_or(|saga| saga.run != run)) {
                saga = shared
                    .database
                    .read::<Work>(&Key::step(run, &handler.name))
                    .await?
                    .and_then(|work| work.origin.saga);
            }
        }
        let saga = saga
            .filter(|saga| saga.id == id)
            .ok_or_else(|| self.unknown(id))?;
        let handler = format!("{}:{guest}", self.saga.kind);
        let (key, act) = (
            Key::step(saga.run, &handler),
            Act::Join(handler.into(), saga, event),
        );
        match shared.turns.submit_durably(Input::Task(key, act)).await? {
            Reply::Finished(answer) => Ok(answer),
            reply => Err(super::pending::unexpected(reply)),
        }
    }
}
