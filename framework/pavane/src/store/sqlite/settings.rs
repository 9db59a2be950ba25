//! Refuses a SQLite pool that could lose a commit.

use sqlx::{Decode, Sqlite, SqliteConnection, Type};

use crate::model::error::{Error, ErrorKind};
use crate::store::sql_error::at_start;

/// Before this version, a checkpoint from a second connection can corrupt a database in WAL mode.
const OLDEST_VERSION: [u32; 3] = [3, 51, 3];
/// The value of `PRAGMA synchronous` that stands for FULL.
const FULL: i64 = 2;
/// On Apple's systems, a plain `fsync` leaves the data in the drive's cache. Elsewhere `fullfsync`
/// does nothing.
const NEEDS_FULLFSYNC: bool = cfg!(target_vendor = "apple");

#[derive(Clone)]
struct Settings {
    version: String,
    /// Empty for a database that is in memory or temporary.
    file: String,
    journal_mode: String,
    synchronous: i64,
    fullfsync: bool,
    encoding: String,
}

/// Checks a connection's settings, and returns the path of its database.
pub(super) async fn check(connection: &mut SqliteConnection) -> Result<String, Error> {
    let settings = Settings::read(connection).await.map_err(at_start)?;
    match settings.check(NEEDS_FULLFSYNC) {
        Ok(()) => Ok(settings.file),
        Err(problem) => Err(Error::new(ErrorKind::UnsuitableServer, problem)),
    }
}

async fn ask<T>(connection: &mut SqliteConnection, query: &'static str) -> sqlx::Result<T>
where
    T: for<'r> Decode<'r, Sqlite> + Type<Sqlite> + Send + Unpin,
{
    sqlx::query_scalar(query).fetch_one(connection).await
}

impl Settings {
    async fn read(connection: &mut SqliteConnection) -> sqlx::Result<Self> {
        let main_file = "SELECT file FROM pragma_database_list WHERE name = 'main'";
        Ok(Self {
            version: ask(connection, "SELECT sqlite_version()").await?,
            file: ask(connection, main_file).await?,
            journal_mode: ask(connection, "PRAGMA journal_mode").await?,
            synchronous: ask(connection, "PRAGMA synchronous").await?,
            fullfsync: ask(connection, "PRAGMA fullfsync").await?,
            encoding: ask(connection, "PRAGMA encoding").await?,
        })
    }

    /// Says what is wrong, and how to mend it.
    fn check(&self, needs_fullfsync: bool) -> Result<(), String> {
        let version: Vec<u32> = self
            .version
            .split('.')
            .map_while(|number| number.parse().ok())
            .collect();
        if version.as_slice() < OLDEST_VERSION.as_slice() {
            return Err(format!(
                "SQLite {} can corrupt its database, and Pavane needs 3.51.3 or later: \
                 build with the SQLite that `libsqlite3-sys` bundles, or update the system's",
                self.version
            ));
        }
        if self.file.is_empty() || self.journal_mode == "memory" {
            return Err(
                "the SQLite database or its journal is in memory or temporary, so a crash would \
                 lose it: give the pool a file, in WAL mode"
                    .into(),
            );
        }
        if self.synchronous < FULL {
            return Err(
                "the SQLite pool must have `synchronous` at FULL, or a commit can be lost".into(),
            );
        }
        if needs_fullfsync && !self.fullfsync {
            return Err(
                "the SQLite pool must have `fullfsync` on, or a power cut can lose a commit: \
                 add `.pragma(\"fullfsync\", \"on\")` to its options"
                    .into(),
            );
        }
        if self.encoding != "UTF-8" {
            return Err("the SQLite database must have the encoding UTF-8".into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sqlx::sqlite::SqliteConnectOptions;
    use sqlx::{Connection, SqlitePool};

    use super::*;
    use crate::store::sqlite::SqliteStore;

    async fn of_a_file(options: SqliteConnectOptions) -> Settings {
        let folder = tempfile::tempdir().unwrap();
        let options = options
            .filename(folder.path().join("store.db"))
            .create_if_missing(true);
        Settings::read(&mut SqliteConnection::connect_with(&options).await.unwrap())
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn a_pool_without_a_lasting_file_is_refused() {
        for url in [
            "sqlite::memory:",
            "sqlite:",
            "sqlite:shared?mode=memory",
            "sqlite:/shared?vfs=memdb",
        ] {
            let pool = SqlitePool::connect(url).await.unwrap();
            let error = SqliteStore::open(pool)
                .await
                .err()
                .unwrap_or_else(|| panic!("{url} was accepted"));
            assert!(
                error.to_string().contains("in memory or temporary"),
                "{url}: {error}"
            );
        }
    }

    #[tokio::test]
    async fn fullfsync_is_required_only_where_it_matters() {
        let without = of_a_file(SqliteConnectOptions::new()).await;
        assert_eq!(without.check(false), Ok(()));
        assert!(without.check(true).unwrap_err().contains("fullfsync"));
        assert_eq!(
            of_a_file(SqliteConnectOptions::new().pragma("fullfsync", "on"))
                .await
                .check(true),
            Ok(())
        );
    }

    #[tokio::test]
    async fn a_version_that_a_checkpoint_can_corrupt_is_refused() {
        let bundled = of_a_file(SqliteConnectOptions::new()).await;
        for (version, is_accepted) in [
            ("3.9.2", false),
            ("3.51.2", false),
            ("3.51.3", true),
            ("3.100.0", true),
        ] {
            let settings = Settings {
                version: version.into(),
                ..bundled.clone()
            };
            assert_eq!(settings.check(false).is_ok(), is_accepted, "{version}");
        }
    }
}
