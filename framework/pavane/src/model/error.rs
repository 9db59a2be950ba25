//! What a call on a service can answer instead of succeeding.

use pavane_protocol::{IdError, Name, Version};

/// Why a call on a service failed. Unless a variant says otherwise, nothing was changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, a handler or the server does not suit the service.
    #[error("{0}")]
    Config(String),
    /// An id, key or value cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// An event or entity is past its limit.
    #[error("`{name}` takes {bytes} bytes, and the limit is {limit}")]
    TooLarge {
        /// The event's or entity's name.
        name: Name,
        /// Its size, with room for an event's headers.
        bytes: usize,
        /// The server's `max_payload`, or the limit for entities.
        limit: usize,
    },
    /// The id belongs to a saga that was started with another request, or that cannot be started again.
    #[error("{0}")]
    Conflict(String),
    /// The entity is not at the version that the caller read.
    #[error("the entity has changed since it was read")]
    Stale {
        /// Its version now, unless it is deleted.
        current: Option<Version>,
    },
    /// The entity exists, and the caller did not say which version it read.
    #[error("the entity exists, so a write must carry the version that it read")]
    Blind,
    /// No saga has this id, or it has been forgotten.
    #[error("{0}")]
    NotFound(String),
    /// A closure that was passed to the service failed or panicked, or stored data does not fit its type.
    #[error("{0}")]
    Failed(String),
    /// The database cannot be reached, or refused.
    #[error("the store failed: {0}")]
    Store(String),
    /// The store holds something that cannot be read. Trying again does not help, and the message says what does.
    #[error("{0}")]
    Damaged(String),
    /// NATS cannot be reached, or refused. A `cancel` or `finish` may have been committed all the same.
    #[error("NATS failed: {0}")]
    Broker(String),
    /// The service has more work waiting than its limits allow.
    #[error("the service is busy: {cause}. Try again in {} seconds", retry_after.as_secs())]
    Busy {
        /// Which limit is passed.
        cause: String,
        /// When it is worth trying again.
        retry_after: std::time::Duration,
    },
    /// The store does not match the stream, and a person has to decide.
    #[error("{0}")]
    Recovery(String),
    /// The service has stopped. A call that was under way may have been committed.
    #[error("the service has stopped")]
    Stopped,
}

impl Error {
    /// Whether the same call may succeed later, or on another replica.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Store(_) | Self::Broker(_) | Self::Busy { .. } | Self::Stopped
        )
    }
}

impl From<IdError> for Error {
    fn from(error: IdError) -> Self {
        Self::Invalid(error.to_string())
    }
}
