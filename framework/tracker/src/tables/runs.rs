//! `tracker_run` and its index of search terms, `tracker_term`.
//!
//! A run is one start of a saga's id. Its own id is a UUIDv7, so the rows are in the order in which
//! the sagas started. The column `track` has all that is known of the run. The other columns repeat
//! parts of that, for [searches](crate::search).

use std::collections::{BTreeMap, BTreeSet};

use pavane::Error;
use pavane::protocol::{RunId, Timestamp, TrackedSaga};

use super::text_list;
use crate::db::{Db, Dialect, Row, Value};
use crate::time::first_id_at;

/// A text in the form in which it is stored and searched for.
pub fn search_term(text: &str) -> Vec<u8> {
    text.trim().to_lowercase().into()
}

/// One row of `tracker_run`.
pub struct Run {
    pub track: TrackedSaga,
    /// The search terms that lead to it.
    terms: BTreeSet<Vec<u8>>,
}

impl Run {
    pub fn new(track: TrackedSaga) -> Self {
        Self {
            track,
            terms: BTreeSet::new(),
        }
    }

    pub fn id(&self) -> RunId {
        self.track.saga.run
    }

    fn from_row(row: &Row) -> Result<Self, Error> {
        let terms = text_list::decode(row.get("terms")?);
        Ok(Self {
            track: row.decode("track")?,
            terms: terms.map(Vec::from).collect(),
        })
    }
}

/// Keeps the other writers of runs and tallies out until the transaction ends.
pub async fn lock(db: &mut Db<'_>) -> Result<(), Error> {
    match db.dialect() {
        // SQLite has only one writer anyway.
        Dialect::Sqlite => Ok(()),
        Dialect::Postgres => {
            db.statement("SELECT pg_advisory_xact_lock('tracker_run'::regclass::oid::bigint)")
                .execute()
                .await
        }
    }
}

/// Those of these runs that the table has.
pub async fn load(
    db: &mut Db<'_>,
    ids: impl Iterator<Item = RunId>,
) -> Result<BTreeMap<RunId, Run>, Error> {
    let ids = ids.map(|id| [id.into()]).collect();
    let select = "SELECT track, terms FROM tracker_run WHERE run IN (";

    let mut runs = BTreeMap::new();
    for row in db.run_for_rows(select, ids, ")").await? {
        let run = Run::from_row(&row)?;
        runs.insert(run.id(), run);
    }
    Ok(runs)
}

pub async fn get(db: &mut Db<'_>, id: RunId) -> Result<Option<TrackedSaga>, Error> {
    let mut found = db
        .statement("SELECT track FROM tracker_run WHERE run = ")
        .bind(id)
        .fetch_blobs("track")
        .await?;
    Ok(found.pop())
}

/// The run that started last.
pub async fn newest(db: &mut Db<'_>) -> Result<Option<TrackedSaga>, Error> {
    let mut found = db
        .statement("SELECT track FROM tracker_run ORDER BY run DESC LIMIT 1")
        .fetch_blobs("track")
        .await?;
    Ok(found.pop())
}

/// The runs that were started with exactly this saga id, of any kind, newest first.
pub async fn with_saga_id(db: &mut Db<'_>, id: &str) -> Result<Vec<TrackedSaga>, Error> {
    let mut found: Vec<TrackedSaga> = db
        .statement("SELECT track FROM tracker_run ")
        .push("WHERE run IN (SELECT run FROM tracker_term WHERE term = ")
        .bind(search_term(id))
        .push(") ORDER BY run DESC")
        .fetch_blobs("track")
        .await?;
    // A term ignores case, and may also be the value of a searchable field.
    found.retain(|track| track.saga.id == id);
    Ok(found)
}

/// Up to `limit` of the runs that settled before this time, oldest first.
pub async fn settled_before(
    db: &mut Db<'_>,
    time: Timestamp,
    limit: usize,
) -> Result<Vec<Run>, Error> {
    let rows = db
        .statement("SELECT track, terms FROM tracker_run WHERE run < ")
        .bind(first_id_at(time))
        .push(" AND ended < ")
        .bind(time.micros())
        .push(" ORDER BY run LIMIT ")
        .bind(limit as i64)
        .fetch_all()
        .await?;
    rows.iter().map(Run::from_row).collect()
}

/// Deletes runs with their search terms.
pub async fn delete(db: &mut Db<'_>, runs: Vec<Run>) -> Result<(), Error> {
    let mut ids = Vec::new();
    let mut terms = Vec::new();
    for run in runs {
        let id = run.id();
        ids.push([id.into()]);
        for term in run.terms {
            terms.push([term.into(), id.into()]);
        }
    }

    db.run_for_rows("DELETE FROM tracker_run WHERE run IN (", ids, ")")
        .await?;
    let delete = "DELETE FROM tracker_term WHERE (term, run) IN (SELECT * FROM (VALUES ";
    db.run_for_rows(delete, terms, ") AS old)").await?;
    Ok(())
}

/// New and changed runs, which are written together.
#[derive(Default)]
pub struct ChangedRuns {
    runs: Vec<[Value; 7]>,
    new_terms: Vec<[Value; 2]>,
}

impl ChangedRuns {
    /// Adds a run. It can be found by its saga's id, and from now on also by `searchable`.
    pub fn add(&mut self, run: Run, searchable: &[String]) {
        let id = run.id();
        let Run { track, mut terms } = run;

        let texts = searchable.iter().map(String::as_str);
        for text in texts.chain([track.saga.id.as_str()]) {
            if terms.insert(search_term(text)) {
                self.new_terms.push([search_term(text).into(), id.into()]);
            }
        }

        // A run that is not settled counts as ending never, so that it is not pruned.
        let ended = track.settled_at.unwrap_or(Timestamp::MAX);
        let awaited = track
            .waiting_for()
            .iter()
            .map(|step| track.saga.plan.step(step).name.as_bytes());
        self.runs.push([
            id.into(),
            track.saga.kind.as_str().into(),
            track.status().as_str().into(),
            ended.micros().into(),
            text_list::encode(awaited).into(),
            text_list::encode(terms.iter().map(Vec::as_slice)).into(),
            Value::blob(track),
        ]);
    }

    pub async fn save(self, db: &mut Db<'_>) -> Result<(), Error> {
        let or_update = " ON CONFLICT (run) DO UPDATE SET status = excluded.status, \
                         ended = excluded.ended, waiting = excluded.waiting, \
                         terms = excluded.terms, track = excluded.track";
        db.run_for_rows("INSERT INTO tracker_run VALUES ", self.runs, or_update)
            .await?;

        let insert = "INSERT INTO tracker_term VALUES ";
        db.run_for_rows(insert, self.new_terms, " ON CONFLICT DO NOTHING")
            .await?;
        Ok(())
    }
}
