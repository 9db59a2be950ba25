//! Pavane's tables on PostgreSQL, and their migrations.

use sqlx::{Connection, Executor, PgConnection};

use crate::model::error::{Error, ErrorKind};
use crate::store::sql::statement;

/// Each entry raises the format by one. `{}` stands for the schema.
const MIGRATIONS: [&str; 1] = ["\
CREATE TABLE {}.pavane_record (key bytea PRIMARY KEY, version bigint NOT NULL, due bigint, value bytea NOT NULL) WITH (fillfactor = 80);
CREATE INDEX pavane_record_due ON {}.pavane_record (due) WHERE due IS NOT NULL;
CREATE TABLE {}.pavane_log (id bigint PRIMARY KEY, sent bigint NOT NULL, body bytea NOT NULL);
CREATE INDEX pavane_log_sent ON {}.pavane_log (sent, id);
ALTER TABLE {}.pavane_log ALTER body SET STORAGE EXTERNAL;"];

pub(super) const LATEST_FORMAT: usize = MIGRATIONS.len();
/// PostgreSQL cuts a longer name short.
const MAX_NAME_BYTES: usize = 63;

/// A schema's name as it is written in SQL.
pub(crate) fn quoted(schema_name: &str) -> Result<String, Error> {
    if !(1..=MAX_NAME_BYTES).contains(&schema_name.len()) || schema_name.contains('\0') {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            format!(
                "PAVANE_SCHEMA is {schema_name:?}, and must be 1 to {MAX_NAME_BYTES} bytes of text"
            ),
        ));
    }
    Ok(format!("\"{}\"", schema_name.replace('"', "\"\"")))
}

/// The `search_path` under which users' SQL runs. `schema` must be quoted.
pub(crate) fn search_path(schema: &str) -> String {
    format!("{schema}, public")
}

/// The SQL that brings Pavane's tables in `schema` from format `from` (0 for none) to this
/// release's.
///
/// A service whose tables are up to date runs no DDL, so its database user needs no right to.
///
/// It fails with [`ErrorKind::InvalidSetting`] if `schema` is not a possible name for a schema.
pub fn migration_sql(schema: &str, from: usize) -> Result<String, Error> {
    let schema = quoted(schema)?;
    let script = script(&schema, from);
    Ok(format!("CREATE SCHEMA IF NOT EXISTS {schema};\n{script}"))
}

/// The migrations after format `from`, each followed by a statement that records it.
fn script(schema: &str, from: usize) -> String {
    let mut script = String::new();
    if from == 0 {
        script += "CREATE TABLE {}.pavane_format (version integer PRIMARY KEY);\n";
    }
    for (version, migration) in (1..).zip(MIGRATIONS).skip(from) {
        script += &format!("{migration}\nINSERT INTO {{}}.pavane_format VALUES ({version});\n");
    }
    script.replace("{}", schema)
}

/// Brings the tables up to date, and returns the format that they had before. `schema` is the
/// quoted form of `schema_name`.
pub(super) async fn migrate(
    connection: &mut PgConnection,
    schema_name: &str,
    schema: &str,
) -> sqlx::Result<usize> {
    let mut transaction = connection
        .begin_with("BEGIN ISOLATION LEVEL READ COMMITTED")
        .await?;
    // The lock makes replicas that start together take turns.
    sqlx::query("SELECT pg_advisory_xact_lock(hashtext('pavane'), hashtext($1))")
        .bind(schema_name)
        .execute(&mut *transaction)
        .await?;

    // `IF NOT EXISTS` would need the right to run DDL, even where there is nothing to create.
    let exists = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1), \
                    EXISTS (SELECT FROM pg_tables \
                      WHERE schemaname = $1 AND tablename = 'pavane_format')";
    let (has_schema, has_tables): (bool, bool) = sqlx::query_as(exists)
        .bind(schema_name)
        .fetch_one(&mut *transaction)
        .await?;
    if !has_schema {
        let create = statement(format!("CREATE SCHEMA {schema}"));
        transaction.execute(create).await?;
    }

    let found = if has_tables {
        read_format(&mut transaction, schema).await?
    } else {
        0
    };
    if found < LATEST_FORMAT {
        let migrations = statement(script(schema, found));
        transaction.execute(migrations).await?;
    }
    transaction.commit().await?;
    Ok(found)
}

async fn read_format(connection: &mut PgConnection, schema: &str) -> sqlx::Result<usize> {
    let query = statement(format!("SELECT max(version) FROM {schema}.pavane_format"));
    let format: i32 = sqlx::query_scalar(query).fetch_one(connection).await?;
    Ok(format as usize)
}
