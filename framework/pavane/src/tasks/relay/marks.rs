//! Tells the store which rows are published, and how far the journal has got.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Version;
use tokio::sync::Notify;

use crate::Error;
use crate::shared::Shared;
use crate::store::{Changes, SentMark, StoreError};
use crate::tasks::election::Roster;
use crate::tasks::journal::{Identity, Journal};
use crate::turn::records::Records;

/// Rows that were published this soon before a crash are published again, and dropped as duplicates.
const MARK_DELAY: Duration = Duration::from_millis(100);

/// What the relay has done and the store does not know yet.
#[derive(Default)]
pub(crate) struct Marks {
    pending: Mutex<Pending>,
    added: Notify,
    /// Held from a publish until its marks are pending.
    pub(super) publishing: tokio::sync::Mutex<()>,
    saving: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct Pending {
    marks: Vec<SentMark>,
    /// The journal's position, and the store's epoch for which it holds.
    identity: Option<(Identity, Option<i64>)>,
}

impl Marks {
    pub(super) fn add(&self, marks: Vec<SentMark>, journal: &Journal) {
        let mut pending = self.pending.lock();
        pending.marks.extend(marks);
        pending.identity = Some((journal.identity.clone(), journal.epoch));
        self.added.notify_one();
    }

    pub(super) fn ids(&self) -> Vec<Version> {
        self.pending
            .lock()
            .marks
            .iter()
            .map(|mark| mark.row)
            .collect()
    }

    pub(super) fn clear(&self) {
        *self.pending.lock() = Pending::default();
    }
}

impl Shared {
    /// Stores the marks of all that has been published so far.
    pub async fn save_all_marks(&self) -> Result<(), Error> {
        drop(self.marks.publishing.lock().await);
        self.save_marks().await
    }

    /// Stores the journal's position, before anything more is appended.
    pub async fn save_position(&self, journal: &Journal) -> Result<(), Error> {
        self.marks.pending.lock().identity = Some((journal.identity.clone(), journal.epoch));
        self.save_marks().await
    }

    pub(super) async fn save_marks(&self) -> Result<(), Error> {
        let _saving = self.marks.saving.lock().await;
        let Pending {
            marks,
            identity: Some((identity, epoch)),
        } = self.marks.pending.lock().clone()
        else {
            return Ok(());
        };
        let mut session = self.database.store.session().await?;
        // Rows commit out of order, so the witness alone does not show that all of these are still there.
        let ids = Vec::from_iter(BTreeSet::from_iter(marks.iter().map(|mark| mark.row)));
        if self.database.store.overlaps() && session.existing_rows(&ids).await?.len() < ids.len() {
            self.database.store.rewind_detector().report_missing_row();
        }
        let mut records = Records::new(session.begin().await?);
        records.load(vec![Identity::key(), Roster::key()]).await?;
        // A later leader may have audited a loss since these were acknowledged, and not seen them.
        if records
            .get::<Roster>(&Roster::key())?
            .is_none_or(|roster| roster.leader.as_ref() != Some(&self.membership.replica))
        {
            return Err(StoreError::Unavailable("the lease has moved".into()).into());
        }
        // A newer position, written into a store that has gone back, would hide that it has. Its epoch may be the same.
        if records.epoch != epoch || self.database.verification.is_comparison_void() {
            return Err(
                StoreError::Unverified("the database has restarted or gone back".into()).into(),
            );
        }
        if records
            .get::<Identity>(&Identity::key())?
            .is_none_or(|saved| saved.count <= identity.count)
        {
            records.put(&Identity::key(), &identity, None);
        }
        records
            .commit(
                None,
                Changes {
                    marks: marks.clone(),
                    ..Changes::default()
                },
            )
            .await?;
        let saved = BTreeSet::from_iter(marks);
        self.marks
            .pending
            .lock()
            .marks
            .retain(|mark| !saved.contains(mark));
        Ok(())
    }
}

pub(super) async fn keep(shared: &Shared) -> Result<(), Error> {
    loop {
        shared.marks.added.notified().await;
        tokio::time::sleep(MARK_DELAY).await;
        shared.save_marks().await?;
    }
}
