//! The SQLite store: write-ahead logging, a sync at each commit, and one writer at a time.

mod checkpoint;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use pavane_protocol::{Timestamp, Version};
use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Connection, Executor, SqlStr, Sqlite, SqliteConnection, SqlitePool, Transaction};
use tokio::sync::{Mutex, MutexGuard};

use super::sql::{self, Reads, UNSENT, session, statement};
use super::sql_error::{SqlErrorClass, at_start};
use super::watchdog::Watchdog;
use super::{
    Changes, Clock, ClockOffset, IfLocked, Isolation, Loaded, Location, OutboxObservation,
    OutboxRow, Record, RewindDetector, SavepointOutcome, Session, Store, StoreError, StoreResult,
    Tx, WaitLimit,
};
use crate::ErrorKind;
use crate::store::Database;
use crate::store::Key;
use crate::{Error, Sql};

/// Each entry raises the format by one.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE pavane_record (key BLOB NOT NULL PRIMARY KEY, version INTEGER NOT NULL, due INTEGER, value BLOB NOT NULL);
    CREATE INDEX pavane_record_due ON pavane_record (due) WHERE due IS NOT NULL;
    CREATE TABLE pavane_log (id INTEGER PRIMARY KEY, sent INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX pavane_log_sent ON pavane_log (sent);"];

/// The most rows in one statement. Larger ones are no faster.
const CHUNK: usize = 256;
/// This many of the largest entities fit SQLite's limit of a gigabyte for one value.
const SELECTED: usize = 192;

#[derive(Clone)]
pub(crate) struct SqliteStore(Arc<Inner>);

struct Inner {
    pool: SqlitePool,
    reads: Reads,
    shift: ClockOffset,
    clock: Clock,
    rewind_detector: RewindDetector,
    location: Location,
    /// SQLite's own waiting is by sleeps, and unfair. This queues the writers of one process.
    writer: Mutex<()>,
    checkpointing: Arc<Mutex<()>>,
    lists: parking_lot::Mutex<BTreeMap<(List, usize), SqlStr>>,
}

/// The statements that hold a list of rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum List {
    Select,
    Upsert,
    Delete,
    Append,
    SentMark,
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
        // A statement of many rows keeps a journal of its own, which would otherwise be a temporary file.
        .pragma("temp_store", "memory")
        .pragma("cache_size", "-16384")
        .pragma("wal_autocheckpoint", checkpoint::FALLBACK_PAGES.to_string())
        .pragma("journal_size_limit", "67108864");
    SqlitePoolOptions::new()
        .max_connections(8)
        .test_before_acquire(false)
        .connect_lazy_with(options)
}

impl SqliteStore {
    pub async fn open(pool: SqlitePool) -> Result<Self, Error> {
        let mut connection = pool.acquire().await.map_err(at_start)?;
        settings::check(&pool, &mut connection).await?;
        let found =
            migrate(&mut connection)
                .await
                .map_err(|error| match SqlErrorClass::of(&error) {
                    // The file's tables are not those that its format number stands for.
                    SqlErrorClass::Refused => StoreError::Corrupt(error.into()).into(),
                    _ => at_start(error),
                })?;
        sql::check_format(found, MIGRATIONS.len())?;
        Ok(Self(Arc::new(Inner {
            location: location(&mut connection).await?,
            pool,
            reads: Reads::new("", "IN (SELECT value FROM json_each($1))"),
            shift: ClockOffset::default(),
            clock: Clock::default(),
            rewind_detector: RewindDetector::default(),
            writer: Mutex::default(),
            checkpointing: Arc::default(),
            lists: Default::default(),
        })))
    }
}

/// A file that is moved keeps its fingerprint, and a copy has another.
async fn location(connection: &mut SqliteConnection) -> Result<Location, Error> {
    let path = sqlx::query_scalar("SELECT file FROM pragma_database_list WHERE name = 'main'");
    let address: String = path.fetch_one(connection).await.map_err(StoreError::from)?;
    let file = std::fs::metadata(&address)
        .map_err(|error| Error::new(ErrorKind::StoreUnavailable, format!("{address}: {error}")))?;
    #[cfg(unix)]
    let number = std::os::unix::fs::MetadataExt::ino(&file);
    #[cfg(not(unix))]
    let number = 0;
    let created = file.created().map(Timestamp::from).unwrap_or_default();
    Ok(Location {
        address,
        fingerprint: format!("{number}@{}", created.micros()),
    })
}

async fn migrate(connection: &mut SqliteConnection) -> sqlx::Result<usize> {
    connection.execute("PRAGMA journal_mode = WAL").await?;
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    transaction
        .execute("CREATE TABLE IF NOT EXISTS pavane_format (version INTEGER PRIMARY KEY)")
        .await?;
    let found = sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM pavane_format");
    let found: u32 = found.fetch_one(&mut *transaction).await?;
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

impl Inner {
    /// A statement for this many rows. Sizes are rounded up, so that few statements are prepared. The parameters
    /// that are left unbound are NULL, and their rows are dropped.
    fn list(&self, list: List, rows: usize) -> SqlStr {
        let rows = if rows <= 8 {
            rows.max(1)
        } else {
            rows.next_multiple_of(16)
        };
        let values = |row: &str| vec![row; rows].join(",");
        let given = |row| format!("(VALUES {}) WHERE column1 IS NOT NULL", values(row));
        let text = || match list {
            // Each row of an answer is handed from thread to thread, which costs more than finding it. So there is one.
            List::Select => format!(
                "SELECT (SELECT coalesce(max(id), 0) FROM pavane_log), \
                   (SELECT coalesce(max(id), 0) FROM pavane_log WHERE id <= ?), CAST(group_concat(key || value, '') AS BLOB), \
                   json_group_array(json_array(length(key), length(value), version, due)) \
                 FROM (VALUES {}) CROSS JOIN pavane_record ON key = column1",
                values("(?)")
            ),
            List::Delete => format!("DELETE FROM pavane_record WHERE key IN ({})", values("?")),
            List::Upsert => format!(
                "INSERT INTO pavane_record SELECT * FROM {} \
                 ON CONFLICT DO UPDATE SET version = excluded.version, due = excluded.due, value = excluded.value",
                given("(?,?,?,?)")
            ),
            List::Append => format!(
                "INSERT INTO pavane_log SELECT column1, {UNSENT}, column2 FROM {}",
                given("(?,?)")
            ),
            List::SentMark => format!(
                "UPDATE pavane_log SET sent = column2 FROM {} AND id = column1",
                given("(?,?)")
            ),
        };
        self.lists
            .lock()
            .entry((list, rows))
            .or_insert_with(|| statement(text()))
            .clone()
    }

    fn now(&self) -> Timestamp {
        self.shift.apply(self.clock.check(SystemTime::now().into()))
    }

    async fn select(
        &self,
        connection: &mut SqliteConnection,
        keys: &[Key],
        witness: Option<Version>,
    ) -> StoreResult<Loaded> {
        let mut records = Vec::with_capacity(keys.len());
        let mut observation = OutboxObservation {
            witness,
            nearest: Version(0),
            last_row: Version(0),
        };
        for keys in keys.chunks(SELECTED).chain(keys.is_empty().then_some(keys)) {
            let query =
                sqlx::query_as(self.list(List::Select, keys.len())).bind(witness.map(sql::column));
            let query = keys.iter().fold(query, |query, key| query.bind(&key.0[..]));
            let (last, nearest, joined, shapes): (i64, i64, Option<Vec<u8>>, String) =
                query.fetch_one(&mut *connection).await?;
            let damaged = || {
                StoreError::Damaged("pavane_record holds a row that Pavane did not write".into())
            };
            let shapes: Vec<(usize, usize, Version, Option<i64>)> =
                serde_json::from_str(&shapes).map_err(|_| damaged())?;
            let mut joined = Bytes::from(joined.unwrap_or_default());
            if shapes
                .iter()
                .map(|(key, value, ..)| key + value)
                .sum::<usize>()
                != joined.len()
            {
                return Err(damaged());
            }
            records.extend(shapes.into_iter().map(|(key, value, version, due)| {
                let (key, value) = (Key::of(&joined.split_to(key)), joined.split_to(value));
                Record {
                    key,
                    version,
                    due: due.map(Timestamp::from_micros),
                    value,
                }
            }));
            observation.nearest = sql::version(nearest);
            observation.last_row = sql::version(last);
        }
        Ok(Loaded {
            records,
            reserved: Vec::new(),
            now: self.now(),
            last_row: observation.last_row,
            is_serial: true,
            epoch: self.rewind_detector.judge(observation, 0),
        })
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Sqlite)
    }

    #[cfg(feature = "testing")]
    fn clock_offset(&self) -> &ClockOffset {
        &self.0.shift
    }

    fn clock(&self) -> &Clock {
        &self.0.clock
    }

    fn rewind_detector(&self) -> &RewindDetector {
        &self.0.rewind_detector
    }

    fn location(&self) -> Location {
        self.0.location.clone()
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        let connection = self.0.pool.acquire().await?;
        Ok(Box::new(SqliteSession {
            store: self.0.clone(),
            connection,
            watchdog: Watchdog::default(),
        }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let connection: &mut SqliteConnection = sql.into_sqlite().ok_or_else(|| {
            StoreError::Data("the store is on SQLite, and the transaction is not".into())
        })?;
        let mut transaction = connection.begin().await?;
        // A transaction that reads first cannot wait for the write lock later.
        transaction
            .execute("DELETE FROM pavane_format WHERE false")
            .await?;
        Ok(Box::new(SqliteTx {
            store: self.0.clone(),
            transaction,
            witness: None,
            _writer: None,
        }))
    }
}

struct SqliteSession {
    store: Arc<Inner>,
    connection: PoolConnection<Sqlite>,
    watchdog: Watchdog,
}

impl SqliteSession {
    async fn open(&mut self, _: Isolation) -> StoreResult<SqliteTx<'_>> {
        let writer = Some(self.store.writer.lock().await);
        let witness = Some(self.store.rewind_detector.witness());
        let transaction = self.connection.begin_with("BEGIN IMMEDIATE").await?;
        Ok(SqliteTx {
            store: self.store.clone(),
            transaction,
            witness,
            _writer: writer,
        })
    }

    async fn select(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        self.store
            .select(
                &mut self.connection,
                keys,
                Some(self.store.rewind_detector.witness()),
            )
            .await
    }

    async fn read_clock(&mut self) -> StoreResult<Timestamp> {
        Ok(self.store.now())
    }
}

session!(SqliteSession);

struct SqliteTx<'c> {
    store: Arc<Inner>,
    transaction: Transaction<'c, Sqlite>,
    /// See [`OutboxObservation::witness`].
    witness: Option<Version>,
    _writer: Option<MutexGuard<'c, ()>>,
}

#[async_trait]
impl Tx for SqliteTx<'_> {
    async fn load(&mut self, keys: &[Key], _: &[Key], _: IfLocked) -> StoreResult<Loaded> {
        self.store
            .select(&mut self.transaction, keys, self.witness)
            .await
    }

    async fn write(&mut self, mut changes: Changes) -> StoreResult<()> {
        macro_rules! run {
            ($list:expr, $items:expr, |$query:ident, $item:pat_param| $bind:expr) => {
                for items in $items.chunks(CHUNK) {
                    let query = sqlx::query(self.store.list($list, items.len()));
                    items
                        .iter()
                        .fold(query, |$query, $item| $bind)
                        .execute(&mut *self.transaction)
                        .await?;
                }
            };
        }
        // With one writer, nothing that was read can have changed.
        changes.updates.append(&mut changes.inserts);
        run!(
            List::Upsert,
            changes.updates,
            |query,
             Record {
                 key,
                 version,
                 due,
                 value,
             }| {
                query
                    .bind(&key.0[..])
                    .bind(sql::column(*version))
                    .bind(due.map(Timestamp::micros))
                    .bind(&value[..])
            }
        );
        run!(List::Delete, changes.deletes, |query, key| query
            .bind(&key.0[..]));
        run!(List::Append, changes.rows, |query, row| query
            .bind(sql::column(row.id))
            .bind(&row.body[..]));
        run!(
            List::SentMark,
            changes.marks,
            |query,
             &super::SentMark {
                 row: id,
                 sequence: at,
             }| query.bind(sql::column(id)).bind(UNSENT + at as i64)
        );
        Ok(())
    }

    async fn begin_savepoint(&mut self, _: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        self.transaction.execute(sql::SAVEPOINT).await?;
        Ok(Some(Sql::Sqlite(&mut self.transaction)))
    }

    async fn end_savepoint(
        &mut self,
        end: crate::store::SavepointEnd,
    ) -> StoreResult<SavepointOutcome> {
        let keep = end == crate::store::SavepointEnd::Keep;
        // If the savepoint is gone, the handler ended the transaction, and the turn must not go on without one.
        let ended = |error: sqlx::Error| {
            StoreError::Data(super::Cause::from(error).context("the handler ended its transaction"))
        };
        self.transaction
            .execute(if keep { sql::RELEASE } else { sql::ROLLBACK })
            .await
            .map_err(ended)?;
        Ok(if keep {
            SavepointOutcome::Kept
        } else {
            SavepointOutcome::RolledBack
        })
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        self.transaction.commit().await?;
        checkpoint::after_commit(&self.store);
        Ok(())
    }
}
