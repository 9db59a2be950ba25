//! Lets a caller wait for a saga's verdict.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{RawVerdict, RunId};
use tokio::time::sleep;

use super::durability::{Durability, FIRST_POLL};
use super::watchers::{Announced, Decided};
use crate::Error;
use crate::record::SagaKey;

use crate::store::StoreError;

/// The pause between polls doubles up to this.
const LONGEST_POLL: Duration = Duration::from_secs(8);

/// How far a caller wants a saga to have got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Milestone {
    Verdict,
    Settled,
}

/// What a caller waits for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub run: RunId,
    pub milestone: Milestone,
    /// The saga was started after the watch began, so its verdict cannot have been missed.
    pub is_new: bool,
}

impl Wanted {
    fn is_met_by(&self, decided: &Decided) -> bool {
        decided.run == self.run && (decided.is_settled || self.milestone == Milestone::Verdict)
    }
}

/// An interest in one saga id. It is made before the saga starts, so that no verdict is missed.
pub(crate) struct SagaWatch {
    durability: Arc<Durability>,
    key: SagaKey,
    announced: Arc<Announced>,
}

impl SagaWatch {
    pub fn new(durability: Arc<Durability>, key: SagaKey) -> Self {
        Self {
            announced: durability.watchers.watch(&key),
            durability,
            key,
        }
    }

    /// Waits until the saga has got as far as is wanted, and that is in the journal.
    pub async fn until(&self, wanted: Wanted) -> Result<RawVerdict, Error> {
        tokio::select! { biased;
            verdict = self.announced.until(|decided| wanted.is_met_by(decided)) => Ok(verdict),
            () = self.durability.killed.cancelled() => Err(Error::Stopped),
            result = self.poll(wanted) => result,
        }
    }

    /// Finds a verdict whose announcement was lost, or came before the watch began.
    async fn poll(&self, wanted: Wanted) -> Result<RawVerdict, Error> {
        let mut pause = if wanted.is_new {
            FIRST_POLL
        } else {
            Duration::ZERO
        };
        loop {
            sleep(pause).await;
            pause = (pause * 2).clamp(FIRST_POLL, LONGEST_POLL);
            // The future is boxed, so that the many waiters who never poll stay small.
            if let Some(verdict) = Box::pin(self.read_verdict(wanted)).await? {
                return Ok(verdict);
            }
        }
    }

    /// Gives `None` if it is too early, or the store cannot be read at present.
    async fn read_verdict(&self, wanted: Wanted) -> Result<Option<RawVerdict>, Error> {
        let database = &self.durability.database;
        let record = match database.read_verified(&self.key).await {
            Ok(Some(record)) if record.saga.run == wanted.run => record,
            Ok(_) => {
                let problem = "the saga was rolled back, forgotten or started again";
                return Err(Error::NotFound(problem.into()));
            }
            Err(damage @ StoreError::Damaged(_)) => return Err(damage.into()),
            Err(_) => return Ok(None),
        };
        let decided = match Decided::of(&record) {
            Some(decided) if wanted.is_met_by(&decided) => decided,
            _ => return Ok(None),
        };

        self.durability.until_all_published().await;
        // A database that has lost commits meanwhile has nothing unsent either, so look again.
        match database.read_verified(&self.key).await {
            Ok(Some(again)) if Decided::of(&again).as_ref() == Some(&decided) => {
                Ok(Some(decided.verdict))
            }
            _ => Ok(None),
        }
    }
}

impl Drop for SagaWatch {
    fn drop(&mut self) {
        self.durability.watchers.unwatch(&self.key);
    }
}
