//! `tracker_parked`: parked work, under the id of the event that announced it.
//!
//! The row of released work stays, with `is_open = 0` and no item, because the announcement may
//! come after the release, or come again.

use std::collections::BTreeSet;

use pavane::Error;
use pavane::protocol::{EventId, Timestamp};
use uuid::Uuid;

use crate::api::{MAX_PAGE_SIZE, ParkedItem, ParkedList};
use crate::db::{Db, Value};
use crate::time::first_id_at;

const INSERT: &str = "INSERT INTO tracker_parked VALUES ";
const OPEN: Value = Value::Number(1);
const RELEASED: Value = Value::Number(0);

/// Lists parked work, unless it is known to have been released.
pub async fn add(db: &mut Db<'_>, items: Vec<ParkedItem>) -> Result<(), Error> {
    let rows = items
        .into_iter()
        .map(|item| [item.id.into(), OPEN, Value::blob(item)])
        .collect();
    db.run_for_rows(INSERT, rows, " ON CONFLICT DO NOTHING")
        .await?;
    Ok(())
}

/// Takes work off the list.
pub async fn release(db: &mut Db<'_>, ids: BTreeSet<EventId>) -> Result<(), Error> {
    let rows = ids
        .into_iter()
        .map(|id| [id.into(), RELEASED, Value::Bytes(Vec::new())])
        .collect();
    let or_update = " ON CONFLICT (id) DO UPDATE SET is_open = 0, item = excluded.item";
    db.run_for_rows(INSERT, rows, or_update).await?;
    Ok(())
}

/// Deletes the rows of released work that was parked before this time.
pub async fn delete_released(db: &mut Db<'_>, before: Timestamp) -> Result<(), Error> {
    db.statement("DELETE FROM tracker_parked WHERE is_open = 0 AND id < ")
        .bind(first_id_at(before))
        .execute()
        .await
}

/// The parked work under this id, unless it has been released.
pub async fn get(db: &mut Db<'_>, id: EventId) -> Result<Option<ParkedItem>, Error> {
    let mut found = db
        .statement("SELECT item FROM tracker_parked WHERE is_open = 1 AND id = ")
        .bind(id)
        .fetch_blobs("item")
        .await?;
    Ok(found.pop())
}

/// A page of the parked work, oldest first.
pub async fn page(db: &mut Db<'_>, after: Option<EventId>) -> Result<ParkedList, Error> {
    // One more row than a page holds tells whether another page follows.
    let mut parked: Vec<ParkedItem> = db
        .statement("SELECT item FROM tracker_parked WHERE is_open = 1 AND id > ")
        .bind(after.map_or(Uuid::nil(), |id| id.0))
        .push(" ORDER BY id LIMIT ")
        .bind(MAX_PAGE_SIZE as i64 + 1)
        .fetch_blobs("item")
        .await?;

    let mut next = None;
    if parked.len() > MAX_PAGE_SIZE {
        parked.truncate(MAX_PAGE_SIZE);
        next = parked.last().map(|last| last.id);
    }
    Ok(ParkedList { parked, next })
}
