//! Turns the connection that a turn lends into the type that a SQL handler asks for.

use super::failure::Failure;
use super::outcome::Result;
use crate::store::Sql;

/// A type that a SQL handler can take as its connection.
#[doc(hidden)]
pub trait FromSql<'c>: Sized {
    /// Returns `None` if the connection is to another database.
    fn from_sql(sql: Sql<'c>) -> Option<Self>;

    /// Fails for good if the store has no connection of this type.
    fn take(sql: Option<Sql<'c>>) -> Result<Self> {
        sql.and_then(Self::from_sql)
            .ok_or_else(|| Failure::fatal("the store is not on the handler's database"))
    }
}

impl<'c> FromSql<'c> for Sql<'c> {
    fn from_sql(sql: Sql<'c>) -> Option<Self> {
        Some(sql)
    }
}

impl<'c> FromSql<'c> for &'c mut sqlx::SqliteConnection {
    fn from_sql(sql: Sql<'c>) -> Option<Self> {
        sql.into_sqlite()
    }
}

#[cfg(feature = "postgres")]
impl<'c> FromSql<'c> for &'c mut sqlx::PgConnection {
    fn from_sql(sql: Sql<'c>) -> Option<Self> {
        sql.into_postgres()
    }
}
