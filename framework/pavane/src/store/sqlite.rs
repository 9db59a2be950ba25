//! The SQLite store: write-ahead logging, a sync at each commit, and one writer at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use pavane_protocol::{Timestamp, Version};
use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Connection, Executor, SqlStr, Sqlite, SqliteConnection, SqlitePool, Transaction};
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::sql::{self, Reads, UNSENT, session, statement};
use super::{Changes, Loaded, LogRow, Record, Session, Shift, Store, StoreError, StoreResult, Tx};
use crate::handler::spec::Database;
use crate::key::Key;
use crate::{Error, Sql};

/// Each entry raises the format by one.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE pavane_record (key BLOB PRIMARY KEY, version INTEGER NOT NULL, due INTEGER, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE INDEX pavane_record_due ON pavane_record (due) WHERE due IS NOT NULL;
    CREATE TABLE pavane_log (id INTEGER PRIMARY KEY, sent INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX pavane_log_sent ON pavane_log (sent);"];

/// The most rows in one statement. Larger ones are no faster.
const CHUNK: usize = 256;

#[derive(Clone)]
pub(crate) struct SqliteStore(Arc<Inner>);

struct Inner {
    pool: SqlitePool,
    reads: Reads,
    shift: Shift,
    /// SQLite's own waiting is by sleeps, and unfair. This queues the writers of one process.
    writer: Mutex<()>,
    joined: Notify,
    lists: parking_lot::Mutex<BTreeMap<(List, usize), SqlStr>>,
}

/// The statements that hold a list of rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum List {
    Select,
    Upsert,
    Delete,
    Append,
    Mark,
}

pub(crate) fn pool(options: SqliteConnectOptions) -> SqlitePool {
    let options = options
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(Duration::from_secs(30))
        .statement_cache_capacity(256)
        .row_buffer_size(2 * CHUNK)
        .pragma("fullfsync", "on")
        .pragma("cache_size", "-16384")
        // Hot pages are then copied to the main file once for many commits.
        .pragma("wal_autocheckpoint", "8192")
        .pragma("journal_size_limit", "67108864");
    SqlitePoolOptions::new().max_connections(8).test_before_acquire(false).connect_lazy_with(options)
}

impl SqliteStore {
    pub async fn open(pool: SqlitePool) -> Result<Self, Error> {
        let mut connection = pool.acquire().await.map_err(StoreError::from)?;
        let found = migrate(&mut connection).await.map_err(StoreError::from)?;
        sql::check_format(found, MIGRATIONS.len())?;
        let synchronous = sqlx::query_scalar("PRAGMA synchronous").fetch_one(&mut *connection).await;
        if synchronous.is_ok_and(|level: i64| level < 2) {
            return Err(Error::Config(
                "the SQLite pool must have `synchronous` at FULL, or a commit can be lost".into(),
            ));
        }
        let (reads, (shift, writer, joined, lists)) =
            (Reads::new("", "IN (SELECT value FROM json_each($1))"), Default::default());
        Ok(Self(Arc::new(Inner { pool, reads, shift, writer, joined, lists })))
    }
}

async fn migrate(connection: &mut SqliteConnection) -> sqlx::Result<usize> {
    connection.execute("PRAGMA journal_mode = WAL").await?;
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    transaction.execute("CREATE TABLE IF NOT EXISTS pavane_format (version INTEGER PRIMARY KEY)").await?;
    let found = sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM pavane_format");
    let found: u32 = found.fetch_one(&mut *transaction).await?;
    for (version, migration) in (1..).zip(MIGRATIONS).skip(found as usize) {
        transaction.execute(migration).await?;
        sqlx::query("INSERT INTO pavane_format VALUES (?)").bind(version).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    Ok(found as usize)
}

impl Inner {
    /// A statement for this many rows. Sizes are rounded up, so that few statements are prepared. The parameters
    /// that are left unbound are NULL, and their rows are dropped.
    fn list(&self, list: List, rows: usize) -> SqlStr {
        let rows = if rows <= 8 { rows } else { rows.next_multiple_of(16) };
        let values = |row: &str| vec![row; rows].join(",");
        let given = |row| format!("(VALUES {}) WHERE column1 IS NOT NULL", values(row));
        let text = || match list {
            List::Select => {
                format!("SELECT key, version, due, value FROM pavane_record WHERE key IN ({})", values("?"))
            }
            List::Delete => format!("DELETE FROM pavane_record WHERE key IN ({})", values("?")),
            List::Upsert => format!(
                "INSERT INTO pavane_record SELECT * FROM {} \
                 ON CONFLICT DO UPDATE SET version = excluded.version, due = excluded.due, value = excluded.value",
                given("(?,?,?,?)")
            ),
            List::Append => format!("INSERT INTO pavane_log SELECT column1, {UNSENT}, column2 FROM {}", given("(?,?)")),
            List::Mark => format!("UPDATE pavane_log SET sent = column2 FROM {} AND id = column1", given("(?,?)")),
        };
        self.lists.lock().entry((list, rows)).or_insert_with(|| statement(text())).clone()
    }

    async fn select(&self, connection: &mut SqliteConnection, keys: &[Key]) -> StoreResult<Vec<Record>> {
        let mut records = Vec::with_capacity(keys.len());
        for keys in keys.chunks(CHUNK) {
            let query = sqlx::query_as(self.list(List::Select, keys.len()));
            let query = keys.iter().fold(query, |query, key| query.bind(&key.0[..]));
            records.extend(query.fetch_all(&mut *connection).await?.into_iter().map(sql::record));
        }
        Ok(records)
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Sqlite)
    }

    #[cfg(feature = "testing")]
    fn shift(&self) -> &Shift {
        &self.0.shift
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        Ok(Box::new(SqliteSession { store: self.0.clone(), connection: self.0.pool.acquire().await? }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let connection: &mut SqliteConnection = sql::FromSql::from_sql(sql)
            .ok_or_else(|| StoreError::Data("the store is on SQLite, and the transaction is not".into()))?;
        let mut transaction = connection.begin().await?;
        // A transaction that reads first cannot wait for the write lock later.
        transaction.execute("DELETE FROM pavane_format WHERE false").await?;
        self.0.joined.notify_one();
        Ok(Box::new(SqliteTx { store: self.0.clone(), transaction, last_row: None, _writer: None }))
    }

    async fn watch_commits(&self, wake: &(dyn Fn() + Sync)) -> StoreError {
        loop {
            self.0.joined.notified().await;
            // The caller holds the write lock, so getting it means that their transaction is over.
            let ended = async { self.session().await?.begin().await.map(drop) };
            match ended.await {
                Ok(()) => wake(),
                Err(error) => return error,
            }
        }
    }
}

struct SqliteSession {
    store: Arc<Inner>,
    connection: PoolConnection<Sqlite>,
}

impl SqliteSession {
    async fn open(&mut self) -> StoreResult<SqliteTx<'_>> {
        let writer = Some(self.store.writer.lock().await);
        let transaction = self.connection.begin_with("BEGIN IMMEDIATE").await?;
        Ok(SqliteTx { store: self.store.clone(), transaction, last_row: None, _writer: writer })
    }

    async fn select(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        self.store.select(&mut self.connection, keys).await
    }

    async fn now(&mut self) -> StoreResult<Timestamp> {
        Ok(self.store.shift.apply(SystemTime::now().into()))
    }
}

session!(SqliteSession);

struct SqliteTx<'c> {
    store: Arc<Inner>,
    transaction: Transaction<'c, Sqlite>,
    last_row: Option<Version>,
    _writer: Option<MutexGuard<'c, ()>>,
}

#[async_trait]
impl Tx for SqliteTx<'_> {
    async fn load(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        let last_row = match self.last_row {
            Some(last_row) => last_row,
            None => {
                let last = sqlx::query_scalar("SELECT coalesce(max(id), 0) FROM pavane_log");
                *self.last_row.insert(sql::version(last.fetch_one(&mut *self.transaction).await?))
            }
        };
        let records = self.store.select(&mut self.transaction, keys).await?;
        Ok(Loaded { records, now: self.store.shift.apply(SystemTime::now().into()), last_row, epoch: 0 })
    }

    async fn write(&mut self, mut changes: Changes) -> StoreResult<()> {
        macro_rules! run {
            ($list:expr, $items:expr, |$query:ident, $item:pat_param| $bind:expr) => {
                for items in $items.chunks(CHUNK) {
                    let query = sqlx::query(self.store.list($list, items.len()));
                    items.iter().fold(query, |$query, $item| $bind).execute(&mut *self.transaction).await?;
                }
            };
        }
        // With one writer, nothing that was read can have changed.
        changes.updates.append(&mut changes.inserts);
        run!(List::Upsert, changes.updates, |query, Record { key, version, due, value }| {
            query.bind(&key.0[..]).bind(sql::column(*version)).bind(due.map(Timestamp::micros)).bind(&value[..])
        });
        run!(List::Delete, changes.deletes, |query, key| query.bind(&key.0[..]));
        run!(List::Append, changes.rows, |query, row| query.bind(sql::column(row.id)).bind(&row.body[..]));
        run!(List::Mark, changes.marks, |query, &(id, at)| query.bind(sql::column(id)).bind(UNSENT + at as i64));
        Ok(())
    }

    async fn lend(&mut self) -> StoreResult<Option<Sql<'_>>> {
        self.transaction.execute(sql::SAVEPOINT).await?;
        Ok(Some(Sql::Sqlite(&mut self.transaction)))
    }

    async fn take_back(&mut self, keep: bool) -> StoreResult<bool> {
        // If the savepoint is gone, the handler ended the transaction, and the turn must not go on without one.
        let ended = |error| StoreError::Data(format!("the handler ended its transaction: {error}"));
        self.transaction.execute(if keep { sql::RELEASE } else { sql::ROLLBACK }).await.map_err(ended)?;
        Ok(keep)
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        Ok(self.transaction.commit().await?)
    }
}
