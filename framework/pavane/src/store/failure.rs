//! Sorts a database's errors by what is to be done about them.
//!
//! Only a listed outage is retried for free. Any other error counts against the work that met it.

use super::StoreError;
use crate::Error;
use crate::ErrorKind;
use crate::handler::outcome::with_causes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Another transaction got in the way.
    Conflict,
    /// The connection is of no more use: it has broken, or leads to a server that is going down or is read-only.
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

impl Kind {
    pub fn of(error: &sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(refusal) => {
                let code = refusal.code().unwrap_or_default();
                // A SQLSTATE has five characters, and SQLite's codes have fewer.
                if code.len() == 5 {
                    Self::of_postgres(&code, refusal.message())
                } else {
                    Self::of_sqlite(&code)
                }
            }
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) => {
                Self::Disconnected
            }
            sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed | sqlx::Error::WorkerCrashed => {
                Self::Outage
            }
            sqlx::Error::BeginFailed | sqlx::Error::InvalidSavePointStatement => Self::Disconnected,
            sqlx::Error::Configuration(_) => Self::Login,
            _ => Self::Refused,
        }
    }

    fn of_postgres(code: &str, message: &str) -> Self {
        // PgBouncer has one code for all of its own errors.
        let refusals = [
            "authentication failed",
            "no such ",
            "unsupported startup parameter",
        ];
        let is_refused_by_pooler =
            code == "08P01" && refusals.iter().any(|words| message.contains(words));
        match (code.get(..2).unwrap_or_default(), code) {
            _ if is_refused_by_pooler => Self::Login,
            // A serialisation failure, a deadlock, and the timeouts of a lock and of a statement.
            (_, "40001" | "40P01" | "55P03" | "57014") => Self::Conflict,
            // A read-only server, a transaction that it has ended, and a prepared statement that a pooler has lost.
            ("08" | "57", _) | (_, "25006" | "25P03" | "25P04" | "26000" | "42P05") => {
                Self::Disconnected
            }
            ("53" | "58", _) => Self::Outage,
            ("28" | "3D", _) => Self::Login,
            (_, "42501" | "42P01" | "3F000") => Self::Access,
            _ => Self::Refused,
        }
    }

    fn of_sqlite(code: &str) -> Self {
        match code.parse::<u32>().unwrap_or_default() & 0xff {
            // Busy, and locked.
            5 | 6 => Self::Conflict,
            // Out of memory, interrupted, an I/O error, a full disk, and a lost race for a lock.
            7 | 9 | 10 | 13 | 15 => Self::Outage,
            // No permission, read-only, and a file that cannot be opened.
            3 | 8 | 14 => Self::Access,
            11 | 26 => Self::Corrupt,
            _ => Self::Refused,
        }
    }
}

/// For Pavane's own statements. Its tables may be missing for a while, as they are during a restore.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        let text = with_causes(&error);
        match Kind::of(&error) {
            Kind::Conflict => Self::Conflict(text),
            Kind::Disconnected | Kind::Outage | Kind::Login | Kind::Access => {
                Self::Unavailable(text)
            }
            Kind::Corrupt => Self::Corrupt(text),
            Kind::Refused => Self::Data(text),
        }
    }
}

/// A commit runs the user's deferred triggers, so a missing table or right is the fault of the work.
#[cfg(feature = "postgres")]
pub(super) fn at_commit(error: sqlx::Error) -> StoreError {
    if Kind::of(&error) == Kind::Access {
        StoreError::Data(with_causes(&error))
    } else {
        error.into()
    }
}

/// A start waits only for what may pass by itself.
pub(super) fn at_start(error: sqlx::Error) -> Error {
    let text = with_causes(&error);
    match Kind::of(&error) {
        Kind::Login if text.contains("unsupported startup parameter") => Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the pooler refused the connection: {text}. Add that parameter to its `ignore_startup_parameters`"
            ),
        ),
        Kind::Login => Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the database refused the connection: {text}. Check the user, the password and the database's name"
            ),
        ),
        Kind::Access => Error::new(
            ErrorKind::UnsuitableServer,
            format!(
                "the database refused: {text}. Give the service's user that right. On PostgreSQL, another user can create \
             the tables with the SQL that `pavane migrations` prints"
            ),
        ),
        Kind::Refused => Error::new(
            ErrorKind::UnsuitableServer,
            format!("the database refused: {text}"),
        ),
        _ => StoreError::from(error).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_is_not_listed_counts_against_the_work() {
        for code in [
            "LG001", "P0001", "55000", "40002", "0A000", "42883", "XX000", "23505", "é123",
        ] {
            assert_eq!(Kind::of_postgres(code, ""), Kind::Refused, "{code}");
        }
        assert_eq!(Kind::of_sqlite("1811"), Kind::Refused);
    }

    #[test]
    fn a_poolers_refusal_is_told_from_its_outage() {
        assert_eq!(
            Kind::of_postgres("08P01", "SASL authentication failed"),
            Kind::Login
        );
        assert_eq!(
            Kind::of_postgres("08P01", "query_wait_timeout"),
            Kind::Disconnected
        );
    }
}
