//! Starts, finds, cancels and finishes sagas.

use std::time::Duration;

use pavane_protocol::{Cancellation, Cause, Finish, check_id};

use super::{Pending, SagaHandle, Service, status};
use crate::handler::failure::cut_short;
use crate::handles::saga_watch::SagaWatch;
use crate::model::trace;
use crate::record::{SagaKey, SagaRecord};
use crate::turn::command::{CancelSaga, Command, FinishStep, StartSaga, Started};
use crate::{Error, Saga, Status, Step, Token, Verdict};
use pavane_events::dynamic::SagaDefinition;

impl<S> Pending<'_, SagaHandle<S>> {
    /// Gives this saga a deadline of its own, in place of the one in `saga!`.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        if let Ok(Command::Start(start)) = &mut self.command {
            start.deadline = Some(deadline);
        }
        self
    }

    /// If a saga with this id was aborted and is settled, starts a new run in its place. While that
    /// saga is still being compensated, the start fails with [`Error::Conflict`].
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let first = orders.start::<Checkout>("order-1", &PlaceOrder { cents: 0 }).await?;
    /// assert!(!first.settled().await?.is_committed());
    ///
    /// let corrected = PlaceOrder { cents: 900 };
    /// let second = orders.start::<Checkout>("order-1", &corrected).again().await?;
    /// assert!(second.is_new());
    /// # Ok(())
    /// # }
    /// ```
    pub fn again(mut self) -> Self {
        if let Ok(Command::Start(start)) = &mut self.command {
            start.again = true;
        }
        self
    }
}

impl Service {
    /// Starts a saga. This service must serve its first step, which makes it the saga's owner.
    ///
    /// The same id with the same request is the same saga, so a start can safely be repeated. An id
    /// is remembered until its saga has been settled for
    /// [`Config::horizon`](crate::Config::horizon). A start needs only the store, so it works while
    /// NATS is down.
    ///
    /// # Errors
    ///
    /// - [`Error::Conflict`] if the id was started with another request.
    /// - [`Error::Invalid`] or [`Error::TooLarge`] if the id or the request cannot be used.
    /// - [`Error::Busy`] while the service has too much work waiting.
    /// - [`Error::Config`] if this service does not own sagas of this kind.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let order = PlaceOrder { cents: 900 };
    /// let saga = orders.start::<Checkout>("order-1", &order).await?;
    /// assert!(saga.is_new());
    ///
    /// // A repeat finds the same saga.
    /// let repeat = orders.start::<Checkout>("order-1", &order).await?;
    /// assert!(!repeat.is_new());
    ///
    /// // Another request cannot have that id.
    /// let other = PlaceOrder { cents: 5 };
    /// let refused = orders.start::<Checkout>("order-1", &other).await;
    /// assert!(matches!(refused, Err(pavane::Error::Conflict(_))));
    /// # Ok(())
    /// # }
    /// ```
    pub fn start<S: Saga>(&self, id: &str, request: &S::Request) -> Pending<'_, SagaHandle<S>> {
        self.start_saga(S::KIND, id, StartSaga::new::<S>(id, request))
    }

    pub(crate) fn start_saga<S: 'static + Send>(
        &self,
        kind: &str,
        id: &str,
        start: Result<StartSaga, Error>,
    ) -> Pending<'_, SagaHandle<S>> {
        let start = start.and_then(|start| self.prepare_start(start));
        let watch = self.watch(SagaRecord::key(kind, id));
        Pending::new(self, start, move |started| {
            Ok(SagaHandle::new(watch, started))
        })
    }

    fn prepare_start(&self, mut start: StartSaga) -> Result<StartSaga, Error> {
        self.replica.service.check_owns(&start.saga)?;
        let bytes = start.request.body.0.len();
        let limit = self.replica.bus.max_payload();
        if bytes > limit {
            return Err(Error::TooLarge {
                name: start.request.name,
                bytes,
                limit,
            });
        }
        start.trace = trace::current();
        Ok(start)
    }

    /// Finds a saga that this service owns, in order to wait for it. It gives `None` if the saga
    /// never started, or has been forgotten.
    ///
    /// It fails as [`Self::status`] does.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// orders.start::<Checkout>("order-1", &PlaceOrder { cents: 0 }).await?;
    ///
    /// // Later, or on another replica:
    /// let saga = orders.saga::<Checkout>("order-1").await?.expect("it has started");
    /// assert!(!saga.settled().await?.is_committed());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn saga<S: Saga>(&self, id: &str) -> Result<Option<SagaHandle<S>>, Error> {
        let key = self.saga_key(S::definition(), id)?;
        let watch = self.watch(key.clone());
        let Some(saga) = status::find(&self.replica.database, &key).await? else {
            return Ok(None);
        };
        let found = Started {
            run: saga.run,
            is_new: false,
        };
        Ok(Some(SagaHandle::new(watch, found)))
    }

    /// Where a saga that this service owns stands. It gives `None` if the saga never started, or
    /// has been forgotten.
    ///
    /// A verdict or a settlement shows only once it is in the journal, so no loss of the store can
    /// take it back.
    ///
    /// # Errors
    ///
    /// [`Error::Store`] while the store cannot be read, and [`Error::Config`] if this service does
    /// not own sagas of this kind.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::Status;
    ///
    /// assert!(orders.status::<Checkout>("order-1").await?.is_none());
    ///
    /// orders.start::<Checkout>("order-1", &PlaceOrder { cents: 900 }).await?;
    /// let status = orders.status::<Checkout>("order-1").await?;
    /// assert!(matches!(status, Some(Status::Running)));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn status<S: Saga>(&self, id: &str) -> Result<Option<Status<S>>, Error> {
        let key = self.saga_key(S::definition(), id)?;
        let Some(progress) = self.progress(&key).await? else {
            return Ok(None);
        };
        let status = match &progress.verdict {
            None => Status::Running,
            Some(verdict) if progress.is_settled => Status::Settled(Verdict::of(verdict)),
            Some(verdict) => Status::Decided(Verdict::of(verdict)),
        };
        Ok(Some(status))
    }

    /// Asks for a saga that this service owns to be aborted. If it has not started, it never will.
    ///
    /// The answer comes once the request is in the journal, and says whether it came in time.
    ///
    /// # Errors
    ///
    /// [`Error::Broker`] after 10 s without NATS. The request then stands unless the store is lost,
    /// and asking again is harmless. [`Error::Config`] if this service does not own sagas of this
    /// kind.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::Cancellation;
    ///
    /// let saga = orders.start::<Checkout>("order-1", &PlaceOrder { cents: 900 }).await?;
    ///
    /// let answer = orders.cancel::<Checkout>("order-1", "the customer asked").await?;
    /// assert_eq!(answer, Cancellation::Aborted);
    /// assert!(!saga.settled().await?.is_committed());
    /// # Ok(())
    /// # }
    /// ```
    pub fn cancel<S: Saga>(&self, id: &str, why: &str) -> Pending<'_, Cancellation> {
        self.cancel_saga(S::definition(), id, why)
    }

    pub(crate) fn cancel_saga(
        &self,
        saga: &SagaDefinition,
        id: &str,
        why: &str,
    ) -> Pending<'_, Cancellation> {
        let cause = Cause::Requested {
            by: self.name().to_owned(),
            why: cut_short(why.into()),
        };
        let cancel = self.saga_key(saga, id).map(|_| CancelSaga {
            saga: saga.clone(),
            id: id.into(),
            cause,
        });
        Pending::new(self, cancel, Ok)
    }

    /// Gives one of this service's waiting steps its result.
    ///
    /// The token comes from [`Call::token`](crate::Call::token) in the step. This works on any
    /// replica, and even before the step's own commit. The answer comes once the result is in the
    /// journal.
    ///
    /// # Errors
    ///
    /// [`Error::Broker`] after 10 s without NATS, and then asking again is harmless.
    /// [`Error::Config`] if this service has no handler for the step that returns
    /// [`Deferred`](crate::Deferred).
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::Finish;
    ///
    /// let saga = orders.start::<Checkout>("order-1", &PlaceOrder { cents: 900 }).await?;
    ///
    /// let answer = orders.finish(Checkout::Approve, saga.token(), Ok(Approved)).await?;
    /// assert_eq!(answer, Finish::Accepted);
    /// assert!(saga.settled().await?.is_committed());
    /// # Ok(())
    /// # }
    /// ```
    pub fn finish<T: Step>(
        &self,
        _step: T,
        token: Token,
        result: Result<T::Output, T::Rejection>,
    ) -> Pending<'_, Finish> {
        self.finish_step(FinishStep::new::<T>(token, &result))
    }

    pub(crate) fn finish_step(&self, finish: Result<FinishStep, Error>) -> Pending<'_, Finish> {
        let finish = finish.and_then(|finish| {
            self.replica.service.check_waits(&finish.handler)?;
            Ok(finish)
        });
        Pending::new(self, finish, Ok)
    }

    /// The key of a saga, provided that this service owns its kind and the id is valid.
    pub(super) fn saga_key(&self, saga: &SagaDefinition, id: &str) -> Result<SagaKey, Error> {
        self.replica.service.check_owns(saga)?;
        check_id(id)?;
        Ok(SagaRecord::key(saga.kind(), id))
    }

    pub(super) fn watch(&self, key: SagaKey) -> SagaWatch {
        SagaWatch::new(self.replica.durability.clone(), key)
    }

    pub(super) async fn progress(&self, key: &SagaKey) -> Result<Option<status::Progress>, Error> {
        let replica = &self.replica;
        status::progress(&replica.database, &replica.durability, &*replica.bus, key).await
    }
}
