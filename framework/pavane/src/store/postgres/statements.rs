//! The text of the statements that only PostgreSQL has.

use std::time::Duration;

use sqlx::SqlStr;

use super::PoolOwner;
use super::pooler::Pooling;
use super::schema::search_path;
use crate::store::sql::{RELEASE, SAVEPOINT, UNSENT, statement};
use crate::store::{LOCK_TIMEOUT, SHARED_TURN_LIMIT, STALLED_TURN_TIMEOUT, WaitLimit};

/// The server's clock, in microseconds.
const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
/// What the driver asks for when it connects. Behind a pooler, `RESET ALL` gives the server's
/// defaults instead, so these are set again. A pooler keeps them apart for each of its clients.
const DRIVER_SETTINGS: &str =
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO, MDY'; SET client_encoding = 'UTF8'";
/// Turns records into the first four columns of a load's answer.
const RECORD_ARRAYS: &str = "array_agg(key), array_agg(version), array_agg(due), array_agg(value)";

pub(super) struct Statements {
    pub begin_read_committed: SqlStr,
    pub begin_as_configured: SqlStr,
    /// Keeps a handler's work, and clears the settings that it made.
    pub release_and_reset: SqlStr,
    /// Does the same, and sets up the savepoint of the next handler in a shared turn.
    pub release_for_next: SqlStr,
    /// The three loads take the keys, the name of the format table, and the witness. Those that
    /// lock also take the keys to reserve. `load.rs` lists the columns of their answer.
    pub load_unlocked: SqlStr,
    pub load: SqlStr,
    pub load_if_free: SqlStr,
    pub write: SqlStr,
    pub delete: SqlStr,
    pub mark_sent: SqlStr,
    pub now: SqlStr,
    /// Fails soon if Pavane's tables cannot be read.
    pub check_tables: SqlStr,
}

impl Statements {
    /// `schema` must be quoted.
    pub fn new(schema: &str, pool_owner: PoolOwner, pooling: Pooling) -> Self {
        let tables = Tables {
            records: format!("{schema}.pavane_record"),
            outbox: format!("{schema}.pavane_log"),
        };
        let Tables { records, outbox } = &tables;
        let settings = turn_settings(schema, pool_owner);
        let reset = format!("{RELEASE}; {}; {settings}", reset_session(schema, pooling));

        Self {
            begin_read_committed: statement(format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; {settings}"
            )),
            begin_as_configured: statement(format!("BEGIN; {settings}")),
            release_for_next: statement(format!(
                "{reset}; {}{SAVEPOINT}",
                set_wait_limit(WaitLimit::NoWait)
            )),
            release_and_reset: statement(reset),
            load_unlocked: statement(tables.load_unlocked()),
            load: statement(tables.load("FOR UPDATE", "false")),
            // `NOWAIT` would tell of a lock by an error, which the server logs.
            load_if_free: statement(tables.load("FOR UPDATE SKIP LOCKED", &tables.any_skipped())),
            write: statement(tables.write()),
            delete: statement(format!("DELETE FROM {records} WHERE key = ANY ($1)")),
            mark_sent: statement(format!(
                "UPDATE {outbox} SET sent = ($2::int8[])[array_position($1, id)] \
                 WHERE id = ANY ($1)"
            )),
            now: statement(format!("SELECT {NOW}")),
            check_tables: statement(format!(
                "{}; SELECT FROM {records}, {outbox} LIMIT 0",
                set_lock_timeout(LOCK_TIMEOUT)
            )),
        }
    }
}

pub(super) fn set_lock_timeout(limit: Duration) -> String {
    format!("SET LOCAL lock_timeout = {}", limit.as_millis())
}

/// Each statement in the result ends with a semicolon, so another can follow at once.
pub(super) fn set_wait_limit(limit: WaitLimit) -> String {
    let brief = format!(
        "SET LOCAL statement_timeout = {}; ",
        SHARED_TURN_LIMIT.as_millis()
    );
    match limit {
        WaitLimit::Unlimited => String::new(),
        WaitLimit::Brief => brief,
        WaitLimit::NoWait => brief + "SET LOCAL lock_timeout = 1; ",
    }
}

/// The settings that each of Pavane's transactions begins with.
fn turn_settings(schema: &str, pool_owner: PoolOwner) -> String {
    // The idle timeout frees the locks of a replica that has frozen.
    let mut settings = format!(
        "SET LOCAL idle_in_transaction_session_timeout = {}; {}",
        STALLED_TURN_TIMEOUT.as_millis(),
        set_lock_timeout(LOCK_TIMEOUT)
    );
    if pool_owner == PoolOwner::Pavane {
        settings += &format!("; SET LOCAL search_path = {}", search_path(schema));
    }
    settings
}

/// Puts a connection's settings back to what they were when it was opened.
fn reset_session(schema: &str, pooling: Pooling) -> String {
    let mut reset = "RESET ALL; RESET ROLE; ".to_owned();
    // Users who borrow the pool count on the connection's own path, where it can have one.
    if pooling == Pooling::Session {
        reset += &format!("SET search_path = {}; ", search_path(schema));
    }
    reset + DRIVER_SETTINGS
}

/// The qualified names of Pavane's tables.
struct Tables {
    records: String,
    outbox: String,
}

impl Tables {
    /// The last four columns of a load's answer: the clock, the last outbox row, the row nearest to
    /// the witness in `$3`, and the epoch.
    ///
    /// The epoch is the time when the server started, plus the file number of the table that `$2`
    /// names. A restore into a running server makes that table anew, so it changes the epoch as a
    /// restart does.
    fn store_state(&self) -> String {
        let outbox = &self.outbox;
        format!(
            "{NOW}, \
             (SELECT coalesce(max(id), 0) FROM {outbox}), \
             (SELECT coalesce(max(id), 0) FROM {outbox} WHERE id <= $3), \
             (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint \
               + pg_relation_filenode($2::text::regclass)::bigint"
        )
    }

    fn load_unlocked(&self) -> String {
        let records = &self.records;
        let state = self.store_state();
        format!(
            "SELECT found.*, NULL::bytea[], false, {state} \
             FROM (SELECT {RECORD_ARRAYS} FROM {records} WHERE key = ANY ($1)) found"
        )
    }

    /// Locks the records in the order of `$1`, and reserves the absent keys of `$4`. If the
    /// condition `met_lock` holds, it reserves nothing.
    ///
    /// The clock is read once the locks are held. So the id of the turn's outbox row is above the
    /// ids of the turns that it waited for.
    fn load(&self, locking_clause: &str, met_lock: &str) -> String {
        let records = &self.records;
        let state = self.store_state();
        format!(
            "WITH locked AS (\
               SELECT one.* FROM unnest($1::bytea[]) wanted, \
               LATERAL (SELECT * FROM {records} WHERE key = wanted {locking_clause}) one), \
             others AS (SELECT {met_lock} AS have_lock), \
             reserved AS (\
               INSERT INTO {records} SELECT wanted, 0, NULL, '' \
               FROM unnest($4::bytea[]) wanted, others \
               WHERE NOT have_lock AND wanted NOT IN (SELECT key FROM locked) \
               ON CONFLICT DO NOTHING RETURNING key) \
             SELECT found.*, held.*, have_lock, {state} \
             FROM (SELECT {RECORD_ARRAYS} FROM locked) found, \
               (SELECT array_agg(key) FROM reserved) held, others"
        )
    }

    /// A condition for [`Self::load`]: one of the records exists, and was not locked by the load.
    fn any_skipped(&self) -> String {
        let records = &self.records;
        format!(
            "EXISTS (SELECT FROM unnest($1::bytea[]) wanted, \
               LATERAL (SELECT FROM {records} WHERE key = wanted LIMIT 1) one \
               WHERE wanted NOT IN (SELECT key FROM locked))"
        )
    }

    /// Inserts the records in `$1` to `$4`, updates those in `$5` to `$8`, and appends the outbox
    /// rows in `$9` and `$10`.
    ///
    /// It answers with the number of new records and rows. A duplicate key is an everyday conflict,
    /// and counting finds it without an error that the server would log.
    ///
    /// It also makes sure that the commit is synced. Anyone may have turned that off by now: the
    /// server's owner, a handler, or the caller whose transaction this is.
    fn write(&self) -> String {
        let Self { records, outbox } = self;
        format!(
            "WITH inserted AS (\
               INSERT INTO {records} \
               SELECT * FROM unnest($1::bytea[], $2::int8[], $3::int8[], $4::bytea[]) \
               ON CONFLICT DO NOTHING RETURNING 1), \
             updated AS (\
               INSERT INTO {records} \
               SELECT * FROM unnest($5::bytea[], $6::int8[], $7::int8[], $8::bytea[]) \
               ON CONFLICT (key) DO UPDATE \
               SET version = excluded.version, due = excluded.due, value = excluded.value), \
             logged AS (\
               INSERT INTO {outbox} \
               SELECT id, {UNSENT}, body FROM unnest($9::int8[], $10::bytea[]) AS given (id, body) \
               ON CONFLICT DO NOTHING RETURNING 1) \
             SELECT (SELECT count(*) FROM inserted) + (SELECT count(*) FROM logged), \
               CASE WHEN current_setting('synchronous_commit') = 'off' \
                 THEN set_config('synchronous_commit', 'on', true) END"
        )
    }
}
