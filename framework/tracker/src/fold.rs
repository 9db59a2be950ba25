//! Folds batches of events into the tracker's tables. Folding an event again changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pavane::admin::{BatchView, RecordedEvent};
use pavane::protocol::{
    Envelope, EventId, Name, Notice, RunId, Signal, Timestamp, Topic, TrackedSaga, Version,
};
use pavane::{Error, Sql};
use tokio::sync::Notify;

use crate::db::{Cell, Db, Row, encode};
use crate::stores::Recalled;
use crate::{ParkedItem, mask};

pub struct SagaFold {
    pub retention: Duration,
    pub folded: Arc<Notify>,
}

/// Ends each term or step in a list of them. No UTF-8 text holds it.
pub const END: u8 = 0xff;

pub fn term(text: &str) -> Vec<u8> {
    text.trim().to_lowercase().into()
}

pub fn minute(time: Timestamp) -> i64 {
    time.micros() / 60_000_000
}

/// No run that started at this time or later has a lower id.
pub fn run_at(time: Timestamp) -> uuid::Uuid {
    Version::at(time).uuid(0)
}

/// When a run's or an event's id was made, to the millisecond.
pub fn minted_at(id: uuid::Uuid) -> Timestamp {
    let (seconds, nanos) = id
        .get_timestamp()
        .map(|time| time.to_unix())
        .unwrap_or_default();
    Timestamp::default() + Duration::new(seconds, nanos)
}

struct Run {
    track: TrackedSaga,
    terms: BTreeSet<Vec<u8>>,
}

impl Run {
    fn read(row: &Row) -> Result<Self, Error> {
        let terms = row
            .get::<&[u8]>(1)?
            .split(|&byte| byte == END)
            .filter(|term| !term.is_empty())
            .map(Vec::from)
            .collect();
        Ok(Self {
            track: row.decode(0)?,
            terms,
        })
    }

    /// Those of these runs that the table has.
    async fn load(
        db: &mut Db<'_>,
        runs: impl Iterator<Item = RunId>,
    ) -> Result<BTreeMap<RunId, Self>, Error> {
        let select = "SELECT track, terms FROM tracker_run WHERE run IN (..)";
        let rows = db
            .each(select, runs.map(|run| [run.0.into()]).collect())
            .await?;
        rows.iter()
            .map(|row| Self::read(row).map(|run| (run.track.saga.run, run)))
            .collect()
    }
}

/// The rows of changed runs, which are written together.
#[derive(Default)]
struct ChangedRuns {
    runs: Vec<[Cell; 7]>,
    terms: Vec<[Cell; 2]>,
}

impl ChangedRuns {
    /// Adds a run, which is to be found by its id and by these values too.
    fn add(&mut self, Run { track, mut terms }: Run, searchable: &[String]) {
        let run = track.saga.run.0;
        for text in searchable
            .iter()
            .map(String::as_str)
            .chain([track.saga.id.as_str()])
        {
            if terms.insert(term(text)) {
                self.terms.push([term(text).into(), run.into()]);
            }
        }
        self.runs.push([
            run.into(),
            (*track.saga.kind).into(),
            track.status().as_str().into(),
            track.settled_at.unwrap_or(Timestamp::MAX).micros().into(),
            list(
                track
                    .waiting_for()
                    .iter()
                    .map(|step| track.saga.plan.step(step).name.as_bytes()),
            ),
            list(terms.iter().map(Vec::as_slice)),
            encode(track),
        ]);
    }

    async fn save(self, db: &mut Db<'_>) -> Result<(), Error> {
        let upsert = "INSERT INTO tracker_run VALUES .. ON CONFLICT (run) DO UPDATE SET status = excluded.status, \
                      ended = excluded.ended, waiting = excluded.waiting, terms = excluded.terms, track = excluded.track";
        db.each(upsert, self.runs).await?;
        db.each(
            "INSERT INTO tracker_term VALUES .. ON CONFLICT DO NOTHING",
            self.terms,
        )
        .await
        .map(drop)
    }
}

fn list<'a>(items: impl IntoIterator<Item = &'a [u8]>) -> Cell {
    items
        .into_iter()
        .fold(vec![END], |list, item| [&list, item, &[END]].concat())
        .into()
}

/// Sums by minute, kind and name. Minute 0 holds the sagas as they stand now.
#[derive(Default)]
struct Tallies(BTreeMap<(i64, Name, String), (i64, i64)>);

impl Tallies {
    /// Adds all that a saga counts for, or with a sign of -1 takes it away.
    fn add(&mut self, track: &TrackedSaga, sign: i64) {
        let (plan, status) = (&track.saga.plan, track.status().as_str());
        let mut add = |minute, name: String, took: Duration| {
            let (count, micros) = self
                .0
                .entry((minute, track.saga.kind.clone(), name))
                .or_default();
            (*count, *micros) = (
                *count + sign,
                micros.saturating_add(sign * took.as_micros() as i64),
            );
        };
        add(0, status.into(), Duration::ZERO);
        track.waiting_for().iter().for_each(|step| {
            add(
                0,
                format!("awaits {}", plan.step(step).name),
                Duration::ZERO,
            )
        });
        if let Some(ended) = track.settled_at {
            add(minute(ended), status.into(), ended.since(track.started));
        }
        for (&step, &at) in &track.answered_at {
            add(
                minute(at),
                format!("step {}", plan.step(step).name),
                at.since(track.triggered(step).unwrap_or(at)),
            );
        }
    }

    async fn save(self, db: &mut Db<'_>) -> Result<(), Error> {
        let changed = self.0.into_iter().filter(|(_, sums)| *sums != (0, 0));
        let rows = changed.map(|((minute, kind, name), (count, micros))| {
            [
                minute.into(),
                (*kind).into(),
                (*name).into(),
                count.into(),
                micros.into(),
            ]
        });
        let add = "INSERT INTO tracker_tally VALUES .. ON CONFLICT (minute, kind, name) \
                   DO UPDATE SET count = tracker_tally.count + excluded.count, micros = tracker_tally.micros + excluded.micros";
        db.each(add, rows.collect()).await.map(drop)
    }
}

impl BatchView for SagaFold {
    fn apply<'a>(
        &'a self,
        events: &'a [RecordedEvent],
        sql: Sql<'a>,
    ) -> BoxFuture<'a, pavane::Result<()>> {
        Box::pin(async move {
            let events = Vec::from_iter(events.iter().map(|each| &*each.event));
            fold_all(&mut Db::Within(sql), &events, self.retention).await?;
            self.folded.notify_waiters();
            Ok(())
        })
    }
}

async fn fold_all(db: &mut Db<'_>, events: &[&Envelope], retention: Duration) -> Result<(), Error> {
    db.lock_runs().await?;
    let expired = stream_time(db, events).await? - retention;
    let mut tallies = Tallies::default();
    fold_sagas(db, events, expired, &mut tallies).await?;
    fold_notices(db, events).await?;
    prune(db, expired, events.len(), &mut tallies).await?;
    tallies.save(db).await
}

/// The time that the stream has reached. A batch of old events that were put back does not set it back.
async fn stream_time(db: &mut Db<'_>, events: &[&Envelope]) -> Result<Timestamp, Error> {
    let mut latest = events
        .iter()
        .map(|event| event.time)
        .max()
        .unwrap_or_default();
    if let Some(row) = db
        .run(
            "SELECT track FROM tracker_run ORDER BY run DESC LIMIT 1",
            Vec::new(),
        )
        .await?
        .first()
    {
        let newest: TrackedSaga = row.decode(0)?;
        latest = latest.max(newest.settled_at.unwrap_or(newest.started));
    }
    // A service whose clock is far ahead must not make everything expire.
    Ok(latest.min(std::time::SystemTime::now().into()))
}

/// Whether an event shows that a run is worth keeping. One that has been pruned must not come back by a late copy or a
/// reaction's event, since nothing would end it again.
fn is_sign_of_life(event: &Envelope, run: RunId, expired: Timestamp) -> bool {
    let may_follow_end = matches!(
        event.signal(),
        Ok(None | Some(Signal::Cancel(_) | Signal::Completed(_) | Signal::Compensated(_))) | Err(_)
    );
    event.time >= expired && (minted_at(run.0) >= expired || !may_follow_end)
}

async fn fold_sagas(
    db: &mut Db<'_>,
    events: &[&Envelope],
    expired: Timestamp,
    tallies: &mut Tallies,
) -> Result<(), Error> {
    let mut by_run = BTreeMap::<RunId, Vec<Envelope>>::new();
    for event in events {
        event.saga.iter().for_each(|saga| {
            by_run
                .entry(saga.run)
                .or_default()
                .push(Envelope::clone(event))
        });
    }
    let mut known = Run::load(db, by_run.keys().copied()).await?;
    let mut changed = ChangedRuns::default();
    let mut chunks = Vec::new();
    for (id, mut events) in by_run {
        let mut run = match (known.remove(&id), &events[0].saga) {
            (Some(run), _) => {
                tallies.add(&run.track, -1);
                run
            }
            (None, Some(saga))
                if events
                    .iter()
                    .any(|event| is_sign_of_life(event, id, expired)) =>
            {
                Run {
                    track: TrackedSaga::new(saga.clone()),
                    terms: BTreeSet::new(),
                }
            }
            _ => continue,
        };
        let mut found = Vec::new();
        for event in &mut events {
            found.extend(mask::clean(event));
            run.track.fold(event);
            // Each event would repeat what the run's row says.
            event.saga = None;
        }
        tallies.add(&run.track, 1);
        changed.add(run, &found);
        let name = events.iter().fold(0, |name: u128, event| {
            name.wrapping_mul(31).wrapping_add(event.id.0.as_u128())
        });
        chunks.push([
            id.0.into(),
            uuid::Uuid::from_u128(name).into(),
            encode(events),
        ]);
    }
    changed.save(db).await?;
    db.each(
        "INSERT INTO tracker_events VALUES .. ON CONFLICT DO NOTHING",
        chunks,
    )
    .await
    .map(drop)
}

/// Adds what the stores hold of some runs to what their events have told. It needs a transaction of its own.
pub async fn adopt(db: &mut Db<'_>, sagas: &[Recalled]) -> Result<(), Error> {
    db.lock_runs().await?;
    let mut known = Run::load(db, sagas.iter().map(Recalled::run)).await?;
    let mut changed = ChangedRuns::default();
    let mut tallies = Tallies::default();
    for saga in sagas {
        let (before, terms) = known
            .remove(&saga.run())
            .map(|run| (run.track, run.terms))
            .unzip();
        let track = saga.merged_with(before.clone());
        if before.as_ref() == Some(&track) {
            continue;
        }
        if let Some(before) = &before {
            tallies.add(before, -1);
        }
        tallies.add(&track, 1);
        changed.add(
            Run {
                track,
                terms: terms.unwrap_or_default(),
            },
            &[],
        );
    }
    changed.save(db).await?;
    tallies.save(db).await
}

async fn fold_notices(db: &mut Db<'_>, events: &[&Envelope]) -> Result<(), Error> {
    let (mut parked, mut released) = (Vec::new(), BTreeSet::new());
    for event in events
        .iter()
        .filter(|event| matches!(event.topic(), Topic::Notice(_)))
    {
        match event.payload.body.parse() {
            Ok(Notice::Parked(trouble)) => parked.push(ParkedItem::of(event, trouble)),
            Ok(Notice::Unparked(id)) => _ = released.insert(id),
            Ok(Notice::Manifest(manifest)) => {
                let upsert = "INSERT INTO tracker_service VALUES (?, ?, ?) ON CONFLICT (name) \
                              DO UPDATE SET time = excluded.time, manifest = excluded.manifest WHERE excluded.time >= tracker_service.time";
                db.run(
                    upsert,
                    vec![
                        Vec::from(event.source.as_bytes()).into(),
                        event.time.micros().into(),
                        encode(manifest),
                    ],
                )
                .await?;
            }
            _ => {}
        }
    }
    park(db, parked).await?;
    release(db, released).await
}

/// Lists parked work, unless it is known to have been released.
pub async fn park(db: &mut Db<'_>, items: Vec<ParkedItem>) -> Result<(), Error> {
    let rows = items
        .into_iter()
        .map(|item| [item.id.0.into(), 1.into(), encode(item)])
        .collect();
    db.each(
        "INSERT INTO tracker_parked VALUES .. ON CONFLICT DO NOTHING",
        rows,
    )
    .await
    .map(drop)
}

/// Strikes parked work off the list.
pub async fn release(db: &mut Db<'_>, released: BTreeSet<EventId>) -> Result<(), Error> {
    // The row stays, in case the announcement comes after its release, or again.
    let released = released
        .into_iter()
        .map(|id| [id.0.into(), 0.into(), Vec::new().into()])
        .collect();
    db.each(
        "INSERT INTO tracker_parked VALUES .. ON CONFLICT (id) DO UPDATE SET is_open = 0, item = excluded.item",
        released,
    )
    .await
    .map(drop)
}

/// Deletes sagas that settled before `expired`, at least as fast as new ones come.
async fn prune(
    db: &mut Db<'_>,
    expired: Timestamp,
    limit: usize,
    tallies: &mut Tallies,
) -> Result<(), Error> {
    let select =
        "SELECT track, terms FROM tracker_run WHERE run < ? AND ended < ? ORDER BY run LIMIT ?";
    let old = db
        .run(
            select,
            vec![
                run_at(expired).into(),
                expired.micros().into(),
                (limit as i64 + 64).into(),
            ],
        )
        .await?;
    if old.is_empty() {
        return Ok(());
    }
    let (mut runs, mut terms) = (Vec::new(), Vec::new());
    for row in old {
        let Run {
            track,
            terms: its_terms,
        } = Run::read(&row)?;
        tallies.add(&track, -1);
        runs.push([Cell::from(track.saga.run.0)]);
        terms.extend(
            its_terms
                .into_iter()
                .map(|term| [term.into(), track.saga.run.0.into()]),
        );
    }
    db.each("DELETE FROM tracker_run WHERE run IN (..)", runs.clone())
        .await?;
    db.each("DELETE FROM tracker_events WHERE run IN (..)", runs)
        .await?;
    db.each(
        "DELETE FROM tracker_term WHERE (term, run) IN (SELECT * FROM (VALUES ..) AS old)",
        terms,
    )
    .await?;
    db.run(
        "DELETE FROM tracker_parked WHERE is_open = 0 AND id < ?",
        vec![run_at(expired).into()],
    )
    .await?;
    db.run(
        "DELETE FROM tracker_tally WHERE minute > 0 AND minute < ? AND count = 0",
        vec![minute(expired).into()],
    )
    .await
    .map(drop)
}

#[cfg(test)]
mod tests {
    use pavane::Pool;
    use pavane::protocol::{Json, Payload, RawVerdict, SagaRef};
    use pavane::sqlx::{self, SqlitePool};

    use super::*;

    const RETENTION: Duration = Duration::from_secs(100);

    fn at(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(1_000_000 + seconds)
    }

    /// An event of the run that started at `started`. Without a signal, it is a reaction's.
    fn event(started: u64, time: u64, signal: Option<Signal>) -> Envelope {
        let payload = match signal {
            Some(signal) => Payload::new(
                Topic::Saga {
                    kind: "rent",
                    signal: signal.name(),
                }
                .name("desk"),
                Json::of(&signal).unwrap(),
            ),
            None => Payload::new("mailed", Json::default()),
        };
        let run = RunId(run_at(at(started)));
        let saga = SagaRef {
            kind: "rent".into(),
            id: "a".into(),
            run,
            plan: "Ask".parse().unwrap(),
            deadline: None,
        };
        Envelope {
            saga: Some(saga),
            ..Envelope::new(EventId(run_at(at(time))), "desk".into(), at(time), payload)
        }
    }

    #[tokio::test]
    async fn a_run_that_was_pruned_stays_so_and_an_old_one_that_goes_on_is_kept() {
        let pool = SqlitePool::connect("sqlite::memory:").await.unwrap();
        let mut connection = pool.acquire().await.unwrap();
        sqlx::raw_sql(crate::db::set_up(&Pool::Sqlite(pool.clone())))
            .execute(&mut *connection)
            .await
            .unwrap();
        let mut db = Db::Within(Sql::Sqlite(&mut connection));
        let mut runs_after = async |event: Envelope| {
            fold_all(&mut db, &[&event], RETENTION).await.unwrap();
            db.run("SELECT run FROM tracker_run", Vec::new())
                .await
                .unwrap()
                .len()
        };
        let waiting = || {
            Some(Signal::Waiting {
                step: 0,
                child: None,
                has_pivot_begun: false,
            })
        };

        assert_eq!(
            runs_after(event(0, 1, Some(Signal::Settled(RawVerdict::Commit)))).await,
            1
        );
        assert_eq!(runs_after(event(500, 500, waiting())).await, 1);
        assert_eq!(
            runs_after(event(0, 0, waiting())).await,
            1,
            "a copy that was put back"
        );
        assert_eq!(runs_after(event(0, 501, None)).await, 1, "a late reaction");
        assert_eq!(runs_after(event(5, 502, waiting())).await, 2);
    }
}
