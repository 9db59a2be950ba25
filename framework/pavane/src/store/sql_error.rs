//! Sorts a database's errors by what is to be done about them.
//!
//! Only an outage that is listed here is retried for free. Any other error counts against the work
//! that met it, so that no unknown error makes work come back for ever.

use super::error_text::database_error;
use super::{StoreError, with_causes};
use crate::model::error::{Error, ErrorKind};

/// PgBouncer gives all of its own errors one code, so only their words tell them apart.
const POOLER_CODE: &str = "08P01";
const UNSUPPORTED_PARAMETER: &str = "unsupported startup parameter";
const POOLER_LOGIN_REFUSALS: [&str; 3] =
    ["authentication failed", "no such ", UNSUPPORTED_PARAMETER];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SqlErrorClass {
    /// Another transaction got in the way.
    Conflict,
    /// A statement ran out of time, or SQLite was busy. Pavane's own statements are quick, so for
    /// them this means that another transaction got in the way. A user's statement may just be
    /// slow.
    Busy,
    /// The connection is of no more use: it has broken, or leads to a server that is going down or
    /// is read-only.
    Disconnected,
    /// The server lacks something for now, such as disk space or a free connection.
    Outage,
    /// The server does not let this user in, or has no such database.
    Login,
    /// A table is missing, or the user has no right to it.
    Access,
    /// The database's file is damaged.
    Corrupt,
    /// The database refused what it was given.
    Refused,
}

impl SqlErrorClass {
    pub fn of(error: &sqlx::Error) -> Self {
        use sqlx::Error::*;

        match error {
            Database(answer) => Self::of_answer(answer.as_ref()),
            Io(_) | Tls(_) | Protocol(_) => Self::Disconnected,
            BeginFailed | InvalidSavePointStatement => Self::Disconnected,
            PoolTimedOut | PoolClosed | WorkerCrashed => Self::Outage,
            Configuration(_) => Self::Login,
            _ => Self::Refused,
        }
    }

    fn of_answer(answer: &dyn sqlx::error::DatabaseError) -> Self {
        let code = answer.code().unwrap_or_default();
        // A SQLSTATE has five characters, and SQLite's codes have fewer.
        if code.len() == 5 {
            Self::of_postgres(&code, answer.message())
        } else {
            Self::of_sqlite(&code)
        }
    }

    fn of_postgres(code: &str, message: &str) -> Self {
        let is_in_message = |words: &&str| message.contains(words);
        if code == POOLER_CODE && POOLER_LOGIN_REFUSALS.iter().any(is_in_message) {
            return Self::Login;
        }

        match code {
            // A serialisation failure, a deadlock, and the timeout of a lock.
            "40001" | "40P01" | "55P03" => Self::Conflict,
            // The timeout of a statement.
            "57014" => Self::Busy,
            // A read-only server, and a transaction that the server has ended.
            "25006" | "25P03" | "25P04" => Self::Disconnected,
            // A prepared statement that a pooler has lost.
            "26000" | "42P05" => Self::Disconnected,
            // A missing right, table or schema.
            "42501" | "42P01" | "3F000" => Self::Access,
            _ => Self::of_postgres_family(code.get(..2).unwrap_or_default()),
        }
    }

    /// The first two characters of a SQLSTATE name its family.
    fn of_postgres_family(family: &str) -> Self {
        match family {
            // A broken connection, and a server that is shutting down or starting.
            "08" | "57" => Self::Disconnected,
            // Too few resources, and an error of the server's system.
            "53" | "58" => Self::Outage,
            // Wrong credentials, and an unknown database.
            "28" | "3D" => Self::Login,
            _ => Self::Refused,
        }
    }

    fn of_sqlite(code: &str) -> Self {
        // The low byte of an extended code is the primary code.
        match code.parse::<u32>().unwrap_or_default() & 0xff {
            // Busy, and locked.
            5 | 6 => Self::Busy,
            // Out of memory, interrupted, an I/O error, a full disk, and a lost race for a lock.
            7 | 9 | 10 | 13 | 15 => Self::Outage,
            // No permission, read-only, and a file that cannot be opened.
            3 | 8 | 14 => Self::Access,
            // A malformed file, and a file that is no database.
            11 | 26 => Self::Corrupt,
            _ => Self::Refused,
        }
    }
}

/// Whether a handler's error was caused by a statement that another transaction got in the way of.
pub(crate) fn is_conflict(error: &(dyn std::error::Error + 'static)) -> bool {
    database_error(error)
        .is_some_and(|answer| SqlErrorClass::of_answer(answer) == SqlErrorClass::Conflict)
}

/// Sorts the error of one of Pavane's own statements.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        use SqlErrorClass::*;

        match SqlErrorClass::of(&error) {
            Conflict | Busy => Self::Conflict(error.into()),
            // Pavane's tables may be missing for a while, as they are during a restore.
            Disconnected | Outage | Login | Access => Self::Unavailable(error.into()),
            Corrupt => Self::Corrupt(error.into()),
            Refused => Self::Data(error.into()),
        }
    }
}

/// Sorts the error of a commit. A commit runs the user's deferred triggers, so a missing table or
/// right is the fault of the work.
#[cfg(feature = "postgres")]
pub(super) fn at_commit(error: sqlx::Error) -> StoreError {
    match SqlErrorClass::of(&error) {
        // The source is left out, because the details of a broken constraint quote the user's row.
        SqlErrorClass::Access | SqlErrorClass::Refused => {
            StoreError::Data(with_causes(&error).into())
        }
        _ => error.into(),
    }
}

/// Sorts an error that comes while the store is opened. A start is retried after a transient error,
/// so only what may pass by itself is one.
pub(super) fn at_start(error: sqlx::Error) -> Error {
    let text = with_causes(&error);
    let refusal = match SqlErrorClass::of(&error) {
        SqlErrorClass::Login if text.contains(UNSUPPORTED_PARAMETER) => Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the pooler refused the connection: {text}. Add that parameter to its \
                 `ignore_startup_parameters`"
            ),
        ),
        SqlErrorClass::Login => Error::new(
            ErrorKind::AccessDenied,
            format!(
                "the database refused the connection: {text}. Check the user, the password and \
                 the database's name"
            ),
        ),
        SqlErrorClass::Access => Error::new(
            ErrorKind::AccessDenied,
            format!(
                "the database refused: {text}. Give the service's user that right. On PostgreSQL, \
                 another user can create the tables with the SQL that `pavane migrations` prints"
            ),
        ),
        SqlErrorClass::Refused => Error::new(
            ErrorKind::UnsuitableServer,
            format!("the database refused: {text}"),
        ),
        _ => return StoreError::from(error).into(),
    };
    refusal.with_source(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_is_not_listed_counts_against_the_work() {
        for code in [
            "LG001", "P0001", "55000", "40002", "0A000", "42883", "XX000", "23505", "é123",
        ] {
            let class = SqlErrorClass::of_postgres(code, "");
            assert_eq!(class, SqlErrorClass::Refused, "{code}");
        }
        assert_eq!(SqlErrorClass::of_sqlite("1811"), SqlErrorClass::Refused);
    }

    #[test]
    fn a_poolers_refusal_is_told_from_its_outage() {
        assert_eq!(
            SqlErrorClass::of_postgres("08P01", "SASL authentication failed"),
            SqlErrorClass::Login
        );
        assert_eq!(
            SqlErrorClass::of_postgres("08P01", "query_wait_timeout"),
            SqlErrorClass::Disconnected
        );
    }
}
