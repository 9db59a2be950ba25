//! A turn's transaction on SQLite.

use std::sync::Arc;

use async_trait::async_trait;
use pavane_protocol::{Timestamp, Version};
use sqlx::query::Query;
use sqlx::sqlite::SqliteArguments;
use sqlx::{Connection, Executor, Sqlite, SqliteConnection, Transaction};
use tokio::sync::MutexGuard;

use super::batch_statements::{Batch, MAX_WRITTEN};
use super::{Inner, checkpoint, load};
use crate::model::cause::Cause;
use crate::store::{
    Changes, IfLocked, Key, Loaded, OutboxRow, Record, SavepointEnd, SavepointOutcome, SentMark,
    Sql, StoreError, StoreResult, Tx, WaitLimit, sql,
};

type SqliteQuery = Query<'static, Sqlite, SqliteArguments>;

pub(super) struct SqliteTx<'c> {
    store: Arc<Inner>,
    pub transaction: Transaction<'c, Sqlite>,
    /// See [`OutboxObservation::witness`](crate::store::OutboxObservation::witness).
    witness: Option<Version>,
    /// This process's turn to write. A caller's transaction does not queue for it.
    _writer: Option<MutexGuard<'c, ()>>,
}

impl<'c> SqliteTx<'c> {
    pub async fn begin(
        store: &'c Arc<Inner>,
        connection: &'c mut SqliteConnection,
    ) -> StoreResult<Self> {
        let writer = store.writer.lock().await;
        let witness = store.rewind_detector.witness();
        let transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
        Ok(Self {
            store: store.clone(),
            transaction,
            witness: Some(witness),
            _writer: Some(writer),
        })
    }

    /// Begins inside the transaction that a caller has open on `connection`.
    pub async fn join(
        store: Arc<Inner>,
        connection: &'c mut SqliteConnection,
    ) -> StoreResult<Self> {
        let mut transaction = connection.begin().await?;
        // This takes the write lock. A transaction that reads first cannot wait for it later.
        transaction
            .execute("DELETE FROM pavane_format WHERE false")
            .await?;
        Ok(Self {
            store,
            transaction,
            witness: None,
            _writer: None,
        })
    }

    /// Runs a batch statement on all of `items`. `bind` adds the parameters of one item.
    async fn write_all<T: Sync>(
        &mut self,
        batch: Batch,
        items: &[T],
        bind: fn(SqliteQuery, &T) -> SqliteQuery,
    ) -> StoreResult<()> {
        for chunk in items.chunks(MAX_WRITTEN) {
            let mut query = sqlx::query(self.store.batches.get(batch, chunk.len()));
            for item in chunk {
                query = bind(query, item);
            }
            query.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}

fn bind_key(query: SqliteQuery, key: &Key) -> SqliteQuery {
    query.bind(&key.0[..])
}

fn bind_record(query: SqliteQuery, record: &Record) -> SqliteQuery {
    bind_key(query, &record.key)
        .bind(sql::version_column(record.version))
        .bind(record.due.map(Timestamp::micros))
        .bind(&record.value[..])
}

fn bind_row(query: SqliteQuery, row: &OutboxRow) -> SqliteQuery {
    query.bind(sql::version_column(row.id)).bind(&row.body[..])
}

fn bind_mark(query: SqliteQuery, mark: &SentMark) -> SqliteQuery {
    query
        .bind(sql::version_column(mark.row))
        .bind(sql::sent_column(mark.sequence))
}

#[async_trait]
impl Tx for SqliteTx<'_> {
    /// The transaction is the only writer, so it has nothing to reserve and no lock to wait for.
    async fn load(&mut self, keys: &[Key], _: &[Key], _: IfLocked) -> StoreResult<Loaded> {
        load::load(&self.store, &mut self.transaction, keys, self.witness).await
    }

    async fn write(&mut self, mut changes: Changes) -> StoreResult<()> {
        // With one writer, nothing that was read can have changed. So an insert cannot conflict,
        // and the keys that were absent need no check.
        changes.updates.append(&mut changes.inserts);

        self.write_all(Batch::UpsertRecords, &changes.updates, bind_record)
            .await?;
        self.write_all(Batch::DeleteRecords, &changes.deletes, bind_key)
            .await?;
        self.write_all(Batch::AppendToOutbox, &changes.rows, bind_row)
            .await?;
        self.write_all(Batch::MarkSent, &changes.marks, bind_mark)
            .await
    }

    async fn begin_savepoint(&mut self, _: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        self.transaction.execute(sql::SAVEPOINT).await?;
        Ok(Some(Sql::Sqlite(&mut self.transaction)))
    }

    async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome> {
        let (statement, outcome) = match end {
            SavepointEnd::Keep => (sql::RELEASE, SavepointOutcome::Kept),
            SavepointEnd::RollBack => (sql::ROLLBACK_AND_RELEASE, SavepointOutcome::RolledBack),
        };
        // If the savepoint is gone, the handler has ended the transaction, and the turn must not go
        // on without one.
        if let Err(error) = self.transaction.execute(statement).await {
            let cause = Cause::from(error).context("the handler ended its transaction");
            return Err(StoreError::Data(cause));
        }
        Ok(outcome)
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        self.transaction.commit().await?;
        checkpoint::after_commit(&self.store);
        Ok(())
    }
}
