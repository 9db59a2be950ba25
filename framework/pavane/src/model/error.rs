//! Why a call on a service failed.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{IdError, Name, Version};

/// Why a call on a service failed. Unless a variant says otherwise, nothing was changed.
///
/// Match on the variant for the broad class, or on [`Error::kind`] for the exact cause. Where the
/// database, NATS or your own code raised the error, [`source`](std::error::Error::source) gives
/// that error.
///
/// ```
/// use std::error::Error as _;
///
/// use pavane::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::StoreUnavailable, "no connection is free")
///     .with_source(sqlx::Error::PoolTimedOut);
///
/// assert!(matches!(error, Error::Store(_)));
/// assert_eq!(error.kind(), ErrorKind::StoreUnavailable);
/// assert!(error.is_transient());
/// assert!(error.source().unwrap().is::<sqlx::Error>());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, a handler or a server does not suit the service.
    #[error(transparent)]
    Config(Problem),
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
    /// The id belongs to a saga that was started with another request, or that cannot be started
    /// again.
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
    /// A closure that was passed to the service failed or panicked, or stored data does not fit its
    /// type.
    #[error(transparent)]
    Failed(Problem),
    /// The database cannot be reached, or refused.
    #[error(transparent)]
    Store(Problem),
    /// The store holds something that cannot be read. Trying again does not help, and the message
    /// says what does.
    #[error(transparent)]
    Damaged(Problem),
    /// NATS cannot be reached, or refused. A `cancel` or `finish` may have been committed all the
    /// same.
    #[error(transparent)]
    Broker(Problem),
    /// The service has more work waiting than its limits allow.
    #[error("the service is busy: {cause}. Try again in {} seconds", retry_after.as_secs())]
    Busy {
        /// Which limit is passed.
        cause: String,
        /// When it is worth trying again.
        retry_after: Duration,
    },
    /// The store does not match the stream, and a person has to decide.
    #[error(transparent)]
    Recovery(Problem),
    /// The service has stopped. A call that was under way may have been committed.
    #[error("the service has stopped")]
    Stopped,
}

/// The exact cause of an [`Error`]. Each kind belongs to one variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// [`Error::Config`]: a setting is missing, or has a value that cannot be used.
    InvalidSetting,
    /// [`Error::Config`]: the service's handlers, events and sagas do not fit together.
    InvalidDefinition,
    /// [`Error::Config`]: the call is about a saga, step or view that this service does not have.
    WrongService,
    /// [`Error::Config`]: NATS or the database refused the credentials, or lacks a permission.
    AccessDenied,
    /// [`Error::Config`]: a server, stream or database is not set up as the service needs.
    UnsuitableServer,
    /// [`Error::Invalid`].
    Invalid,
    /// [`Error::TooLarge`].
    TooLarge,
    /// [`Error::Conflict`].
    Conflict,
    /// [`Error::Stale`].
    Stale,
    /// [`Error::Blind`]: the write must say which version it read.
    VersionRequired,
    /// [`Error::NotFound`].
    NotFound,
    /// [`Error::Failed`]: a closure that was passed to the service failed or panicked.
    ClosureFailed,
    /// [`Error::Failed`]: stored data does not fit the type that it was read as.
    TypeMismatch,
    /// [`Error::Store`]: the database cannot be reached.
    StoreUnavailable,
    /// [`Error::Store`]: another transaction holds a lock that the call needs.
    StoreConflict,
    /// [`Error::Store`]: the database refused a statement or a commit.
    StoreRefused,
    /// [`Error::Store`]: the database has restarted or lost commits, and the service is comparing
    /// it with its journal.
    StoreUnverified,
    /// [`Error::Store`]: a record was written by a newer release, and this one cannot read it.
    NewerFormat,
    /// [`Error::Damaged`].
    Damaged,
    /// [`Error::Broker`]: NATS cannot be reached, or did not answer.
    BrokerUnavailable,
    /// [`Error::Broker`]: NATS answered with an error that may pass.
    BrokerRefused,
    /// [`Error::Broker`]: the change is committed, but has not reached the journal yet.
    NotYetDurable,
    /// [`Error::Busy`].
    Busy,
    /// [`Error::Recovery`]: going on could lose data, so a person has to agree first. See
    /// [`Error::resume_code`].
    ConsentRequired,
    /// [`Error::Recovery`]: another database runs under this service's name.
    DuplicateStore,
    /// [`Error::Recovery`]: the store is damaged, and has to be restored or rebuilt.
    CorruptStore,
    /// [`Error::Stopped`].
    Stopped,
}

impl Error {
    /// Makes an error of this kind, in the variant that the kind belongs to.
    ///
    /// [`ErrorKind::TooLarge`], [`ErrorKind::Stale`] and [`ErrorKind::Busy`] have fields of their
    /// own, which this leaves empty. Build those variants directly.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        use ErrorKind::*;

        let message = message.into();
        let problem = |message| Problem {
            kind,
            message,
            consent: None,
            source: None,
        };
        match kind {
            InvalidSetting | InvalidDefinition | WrongService | AccessDenied | UnsuitableServer => {
                Self::Config(problem(message))
            }
            ClosureFailed | TypeMismatch => Self::Failed(problem(message)),
            StoreUnavailable | StoreConflict | StoreRefused | StoreUnverified | NewerFormat => {
                Self::Store(problem(format!("the store failed: {message}")))
            }
            BrokerUnavailable | BrokerRefused | NotYetDurable => {
                Self::Broker(problem(format!("NATS failed: {message}")))
            }
            ConsentRequired | DuplicateStore | CorruptStore => Self::Recovery(problem(message)),
            Damaged => Self::Damaged(problem(message)),
            Invalid => Self::Invalid(message),
            Conflict => Self::Conflict(message),
            NotFound => Self::NotFound(message),
            TooLarge => Self::TooLarge {
                name: message.into(),
                bytes: 0,
                limit: 0,
            },
            Busy => Self::Busy {
                cause: message,
                retry_after: Duration::ZERO,
            },
            Stale => Self::Stale { current: None },
            VersionRequired => Self::Blind,
            Stopped => Self::Stopped,
        }
    }

    /// Keeps the error that caused this one. A variant without a [`Problem`] has no source.
    pub fn with_source(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.with_shared_source(Arc::from(source.into()))
    }

    pub(crate) fn with_shared_source(mut self, source: Source) -> Self {
        if let Some(problem) = self.problem_mut() {
            problem.source = Some(source);
        }
        self
    }

    /// Refuses to go on until a person agrees, and tells them how to.
    pub(crate) fn consent_required(request: ConsentRequest) -> Self {
        let message = format!(
            "{} To go on, start it again with PAVANE_RESUME={}",
            request.explanation, request.code
        );
        Self::Recovery(Problem {
            kind: ErrorKind::ConsentRequired,
            message,
            consent: Some(Box::new(request)),
            source: None,
        })
    }

    /// The exact cause.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Config(problem)
            | Self::Failed(problem)
            | Self::Store(problem)
            | Self::Damaged(problem)
            | Self::Broker(problem)
            | Self::Recovery(problem) => problem.kind,
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::TooLarge { .. } => ErrorKind::TooLarge,
            Self::Conflict(_) => ErrorKind::Conflict,
            Self::Stale { .. } => ErrorKind::Stale,
            Self::Blind => ErrorKind::VersionRequired,
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Busy { .. } => ErrorKind::Busy,
            Self::Stopped => ErrorKind::Stopped,
        }
    }

    /// Whether the same call may succeed later, or on another replica.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Store(_) | Self::Broker(_) | Self::Busy { .. } | Self::Stopped
        )
    }

    /// If a person may overrule this refusal to start: what to set `Config::resume`, or the
    /// variable `PAVANE_RESUME`, to.
    pub fn resume_code(&self) -> Option<&str> {
        let request = self.consent_request()?;
        Some(&request.code)
    }

    pub(crate) fn consent_request(&self) -> Option<&ConsentRequest> {
        match self {
            Self::Recovery(problem) => problem.consent.as_deref(),
            _ => None,
        }
    }

    fn problem_mut(&mut self) -> Option<&mut Problem> {
        match self {
            Self::Config(problem)
            | Self::Failed(problem)
            | Self::Store(problem)
            | Self::Damaged(problem)
            | Self::Broker(problem)
            | Self::Recovery(problem) => Some(problem),
            _ => None,
        }
    }
}

impl From<IdError> for Error {
    fn from(error: IdError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// What a person is asked to agree to.
#[derive(Clone)]
pub(crate) struct ConsentRequest {
    /// What was found, and what going on would do.
    pub explanation: String,
    /// One code, or several with commas between them.
    pub code: String,
}

/// The error that caused another. It is shared, because one failure can answer many callers.
pub(crate) type Source = Arc<dyn std::error::Error + Send + Sync>;

/// The kind, message and source of an [`Error`]. It reads as its message, which includes what the
/// source says.
#[derive(Clone)]
pub struct Problem {
    kind: ErrorKind,
    message: String,
    consent: Option<Box<ConsentRequest>>,
    source: Option<Source>,
}

// The source is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Problem {}
impl RefUnwindSafe for Problem {}

impl std::ops::Deref for Problem {
    type Target = str;

    fn deref(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Leaves the source out, since another library's `Debug` may show a connection's settings.
impl fmt::Debug for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {:?}", self.kind, self.message)
    }
}

impl PartialEq for Problem {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Problem {}

impl std::error::Error for Problem {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let source = self.source.as_deref()?;
        Some(source)
    }
}
