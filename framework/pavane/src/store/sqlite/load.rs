//! Reads records from SQLite by their keys.

use bytes::Bytes;
use pavane_protocol::{Timestamp, Version};
use serde::Deserialize;
use sqlx::SqliteConnection;

use super::Inner;
use super::batch_statements::{Batch, MAX_SELECTED};
use crate::store::{Key, Loaded, OutboxObservation, Record, StoreError, StoreResult, sql};

/// SQLite runs in this process, so it never restarts under a running service.
const EPOCH: i64 = 0;

/// What the answer says about one record, apart from the bytes of its key and value.
#[derive(Deserialize)]
struct Shape {
    key_length: usize,
    value_length: usize,
    version: Version,
    due: Option<i64>,
}

pub(super) async fn load(
    store: &Inner,
    connection: &mut SqliteConnection,
    keys: &[Key],
    witness: Option<Version>,
) -> StoreResult<Loaded> {
    let mut records = Vec::with_capacity(keys.len());
    let mut remaining = keys;

    // The statement runs at least once, since it also reports on the outbox.
    let outbox = loop {
        let (batch, rest) = remaining.split_at(remaining.len().min(MAX_SELECTED));
        let statement = store.batches.get(Batch::SelectRecords, batch.len());
        let mut query = sqlx::query_as(statement).bind(witness.map(sql::version_column));
        for key in batch {
            query = query.bind(&key.0[..]);
        }

        let (last_row, nearest, contents, shapes): (i64, i64, Option<Vec<u8>>, String) =
            query.fetch_one(&mut *connection).await?;
        unpack(contents.unwrap_or_default().into(), &shapes, &mut records)?;

        if rest.is_empty() {
            break OutboxObservation {
                witness,
                nearest: sql::version(nearest),
                last_row: sql::version(last_row),
            };
        }
        remaining = rest;
    };

    Ok(Loaded {
        records,
        reserved: Vec::new(),
        now: store.now(),
        last_row: outbox.last_row,
        is_serial: true,
        epoch: store.rewind_detector.judge(outbox, EPOCH),
    })
}

/// Adds the records of one answer to `records`. `contents` holds each record's key and value, end
/// to end. `shapes` is a JSON list that has a [`Shape`] for each record.
fn unpack(mut contents: Bytes, shapes: &str, records: &mut Vec<Record>) -> StoreResult<()> {
    let damaged =
        || StoreError::Damaged("pavane_record holds a row that Pavane did not write".into());

    let shapes: Vec<Shape> = serde_json::from_str(shapes).map_err(|_| damaged())?;
    let expected_length: usize = shapes
        .iter()
        .map(|shape| shape.key_length + shape.value_length)
        .sum();
    if contents.len() != expected_length {
        return Err(damaged());
    }

    for shape in shapes {
        let key = contents.split_to(shape.key_length);
        let value = contents.split_to(shape.value_length);
        records.push(Record {
            key: Key::of(&key),
            version: shape.version,
            due: shape.due.map(Timestamp::from_micros),
            value,
        });
    }
    Ok(())
}
