//! Brings an empty or outdated store up to the end of its journal.
//!
//! It goes row by row from the store's position if the journal has no gap after that. If there is a
//! gap and a snapshot follows it, it empties the store and starts from that snapshot.

use std::collections::BTreeSet;

use pavane_protocol::Version;

use super::batch::{Batch, MAX_BATCH_RECORDS, Source};
use super::dry_run::DryRun;
use super::frame::Entry;
use super::progress::Progress;
use super::reader::{Item, Reader, Span};
use crate::bus::Bus;
use crate::definition::ServiceDefinition;
use crate::handles::consent::ResumeCode;
use crate::handles::database::Database;
use crate::handles::verification::Verification;
use crate::record::Records;
use crate::record::key::Key;
use crate::record::{self, Row};
use crate::store::{Changes, OutboxRow, SentMark};
use crate::tasks::publisher::LOWEST_SEQUENCE;
use crate::{Error, ErrorKind};

/// How many row ids are remembered in order to skip repeats. A row comes again only within a few
/// batches of the first time.
const REMEMBERED_ROWS: usize = 100_000;

/// One attempt to catch a store up.
pub(super) struct CatchUp<'a> {
    pub service: &'a ServiceDefinition,
    pub database: &'a Database,
    /// The store's epoch when it was compared with the journal.
    pub epoch: Option<i64>,
    /// With this code, a person accepts that a change to their tables fails when it is redone.
    pub failed_redo_code: ResumeCode,
}

/// What a catch-up has done.
pub(super) struct Restored {
    /// How many records were written or deleted.
    pub record_count: usize,
    /// The rows for which the journal holds no sent mark, in order.
    pub unpublished: Vec<Version>,
}

/// The rows that have been read from the journal.
#[derive(Default)]
struct SeenRows {
    recent: BTreeSet<Version>,
    unpublished: BTreeSet<Version>,
}

impl CatchUp<'_> {
    /// `span` is what lies past the store's position, and what the dry run has read.
    pub async fn run(
        &self,
        bus: &dyn Bus,
        span: Span,
        dry_run: &DryRun,
    ) -> Result<Restored, Error> {
        let (source, span) = choose_source(span, dry_run);
        let total = span.last + 1 - span.first;
        tracing::warn!(
            service = %self.service.name,
            "the store is behind the stream, and is catching up from {total} journal messages"
        );
        if source == Source::Snapshot {
            self.wipe().await?;
        }

        let mut progress = Progress::new(&self.service.name, total);
        let mut batch = Batch::new(self, source, dry_run.unsent.clone());
        let mut seen = SeenRows::default();
        // Only the snapshot that it starts from is applied. The rows make any later one needless.
        let mut is_in_snapshot = source == Source::Snapshot;
        let mut reader = Reader::open(bus, span).await?;
        while let Some(item) = reader.next().await? {
            if let Item::Entry { entry, .. } = item {
                match entry {
                    Entry::Records(packed) if is_in_snapshot => batch.add_records(&packed)?,
                    Entry::End { .. } => is_in_snapshot = false,
                    Entry::Rows { sent, rows } => {
                        self.add_rows(&mut batch, &mut seen, sent, rows).await?;
                    }
                    Entry::Begin | Entry::Records(_) | Entry::Ids(_) => {}
                }
            }
            if batch.is_full() {
                batch.apply().await?;
                progress.report(reader.fetched() + 1 - span.first);
            }
        }
        batch.apply().await?;

        Ok(Restored {
            record_count: batch.applied_count(),
            unpublished: seen.unpublished.into_iter().collect(),
        })
    }

    async fn add_rows(
        &self,
        batch: &mut Batch<'_>,
        seen: &mut SeenRows,
        sent: Vec<SentMark>,
        rows: Vec<OutboxRow>,
    ) -> Result<(), Error> {
        for mark in sent {
            seen.unpublished.remove(&mark.row);
            batch.add_mark(mark);
        }
        for row in rows {
            let is_repeat = !seen.recent.insert(row.id);
            if is_repeat {
                continue;
            }
            seen.unpublished.insert(row.id);
            let ends_batch = self.must_end_batch(&row)?;
            batch.add_row(row);
            if ends_batch {
                batch.apply().await?;
            }
        }
        while seen.recent.len() > REMEMBERED_ROWS {
            seen.recent.pop_first();
        }
        Ok(())
    }

    /// On some stores, what one SQL handler sets for its transaction would reach the next handler.
    fn must_end_batch(&self, row: &OutboxRow) -> Result<bool, Error> {
        if self.database.store.can_share_turns() {
            return Ok(false);
        }
        let unpacked: Row = record::unpack(row.id, &row.body)?;
        Ok(!unpacked.redo.is_empty())
    }

    /// Deletes every journalled record, since a snapshot does not say what was deleted before it.
    async fn wipe(&self) -> Result<(), Error> {
        let mut session = self.database.store.session().await?;
        let epoch = session.load_unlocked(&[]).await?.epoch;
        check_epoch(&self.database.verification, Some(epoch), self.epoch)?;

        let mut from = Key::default();
        let end = Key::default().prefix_end();
        loop {
            let found = session.scan(&from, &end, MAX_BATCH_RECORDS).await?;
            let unsent = session.unsent(&[], MAX_BATCH_RECORDS).await?;
            if found.is_empty() && unsent.is_empty() {
                return Ok(());
            }
            if let Some(last) = found.last() {
                from = last.key.successor();
            }

            // The unsent rows are older than the snapshot, so it reflects them, and they count as
            // sent.
            let marks = unsent.into_iter().map(|row| SentMark {
                row: row.id,
                sequence: LOWEST_SEQUENCE,
            });
            let keys = found.into_iter().map(|record| record.key);
            let changes = Changes {
                deletes: keys.filter(Key::is_journalled).collect(),
                marks: marks.collect(),
                ..Changes::default()
            };
            let records = Records::new(session.begin().await?);
            records.commit(None, changes).await?;
        }
    }
}

/// What the catch-up starts from, and the part of the journal that it then reads.
fn choose_source(past_position: Span, dry_run: &DryRun) -> (Source, Span) {
    match dry_run.first_snapshot {
        Some(snapshot) if dry_run.has_gap => {
            let span = Span {
                first: snapshot.start,
                last: past_position.last,
                after_count: None,
            };
            (Source::Snapshot, span)
        }
        _ => (Source::Position, past_position),
    }
}

/// Fails if the store may have lost commits since it was compared with the journal. It may then
/// lack the earlier batches of a catch-up, and must not get the later ones before them.
pub(super) fn check_epoch(
    verification: &Verification,
    found: Option<i64>,
    expected: Option<i64>,
) -> Result<(), Error> {
    if found != expected || verification.is_comparison_void() {
        let problem = "it has restarted or gone back while it was catching up";
        return Err(Error::new(ErrorKind::StoreUnverified, problem));
    }
    Ok(())
}
