//! Waits until a commit is in the journal. Until then, a failover or a lost disk can undo it.

use std::collections::BTreeSet;
use std::time::Duration;

use pavane_protocol::Version;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::Error;
use crate::ErrorKind;
use crate::shared::Shared;
use crate::tasks::watch::FIRST_POLL;
use crate::turn::input::{Input, Reply};

/// Outlasts the change of a leader.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the outcome of a turn rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Commit {
    /// The turn wrote this log row, which is journalled after every row that it depends on.
    Wrote(Version),
    /// The turn changed nothing, so it rests on the commits that it read.
    Read {
        /// See [`Standing::comparisons`](crate::shared::Standing::comparisons).
        comparisons: u64,
    },
    /// The turn's inputs concerned no record.
    Nothing,
}

/// Lets all the turns that only read share their polling. It holds the time before which every commit is journalled.
#[derive(Default)]
pub(crate) struct Barrier(Mutex<Option<Instant>>);

fn went_back() -> Error {
    Error::new(
        ErrorKind::StoreUnverified,
        "it may have gone back before a commit reached the journal",
    )
}

impl Shared {
    /// Applies an input, and replies only once no loss of the store can make the reply untrue.
    pub async fn submit_durably(&self, input: Input) -> Result<Reply, Error> {
        let (reply, commit) = self.commit(input).await?;
        match self
            .killed
            .run_until_cancelled(timeout(PATIENCE, self.durable([commit])))
            .await
        {
            Some(Ok(result)) => result.map(|()| reply),
            Some(Err(_)) => Err(Error::new(
                ErrorKind::NotYetDurable,
                "the change is committed, but not yet in the journal: ask again",
            )),
            None => Err(Error::Stopped),
        }
    }

    /// Whether the row with this id has reached the journal, if the store has not gone back.
    pub async fn is_journalled(&self, row: Version) -> Result<bool, Error> {
        if self.watchers.is_journalled(row) {
            return Ok(true);
        }
        Ok(self
            .read_session()
            .await?
            .unsent_range()
            .await?
            .is_none_or(|(lowest, _)| lowest > row))
    }

    /// Waits for as long as it takes, and fails if any of the commits may be lost.
    pub async fn durable(&self, commits: impl IntoIterator<Item = Commit>) -> Result<(), Error> {
        let asked = Instant::now();
        for commit in BTreeSet::from_iter(commits) {
            match commit {
                Commit::Nothing => {}
                Commit::Wrote(row) => self.journalled(row).await?,
                Commit::Read { comparisons } => {
                    self.pass_barrier(asked).await?;
                    if self.standing.lock().comparisons != comparisons {
                        return Err(went_back());
                    }
                }
            }
        }
        Ok(())
    }

    async fn pass_barrier(&self, asked: Instant) -> Result<(), Error> {
        let mut journalled_before = self.barrier.0.lock().await;
        if journalled_before.is_none_or(|time| time <= asked) {
            let began = Instant::now();
            self.published().await;
            // A database that went back has nothing unsent either.
            self.look(&[]).await?;
            *journalled_before = Some(began);
        }
        Ok(())
    }

    /// Waits until a row that was committed is in the journal, and fails if the store has lost it first.
    pub async fn journalled(&self, row: Version) -> Result<(), Error> {
        let polled = async {
            loop {
                self.published().await;
                match async { self.read_session().await?.known(&[row]).await }.await {
                    Ok(known) if known.is_empty() => return Err(went_back()),
                    Ok(_) => return Ok(()),
                    Err(_) => sleep(FIRST_POLL).await,
                }
            }
        };
        let mut announced = std::pin::pin!(self.watchers.until_journalled(row));
        if timeout(FIRST_POLL, &mut announced).await.is_ok() {
            return Ok(());
        }
        tokio::select! { biased;
            () = announced => Ok(()),
            result = Box::pin(polled) => result,
        }
    }

    /// Waits until all that has been committed so far is journalled and published.
    pub async fn published(&self) {
        let (mut newest, mut pause) = (None, Duration::from_millis(10));
        loop {
            match async { self.read_session().await?.unsent_range().await }.await {
                Ok(None) => return,
                Ok(Some((lowest, highest))) if lowest > *newest.get_or_insert(highest) => return,
                _ => sleep(pause).await,
            }
            pause = (pause * 2).min(FIRST_POLL);
        }
    }
}
