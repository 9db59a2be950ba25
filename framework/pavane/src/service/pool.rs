//! Finds a service's database, and opens its store there.

use std::sync::Arc;

use sqlx::sqlite::SqliteConnectOptions;

use crate::ErrorKind;
use crate::config::empty_setting;
use crate::handler::registry::Registry;
use crate::store::Store;
use crate::store::sqlite::{self, SqliteStore};
use crate::{Config, Error};

/// How many connections a service takes on PostgreSQL, unless that is set. Three replicas of eight services then fit the
/// 100 that a server allows by default.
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
    /// A pool on the database and schema that a service of this name uses. It connects when first used.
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

    /// The pool that a service whose store has this one lends to the user's code. On PostgreSQL it is
    /// another, or a few slow queries would keep claims and the lease from being renewed.
    pub(super) fn for_users_beside(&self, service: &str, config: &Config) -> Result<Self, Error> {
        if matches!(self, Self::Sqlite(_)) {
            return Ok(self.clone());
        }
        Self::for_service(service, config)
    }

    #[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
    fn of_size(service: &str, config: &Config, default_size: u32) -> Result<Self, Error> {
        // The URL may hold a password, so no message quotes it.
        let garbled = |_| {
            Error::new(
                ErrorKind::InvalidSetting,
                "DATABASE_URL cannot be read as a database's URL",
            )
        };
        let url = config.database_url.as_deref().unwrap_or_default().trim();
        match url
            .split(':')
            .next()
            .unwrap_or_default()
            .to_lowercase()
            .as_str()
        {
            "" if config.database_url.is_none() => {
                let folder = config.data.join(service);
                let unusable = |error| {
                    Error::new(
                        ErrorKind::InvalidSetting,
                        format!("PAVANE_DATA: {} cannot be made: {error}", folder.display()),
                    )
                };
                std::fs::create_dir_all(&folder).map_err(unusable)?;
                Ok(Self::Sqlite(sqlite::pool(
                    SqliteConnectOptions::new().filename(folder.join("store.db")),
                )))
            }
            "" if url.is_empty() => Err(empty_setting("DATABASE_URL")),
            "sqlite"
                if url.contains("memory")
                    && (url.contains(":memory:") || url.contains("mode=memory")) =>
            {
                Err(Error::new(
                    ErrorKind::InvalidSetting,
                    "DATABASE_URL names a database in memory, which a restart would lose",
                ))
            }
            "sqlite" => Ok(Self::Sqlite(sqlite::pool(url.parse().map_err(garbled)?))),
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                let schema = config.schema.as_deref().unwrap_or(service);
                let size = config.database_connections.unwrap_or(default_size);
                crate::store::postgres::pool(url, schema, size).map(Self::Postgres)
            }
            #[cfg(not(feature = "postgres"))]
            "postgres" | "postgresql" => Err(Error::new(
                ErrorKind::InvalidSetting,
                "DATABASE_URL is for PostgreSQL: turn on pavane's `postgres` feature",
            )),
            _ => Err(Error::new(
                ErrorKind::InvalidSetting,
                "DATABASE_URL must start with postgres:// or sqlite:",
            )),
        }
    }

    /// `is_own` says that Pavane made it, so that its connections have no settings of the user's.
    #[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
    pub(crate) async fn open(
        &self,
        service: &str,
        config: &Config,
        is_own: bool,
    ) -> Result<Arc<dyn Store>, Error> {
        Ok(match self.clone() {
            Self::Sqlite(pool) => Arc::new(SqliteStore::open(pool).await?),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => {
                let schema = config.schema.as_deref().unwrap_or(service);
                let own_url = config
                    .database_url
                    .as_deref()
                    .filter(|_| is_own)
                    .map(str::trim);
                Arc::new(crate::store::postgres::PostgresStore::open(pool, schema, own_url).await?)
            }
        })
    }
}
