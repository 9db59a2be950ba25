//! Finds a service's database, and opens its store there.

use std::path::Path;
use std::sync::Arc;

use sqlx::sqlite::SqliteConnectOptions;

use crate::ErrorKind;
use crate::config::empty_setting;
use crate::handler::registry::Registry;
use crate::store::Store;
#[cfg(feature = "postgres")]
use crate::store::postgres;
use crate::store::sqlite::{self, SqliteStore};
use crate::{Config, Error};

/// How many connections a service takes on PostgreSQL, unless that is set. Three replicas of eight
/// services then fit the 100 that a server allows by default.
const CONNECTIONS: u32 = 4;
/// The same for a service whose users' SQL runs side by side.
const CONNECTIONS_WITH_SQL: u32 = 12;
/// The same for a pool that serves the user's own queries.
const CONNECTIONS_FOR_USERS: u32 = 16;

/// A pool of connections to a service's database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Pool {
    /// SQLite.
    Sqlite(sqlx::SqlitePool),
    /// PostgreSQL.
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgPool),
}

impl From<sqlx::SqlitePool> for Pool {
    fn from(pool: sqlx::SqlitePool) -> Self {
        Self::Sqlite(pool)
    }
}

#[cfg(feature = "postgres")]
impl From<sqlx::PgPool> for Pool {
    fn from(pool: sqlx::PgPool) -> Self {
        Self::Postgres(pool)
    }
}

impl Pool {
    /// A pool on the database and schema that a service of this name uses. It connects when first
    /// used.
    pub fn for_service(service: &str, config: &Config) -> Result<Self, Error> {
        Self::of_size(service, config, CONNECTIONS_FOR_USERS)
    }

    /// The pool that a service makes for its store, if it is given none.
    pub(super) fn for_store(
        service: &str,
        config: &Config,
        registry: &Registry,
    ) -> Result<Self, Error> {
        let sql_views = registry.views.values().filter(|view| view.runs_sql());
        let size = if registry.runs_sql() || sql_views.count() > 1 {
            CONNECTIONS_WITH_SQL
        } else {
            CONNECTIONS
        };
        Self::of_size(service, config, size)
    }

    /// The pool that a service whose store has this one lends to the user's code. On PostgreSQL it
    /// is another, or a few slow queries would keep claims and the lease from being renewed.
    pub(super) fn for_users_beside(&self, service: &str, config: &Config) -> Result<Self, Error> {
        if matches!(self, Self::Sqlite(_)) {
            return Ok(self.clone());
        }
        Self::for_service(service, config)
    }

    /// `default_size` is the number of connections on PostgreSQL, unless a setting gives another.
    fn of_size(service: &str, config: &Config, default_size: u32) -> Result<Self, Error> {
        let Some(url) = &config.database_url else {
            return sqlite_in_folder(&config.data.join(service));
        };
        let url = url.trim();
        if url.is_empty() {
            return Err(empty_setting("DATABASE_URL"));
        }

        let scheme = url.split(':').next().unwrap_or_default().to_lowercase();
        match scheme.as_str() {
            "sqlite" => sqlite_at_url(url),
            "postgres" | "postgresql" => {
                let size = config.database_connections.unwrap_or(default_size);
                postgres_at_url(url, schema(service, config), size)
            }
            _ => Err(bad_url("must start with postgres:// or sqlite:")),
        }
    }

    /// Opens the service's store. `is_own` says that Pavane made the pool, so that its connections
    /// have no settings of the user's.
    #[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
    pub(crate) async fn open(
        &self,
        service: &str,
        config: &Config,
        is_own: bool,
    ) -> Result<Arc<dyn Store>, Error> {
        match self.clone() {
            Self::Sqlite(pool) => Ok(Arc::new(SqliteStore::open(pool).await?)),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => {
                let own_url = match &config.database_url {
                    Some(url) if is_own => Some(url.trim()),
                    _ => None,
                };
                let store =
                    postgres::PostgresStore::open(pool, schema(service, config), own_url).await?;
                Ok(Arc::new(store))
            }
        }
    }
}

/// The PostgreSQL schema of a service's store.
fn schema<'a>(service: &'a str, config: &'a Config) -> &'a str {
    config.schema.as_deref().unwrap_or(service)
}

fn sqlite_in_folder(folder: &Path) -> Result<Pool, Error> {
    if let Err(error) = std::fs::create_dir_all(folder) {
        let message = format!("PAVANE_DATA: {} cannot be made: {error}", folder.display());
        return Err(Error::new(ErrorKind::InvalidSetting, message).with_source(error));
    }
    let options = SqliteConnectOptions::new().filename(folder.join("store.db"));
    Ok(Pool::Sqlite(sqlite::pool(options)))
}

fn sqlite_at_url(url: &str) -> Result<Pool, Error> {
    if url.contains(":memory:") || url.contains("mode=memory") {
        return Err(bad_url(
            "names a database in memory, which a restart would lose",
        ));
    }
    match url.parse() {
        Ok(options) => Ok(Pool::Sqlite(sqlite::pool(options))),
        Err(_) => Err(bad_url("cannot be read as a database's URL")),
    }
}

#[cfg(feature = "postgres")]
fn postgres_at_url(url: &str, schema: &str, size: u32) -> Result<Pool, Error> {
    Ok(Pool::Postgres(postgres::pool(url, schema, size)?))
}

#[cfg(not(feature = "postgres"))]
fn postgres_at_url(_url: &str, _schema: &str, _size: u32) -> Result<Pool, Error> {
    Err(bad_url(
        "is for PostgreSQL: turn on pavane's `postgres` feature",
    ))
}

/// The URL may hold a password, so neither the message nor a source quotes it.
fn bad_url(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidSetting, format!("DATABASE_URL {problem}"))
}
