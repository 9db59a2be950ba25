//! Deletes sagas that settled longer ago than the retention, and keeps them from coming back.

use std::time::Duration;

use pavane::Error;
use pavane::protocol::{Envelope, RunId, Signal, Timestamp};

use crate::db::Db;
use crate::tables::runs::{self, Run};
use crate::tables::tallies::{self, TallyChanges};
use crate::tables::{events, parked};
use crate::time::{created_at, now};

/// A batch may delete as many runs as it has events, and this many more. So runs go at least as
/// fast as they come.
const EXTRA_RUNS_PRUNED: usize = 64;

/// The time before which a settled saga is no longer kept.
///
/// It counts back from the time that the stream has reached.
pub async fn cutoff(
    db: &mut Db<'_>,
    batch: &[&Envelope],
    retention: Duration,
) -> Result<Timestamp, Error> {
    let times = batch.iter().map(|event| event.time);
    let mut stream_time = times.max().unwrap_or_default();
    // A batch of old events that were published again must not set the time back.
    if let Some(newest) = runs::newest(db).await? {
        stream_time = stream_time.max(newest.settled_at.unwrap_or(newest.started));
    }
    // A service whose clock is far ahead must not make everything expire.
    Ok(stream_time.min(now()) - retention)
}

/// Whether an event shows that a run which the tables lack is worth adding.
///
/// A run that has been pruned must not come back through a late copy of an event, or through a
/// reaction's event, because no later event would settle it again.
pub fn is_sign_of_life(event: &Envelope, run: RunId, cutoff: Timestamp) -> bool {
    if event.time < cutoff {
        return false;
    }
    let may_follow_settling = matches!(
        event.signal(),
        Ok(None | Some(Signal::Cancel(_) | Signal::Completed(_) | Signal::Compensated(_))) | Err(_)
    );
    created_at(run.0) >= cutoff || !may_follow_settling
}

/// Deletes some of the sagas that settled before the cutoff, and the other rows of that age.
pub async fn prune(
    db: &mut Db<'_>,
    cutoff: Timestamp,
    batch_size: usize,
    tally_changes: &mut TallyChanges,
) -> Result<(), Error> {
    let expired = runs::settled_before(db, cutoff, batch_size + EXTRA_RUNS_PRUNED).await?;
    if expired.is_empty() {
        return Ok(());
    }
    for run in &expired {
        tally_changes.subtract(&run.track);
    }

    let ids: Vec<RunId> = expired.iter().map(Run::id).collect();
    runs::delete(db, expired).await?;
    events::delete(db, &ids).await?;
    parked::delete_released(db, cutoff).await?;
    tallies::delete_empty(db, cutoff).await
}
