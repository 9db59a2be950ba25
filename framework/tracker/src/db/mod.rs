//! Runs the tracker's statements on SQLite or on PostgreSQL.

mod row;
mod statement;

use std::time::Duration;

use futures_util::future::BoxFuture;
use pavane::admin::PostgresSchema;
use pavane::sqlx::{self, AssertSqlSafe, Connection, PgPool, SqlitePool};
use pavane::{Config, Error, ErrorKind, Pool, Sql};

pub use self::row::Row;
pub use self::statement::{Statement, Value};

/// On PostgreSQL, the pages have these connections besides those that folding the stream takes.
const CONNECTIONS_FOR_PAGES: u32 = 4;

/// How long a page waits for PostgreSQL. It is longer than the store waits for its own statements,
/// which are always quick, because a search may have to read many rows.
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);

/// The most rows in one statement.
const MAX_ROWS: usize = 128;

/// Which database's SQL a statement is written in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

/// A pool on the database that has the tracker's tables.
pub enum Database {
    Sqlite(SqlitePool),
    Postgres(PgPool, PostgresSchema),
}

impl Database {
    /// Makes a pool on the database of the tracker's service. It connects when first used.
    pub fn new(config: &Config) -> Result<Self, Error> {
        let mut config = config.clone();
        config
            .database_connections
            .get_or_insert(CONNECTIONS_FOR_PAGES);
        match Pool::for_service(crate::NAME, &config)? {
            Pool::Sqlite(pool) => Ok(Self::Sqlite(pool)),
            Pool::Postgres(pool) => {
                let schema = config.schema.as_deref().unwrap_or(crate::NAME);
                Ok(Self::Postgres(pool, PostgresSchema::new(schema)?))
            }
            _ => Err(unsupported()),
        }
    }

    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) => Dialect::Sqlite,
            Self::Postgres(..) => Dialect::Postgres,
        }
    }

    /// Does some work in one transaction, which commits unless the work fails.
    pub async fn transaction<T>(
        &self,
        work: impl for<'c> FnOnce(Db<'c>) -> BoxFuture<'c, Result<T, Error>>,
    ) -> Result<T, Error> {
        match self {
            Self::Sqlite(pool) => {
                let mut transaction = pool.begin_with("BEGIN IMMEDIATE").await.map_err(failed)?;
                let result = work(Db::Transaction(Sql::Sqlite(&mut transaction))).await?;
                transaction.commit().await.map_err(failed)?;
                Ok(result)
            }
            Self::Postgres(pool, schema) => postgres_transaction(pool, schema, work).await,
        }
    }
}

/// Sets the search path anew, because behind a pooler no setting outlasts a transaction.
async fn postgres_transaction<T>(
    pool: &PgPool,
    schema: &PostgresSchema,
    work: impl for<'c> FnOnce(Db<'c>) -> BoxFuture<'c, Result<T, Error>>,
) -> Result<T, Error> {
    let begin = format!("BEGIN; SET LOCAL search_path = {}", schema.search_path());
    let mut connection = pool.acquire().await.map_err(failed)?;
    let attempt = async {
        let mut transaction = connection
            .begin_with(AssertSqlSafe(begin))
            .await
            .map_err(failed)?;
        let result = work(Db::Transaction(Sql::Postgres(&mut transaction))).await?;
        transaction.commit().await.map_err(failed)?;
        Ok(result)
    };

    match tokio::time::timeout(QUERY_TIMEOUT, attempt).await {
        Ok(result) => result,
        Err(_) => {
            // The connection may have gone silent, and would then never come back to the pool.
            drop(connection.detach());
            let message = "the database does not answer";
            Err(Error::new(ErrorKind::StoreUnavailable, message))
        }
    }
}

/// Where statements run.
pub enum Db<'a> {
    /// All in one transaction.
    Transaction(Sql<'a>),
    /// Each by itself, on a connection from the pool.
    Pool(&'a Database),
}

impl Db<'_> {
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Transaction(Sql::Sqlite(_)) => Dialect::Sqlite,
            Self::Transaction(_) => Dialect::Postgres,
            Self::Pool(database) => database.dialect(),
        }
    }

    /// Begins a statement with this SQL.
    pub fn statement(&mut self, sql: &'static str) -> Statement<'_> {
        let db = match self {
            Self::Transaction(connection) => Db::Transaction(connection.reborrow()),
            Self::Pool(database) => Db::Pool(database),
        };
        Statement::new(db, sql)
    }

    /// Runs a statement that has a list of rows, such as `(1, 2), (3, 4)`, between `before` and
    /// `after`. A long list takes several statements, and an empty one takes none.
    pub async fn run_for_rows<const N: usize>(
        &mut self,
        before: &'static str,
        rows: Vec<[Value; N]>,
        after: &'static str,
    ) -> Result<Vec<Row>, Error> {
        let mut found = Vec::new();
        let mut rows = rows.into_iter();
        while rows.len() > 0 {
            // Powers of two keep the number of prepared statements small.
            let count = 1 << rows.len().min(MAX_ROWS).ilog2();
            let statement = self
                .statement(before)
                .bind_rows(rows.by_ref().take(count))
                .push(after);
            found.extend(statement.fetch_all().await?);
        }
        Ok(found)
    }
}

fn failed(error: sqlx::Error) -> Error {
    Error::new(ErrorKind::StoreUnavailable, error.to_string()).with_source(error)
}

fn unsupported() -> Error {
    let message = "the tracker runs on SQLite or PostgreSQL";
    Error::new(ErrorKind::UnsuitableServer, message)
}
