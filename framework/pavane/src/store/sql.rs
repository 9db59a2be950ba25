//! What the two SQL back ends share.

use pavane_protocol::{Timestamp, Version};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::watchdog::Watchdog;
use super::{OutboxRow, Record, StoreResult};
use crate::Error;
use crate::ErrorKind;
use crate::store::Key;

/// The `sent` column holds this plus the row's mark, or this alone while the row is unsent. With the number's width
/// fixed, SQLite marks a row in place instead of writing its body again.
pub(super) const UNSENT: i64 = 1 << 62;

/// How long a statement may take that has to look at every row of the log.
pub(super) const WHOLE_LOG: std::time::Duration = std::time::Duration::from_secs(120);

pub(super) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(std::sync::Arc::<str>::from(text)).into_sql_str()
}

pub(super) fn check_format(found: usize, known: usize) -> Result<(), Error> {
    let newer = format!(
        "the store has format {found}, and this release of Pavane knows up to {known}: upgrade it"
    );
    if found > known {
        Err(Error::new(ErrorKind::UnsuitableServer, newer))
    } else {
        Ok(())
    }
}

pub(super) type RecordColumns = (Vec<u8>, i64, Option<i64>, Vec<u8>);

pub(super) fn record((key, id, due, value): RecordColumns) -> Record {
    Record {
        key: Key(key.into()),
        version: version(id),
        due: due.map(Timestamp::from_micros),
        value: value.into(),
    }
}

pub(super) fn log_row((id, body): (i64, Vec<u8>)) -> OutboxRow {
    OutboxRow {
        id: version(id),
        body: body.into(),
    }
}

pub(super) fn version(column: i64) -> Version {
    Version(column.unsigned_abs())
}

pub(super) fn column(version: Version) -> i64 {
    version.0.cast_signed()
}

/// A JSON list, which both databases can take apart.
pub(super) fn list(ids: &[Version]) -> String {
    serde_json::to_string(ids).unwrap_or_default()
}

/// The statements that read the same on both databases.
pub(super) struct Reads {
    pub scan: SqlStr,
    pub nth_key: SqlStr,
    pub has_unsent: SqlStr,
    pub due: SqlStr,
    pub unsent: SqlStr,
    pub unsent_range: SqlStr,
    pub sent_range: SqlStr,
    pub sent_after_up: SqlStr,
    pub sent_after_down: SqlStr,
    pub rows: SqlStr,
    pub known: SqlStr,
    pub prune: SqlStr,
    pub probe: SqlStr,
}

impl Reads {
    /// `prefix` goes before the tables' names. `in_list` tests membership of the JSON list `$1`.
    pub fn new(prefix: &str, in_list: &str) -> Self {
        let (record, log) = (
            format!("{prefix}pavane_record"),
            format!("{prefix}pavane_log"),
        );
        let unsent = format!("FROM {log} WHERE sent = {UNSENT}");
        let sent_after = format!(
            "SELECT id, body, sent FROM {log} WHERE sent + 0 > $1 AND id BETWEEN $2 AND $3"
        );
        Self {
            scan: statement(format!(
                "SELECT key, version, due, value FROM {record} WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3"
            )),
            nth_key: statement(format!(
                "SELECT key FROM {record} WHERE key >= $1 AND key < $2 ORDER BY key LIMIT 1 OFFSET $3"
            )),
            has_unsent: statement(format!("SELECT id {unsent} LIMIT 1 OFFSET $1")),
            due: statement(format!(
                "SELECT key, due FROM {record} WHERE due IS NOT NULL ORDER BY due LIMIT $1"
            )),
            // Ordering by `sent` too keeps the planner from walking the whole log in id order.
            unsent: statement(format!(
                "SELECT id, body {unsent} AND NOT (id {in_list}) ORDER BY sent, id LIMIT $2"
            )),
            unsent_range: statement(format!("SELECT min(id + 0), max(id + 0) {unsent}")),
            sent_range: statement(format!(
                "SELECT min(id + 0), max(id + 0) FROM {log} WHERE sent > $1"
            )),
            sent_after_up: statement(format!("{sent_after} ORDER BY id LIMIT $4")),
            sent_after_down: statement(format!("{sent_after} ORDER BY id DESC LIMIT $4")),
            rows: statement(format!(
                "SELECT id, body FROM {log} WHERE id {in_list} ORDER BY id"
            )),
            known: statement(format!(
                "SELECT id FROM {log} WHERE id {in_list} ORDER BY id"
            )),
            prune: statement(format!(
                "DELETE FROM {log} WHERE id IN (SELECT id FROM {log} WHERE id < $1 AND id < (SELECT max(id) FROM {log}) \
                 AND sent + 0 > {UNSENT} AND sent + 0 <= $2 ORDER BY id LIMIT $3)"
            )),
            probe: statement(format!(
                "INSERT INTO {log} VALUES ($1, {UNSENT}, $2) ON CONFLICT DO NOTHING"
            )),
        }
    }
}

/// Implements `Session` for a type with the fields `connection`, `watchdog` and `store.reads`, and the methods `open`,
/// `select` and `now`. The two drivers share no trait that this could be written against.
macro_rules! session {
    ($session:ty) => {
        #[async_trait]
        impl Session for $session {
            async fn begin_at<'s>(
                &'s mut self,
                isolation: Isolation,
            ) -> StoreResult<Box<dyn Tx + 's>> {
                Ok(Box::new(self.open(isolation).await?))
            }

            async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
                self.select(keys).await
            }

            async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
                Ok(self.select(keys).await?.records)
            }

            async fn scan(
                &mut self,
                from: &Key,
                until: &Key,
                limit: usize,
            ) -> StoreResult<Vec<Record>> {
                let query = sqlx::query_as(self.store.reads.scan.clone())
                    .bind(&from.0[..])
                    .bind(&until.0[..]);
                let records = query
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
                let query = sqlx::query_scalar(self.store.reads.nth_key.clone())
                    .bind(&from.0[..])
                    .bind(&until.0[..]);
                let key = self
                    .watchdog
                    .run(
                        query
                            .bind(count as i64)
                            .fetch_optional(&mut *self.connection),
                    )
                    .await?;
                Ok(key.map(|key: Vec<u8>| Key(key.into())))
            }

            async fn has_unsent(&mut self, count: u64) -> StoreResult<bool> {
                let query = sqlx::query(self.store.reads.has_unsent.clone())
                    .bind(count.saturating_sub(1) as i64);
                Ok(self
                    .watchdog
                    .run(query.fetch_optional(&mut *self.connection))
                    .await?
                    .is_some())
            }

            async fn due(&mut self, limit: usize) -> StoreResult<$crate::store::Schedule> {
                let query = sqlx::query_as(self.store.reads.due.clone()).bind(limit as i64);
                let due = |(key, due): (Vec<u8>, i64)| $crate::store::DueRecord {
                    key: Key(key.into()),
                    due: Timestamp::from_micros(due),
                };
                let due = self
                    .watchdog
                    .run(query.fetch(&mut *self.connection).map_ok(due).try_collect())
                    .await?;
                Ok($crate::store::Schedule {
                    now: self.read_clock().await?,
                    records: due,
                })
            }

            async fn unsent(
                &mut self,
                skip: &[Version],
                limit: usize,
            ) -> StoreResult<Vec<OutboxRow>> {
                let query = sqlx::query_as(self.store.reads.unsent.clone())
                    .bind(sql::list(skip))
                    .bind(limit as i64);
                let rows = query.fetch(&mut *self.connection).map_ok(sql::log_row);
                sql::collect(&self.watchdog, rows, |row| row.body.len()).await
            }

            async fn unsent_range(
                &mut self,
            ) -> StoreResult<Option<std::ops::RangeInclusive<Version>>> {
                let query = sqlx::query_as(self.store.reads.unsent_range.clone());
                let (low, high): (Option<i64>, Option<i64>) = self
                    .watchdog
                    .run(query.fetch_one(&mut *self.connection))
                    .await?;
                Ok(low
                    .zip(high)
                    .map(|(low, high)| sql::version(low)..=sql::version(high)))
            }

            async fn sent_range(
                &mut self,
                sequence: u64,
            ) -> StoreResult<Option<std::ops::RangeInclusive<Version>>> {
                let query = sqlx::query_as(self.store.reads.sent_range.clone())
                    .bind(UNSENT + sequence as i64);
                let (low, high): (Option<i64>, Option<i64>) = self
                    .watchdog
                    .run_within(sql::WHOLE_LOG, query.fetch_one(&mut *self.connection))
                    .await??;
                Ok(low
                    .zip(high)
                    .map(|(low, high)| sql::version(low)..=sql::version(high)))
            }

            async fn sent_after(
                &mut self,
                sequence: u64,
                ids: std::ops::RangeInclusive<Version>,
                direction: $crate::store::Direction,
                limit: usize,
            ) -> StoreResult<Vec<$crate::store::MarkedRow>> {
                let statement = match direction {
                    $crate::store::Direction::OldestFirst => self.store.reads.sent_after_up.clone(),
                    $crate::store::Direction::NewestFirst => {
                        self.store.reads.sent_after_down.clone()
                    }
                };
                let query = sqlx::query_as(statement).bind(UNSENT + sequence as i64);
                let query = query
                    .bind(sql::column(*ids.start()))
                    .bind(sql::column(*ids.end()))
                    .bind(limit as i64);
                let marked = |(id, body, sent): (i64, Vec<u8>, i64)| $crate::store::MarkedRow {
                    row: sql::log_row((id, body)),
                    sequence: (sent - UNSENT) as u64,
                };
                let rows = query.fetch(&mut *self.connection).map_ok(marked);
                sql::collect(&self.watchdog, rows, |marked| marked.row.body.len()).await
            }

            async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>> {
                let query = sqlx::query_as(self.store.reads.rows.clone()).bind(sql::list(ids));
                let rows = query.fetch(&mut *self.connection).map_ok(sql::log_row);
                sql::collect(&self.watchdog, rows, |row| row.body.len()).await
            }

            async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>> {
                let query = sqlx::query_scalar(self.store.reads.known.clone()).bind(sql::list(ids));
                self.watchdog
                    .run(
                        query
                            .fetch(&mut *self.connection)
                            .map_ok(sql::version)
                            .try_collect(),
                    )
                    .await
            }

            async fn prune(
                &mut self,
                before: Version,
                sequence: u64,
                limit: usize,
            ) -> StoreResult<u64> {
                let query = sqlx::query(self.store.reads.prune.clone()).bind(sql::column(before));
                let query = query.bind(UNSENT + sequence as i64).bind(limit as i64);
                let watchdog = self.watchdog.clone();
                let mut turn = self.open(Isolation::ReadCommitted).await?;
                let deleted = watchdog
                    .run(query.execute(&mut *turn.transaction))
                    .await?
                    .rows_affected();
                watchdog.run(turn.transaction.commit()).await?;
                Ok(deleted)
            }

            async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool> {
                // The insert waits for whoever holds the id, and is never kept.
                let probe = sqlx::query(self.store.reads.probe.clone())
                    .bind(sql::column(row.id))
                    .bind(Vec::<u8>::new());
                {
                    let watchdog = self.watchdog.clone();
                    let mut turn = self.open(Isolation::ReadCommitted).await?;
                    watchdog.run(probe.execute(&mut *turn.transaction)).await?;
                    watchdog.run(turn.transaction.rollback()).await?;
                }
                Ok(self.rows(&[row.id]).await?.first() == Some(row))
            }
        }
    };
}

pub(super) use session;

/// Reads up to [`READ_BYTES`](super::READ_BYTES). Each row has its own deadline, so a slow line is no silent one.
pub(super) async fn collect<T>(
    watchdog: &Watchdog,
    items: impl futures_util::Stream<Item = sqlx::Result<T>>,
    size: impl Fn(&T) -> usize,
) -> StoreResult<Vec<T>> {
    let mut items = std::pin::pin!(items);
    let mut kept = Vec::new();
    let mut bytes = 0;
    while bytes < super::READ_BYTES
        && let Some(item) = watchdog
            .run(futures_util::TryStreamExt::try_next(&mut items))
            .await?
    {
        bytes += size(&item);
        kept.push(item);
    }
    Ok(kept)
}

pub(super) const SAVEPOINT: &str = "SAVEPOINT pavane_handler";
pub(super) const RELEASE: &str = "RELEASE pavane_handler";
pub(super) const ROLLBACK: &str = "ROLLBACK TO pavane_handler; RELEASE pavane_handler";
