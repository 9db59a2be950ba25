//! Sagas and their steps as types, and their verdicts as values.

use std::marker::PhantomData;
use std::time::Duration;

use pavane_protocol::{Cause, Name, Payload, Plan, RawVerdict, StepIndex};
use serde::{Deserialize, Serialize};

use crate::model::event::EventInfo;
use crate::{Event, Result};

/// A flow of steps. Declare one with [`saga!`](crate::model::saga).
pub trait Saga: Copy + Send + Sync + 'static {
    /// What the first step takes.
    type Request: Event;
    /// An enum with a variant for each step's rejection.
    type Rejection: std::fmt::Debug + Send + Sync;
    /// The name of this kind of saga on the wire.
    const KIND: &'static str = Self::INFO.kind;
    #[doc(hidden)]
    const INFO: &'static SagaInfo;

    #[doc(hidden)]
    fn rejection(event: &Payload) -> Option<Result<Self::Rejection>>;
}

/// A step of a saga, such as `Checkout::Reserve`.
pub trait Step: Copy + Send + Sync + 'static {
    /// The saga that it belongs to.
    type Saga: Saga;
    /// The event of its success.
    type Output: Event;
    /// The event of its rejection, or [`Never`].
    type Rejection: Event;
    #[doc(hidden)]
    const INDEX: StepIndex;
}

/// The rejection of a step that has none.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Never {}

#[doc(hidden)]
#[derive(Debug)]
pub struct SagaInfo {
    pub kind: &'static str,
    pub plan: &'static str,
    pub deadline: Option<Duration>,
    pub has_pivot: bool,
    pub can_reject: bool,
    pub steps: &'static [StepInfo],
}

#[doc(hidden)]
#[derive(Debug)]
pub struct StepInfo {
    pub triggers: &'static [EventInfo],
    pub output: EventInfo,
    pub rejection: Option<EventInfo>,
    pub child: Option<&'static SagaInfo>,
}

impl SagaInfo {
    pub fn plan(&self) -> Plan {
        self.plan
            .parse()
            .expect("`saga!` and `SagaInfo`'s other makers write only checked plans")
    }

    pub fn step(&self, index: StepIndex) -> &'static StepInfo {
        &self.steps[usize::from(index)]
    }

    /// The name of the handler that serves a step.
    pub fn handler_name(&self, index: StepIndex) -> Name {
        handler_name(self.kind, &self.plan().step(index).name)
    }
}

pub(crate) fn handler_name(kind: &str, step: &str) -> Name {
    let mut name = Name::from(kind);
    name.push('.');
    name + step
}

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
    /// A step gave up, the parent saga was aborted, or the rejection is one that this build cannot read.
    Failed(String),
}

impl<S: Saga> Verdict<S> {
    pub(crate) fn of(decision: &RawVerdict) -> Self {
        match decision {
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
                Some(Ok(rejection)) => Self::Rejected(rejection),
                _ => Self::Failed(cause.to_string()),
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

/// What each of the three events below holds.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Announcement {
    pub id: String,
    pub decision: RawVerdict,
}

macro_rules! announcement {
    ($(#[$doc:meta])* $name:ident, $word:literal) => {
        $(#[$doc])*
        #[derive(Debug, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name<S>(Announcement, #[serde(skip)] PhantomData<S>);

        impl<S: Saga> Event for $name<S> {
            const NAME: &'static str = $word;
            const SIGNAL: Option<(&'static str, &'static str)> = Some((S::KIND, $word));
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
    Committed, "committed"
}
announcement! {
    /// For an `#[on]` handler: a saga of kind `S` was aborted.
    Aborted, "aborted"
}
announcement! {
    /// For an `#[on]` handler: every step of a saga of kind `S` has carried out its verdict.
    Settled, "ended"
}
