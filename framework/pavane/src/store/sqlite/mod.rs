//! The SQLite store: write-ahead logging, a sync at each commit, and one writer at a time.

mod batch_statements;
mod checkpoint;
mod load;
mod open;
mod settings;
mod tx;

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use pavane_protocol::Timestamp;
use sqlx::pool::PoolConnection;
use sqlx::{Sqlite, SqlitePool};
use tokio::sync::Mutex;

use self::batch_statements::BatchStatements;
pub(crate) use self::open::pool;
use self::tx::SqliteTx;
use super::sql::{CommonStatements, implement_session};
use super::watchdog::Watchdog;
use super::{
    Clock, ClockOffset, Database, Isolation, Key, Loaded, Location, RewindDetector, Session, Sql,
    Store, StoreError, StoreResult, Tx,
};
use crate::model::error::Error;

#[derive(Clone)]
pub(crate) struct SqliteStore(Arc<Inner>);

/// What a store shares with its sessions and transactions.
struct Inner {
    pool: SqlitePool,
    common: CommonStatements,
    batches: BatchStatements,
    clock: Clock,
    clock_offset: ClockOffset,
    rewind_detector: RewindDetector,
    location: Location,
    /// Queues the writers of this process. SQLite's own way to wait for its write lock is to sleep
    /// and try again, which is unfair.
    writer: Mutex<()>,
    /// Held while a checkpoint runs, and during the pause after it.
    checkpointing: Arc<Mutex<()>>,
}

impl SqliteStore {
    /// Checks that the pool cannot lose a commit, and brings Pavane's tables up to date.
    pub async fn open(pool: SqlitePool) -> Result<Self, Error> {
        let location = open::prepare(&pool).await?;
        Ok(Self(Arc::new(Inner {
            pool,
            common: CommonStatements::new("", "IN (SELECT value FROM json_each($1))"),
            batches: BatchStatements::default(),
            clock: Clock::default(),
            clock_offset: ClockOffset::default(),
            rewind_detector: RewindDetector::default(),
            location,
            writer: Mutex::default(),
            checkpointing: Arc::default(),
        })))
    }
}

impl Inner {
    /// The database is in this process, so its clock is this machine's.
    fn now(&self) -> Timestamp {
        let believed = self.clock.check(SystemTime::now().into());
        self.clock_offset.apply(believed)
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Sqlite)
    }

    #[cfg(feature = "testing")]
    fn clock_offset(&self) -> &ClockOffset {
        &self.0.clock_offset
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
        Ok(Box::new(SqliteSession {
            store: self.0.clone(),
            connection: self.0.pool.acquire().await?,
            watchdog: Watchdog::disabled(),
        }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let Some(connection) = sql.into_sqlite() else {
            let problem = "the store is on SQLite, and the transaction is not";
            return Err(StoreError::Data(problem.into()));
        };
        Ok(Box::new(SqliteTx::join(self.0.clone(), connection).await?))
    }
}

struct SqliteSession {
    store: Arc<Inner>,
    connection: PoolConnection<Sqlite>,
    watchdog: Watchdog,
}

impl SqliteSession {
    /// With one writer at a time, every transaction is serialisable whatever is asked for.
    async fn begin_transaction(&mut self, _: Isolation) -> StoreResult<SqliteTx<'_>> {
        SqliteTx::begin(&self.store, &mut self.connection).await
    }

    async fn read_records(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        let witness = self.store.rewind_detector.witness();
        load::load(&self.store, &mut self.connection, keys, Some(witness)).await
    }

    async fn read_clock(&mut self) -> StoreResult<Timestamp> {
        Ok(self.store.now())
    }
}

implement_session!(super::SqliteSession);
