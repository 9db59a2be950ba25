//! Reads records from PostgreSQL by their keys, in one statement.

use pavane_protocol::Version;
use sqlx::postgres::PgRow;
use sqlx::{Decode, FromRow, PgConnection, Postgres, Row, Type};

use super::{Inner, key_array};
use crate::store::watchdog::Watchdog;
use crate::store::{
    ANSWER_TIMEOUT, IfLocked, Key, Loaded, OutboxObservation, StoreError, StoreResult, sql,
};

/// Whether a load locks the records that it finds.
#[derive(Clone, Copy)]
pub(super) enum Locking<'k> {
    None,
    /// See [`Tx::load`](crate::store::Tx::load).
    ForUpdate {
        reserve: &'k [Key],
        if_locked: IfLocked,
    },
}

/// The one row that a load answers with. The first four lists each have an item for every record.
struct Answer {
    keys: Vec<Vec<u8>>,
    versions: Vec<i64>,
    dues: Vec<Option<i64>>,
    values: Vec<Vec<u8>>,
    reserved: Vec<Vec<u8>>,
    /// A record was skipped, because another transaction has locked it.
    met_lock: bool,
    now: i64,
    last_row: i64,
    nearest_to_witness: i64,
    epoch: i64,
}

impl FromRow<'_, PgRow> for Answer {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self {
            keys: list(row, 0)?,
            versions: list(row, 1)?,
            dues: list(row, 2)?,
            values: list(row, 3)?,
            reserved: list(row, 4)?,
            met_lock: row.try_get(5)?,
            now: row.try_get(6)?,
            last_row: row.try_get(7)?,
            nearest_to_witness: row.try_get(8)?,
            epoch: row.try_get(9)?,
        })
    }
}

/// A column that `array_agg` made, which is NULL if it had no items.
fn list<'r, T>(row: &'r PgRow, column: usize) -> sqlx::Result<Vec<T>>
where
    Vec<T>: Decode<'r, Postgres> + Type<Postgres>,
{
    let items: Option<Vec<T>> = row.try_get(column)?;
    Ok(items.unwrap_or_default())
}

impl Inner {
    pub(super) async fn load(
        &self,
        connection: &mut PgConnection,
        watchdog: &Watchdog,
        keys: &[Key],
        locking: Locking<'_>,
        witness: Option<Version>,
    ) -> StoreResult<Loaded> {
        let statement = match locking {
            Locking::None => &self.statements.load_unlocked,
            Locking::ForUpdate { if_locked, .. } => match if_locked {
                IfLocked::Wait => &self.statements.load,
                IfLocked::Fail => &self.statements.load_if_free,
            },
        };
        let mut query = sqlx::query_as(statement.clone())
            .bind(key_array(keys))
            .bind(&self.format_table)
            .bind(witness.map(sql::version_column));
        if let Locking::ForUpdate { reserve, .. } = locking {
            query = query.bind(key_array(reserve));
        }

        let answer: Answer = watchdog
            .run_within(ANSWER_TIMEOUT, query.fetch_one(connection))
            .await??;
        if answer.met_lock {
            let problem = "a record is locked by another transaction";
            return Err(StoreError::Conflict(problem.into()));
        }
        Ok(self.interpret(answer, witness))
    }

    fn interpret(&self, answer: Answer, witness: Option<Version>) -> Loaded {
        let columns = answer
            .keys
            .into_iter()
            .zip(answer.versions)
            .zip(answer.dues)
            .zip(answer.values);
        let records = columns
            .map(|(((key, version), due), value)| sql::record((key, version, due, value)))
            .collect();
        let outbox = OutboxObservation {
            witness,
            nearest: sql::version(answer.nearest_to_witness),
            last_row: sql::version(answer.last_row),
        };

        Loaded {
            records,
            reserved: answer.reserved.into_iter().map(sql::key).collect(),
            now: self.time(answer.now),
            last_row: outbox.last_row,
            is_serial: false,
            epoch: self.rewind_detector.judge(outbox, answer.epoch),
        }
    }
}
