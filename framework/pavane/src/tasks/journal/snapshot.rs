//! Reads all of a store's records for the journal, one page at a time.
//!
//! A snapshot is taken without stopping the service, so it may include changes that were made while
//! it was being read. It becomes usable once the outbox rows for those changes are in the journal
//! too, and only then is its end written.

use pavane_protocol::Version;

use super::frame::Entry;
use super::identity::SnapshotStart;
use crate::model::value;
use crate::record::key::{Key, Tag};
use crate::record::{self, SagaRecord, Work, format};
use crate::store::{Record, Session, StoreError, StoreResult};

/// How many records are read between two batches of the relay.
const PAGE_RECORDS: usize = 2048;

/// A snapshot that is being taken.
pub(super) struct Snapshot {
    pub start: SnapshotStart,
    stage: Stage,
}

enum Stage {
    /// The records from this key on have yet to be read.
    Reading(Key),
    /// All records have been read, and the rows up to this one were unsent at that moment.
    WaitingForRow(Version),
    /// All that the snapshot may reflect is in the journal.
    Done,
}

/// What the journal's writer has to do next for a snapshot.
pub(super) enum Step {
    Append(Page),
    /// Nothing for now.
    Wait,
    /// Write the snapshot's end.
    Finish,
}

/// Some records of a snapshot.
pub(super) struct Page(Vec<Record>);

impl Snapshot {
    pub fn of_all_records(start: SnapshotStart) -> Self {
        let stage = Stage::Reading(Key::default());
        Self { start, stage }
    }

    /// For a journal that is switched off. Such a snapshot only lets the older entries be dropped.
    pub fn without_records(start: SnapshotStart) -> Self {
        let stage = Stage::Done;
        Self { start, stage }
    }

    /// `lowest_relayed` is the lowest row that was unsent before the relay's latest batch.
    pub async fn step(
        &mut self,
        session: &mut dyn Session,
        lowest_relayed: Option<Version>,
    ) -> StoreResult<Step> {
        let from = match &self.stage {
            Stage::Reading(from) => from,
            Stage::WaitingForRow(row) if lowest_relayed.is_some_and(|lowest| lowest <= *row) => {
                return Ok(Step::Wait);
            }
            Stage::WaitingForRow(_) | Stage::Done => return Ok(Step::Finish),
        };

        let end = Key::default().prefix_end();
        let mut records = session.scan(from, &end, PAGE_RECORDS).await?;
        self.stage = match records.last() {
            Some(last) => Stage::Reading(last.key.successor()),
            None => match session.unsent_range().await? {
                Some(unsent) => Stage::WaitingForRow(*unsent.end()),
                None => Stage::Done,
            },
        };

        records.retain(|record| record.key.is_journalled());
        if records.is_empty() {
            return Ok(Step::Wait);
        }
        Ok(Step::Append(Page(records)))
    }
}

impl Page {
    /// The key of the first record whose value is not what was written.
    pub fn first_damaged(&self) -> Option<&Key> {
        let damaged = self.0.iter().find(|record| is_damaged(record))?;
        Some(&damaged.key)
    }

    pub fn into_entry(self) -> Entry {
        Entry::Records(record::pack(&format::Snapshot(self.0)))
    }
}

fn is_damaged(stored: &Record) -> bool {
    let error = match stored.key.tag() {
        Some(Tag::Entity) => return value::entity::is_damaged(&stored.value),
        Some(Tag::Owner) => record::decode::<SagaRecord>("", &stored.value).err(),
        Some(Tag::Step | Tag::Timer) => record::decode::<Work>("", &stored.value).err(),
        _ => None,
    };
    matches!(error, Some(StoreError::Damaged(_)))
}
