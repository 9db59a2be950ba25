//! A turn's transaction on PostgreSQL, and the savepoints under which handlers borrow it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pavane_protocol::{Timestamp, Version};
use sqlx::{Executor, Postgres, SqlStr, Transaction};

use super::statements::{limits, lock_timeout};
use super::{Inner, bytes};
use crate::store::Key;
use crate::store::Sql;
use crate::store::sql::{self, UNSENT, statement};
use crate::store::watchdog::Watchdog;
use crate::store::{
    ANSWER_TIMEOUT, Changes, IfLocked, LOCK_TIMEOUT, Loaded, OutboxRow, Record, SHORT_LOCK_TIMEOUT,
    SavepointOutcome, StoreError, StoreResult, Tx, WaitLimit, sql_error,
};

/// A write gets a second more than other statements for each time that it holds this many bytes.
const SLOWEST_BYTES_PER_SECOND: usize = 256 << 10;
/// How long the end of a handler's savepoint or a commit may wait for the user's SQL: a statement that has outlasted
/// its handler, or a deferred trigger.
const USERS_SQL: Duration = Duration::from_secs(60);

pub(super) struct PostgresTx<'c> {
    store: Arc<Inner>,
    pub transaction: Transaction<'c, Postgres>,
    watchdog: Watchdog,
    savepoint: Savepoint,
    /// See [`OutboxObservation::witness`](crate::store::OutboxObservation::witness).
    witness: Option<Version>,
    /// Whether a handler's settings are cleared when it returns.
    resets: bool,
    is_hurried: bool,
    has_lent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Savepoint {
    None,
    Lent(WaitLimit),
    /// Set up for the turn's next handler, in the round trip that ended the last one's.
    Spare(WaitLimit),
}

impl<'c> PostgresTx<'c> {
    pub fn new(
        store: Arc<Inner>,
        transaction: Transaction<'c, Postgres>,
        watchdog: Watchdog,
        witness: Version,
    ) -> Self {
        Self {
            resets: store.is_own,
            store,
            transaction,
            watchdog,
            savepoint: Savepoint::None,
            witness: Some(witness),
            is_hurried: false,
            has_lent: false,
        }
    }

    /// Part of a caller's transaction, whose settings are the caller's own.
    pub fn joined(store: Arc<Inner>, transaction: Transaction<'c, Postgres>) -> Self {
        Self {
            store,
            transaction,
            watchdog: Watchdog::default(),
            savepoint: Savepoint::None,
            witness: None,
            resets: false,
            is_hurried: false,
            has_lent: false,
        }
    }

    async fn execute(&mut self, statement: SqlStr) -> StoreResult<()> {
        self.watchdog
            .run(self.transaction.execute(statement))
            .await
            .map(drop)
    }

    /// A statement of Pavane's own must not fall under the next handler's savepoint or limits.
    async fn end_spare_savepoint(&mut self) -> StoreResult<()> {
        if let Savepoint::Spare(_) = self.savepoint {
            let locks = lock_timeout(LOCK_TIMEOUT);
            self.execute(statement(format!(
                "{}; SET LOCAL statement_timeout TO DEFAULT; {locks}",
                sql::RELEASE
            )))
            .await?;
            self.savepoint = Savepoint::None;
        }
        Ok(())
    }

    async fn write_rows(
        &mut self,
        inserts: &[Record],
        updates: &[Record],
        rows: &[OutboxRow],
    ) -> StoreResult<()> {
        let mut query = sqlx::query_scalar(self.store.statements.write.clone());
        let mut size: usize = rows.iter().map(|row| row.body.len()).sum();
        for records in [inserts, updates] {
            size += records
                .iter()
                .map(|record| record.value.len())
                .sum::<usize>();
            query = query
                .bind(Vec::from_iter(
                    records.iter().map(|record| &record.key.0[..]),
                ))
                .bind(Vec::from_iter(
                    records.iter().map(|record| sql::column(record.version)),
                ))
                .bind(Vec::from_iter(
                    records
                        .iter()
                        .map(|record| record.due.map(Timestamp::micros)),
                ))
                .bind(Vec::from_iter(
                    records.iter().map(|record| &record.value[..]),
                ));
        }
        let (ids, bodies): (Vec<_>, Vec<_>) = rows
            .iter()
            .map(|row| (sql::column(row.id), &row.body[..]))
            .unzip();
        let writing = query
            .bind(ids)
            .bind(bodies)
            .fetch_one(&mut *self.transaction);
        let limit = ANSWER_TIMEOUT + Duration::from_secs((size / SLOWEST_BYTES_PER_SECOND) as u64);
        let added: i64 = self.watchdog.run_within(limit, writing).await??;
        if (added as usize) < inserts.len() + rows.len() {
            return Err(StoreError::Conflict(
                "another transaction has inserted the same key".into(),
            ));
        }
        Ok(())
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
        let Self {
            store,
            transaction,
            watchdog,
            witness,
            ..
        } = self;
        let mut loaded = store
            .read(
                transaction,
                watchdog,
                keys,
                Some((reserve, if_locked)),
                *witness,
            )
            .await?;
        // The statement saw the log as it was before any wait for a lock. That matters only if the clock is behind it.
        let mut is_outdated = loaded.last_row >= Version::at(loaded.now);
        loop {
            // A key that is neither found nor reserved was inserted by someone else while the statement ran.
            let held = BTreeSet::from_iter(
                loaded
                    .records
                    .iter()
                    .map(|record| &record.key)
                    .chain(&loaded.reserved),
            );
            let missed = Vec::from_iter(reserve.iter().filter(|key| !held.contains(key)).cloned());
            if missed.is_empty() && !is_outdated {
                return Ok(loaded);
            }
            let mut again = store
                .read(
                    transaction,
                    watchdog,
                    &missed,
                    Some((&missed, if_locked)),
                    *witness,
                )
                .await?;
            again.records.append(&mut loaded.records);
            again.reserved.append(&mut loaded.reserved);
            loaded = again;
            is_outdated &= !missed.is_empty();
        }
    }

    async fn shorten_lock_timeout(&mut self) -> StoreResult<()> {
        self.is_hurried = true;
        self.execute(statement(lock_timeout(SHORT_LOCK_TIMEOUT)))
            .await
    }

    async fn write(&mut self, changes: Changes) -> StoreResult<()> {
        self.end_spare_savepoint().await?;
        let Changes {
            mut inserts,
            updates,
            mut deletes,
            absent,
            rows,
            marks,
        } = changes;
        // No row can be locked for a key that is absent. Inserting one collides with whoever else has, or is about to.
        inserts.extend(absent.iter().cloned().map(Record::placeholder));
        inserts.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        deletes.extend(absent);
        if !(inserts.is_empty() && updates.is_empty() && rows.is_empty()) {
            self.write_rows(&inserts, &updates, &rows).await?;
        }
        if !deletes.is_empty() {
            let query = sqlx::query(self.store.statements.delete.clone()).bind(bytes(&deletes));
            self.watchdog
                .run(query.execute(&mut *self.transaction))
                .await?;
        }
        if !marks.is_empty() {
            let (ids, sent): (Vec<_>, Vec<_>) = marks
                .iter()
                .map(|mark| (sql::column(mark.row), UNSENT + mark.sequence as i64))
                .unzip();
            let query = sqlx::query(self.store.statements.mark.clone())
                .bind(ids)
                .bind(sent);
            self.watchdog
                .run(query.execute(&mut *self.transaction))
                .await?;
        }
        Ok(())
    }

    async fn begin_savepoint(&mut self, waits: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        // A handler might take a lock's timeout for an answer.
        if std::mem::take(&mut self.is_hurried) {
            self.execute(statement(lock_timeout(LOCK_TIMEOUT))).await?;
        }
        if self.savepoint != Savepoint::Spare(waits) {
            self.end_spare_savepoint().await?;
            self.execute(statement(limits(waits) + sql::SAVEPOINT))
                .await?;
        }
        self.savepoint = Savepoint::Lent(waits);
        self.has_lent = true;
        Ok(Some(Sql::Postgres(&mut self.transaction)))
    }

    async fn end_savepoint(
        &mut self,
        end: crate::store::SavepointEnd,
    ) -> StoreResult<SavepointOutcome> {
        let keep = end == crate::store::SavepointEnd::Keep;
        let lent = std::mem::replace(&mut self.savepoint, Savepoint::None);
        let statements = &self.store.statements;
        let (release, rollback, spare) = match lent {
            Savepoint::Lent(waits @ (WaitLimit::Brief | WaitLimit::NoWait)) if self.resets => {
                let spare = [WaitLimit::NoWait, waits].map(Savepoint::Spare);
                (
                    statements.reset_for_next.clone(),
                    "ROLLBACK TO pavane_handler",
                    spare,
                )
            }
            _ if self.resets => (
                statements.reset.clone(),
                sql::ROLLBACK,
                [Savepoint::None; 2],
            ),
            _ => (
                SqlStr::from_static(sql::RELEASE),
                sql::ROLLBACK,
                [Savepoint::None; 2],
            ),
        };
        // After a failed statement only a rollback is accepted, so the empty `SELECT` shows whether there was one.
        let ending = self.transaction.execute(if keep {
            release
        } else {
            statement(format!("SELECT; {rollback}"))
        });
        let ended = after_users_sql(&self.store, &self.watchdog, ending).await?;
        if ended.is_err() {
            self.execute(SqlStr::from_static(rollback)).await?;
        }
        let fate;
        (fate, self.savepoint) = match ended {
            Ok(_) if keep => (SavepointOutcome::Kept, spare[0]),
            Ok(_) => (SavepointOutcome::RolledBack, spare[1]),
            Err(_) => (SavepointOutcome::Failed, spare[1]),
        };
        Ok(fate)
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        let result = if self.has_lent {
            after_users_sql(&self.store, &self.watchdog, self.transaction.commit()).await?
        } else {
            self.watchdog
                .run_within(ANSWER_TIMEOUT, self.transaction.commit())
                .await?
        };
        result.map_err(sql_error::at_commit)
    }
}

/// Waits long for a statement, unless other connections show that the silence is the database's.
async fn after_users_sql<T>(
    store: &Inner,
    watchdog: &Watchdog,
    statement: impl Future<Output = sqlx::Result<T>>,
) -> StoreResult<sqlx::Result<T>> {
    tokio::select! { biased;
        result = watchdog.run_within(USERS_SQL, statement) => result,
        () = store.connections.silenced.notified(), if watchdog.is_watching() => {
            Err(watchdog.abandon(StoreError::Unavailable("the connections to the database have gone silent".into()), false))
        }
    }
}
