//! The PostgreSQL store. Turns run side by side: each locks the records that it loads, and batches
//! its writes.

mod connections;
mod load;
mod open;
mod pool;
mod pooler;
mod schema;
mod statements;
mod tx;
mod url;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
use pavane_protocol::Timestamp;
use sqlx::{Executor, PgConnection, PgPool};

use self::connections::{Checkout, Connections};
use self::load::Locking;
use self::open::Inspection;
pub(crate) use self::pool::pool;
pub use self::schema::migration_sql;
pub(crate) use self::schema::{quoted, search_path};
use self::statements::Statements;
use self::tx::PostgresTx;
use super::sql::{CommonStatements, implement_session};
use super::watchdog::Watchdog;
use super::{
    Clock, ClockOffset, Database, Isolation, Key, Loaded, Location, RewindDetector, Session, Sql,
    Store, StoreError, StoreResult, Tx,
};
use crate::model::error::{Error, ErrorKind};

/// One for a turn, one for the relay, and two for everything else.
const MIN_CONNECTIONS: u32 = 4;
const MAX_LANES: usize = 8;
/// Says that a value is in the JSON list `$1`.
const IN_LIST: &str = "= ANY (translate($1, '[]', '{}')::int8[])";

#[derive(Clone)]
pub(crate) struct PostgresStore(Arc<Inner>);

/// What a store shares with its sessions and transactions.
struct Inner {
    connections: Arc<Connections>,
    pool_owner: PoolOwner,
    /// The qualified name of `pavane_format`.
    format_table: String,
    common: CommonStatements,
    statements: Statements,
    clock: Clock,
    clock_offset: ClockOffset,
    rewind_detector: RewindDetector,
    location: Location,
    /// The pool's default isolation level is stricter than READ COMMITTED.
    has_strict_isolation: bool,
}

/// Who made the pool.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PoolOwner {
    /// Pavane knows every setting that a connection should have, so it can reset them all.
    Pavane,
    /// The connections may have settings of the user's, which must be left alone.
    User,
}

impl PostgresStore {
    /// Checks that a service can run on the database, and brings Pavane's tables in the schema
    /// `schema_name` up to date. `own_url` is given if Pavane made the pool from that URL.
    pub async fn open(
        pool: PgPool,
        schema_name: &str,
        own_url: Option<&str>,
    ) -> Result<Self, Error> {
        let pool_owner = match own_url {
            Some(_) => PoolOwner::Pavane,
            None => PoolOwner::User,
        };
        check_size(&pool, pool_owner)?;

        let schema = quoted(schema_name)?;
        let Inspection { pooling, location } =
            open::inspect(&pool.connect_options(), schema_name, &schema).await?;
        let pool = match pool_owner {
            PoolOwner::Pavane => pool::with_known_pooling(&pool, &schema, pooling),
            PoolOwner::User => pool,
        };
        let connections = Connections::new(pool, own_url.map(String::from));
        let has_strict_isolation = has_strict_isolation(&connections).await?;

        Ok(Self(Arc::new(Inner {
            connections,
            pool_owner,
            format_table: format!("{schema}.pavane_format"),
            common: CommonStatements::new(&format!("{schema}."), IN_LIST),
            statements: Statements::new(&schema, pool_owner, pooling),
            clock: Clock::default(),
            clock_offset: ClockOffset::default(),
            rewind_detector: RewindDetector::default(),
            location,
            has_strict_isolation,
        })))
    }
}

fn check_size(pool: &PgPool, owner: PoolOwner) -> Result<(), Error> {
    if pool.options().get_max_connections() >= MIN_CONNECTIONS {
        return Ok(());
    }
    let setting = match owner {
        PoolOwner::Pavane => "PAVANE_DATABASE_CONNECTIONS",
        PoolOwner::User => "the pool",
    };
    Err(Error::new(
        ErrorKind::InvalidSetting,
        format!("{setting} must allow at least {MIN_CONNECTIONS} connections"),
    ))
}

/// This asks one of the pool's own connections, since only those have been through the user's
/// `after_connect`.
async fn has_strict_isolation(connections: &Arc<Connections>) -> StoreResult<bool> {
    let watchdog = Watchdog::new();
    let mut connection = connections.acquire(&watchdog).await?;
    let query = sqlx::query_scalar("SELECT current_setting('default_transaction_isolation')");
    let level: String = watchdog.run(query.fetch_one(&mut *connection)).await?;
    Ok(matches!(level.as_str(), "repeatable read" | "serializable"))
}

impl Inner {
    /// The time to go by, given a reading of the server's clock in microseconds.
    fn time(&self, reading: i64) -> Timestamp {
        let believed = self.clock.check(Timestamp::from_micros(reading));
        self.clock_offset.apply(believed)
    }

    /// Fails soon if Pavane's tables are locked.
    async fn check_tables(
        &self,
        connection: &mut PgConnection,
        watchdog: &Watchdog,
    ) -> StoreResult<()> {
        let check = connection.execute(self.statements.check_tables.clone());
        match watchdog.run(check).await {
            Ok(_) => Ok(()),
            Err(StoreError::Conflict(cause)) => {
                let cause = cause.context("Pavane's tables are locked");
                Err(StoreError::Unavailable(cause))
            }
            Err(error) => Err(error.into_outage()),
        }
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Postgres)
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

    fn overlaps(&self) -> bool {
        true
    }

    /// Turns get up to half of the pool.
    fn lanes(&self) -> usize {
        // At a strict isolation level, turns that ran side by side would abort each other.
        if self.0.has_strict_isolation {
            return 1;
        }
        let connections = self.0.connections.max_connections() as usize;
        ((connections - 1) / 2).clamp(1, MAX_LANES)
    }

    /// On a user's pool, clearing a handler's settings would clear the user's too.
    fn can_share_turns(&self) -> bool {
        self.0.pool_owner == PoolOwner::Pavane
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        let connections = &self.0.connections;
        let watchdog = Watchdog::new();
        let mut connection = connections.acquire(&watchdog).await?;

        // A read that is given up while it waits for a table's lock leaves its process waiting on
        // the server. So after a connection has been dropped, nothing more is read until a
        // statement with a timeout of its own gets through.
        if connections.has_dropped_one() {
            self.0.check_tables(&mut connection, &watchdog).await?;
            connections.forget_dropped();
        }

        Ok(Box::new(PostgresSession {
            store: self.0.clone(),
            connection,
            watchdog,
        }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let Some(connection) = sql.into_postgres() else {
            let problem = "the store is on PostgreSQL, and the transaction is not";
            return Err(StoreError::Data(problem.into()));
        };
        Ok(Box::new(
            PostgresTx::join(self.0.clone(), connection).await?,
        ))
    }

    async fn until_silence(&self) {
        self.0.connections.until_silence().await;
    }
}

struct PostgresSession {
    store: Arc<Inner>,
    connection: Checkout,
    watchdog: Watchdog,
}

impl PostgresSession {
    async fn begin_transaction(&mut self, isolation: Isolation) -> StoreResult<PostgresTx<'_>> {
        PostgresTx::begin(&self.store, &mut self.connection, &self.watchdog, isolation).await
    }

    async fn read_records(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        let witness = Some(self.store.rewind_detector.witness());
        let connection = &mut *self.connection;
        self.store
            .load(connection, &self.watchdog, keys, Locking::None, witness)
            .await
    }

    async fn read_clock(&mut self) -> StoreResult<Timestamp> {
        let query = sqlx::query_scalar(self.store.statements.now.clone());
        let reading = query.fetch_one(&mut *self.connection);
        Ok(self.store.time(self.watchdog.run(reading).await?))
    }
}

implement_session!(super::PostgresSession);

/// Keys as the parameter for a `bytea[]`.
fn key_array(keys: &[Key]) -> Vec<&[u8]> {
    keys.iter().map(|key| &key.0[..]).collect()
}
