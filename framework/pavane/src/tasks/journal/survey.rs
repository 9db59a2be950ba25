//! A first reading of the journal past the store's position, to learn what a recovery would take.

use std::collections::{BTreeMap, BTreeSet};

use pavane_protocol::Version;

use super::Identity;
use super::frame::{Entry, Item, Reader};
use crate::handler::spec::{Method, Mode};
use crate::record::key::Key;
use crate::record::{self, Redo, Row};
use crate::shared::Shared;
use crate::store::READ_BYTES;
use crate::{Call, Error};

/// An error message lists this many of the changes that cannot be redone.
pub(super) const LISTED: usize = 20;
/// How many unsent rows are searched for signs of a fork.
const UNSENT_EXAMINED: usize = 4096;

#[derive(Default)]
pub(super) struct Survey {
    /// The journal holds something that the store does not.
    pub is_outdated: bool,
    /// Nothing is missing between the store's position and the journal's end.
    pub is_contiguous: bool,
    /// The first whole snapshot with no gap after it, and whether the user's tables had changed by then.
    pub snapshot: Option<(u64, bool)>,
    pub newest_snapshot: Option<u64>,
    pub has_sql: bool,
    /// The first changes to the user's tables that cannot be redone, and how many there are.
    pub lost: Vec<String>,
    pub lost_count: usize,
    /// How many can be redone.
    pub redone_count: usize,
    /// The store has unpublished commits that change the same records as rows it has never seen.
    pub is_forked: bool,
    /// The unsent rows that were examined for that, unless there were more.
    pub unsent: Option<BTreeSet<Version>>,
}

pub(super) fn describe(call: &Call) -> String {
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

/// The method that can make a call's changes again, if this build has it.
pub(super) fn sql_method<'s>(shared: &'s Shared, call: &Call) -> Option<&'s Method> {
    let method = shared
        .service
        .registry
        .handlers
        .get(&call.handler)?
        .spec
        .method(call.phase)?;
    matches!(method.mode, Mode::Sql(_)).then_some(method)
}

fn keys(row: &Row) -> impl Iterator<Item = &Key> {
    row.writes
        .iter()
        .map(|write| &write.key)
        .chain(row.deletes.iter().map(|(key, _)| key))
}

pub(super) async fn survey(
    shared: &Shared,
    identity: &Identity,
    from: u64,
    last: u64,
) -> Result<Survey, Error> {
    let mut survey = Survey {
        is_contiguous: true,
        ..Survey::default()
    };
    // A row is journalled before any that depends on it. So one of ours that is not, under an unknown row, is a fork.
    let mut unsent = BTreeMap::<Key, Version>::new();
    let rows = shared
        .database
        .store
        .session()
        .await?
        .unsent(&[], UNSENT_EXAMINED)
        .await?;
    if rows.len() < UNSENT_EXAMINED
        && rows.iter().map(|row| row.body.len()).sum::<usize>() < READ_BYTES
    {
        survey.unsent = Some(rows.iter().map(|row| row.id).collect());
    }
    for row in rows {
        unsent.extend(keys(&record::unpack(row.id, &row.body)?).map(|key| (key.clone(), row.id)));
    }
    let (mut journalled, mut overwritten) = (BTreeSet::new(), BTreeSet::new());
    let mut reader = Reader::open(shared, from, Some(identity.count), last).await?;
    let mut begun = None;
    while let Some(item) = reader.next().await? {
        let mut is_gap = false;
        match item {
            Item::Gap => is_gap = true,
            Item::Entry(sequence, Entry::Begin) => begun = Some(sequence),
            Item::Entry(_, Entry::Records(_)) => {}
            Item::Entry(_, Entry::End { is_whole, has_sql }) => {
                survey.has_sql |= has_sql;
                survey.is_outdated |= begun.is_some() && !survey.is_contiguous;
                if let Some(start) = begun.take().filter(|_| is_whole) {
                    survey.snapshot.get_or_insert((start, has_sql));
                    survey.newest_snapshot = Some(start);
                }
            }
            Item::Entry(_, Entry::Ids(ids)) => {
                is_gap = shared
                    .database
                    .store
                    .session()
                    .await?
                    .existing_rows(&ids)
                    .await?
                    .len()
                    < ids.len();
                survey.is_outdated |= is_gap;
            }
            Item::Entry(_, Entry::Rows { rows, .. }) => {
                let known = shared
                    .database
                    .store
                    .session()
                    .await?
                    .existing_rows(&Vec::from_iter(rows.iter().map(|row| row.id)))
                    .await?;
                journalled.extend(known.iter().copied().filter(|_| !unsent.is_empty()));
                for row in rows
                    .iter()
                    .filter(|row| known.binary_search(&row.id).is_err())
                {
                    let row: Row = record::unpack(row.id, &row.body)?;
                    survey.is_outdated = true;
                    overwritten.extend(keys(&row).filter_map(|key| unsent.get(key)).copied());
                    row.redo.iter().for_each(|redo| survey.note(shared, redo));
                }
            }
        }
        if is_gap {
            (
                survey.is_contiguous,
                survey.snapshot,
                survey.newest_snapshot,
                begun,
            ) = (false, None, None, None);
        }
    }
    // Rows are journalled before they are marked, so ours may also lie just before the store's position.
    survey.is_forked = survey.is_contiguous
        && overwritten
            .iter()
            .any(|id| !journalled.contains(id) && *id > identity.last_row);
    Ok(survey)
}

impl Survey {
    fn note(&mut self, shared: &Shared, redo: &Redo) {
        self.has_sql = true;
        if redo.replay.is_none() || sql_method(shared, &redo.call).is_none() {
            self.lost_count += 1;
            if self.lost.len() < LISTED {
                self.lost.push(describe(&redo.call));
            }
        } else {
            self.redone_count += 1;
        }
    }

    /// Why the journal cannot account for everything, if it cannot.
    pub fn problem(&self) -> Option<String> {
        match self.snapshot {
            _ if self.is_forked => {
                Some("it has unpublished commits that another copy of it has overtaken".into())
            }
            None if !self.is_contiguous => Some("its journal is switched off or has a gap".into()),
            Some((_, true)) if !self.is_contiguous => Some(
                "the journal no longer goes back far enough to redo the changes to your own tables"
                    .into(),
            ),
            _ if self.lost_count > 0 => Some(format!(
                "{} changes to your own tables are not `replayable`, or this build lacks their SQL: {}{}",
                self.lost_count,
                self.lost.join(", "),
                if self.lost_count > self.lost.len() {
                    " and more"
                } else {
                    ""
                }
            )),
            _ => None,
        }
    }
}
