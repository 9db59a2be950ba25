//! The tracker's tables, and one way to run a statement on either database.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pavane::sqlx::{self, AssertSqlSafe, Connection, PgConnection, PgPool, Row as _};
use pavane::{Error, Pool, Sql};

use crate::stored::Stored;
use pavane::ErrorKind;

/// `run` is a UUIDv7, so its order is that of the sagas' starts. `{}` stands for the schema.
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS {}tracker_run (run blob PRIMARY KEY, kind text NOT NULL, status text NOT NULL,
        ended bigint NOT NULL, waiting blob NOT NULL, terms blob NOT NULL, track blob NOT NULL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS tracker_run_status ON {}tracker_run (kind, status, run);
    CREATE TABLE IF NOT EXISTS {}tracker_events (run blob, event blob, events blob NOT NULL, PRIMARY KEY (run, event));
    CREATE TABLE IF NOT EXISTS {}tracker_term (term blob, run blob, PRIMARY KEY (term, run)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS {}tracker_tally (minute bigint, kind text, name text, count bigint NOT NULL,
        micros bigint NOT NULL, PRIMARY KEY (minute, kind, name)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS {}tracker_parked (id blob PRIMARY KEY, is_open bigint NOT NULL, item blob NOT NULL);
    CREATE INDEX IF NOT EXISTS tracker_parked_open ON {}tracker_parked (is_open, id);
    CREATE TABLE IF NOT EXISTS {}tracker_service (name blob PRIMARY KEY, time bigint NOT NULL, manifest blob NOT NULL)";

/// How long a page waits for PostgreSQL.
const PATIENCE: Duration = Duration::from_secs(15);

/// Creates the tables. They outlast the stream, so their blobs have a [format](crate::stored) that can grow.
pub fn set_up(pool: &Pool) -> &'static str {
    static ON_SQLITE: LazyLock<String> = LazyLock::new(|| TABLES.replace("{}", ""));
    // Even `IF NOT EXISTS` needs the right to create a table.
    static ON_POSTGRES: LazyLock<String> = LazyLock::new(|| {
        let is_missing = "to_regclass(format('%I.tracker_service', current_schema())) IS NULL";
        format!(
            "DO $$ BEGIN IF {is_missing} THEN {}; END IF; END $$",
            on_postgres("")
        )
    });
    if matches!(pool, Pool::Sqlite(_)) {
        &ON_SQLITE
    } else {
        &ON_POSTGRES
    }
}

fn on_postgres(prefix: &str) -> String {
    TABLES
        .replace("blob", "bytea")
        .replace("WITHOUT ROWID", "")
        .replace("{}", prefix)
}

/// The SQL that creates the tracker's own tables in a PostgreSQL schema.
pub fn migration_sql(schema: &str) -> String {
    format!(
        "{};\n",
        on_postgres(&format!("{}.", quoted(schema)))
            .trim_start()
            .replace("\n    ", "\n")
    )
}

fn quoted(schema: &str) -> String {
    format!("\"{}\"", schema.replace('"', "\"\""))
}

/// Does some work in one transaction on the tracker's schema. Behind a pooler, no setting outlasts a transaction.
pub async fn on_schema<T>(
    pool: &PgPool,
    schema: &str,
    work: impl for<'c> FnOnce(&'c mut PgConnection) -> BoxFuture<'c, Result<T, Error>>,
) -> Result<T, Error> {
    let begin = format!("BEGIN; SET LOCAL search_path = {}, public", quoted(schema));
    let mut connection = pool.acquire().await.map_err(failed)?;
    let transaction = async {
        let mut transaction = connection
            .begin_with(AssertSqlSafe(begin))
            .await
            .map_err(failed)?;
        let result = work(&mut transaction).await?;
        transaction.commit().await.map_err(failed)?;
        Ok(result)
    };
    match tokio::time::timeout(PATIENCE, transaction).await {
        Ok(result) => result,
        Err(_) => {
            // It may have gone silent, and would then never come back to the pool.
            drop(connection.detach());
            Err(failed("the database does not answer"))
        }
    }
}

/// Users' text is always `Bytes`, since PostgreSQL's text cannot hold a NUL.
#[derive(Clone, Debug)]
pub enum Cell {
    Number(i64),
    Text(String),
    Bytes(Vec<u8>),
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u8>> for Cell {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl From<uuid::Uuid> for Cell {
    fn from(id: uuid::Uuid) -> Self {
        Self::Bytes(id.as_bytes().into())
    }
}

pub enum Row {
    Sqlite(sqlx::sqlite::SqliteRow),
    Postgres(sqlx::postgres::PgRow),
}

impl Row {
    pub fn get<'r, T>(&'r self, column: usize) -> Result<T, Error>
    where
        T: sqlx::Decode<'r, sqlx::Sqlite>
            + sqlx::Type<sqlx::Sqlite>
            + sqlx::Decode<'r, sqlx::Postgres>
            + sqlx::Type<sqlx::Postgres>,
    {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }
        .map_err(failed)
    }

    pub fn decode<T: Stored>(&self, column: usize) -> Result<T, Error> {
        T::decode(self.get(column)?)
    }
}

pub fn encode(value: impl Stored) -> Cell {
    value.encode().into()
}

pub fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::StoreUnavailable, error.to_string())
}

/// A connection, or a pool and the tracker's schema there.
pub enum Db<'a> {
    Within(Sql<'a>),
    Pool(&'a Pool, &'a str),
}

/// The most rows in one statement.
const CHUNK: usize = 128;

impl Db<'_> {
    /// Runs a statement with `?` for each parameter. `has(column)` in it asks whether a column holds the next one.
    pub async fn run(&mut self, statement: &str, cells: Vec<Cell>) -> Result<Vec<Row>, Error> {
        macro_rules! fetch {
            ($text:expr, $executor:expr, $row:path) => {{
                let query =
                    cells
                        .into_iter()
                        .fold(
                            sqlx::query(AssertSqlSafe($text)),
                            |query, cell| match cell {
                                Cell::Number(number) => query.bind(number),
                                Cell::Text(text) => query.bind(text),
                                Cell::Bytes(bytes) => query.bind(bytes),
                            },
                        );
                Ok(query
                    .fetch_all($executor)
                    .await
                    .map_err(failed)?
                    .into_iter()
                    .map($row)
                    .collect())
            }};
        }
        let dialect = |has: fn(&str) -> String| {
            ["terms", "waiting"]
                .iter()
                .fold(statement.to_owned(), |text, column| {
                    text.replace(&format!("has({column})"), &has(column))
                })
        };
        let sqlite = || dialect(|column| format!("instr({column}, ?) > 0"));
        let postgres = || {
            let text = dialect(|column| format!("position(? IN {column}) > 0"));
            String::from_iter(text.split('?').enumerate().map(|(at, part)| {
                if at == 0 {
                    part.into()
                } else {
                    format!("${at}{part}")
                }
            }))
        };
        match self {
            Self::Within(Sql::Sqlite(connection)) => {
                fetch!(sqlite(), &mut **connection, Row::Sqlite)
            }
            Self::Within(Sql::Postgres(connection)) => {
                fetch!(postgres(), &mut **connection, Row::Postgres)
            }
            Self::Pool(Pool::Sqlite(pool), _) => fetch!(sqlite(), pool, Row::Sqlite),
            Self::Pool(Pool::Postgres(pool), schema) => {
                let text = postgres();
                on_schema(pool, schema, |connection| {
                    Box::pin(async move { fetch!(text, connection, Row::Postgres) })
                })
                .await
            }
            _ => Err(failed("the tracker runs on SQLite or PostgreSQL")),
        }
    }

    /// Keeps the other writers of runs and tallies out until the transaction ends. SQLite has only one writer anyway.
    pub async fn lock_runs(&mut self) -> Result<(), Error> {
        if matches!(self, Self::Within(Sql::Postgres(_))) {
            self.run(
                "SELECT pg_advisory_xact_lock('tracker_run'::regclass::oid::bigint)",
                Vec::new(),
            )
            .await?;
        }
        Ok(())
    }

    /// Runs a statement for many rows at once. `..` in it stands for their list.
    pub async fn each<const N: usize>(
        &mut self,
        statement: &str,
        rows: Vec<[Cell; N]>,
    ) -> Result<Vec<Row>, Error> {
        let (row, mut rows, mut found) = (
            format!("({})", ["?"; N].join(",")),
            rows.into_iter(),
            Vec::new(),
        );
        while rows.len() > 0 {
            // Powers of two keep the number of prepared statements small.
            let count = 1 << rows.len().min(CHUNK).ilog2();
            let statement = statement.replace("..", &vec![row.as_str(); count].join(","));
            found.extend(
                self.run(&statement, rows.by_ref().take(count).flatten().collect())
                    .await?,
            );
        }
        Ok(found)
    }
}
