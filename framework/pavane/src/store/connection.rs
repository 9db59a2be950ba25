//! The connection that users' SQL runs on.

use sqlx::SqliteConnection;

/// A kind of database: the one that a store is on, or the one that a SQL handler needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Database {
    /// The handler takes [`Sql`], and runs on either.
    Any,
    /// SQLite.
    Sqlite,
    /// PostgreSQL.
    Postgres,
}

/// A connection to the service's database, inside a transaction. A handler that takes one runs on
/// either database.
#[derive(Debug)]
#[non_exhaustive]
pub enum Sql<'c> {
    /// The store is on SQLite.
    Sqlite(&'c mut SqliteConnection),
    /// The store is on PostgreSQL.
    #[cfg(feature = "postgres")]
    Postgres(&'c mut sqlx::PgConnection),
}

impl<'c> Sql<'c> {
    /// Borrows the connection for a shorter time, so that it can be passed to a function and then
    /// used again.
    pub fn reborrow(&mut self) -> Sql<'_> {
        match self {
            Self::Sqlite(connection) => Sql::Sqlite(connection),
            #[cfg(feature = "postgres")]
            Self::Postgres(connection) => Sql::Postgres(connection),
        }
    }

    pub(crate) fn into_sqlite(self) -> Option<&'c mut SqliteConnection> {
        match self {
            Self::Sqlite(connection) => Some(connection),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => None,
        }
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn into_postgres(self) -> Option<&'c mut sqlx::PgConnection> {
        match self {
            Self::Sqlite(_) => None,
            Self::Postgres(connection) => Some(connection),
        }
    }
}

impl<'c> From<&'c mut sqlx::Transaction<'_, sqlx::Sqlite>> for Sql<'c> {
    fn from(transaction: &'c mut sqlx::Transaction<'_, sqlx::Sqlite>) -> Self {
        Self::Sqlite(transaction)
    }
}

#[cfg(feature = "postgres")]
impl<'c> From<&'c mut sqlx::Transaction<'_, sqlx::Postgres>> for Sql<'c> {
    fn from(transaction: &'c mut sqlx::Transaction<'_, sqlx::Postgres>) -> Self {
        Self::Postgres(transaction)
    }
}
