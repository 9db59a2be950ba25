//! Pavane's tables on PostgreSQL, and their migrations.

use sqlx::{Connection, Executor, PgConnection};

use crate::Error;
use crate::ErrorKind;
use crate::store::sql::statement;

/// Each entry raises the format by one. `{}` stands for the schema.
pub(super) const MIGRATIONS: [&str; 1] = ["\
CREATE TABLE {}.pavane_record (key bytea PRIMARY KEY, version bigint NOT NULL, due bigint, value bytea NOT NULL) WITH (fillfactor = 80);
CREATE INDEX pavane_record_due ON {}.pavane_record (due) WHERE due IS NOT NULL;
CREATE TABLE {}.pavane_log (id bigint PRIMARY KEY, sent bigint NOT NULL, body bytea NOT NULL);
CREATE INDEX pavane_log_sent ON {}.pavane_log (sent, id);
ALTER TABLE {}.pavane_log ALTER body SET STORAGE EXTERNAL;"];

pub(crate) fn quoted(schema: &str) -> Result<String, Error> {
    if !(1..=63).contains(&schema.len()) || schema.contains('\0') {
        return Err(Error::new(
            ErrorKind::InvalidSetting,
            format!("PAVANE_SCHEMA is {schema:?}, and must be 1 to 63 bytes of text"),
        ));
    }
    Ok(format!("\"{}\"", schema.replace('"', "\"\"")))
}

fn script(schema: &str, found: usize) -> String {
    let steps = (1..).zip(MIGRATIONS).skip(found);
    let steps = steps.map(|(version, step)| {
        format!("{step}\nINSERT INTO {{}}.pavane_format VALUES ({version});\n")
    });
    let table = if found == 0 {
        "CREATE TABLE {}.pavane_format (version integer PRIMARY KEY);\n"
    } else {
        ""
    };
    (table.to_owned() + &steps.collect::<String>()).replace("{}", schema)
}

/// The SQL that brings Pavane's tables in `schema` from format `from` (0 for none) to this release's.
///
/// A service whose tables are up to date runs no DDL, so its database user needs no right to.
pub fn migration_sql(schema: &str, from: usize) -> Result<String, Error> {
    let schema = quoted(schema)?;
    Ok(format!(
        "CREATE SCHEMA IF NOT EXISTS {schema};\n{}",
        script(&schema, from)
    ))
}

pub(super) async fn migrate(
    connection: &mut PgConnection,
    name: &str,
    schema: &str,
) -> sqlx::Result<usize> {
    let mut transaction = connection
        .begin_with("BEGIN ISOLATION LEVEL READ COMMITTED")
        .await?;
    // Replicas that start together take turns.
    sqlx::query("SELECT pg_advisory_xact_lock(hashtext('pavane'), hashtext($1))")
        .bind(name)
        .execute(&mut *transaction)
        .await?;
    let exists = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1), \
                  EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'pavane_format')";
    let (has_schema, has_table): (bool, bool) = sqlx::query_as(exists)
        .bind(name)
        .fetch_one(&mut *transaction)
        .await?;
    if !has_schema {
        transaction
            .execute(statement(format!("CREATE SCHEMA {schema}")))
            .await?;
    }
    let found = sqlx::query_scalar(statement(format!(
        "SELECT max(version) FROM {schema}.pavane_format"
    )));
    let found: i32 = if has_table {
        found.fetch_one(&mut *transaction).await?
    } else {
        0
    };
    if (found as usize) < MIGRATIONS.len() {
        transaction
            .execute(statement(script(schema, found as usize)))
            .await?;
    }
    transaction.commit().await?;
    Ok(found as usize)
}
