//! A saga's verdict, as the types of its own rejections express it.

use std::marker::PhantomData;

use pavane_events::Saga;
use pavane_protocol::{Cause, RawVerdict, Signal};
use serde::{Deserialize, Serialize};

use super::event::Event;

/// How a saga was decided.
#[derive(Debug)]
pub enum Verdict<S: Saga> {
    /// Every step succeeded or skipped.
    Committed,
    /// Every step that ran is undone, or will be.
    Aborted(Abort<S>),
}

/// Why a saga was aborted.
#[derive(Debug)]
#[non_exhaustive]
pub enum Abort<S: Saga> {
    /// A step rejected.
    Rejected(S::Rejection),
    /// The saga's deadline passed, or a step's.
    Deadline,
    /// A caller, participant or operator asked.
    Requested {
        /// Who asked.
        by: String,
        /// The reason that they gave.
        why: String,
    },
    /// A step gave up, the parent saga was aborted, or the rejection is one that this build cannot
    /// read.
    Failed(String),
}

impl<S: Saga> Verdict<S> {
    pub(crate) fn of(verdict: &RawVerdict) -> Self {
        match verdict {
            RawVerdict::Commit => Self::Committed,
            RawVerdict::Abort(cause) => Self::Aborted(Abort::of(cause)),
        }
    }

    /// Whether the saga was committed.
    pub fn is_committed(&self) -> bool {
        matches!(self, Self::Committed)
    }
}

impl<S: Saga> Abort<S> {
    pub(crate) fn of(cause: &Cause) -> Self {
        match cause {
            Cause::Rejected(event) => match S::rejection(event) {
                Some(rejection) => Self::Rejected(rejection),
                None => Self::Failed(cause.to_string()),
            },
            Cause::Deadline(_) => Self::Deadline,
            Cause::Requested { by, why } => Self::Requested {
                by: by.clone(),
                why: why.clone(),
            },
            Cause::Failed { .. } | Cause::Parent => Self::Failed(cause.to_string()),
        }
    }
}

/// Where a saga stands, as its owner knows it.
#[derive(Debug)]
pub enum Status<S: Saga> {
    /// It has no verdict.
    Running,
    /// It has a verdict, which some step has yet to carry out.
    Decided(Verdict<S>),
    /// Every step has carried out the verdict.
    Settled(Verdict<S>),
}

/// The body of [`Committed`], [`Aborted`] and [`Settled`]. A turn makes it from the saga's signal.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Announcement {
    pub id: String,
    pub decision: RawVerdict,
}

/// Declares an event type by which a reaction takes one of a saga's signals.
macro_rules! announcement {
    ($(#[$doc:meta])* $name:ident, $signal:expr) => {
        $(#[$doc])*
        #[derive(Debug, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name<S>(Announcement, #[serde(skip)] PhantomData<S>);

        impl<S: Saga> Event for $name<S> {
            const NAME: &'static str = $signal;
            const SIGNAL: Option<(&'static str, &'static str)> = Some((S::KIND, $signal));
        }

        impl<S: Saga> $name<S> {
            /// The id that the saga was started with.
            pub fn id(&self) -> &str {
                &self.0.id
            }

            /// The verdict.
            pub fn verdict(&self) -> Verdict<S> {
                Verdict::of(&self.0.decision)
            }
        }
    };
}

announcement! {
    /// For an `#[on]` handler: a saga of kind `S` was committed.
    Committed, Signal::COMMITTED
}
announcement! {
    /// For an `#[on]` handler: a saga of kind `S` was aborted.
    Aborted, Signal::ABORTED
}
announcement! {
    /// For an `#[on]` handler: every step of a saga of kind `S` has carried out its verdict.
    Settled, Signal::SETTLED
}
