//! Brings runs up to date, from their events or from what the services' stores hold.

use std::collections::BTreeMap;

use pavane::Error;
use pavane::protocol::{Envelope, RunId, Timestamp, TrackedSaga};

use super::mask;
use super::retention::is_sign_of_life;
use crate::db::Db;
use crate::stores::StoredSaga;
use crate::tables::events::NewEvents;
use crate::tables::runs::{self, ChangedRuns, Run};
use crate::tables::tallies::TallyChanges;

/// Folds each event that belongs to a saga into its run, and stores the event.
pub async fn fold(
    db: &mut Db<'_>,
    batch: &[&Envelope],
    cutoff: Timestamp,
    tallies: &mut TallyChanges,
) -> Result<(), Error> {
    let events_by_run = group_by_run(batch);
    let mut known = runs::load(db, events_by_run.keys().copied()).await?;

    let mut changed_runs = ChangedRuns::default();
    let mut new_events = NewEvents::default();
    for (id, mut events) in events_by_run {
        let mut run = if let Some(run) = known.remove(&id) {
            tallies.subtract(&run.track);
            run
        } else if let Some(run) = new_run(&events, cutoff) {
            run
        } else {
            continue;
        };

        let mut searchable = Vec::new();
        for event in &mut events {
            searchable.extend(mask::mask_and_index(event));
            run.track.fold(event);
        }
        tallies.add(&run.track);
        changed_runs.add(run, &searchable);
        new_events.add(id, events);
    }

    changed_runs.save(db).await?;
    new_events.save(db).await
}

fn group_by_run(batch: &[&Envelope]) -> BTreeMap<RunId, Vec<Envelope>> {
    let mut by_run = BTreeMap::<RunId, Vec<Envelope>>::new();
    for &event in batch {
        if let Some(saga) = &event.saga {
            by_run.entry(saga.run).or_default().push(event.clone());
        }
    }
    by_run
}

/// The run to which these events belong, unless they may be stragglers of one that was pruned.
fn new_run(events: &[Envelope], cutoff: Timestamp) -> Option<Run> {
    let saga = events.first()?.saga.as_ref()?;
    let is_alive = events
        .iter()
        .any(|event| is_sign_of_life(event, saga.run, cutoff));
    if !is_alive {
        return None;
    }
    Some(Run::new(TrackedSaga::new(saga.clone())))
}

/// Adds what the services' stores hold of some runs to what their events have told.
///
/// `db` must be a transaction.
pub async fn merge_stored(db: &mut Db<'_>, sagas: &[StoredSaga]) -> Result<(), Error> {
    runs::lock(db).await?;
    let mut known = runs::load(db, sagas.iter().map(StoredSaga::run)).await?;

    let mut changed_runs = ChangedRuns::default();
    let mut tallies = TallyChanges::default();
    for saga in sagas {
        let run = match known.remove(&saga.run()) {
            None => Run::new(saga.merged_with(None)),
            Some(mut run) => {
                let merged = saga.merged_with(Some(run.track.clone()));
                if merged == run.track {
                    continue;
                }
                tallies.subtract(&run.track);
                run.track = merged;
                run
            }
        };
        tallies.add(&run.track);
        changed_runs.add(run, &[]);
    }

    changed_runs.save(db).await?;
    tallies.save(db).await
}
