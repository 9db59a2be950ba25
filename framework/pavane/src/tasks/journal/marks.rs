//! Tells the store which outbox rows are published, and how far the journal has got.
//!
//! The relay does not wait for the store after each batch. It leaves its sent marks here, and they
//! are saved a little later, in one transaction with the store's position in the journal.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Version;
use tokio::sync::{MutexGuard, Notify};

use super::Identity;
use crate::Error;
use crate::handles::database::Database;
use crate::handles::membership::Membership;
use crate::record::Records;
use crate::store::{Changes, SentMark, Session, StoreError};
use crate::tasks::election::Roster;

/// How long marks gather before they are saved. Rows that were published this soon before a crash
/// are published again, and dropped as duplicates.
const SAVE_DELAY: Duration = Duration::from_millis(100);

/// What the relay has done and the store does not know yet.
pub(crate) struct SentMarks {
    database: Arc<Database>,
    membership: Arc<Membership>,
    unsaved: Mutex<Unsaved>,
    added: Notify,
    /// It is locked from before a publish until the marks of that publish have been added.
    publishing: tokio::sync::Mutex<()>,
    /// It is locked for the whole of a save.
    saving: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct Unsaved {
    marks: Vec<SentMark>,
    position: Option<Position>,
}

/// How far the journal has got.
#[derive(Clone)]
pub(super) struct Position {
    pub identity: Identity,
    /// The store's epoch for which this holds.
    pub epoch: Option<i64>,
}

impl SentMarks {
    pub fn new(database: Arc<Database>, membership: Arc<Membership>) -> Self {
        Self {
            database,
            membership,
            unsaved: Mutex::default(),
            added: Notify::new(),
            publishing: Default::default(),
            saving: Default::default(),
        }
    }

    /// Makes [`Self::save_all`] wait until the guard is dropped.
    pub async fn begin_publishing(&self) -> MutexGuard<'_, ()> {
        self.publishing.lock().await
    }

    pub(super) fn add(&self, marks: Vec<SentMark>, position: Position) {
        let mut unsaved = self.unsaved.lock();
        unsaved.marks.extend(marks);
        unsaved.position = Some(position);
        self.added.notify_one();
    }

    /// The rows that are published, but that the store still lists as unsent.
    pub fn unsaved_rows(&self) -> Vec<Version> {
        let unsaved = self.unsaved.lock();
        unsaved.marks.iter().map(|mark| mark.row).collect()
    }

    /// Drops what has not been saved. Those rows will be published again.
    pub fn clear(&self) {
        *self.unsaved.lock() = Unsaved::default();
    }

    /// Saves marks shortly after they are added, until a save fails.
    pub async fn keep_saving(&self) -> Result<(), Error> {
        loop {
            self.added.notified().await;
            tokio::time::sleep(SAVE_DELAY).await;
            self.save().await?;
        }
    }

    /// Saves the marks of all that has been published so far, including a publish under way.
    pub async fn save_all(&self) -> Result<(), Error> {
        drop(self.publishing.lock().await);
        self.save().await
    }

    /// Saves the journal's position now, before anything more is appended.
    pub(super) async fn save_position(&self, position: Position) -> Result<(), Error> {
        self.unsaved.lock().position = Some(position);
        self.save().await
    }

    /// Saves the marks that have been added, and the latest position.
    pub async fn save(&self) -> Result<(), Error> {
        let _saving = self.saving.lock().await;
        let Unsaved { marks, position } = self.unsaved.lock().clone();
        let Some(position) = position else {
            return Ok(());
        };

        let mut session = self.database.store.session().await?;
        self.look_for_lost_rows(&mut *session, &marks).await?;

        let mut records = Records::new(session.begin().await?);
        records
            .load(vec![Identity::key().untyped(), Roster::key().untyped()])
            .await?;
        self.check_may_save(&mut records, &position)?;

        let saved: Option<Identity> = records.get(&Identity::key())?;
        if saved.is_none_or(|saved| saved.count <= position.identity.count) {
            records.put(&Identity::key(), &position.identity, None);
        }
        let changes = Changes {
            marks: marks.clone(),
            ..Changes::default()
        };
        records.commit(None, changes).await?;

        let saved_marks: BTreeSet<SentMark> = marks.into_iter().collect();
        let mut unsaved = self.unsaved.lock();
        unsaved.marks.retain(|mark| !saved_marks.contains(mark));
        Ok(())
    }

    /// Tells the rewind detector if the store lacks one of these rows. The save then fails.
    ///
    /// Each transaction checks that the newest row seen so far is still there. Where transactions
    /// overlap, rows commit out of order, so that check does not cover the rows with lower ids.
    async fn look_for_lost_rows(
        &self,
        session: &mut dyn Session,
        marks: &[SentMark],
    ) -> Result<(), Error> {
        if !self.database.store.overlaps() {
            return Ok(());
        }
        let mut rows: Vec<Version> = marks.iter().map(|mark| mark.row).collect();
        rows.sort_unstable();
        rows.dedup();
        if session.existing_rows(&rows).await?.len() < rows.len() {
            self.database.store.rewind_detector().report_missing_row();
        }
        Ok(())
    }

    fn check_may_save(&self, records: &mut Records<'_>, position: &Position) -> Result<(), Error> {
        // A later leader may have audited a loss in the stream since the broker acknowledged these
        // events. It did not see these marks, so it did not repair their rows.
        let roster: Option<Roster> = records.get(&Roster::key())?;
        if !roster.is_some_and(|roster| roster.is_led_by(&self.membership.replica)) {
            return Err(StoreError::Unavailable("the lease has moved".into()).into());
        }

        // Writing a newer position into a store that has lost commits would hide the loss. Such a
        // store may have kept its epoch.
        if records.epoch != position.epoch || self.database.verification.is_comparison_void() {
            let problem = "the database has restarted or gone back";
            return Err(StoreError::Unverified(problem.into()).into());
        }
        Ok(())
    }
}
