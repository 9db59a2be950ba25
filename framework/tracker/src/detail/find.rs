//! Finds a saga by its id: in the tables, and if it is older than the stream, in its owner's store.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use pavane::Error;
use pavane::protocol::{Name, RunId, TrackedSaga};

use crate::app::App;
use crate::backfill::{self, Refresh};
use crate::flows;
use crate::tables::{manifests, runs};
use crate::time::created_at;

pub struct FoundSaga {
    pub track: TrackedSaga,
    /// The other runs of the same kind and id, newest first.
    pub other_runs: Vec<RunId>,
}

/// The newest run of the id, unless `run` names another. The kind may be in any case.
pub async fn find(app: &App, kind: &str, id: &str, run: Option<RunId>) -> Result<FoundSaga, Error> {
    let found = find_in_tables(app, kind, id, run).await?;
    let started = match found {
        Some(found) if found.track.settled_at.is_some() => return Ok(found),
        // The first event that the tracker saw may be a late one, so the run's id tells its age.
        Some(found) => Some(created_at(found.track.saga.run.0)),
        None => None,
    };

    let refresh = backfill::refresh_saga(app, kind, id, started).await?;
    match find_in_tables(app, kind, id, run).await? {
        Some(found) => Ok(found),
        None => Err(not_found(kind, id, &[refresh])),
    }
}

async fn find_in_tables(
    app: &App,
    kind: &str,
    id: &str,
    run: Option<RunId>,
) -> Result<Option<FoundSaga>, Error> {
    let mut tracks = runs::with_saga_id(&mut app.db(), id).await?;
    tracks.retain(|track| track.saga.kind.eq_ignore_ascii_case(kind));

    let is_wanted = |track: &TrackedSaga| run.is_none_or(|run| run == track.saga.run);
    let Some(index) = tracks.iter().position(is_wanted) else {
        return Ok(None);
    };
    Ok(Some(FoundSaga {
        track: tracks.remove(index),
        other_runs: tracks.iter().map(|other| other.saga.run).collect(),
    }))
}

/// The kinds that have a saga with this id. It fails with [`Error::NotFound`] if none has.
pub async fn kinds_with_id(app: &App, id: &str) -> Result<Vec<Name>, Error> {
    let known = kinds_in_tables(app, id).await?;

    // Any other kind may have such a saga that is older than the stream.
    let manifests = manifests::all(&mut app.db()).await?;
    let owners = flows::owners(&manifests);
    let mut questions = Vec::new();
    for kind in owners.keys() {
        if !known.contains(kind) {
            questions.push(backfill::refresh_saga(app, kind, id, None));
        }
    }
    let refreshes = try_join_all(questions).await?;

    let kinds = kinds_in_tables(app, id).await?;
    if kinds.is_empty() {
        return Err(not_found("saga", id, &refreshes));
    }
    Ok(kinds.into_iter().collect())
}

async fn kinds_in_tables(app: &App, id: &str) -> Result<BTreeSet<Name>, Error> {
    let tracks = runs::with_saga_id(&mut app.db(), id).await?;
    Ok(tracks.into_iter().map(|track| track.saga.kind).collect())
}

/// Names each owner that could not be asked, since the saga may be in its store.
fn not_found(what: &str, id: &str, refreshes: &[Refresh]) -> Error {
    let mut clauses = vec![format!("the tracker knows no {what} {id:?}")];
    for refresh in refreshes {
        if let Refresh::Unanswered { owner, problem } = refresh {
            let clause = format!("{owner} could not be asked: {problem}");
            // One service may own several kinds.
            if !clauses.contains(&clause) {
                clauses.push(clause);
            }
        }
    }
    Error::NotFound(clauses.join(", and "))
}
