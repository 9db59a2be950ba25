//! Folds batches of events into the tracker's tables. Folding an event again changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pavane::tools::protocol::{Envelope, Name, Notice, RunId, Timestamp, Topic, Track, Version};
use pavane::tools::{Fold, Recorded};
use pavane::{Error, Sql};
use tokio::sync::Notify;

use crate::db::{Cell, Db, Row, encode};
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

struct Run {
    track: Track,
    terms: BTreeSet<Vec<u8>>,
}

impl Run {
    fn read(row: &Row) -> Result<Self, Error> {
        let terms =
            row.get::<&[u8]>(1)?.split(|&byte| byte == END).filter(|term| !term.is_empty()).map(Vec::from).collect();
        Ok(Self { track: row.decode(0)?, terms })
    }
}

fn list<'a>(items: impl IntoIterator<Item = &'a [u8]>) -> Cell {
    items.into_iter().fold(vec![END], |list, item| [&list, item, &[END]].concat()).into()
}

/// Sums by minute, kind and name. Minute 0 holds the sagas as they stand now.
#[derive(Default)]
struct Tallies(BTreeMap<(i64, Name, String), (i64, i64)>);

impl Tallies {
    /// Adds all that a saga counts for, or with a sign of -1 takes it away.
    fn add(&mut self, track: &Track, sign: i64) {
        let (plan, status) = (&track.saga.plan, track.status().as_str());
        let mut add = |minute, name: String, took: Duration| {
            let (count, micros) = self.0.entry((minute, track.saga.kind.clone(), name)).or_default();
            (*count, *micros) = (*count + sign, micros.saturating_add(sign * took.as_micros() as i64));
        };
        add(0, status.into(), Duration::ZERO);
        track.waiting_for().iter().for_each(|step| add(0, format!("awaits {}", plan.step(step).name), Duration::ZERO));
        if let Some(ended) = track.ended {
            add(minute(ended), status.into(), ended.since(track.started));
        }
        for (&step, &at) in &track.answered {
            add(minute(at), format!("step {}", plan.step(step).name), at.since(track.triggered(step).unwrap_or(at)));
        }
    }
}

impl Fold for SagaFold {
    fn fold<'a>(&'a self, events: &'a [Recorded], sql: Sql<'a>) -> BoxFuture<'a, pavane::Result<()>> {
        Box::pin(async move {
            let (mut db, mut tallies) = (Db::Within(sql), Tallies::default());
            // A service whose clock is far ahead must not make everything expire.
            let now = events
                .iter()
                .map(|each| each.event.time)
                .max()
                .unwrap_or_default()
                .min(std::time::SystemTime::now().into());
            fold_sagas(&mut db, events, now - self.retention, &mut tallies).await?;
            fold_notices(&mut db, events).await?;
            prune(&mut db, now - self.retention, events.len(), &mut tallies).await?;
            let changed = tallies.0.into_iter().filter(|(_, sums)| *sums != (0, 0));
            let rows = changed.map(|((minute, kind, name), (count, micros))| {
                [minute.into(), (*kind).into(), (*name).into(), count.into(), micros.into()]
            });
            let add = "INSERT INTO tracker_tally VALUES .. ON CONFLICT (minute, kind, name) \
                       DO UPDATE SET count = tracker_tally.count + excluded.count, micros = tracker_tally.micros + excluded.micros";
            db.each(add, rows.collect()).await?;
            self.folded.notify_waiters();
            Ok(())
        })
    }
}

async fn fold_sagas(
    db: &mut Db<'_>,
    events: &[Recorded],
    expired: Timestamp,
    tallies: &mut Tallies,
) -> Result<(), Error> {
    let mut by_run = BTreeMap::<RunId, Vec<Envelope>>::new();
    for Recorded { event, .. } in events {
        event.saga.iter().for_each(|saga| by_run.entry(saga.run).or_default().push(Envelope::clone(event)));
    }
    let known = db
        .each(
            "SELECT track, terms FROM tracker_run WHERE run IN (..)",
            by_run.keys().map(|run| [run.0.into()]).collect(),
        )
        .await?;
    let mut known = known
        .iter()
        .map(|row| Run::read(row).map(|run| (run.track.saga.run, run)))
        .collect::<Result<BTreeMap<_, _>, _>>()?;
    let (mut runs, mut chunks, mut terms) = (Vec::new(), Vec::new(), Vec::new());
    for (id, mut events) in by_run {
        let mut run = match (known.remove(&id), &events[0].saga) {
            (Some(run), _) => {
                tallies.add(&run.track, -1);
                run
            }
            // A late copy must not bring back a saga that has been pruned.
            (None, Some(saga)) if events.iter().any(|event| event.time >= expired) => {
                Run { track: Track::new(saga.clone()), terms: BTreeSet::new() }
            }
            _ => continue,
        };
        let mut found = vec![run.track.saga.id.to_string()];
        for event in &mut events {
            found.extend(mask::clean(event));
            run.track.fold(event);
            // Each event would repeat what the run's row says.
            event.saga = None;
        }
        terms.extend(
            found
                .iter()
                .map(|text| term(text))
                .filter(|term| run.terms.insert(term.clone()))
                .map(|term| [term.into(), id.0.into()]),
        );
        tallies.add(&run.track, 1);
        let Run { track, terms } = run;
        let waiting = list(track.waiting_for().iter().map(|step| track.saga.plan.step(step).name.as_bytes()));
        let (kind, status, ended) = (
            (*track.saga.kind).into(),
            track.status().as_str().into(),
            track.ended.unwrap_or(Timestamp::MAX).micros().into(),
        );
        runs.push([id.0.into(), kind, status, ended, waiting, list(terms.iter().map(Vec::as_slice)), encode(&track)]);
        let name = events.iter().fold(0, |name: u128, event| name.wrapping_mul(31).wrapping_add(event.id.0.as_u128()));
        chunks.push([id.0.into(), uuid::Uuid::from_u128(name).into(), encode(&events)]);
    }
    let upsert = "INSERT INTO tracker_run VALUES .. ON CONFLICT (run) DO UPDATE SET status = excluded.status, \
                  ended = excluded.ended, waiting = excluded.waiting, terms = excluded.terms, track = excluded.track";
    db.each(upsert, runs).await?;
    db.each("INSERT INTO tracker_events VALUES .. ON CONFLICT DO NOTHING", chunks).await?;
    db.each("INSERT INTO tracker_term VALUES .. ON CONFLICT DO NOTHING", terms).await.map(drop)
}

async fn fold_notices(db: &mut Db<'_>, events: &[Recorded]) -> Result<(), Error> {
    let (mut parked, mut released) = (Vec::new(), BTreeSet::new());
    for Recorded { event, .. } in events.iter().filter(|each| matches!(each.event.topic(), Topic::Notice(_))) {
        match event.payload.body.parse() {
            Ok(Notice::Parked(trouble)) => {
                parked.push([event.id.0.into(), 1.into(), encode(&ParkedItem::of(event, trouble))])
            }
            Ok(Notice::Unparked(id)) => _ = released.insert(id.0),
            Ok(Notice::Manifest(manifest)) => {
                let upsert = "INSERT INTO tracker_service VALUES (?, ?, ?) ON CONFLICT (name) \
                              DO UPDATE SET time = excluded.time, manifest = excluded.manifest WHERE excluded.time >= tracker_service.time";
                db.run(
                    upsert,
                    vec![Vec::from(event.source.as_bytes()).into(), event.time.micros().into(), encode(&manifest)],
                )
                .await?;
            }
            _ => {}
        }
    }
    db.each("INSERT INTO tracker_parked VALUES .. ON CONFLICT DO NOTHING", parked).await?;
    // The row stays, in case the announcement comes after its release, or again.
    let released = released.into_iter().map(|id| [id.into(), 0.into(), Vec::new().into()]).collect();
    db.each(
        "INSERT INTO tracker_parked VALUES .. ON CONFLICT (id) DO UPDATE SET is_open = 0, item = excluded.item",
        released,
    )
    .await
    .map(drop)
}

/// Deletes sagas that settled before `expired`, at least as fast as new ones come.
async fn prune(db: &mut Db<'_>, expired: Timestamp, limit: usize, tallies: &mut Tallies) -> Result<(), Error> {
    let select = "SELECT track, terms FROM tracker_run WHERE run < ? AND ended < ? ORDER BY run LIMIT ?";
    let old = db.run(select, vec![run_at(expired).into(), expired.micros().into(), (limit as i64 + 64).into()]).await?;
    if old.is_empty() {
        return Ok(());
    }
    let (mut runs, mut terms) = (Vec::new(), Vec::new());
    for row in old {
        let Run { track, terms: its_terms } = Run::read(&row)?;
        tallies.add(&track, -1);
        runs.push([Cell::from(track.saga.run.0)]);
        terms.extend(its_terms.into_iter().map(|term| [term.into(), track.saga.run.0.into()]));
    }
    db.each("DELETE FROM tracker_run WHERE run IN (..)", runs.clone()).await?;
    db.each("DELETE FROM tracker_events WHERE run IN (..)", runs).await?;
    db.each("DELETE FROM tracker_term WHERE (term, run) IN (SELECT * FROM (VALUES ..) AS old)", terms).await?;
    db.run("DELETE FROM tracker_parked WHERE is_open = 0 AND id < ?", vec![run_at(expired).into()]).await?;
    db.run("DELETE FROM tracker_tally WHERE minute > 0 AND minute < ? AND count = 0", vec![minute(expired).into()])
        .await
        .map(drop)
}
