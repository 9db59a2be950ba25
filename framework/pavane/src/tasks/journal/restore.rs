//! Brings an empty or outdated store up to the end of its journal.
//!
//! The store's position is saved only afterwards, so a recovery that is cut short is simply done again.

use std::collections::BTreeSet;

use pavane_protocol::Version;

use super::frame::{Entry, Item, Reader};
use super::progress::Progress;
use super::survey::{Survey, describe, sql_method};
use crate::ErrorKind;
use crate::handler::spec::Answer;
use crate::handles::consent::Code;
use crate::record::format::Snapshot;
use crate::record::key::Key;
use crate::record::{self, Redo, Row};
use crate::shared::Shared;
use crate::store::{Changes, OutboxRow, Record, SavepointOutcome, SentMark, Session, WaitLimit};
use crate::turn::answer_hash;
use crate::turn::records::Records;
use crate::{Context, Error, Failure, tasks::audit::Writes};

const BATCH_RECORDS: usize = 8192;
/// A record takes many times its packed size in memory.
const BATCH_BYTES: usize = 512 << 10;
/// A row comes again only within a few batches of the first time.
const REMEMBERED_ROWS: usize = 100_000;

/// `stretch` is the first sequence past the store's position, that position's count, and the last sequence. With
/// `code`, a person accepts that changes to their tables could not be redone.
pub(super) async fn restore(
    shared: &Shared,
    survey: &Survey,
    stretch: (u64, u64, u64),
    epoch: Option<i64>,
    code: Code,
) -> Result<(), Error> {
    let snapshot = survey
        .snapshot
        .filter(|_| !survey.is_contiguous)
        .map(|(start, _)| start);
    let (from, after, last) = (
        snapshot.unwrap_or(stretch.0),
        snapshot.is_none().then_some(stretch.1),
        stretch.2,
    );
    tracing::warn!(service = %shared.service.name, "the store is behind the stream, and is catching up from {} journal messages", last + 1 - from);
    if snapshot.is_some() {
        wipe(shared, epoch).await?;
    }

    let mut progress = Progress::new(&shared.service.name, last + 1 - from);
    let mut batch = Batch {
        shared,
        epoch,
        code,
        is_wiped: snapshot.is_some(),
        unsent: survey.unsent.clone(),
        records: Vec::new(),
        rows: Vec::new(),
        marks: Vec::new(),
        bytes: 0,
        count: 0,
    };
    let (mut recent, mut unpublished) = (BTreeSet::new(), BTreeSet::new());
    let (mut reader, mut in_snapshot) = (
        Reader::open(shared, from, after, last).await?,
        snapshot.is_some(),
    );
    while let Some(item) = reader.next().await? {
        match item {
            Item::Entry(_, Entry::Records(records)) if in_snapshot => {
                batch.bytes += records.len();
                batch
                    .records
                    .extend(record::unpack::<Snapshot>("a snapshot", &records)?.0);
            }
            Item::Entry(_, Entry::End { .. }) => in_snapshot = false,
            Item::Entry(_, Entry::Rows { sent, rows }) => {
                sent.iter()
                    .for_each(|mark| _ = unpublished.remove(&mark.row));
                batch.marks.extend(sent);
                for row in rows.into_iter().filter(|row| recent.insert(row.id)) {
                    unpublished.insert(row.id);
                    batch.bytes += 4 * row.body.len();
                    // What one handler sets for its transaction would otherwise reach the next.
                    let is_alone = !shared.database.store.can_share_turns()
                        && !record::unpack::<Row>(row.id, &row.body)?.redo.is_empty();
                    batch.rows.push(row);
                    if is_alone {
                        batch.apply().await?;
                    }
                }
                while recent.len() > REMEMBERED_ROWS {
                    recent.pop_first();
                }
            }
            _ => {}
        }
        if batch.bytes >= BATCH_BYTES || batch.records.len() >= BATCH_RECORDS {
            batch.apply().await?;
            progress.report(reader.at + 1 - from);
        }
    }
    batch.apply().await?;
    // Left to the relay they would be journalled again, out of their order.
    let writes = Writes::open(shared.database.clone(), shared.random.clone()).await?;
    super::republish::republish(
        &*shared.database.store,
        &shared.publisher,
        writes,
        &Vec::from_iter(unpublished),
    )
    .await?;
    tracing::warn!(service = %shared.service.name, records = batch.count, "the store has caught up");
    Ok(())
}

/// A store that has gone back again may lack the earlier batches, and must not get the later ones before them.
pub(super) fn check_epoch(
    shared: &Shared,
    found: Option<i64>,
    expected: Option<i64>,
) -> Result<(), Error> {
    if found != expected || shared.database.verification.is_comparison_void() {
        return Err(Error::new(
            ErrorKind::StoreUnverified,
            "it has restarted or gone back while it was catching up",
        ));
    }
    Ok(())
}

/// Makes way for a snapshot, which does not say what was deleted before it.
async fn wipe(shared: &Shared, epoch: Option<i64>) -> Result<(), Error> {
    let (mut session, mut from) = (shared.database.store.session().await?, Key::default());
    check_epoch(shared, Some(session.load_unlocked(&[]).await?.epoch), epoch)?;
    loop {
        let found = session
            .scan(&from, &Key::default().prefix_end(), BATCH_RECORDS)
            .await?;
        // The snapshot reflects the unsent rows too, since they are older than it.
        let marks =
            Vec::from_iter(
                session
                    .unsent(&[], BATCH_RECORDS)
                    .await?
                    .iter()
                    .map(|row| SentMark {
                        row: row.id,
                        sequence: 1,
                    }),
            );
        match found.last() {
            Some(last) => from = last.key.successor(),
            None if marks.is_empty() => return Ok(()),
            None => {}
        }
        let deletes = found
            .into_iter()
            .map(|record| record.key)
            .filter(Key::is_journalled)
            .collect();
        Records::new(session.begin().await?)
            .commit(
                None,
                Changes {
                    deletes,
                    marks,
                    ..Changes::default()
                },
            )
            .await?;
    }
}

struct Batch<'a> {
    shared: &'a Shared,
    epoch: Option<i64>,
    code: Code,
    /// If so, a row that the log already holds must be applied all the same.
    is_wiped: bool,
    /// The unsent rows that were surveyed or have been restored, if they are all known.
    unsent: Option<BTreeSet<Version>>,
    records: Vec<Record>,
    rows: Vec<OutboxRow>,
    marks: Vec<SentMark>,
    bytes: usize,
    count: usize,
}

impl Batch<'_> {
    async fn apply(&mut self) -> Result<(), Error> {
        let mut session = self.shared.database.store.session().await?;
        let mut log = std::mem::take(&mut self.rows);
        let known = session
            .existing_rows(&Vec::from_iter(log.iter().map(|row| row.id)))
            .await?;
        let is_known = |row: &OutboxRow| known.binary_search(&row.id).is_ok();
        let (mut writes, mut deletes, mut redos) =
            (std::mem::take(&mut self.records), Vec::new(), Vec::new());
        for row in log.iter().filter(|row| self.is_wiped || !is_known(row)) {
            let unpacked: Row = record::unpack(row.id, &row.body)?;
            writes.extend(unpacked.writes);
            deletes.extend(unpacked.deletes);
            redos.extend(unpacked.redo.into_iter().filter(|_| !is_known(row)));
        }
        log.retain(|row| !is_known(row));
        (self.count, self.bytes) = (self.count + writes.len() + deletes.len(), 0);

        // This is taken first, so that nothing waits for a connection while it holds locks.
        let mut onlooker = self.shared.database.store.session().await?;
        // Within a batch the highest version wins, whatever the order.
        let mut records = Records::new(session.begin().await?);
        records
            .load(
                writes
                    .iter()
                    .map(|write| &write.key)
                    .chain(deletes.iter().map(|(key, _)| key))
                    .cloned()
                    .collect(),
            )
            .await?;
        check_epoch(self.shared, records.epoch, self.epoch)?;
        self.check_no_turn_has_run(&mut *onlooker).await?;
        drop(onlooker);
        if let Some(unsent) = &mut self.unsent {
            unsent.extend(log.iter().map(|row| row.id));
            for mark in &self.marks {
                unsent.remove(&mark.row);
            }
        }
        writes.into_iter().for_each(
            |Record {
                 key,
                 version,
                 due,
                 value,
             }| records.restore(&key, version, due, Some(value)),
        );
        deletes
            .into_iter()
            .for_each(|(key, version): (Key, Version)| records.restore(&key, version, None, None));
        for redo in redos {
            let description = describe(&redo.call);
            if let Err(failure) = self.redo(&mut records, redo).await? {
                let account = format!(
                    "the store of `{}` is behind its journal, and {description} could not be redone: {failure}. Put \
                     back a newer backup, or mend the data by hand. Going on passes over this change, and over any later one \
                     that fails too: each is logged.",
                    self.shared.service.name
                );
                self.code.require(self.shared, &account)?;
            }
        }
        let newest = log.iter().map(|row| row.id).max().unwrap_or_default();
        records
            .commit(
                None,
                Changes {
                    rows: log,
                    marks: std::mem::take(&mut self.marks),
                    ..Changes::default()
                },
            )
            .await?;
        self.shared
            .database
            .store
            .rewind_detector()
            .note_committed(newest);
        Ok(())
    }

    /// A replica that has yet to hear of the catch-up may commit on top of the outdated records, and its newer version
    /// would hide the journal's. With the records locked, this finds such a commit, and has it surveyed.
    async fn check_no_turn_has_run(&self, session: &mut dyn Session) -> Result<(), Error> {
        let Some(unsent) = &self.unsent else {
            return Ok(());
        };
        let expected = Vec::from_iter(unsent.iter().copied());
        if !session.unsent(&expected, 1).await?.is_empty() {
            return Err(Error::new(
                ErrorKind::StoreUnverified,
                "a turn was committed while it was catching up",
            ));
        }
        Ok(())
    }

    /// Runs a `replayable` handler for its SQL alone. All else that it did is in the row.
    async fn redo(
        &self,
        records: &mut Records<'_>,
        Redo { call, replay }: Redo,
    ) -> Result<Result<(), Failure>, Error> {
        // The survey has listed any other change, and a person has accepted its loss.
        let Some((method, replay)) = sql_method(self.shared, &call).zip(replay) else {
            return Ok(Ok(()));
        };
        let prepared = match method.prepare(&call, &replay.payloads) {
            Ok(prepared) => prepared,
            Err(failure) => return Ok(Err(failure)),
        };
        let mut cx = Context {
            loaded: replay.entities.into_iter().collect(),
            ..Context::new(call)
        };
        let same = |answer: Answer| {
            (answer_hash(&answer) == replay.answer)
                .then_some(())
                .ok_or(Failure::fatal("it now has another outcome"))
        };
        let result = prepared
            .run(&mut cx, records.lend(WaitLimit::Unlimited).await?)
            .await
            .and_then(same);
        let kept = records.take_back(result.is_ok()).await? == SavepointOutcome::Kept;
        Ok(result.and(
            kept.then_some(())
                .ok_or(Failure::fatal("a statement failed")),
        ))
    }
}
