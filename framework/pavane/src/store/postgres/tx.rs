//! A turn's transaction on PostgreSQL, and the savepoints under which handlers borrow it.

use std::sync::Arc;

use async_trait::async_trait;
use pavane_protocol::Timestamp;
use sqlx::{Executor, PgConnection, Postgres, SqlStr, Transaction};

use super::{Inner, LOCK_TIMEOUT, bytes};
use crate::Sql;
use crate::key::Key;
use crate::store::sql::{self, UNSENT, statement};
use crate::store::{Changes, Fate, Loaded, Record, SHARED_TURN, StoreResult, Tx, Waits};

pub(super) fn limits(waits: Waits) -> String {
    let brief = format!("SET LOCAL statement_timeout = {}; ", SHARED_TURN.as_millis());
    match waits {
        Waits::Freely => String::new(),
        Waits::Briefly => brief,
        Waits::Never => brief + "SET LOCAL lock_timeout = 1; ",
    }
}

pub(super) struct PostgresTx<'c> {
    store: Arc<Inner>,
    pub transaction: Transaction<'c, Postgres>,
    savepoint: Savepoint,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Savepoint {
    None,
    Lent(Waits),
    /// Set up for the turn's next handler, in the round trip that ended the last one's.
    Spare(Waits),
}

impl<'c> PostgresTx<'c> {
    pub fn new(store: Arc<Inner>, transaction: Transaction<'c, Postgres>) -> Self {
        Self { store, transaction, savepoint: Savepoint::None }
    }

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
            self.own().await?.execute(statement(limits(waits) + sql::SAVEPOINT)).await?;
        }
        self.savepoint = Savepoint::Lent(waits);
        Ok(Some(Sql::Postgres(&mut self.transaction)))
    }

    async fn take_back(&mut self, keep: bool) -> StoreResult<Fate> {
        let lent = std::mem::replace(&mut self.savepoint, Savepoint::None);
        let (release, rollback, spare) = match (lent, &self.store.between) {
            (Savepoint::Lent(waits @ (Waits::Briefly | Waits::Never)), Some(between)) => {
                (between.clone(), "ROLLBACK TO pavane_handler", [Waits::Never, waits].map(Savepoint::Spare))
            }
            _ => (SqlStr::from_static(sql::RELEASE), sql::ROLLBACK, [Savepoint::None; 2]),
        };
        // After a failed statement only a rollback is accepted, so the empty `SELECT` shows whether there was one.
        let ended =
            self.transaction.execute(if keep { release } else { statement(format!("SELECT; {rollback}")) }).await;
        if ended.is_err() {
            self.transaction.execute(rollback).await?;
        }
        let fate;
        (fate, self.savepoint) = match ended {
            Ok(_) if keep => (Fate::Kept, spare[0]),
            Ok(_) => (Fate::Dropped, spare[1]),
            Err(_) => (Fate::Failed, spare[1]),
        };
        Ok(fate)
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        Ok(self.transaction.commit().await?)
    }
}
