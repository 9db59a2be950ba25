//! The tracker's tables. Each submodule has the statements on one of them.
//!
//! | Table | A row for each | Module |
//! |---|---|---|
//! | `tracker_run` | run of a saga | [`runs`] |
//! | `tracker_term` | text by which a run can be found | [`runs`] |
//! | `tracker_events` | batch of a run's events | [`events`] |
//! | `tracker_tally` | minute, kind of saga and thing counted | [`tallies`] |
//! | `tracker_parked` | piece of work that is or was parked | [`parked`] |
//! | `tracker_service` | service | [`manifests`] |
//!
//! The tables outlast the stream, so their blobs have a [format](crate::stored) that can grow.

pub mod events;
pub mod manifests;
pub mod parked;
pub mod runs;
pub mod tallies;
pub mod text_list;

use std::sync::LazyLock;

use pavane::Error;
use pavane::admin::PostgresSchema;

use crate::db::Dialect;

/// The SQL that creates the tables if they are missing. The tracker runs it at each start.
pub fn set_up_sql(dialect: Dialect) -> &'static str {
    static SQLITE: LazyLock<String> = LazyLock::new(|| create_tables(Dialect::Sqlite, ""));
    // Even `IF NOT EXISTS` needs the right to create a table, which the tracker's role may lack.
    static POSTGRES: LazyLock<String> = LazyLock::new(|| {
        let is_missing = "to_regclass(format('%I.tracker_service', current_schema())) IS NULL";
        let create = create_tables(Dialect::Postgres, "");
        format!("DO $$ BEGIN IF {is_missing} THEN {create} END IF; END $$")
    });
    match dialect {
        Dialect::Sqlite => &SQLITE,
        Dialect::Postgres => &POSTGRES,
    }
}

/// The SQL that creates the tracker's own tables in a PostgreSQL schema.
///
/// It fails if PostgreSQL cannot have a schema of that name.
pub fn migration_sql(schema: &str) -> Result<String, Error> {
    let prefix = format!("{}.", PostgresSchema::new(schema)?.quoted());
    Ok(create_tables(Dialect::Postgres, &prefix) + "\n")
}

/// `prefix` goes before each table's name.
fn create_tables(dialect: Dialect, prefix: &str) -> String {
    let (bytes, without_rowid) = match dialect {
        Dialect::Sqlite => ("blob", " WITHOUT ROWID"),
        Dialect::Postgres => ("bytea", ""),
    };
    format!(
        "\
CREATE TABLE IF NOT EXISTS {prefix}tracker_run (
    run {bytes} PRIMARY KEY, kind text NOT NULL, status text NOT NULL, ended bigint NOT NULL,
    waiting {bytes} NOT NULL, terms {bytes} NOT NULL, track {bytes} NOT NULL){without_rowid};
CREATE INDEX IF NOT EXISTS tracker_run_status ON {prefix}tracker_run (kind, status, run);
CREATE TABLE IF NOT EXISTS {prefix}tracker_events (
    run {bytes}, event {bytes}, events {bytes} NOT NULL, PRIMARY KEY (run, event));
CREATE TABLE IF NOT EXISTS {prefix}tracker_term (
    term {bytes}, run {bytes}, PRIMARY KEY (term, run)){without_rowid};
CREATE TABLE IF NOT EXISTS {prefix}tracker_tally (
    minute bigint, kind text, name text, count bigint NOT NULL, micros bigint NOT NULL,
    PRIMARY KEY (minute, kind, name)){without_rowid};
CREATE TABLE IF NOT EXISTS {prefix}tracker_parked (
    id {bytes} PRIMARY KEY, is_open bigint NOT NULL, item {bytes} NOT NULL);
CREATE INDEX IF NOT EXISTS tracker_parked_open ON {prefix}tracker_parked (is_open, id);
CREATE TABLE IF NOT EXISTS {prefix}tracker_service (
    name {bytes} PRIMARY KEY, time bigint NOT NULL, manifest {bytes} NOT NULL);"
    )
}
