//! Opens the journal for writing, and brings it up to the store if it is the one that is behind.

use std::sync::Arc;

use super::marks::Position;
use super::{Journal, Recovery, SentMarks};
use crate::Error;
use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::membership::Membership;

/// Gives the relay a [`Journal`] each time that it starts.
pub(crate) struct JournalOpener {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub membership: Arc<Membership>,
    pub marks: Arc<SentMarks>,
    pub recovery: Recovery,
}

impl JournalOpener {
    /// Returns a journal that can be appended to, once the store holds all that the journal does.
    pub async fn open(&self) -> Result<Journal, Error> {
        let keeps_rows = self.service.config.journal;
        let findings = self.recovery.run().await?;
        let epoch = findings.epoch;

        let mut identity = findings.identity;
        // A journal that has just been switched on or off starts afresh.
        let needs_snapshot = !findings.can_rebuild || identity.is_whole != keeps_rows;
        identity.sequence = findings.journal.last;
        identity.is_whole = keeps_rows;
        if needs_snapshot {
            identity.snapshot = None;
        }

        let mut journal = Journal::new(
            self.service.clone(),
            self.bus.clone(),
            self.membership.clone(),
            self.marks.clone(),
            Position { identity, epoch },
            findings.now,
        );
        journal.save_position().await?;
        journal.make_room(&findings.journal).await?;

        if needs_snapshot {
            self.begin_snapshot(&mut journal, findings.is_new_store)
                .await?;
        } else if self.database.verification.epoch() != epoch {
            journal.fence().await?;
        }
        Ok(journal)
    }

    async fn begin_snapshot(&self, journal: &mut Journal, is_new_store: bool) -> Result<(), Error> {
        if !is_new_store {
            tracing::warn!(
                service = %self.service.name,
                "the journal cannot rebuild the store as it stands, so a snapshot is being taken"
            );
        }
        journal.begin_snapshot().await?;

        // A new store finishes its first snapshot before any turn runs. That snapshot is empty, so
        // a catch-up can start from nothing and go row by row.
        let mut session = self.database.store.session().await?;
        while is_new_store && journal.is_taking_snapshot() {
            journal.continue_snapshot(&mut *session, None).await?;
        }
        Ok(())
    }
}
