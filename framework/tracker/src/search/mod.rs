//! Finds the sagas that match a search, newest first.
//!
//! The index of runs is sorted by kind, status and start. So a search makes one short walk of it
//! for each kind and status that can match, and merges what those find.

mod filter;
mod prefix;

use std::cmp::Reverse;

use pavane::Error;
use pavane::protocol::{Status, TrackedSaga};

use self::filter::Filter;
use self::prefix::PrefixSearch;
use crate::api::{SagaList, SagaSummary, Search};
use crate::db::Db;
use crate::tables::tallies::{Counter, Tallies};
use crate::tables::text_list;

/// One page of the sagas that match. It fails with [`Error::Invalid`] if a filter cannot be read.
pub async fn search(db: &mut Db<'_>, search: &Search) -> Result<SagaList, Error> {
    let mut filter = Filter::parse(search)?;
    let mut prefix = None;
    if let Some(text) = &filter.prefix {
        let chosen = PrefixSearch::choose(db, text).await?;
        filter.until = chosen.narrow(db, filter.until).await?;
        prefix = Some(chosen);
    }

    // One more saga than the page holds tells whether another page follows.
    let tallies = Tallies::load(db, 0).await?;
    let mut found = Vec::new();
    for group in groups(&filter, &tallies) {
        found.extend(walk(db, &filter, prefix.as_ref(), &group).await?);
        found.sort_by_key(|track| Reverse(track.saga.run));
        found.truncate(filter.limit + 1);
        if let Some(oldest) = found.get(filter.limit) {
            // The page is full, so the later walks need not look at older runs.
            filter.from = oldest.saga.run.0;
        }
    }

    let mut next = None;
    if found.len() > filter.limit {
        found.truncate(filter.limit);
        next = found.last().map(|last| last.saga.run);
    }
    let sagas = found.iter().map(SagaSummary::of).collect();
    Ok(SagaList { sagas, next })
}

/// The runs that one walk covers.
struct Group<'a> {
    kind: &'a str,
    status: Status,
    /// The step that the filter names, as this kind's plan spells it.
    awaits: Option<&'a str>,
}

/// The groups that have some runs, and that the filter does not rule out.
fn groups<'a>(filter: &Filter<'_>, tallies: &'a Tallies) -> Vec<Group<'a>> {
    let mut groups = Vec::new();
    for kind in tallies.kinds().filter(|kind| filter.allows_kind(kind)) {
        let mut awaits = None;
        if let Some(wanted) = filter.awaits {
            awaits = tallies
                .awaited_steps(kind)
                .find(|step| step.eq_ignore_ascii_case(wanted));
            if awaits.is_none() {
                continue;
            }
        }
        for &status in Status::ALL {
            if filter.allows_status(status) && tallies.current(kind, Counter::Status(status)) > 0 {
                groups.push(Group {
                    kind,
                    status,
                    awaits,
                });
            }
        }
    }
    groups
}

/// The newest runs of a group that match.
async fn walk(
    db: &mut Db<'_>,
    filter: &Filter<'_>,
    prefix: Option<&PrefixSearch<'_>>,
    group: &Group<'_>,
) -> Result<Vec<TrackedSaga>, Error> {
    let mut select = db
        .statement("SELECT track FROM tracker_run WHERE run >= ")
        .bind(filter.from)
        .push(" AND run < ")
        .bind(filter.until);
    if let Some(prefix) = prefix {
        select = prefix.push_condition(select.push(" AND "));
    }
    if let Some(step) = group.awaits {
        let pattern = text_list::item_pattern(step.as_bytes());
        select = select.push(" AND ").push_contains("waiting", pattern);
    }

    // For a rare prefix the index of terms is the quicker one. An expression in place of the bare
    // column keeps the planner from using the index of kinds and statuses instead.
    let (kind_is, status_is) = match prefix {
        Some(PrefixSearch::Rare(_)) => (" AND kind || '' = ", " AND status || '' = "),
        _ => (" AND kind = ", " AND status = "),
    };
    select
        .push(kind_is)
        .bind(group.kind)
        .push(status_is)
        .bind(group.status.as_str())
        .push(" ORDER BY run DESC LIMIT ")
        .bind(filter.limit as i64 + 1)
        .fetch_blobs("track")
        .await
}
