//! What a handler returns.

use std::fmt;

use pavane_events::{Never, Saga};

use super::failure::{Failure, Transient};

/// The result of a reaction, compensation or completion. `?` means "try again later".
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The result of a step: `Ok(output)`, [`reject`] or [`skip`]. `?` means "try again later".
pub type Outcome<T, R = Never> = std::result::Result<T, Stop<T, R>>;

/// The result of a step that may also [`wait`] to be finished from outside.
pub type Deferred<T, R = Never> = std::result::Result<T, Stop<T, R, true>>;

/// The result of a step that is a child saga `S`: `Ok(request)` to start the child, or [`skip`]
/// with the step's output.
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

/// Ends a step with a rejection, which aborts its saga. What the step wrote, emitted and scheduled
/// is dropped.
pub fn reject<A, T, R, const MAY_WAIT: bool>(rejection: R) -> Result<A, Stop<T, R, MAY_WAIT>> {
    Err(Stop::Rejected(rejection))
}

/// Ends a step as a success with nothing to complete or undo. What the step wrote, emitted and
/// scheduled is dropped.
pub fn skip<A, T, R, const MAY_WAIT: bool>(output: T) -> Result<A, Stop<T, R, MAY_WAIT>> {
    Err(Stop::Skipped(output))
}

/// Commits what the step has done, and leaves its result to
/// [`Service::finish`](crate::Service::finish). The step must return a [`Deferred`].
pub fn wait<T, E: MayWait>() -> Result<T, E> {
    Err(E::WAITS)
}

/// A failure that no retry will cure. The work is parked at once, for a person to look at.
pub fn fatal<T, E: From<Failure>>(reason: impl fmt::Display) -> Result<T, E> {
    Err(Failure::fatal(reason).into())
}

/// The error type of a [`Deferred`]. It is a trait so that the compiler can give advice.
#[diagnostic::on_unimplemented(
    message = "only a step that returns `Deferred` can `wait()`",
    label = "return `Deferred<Output, Rejection>` in place of `Outcome<Output, Rejection>`"
)]
pub trait MayWait {
    const WAITS: Self;
}

#[diagnostic::do_not_recommend]
impl<T, R> MayWait for Stop<T, R, true> {
    const WAITS: Self = Self::Waits;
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
