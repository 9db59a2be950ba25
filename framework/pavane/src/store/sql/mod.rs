//! What the two SQL back ends share: the meaning of the tables' columns, the statements that read
//! the same on both, and the implementation of [`Session`](super::Session).

mod common_statements;
mod session;

use std::ops::RangeInclusive;
use std::sync::Arc;

use pavane_protocol::{Timestamp, Version};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

pub(super) use self::common_statements::CommonStatements;
pub(super) use self::session::{WHOLE_OUTBOX_TIMEOUT, collect, implement_session};
use super::{DueRecord, Key, MarkedRow, OutboxRow, Record};
use crate::model::error::{Error, ErrorKind};

/// The `sent` column holds this alone while a row is unsent, and this plus the sent mark
/// afterwards. The number's width then never changes, so SQLite marks a row in place instead of
/// writing its body again.
pub(super) const UNSENT: i64 = 1 << 62;

pub(super) const SAVEPOINT: &str = "SAVEPOINT pavane_handler";
pub(super) const RELEASE: &str = "RELEASE pavane_handler";
pub(super) const ROLLBACK_AND_RELEASE: &str = "ROLLBACK TO pavane_handler; RELEASE pavane_handler";

/// A statement that is cheap to clone. Nothing in `text` may come from outside unquoted.
pub(super) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(text)).into_sql_str()
}

/// Refuses tables that a newer release has migrated.
pub(super) fn check_format(found: usize, known: usize) -> Result<(), Error> {
    if found > known {
        return Err(Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the store has format {found}, and this release of Pavane knows up to {known}: \
                 upgrade it"
            ),
        ));
    }
    Ok(())
}

pub(super) fn version(column: i64) -> Version {
    Version(column.unsigned_abs())
}

pub(super) fn version_column(version: Version) -> i64 {
    version.0.cast_signed()
}

/// The value of the `sent` column for a sent mark at this sequence.
pub(super) fn sent_column(sequence: u64) -> i64 {
    UNSENT + sequence as i64
}

/// The ids as a JSON list, which both databases can take apart.
pub(super) fn id_list(ids: &[Version]) -> String {
    serde_json::to_string(ids).unwrap_or_default()
}

// Each function below takes the columns of one row of an answer, as sqlx gives them.

pub(super) fn key(column: Vec<u8>) -> Key {
    Key(column.into())
}

pub(super) fn record(columns: (Vec<u8>, i64, Option<i64>, Vec<u8>)) -> Record {
    let (key_column, version_column, due, value) = columns;
    Record {
        key: key(key_column),
        version: version(version_column),
        due: due.map(Timestamp::from_micros),
        value: value.into(),
    }
}

pub(super) fn due_record((key_column, due): (Vec<u8>, i64)) -> DueRecord {
    DueRecord {
        key: key(key_column),
        due: Timestamp::from_micros(due),
    }
}

pub(super) fn outbox_row((id, body): (i64, Vec<u8>)) -> OutboxRow {
    OutboxRow {
        id: version(id),
        body: body.into(),
    }
}

pub(super) fn marked_row((id, body, sent): (i64, Vec<u8>, i64)) -> MarkedRow {
    MarkedRow {
        row: outbox_row((id, body)),
        sequence: (sent - UNSENT) as u64,
    }
}

/// Both columns are NULL if no row matched.
pub(super) fn id_range(columns: (Option<i64>, Option<i64>)) -> Option<RangeInclusive<Version>> {
    let (lowest, highest) = columns;
    Some(version(lowest?)..=version(highest?))
}
