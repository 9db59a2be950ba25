//! The text of the statements that only PostgreSQL has.

use std::time::Duration;

use sqlx::SqlStr;

use super::pooler::Pooling;
use crate::store::sql::{RELEASE, SAVEPOINT, UNSENT, statement};
use crate::store::{LOCK_TIMEOUT, SHARED_TURN_LIMIT, STALLED_TURN_TIMEOUT, WaitLimit};

const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
/// What the driver asks for when it connects. Behind a pooler, `RESET ALL` gives the server's defaults instead. A pooler
/// keeps these three apart for each of its clients.
const DRIVER_SETTINGS: &str =
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO, MDY'; SET client_encoding = 'UTF8'";

pub(super) struct Statements {
    pub begin_read_committed: SqlStr,
    pub begin_as_configured: SqlStr,
    /// Keeps a handler's work, and clears its settings.
    pub reset: SqlStr,
    /// Does the same, and sets up the savepoint of the next handler in a shared turn.
    pub reset_for_next: SqlStr,
    pub load_unlocked: SqlStr,
    pub load: SqlStr,
    pub load_if_free: SqlStr,
    pub write: SqlStr,
    pub delete: SqlStr,
    pub mark: SqlStr,
    pub now: SqlStr,
    /// Fails soon if Pavane's tables cannot be read.
    pub probe_tables: SqlStr,
}

pub(crate) fn search_path(schema: &str) -> String {
    format!("{schema}, public")
}

pub(super) fn lock_timeout(limit: Duration) -> String {
    format!("SET LOCAL lock_timeout = {}", limit.as_millis())
}

pub(super) fn limits(waits: WaitLimit) -> String {
    let brief = format!(
        "SET LOCAL statement_timeout = {}; ",
        SHARED_TURN_LIMIT.as_millis()
    );
    match waits {
        WaitLimit::Unlimited => String::new(),
        WaitLimit::Brief => brief,
        WaitLimit::NoWait => brief + "SET LOCAL lock_timeout = 1; ",
    }
}

impl Statements {
    /// `schema` is quoted. `is_own` says that Pavane made the pool, and so sets the search path.
    pub fn new(schema: &str, is_own: bool, pooling: Pooling) -> Self {
        let record = format!("{schema}.pavane_record");
        let log = format!("{schema}.pavane_log");
        let insert = |first: u8| {
            let [key, version, due, value] = [0, 1, 2, 3].map(|column| first + column);
            format!(
                "INSERT INTO {record} SELECT * FROM unnest(${key}::bytea[], ${version}::int8[], ${due}::int8[], ${value}::bytea[])"
            )
        };
        // The timeout frees the locks of a replica that froze.
        let mut settings = format!(
            "SET LOCAL idle_in_transaction_session_timeout = {}; {}",
            STALLED_TURN_TIMEOUT.as_millis(),
            lock_timeout(LOCK_TIMEOUT)
        );
        let path = search_path(schema);
        if is_own {
            settings += &format!("; SET LOCAL search_path = {path}");
        }
        // Users who borrow the pool count on the connection's own path, where it can have one.
        let lasting_path = if pooling == Pooling::Session {
            format!("SET search_path = {path}; ")
        } else {
            String::new()
        };
        let reset = format!(
            "{RELEASE}; RESET ALL; RESET ROLE; {lasting_path}{DRIVER_SETTINGS}; {settings}"
        );
        // The clock, the last row, the row nearest to the witness in `$3`, and the epoch. A restore into a running
        // server makes the table that `$2` names anew, which changes the epoch as a restart does.
        let state = format!(
            "{NOW}, (SELECT coalesce(max(id), 0) FROM {log}), (SELECT coalesce(max(id), 0) FROM {log} WHERE id <= $3), \
             (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint + pg_relation_filenode($2::text::regclass)::bigint"
        );
        let columns = "array_agg(key), array_agg(version), array_agg(due), array_agg(value)";
        // The clock is read once the locks are held, so a row's id is above those of the rows that it waited for.
        let load = |skip_locked: &str, is_locked: &str| {
            statement(format!(
                "WITH locked AS (SELECT one.* FROM unnest($1::bytea[]) wanted, \
                   LATERAL (SELECT * FROM {record} WHERE key = wanted FOR UPDATE {skip_locked}) one), \
                 others AS (SELECT {is_locked} AS have_lock), \
                 reserved AS (INSERT INTO {record} SELECT wanted, 0, NULL, '' FROM unnest($4::bytea[]) wanted, others \
                   WHERE NOT have_lock AND wanted NOT IN (SELECT key FROM locked) ON CONFLICT DO NOTHING RETURNING key) \
                 SELECT found.*, held.*, have_lock, {state} \
                 FROM (SELECT {columns} FROM locked) found, (SELECT array_agg(key) FROM reserved) held, others"
            ))
        };
        // `NOWAIT` would tell the same by an error, which the server logs.
        let any_was_skipped = format!(
            "EXISTS (SELECT FROM unnest($1::bytea[]) wanted, LATERAL (SELECT FROM {record} WHERE key = wanted LIMIT 1) one \
               WHERE wanted NOT IN (SELECT key FROM locked))"
        );
        Self {
            begin_read_committed: statement(format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; {settings}"
            )),
            begin_as_configured: statement(format!("BEGIN; {settings}")),
            reset_for_next: statement(format!("{reset}; {}{SAVEPOINT}", limits(WaitLimit::NoWait))),
            reset: statement(reset),
            load_unlocked: statement(format!(
                "SELECT found.*, NULL::bytea[], false, {state} FROM (SELECT {columns} FROM {record} WHERE key = ANY ($1)) found"
            )),
            load: load("", "false"),
            load_if_free: load("SKIP LOCKED", &any_was_skipped),
            // It counts the new rows, since a duplicate key is an everyday conflict that the server need not log. Anyone
            // may have turned syncing off by now: the server's owner, a handler, or the caller whose transaction it is.
            write: statement(format!(
                "WITH inserted AS ({} ON CONFLICT DO NOTHING RETURNING 1), updated AS ({} ON CONFLICT (key) \
                   DO UPDATE SET version = excluded.version, due = excluded.due, value = excluded.value), \
                 logged AS (INSERT INTO {log} SELECT id, {UNSENT}, body FROM unnest($9::int8[], $10::bytea[]) AS given (id, body) \
                   ON CONFLICT DO NOTHING RETURNING 1) \
                 SELECT (SELECT count(*) FROM inserted) + (SELECT count(*) FROM logged), \
                   CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END",
                insert(1),
                insert(5)
            )),
            delete: statement(format!("DELETE FROM {record} WHERE key = ANY ($1)")),
            mark: statement(format!(
                "UPDATE {log} SET sent = ($2::int8[])[array_position($1, id)] WHERE id = ANY ($1)"
            )),
            probe_tables: statement(format!(
                "{}; SELECT FROM {record}, {log} LIMIT 0",
                lock_timeout(LOCK_TIMEOUT)
            )),
            now: statement(format!("SELECT {NOW}")),
        }
    }
}
