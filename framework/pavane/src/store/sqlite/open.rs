//! Opens a SQLite database, and brings Pavane's tables up to date.

use std::time::Duration;

use pavane_protocol::Timestamp;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Connection, Executor, SqliteConnection, SqlitePool};

use super::batch_statements::MAX_WRITTEN;
use super::{checkpoint, settings};
use crate::model::error::{Error, ErrorKind};
use crate::store::sql_error::at_start;
use crate::store::{Location, SqlErrorClass, StoreError, sql};

/// Each entry raises the format by one.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE pavane_record (key BLOB NOT NULL PRIMARY KEY, version INTEGER NOT NULL, due INTEGER, value BLOB NOT NULL);
    CREATE INDEX pavane_record_due ON pavane_record (due) WHERE due IS NOT NULL;
    CREATE TABLE pavane_log (id INTEGER PRIMARY KEY, sent INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX pavane_log_sent ON pavane_log (sent);"];

/// A pool whose commits outlast a power cut. It connects when it is first used.
pub(crate) fn pool(options: SqliteConnectOptions) -> SqlitePool {
    let options = options
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(Duration::from_secs(30))
        .statement_cache_capacity(256)
        .row_buffer_size(2 * MAX_WRITTEN)
        .pragma("fullfsync", "on")
        // A statement of many rows keeps a journal of its own, which would otherwise be a temporary
        // file.
        .pragma("temp_store", "memory")
        // A negative size is in KiB, so this is 16 MiB.
        .pragma("cache_size", "-16384")
        .pragma("wal_autocheckpoint", checkpoint::FALLBACK_PAGES.to_string())
        .pragma("journal_size_limit", "67108864");

    SqlitePoolOptions::new()
        .max_connections(8)
        .test_before_acquire(false)
        .connect_lazy_with(options)
}

/// Checks the pool's settings, migrates the tables, and returns where the store is.
pub(super) async fn prepare(pool: &SqlitePool) -> Result<Location, Error> {
    let mut connection = pool.acquire().await.map_err(at_start)?;
    let file = settings::check(&mut connection).await?;

    let format = match migrate(&mut connection).await {
        Ok(format) => format,
        // The file's tables are not those that its format number stands for.
        Err(error) if SqlErrorClass::of(&error) == SqlErrorClass::Refused => {
            return Err(StoreError::Corrupt(error.into()).into());
        }
        Err(error) => return Err(at_start(error)),
    };
    sql::check_format(format, MIGRATIONS.len())?;

    location(file)
}

/// Returns the format that the tables had before.
async fn migrate(connection: &mut SqliteConnection) -> sqlx::Result<usize> {
    connection.execute("PRAGMA journal_mode = WAL").await?;

    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    transaction
        .execute("CREATE TABLE IF NOT EXISTS pavane_format (version INTEGER PRIMARY KEY)")
        .await?;
    let found: u32 = sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM pavane_format")
        .fetch_one(&mut *transaction)
        .await?;

    for (version, migration) in (1..).zip(MIGRATIONS).skip(found as usize) {
        transaction.execute(migration).await?;
        sqlx::query("INSERT INTO pavane_format VALUES (?)")
            .bind(version)
            .execute(&mut *transaction)
            .await?;
    }
    transaction.commit().await?;
    Ok(found as usize)
}

/// The fingerprint is the file's inode and the time of its creation. So a file that is moved keeps
/// its fingerprint, and a copy has another.
fn location(path: String) -> Result<Location, Error> {
    let file = std::fs::metadata(&path).map_err(|error| {
        Error::new(ErrorKind::StoreUnavailable, format!("{path}: {error}")).with_source(error)
    })?;

    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(&file);
    #[cfg(not(unix))]
    let inode = 0;
    let created = file.created().map(Timestamp::from).unwrap_or_default();

    Ok(Location {
        address: path,
        fingerprint: format!("{inode}@{}", created.micros()),
    })
}
