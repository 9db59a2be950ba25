//! A row from either database.

use pavane::sqlx::postgres::PgRow;
use pavane::sqlx::sqlite::SqliteRow;
use pavane::sqlx::{Decode, Postgres, Row as _, Sqlite, Type};
use pavane::{Error, ErrorKind};
use uuid::Uuid;

use super::failed;
use crate::stored::Stored;

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub fn get<'r, T>(&'r self, column: &str) -> Result<T, Error>
    where
        T: Decode<'r, Sqlite> + Type<Sqlite> + Decode<'r, Postgres> + Type<Postgres>,
    {
        match self {
            Self::Sqlite(row) => row.try_get(column).map_err(failed),
            Self::Postgres(row) => row.try_get(column).map_err(failed),
        }
    }

    /// Reads a column that holds a blob.
    pub fn decode<T: Stored>(&self, column: &str) -> Result<T, Error> {
        T::decode(self.get(column)?)
    }

    /// Reads a column that holds the id of a run or an event.
    pub fn id(&self, column: &str) -> Result<Uuid, Error> {
        Uuid::from_slice(self.get(column)?).map_err(|error| {
            let message = format!("the column `{column}` of the tracker's tables is damaged");
            Error::new(ErrorKind::Damaged, message).with_source(error)
        })
    }
}
