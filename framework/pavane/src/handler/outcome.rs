//! What a handler returns.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::ErrorKind;
use crate::store::{is_conflict, with_causes};
use crate::{Error, Never, Saga};

/// Errors end up in events and records, which have limits of their own.
const MAX_ERROR_BYTES: usize = 2048;
/// A pause that uses no attempt can be asked for without end, so it must not make a busy loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// The result of a reaction, compensation or completion. `?` means "try again later".
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The result of a step: `Ok(output)`, [`reject`] or [`skip`]. `?` means "try again later".
pub type Outcome<T, R = Never> = std::result::Result<T, Stop<T, R>>;

/// The result of a step that may also [`wait`] to be finished from outside.
pub type Deferred<T, R = Never> = std::result::Result<T, Stop<T, R, true>>;

/// The result of a step that is a child saga `S`: `Ok(request)` to start it, or [`skip`] with the step's output.
pub type Child<S, T> = std::result::Result<<S as Saga>::Request, Stop<T, Never>>;

/// Each way in which a step ends other than by plain success.
#[derive(Debug)]
pub enum Stop<T, R, const MAY_WAIT: bool = false> {
    /// See [`reject`].
    Rejected(R),
    /// See [`skip`].
    Skipped(T),
    /// See [`wait`].
    #[non_exhaustive]
    Waits,
    /// The attempt failed.
    Failed(Failure),
}

/// Ends a step with a rejection, which aborts its saga. What the step wrote, emitted and scheduled is dropped.
pub fn reject<A, T, R, const MAY_WAIT: bool>(rejection: R) -> Result<A, Stop<T, R, MAY_WAIT>> {
    Err(Stop::Rejected(rejection))
}

/// Ends a step as a success with nothing to complete or undo. What it wrote, emitted and scheduled is dropped.
pub fn skip<A, T, R, const MAY_WAIT: bool>(output: T) -> Result<A, Stop<T, R, MAY_WAIT>> {
    Err(Stop::Skipped(output))
}

/// Commits what the step has done, and leaves its result to [`Service::finish`](crate::Service::finish).
pub fn wait<T, R>() -> Deferred<T, R> {
    Err(Stop::Waits)
}

/// A failure that no retry will cure. The work is parked at once, for a person to look at.
pub fn fatal<T, E: From<Failure>>(reason: impl fmt::Display) -> Result<T, E> {
    Err(Failure::fatal(reason).into())
}

/// A failed attempt. Any error converts into one.
#[derive(Clone)]
pub struct Failure {
    pub(crate) severity: Severity,
    pub(crate) message: String,
    /// Set if a call on Pavane is what failed.
    pub(crate) error: Option<Box<Error>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    Transient,
    Fatal,
    /// The handler asks to be run again after this long, and no attempt is counted.
    After(Duration),
    /// The work needs a newer build, and is put off until one runs.
    Newer,
    /// A statement lost a deadlock or waited too long for a lock. It is run again, and no attempt is counted.
    Conflict,
    /// It may have failed only by the limits of a shared turn. It is run again alone, and no attempt is counted.
    Crowded,
    /// A test has delayed the work, and no attempt is counted.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    Until(pavane_protocol::Timestamp),
}

impl Failure {
    pub(crate) fn new(severity: Severity, reason: impl fmt::Display) -> Self {
        Self {
            severity,
            message: cut_short(reason.to_string()),
            error: None,
        }
    }

    /// A failure after which the handler is tried again.
    pub fn retry(reason: impl fmt::Display) -> Self {
        Self::new(Severity::Transient, reason)
    }

    /// A failure after which the handler is tried again once `pause` has passed, without using an attempt. It is for
    /// an upstream that says "not now", as with `Retry-After`.
    ///
    /// The pause is kept between 100 ms and a day, and made up to a fifth longer so that retries spread out. The saga's
    /// deadline goes on meanwhile. As after any failure, an outside call counts as one that may have had its effect.
    /// So it is compensated if the saga aborts, and an `at_most_once` step is not called again. In a view, this is the
    /// same as [`Self::retry`].
    ///
    /// ```
    /// # use std::time::Duration;
    /// fn check(status: u16) -> pavane::Result<()> {
    ///     if status == 429 {
    ///         return Err(pavane::Failure::retry_after(Duration::from_secs(30), "the provider limits our rate"));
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

    pub(crate) fn newer(reason: impl fmt::Display) -> Self {
        Self::new(Severity::Newer, reason)
    }

    #[cfg(feature = "testing")]
    pub(crate) fn until(time: pavane_protocol::Timestamp, reason: &str) -> Self {
        Self::new(Severity::Until(time), reason)
    }

    pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Self {
        Self::retry(format_args!(
            "the handler panicked: {}",
            panic_text(&*panic)
        ))
    }

    /// The failure as a caller outside any handler gets it.
    pub(crate) fn into_error(self) -> Error {
        self.error.map_or(
            Error::new(ErrorKind::ClosureFailed, self.message),
            |error| *error,
        )
    }
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

pub(crate) fn cut_short(mut text: String) -> String {
    if text.len() > MAX_ERROR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
        text.push('…');
    }
    text
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The same as `Display`, so that a `main` that returns it prints one plain line.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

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
impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> Transient for E {
    fn into_failure(self) -> Failure {
        let error = self.into();
        if let Some(own) = error.downcast_ref::<Error>() {
            // It ends the process instead of being stored, and a person needs all of it.
            if let Error::Recovery(message) = own {
                return Failure {
                    severity: Severity::Fatal,
                    message: message.to_string(),
                    error: Some(Box::new(own.clone())),
                };
            }
            let hopeless = matches!(
                own,
                Error::Invalid(_) | Error::TooLarge { .. } | Error::Config(_) | Error::Damaged(_)
            );
            let severity = if hopeless {
                Severity::Fatal
            } else {
                Severity::Transient
            };
            return Failure {
                error: Some(Box::new(own.clone())),
                ..Failure::new(severity, own)
            };
        }
        Failure::new(
            if is_conflict(&*error) {
                Severity::Conflict
            } else {
                Severity::Transient
            },
            with_causes(&*error),
        )
    }
}

impl<E: Transient> From<E> for Failure {
    fn from(error: E) -> Self {
        error.into_failure()
    }
}

impl<T, R, E: Transient, const MAY_WAIT: bool> From<E> for Stop<T, R, MAY_WAIT> {
    fn from(error: E) -> Self {
        Self::Failed(error.into_failure())
    }
}

impl<T, R, const MAY_WAIT: bool> From<Failure> for Stop<T, R, MAY_WAIT> {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
