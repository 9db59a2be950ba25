//! A caller's hold on one run of a saga, by which it waits for the outcome.

use std::fmt;
use std::marker::PhantomData;

use pavane_protocol::RawVerdict;

use crate::handles::saga_watch::{Milestone, SagaWatch, Wanted};
use crate::turn::command::Started;
use crate::{Error, Saga, Token, Verdict};

/// One run of a saga. Dropping it changes nothing, and the saga goes on.
pub struct SagaHandle<S> {
    watch: SagaWatch,
    pub(crate) started: Started,
    saga: PhantomData<S>,
}

impl<S> SagaHandle<S> {
    pub(super) fn new(watch: SagaWatch, started: Started) -> Self {
        Self {
            watch,
            started,
            saga: PhantomData,
        }
    }

    pub(crate) async fn until(&self, milestone: Milestone) -> Result<RawVerdict, Error> {
        let Started { run, is_new } = self.started;
        self.watch
            .until(Wanted {
                run,
                milestone,
                is_new,
            })
            .await
    }
}

impl<S: Saga> SagaHandle<S> {
    /// Waits for the verdict. Once this returns, no loss of the store can change it. Completions or
    /// compensations may still be under way.
    ///
    /// It waits for as long as the saga takes, through any outage, so put a timeout around it.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if the run no longer exists, as when the transaction that started it was
    /// rolled back. [`Error::Stopped`] if this replica stops first.
    pub async fn verdict(&self) -> Result<Verdict<S>, Error> {
        let verdict = self.until(Milestone::Verdict).await?;
        Ok(Verdict::of(&verdict))
    }

    /// As [`Self::verdict`], but it also waits until every step has completed or been compensated.
    pub async fn settled(&self) -> Result<Verdict<S>, Error> {
        let verdict = self.until(Milestone::Settled).await?;
        Ok(Verdict::of(&verdict))
    }

    /// Whether this call started the saga. It is false if the saga existed already.
    pub fn is_new(&self) -> bool {
        self.started.is_new
    }

    /// The token by which the saga's waiting steps are finished.
    pub fn token(&self) -> Token {
        self.started.run
    }
}

impl<S> fmt::Debug for SagaHandle<S> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SagaHandle")
            .field("run", &self.started.run)
            .field("is_new", &self.started.is_new)
            .finish()
    }
}
