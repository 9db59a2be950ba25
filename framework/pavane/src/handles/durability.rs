//! Waits until a commit is in the journal. Until then, a failover or a lost disk can undo it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Version;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::database::Database;
use super::watchers::Watchers;
use crate::store::StoreResult;
use crate::turn::Commit;
use crate::{Error, ErrorKind};

/// After this, a waiter suspects that an announcement was lost, and asks the store.
pub(super) const FIRST_POLL: Duration = Duration::from_secs(1);
/// How long a caller waits for the journal. It outlasts the change of a leader.
const CALLER_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Durability {
    pub(super) database: Arc<Database>,
    pub(super) killed: CancellationToken,
    pub watchers: Watchers,
    /// Every commit from before this time is in the journal. Turns that wrote nothing take this
    /// lock in turn, and so share one poll of the store.
    journalled_before: Mutex<Option<Instant>>,
}

impl Durability {
    pub fn new(database: Arc<Database>, killed: CancellationToken) -> Self {
        Self {
            database,
            killed,
            watchers: Watchers::default(),
            journalled_before: Mutex::new(None),
        }
    }

    /// Whether this outbox row has reached the journal, given that the store has not lost it.
    pub async fn is_journalled(&self, row: Version) -> Result<bool, Error> {
        if self.watchers.is_journalled(row) {
            return Ok(true);
        }
        match self.unsent_range().await? {
            Some(unsent) => Ok(*unsent.start() > row),
            None => Ok(true),
        }
    }

    /// As [`Self::until_durable`], for a caller who cannot wait for ever.
    pub async fn confirm(&self, commit: Commit) -> Result<(), Error> {
        let wait = timeout(CALLER_TIMEOUT, self.until_durable([commit]));
        match self.killed.run_until_cancelled(wait).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(Error::new(
                ErrorKind::NotYetDurable,
                "the change is committed, but not yet in the journal: ask again",
            )),
            None => Err(Error::Stopped),
        }
    }

    /// Waits until no loss of the store can undo these commits. It fails if one may be lost
    /// already.
    pub async fn until_durable(
        &self,
        commits: impl IntoIterator<Item = Commit>,
    ) -> Result<(), Error> {
        let asked = Instant::now();
        let distinct: BTreeSet<Commit> = commits.into_iter().collect();
        for commit in distinct {
            match commit {
                Commit::Nothing => {}
                Commit::Wrote(row) => self.until_journalled(row).await?,
                Commit::Read { generation } => {
                    self.until_journalled_up_to(asked).await?;
                    if self.database.verification.generation() != generation {
                        return Err(may_be_lost());
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits until all that was committed before `time` is in the journal.
    async fn until_journalled_up_to(&self, time: Instant) -> Result<(), Error> {
        let mut journalled_before = self.journalled_before.lock().await;
        if journalled_before.is_some_and(|before| before > time) {
            return Ok(());
        }
        let began = Instant::now();
        self.until_all_published().await;
        // A database that has lost commits has nothing unsent either.
        self.database.confirm_verified().await?;
        *journalled_before = Some(began);
        Ok(())
    }

    /// Waits until a committed outbox row is in the journal. It fails if the store loses it first.
    pub async fn until_journalled(&self, row: Version) -> Result<(), Error> {
        let mut announced = std::pin::pin!(self.watchers.until_journalled(row));
        if timeout(FIRST_POLL, &mut announced).await.is_ok() {
            return Ok(());
        }
        tokio::select! { biased;
            () = announced => Ok(()),
            result = Box::pin(self.poll_until_journalled(row)) => result,
        }
    }

    async fn poll_until_journalled(&self, row: Version) -> Result<(), Error> {
        loop {
            self.until_all_published().await;
            match self.has_row(row).await {
                Ok(true) => return Ok(()),
                Ok(false) => return Err(may_be_lost()),
                Err(_) => sleep(FIRST_POLL).await,
            }
        }
    }

    /// Waits until all that has been committed so far is journalled and published.
    pub async fn until_all_published(&self) {
        let mut newest_at_first = None;
        let mut pause = Duration::from_millis(10);
        loop {
            match self.unsent_range().await {
                Ok(None) => return,
                Ok(Some(unsent)) => {
                    if *unsent.start() > *newest_at_first.get_or_insert(*unsent.end()) {
                        return;
                    }
                }
                Err(_) => {}
            }
            sleep(pause).await;
            pause = (pause * 2).min(FIRST_POLL);
        }
    }

    async fn unsent_range(&self) -> StoreResult<Option<std::ops::RangeInclusive<Version>>> {
        self.database.read_session().await?.unsent_range().await
    }

    async fn has_row(&self, row: Version) -> StoreResult<bool> {
        let found = self
            .database
            .read_session()
            .await?
            .existing_rows(&[row])
            .await?;
        Ok(!found.is_empty())
    }
}

fn may_be_lost() -> Error {
    Error::new(
        ErrorKind::StoreUnverified,
        "it may have gone back before a commit reached the journal",
    )
}
