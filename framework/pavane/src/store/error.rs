//! Why a call on a store failed.

use super::with_causes;
use std::time::Duration;

use super::STALLED_TURN_TIMEOUT;
use crate::model::cause::Cause;
use crate::model::error::{Error, ErrorKind};

pub(crate) type StoreResult<T> = Result<T, StoreError>;

/// A store's error, sorted by what the caller should do about it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum StoreError {
    /// Another transaction got in the way. Run the turn again.
    #[error(transparent)]
    Conflict(Cause),
    /// The database cannot be reached. To test for an outage, call [`Self::is_unavailable`].
    #[error(transparent)]
    Unavailable(Cause),
    /// An outage that came after a long wait. The statement may only have been too large for a slow
    /// network, or its transaction too slow for the server, so a smaller one may succeed.
    #[error(transparent)]
    TimedOut(Cause),
    /// An outage in which the database answers, but may have lost commits. It cannot be used until
    /// it has been compared with the journal.
    #[error(transparent)]
    Unverified(Cause),
    /// The database refused what it was given.
    #[error(transparent)]
    Data(Cause),
    /// A record or an outbox row is not what was written.
    #[error(transparent)]
    Damaged(Cause),
    /// The database's own file is damaged, so the service has to stop.
    #[error(transparent)]
    Corrupt(Cause),
    /// Only a newer release can read a record or an outbox row.
    #[error(transparent)]
    Newer(Cause),
}

impl StoreError {
    /// Whether this is an outage: the work is not at fault, and may succeed later. A commit that
    /// fails in this way may have succeeded all the same.
    pub fn is_unavailable(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_) | Self::TimedOut(_) | Self::Unverified(_)
        )
    }

    /// Turns an outage into a timeout, if it ended a transaction that had lasted this long.
    ///
    /// PostgreSQL closes the connection of a transaction that slow handlers have left idle. The
    /// next statement then fails at once, as in any outage, although a smaller transaction would
    /// succeed.
    pub fn in_transaction_of(self, length: Duration) -> Self {
        match self {
            Self::Unavailable(cause) if length >= STALLED_TURN_TIMEOUT => Self::TimedOut(cause),
            other => other,
        }
    }

    /// Turns a timeout into a plain outage, where the size of the work cannot have caused it.
    pub fn into_outage(self) -> Self {
        match self {
            Self::TimedOut(cause) => Self::Unavailable(cause),
            other => other,
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let (kind, cause) = match error {
            StoreError::Conflict(cause) => (ErrorKind::StoreConflict, cause),
            StoreError::Unavailable(cause) | StoreError::TimedOut(cause) => {
                (ErrorKind::StoreUnavailable, cause)
            }
            StoreError::Unverified(cause) => (ErrorKind::StoreUnverified, cause),
            StoreError::Data(cause) => (ErrorKind::StoreRefused, cause),
            StoreError::Damaged(cause) => (ErrorKind::Damaged, cause),
            StoreError::Newer(cause) => (ErrorKind::NewerFormat, cause),
            StoreError::Corrupt(cause) => {
                let cause = cause.context("the store's file is damaged").advise(
                    "Move its folder aside, and then put back a backup, or start on an empty \
                     store to rebuild it from the journal",
                );
                (ErrorKind::CorruptStore, cause)
            }
        };
        cause.into_error(kind)
    }
}

impl From<sqlx::Error> for Cause {
    fn from(error: sqlx::Error) -> Self {
        Self::new(with_causes(&error), error)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn the_drivers_error_reaches_the_caller_as_the_source() {
        let error = Error::from(StoreError::from(sqlx::Error::PoolClosed));

        assert_eq!(error.kind(), ErrorKind::StoreUnavailable);
        let source = error.source().unwrap().downcast_ref();
        assert!(matches!(source, Some(sqlx::Error::PoolClosed)));
    }

    #[test]
    fn a_timeout_is_an_outage() {
        let timeout = StoreError::TimedOut("no answer".into());

        assert!(timeout.is_unavailable());
        assert_eq!(Error::from(timeout).kind(), ErrorKind::StoreUnavailable);
    }
}
