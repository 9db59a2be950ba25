//! Reads the journal past the store's position, and changes nothing, to learn what catching up
//! would take.

use std::collections::{BTreeMap, BTreeSet};

use pavane_protocol::Version;

use super::frame::Entry;
use super::reader::{Item, Reader, Span};
use crate::Error;
use crate::bus::Bus;
use crate::handler::method::Method;
use crate::handler::method::Mode;
use crate::handler::registry::Registry;
use crate::record::key::Key;
use crate::record::{self, Redo, RedoCall, Row};
use crate::store::{OutboxRow, READ_BYTES, Store};

/// An error message lists this many of the changes that cannot be redone.
const MAX_LISTED: usize = 20;
/// How many unsent rows are searched for signs of a fork.
const MAX_UNSENT_EXAMINED: usize = 4096;

/// What a dry run has found.
#[derive(Default)]
pub(super) struct DryRun {
    /// The journal holds something that the store does not.
    pub is_outdated: bool,
    /// Something is missing between the store's position and the journal's end.
    pub has_gap: bool,
    /// The first finished snapshot with no gap after it.
    pub first_snapshot: Option<FoundSnapshot>,
    /// The stream sequence at which the last such snapshot begins.
    pub newest_snapshot: Option<u64>,
    /// The user's own tables have changed along with the journal's rows.
    pub has_sql: bool,
    /// How many changes to the user's tables can be redone.
    pub redoable_count: usize,
    /// How many cannot.
    pub lost_count: usize,
    /// Descriptions of the first of those.
    pub lost: Vec<String>,
    /// The store has commits that are not in the journal, and that change the same records as rows
    /// of the journal which it has never seen.
    pub is_forked: bool,
    /// All of the store's unsent rows, or `None` if there were too many to examine.
    pub unsent: Option<BTreeSet<Version>>,
}

/// A snapshot from which a store can be rebuilt.
#[derive(Clone, Copy)]
pub(super) struct FoundSnapshot {
    /// The stream sequence at which it begins.
    pub start: u64,
    /// The user's own tables had changed by then. A snapshot does not hold those tables.
    pub has_sql: bool,
}

/// Why a store cannot catch up in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// See [`DryRun::is_forked`].
    Fork,
    /// There is a gap, and no snapshot after it.
    Gap,
    /// There is a snapshot after the gap, but the gap may have held changes to the user's tables.
    SqlBeforeSnapshot,
    /// See [`DryRun::lost`].
    SqlNotRedoable,
}

impl DryRun {
    /// Reads a span of the journal. `last_row` is the highest row up to the store's position.
    pub async fn perform(
        bus: &dyn Bus,
        store: &dyn Store,
        registry: &Registry,
        span: Span,
        last_row: Version,
    ) -> Result<Self, Error> {
        let mut tally = Tally::default();
        let unsent = store
            .session()
            .await?
            .unsent(&[], MAX_UNSENT_EXAMINED)
            .await?;
        tally.note_unsent(unsent)?;

        let mut reader = Reader::open(bus, span).await?;
        while let Some(item) = reader.next().await? {
            let Item::Entry { sequence, entry } = item else {
                tally.note_gap();
                continue;
            };
            match entry {
                Entry::Begin => tally.open_snapshot = Some(sequence),
                Entry::Records(_) => {}
                Entry::End { is_whole, has_sql } => tally.note_snapshot_end(is_whole, has_sql),
                Entry::Ids(ids) => {
                    let existing = store.session().await?.existing_rows(&ids).await?;
                    // The journal does not hold these rows, so one that the store lacks is gone.
                    if existing.len() < ids.len() {
                        tally.found.is_outdated = true;
                        tally.note_gap();
                    }
                }
                Entry::Rows { rows, .. } => {
                    let ids: Vec<Version> = rows.iter().map(|row| row.id).collect();
                    let existing = store.session().await?.existing_rows(&ids).await?;
                    tally.note_rows(registry, &rows, &existing)?;
                }
            }
        }
        Ok(tally.finish(last_row))
    }

    /// Why the store cannot catch up in full, if it cannot.
    pub fn obstacle(&self) -> Option<Obstacle> {
        if self.is_forked {
            return Some(Obstacle::Fork);
        }
        if self.has_gap {
            match self.first_snapshot {
                None => return Some(Obstacle::Gap),
                Some(snapshot) if snapshot.has_sql => return Some(Obstacle::SqlBeforeSnapshot),
                Some(_) => {}
            }
        }
        if self.lost_count > 0 {
            return Some(Obstacle::SqlNotRedoable);
        }
        None
    }
}

/// A dry run that is under way. It does no I/O.
#[derive(Default)]
struct Tally {
    found: DryRun,
    /// The stream sequence of the snapshot that has begun and not ended.
    open_snapshot: Option<u64>,
    /// For each record that the store's unsent rows change, the last row that does.
    unsent_changes: BTreeMap<Key, Version>,
    /// Rows of the store that were found in the journal. It stays empty if nothing is unsent.
    journalled: BTreeSet<Version>,
    /// Unsent rows whose records are also changed by a row that the store lacks.
    overwritten: BTreeSet<Version>,
}

impl Tally {
    fn note_unsent(&mut self, rows: Vec<OutboxRow>) -> Result<(), Error> {
        let bytes: usize = rows.iter().map(|row| row.body.len()).sum();
        if rows.len() < MAX_UNSENT_EXAMINED && bytes < READ_BYTES {
            self.found.unsent = Some(rows.iter().map(|row| row.id).collect());
        }
        for row in rows {
            let unpacked: Row = record::unpack(row.id, &row.body)?;
            for key in changed_keys(&unpacked) {
                self.unsent_changes.insert(key.clone(), row.id);
            }
        }
        Ok(())
    }

    /// No snapshot from before a gap is of any use.
    fn note_gap(&mut self) {
        self.found.has_gap = true;
        self.found.first_snapshot = None;
        self.found.newest_snapshot = None;
        self.open_snapshot = None;
    }

    fn note_snapshot_end(&mut self, is_whole: bool, has_sql: bool) {
        self.found.has_sql |= has_sql;
        let Some(start) = self.open_snapshot.take() else {
            return;
        };
        // A snapshot after a gap may reflect commits that the store has never seen.
        self.found.is_outdated |= self.found.has_gap;
        if is_whole {
            let snapshot = FoundSnapshot { start, has_sql };
            self.found.first_snapshot.get_or_insert(snapshot);
            self.found.newest_snapshot = Some(start);
        }
    }

    /// `existing` are the ids of those of these rows that the store holds, in order.
    fn note_rows(
        &mut self,
        registry: &Registry,
        rows: &[OutboxRow],
        existing: &[Version],
    ) -> Result<(), Error> {
        if !self.unsent_changes.is_empty() {
            self.journalled.extend(existing);
        }
        for row in rows {
            if existing.binary_search(&row.id).is_ok() {
                continue;
            }
            let missing: Row = record::unpack(row.id, &row.body)?;
            self.found.is_outdated = true;
            for key in changed_keys(&missing) {
                if let Some(&unsent_row) = self.unsent_changes.get(key) {
                    self.overwritten.insert(unsent_row);
                }
            }
            for redo in &missing.redo {
                self.note_sql_change(registry, redo);
            }
        }
        Ok(())
    }

    fn note_sql_change(&mut self, registry: &Registry, redo: &Redo) {
        let found = &mut self.found;
        found.has_sql = true;
        if redo.replay.is_some() && sql_method(registry, &redo.call).is_some() {
            found.redoable_count += 1;
            return;
        }
        found.lost_count += 1;
        if found.lost.len() < MAX_LISTED {
            found.lost.push(describe(&redo.call));
        }
    }

    /// A row is journalled before any row that depends on it. So if one of the store's rows is not
    /// in the journal, and a row that the store lacks changes the same record, the two have forked.
    fn finish(mut self, last_row: Version) -> DryRun {
        // A row is journalled before it is marked, so an unsent row may also lie just before the
        // store's position, where the dry run has not looked.
        let is_outside_journal = |row: &Version| !self.journalled.contains(row) && *row > last_row;
        self.found.is_forked =
            !self.found.has_gap && self.overwritten.iter().any(is_outside_journal);
        self.found
    }
}

fn changed_keys(row: &Row) -> impl Iterator<Item = &Key> {
    let written = row.writes.iter().map(|write| &write.key);
    let deleted = row.deletes.iter().map(|(key, _)| key);
    written.chain(deleted)
}

/// Names a call in words that a person can look for in their own tables.
pub(super) fn describe(call: &RedoCall) -> String {
    let handler = if call.handler.is_empty() {
        "a caller's transaction"
    } else {
        &call.handler
    };
    match &call.origin.saga {
        Some(saga) => format!("{} {:?} ({handler}, {})", saga.kind, saga.id, call.phase),
        None => format!("{handler} at {}", call.now),
    }
}

/// The method that can make a call's changes to the user's tables again, if this build has it.
pub(super) fn sql_method<'r>(registry: &'r Registry, call: &RedoCall) -> Option<&'r Method> {
    let handler = registry.handlers.get(&call.handler)?;
    let method = handler.spec.method(call.phase)?;
    match method.mode {
        Mode::Sql(_) => Some(method),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An outbox row that changes one record.
    fn row(id: u64, record: &'static str) -> OutboxRow {
        let row = Row {
            deletes: vec![(Key::of(record.as_bytes()), Version(id))],
            ..Row::default()
        };
        OutboxRow {
            id: Version(id),
            body: record::pack(&row),
        }
    }

    /// The store's only unsent row is row 5, which changes the record "a".
    fn dry_run(journal: &[OutboxRow], existing: &[Version], last_row: u64) -> DryRun {
        let mut tally = Tally::default();
        tally.note_unsent(vec![row(5, "a")]).unwrap();
        let registry = Registry::default();
        tally.note_rows(&registry, journal, existing).unwrap();
        tally.finish(Version(last_row))
    }

    fn note_snapshot(tally: &mut Tally, start: u64, has_sql: bool) {
        tally.open_snapshot = Some(start);
        tally.note_snapshot_end(true, has_sql);
    }

    #[test]
    fn a_store_is_outdated_only_if_it_lacks_a_row() {
        assert!(!dry_run(&[row(5, "a")], &[Version(5)], 4).is_outdated);

        let behind = dry_run(&[row(6, "b")], &[], 4);
        assert!(behind.is_outdated);
        assert_eq!(behind.obstacle(), None);
    }

    #[test]
    fn two_copies_that_changed_one_record_have_forked() {
        let found = dry_run(&[row(6, "a")], &[], 4);
        assert_eq!(found.obstacle(), Some(Obstacle::Fork));
    }

    #[test]
    fn an_unsent_row_that_is_in_the_journal_is_no_fork() {
        let after_position = dry_run(&[row(5, "a"), row(6, "a")], &[Version(5)], 4);
        assert_eq!(after_position.obstacle(), None);

        let before_position = dry_run(&[row(6, "a")], &[], 5);
        assert_eq!(before_position.obstacle(), None);
    }

    #[test]
    fn only_a_snapshot_after_a_gap_makes_up_for_it() {
        let mut tally = Tally::default();
        note_snapshot(&mut tally, 10, false);
        tally.note_gap();
        assert_eq!(tally.found.obstacle(), Some(Obstacle::Gap));

        note_snapshot(&mut tally, 20, false);
        note_snapshot(&mut tally, 30, false);
        assert!(tally.found.is_outdated);
        assert_eq!(tally.found.obstacle(), None);
        assert_eq!(tally.found.first_snapshot.unwrap().start, 20);
        assert_eq!(tally.found.newest_snapshot, Some(30));
    }

    #[test]
    fn a_snapshot_with_a_gap_inside_it_is_of_no_use() {
        let mut tally = Tally {
            open_snapshot: Some(10),
            ..Tally::default()
        };
        tally.note_gap();
        tally.note_snapshot_end(true, false);
        assert_eq!(tally.found.obstacle(), Some(Obstacle::Gap));
    }

    #[test]
    fn a_snapshot_does_not_make_up_for_changes_to_the_users_tables() {
        let mut tally = Tally::default();
        tally.note_gap();
        note_snapshot(&mut tally, 20, true);
        assert_eq!(tally.found.obstacle(), Some(Obstacle::SqlBeforeSnapshot));
    }
}
