//! The one implementation of [`Session`](crate::store::Session) for both SQL back ends.

use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};

use crate::store::watchdog::Watchdog;
use crate::store::{READ_BYTES, StoreResult};

/// How long a statement may take that has to look at every row of the outbox.
pub(in crate::store) const WHOLE_OUTBOX_TIMEOUT: Duration = Duration::from_secs(120);

/// Reads the rows of an answer, up to [`READ_BYTES`]. Each row has a deadline of its own, so that a
/// slow network is not taken for a silent connection.
pub(in crate::store) async fn collect<T>(
    watchdog: &Watchdog,
    items: impl Stream<Item = sqlx::Result<T>>,
    size: impl Fn(&T) -> usize,
) -> StoreResult<Vec<T>> {
    let mut items = pin!(items);
    let mut collected = Vec::new();
    let mut bytes = 0;
    while bytes < READ_BYTES {
        let Some(item) = watchdog.run(items.try_next()).await? else {
            break;
        };
        bytes += size(&item);
        collected.push(item);
    }
    Ok(collected)
}

/// Implements `Session` for a back end's session type. It is a macro because generic code would
/// have to name every type that it binds or reads in its bounds, for each driver.
///
/// The type must have the fields `connection`, `watchdog` and `store.common`, and the methods
/// `begin_transaction`, `read_records` and `read_clock`.
macro_rules! implement_session {
    ($session:ty) => {
        mod session_impl {
            use std::ops::RangeInclusive;

            use futures_util::TryStreamExt;
            use pavane_protocol::Version;
            use $crate::store::{
                Direction, Isolation, Key, Loaded, MarkedRow, OutboxRow, Record, Schedule, Session,
                StoreResult, Tx, sql,
            };

            #[async_trait::async_trait]
            impl Session for $session {
                async fn begin_at<'s>(
                    &'s mut self,
                    isolation: Isolation,
                ) -> StoreResult<Box<dyn Tx + 's>> {
                    Ok(Box::new(self.begin_transaction(isolation).await?))
                }

                async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
                    self.read_records(keys).await
                }

                async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
                    Ok(self.read_records(keys).await?.records)
                }

                async fn scan(
                    &mut self,
                    from: &Key,
                    until: &Key,
                    limit: usize,
                ) -> StoreResult<Vec<Record>> {
                    let records = sqlx::query_as(self.store.common.scan.clone())
                        .bind(&from.0[..])
                        .bind(&until.0[..])
                        .bind(limit as i64)
                        .fetch(&mut *self.connection)
                        .map_ok(sql::record);
                    sql::collect(&self.watchdog, records, |record| record.value.len()).await
                }

                async fn nth_key(
                    &mut self,
                    from: &Key,
                    until: &Key,
                    count: u64,
                ) -> StoreResult<Option<Key>> {
                    let query = sqlx::query_scalar(self.store.common.nth_key.clone())
                        .bind(&from.0[..])
                        .bind(&until.0[..])
                        .bind(count as i64)
                        .fetch_optional(&mut *self.connection);
                    Ok(self.watchdog.run(query).await?.map(sql::key))
                }

                async fn due(&mut self, limit: usize) -> StoreResult<Schedule> {
                    let query = sqlx::query_as(self.store.common.due.clone())
                        .bind(limit as i64)
                        .fetch(&mut *self.connection)
                        .map_ok(sql::due_record)
                        .try_collect();
                    let records = self.watchdog.run(query).await?;
                    let now = self.read_clock().await?;
                    Ok(Schedule { now, records })
                }

                async fn has_unsent(&mut self, count: u64) -> StoreResult<bool> {
                    let query = sqlx::query(self.store.common.has_unsent.clone())
                        .bind(count.saturating_sub(1) as i64)
                        .fetch_optional(&mut *self.connection);
                    Ok(self.watchdog.run(query).await?.is_some())
                }

                async fn unsent(
                    &mut self,
                    skip: &[Version],
                    limit: usize,
                ) -> StoreResult<Vec<OutboxRow>> {
                    let rows = sqlx::query_as(self.store.common.unsent.clone())
                        .bind(sql::id_list(skip))
                        .bind(limit as i64)
                        .fetch(&mut *self.connection)
                        .map_ok(sql::outbox_row);
                    sql::collect(&self.watchdog, rows, |row| row.body.len()).await
                }

                async fn unsent_range(&mut self) -> StoreResult<Option<RangeInclusive<Version>>> {
                    let query = sqlx::query_as(self.store.common.unsent_range.clone())
                        .fetch_one(&mut *self.connection);
                    Ok(sql::id_range(self.watchdog.run(query).await?))
                }

                async fn sent_range(
                    &mut self,
                    sequence: u64,
                ) -> StoreResult<Option<RangeInclusive<Version>>> {
                    let query = sqlx::query_as(self.store.common.sent_range.clone())
                        .bind(sql::sent_column(sequence))
                        .fetch_one(&mut *self.connection);
                    let limit = sql::WHOLE_OUTBOX_TIMEOUT;
                    let columns = self.watchdog.run_within(limit, query).await??;
                    Ok(sql::id_range(columns))
                }

                async fn sent_after(
                    &mut self,
                    sequence: u64,
                    ids: RangeInclusive<Version>,
                    direction: Direction,
                    limit: usize,
                ) -> StoreResult<Vec<MarkedRow>> {
                    let statement = match direction {
                        Direction::OldestFirst => &self.store.common.sent_after_oldest_first,
                        Direction::NewestFirst => &self.store.common.sent_after_newest_first,
                    };
                    let rows = sqlx::query_as(statement.clone())
                        .bind(sql::sent_column(sequence))
                        .bind(sql::version_column(*ids.start()))
                        .bind(sql::version_column(*ids.end()))
                        .bind(limit as i64)
                        .fetch(&mut *self.connection)
                        .map_ok(sql::marked_row);
                    sql::collect(&self.watchdog, rows, |marked| marked.row.body.len()).await
                }

                async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>> {
                    let rows = sqlx::query_as(self.store.common.rows.clone())
                        .bind(sql::id_list(ids))
                        .fetch(&mut *self.connection)
                        .map_ok(sql::outbox_row);
                    sql::collect(&self.watchdog, rows, |row| row.body.len()).await
                }

                async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>> {
                    let query = sqlx::query_scalar(self.store.common.existing_rows.clone())
                        .bind(sql::id_list(ids))
                        .fetch(&mut *self.connection)
                        .map_ok(sql::version)
                        .try_collect();
                    self.watchdog.run(query).await
                }

                async fn prune(
                    &mut self,
                    before: Version,
                    sequence: u64,
                    limit: usize,
                ) -> StoreResult<u64> {
                    let delete = sqlx::query(self.store.common.prune.clone())
                        .bind(sql::version_column(before))
                        .bind(sql::sent_column(sequence))
                        .bind(limit as i64);

                    let watchdog = self.watchdog.clone();
                    let mut tx = self.begin_transaction(Isolation::ReadCommitted).await?;
                    let deleted = watchdog.run(delete.execute(&mut *tx.transaction)).await?;
                    watchdog.run(tx.transaction.commit()).await?;
                    Ok(deleted.rows_affected())
                }

                async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool> {
                    let insert = sqlx::query(self.store.common.wait_for_row.clone())
                        .bind(sql::version_column(row.id))
                        .bind(Vec::<u8>::new());

                    // The insert waits for whoever holds the id, and is never kept.
                    {
                        let watchdog = self.watchdog.clone();
                        let mut tx = self.begin_transaction(Isolation::ReadCommitted).await?;
                        watchdog.run(insert.execute(&mut *tx.transaction)).await?;
                        watchdog.run(tx.transaction.rollback()).await?;
                    }

                    // Another transaction may have used the same id, so the body is compared too.
                    let found = self.rows(&[row.id]).await?;
                    Ok(found.first() == Some(row))
                }
            }
        }
    };
}

pub(in crate::store) use implement_session;
