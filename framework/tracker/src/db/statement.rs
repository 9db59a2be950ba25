//! Builds a statement for either database with sqlx's `QueryBuilder`, and runs it.

use std::fmt::Display;

use pavane::protocol::{EventId, RunId};
use pavane::sqlx::{Postgres, QueryBuilder, Sqlite, SqliteExecutor};
use pavane::{Error, Sql};
use uuid::Uuid;

use super::{Database, Db, Dialect, Row, failed, unsupported};
use crate::stored::Stored;

/// A parameter of a statement.
#[derive(Clone, Debug)]
pub enum Value {
    Number(i64),
    Text(String),
    /// Ids, blobs, and all text that comes from users, since PostgreSQL's `text` cannot hold a NUL.
    Bytes(Vec<u8>),
}

impl Value {
    pub fn blob(value: impl Stored) -> Self {
        Self::Bytes(value.encode())
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl From<Uuid> for Value {
    fn from(id: Uuid) -> Self {
        Self::Bytes(id.as_bytes().into())
    }
}

impl From<RunId> for Value {
    fn from(run: RunId) -> Self {
        run.0.into()
    }
}

impl From<EventId> for Value {
    fn from(event: EventId) -> Self {
        event.0.into()
    }
}

/// A statement that is being built. [`Db::statement`] begins one.
///
/// Its SQL can only be `&'static str`, so text from a user can only go in as a parameter.
#[must_use]
pub struct Statement<'a> {
    db: Db<'a>,
    builder: Builder,
}

enum Builder {
    Sqlite(QueryBuilder<Sqlite>),
    Postgres(QueryBuilder<Postgres>),
}

impl<'a> Statement<'a> {
    pub(super) fn new(db: Db<'a>, sql: &'static str) -> Self {
        let builder = match db.dialect() {
            Dialect::Sqlite => Builder::Sqlite(QueryBuilder::new(sql)),
            Dialect::Postgres => Builder::Postgres(QueryBuilder::new(sql)),
        };
        Self { db, builder }
    }

    /// Appends SQL.
    pub fn push(self, sql: &'static str) -> Self {
        self.push_text(sql)
    }

    /// Appends a `LIMIT` that is a constant. It is not a parameter, so that the planner sees it.
    pub fn push_limit(self, limit: i64) -> Self {
        self.push(" LIMIT ").push_text(limit)
    }

    fn push_text(mut self, sql: impl Display) -> Self {
        match &mut self.builder {
            Builder::Sqlite(builder) => {
                builder.push(sql);
            }
            Builder::Postgres(builder) => {
                builder.push(sql);
            }
        }
        self
    }

    /// Appends a parameter.
    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        match &mut self.builder {
            Builder::Sqlite(builder) => {
                match value.into() {
                    Value::Number(number) => builder.push_bind(number),
                    Value::Text(text) => builder.push_bind(text),
                    Value::Bytes(bytes) => builder.push_bind(bytes),
                };
            }
            Builder::Postgres(builder) => {
                match value.into() {
                    Value::Number(number) => builder.push_bind(number),
                    Value::Text(text) => builder.push_bind(text),
                    Value::Bytes(bytes) => builder.push_bind(bytes),
                };
            }
        }
        self
    }

    /// Appends rows of parameters, as in `(1, 2), (3, 4)`.
    pub fn bind_rows<const N: usize>(mut self, rows: impl IntoIterator<Item = [Value; N]>) -> Self {
        for (row_index, row) in rows.into_iter().enumerate() {
            self = self.push(if row_index == 0 { "(" } else { ", (" });
            for (index, value) in row.into_iter().enumerate() {
                if index > 0 {
                    self = self.push(", ");
                }
                self = self.bind(value);
            }
            self = self.push(")");
        }
        self
    }

    /// Appends the condition that a column of bytes has `part` somewhere in it.
    pub fn push_contains(self, column: &'static str, part: Vec<u8>) -> Self {
        let position = match self.db.dialect() {
            Dialect::Sqlite => self.push("instr(").push(column).push(", ").bind(part),
            Dialect::Postgres => self.push("position(").bind(part).push(" IN ").push(column),
        };
        position.push(") > 0")
    }

    pub async fn execute(self) -> Result<(), Error> {
        self.fetch_all().await?;
        Ok(())
    }

    /// The first row, if there is one. The statement itself should limit how many there are.
    pub async fn fetch_first(self) -> Result<Option<Row>, Error> {
        Ok(self.fetch_all().await?.into_iter().next())
    }

    /// The blobs in one column of all the rows.
    pub async fn fetch_blobs<T: Stored>(self, column: &str) -> Result<Vec<T>, Error> {
        let rows = self.fetch_all().await?;
        rows.iter().map(|row| row.decode(column)).collect()
    }

    pub async fn fetch_all(self) -> Result<Vec<Row>, Error> {
        match (self.builder, self.db) {
            (Builder::Sqlite(builder), Db::Transaction(Sql::Sqlite(connection))) => {
                fetch_on_sqlite(builder, connection).await
            }
            (Builder::Sqlite(builder), Db::Pool(Database::Sqlite(pool))) => {
                fetch_on_sqlite(builder, pool).await
            }
            (Builder::Postgres(builder), Db::Pool(database)) => {
                // Even a read takes a transaction, because that is what sets the search path.
                database
                    .transaction(|db| Box::pin(fetch_on_postgres(builder, db)))
                    .await
            }
            (Builder::Postgres(builder), db) => fetch_on_postgres(builder, db).await,
            (Builder::Sqlite(_), _) => Err(unsupported()),
        }
    }
}

async fn fetch_on_sqlite(
    mut builder: QueryBuilder<Sqlite>,
    executor: impl SqliteExecutor<'_>,
) -> Result<Vec<Row>, Error> {
    let rows = builder.build().fetch_all(executor).await.map_err(failed)?;
    Ok(rows.into_iter().map(Row::Sqlite).collect())
}

async fn fetch_on_postgres(
    mut builder: QueryBuilder<Postgres>,
    transaction: Db<'_>,
) -> Result<Vec<Row>, Error> {
    let Db::Transaction(Sql::Postgres(connection)) = transaction else {
        return Err(unsupported());
    };
    let rows = builder
        .build()
        .fetch_all(connection)
        .await
        .map_err(failed)?;
    Ok(rows.into_iter().map(Row::Postgres).collect())
}
