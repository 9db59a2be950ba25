//! A failed attempt of a handler, and how any error becomes one.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use pavane_events::__private::IntoUpcastError;
use pavane_events::dynamic::DecodeError;

use crate::model::error::{Error, ErrorKind, Source};
use crate::model::value::entity::EntityError;
use crate::store::{is_conflict, with_causes};

/// Errors end up in events and records, which have limits of their own.
const MAX_ERROR_BYTES: usize = 2048;
/// A pause that uses no attempt can be asked for without end, so it must not make a busy loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

type BoxError = Box<dyn StdError + Send + Sync>;

/// A failed attempt. `?` turns any error into one, which means "try again later".
///
/// # Passing a failure on
///
/// `Failure` does not implement [`std::error::Error`], because Rust would then not let `?` convert
/// every other error into it. `anyhow::Error` has the same limit. A failure dereferences to the
/// error that it was made from, and goes into other error types with that error as its source:
///
/// | Into | Write |
/// |---|---|
/// | `anyhow::Error`, `Box<dyn Error>` | `?` |
/// | An enum made with `thiserror` | `#[from]` or `#[source]` on a field of this type |
/// | `Box<dyn Error + Send + Sync>` | `.map_err(Failure::into_boxed_error)?` |
///
/// ```
/// use std::num::ParseIntError;
///
/// fn parse_cents(text: &str) -> pavane::Result<u64> {
///     Ok(text.parse()?)
/// }
///
/// fn import(text: &str) -> anyhow::Result<u64> {
///     Ok(parse_cents(text)?)
/// }
///
/// assert!(parse_cents("ten").unwrap_err().is::<ParseIntError>());
/// assert!(import("ten").unwrap_err().root_cause().is::<ParseIntError>());
/// ```
///
/// If a handler passes up an `anyhow::Error` or an enum of yours, the attempt is retried like any
/// other, even if a [`Failure::fatal`] went into it.
#[derive(Clone)]
pub struct Failure {
    pub(crate) severity: Severity,
    /// What is logged and stored. It includes what the error's own sources say.
    pub(crate) message: String,
    /// The error that this was made from, or else a [`Reason`].
    error: Source,
}

/// What is done about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    /// The handler is run again after a backoff, until its attempts are used up.
    Transient,
    /// The work is parked at once.
    Fatal,
    /// The handler asks to be run again after this long, and no attempt is counted.
    After(Duration),
    /// The work needs a newer build, and is put off until one runs.
    Newer,
    /// A statement lost a deadlock or waited too long for a lock. It is run again, and no attempt
    /// is counted.
    Conflict,
    /// It may have failed only by the limits of a shared turn. It is run again alone, and no
    /// attempt is counted.
    Crowded,
    /// A test has delayed the work, and no attempt is counted.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    Until(pavane_protocol::Timestamp),
}

/// Stands for the error behind a failure that was made from text alone.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Reason(String);

impl Failure {
    pub(crate) fn new(severity: Severity, reason: impl fmt::Display) -> Self {
        let message = cut_short(reason.to_string());
        Self {
            severity,
            error: Arc::new(Reason(message.clone())),
            message,
        }
    }

    /// A failure after which the handler is tried again.
    pub fn retry(reason: impl fmt::Display) -> Self {
        Self::new(Severity::Transient, reason)
    }

    /// A failure after which the handler is tried again once `pause` has passed, without using an
    /// attempt. It is for a provider that says "not now", as with `Retry-After`.
    ///
    /// The pause is kept between 100 ms and a day, and made up to a fifth longer so that retries
    /// spread out. The saga's deadline goes on meanwhile. As after any failure, an outside call
    /// counts as one that may have had its effect. So it is compensated if the saga aborts, and an
    /// `at_most_once` step is not called again. In a view, this is the same as [`Self::retry`].
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use pavane::Failure;
    ///
    /// fn check(status: u16) -> pavane::Result<()> {
    ///     if status == 429 {
    ///         let pause = Duration::from_secs(30);
    ///         return Err(Failure::retry_after(pause, "the provider limits our rate"));
    ///     }
    ///     Ok(())
    /// }
    /// # assert!(check(429).is_err());
    /// ```
    pub fn retry_after(pause: Duration, reason: impl fmt::Display) -> Self {
        Self::new(
            Severity::After(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
            format_args!("asked to be tried again later: {reason}"),
        )
    }

    /// A failure that parks the work at once.
    pub fn fatal(reason: impl fmt::Display) -> Self {
        Self::new(Severity::Fatal, reason)
    }

    /// Whether this failure parks the work at once, instead of being retried.
    pub fn is_fatal(&self) -> bool {
        self.severity == Severity::Fatal
    }

    /// The failure as a standard error. Its source is the error that the failure was made from.
    pub fn into_boxed_error(self) -> Box<dyn StdError + Send + Sync> {
        Box::new(FailureAsError(self))
    }

    /// A failure after which the work waits for a newer build.
    pub(crate) fn newer(reason: impl fmt::Display) -> Self {
        Self::new(Severity::Newer, reason)
    }

    #[cfg(feature = "testing")]
    pub(crate) fn until(time: pavane_protocol::Timestamp, reason: &str) -> Self {
        Self::new(Severity::Until(time), reason)
    }

    pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Self {
        let text = panic_text(&*panic);
        Self::retry(format_args!("the handler panicked: {text}"))
    }

    /// The same failure with another message, and without the error that it was made from.
    pub(super) fn reworded(self, message: String) -> Self {
        // Callers act on this error, and it holds nothing that its message does not show.
        let is_too_large = matches!(self.error.downcast_ref(), Some(Error::TooLarge { .. }));
        if is_too_large && message == self.message {
            return self;
        }
        Self {
            severity: self.severity,
            error: Arc::new(Reason(message.clone())),
            message,
        }
    }

    /// The failure as a caller outside any handler gets it.
    pub(crate) fn into_error(self) -> Error {
        if let Some(own) = self.error.downcast_ref::<Error>() {
            return own.clone();
        }
        if self.error.is::<Reason>() {
            return Error::new(ErrorKind::ClosureFailed, self.message);
        }
        let kind = if self.error.is::<DecodeError>() {
            ErrorKind::TypeMismatch
        } else {
            ErrorKind::ClosureFailed
        };
        Error::new(kind, self.message).with_shared_source(self.error)
    }

    fn from_boxed(error: BoxError) -> Self {
        let error = match error.downcast::<FailureAsError>() {
            Ok(boxed) => return boxed.0,
            Err(other) => other,
        };
        let error = match error.downcast::<DecodeError>() {
            Ok(boxed) => return Self::from_decode_error(*boxed),
            Err(other) => other,
        };

        let (severity, message) = match error.downcast_ref::<Error>() {
            // This one ends the process instead of being stored, and a person needs all of it.
            Some(own @ Error::Recovery(_)) => (Severity::Fatal, own.to_string()),
            Some(own) => (severity_of(own), cut_short(own.to_string())),
            None if is_conflict(&*error) => (Severity::Conflict, cut_short(with_causes(&*error))),
            None => (Severity::Transient, cut_short(with_causes(&*error))),
        };
        Self {
            severity,
            message,
            error: error.into(),
        }
    }

    fn from_decode_error(error: DecodeError) -> Self {
        let severity = match error {
            DecodeError::Upcast(cause) => return Self::from_boxed(cause),
            DecodeError::NewerVersion { .. } => Severity::Newer,
            _ => Severity::Fatal,
        };
        Self {
            severity,
            message: cut_short(error.to_string()),
            error: Arc::new(error),
        }
    }
}

/// Work is parked at once if the same call on Pavane would fail again.
fn severity_of(error: &Error) -> Severity {
    match error {
        Error::Invalid(_) | Error::TooLarge { .. } | Error::Config(_) | Error::Damaged(_) => {
            Severity::Fatal
        }
        _ => Severity::Transient,
    }
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    if let Some(text) = panic.downcast_ref::<String>() {
        text
    } else if let Some(text) = panic.downcast_ref::<&str>() {
        text
    } else {
        "no message"
    }
}

/// Shortens a message or a reason to what a record may hold.
pub(crate) fn cut_short(mut text: String) -> String {
    if text.len() > MAX_ERROR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
        text.push('…');
    }
    text
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// The same as `Display`, so that a `main` that returns it prints one plain line.
impl fmt::Debug for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Gives the error that the failure was made from. This is also how `thiserror` finds a source.
impl Deref for Failure {
    type Target = dyn StdError + Send + Sync + 'static;

    fn deref(&self) -> &Self::Target {
        &*self.error
    }
}

// The error inside is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Failure {}
impl RefUnwindSafe for Failure {}

/// What `?` can pass up from a handler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an error, so `?` cannot pass it up",
    label = "`?` means \"try again later\"",
    note = "to reject, write `return reject(rejection)`"
)]
pub trait Transient {
    fn into_failure(self) -> Failure;
}

#[diagnostic::do_not_recommend]
impl<E: Into<BoxError>> Transient for E {
    fn into_failure(self) -> Failure {
        Failure::from_boxed(self.into())
    }
}

// This overlaps with the standard `From<T> for T` as soon as a `Failure` converts into a
// `BoxError`. So `Failure` can neither implement `std::error::Error` nor have that one conversion.
impl<E: Transient> From<E> for Failure {
    fn from(error: E) -> Self {
        error.into_failure()
    }
}

impl From<EntityError> for Failure {
    fn from(error: EntityError) -> Self {
        match error {
            EntityError::Refused(error) => error.into(),
            EntityError::Undecodable(error) => error.into(),
            EntityError::WouldDropFields { entity } => Self::newer(format_args!(
                "`{entity}` has fields that this build would drop: raise its `version` if they \
                 were removed on purpose"
            )),
        }
    }
}

/// A [`Failure`] in a form that can implement `std::error::Error`.
struct FailureAsError(Failure);

impl fmt::Display for FailureAsError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl fmt::Debug for FailureAsError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl StdError for FailureAsError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        if self.0.error.is::<Reason>() {
            return None;
        }
        Some(&*self.0.error)
    }
}

impl From<Failure> for Box<dyn StdError> {
    fn from(failure: Failure) -> Self {
        failure.into_boxed_error()
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        Self::new(FailureAsError(failure))
    }
}

impl IntoUpcastError for Failure {
    fn into_upcast_error(self) -> BoxError {
        self.into_boxed_error()
    }
}
