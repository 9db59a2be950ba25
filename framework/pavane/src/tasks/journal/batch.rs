//! Gathers what a catch-up reads from the journal, and applies it in one transaction at a time.

use std::collections::BTreeSet;

use pavane_protocol::Version;

use super::catch_up::{CatchUp, check_epoch};
use super::dry_run::{describe, sql_method};
use crate::handler::registry::Registry;
use crate::record::Records;
use crate::record::format::Snapshot;
use crate::record::key::Key;
use crate::record::{self, Redo, Row};
use crate::store::{
    Changes, OutboxRow, Record, SavepointEnd, SavepointOutcome, SentMark, Session, WaitLimit,
};
use crate::turn::answer_hash;
use crate::{Call, Context, Error, ErrorKind, Failure};

pub(super) const MAX_BATCH_RECORDS: usize = 8192;
/// It is small because a record takes many times its packed size in memory.
const MAX_BATCH_BYTES: usize = 512 << 10;
/// How much more a byte of an outbox row counts towards that limit than a byte of a snapshot.
const ROW_WEIGHT: usize = 4;

/// What a catch-up starts from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// The store keeps its records, and gets the rows that it lacks.
    Position,
    /// The store has been emptied, so even a row that its outbox still holds has to be applied.
    Snapshot,
}

/// What has been read and not yet applied.
pub(super) struct Batch<'a> {
    catch_up: &'a CatchUp<'a>,
    source: Source,
    /// The rows that may be unsent: those that the dry run saw, and those restored since. It is
    /// `None` if the dry run did not see them all.
    expected_unsent: Option<BTreeSet<Version>>,
    records: Vec<Record>,
    rows: Vec<OutboxRow>,
    marks: Vec<SentMark>,
    bytes: usize,
    applied_count: usize,
}

/// A batch's rows and records, unpacked.
#[derive(Default)]
struct Unpacked {
    writes: Vec<Record>,
    deletes: Vec<(Key, Version)>,
    redos: Vec<Redo>,
    /// The rows that the outbox lacks.
    new_rows: Vec<OutboxRow>,
}

impl Unpacked {
    fn keys(&self) -> Vec<Key> {
        let written = self.writes.iter().map(|write| &write.key);
        let deleted = self.deletes.iter().map(|(key, _)| key);
        written.chain(deleted).cloned().collect()
    }
}

impl<'a> Batch<'a> {
    pub fn new(
        catch_up: &'a CatchUp<'a>,
        source: Source,
        expected_unsent: Option<BTreeSet<Version>>,
    ) -> Self {
        Self {
            catch_up,
            source,
            expected_unsent,
            records: Vec::new(),
            rows: Vec::new(),
            marks: Vec::new(),
            bytes: 0,
            applied_count: 0,
        }
    }

    /// Adds the packed records of a snapshot.
    pub fn add_records(&mut self, packed: &[u8]) -> Result<(), Error> {
        let Snapshot(records) = record::unpack("a snapshot", packed)?;
        self.bytes += packed.len();
        self.records.extend(records);
        Ok(())
    }

    pub fn add_row(&mut self, row: OutboxRow) {
        self.bytes += ROW_WEIGHT * row.body.len();
        self.rows.push(row);
    }

    pub fn add_mark(&mut self, mark: SentMark) {
        self.marks.push(mark);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BATCH_BYTES || self.records.len() >= MAX_BATCH_RECORDS
    }

    /// How many records have been written or deleted so far.
    pub fn applied_count(&self) -> usize {
        self.applied_count
    }

    /// Commits all that has been added, and leaves the batch empty.
    pub async fn apply(&mut self) -> Result<(), Error> {
        let database = self.catch_up.database;
        let mut session = database.store.session().await?;
        let ids: Vec<Version> = self.rows.iter().map(|row| row.id).collect();
        let existing = session.existing_rows(&ids).await?;
        let unpacked = self.unpack(&existing)?;

        // This is taken first, so that nothing waits for a connection while it holds locks.
        let mut second_session = database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        records.load(unpacked.keys()).await?;
        check_epoch(&database.verification, records.epoch, self.catch_up.epoch)?;
        self.check_no_turn_has_run(&mut *second_session).await?;
        drop(second_session);
        self.update_expected_unsent(&unpacked.new_rows);

        // The highest version of a record wins, whatever the order in which they are restored.
        for write in unpacked.writes {
            records.restore(&write.key, write.version, write.due, Some(write.value));
        }
        for (key, version) in unpacked.deletes {
            records.restore(&key, version, None, None);
        }
        for redo in unpacked.redos {
            self.redo_or_ask(&mut records, redo).await?;
        }

        let newest = unpacked.new_rows.iter().map(|row| row.id).max();
        let changes = Changes {
            rows: unpacked.new_rows,
            marks: std::mem::take(&mut self.marks),
            ..Changes::default()
        };
        records.commit(None, changes).await?;
        let detector = database.store.rewind_detector();
        detector.note_committed(newest.unwrap_or_default());
        Ok(())
    }

    /// Takes the records and rows out of the batch. `existing` are the ids of the rows that the
    /// outbox already holds, in order.
    fn unpack(&mut self, existing: &[Version]) -> Result<Unpacked, Error> {
        let mut unpacked = Unpacked {
            writes: std::mem::take(&mut self.records),
            ..Unpacked::default()
        };
        for row in std::mem::take(&mut self.rows) {
            let is_new = existing.binary_search(&row.id).is_err();
            if !is_new && self.source == Source::Position {
                continue;
            }
            let content: Row = record::unpack(row.id, &row.body)?;
            unpacked.writes.extend(content.writes);
            unpacked.deletes.extend(content.deletes);
            // The user's tables are never emptied, so they have the changes of an existing row.
            if is_new {
                unpacked.redos.extend(content.redo);
                unpacked.new_rows.push(row);
            }
        }
        self.applied_count += unpacked.writes.len() + unpacked.deletes.len();
        self.bytes = 0;
        Ok(unpacked)
    }

    /// A replica that has yet to hear of the catch-up may commit on top of the outdated records,
    /// and its newer version would hide the journal's. This finds such a commit while the records
    /// are locked. The catch-up then starts again, with a dry run that sees the commit.
    async fn check_no_turn_has_run(&self, session: &mut dyn Session) -> Result<(), Error> {
        let Some(expected) = &self.expected_unsent else {
            return Ok(());
        };
        let expected: Vec<Version> = expected.iter().copied().collect();
        let unexpected = session.unsent(&expected, 1).await?;
        if !unexpected.is_empty() {
            let problem = "a turn was committed while it was catching up";
            return Err(Error::new(ErrorKind::StoreUnverified, problem));
        }
        Ok(())
    }

    fn update_expected_unsent(&mut self, new_rows: &[OutboxRow]) {
        let Some(expected) = &mut self.expected_unsent else {
            return;
        };
        expected.extend(new_rows.iter().map(|row| row.id));
        for mark in &self.marks {
            expected.remove(&mark.row);
        }
    }

    /// Redoes a change to the user's tables. If that fails, it goes on only if a person agrees.
    async fn redo_or_ask(&self, records: &mut Records<'_>, change: Redo) -> Result<(), Error> {
        let service = self.catch_up.service;
        let description = describe(&change.call);
        let Redone::Failed(failure) = redo(&service.registry, records, change).await? else {
            return Ok(());
        };
        let explanation = format!(
            "the store of `{}` is behind its journal, and {description} could not be redone: \
             {failure}. Put back a newer backup, or mend the data by hand. Going on passes over \
             this change, and over any later one that fails too: each is logged.",
            service.name
        );
        self.catch_up
            .failed_redo_code
            .require(service, &explanation)
    }
}

/// What came of redoing a change to the user's tables.
enum Redone {
    Applied,
    /// It cannot be redone. The dry run has listed it, and a person has accepted its loss.
    Skipped,
    Failed(Failure),
}

/// Runs a `replayable` handler again for its SQL alone. All else that it did is in its outbox row.
async fn redo(
    registry: &Registry,
    records: &mut Records<'_>,
    Redo { call, replay }: Redo,
) -> Result<Redone, Error> {
    let (Some(method), Some(replay)) = (sql_method(registry, &call), replay) else {
        return Ok(Redone::Skipped);
    };
    let call = Call::from(call);
    let prepared = match method.prepare(&call, &replay.payloads) {
        Ok(prepared) => prepared,
        Err(failure) => return Ok(Redone::Failed(failure)),
    };
    let mut cx = Context {
        loaded: replay.entities.into_iter().collect(),
        ..Context::new(call)
    };

    let connection = records.begin_savepoint(WaitLimit::Unlimited).await?;
    let failure = match prepared.run(&mut cx, connection).await {
        Ok(answer) if answer_hash(&answer) == replay.answer => None,
        Ok(_) => Some(Failure::fatal("it now has another outcome")),
        Err(failure) => Some(failure),
    };
    let end = match failure {
        Some(_) => SavepointEnd::RollBack,
        None => SavepointEnd::Keep,
    };
    let outcome = records.end_savepoint(end).await?;

    Ok(match failure {
        Some(failure) => Redone::Failed(failure),
        None if outcome == SavepointOutcome::Kept => Redone::Applied,
        None => Redone::Failed(Failure::fatal("a statement failed")),
    })
}
