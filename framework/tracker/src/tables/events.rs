//! `tracker_events`: each run's events, with a row for each batch that had some.

use pavane::Error;
use pavane::protocol::{Envelope, RunId, SagaRef};
use uuid::Uuid;

use crate::db::{Db, Value};

/// Events that are written together.
#[derive(Default)]
pub struct NewEvents {
    rows: Vec<[Value; 3]>,
}

impl NewEvents {
    /// Adds the events that one batch has of one run.
    pub fn add(&mut self, run: RunId, mut events: Vec<Envelope>) {
        for event in &mut events {
            // Each event would repeat what the run's row says.
            event.saga = None;
        }
        let key = batch_key(&events);
        self.rows
            .push([run.into(), key.into(), Value::blob(events)]);
    }

    pub async fn save(self, db: &mut Db<'_>) -> Result<(), Error> {
        let insert = "INSERT INTO tracker_events VALUES ";
        db.run_for_rows(insert, self.rows, " ON CONFLICT DO NOTHING")
            .await?;
        Ok(())
    }
}

/// A hash of the events' ids, so that a batch which comes again adds no row.
fn batch_key(events: &[Envelope]) -> Uuid {
    let mut hash: u128 = 0;
    for event in events {
        hash = hash.wrapping_mul(31).wrapping_add(event.id.0.as_u128());
    }
    Uuid::from_u128(hash)
}

/// A run's events, in no order. An event that came in two different batches is there twice.
pub async fn of_run(db: &mut Db<'_>, saga: &SagaRef) -> Result<Vec<Envelope>, Error> {
    let batches: Vec<Vec<Envelope>> = db
        .statement("SELECT events FROM tracker_events WHERE run = ")
        .bind(saga.run)
        .fetch_blobs("events")
        .await?;

    let mut events: Vec<Envelope> = batches.into_iter().flatten().collect();
    for event in &mut events {
        event.saga = Some(saga.clone());
    }
    Ok(events)
}

pub async fn delete(db: &mut Db<'_>, runs: &[RunId]) -> Result<(), Error> {
    let rows = runs.iter().map(|&run| [run.into()]).collect();
    db.run_for_rows("DELETE FROM tracker_events WHERE run IN (", rows, ")")
        .await?;
    Ok(())
}
