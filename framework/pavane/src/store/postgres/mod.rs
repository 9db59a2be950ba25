//! The PostgreSQL store: row locks in key order, and one statement for all of a turn's writes.

mod connections;
mod open;
mod pooler;
mod schema;
mod statements;
mod tx;
mod url;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use pavane_protocol::{Timestamp, Version};
use sqlx::{Connection, Executor, PgConnection, PgPool};

pub(crate) use self::connections::pool;
use self::connections::{Checkout, Connections};
use self::open::Findings;
pub use self::schema::migration_sql;
pub(crate) use self::schema::quoted;
use self::statements::Statements;
pub(crate) use self::statements::search_path;
use self::tx::PostgresTx;
use super::sql::{self, Reads, UNSENT, session};
use super::watchdog::Watchdog;
use super::{
    ANSWER_TIMEOUT, Clock, ClockOffset, IfLocked, Isolation, Loaded, Location, OutboxObservation,
    OutboxRow, Record, RewindDetector, Session, Store, StoreError, StoreResult, Tx,
};
use crate::ErrorKind;
use crate::store::Database;
use crate::store::Key;
use crate::{Error, Sql};

/// A turn, the relay, and two for everything else.
const LEAST_CONNECTIONS: u32 = 4;

#[derive(Clone)]
pub(crate) struct PostgresStore(Arc<Inner>);

struct Inner {
    connections: Arc<Connections>,
    format_table: String,
    reads: Reads,
    statements: Statements,
    shift: ClockOffset,
    clock: Clock,
    rewind_detector: RewindDetector,
    location: Location,
    /// Pavane made the pool, so it knows every setting that a connection should have.
    is_own: bool,
    /// The pool's default isolation level is stricter than READ COMMITTED.
    is_strict: bool,
}

impl PostgresStore {
    /// `own_url` is given if Pavane made the pool from it.
    pub async fn open(pool: PgPool, name: &str, own_url: Option<&str>) -> Result<Self, Error> {
        if pool.options().get_max_connections() < LEAST_CONNECTIONS {
            let pool = if own_url.is_some() {
                "PAVANE_DATABASE_CONNECTIONS"
            } else {
                "the pool"
            };
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                format!("{pool} must allow at least {LEAST_CONNECTIONS} connections"),
            ));
        }
        let schema = quoted(name)?;
        let Findings { pooling, location } =
            open::inspect(&pool.connect_options(), name, &schema).await?;
        let connections = Connections::new(pool, own_url.map(String::from));
        // Only the pool's own connections have been through its `after_connect`.
        let watchdog = Watchdog::new();
        let mut connection = connections.acquire(&watchdog).await?;
        let isolation =
            sqlx::query_scalar("SELECT current_setting('default_transaction_isolation')");
        let isolation: String = watchdog.run(isolation.fetch_one(&mut *connection)).await?;
        Ok(Self(Arc::new(Inner {
            connections,
            format_table: format!("{schema}.pavane_format"),
            reads: Reads::new(
                &format!("{schema}."),
                "= ANY (translate($1, '[]', '{}')::int8[])",
            ),
            statements: Statements::new(&schema, own_url.is_some(), pooling),
            shift: ClockOffset::default(),
            clock: Clock::default(),
            rewind_detector: RewindDetector::default(),
            location,
            is_own: own_url.is_some(),
            is_strict: matches!(isolation.as_str(), "repeatable read" | "serializable"),
        })))
    }
}

type Column<T> = Option<Vec<T>>;
type LoadedColumns = (
    Column<Vec<u8>>,
    Column<i64>,
    Column<Option<i64>>,
    Column<Vec<u8>>,
    Column<Vec<u8>>,
    bool,
    i64,
    i64,
    i64,
    i64,
);

impl Inner {
    fn time(&self, reading: i64) -> Timestamp {
        self.shift
            .apply(self.clock.check(Timestamp::from_micros(reading)))
    }

    /// Reads records. With `locking`, which names the keys to reserve, it locks them.
    async fn read(
        &self,
        connection: &mut PgConnection,
        watchdog: &Watchdog,
        keys: &[Key],
        locking: Option<(&[Key], IfLocked)>,
        witness: Option<Version>,
    ) -> StoreResult<Loaded> {
        let statement = match locking {
            None => &self.statements.load_unlocked,
            Some((_, IfLocked::Wait)) => &self.statements.load,
            Some((_, IfLocked::Fail)) => &self.statements.load_if_free,
        };
        let mut query = sqlx::query_as(statement.clone())
            .bind(bytes(keys))
            .bind(&self.format_table)
            .bind(witness.map(sql::column));
        if let Some((reserve, _)) = locking {
            query = query.bind(bytes(reserve));
        }
        let (keys, versions, dues, values, reserved, is_locked, now, last_row, nearest, epoch): LoadedColumns =
            watchdog.run_within(ANSWER_TIMEOUT, query.fetch_one(connection)).await??;
        if is_locked {
            return Err(StoreError::Conflict(
                "a record is locked by another transaction".into(),
            ));
        }
        let columns = keys
            .into_iter()
            .flatten()
            .zip(versions.into_iter().flatten());
        let columns = columns.zip(dues.into_iter().flatten().zip(values.into_iter().flatten()));
        let last_row = sql::version(last_row);
        Ok(Loaded {
            records: columns
                .map(|((key, version), (due, value))| sql::record((key, version, due, value)))
                .collect(),
            reserved: reserved
                .into_iter()
                .flatten()
                .map(|key| Key(key.into()))
                .collect(),
            now: self.time(now),
            last_row,
            is_serial: false,
            epoch: self.rewind_detector.judge(
                OutboxObservation {
                    witness,
                    nearest: sql::version(nearest),
                    last_row,
                },
                epoch,
            ),
        })
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Postgres)
    }

    fn overlaps(&self) -> bool {
        true
    }

    /// Up to half of the pool. At a strict isolation level, turns that ran side by side would abort each other.
    fn lanes(&self) -> usize {
        if self.0.is_strict {
            return 1;
        }
        ((self.0.connections.pool.options().get_max_connections() as usize - 1) / 2).clamp(1, 8)
    }

    /// On a user's pool, clearing a handler's settings would clear the user's too.
    fn can_share_turns(&self) -> bool {
        self.0.is_own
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
        let watchdog = Watchdog::new();
        let connections = &self.0.connections;
        let mut connection = connections.acquire(&watchdog).await?;
        // A read that is given up while it waits for a table's lock leaves its process waiting on the server. So after
        // a connection has been dropped, nothing more is read until a statement with a timeout of its own gets through.
        if connections.has_dropped_one.load(Ordering::Relaxed) {
            let probe = watchdog
                .run(connection.execute(self.0.statements.probe_tables.clone()))
                .await;
            probe.map_err(|error| match error {
                StoreError::Conflict(cause) => {
                    StoreError::Unavailable(cause.context("Pavane's tables are locked"))
                }
                error => error.into_outage(),
            })?;
            connections.has_dropped_one.store(false, Ordering::Relaxed);
        }
        Ok(Box::new(PostgresSession {
            store: self.0.clone(),
            connection,
            watchdog,
        }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let connection: &mut PgConnection = sql.into_postgres().ok_or_else(|| {
            StoreError::Data("the store is on PostgreSQL, and the transaction is not".into())
        })?;
        Ok(Box::new(PostgresTx::joined(
            self.0.clone(),
            connection.begin().await?,
        )))
    }

    async fn until_silence(&self) {
        self.0.connections.silenced.notified().await;
    }
}

struct PostgresSession {
    store: Arc<Inner>,
    connection: Checkout,
    watchdog: Watchdog,
}

fn bytes(keys: &[Key]) -> Vec<&[u8]> {
    keys.iter().map(|key| &key.0[..]).collect()
}

impl PostgresSession {
    async fn open(&mut self, isolation: Isolation) -> StoreResult<PostgresTx<'_>> {
        let begin = match isolation {
            Isolation::ReadCommitted => &self.store.statements.begin_read_committed,
            Isolation::AsConfigured => &self.store.statements.begin_as_configured,
        };
        let witness = self.store.rewind_detector.witness();
        let transaction = self
            .watchdog
            .run(self.connection.begin_with(begin.clone()))
            .await?;
        Ok(PostgresTx::new(
            self.store.clone(),
            transaction,
            self.watchdog.clone(),
            witness,
        ))
    }

    async fn select(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        self.store
            .read(
                &mut self.connection,
                &self.watchdog,
                keys,
                None,
                Some(self.store.rewind_detector.witness()),
            )
            .await
    }

    async fn read_clock(&mut self) -> StoreResult<Timestamp> {
        let now =
            sqlx::query_scalar(self.store.statements.now.clone()).fetch_one(&mut *self.connection);
        Ok(self.store.time(self.watchdog.run(now).await?))
    }
}

session!(PostgresSession);
