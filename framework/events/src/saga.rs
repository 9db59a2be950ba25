//! Sagas and their steps as types.

use std::time::Duration;

use pavane_protocol::{Payload, StepIndex};

use crate::decode::decode;
use crate::dynamic::{SagaDefinition, StepDefinition};
use crate::event::Event;

/// A flow of steps that either all take effect or are all undone. Declare one with `saga!`.
pub trait Saga: Copy + Send + Sync + 'static {
    /// What the first step takes.
    type Request: Event;
    /// An enum with a variant for each step's rejection.
    type Rejection: std::fmt::Debug + Send + Sync;
    /// The name of this kind of saga on the wire.
    const KIND: &'static str;
    /// A parent saga checks this and the next while it is compiled, when no definition exists yet.
    #[doc(hidden)]
    const HAS_PIVOT: bool;
    #[doc(hidden)]
    const CAN_REJECT: bool;

    /// The saga's plan and events as a value. It is built at the first call.
    fn definition() -> &'static SagaDefinition;

    /// The rejection that the event stands for, if it is one that this build can read.
    #[doc(hidden)]
    fn rejection(event: &Payload) -> Option<Self::Rejection>;
}

/// A step of a saga, such as `Checkout::Reserve`.
pub trait Step: Copy + Send + Sync + 'static {
    /// The saga that it belongs to.
    type Saga: Saga;
    /// The event of its success.
    type Output: Event;
    /// The event of its rejection, or [`Never`](crate::Never).
    type Rejection: Event;
    /// Its position in the saga's plan, from 0.
    const INDEX: StepIndex;
}

/// Builds the definition of a saga that `saga!` has already checked.
pub fn define_saga(
    kind: &str,
    plan: &str,
    deadline: Option<Duration>,
    steps: Vec<StepDefinition>,
) -> SagaDefinition {
    let plan = plan.parse().expect("`saga!` writes only checked plans");
    SagaDefinition::new(kind, plan, deadline, steps).expect("`saga!` makes the same checks")
}

/// Decodes the event if it is an `E`.
pub fn decode_rejection<E: Event>(event: &Payload) -> Option<E> {
    if event.name != E::NAME {
        return None;
    }
    decode(event).ok()
}
