//! Starting, awaiting, cancelling and finishing sagas.

use std::marker::PhantomData;
use std::time::Duration;

use pavane_protocol::{Cancellation, Cause, Finish, RunId, check_id};

use super::pending::unexpected;
use super::{Pending, Service, status};
use crate::handler::failure::cut_short;
use crate::handles::saga_watch::{Milestone, SagaWatch, Wanted};
use crate::record::key::Key;
use crate::turn::input::{Act, Cancel, Finishing, Reply, Start};
use crate::{Error, Saga, Status, Step, Token, Verdict, model::trace};
use pavane_events::dynamic::SagaDefinition;

/// One run of a saga. Dropping it changes nothing.
pub struct SagaHandle<S> {
    pub(crate) watch: SagaWatch,
    pub(crate) run: RunId,
    pub(crate) is_new: bool,
    saga: PhantomData<S>,
}

impl<S> std::fmt::Debug for SagaHandle<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SagaHandle")
            .field("run", &self.run)
            .field("is_new", &self.is_new)
            .finish()
    }
}

impl<S: Saga> SagaHandle<S> {
    /// Waits for the verdict. Once this returns, no loss of the store can change it.
    pub async fn verdict(&self) -> Result<Verdict<S>, Error> {
        Ok(Verdict::of(
            &self
                .watch
                .until(Wanted {
                    run: self.run,
                    milestone: Milestone::Verdict,
                    is_new: self.is_new,
                })
                .await?,
        ))
    }

    /// Waits until every step has completed or been compensated.
    pub async fn settled(&self) -> Result<Verdict<S>, Error> {
        Ok(Verdict::of(
            &self
                .watch
                .until(Wanted {
                    run: self.run,
                    milestone: Milestone::Settled,
                    is_new: self.is_new,
                })
                .await?,
        ))
    }

    /// Whether this call started the saga, and did not find it.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// The token by which its waiting steps are finished.
    pub fn token(&self) -> Token {
        self.run
    }
}

impl<S> Pending<'_, SagaHandle<S>> {
    fn with(mut self, change: impl FnOnce(&mut Start)) -> Self {
        if let Ok((_, Act::Start(start))) = &mut self.task {
            change(start);
        }
        self
    }

    /// Gives this saga a deadline of its own, in place of the one in `saga!`.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.with(|start| start.deadline = Some(deadline))
    }

    /// If a saga with this id was aborted and is settled, starts a new run in its place.
    pub fn again(self) -> Self {
        self.with(|start| start.again = true)
    }
}

impl Service {
    /// Starts a saga whose first step this service serves. It needs only the store, so it works while NATS is down.
    ///
    /// The same id with the same request is the same saga, and with another request an [`Error::Conflict`]. An id is
    /// remembered until its saga has been settled for [`Config::horizon`](crate::Config::horizon).
    pub fn start<S: Saga>(&self, id: &str, request: &S::Request) -> Pending<'_, SagaHandle<S>> {
        self.start_as(S::KIND, id, Start::new::<S>(id, request))
    }

    pub(crate) fn start_as<S: 'static + Send>(
        &self,
        kind: &str,
        id: &str,
        start: Result<Start, Error>,
    ) -> Pending<'_, SagaHandle<S>> {
        let task = start.and_then(|start| {
            self.shared.service.check_owns(&start.saga)?;
            match (start.request.body.0.len(), self.shared.bus.max_payload()) {
                (bytes, limit) if bytes > limit => Err(Error::TooLarge {
                    name: start.request.name,
                    bytes,
                    limit,
                }),
                _ => Ok((
                    start.key(),
                    Act::Start(Start {
                        trace: trace::current(),
                        ..start
                    }),
                )),
            }
        });
        let watch = SagaWatch::new(self.shared.durability.clone(), Key::owner(kind, id));
        Pending::new(self, task, move |reply| match reply {
            Reply::Started { run, is_new } => Ok(SagaHandle {
                watch,
                run,
                is_new,
                saga: PhantomData,
            }),
            reply => Err(unexpected(reply)),
        })
    }

    /// Finds a saga that this service owns, to wait for it.
    pub async fn saga<S: Saga>(&self, id: &str) -> Result<Option<SagaHandle<S>>, Error> {
        let key = self.owner_key(S::definition(), id)?;
        let watch = SagaWatch::new(self.shared.durability.clone(), key.clone());
        let saga = status::saga(&self.shared, &key).await?;
        Ok(saga.map(|saga| SagaHandle {
            watch,
            run: saga.run,
            is_new: false,
            saga: PhantomData,
        }))
    }

    pub(super) fn owner_key(&self, saga: &SagaDefinition, id: &str) -> Result<Key, Error> {
        self.shared.service.check_owns(saga)?;
        check_id(id)?;
        Ok(Key::owner(saga.kind(), id))
    }

    /// Where a saga that this service owns stands, unless it never started or is forgotten.
    ///
    /// A verdict or an end counts once it is in the journal, so no loss of the store can take it back.
    pub async fn status<S: Saga>(&self, id: &str) -> Result<Option<Status<S>>, Error> {
        let Some(progress) =
            status::progress(&self.shared, &self.owner_key(S::definition(), id)?).await?
        else {
            return Ok(None);
        };
        Ok(Some(match progress.decision.as_ref().map(Verdict::of) {
            None => Status::Running,
            Some(verdict) if progress.is_settled => Status::Settled(verdict),
            Some(verdict) => Status::Decided(verdict),
        }))
    }

    /// Asks for a saga that this service owns to be aborted. If it has not started, it never will.
    ///
    /// It answers once the request is in the journal. After 10 s without NATS it fails with an [`Error::Broker`]. The
    /// request then stands unless the store is lost, and asking again is harmless.
    pub fn cancel<S: Saga>(&self, id: &str, why: &str) -> Pending<'_, Cancellation> {
        self.cancel_as(S::definition(), id, why)
    }

    pub(crate) fn cancel_as(
        &self,
        saga: &SagaDefinition,
        id: &str,
        why: &str,
    ) -> Pending<'_, Cancellation> {
        let cause = Cause::Requested {
            by: self.shared.service.name.to_string(),
            why: cut_short(why.into()),
        };
        let task = self.owner_key(saga, id).map(|key| {
            (
                key,
                Act::Cancel(Cancel {
                    saga: saga.clone(),
                    id: id.into(),
                    cause,
                }),
            )
        });
        Pending::new(self, task, |reply| {
            if let Reply::Cancelled(answer) = reply {
                Ok(answer)
            } else {
                Err(unexpected(reply))
            }
        })
    }

    /// Gives one of this service's waiting steps its result. It works from any replica, and before the wait commits.
    ///
    /// The token comes from [`Call::token`](crate::Call::token) in the step. Like [`Self::cancel`], this answers once it
    /// is in the journal.
    pub fn finish<T: Step>(
        &self,
        _step: T,
        token: Token,
        result: Result<T::Output, T::Rejection>,
    ) -> Pending<'_, Finish> {
        self.finish_as(Finishing::new::<T>(token, &result))
    }

    pub(crate) fn finish_as(&self, finishing: Result<Finishing, Error>) -> Pending<'_, Finish> {
        let task = finishing.and_then(|finishing| {
            self.shared
                .service
                .check_waits(&finishing.handler)
                .map(|()| (finishing.key(), Act::Finish(finishing)))
        });
        Pending::new(self, task, |reply| {
            if let Reply::Finished(answer) = reply {
                Ok(answer)
            } else {
                Err(unexpected(reply))
            }
        })
    }
}
