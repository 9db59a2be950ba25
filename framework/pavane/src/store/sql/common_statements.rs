//! The text of the statements that are the same on SQLite and PostgreSQL.

use sqlx::SqlStr;

use super::{UNSENT, statement};

/// Each statement serves the method of [`Session`](crate::store::Session) that has its name.
pub(in crate::store) struct CommonStatements {
    pub scan: SqlStr,
    pub nth_key: SqlStr,
    pub due: SqlStr,
    pub has_unsent: SqlStr,
    pub unsent: SqlStr,
    pub unsent_range: SqlStr,
    pub sent_range: SqlStr,
    pub sent_after_oldest_first: SqlStr,
    pub sent_after_newest_first: SqlStr,
    pub rows: SqlStr,
    pub existing_rows: SqlStr,
    pub prune: SqlStr,
    /// Inserts an outbox row, which waits for any transaction that has inserted the same id.
    pub wait_for_row: SqlStr,
}

impl CommonStatements {
    /// `prefix` goes before the tables' names. `in_list` is the database's way to say that a value
    /// is in the JSON list `$1`.
    ///
    /// In these statements, `+ 0` keeps the planner from using the index on that column.
    pub fn new(prefix: &str, in_list: &str) -> Self {
        let records = format!("{prefix}pavane_record");
        let outbox = format!("{prefix}pavane_log");
        let in_key_range = format!("FROM {records} WHERE key >= $1 AND key < $2 ORDER BY key");
        let unsent = format!("FROM {outbox} WHERE sent = {UNSENT}");
        let sent_after = format!(
            "SELECT id, body, sent FROM {outbox} WHERE sent + 0 > $1 AND id BETWEEN $2 AND $3"
        );

        Self {
            scan: statement(format!(
                "SELECT key, version, due, value {in_key_range} LIMIT $3"
            )),
            nth_key: statement(format!("SELECT key {in_key_range} LIMIT 1 OFFSET $3")),
            due: statement(format!(
                "SELECT key, due FROM {records} WHERE due IS NOT NULL ORDER BY due LIMIT $1"
            )),
            has_unsent: statement(format!("SELECT id {unsent} LIMIT 1 OFFSET $1")),
            // Ordering by `sent` too keeps the planner from walking the whole outbox in id order.
            unsent: statement(format!(
                "SELECT id, body {unsent} AND NOT (id {in_list}) ORDER BY sent, id LIMIT $2"
            )),
            unsent_range: statement(format!("SELECT min(id + 0), max(id + 0) {unsent}")),
            sent_range: statement(format!(
                "SELECT min(id + 0), max(id + 0) FROM {outbox} WHERE sent > $1"
            )),
            sent_after_oldest_first: statement(format!("{sent_after} ORDER BY id LIMIT $4")),
            sent_after_newest_first: statement(format!("{sent_after} ORDER BY id DESC LIMIT $4")),
            rows: statement(format!(
                "SELECT id, body FROM {outbox} WHERE id {in_list} ORDER BY id"
            )),
            existing_rows: statement(format!(
                "SELECT id FROM {outbox} WHERE id {in_list} ORDER BY id"
            )),
            prune: statement(format!(
                "DELETE FROM {outbox} WHERE id IN (\
                   SELECT id FROM {outbox} \
                   WHERE id < $1 AND id < (SELECT max(id) FROM {outbox}) \
                     AND sent + 0 > {UNSENT} AND sent + 0 <= $2 \
                   ORDER BY id LIMIT $3)"
            )),
            wait_for_row: statement(format!(
                "INSERT INTO {outbox} VALUES ($1, {UNSENT}, $2) ON CONFLICT DO NOTHING"
            )),
        }
    }
}
