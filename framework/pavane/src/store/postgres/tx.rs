//! A turn's transaction on PostgreSQL, and the savepoints under which handlers use it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pavane_protocol::Version;
use sqlx::{Connection, Executor, PgConnection, Postgres, SqlStr, Transaction};

use super::load::Locking;
use super::statements::{set_lock_timeout, set_wait_limit};
use super::write::Writer;
use super::{Inner, PoolOwner};
use crate::store::sql::{self, statement};
use crate::store::watchdog::Watchdog;
use crate::store::{
    ANSWER_TIMEOUT, Changes, IfLocked, Isolation, Key, LOCK_TIMEOUT, Loaded, SHORT_LOCK_TIMEOUT,
    SavepointEnd, SavepointOutcome, Sql, StoreError, StoreResult, Tx, WaitLimit, sql_error,
};

/// How long the end of a savepoint, or a commit, may wait for the user's SQL. That can be a
/// statement which has outlasted its handler, or a deferred trigger.
const USERS_SQL_TIMEOUT: Duration = Duration::from_secs(60);
/// Undoes a handler's work, and leaves the savepoint in place.
const ROLLBACK_ONLY: &str = "ROLLBACK TO pavane_handler";

pub(super) struct PostgresTx<'c> {
    store: Arc<Inner>,
    pub transaction: Transaction<'c, Postgres>,
    watchdog: Watchdog,
    savepoint: Savepoint,
    /// See [`OutboxObservation::witness`](crate::store::OutboxObservation::witness).
    witness: Option<Version>,
    /// Whether the settings that a handler has made are cleared when it returns.
    resets_settings: bool,
    has_short_lock_timeout: bool,
    /// A handler has run, so the commit may have to run the user's deferred triggers.
    has_run_handler: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Savepoint {
    None,
    /// A handler is running under it.
    InUse(WaitLimit),
    /// It is ready for the turn's next handler. It was set up in the round trip that ended the last
    /// handler's savepoint, which saves a round trip for each handler.
    Spare(WaitLimit),
}

/// The two ways to end a savepoint, and what each leaves behind.
struct Endings {
    release: SqlStr,
    after_release: Savepoint,
    rollback: &'static str,
    after_rollback: Savepoint,
}

impl<'c> PostgresTx<'c> {
    pub async fn begin(
        store: &Arc<Inner>,
        connection: &'c mut PgConnection,
        watchdog: &Watchdog,
        isolation: Isolation,
    ) -> StoreResult<Self> {
        let begin = match isolation {
            Isolation::ReadCommitted => &store.statements.begin_read_committed,
            Isolation::AsConfigured => &store.statements.begin_as_configured,
        };
        let witness = store.rewind_detector.witness();
        let transaction = watchdog.run(connection.begin_with(begin.clone())).await?;

        Ok(Self {
            store: store.clone(),
            transaction,
            watchdog: watchdog.clone(),
            savepoint: Savepoint::None,
            witness: Some(witness),
            resets_settings: store.pool_owner == PoolOwner::Pavane,
            has_short_lock_timeout: false,
            has_run_handler: false,
        })
    }

    /// Begins inside the transaction that a caller has open on `connection`. The settings and the
    /// deadlines stay the caller's own.
    pub async fn join(store: Arc<Inner>, connection: &'c mut PgConnection) -> StoreResult<Self> {
        Ok(Self {
            store,
            transaction: connection.begin().await?,
            watchdog: Watchdog::disabled(),
            savepoint: Savepoint::None,
            witness: None,
            resets_settings: false,
            has_short_lock_timeout: false,
            has_run_handler: false,
        })
    }

    async fn execute(&mut self, statement: SqlStr) -> StoreResult<()> {
        let running = self.transaction.execute(statement);
        self.watchdog.run(running).await?;
        Ok(())
    }

    async fn load_once(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded> {
        let connection = &mut *self.transaction;
        let locking = Locking::ForUpdate { reserve, if_locked };
        self.store
            .load(connection, &self.watchdog, keys, locking, self.witness)
            .await
    }

    /// Call this before each of Pavane's own statements, which must not fall under the savepoint or
    /// the limits that were set up for the next handler.
    async fn end_spare_savepoint(&mut self) -> StoreResult<()> {
        if let Savepoint::Spare(_) = self.savepoint {
            let text = format!(
                "{}; SET LOCAL statement_timeout TO DEFAULT; {}",
                sql::RELEASE,
                set_lock_timeout(LOCK_TIMEOUT)
            );
            self.execute(statement(text)).await?;
            self.savepoint = Savepoint::None;
        }
        Ok(())
    }

    fn endings(&self, savepoint: Savepoint) -> Endings {
        let statements = &self.store.statements;
        let release = match savepoint {
            // The turn is shared, so another handler is likely to follow.
            Savepoint::InUse(limit) if self.resets_settings && limit != WaitLimit::Unlimited => {
                return Endings {
                    release: statements.release_for_next.clone(),
                    after_release: Savepoint::Spare(WaitLimit::NoWait),
                    rollback: ROLLBACK_ONLY,
                    after_rollback: Savepoint::Spare(limit),
                };
            }
            _ if self.resets_settings => statements.release_and_reset.clone(),
            _ => SqlStr::from_static(sql::RELEASE),
        };
        Endings {
            release,
            after_release: Savepoint::None,
            rollback: sql::ROLLBACK_AND_RELEASE,
            after_rollback: Savepoint::None,
        }
    }
}

#[async_trait]
impl Tx for PostgresTx<'_> {
    async fn load(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded> {
        self.end_spare_savepoint().await?;
        let mut loaded = self.load_once(keys, reserve, if_locked).await?;

        // The statement saw the outbox as it was before any wait for a lock. A new row's id comes
        // from the clock, so that matters only if the clock is behind the last row.
        let mut is_last_row_outdated = loaded.last_row >= Version::at(loaded.now);
        loop {
            let missed = missed_keys(&loaded, reserve);
            if missed.is_empty() && !is_last_row_outdated {
                return Ok(loaded);
            }

            let mut again = self.load_once(&missed, &missed, if_locked).await?;
            again.records.append(&mut loaded.records);
            again.reserved.append(&mut loaded.reserved);
            loaded = again;

            // A load of no keys has waited for no lock.
            if missed.is_empty() {
                is_last_row_outdated = false;
            }
        }
    }

    async fn shorten_lock_timeout(&mut self) -> StoreResult<()> {
        self.has_short_lock_timeout = true;
        self.execute(statement(set_lock_timeout(SHORT_LOCK_TIMEOUT)))
            .await
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()> {
        self.end_spare_savepoint().await?;
        let writer = Writer {
            connection: &mut self.transaction,
            statements: &self.store.statements,
            watchdog: &self.watchdog,
        };
        writer.write(changes).await
    }

    async fn begin_savepoint(&mut self, wait_limit: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        // A handler might take the timeout of a lock for an answer, so it gets the usual time.
        if self.has_short_lock_timeout {
            self.has_short_lock_timeout = false;
            self.execute(statement(set_lock_timeout(LOCK_TIMEOUT)))
                .await?;
        }

        if self.savepoint != Savepoint::Spare(wait_limit) {
            self.end_spare_savepoint().await?;
            self.execute(statement(set_wait_limit(wait_limit) + sql::SAVEPOINT))
                .await?;
        }
        self.savepoint = Savepoint::InUse(wait_limit);
        self.has_run_handler = true;
        Ok(Some(Sql::Postgres(&mut self.transaction)))
    }

    async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome> {
        let savepoint = std::mem::replace(&mut self.savepoint, Savepoint::None);
        let endings = self.endings(savepoint);

        // After a failed statement the server accepts only a rollback. So the release, or the empty
        // `SELECT`, shows whether one of the handler's statements has failed.
        let ending = match end {
            SavepointEnd::Keep => endings.release,
            SavepointEnd::RollBack => statement(format!("SELECT; {}", endings.rollback)),
        };
        let running = self.transaction.execute(ending);
        let result = after_users_sql(&self.store, &self.watchdog, running).await?;

        if result.is_err() {
            self.execute(SqlStr::from_static(endings.rollback)).await?;
            self.savepoint = endings.after_rollback;
            return Ok(SavepointOutcome::Failed);
        }
        match end {
            SavepointEnd::Keep => {
                self.savepoint = endings.after_release;
                Ok(SavepointOutcome::Kept)
            }
            SavepointEnd::RollBack => {
                self.savepoint = endings.after_rollback;
                Ok(SavepointOutcome::RolledBack)
            }
        }
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        let commit = self.transaction.commit();
        let result = if self.has_run_handler {
            after_users_sql(&self.store, &self.watchdog, commit).await?
        } else {
            self.watchdog.run_within(ANSWER_TIMEOUT, commit).await?
        };
        result.map_err(sql_error::at_commit)
    }
}

/// The keys in `reserve` that a load has neither found nor reserved. Another transaction inserted
/// them while the statement ran.
fn missed_keys(loaded: &Loaded, reserve: &[Key]) -> Vec<Key> {
    let found = loaded.records.iter().map(|record| &record.key);
    let locked: BTreeSet<&Key> = found.chain(&loaded.reserved).collect();
    let missed = reserve.iter().filter(|key| !locked.contains(key));
    missed.cloned().collect()
}

/// Runs a statement that may have to wait for the user's SQL. It waits long, unless another
/// connection shows that the database itself has gone silent.
async fn after_users_sql<T>(
    store: &Inner,
    watchdog: &Watchdog,
    statement: impl Future<Output = sqlx::Result<T>>,
) -> StoreResult<sqlx::Result<T>> {
    tokio::select! { biased;
        result = watchdog.run_within(USERS_SQL_TIMEOUT, statement) => result,
        () = store.connections.until_silence(), if watchdog.is_enabled() => {
            let problem = "the connections to the database have gone silent";
            Err(watchdog.abandon(StoreError::Unavailable(problem.into())))
        }
    }
}
