//! The PostgreSQL store: row locks in key order, and one statement for all of a turn's writes.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use pavane_protocol::{Timestamp, Version};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{Connection, Executor, PgConnection, PgPool, Postgres, SqlStr, Transaction};

use super::sql::{self, Reads, UNSENT, session, statement};
use super::{Changes, Loaded, LogRow, Record, SHARED_TURN, Session, Shift, Store, StoreError, StoreResult, Tx, Waits};
use crate::handler::spec::Database;
use crate::key::Key;
use crate::{Error, Sql};

/// Each entry raises the format by one. `{}` stands for the schema.
const MIGRATIONS: [&str; 1] = ["\
CREATE TABLE {}.pavane_record (key bytea PRIMARY KEY, version bigint NOT NULL, due bigint, value bytea NOT NULL) WITH (fillfactor = 80);
CREATE INDEX pavane_record_due ON {}.pavane_record (due) WHERE due IS NOT NULL;
CREATE TABLE {}.pavane_log (id bigint PRIMARY KEY, sent bigint NOT NULL, body bytea NOT NULL);
CREATE INDEX pavane_log_sent ON {}.pavane_log (sent, id);
ALTER TABLE {}.pavane_log ALTER body SET STORAGE EXTERNAL;"];

/// The relay, the listener, a turn, and two for everything else.
const LEAST_CONNECTIONS: u32 = 5;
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
    select: SqlStr,
    load: SqlStr,
    write: SqlStr,
    delete: SqlStr,
    mark: SqlStr,
    now: SqlStr,
}

fn quoted(schema: &str) -> Result<String, Error> {
    if !(1..=63).contains(&schema.len()) || schema.contains('\0') {
        return Err(Error::Config(format!("PAVANE_SCHEMA is {schema:?}, and must be 1 to 63 bytes of text")));
    }
    Ok(format!("\"{}\"", schema.replace('"', "\"\"")))
}

fn script(schema: &str, found: usize) -> String {
    let steps = (1..).zip(MIGRATIONS).skip(found);
    let steps = steps.map(|(version, step)| format!("{step}\nINSERT INTO {{}}.pavane_format VALUES ({version});\n"));
    let table = if found == 0 { "CREATE TABLE {}.pavane_format (version integer PRIMARY KEY);\n" } else { "" };
    (table.to_owned() + &steps.collect::<String>()).replace("{}", schema)
}

/// The SQL that brings Pavane's tables in `schema` from format `from` (0 for none) to this release's.
///
/// A service whose tables are up to date runs no DDL, so its database user needs no right to.
pub fn migration_sql(schema: &str, from: usize) -> Result<String, Error> {
    let schema = quoted(schema)?;
    Ok(format!("CREATE SCHEMA IF NOT EXISTS {schema};\n{}", script(&schema, from)))
}

/// A pool in which the tables that a user's SQL creates land in the service's schema.
pub(crate) fn pool(options: PgConnectOptions, schema: &str) -> Result<PgPool, Error> {
    let path = format!("{}, public", quoted(schema)?);
    let pool =
        PgPoolOptions::new().max_connections(16).test_before_acquire(false).acquire_timeout(Duration::from_secs(5));
    let pool = pool.after_connect(move |connection, _| {
        let set = sqlx::query("SELECT set_config('search_path', $1, false)").bind(path.clone());
        Box::pin(async move { set.execute(connection).await.map(drop) })
    });
    Ok(pool.connect_lazy_with(options))
}

async fn migrate(connection: &mut PgConnection, name: &str, schema: &str) -> sqlx::Result<usize> {
    let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    // Replicas that start together take turns.
    sqlx::query("SELECT pg_advisory_xact_lock(hashtext('pavane'), hashtext($1))")
        .bind(name)
        .execute(&mut *transaction)
        .await?;
    let exists = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1), \
                  EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'pavane_format')";
    let (has_schema, has_table): (bool, bool) = sqlx::query_as(exists).bind(name).fetch_one(&mut *transaction).await?;
    if !has_schema {
        transaction.execute(statement(format!("CREATE SCHEMA {schema}"))).await?;
    }
    let found = sqlx::query_scalar(statement(format!("SELECT max(version) FROM {schema}.pavane_format")));
    let found: i32 = if has_table { found.fetch_one(&mut *transaction).await? } else { 0 };
    if (found as usize) < MIGRATIONS.len() {
        transaction.execute(statement(script(schema, found as usize))).await?;
    }
    transaction.commit().await?;
    Ok(found as usize)
}

impl PostgresStore {
    pub async fn open(pool: PgPool, name: &str) -> Result<Self, Error> {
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
        Ok(Self(Arc::new(Inner {
            reads: Reads::new(&format!("{schema}."), "= ANY (translate($1, '[]', '{}')::int8[])"),
            // The timeouts free the locks of a replica that froze, and let a turn go round a caller's open transaction.
            begin: statement(format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; {LOCK_TIMEOUT}; \
                 SET LOCAL idle_in_transaction_session_timeout = '5s'{}",
                if unsynced { "; SET LOCAL synchronous_commit = on" } else { "" }
            )),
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
        Ok(Box::new(PostgresTx { store: self.0.clone(), transaction, savepoint: Savepoint::None }))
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
        Ok(PostgresTx { store: self.store.clone(), transaction, savepoint: Savepoint::None })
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

struct PostgresTx<'c> {
    store: Arc<Inner>,
    transaction: Transaction<'c, Postgres>,
    savepoint: Savepoint,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Savepoint {
    None,
    Lent(Waits),
    /// Set up for the turn's next handler, in the round trip that ended the last one's.
    Spare(Waits),
}

impl PostgresTx<'_> {
    /// The connection, for a statement of Pavane's own. It must not fall under the next handler's savepoint or limits.
    async fn own(&mut self) -> StoreResult<&mut PgConnection> {
        if let Savepoint::Spare(_) = self.savepoint {
            let reset = format!("{}; SET LOCAL statement_timeout TO DEFAULT; {LOCK_TIMEOUT}", sql::RELEASE);
            self.transaction.execute(statement(reset)).await?;
            self.savepoint = Savepoint::None;
        }
        Ok(&mut self.transaction)
    }
}

type Column<T> = Option<Vec<T>>;
type LoadedColumns = (Column<Vec<u8>>, Column<i64>, Column<Option<i64>>, Column<Vec<u8>>, i64, i64, i64);

#[async_trait]
impl Tx for PostgresTx<'_> {
    async fn load(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        let query = sqlx::query_as(self.store.load.clone()).bind(bytes(keys)).bind(self.store.format_table.clone());
        let (keys, versions, dues, values, now, last_row, epoch): LoadedColumns =
            query.fetch_one(self.own().await?).await?;
        let columns = keys.into_iter().flatten().zip(versions.into_iter().flatten());
        let columns = columns.zip(dues.into_iter().flatten().zip(values.into_iter().flatten()));
        let records = columns.map(|((key, version), (due, value))| sql::record((key, version, due, value))).collect();
        Ok(Loaded {
            records,
            now: self.store.shift.apply(Timestamp::from_micros(now)),
            last_row: sql::version(last_row),
            is_serial: false,
            epoch,
        })
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()> {
        let Changes { mut inserts, updates, mut deletes, absent, rows, marks } = changes;
        // No row can be locked for a key that is absent. Inserting one collides with whoever else has, or is about to.
        inserts.extend(absent.iter().cloned().map(Record::placeholder));
        inserts.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        deletes.extend(absent);
        if !(inserts.is_empty() && updates.is_empty() && rows.is_empty()) {
            let query =
                [&inserts, &updates].into_iter().fold(sqlx::query(self.store.write.clone()), |query, records| {
                    query
                        .bind(Vec::from_iter(records.iter().map(|record| &record.key.0[..])))
                        .bind(Vec::from_iter(records.iter().map(|record| sql::column(record.version))))
                        .bind(Vec::from_iter(records.iter().map(|record| record.due.map(Timestamp::micros))))
                        .bind(Vec::from_iter(records.iter().map(|record| &record.value[..])))
                });
            let (ids, bodies): (Vec<_>, Vec<_>) = rows.iter().map(|row| (sql::column(row.id), &row.body[..])).unzip();
            query.bind(ids).bind(bodies).execute(self.own().await?).await?;
        }
        if !deletes.is_empty() {
            sqlx::query(self.store.delete.clone()).bind(bytes(&deletes)).execute(self.own().await?).await?;
        }
        if !marks.is_empty() {
            let (ids, sent): (Vec<_>, Vec<_>) =
                marks.iter().map(|&(id, at)| (sql::column(id), UNSENT + at as i64)).unzip();
            sqlx::query(self.store.mark.clone()).bind(ids).bind(sent).execute(self.own().await?).await?;
        }
        Ok(())
    }

    async fn lend(&mut self, waits: Waits) -> StoreResult<Option<Sql<'_>>> {
        if self.savepoint != Savepoint::Spare(waits) {
            let brief = format!("SET LOCAL statement_timeout = {}; ", SHARED_TURN.as_millis());
            let limits = match waits {
                Waits::Freely => String::new(),
                Waits::Briefly => brief,
                Waits::Never => brief + "SET LOCAL lock_timeout = 1; ",
            };
            self.own().await?.execute(statement(limits + sql::SAVEPOINT)).await?;
        }
        self.savepoint = Savepoint::Lent(waits);
        Ok(Some(Sql::Postgres(&mut self.transaction)))
    }

    async fn take_back(&mut self, keep: bool) -> StoreResult<bool> {
        let (release, rollback) = match std::mem::replace(&mut self.savepoint, Savepoint::None) {
            Savepoint::Lent(waits @ (Waits::Briefly | Waits::Never)) => {
                self.savepoint = Savepoint::Spare(waits);
                ("RELEASE pavane_handler; SAVEPOINT pavane_handler", "ROLLBACK TO pavane_handler")
            }
            _ => (sql::RELEASE, sql::ROLLBACK),
        };
        // A handler that swallowed an error has left the transaction aborted, and the release fails.
        if keep && self.transaction.execute(release).await.is_ok() {
            return Ok(true);
        }
        // A handler that was cut off leaves its statement's error to be read first.
        if self.transaction.execute(rollback).await.is_err() {
            self.transaction.execute(rollback).await?;
        }
        Ok(false)
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        Ok(self.transaction.commit().await?)
    }
}
