//! Why a call on a store failed.

use std::fmt;
use std::sync::Arc;

use super::with_causes;
use crate::model::error::{Error, ErrorKind, Source};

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
    /// An outage in which a statement was sent, and the wait for its answer was given up. The
    /// statement may only have been too large for a slow network, so a smaller one may succeed.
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
            StoreError::Corrupt(mut cause) => {
                cause.message = format!(
                    "the store's file is damaged: {cause}. Move its folder aside, and then put \
                     back a backup, or start on an empty store to rebuild it from the journal"
                );
                (ErrorKind::CorruptStore, cause)
            }
        };

        let error = Error::new(kind, cause.message);
        match cause.source {
            Some(source) => error.with_shared_source(source),
            None => error,
        }
    }
}

/// The message of a [`StoreError`], and the driver's error if there is one. The message includes
/// what the driver's error says. Make one from a text or from a `sqlx::Error` with `into`.
#[derive(Clone)]
pub(crate) struct Cause {
    message: String,
    source: Option<Source>,
}

impl Cause {
    /// Puts `context` before the message, and keeps the source.
    pub fn context(self, context: &str) -> Self {
        Self {
            message: format!("{context}: {}", self.message),
            source: self.source,
        }
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self {
            message,
            source: None,
        }
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl From<sqlx::Error> for Cause {
    fn from(error: sqlx::Error) -> Self {
        Self {
            message: with_causes(&error),
            source: Some(Arc::new(error)),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Leaves the source out, because the details of a database's error can quote a user's rows.
impl fmt::Debug for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, formatter)
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let source = self.source.as_deref()?;
        Some(source)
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
