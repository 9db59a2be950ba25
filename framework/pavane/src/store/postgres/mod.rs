//! The PostgreSQL store: row locks in key order, and one statement for all of a turn's writes.

mod schema;
mod tx;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use pavane_protocol::{Timestamp, Version};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool, Postgres, SqlStr};

pub use self::schema::migration_sql;
use self::schema::{MIGRATIONS, migrate, quoted};
use self::tx::{PostgresTx, limits};
use super::sql::{self, Reads, UNSENT, session, statement};
use super::{LogRow, Record, STALLED_TURN, Session, Shift, Store, StoreError, StoreResult, Tx, Waits};
use crate::handler::spec::Database;
use crate::key::Key;
use crate::{Error, Sql};

/// The relay, the listener, a turn, and two for everything else.
const LEAST_CONNECTIONS: u32 = 5;
/// Lets a turn go round a caller's open transaction.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '1500ms'";
const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

#[derive(Clone)]
pub(crate) struct PostgresStore(Arc<Inner>);

struct Inner {
    pool: PgPool,
    channel: String,
    /// A restore into a running server makes this table anew, which changes the epoch.
    format_table: String,
    reads: Reads,
    shift: Shift,
    begin: SqlStr,
    /// Keeps one handler's work, and clears its settings for the next. On a user's pool it would clear theirs too.
    between: Option<SqlStr>,
    select: SqlStr,
    load: SqlStr,
    write: SqlStr,
    delete: SqlStr,
    mark: SqlStr,
    now: SqlStr,
}

fn search_path(schema: &str) -> String {
    format!("{schema}, public")
}

/// A pool in which the tables that a user's SQL creates land in the service's schema.
pub(crate) fn pool(options: PgConnectOptions, schema: &str) -> Result<PgPool, Error> {
    let path = search_path(&quoted(schema)?);
    let pool =
        PgPoolOptions::new().max_connections(16).test_before_acquire(false).acquire_timeout(Duration::from_secs(5));
    let pool = pool.after_connect(move |connection, _| {
        let set = sqlx::query("SELECT set_config('search_path', $1, false)").bind(path.clone());
        Box::pin(async move { set.execute(connection).await.map(drop) })
    });
    Ok(pool.connect_lazy_with(options))
}

impl PostgresStore {
    pub async fn open(pool: PgPool, name: &str, is_own: bool) -> Result<Self, Error> {
        if pool.options().get_max_connections() < LEAST_CONNECTIONS {
            return Err(Error::Config(format!("the pool must allow at least {LEAST_CONNECTIONS} connections")));
        }
        let schema = quoted(name)?;
        // The pool would hide the cause of a failure to connect behind its timeout.
        let mut connection = PgConnection::connect_with(&pool.connect_options()).await.map_err(StoreError::from)?;
        sql::check_format(migrate(&mut connection, name, &schema).await.map_err(StoreError::from)?, MIGRATIONS.len())?;
        let unsynced = sqlx::query_scalar("SELECT current_setting('synchronous_commit') = 'off'");
        let unsynced: bool = unsynced.fetch_one(&mut connection).await.map_err(StoreError::from)?;
        connection.close().await.map_err(StoreError::from)?;

        let (record, log) = (format!("{schema}.pavane_record"), format!("{schema}.pavane_log"));
        let new = |first: u8| {
            let [key, version, due, value] = [0, 1, 2, 3].map(|column| first + column);
            format!(
                "INSERT INTO {record} SELECT * FROM unnest(${key}::bytea[], ${version}::int8[], ${due}::int8[], ${value}::bytea[])"
            )
        };
        // The timeout frees the locks of a replica that froze.
        let sync = if unsynced { "; SET LOCAL synchronous_commit = on" } else { "" };
        let settings = format!("SET LOCAL idle_in_transaction_session_timeout = {}{sync}", STALLED_TURN.as_millis());
        Ok(Self(Arc::new(Inner {
            reads: Reads::new(&format!("{schema}."), "= ANY (translate($1, '[]', '{}')::int8[])"),
            begin: statement(format!("BEGIN ISOLATION LEVEL READ COMMITTED; {settings}; {LOCK_TIMEOUT}")),
            between: is_own.then(|| {
                let reset = format!("RESET ALL; RESET ROLE; SET search_path = {}; {settings}", search_path(&schema));
                statement(format!("{}; {reset}; {}{}", sql::RELEASE, limits(Waits::Never), sql::SAVEPOINT))
            }),
            select: statement(format!("SELECT key, version, due, value FROM {record} WHERE key = ANY ($1)")),
            // The clock is read once the locks are held, so a row's id is above those of the rows that it waited for.
            load: statement(format!(
                "SELECT found.*, {NOW}, (SELECT coalesce(max(id), 0) FROM {log}), \
                   (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint + pg_relation_filenode($2::text::regclass)::bigint \
                 FROM (SELECT array_agg(key), array_agg(version), array_agg(due), array_agg(value) \
                   FROM unnest($1::bytea[]) wanted, LATERAL (SELECT * FROM {record} WHERE key = wanted FOR UPDATE) locked) found"
            )),
            write: statement(format!(
                "WITH inserted AS ({}), updated AS ({} ON CONFLICT (key) \
                   DO UPDATE SET version = excluded.version, due = excluded.due, value = excluded.value) \
                 INSERT INTO {log} SELECT id, {UNSENT}, body FROM unnest($9::int8[], $10::bytea[]) AS given (id, body)",
                new(1),
                new(5)
            )),
            delete: statement(format!("DELETE FROM {record} WHERE key = ANY ($1)")),
            mark: statement(format!(
                "UPDATE {log} SET sent = ($2::int8[])[array_position($1, id)] WHERE id = ANY ($1)"
            )),
            now: statement(format!("SELECT {NOW}")),
            channel: format!("pavane_{:x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes())),
            format_table: format!("{schema}.pavane_format"),
            shift: Shift::default(),
            pool,
        })))
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn database(&self) -> Option<Database> {
        Some(Database::Postgres)
    }

    /// Up to half of the pool.
    fn lanes(&self) -> usize {
        ((self.0.pool.options().get_max_connections() as usize - 1) / 2).clamp(1, 8)
    }

    fn can_share_turns(&self) -> bool {
        self.0.between.is_some()
    }

    #[cfg(feature = "testing")]
    fn shift(&self) -> &Shift {
        &self.0.shift
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        Ok(Box::new(PostgresSession { store: self.0.clone(), connection: self.0.pool.acquire().await? }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let connection: &mut PgConnection = sql::FromSql::from_sql(sql)
            .ok_or_else(|| StoreError::Data("the store is on PostgreSQL, and the transaction is not".into()))?;
        let mut transaction = connection.begin().await?;
        // PostgreSQL delivers this if and when the caller commits.
        sqlx::query("SELECT pg_notify($1, '')").bind(&self.0.channel).execute(&mut *transaction).await?;
        Ok(Box::new(PostgresTx::new(self.0.clone(), transaction)))
    }

    async fn watch_commits(&self, wake: &(dyn Fn() + Sync)) -> StoreError {
        let listen = async {
            let mut listener = PgListener::connect_with(&self.0.pool).await?;
            listener.listen(&self.0.channel).await?;
            loop {
                // Also after a reconnect, in whose gap a notification may have been lost.
                wake();
                listener.try_recv().await?;
            }
        };
        let Err::<std::convert::Infallible, sqlx::Error>(error) = listen.await;
        error.into()
    }
}

struct PostgresSession {
    store: Arc<Inner>,
    connection: PoolConnection<Postgres>,
}

fn bytes(keys: &[Key]) -> Vec<&[u8]> {
    keys.iter().map(|key| &key.0[..]).collect()
}

impl PostgresSession {
    async fn open(&mut self) -> StoreResult<PostgresTx<'_>> {
        let transaction = self.connection.begin_with(self.store.begin.clone()).await?;
        Ok(PostgresTx::new(self.store.clone(), transaction))
    }

    async fn select(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        let query = sqlx::query_as(self.store.select.clone()).bind(bytes(keys));
        Ok(query.fetch(&mut *self.connection).map_ok(sql::record).try_collect().await?)
    }

    async fn now(&mut self) -> StoreResult<Timestamp> {
        let now = sqlx::query_scalar(self.store.now.clone()).fetch_one(&mut *self.connection).await?;
        Ok(self.store.shift.apply(Timestamp::from_micros(now)))
    }
}

session!(PostgresSession);
