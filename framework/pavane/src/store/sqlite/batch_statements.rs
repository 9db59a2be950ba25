//! The statements that take many rows of parameters at once.
//!
//! SQLite has no arrays, so a statement's text depends on the number of rows. That number is
//! rounded up, so that few statements have to be prepared. The parameters that are left unbound are
//! NULL, and the statement ignores their rows.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use sqlx::SqlStr;

use crate::store::sql::{UNSENT, statement};

/// The most rows that one statement writes. Larger statements are no faster.
pub(super) const MAX_WRITTEN: usize = 256;
/// The most records that one statement reads. They come as one value, and this many of the largest
/// entities fit SQLite's limit of a gigabyte for a value.
pub(super) const MAX_SELECTED: usize = 192;

/// What a statement does, and the parameters of each of its rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Batch {
    /// A key. The witness comes once, before the rows.
    SelectRecords,
    /// A key, a version, a due time and a value.
    UpsertRecords,
    /// A key.
    DeleteRecords,
    /// An id and a body.
    AppendToOutbox,
    /// An id, and the new value of `sent`.
    MarkSent,
}

/// The statements that have been needed so far, by what they do and their number of rows.
#[derive(Default)]
pub(super) struct BatchStatements(Mutex<BTreeMap<(Batch, usize), SqlStr>>);

impl BatchStatements {
    /// A statement with room for at least this many rows.
    pub fn get(&self, batch: Batch, rows: usize) -> SqlStr {
        let rows = if rows <= 8 {
            rows.max(1)
        } else {
            rows.next_multiple_of(16)
        };
        self.0
            .lock()
            .entry((batch, rows))
            .or_insert_with(|| statement(text(batch, rows)))
            .clone()
    }
}

fn text(batch: Batch, rows: usize) -> String {
    let repeat = |row: &str| vec![row; rows].join(",");
    let bound_rows = |row| format!("(VALUES {}) WHERE column1 IS NOT NULL", repeat(row));

    match batch {
        // The driver hands each row of an answer from thread to thread, which costs more than
        // finding it. So the answer is a single row, which `load.rs` takes apart.
        Batch::SelectRecords => format!(
            "SELECT (SELECT coalesce(max(id), 0) FROM pavane_log), \
               (SELECT coalesce(max(id), 0) FROM pavane_log WHERE id <= ?), \
               CAST(group_concat(key || value, '') AS BLOB), \
               json_group_array(json_array(length(key), length(value), version, due)) \
             FROM (VALUES {}) CROSS JOIN pavane_record ON key = column1",
            repeat("(?)")
        ),
        Batch::UpsertRecords => format!(
            "INSERT INTO pavane_record SELECT * FROM {} \
             ON CONFLICT DO UPDATE \
             SET version = excluded.version, due = excluded.due, value = excluded.value",
            bound_rows("(?,?,?,?)")
        ),
        Batch::DeleteRecords => {
            format!("DELETE FROM pavane_record WHERE key IN ({})", repeat("?"))
        }
        Batch::AppendToOutbox => format!(
            "INSERT INTO pavane_log SELECT column1, {UNSENT}, column2 FROM {}",
            bound_rows("(?,?)")
        ),
        Batch::MarkSent => format!(
            "UPDATE pavane_log SET sent = column2 FROM {} AND id = column1",
            bound_rows("(?,?)")
        ),
    }
}
