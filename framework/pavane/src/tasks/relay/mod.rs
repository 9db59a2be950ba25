//! The relay: the leader's task that moves outbox rows to the journal, and then their events to the
//! stream.
//!
//! It is also the task that verifies the store. Each time that it starts, it compares the store
//! with the journal, and it starts again whenever the store may have lost commits. See
//! [`journal`](super::journal) for what holds after a crash.

mod announce;
mod forward;

use std::sync::Arc;

pub(crate) use self::announce::Announcer;
pub(crate) use self::forward::Forwarder;
use crate::bus::{Bus, Stream};
use crate::handles::database::Database;
use crate::handles::supervisor::Supervisor;
use crate::tasks::election::{Heartbeat, Intent};
use crate::tasks::journal::{JournalOpener, SentMarks};
use crate::{Error, ErrorKind};

/// The relay for one term of the leader.
pub(crate) struct Relay {
    /// A passive service has no outbox and no journal, so its relay only verifies the store.
    pub is_passive: bool,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub heartbeat: Arc<Heartbeat>,
    pub marks: Arc<SentMarks>,
    pub opener: JournalOpener,
    pub forwarder: Forwarder,
    pub supervisor: Supervisor,
}

impl Relay {
    /// Runs until it is dropped, or until it meets an error that stops the replica.
    pub async fn run(self) {
        // Marks from an earlier term must not be saved: another leader may have audited a loss in
        // the stream since they were made.
        self.marks.clear();
        let attempt = || async { self.attempt().await.map_err(stop_if_damaged) };
        self.supervisor.supervise(attempt).await;
    }

    /// It never succeeds, so that the supervisor always starts it again.
    async fn attempt(&self) -> Result<(), Error> {
        self.bus.prepare(&Stream::Events).await?;
        if self.is_passive {
            self.verify_passive_store().await?;
            self.database.verification.until_in_doubt().await;
        } else {
            self.relay_until_in_doubt().await?;
        }
        let problem = "it has to be compared with the stream again";
        Err(Error::new(ErrorKind::StoreUnverified, problem))
    }

    /// With no journal to compare it with, the store is accepted in whichever epoch it has.
    async fn verify_passive_store(&self) -> Result<(), Error> {
        self.database.verification.begin_comparison();
        let store = &self.database.store;
        let epoch = store.session().await?.load_unlocked(&[]).await?.epoch;
        self.heartbeat
            .send(Intent::SetVerified(Some(epoch)))
            .await?;
        Ok(())
    }

    async fn relay_until_in_doubt(&self) -> Result<(), Error> {
        // The last attempt's marks are dropped if they cannot be saved, and their rows are then
        // published again.
        let _ = self.marks.save().await;
        self.marks.clear();

        let verification = &self.database.verification;
        verification.begin_comparison();
        let journal = self.opener.open().await?;
        self.heartbeat
            .send(Intent::SetVerified(journal.epoch()))
            .await?;

        tokio::select! { biased;
            () = verification.until_in_doubt() => Ok(()),
            Err(error) = self.marks.keep_saving() => Err(error),
            Err(error) = self.forwarder.run(journal, &self.supervisor) => Err(error),
        }
    }
}

/// A damaged outbox row cannot be skipped: later rows depend on it, and its events cannot be had
/// from anywhere else. So it becomes an error that stops the replica.
fn stop_if_damaged(error: Error) -> Error {
    let Error::Damaged(problem) = error else {
        return error;
    };
    let message = format!("the log cannot be published, because {problem}");
    Error::new(ErrorKind::CorruptStore, message).with_source(problem)
}
