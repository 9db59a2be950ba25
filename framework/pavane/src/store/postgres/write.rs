//! Sends a transaction's changes to PostgreSQL, with one array for each column.

use std::time::Duration;

use pavane_protocol::Timestamp;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryScalar;
use sqlx::{PgConnection, Postgres};

use super::key_array;
use super::statements::Statements;
use crate::store::watchdog::Watchdog;
use crate::store::{
    ANSWER_TIMEOUT, Changes, Key, OutboxRow, Record, SentMark, StoreError, StoreResult, sql,
};

/// The slowest network that a write allows for. It gets one more second for each time that it holds
/// this many bytes.
const SLOWEST_BYTES_PER_SECOND: usize = 256 << 10;

type WriteQuery<'q> = QueryScalar<'q, Postgres, i64, PgArguments>;

pub(super) struct Writer<'a> {
    pub connection: &'a mut PgConnection,
    pub statements: &'a Statements,
    pub watchdog: &'a Watchdog,
}

impl Writer<'_> {
    pub async fn write(mut self, changes: Changes) -> StoreResult<()> {
        let Changes {
            mut inserts,
            updates,
            mut deletes,
            absent,
            rows,
            marks,
        } = changes;

        // An absent key has no row to lock. So a placeholder is inserted and deleted again, which
        // collides with any transaction that has inserted the key, or is about to.
        inserts.extend(absent.iter().cloned().map(Record::placeholder));
        deletes.extend(absent);
        // Two transactions that insert in the same order cannot deadlock on their inserts.
        inserts.sort_unstable_by(|a, b| a.key.cmp(&b.key));

        if !(inserts.is_empty() && updates.is_empty() && rows.is_empty()) {
            self.put(&inserts, &updates, &rows).await?;
        }
        if !deletes.is_empty() {
            self.delete(&deletes).await?;
        }
        if !marks.is_empty() {
            self.mark_sent(&marks).await?;
        }
        Ok(())
    }

    async fn put(
        &mut self,
        inserts: &[Record],
        updates: &[Record],
        rows: &[OutboxRow],
    ) -> StoreResult<()> {
        let query = sqlx::query_scalar(self.statements.write.clone());
        let query = bind_records(query, inserts);
        let query = bind_records(query, updates);
        let query = bind_rows(query, rows);

        let records = inserts.iter().chain(updates);
        let record_bytes: usize = records.map(|record| record.value.len()).sum();
        let row_bytes: usize = rows.iter().map(|row| row.body.len()).sum();
        let extra_seconds = (record_bytes + row_bytes) / SLOWEST_BYTES_PER_SECOND;
        let limit = ANSWER_TIMEOUT + Duration::from_secs(extra_seconds as u64);

        let writing = query.fetch_one(&mut *self.connection);
        let inserted = self.watchdog.run_within(limit, writing).await??;
        if (inserted as usize) < inserts.len() + rows.len() {
            let problem = "another transaction has inserted the same key";
            return Err(StoreError::Conflict(problem.into()));
        }
        Ok(())
    }

    async fn delete(&mut self, keys: &[Key]) -> StoreResult<()> {
        let query = sqlx::query(self.statements.delete.clone())
            .bind(key_array(keys))
            .execute(&mut *self.connection);
        self.watchdog.run(query).await?;
        Ok(())
    }

    async fn mark_sent(&mut self, marks: &[SentMark]) -> StoreResult<()> {
        let query = sqlx::query(self.statements.mark_sent.clone())
            .bind(array(marks, |mark| sql::version_column(mark.row)))
            .bind(array(marks, |mark| sql::sent_column(mark.sequence)))
            .execute(&mut *self.connection);
        self.watchdog.run(query).await?;
        Ok(())
    }
}

fn bind_records<'q>(query: WriteQuery<'q>, records: &'q [Record]) -> WriteQuery<'q> {
    query
        .bind(array(records, |record| &record.key.0[..]))
        .bind(array(records, |record| sql::version_column(record.version)))
        .bind(array(records, |record| record.due.map(Timestamp::micros)))
        .bind(array(records, |record| &record.value[..]))
}

fn bind_rows<'q>(query: WriteQuery<'q>, rows: &'q [OutboxRow]) -> WriteQuery<'q> {
    query
        .bind(array(rows, |row| sql::version_column(row.id)))
        .bind(array(rows, |row| &row.body[..]))
}

/// One column of all the items.
fn array<'a, T, C>(items: &'a [T], column: impl Fn(&'a T) -> C) -> Vec<C> {
    items.iter().map(column).collect()
}
