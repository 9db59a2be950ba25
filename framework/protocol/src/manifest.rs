//! What a build handles, as it tells the tools.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Json, Name, Plan, StepIndex};

/// A service's handlers, and the plans that they were built with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The handlers.
    pub handlers: Vec<HandlerInfo>,
    /// The plan of each saga kind that it takes part in.
    pub plans: Vec<(Name, Plan)>,
    /// The events that its steps emit and its handlers read.
    pub events: Vec<EventShape>,
}

impl Manifest {
    /// The handler with this name.
    pub fn handler(&self, name: &str) -> Option<&HandlerInfo> {
        self.handlers.iter().find(|handler| handler.name == name)
    }

    /// The event with which a step's handler succeeds.
    pub fn output(&self, handler: &str) -> Option<&Name> {
        self.emitted(handler, false)
    }

    /// The event with which a step's handler rejects, if it has one.
    pub fn rejection(&self, handler: &str) -> Option<&Name> {
        self.emitted(handler, true)
    }

    fn emitted(&self, handler: &str, as_rejection: bool) -> Option<&Name> {
        let emitter = (Name::from(handler), as_rejection);
        self.events
            .iter()
            .find(|event| event.emitted_by.contains(&emitter))
            .map(|event| &event.name)
    }
}

/// An event, as one build knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventShape {
    /// The wire name.
    pub name: Name,
    /// The version of its body.
    pub version: u32,
    /// The body's JSON Schema, if its type has one.
    pub schema: Option<Json>,
    /// The step that emits it, as `<kind>.<Step>`, and whether as a rejection.
    pub emitted_by: Vec<(Name, bool)>,
}

/// One handler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandlerInfo {
    /// Unique within its service.
    pub name: Name,
    /// What it is.
    pub kind: HandlerKind,
    /// The names of the events that make it run. For a step these are what it takes from the steps above it.
    pub events: Vec<Name>,
    /// For a step or guest. A manifest of release 0.1 has none, which says nothing about the handler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contract: Option<Contract>,
}

/// What a step or guest does in a saga, and needs from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contract {
    /// Whether it has a `complete`.
    pub complete: bool,
    /// Whether it has a compensation.
    pub compensate: bool,
    /// Whether it has no undo, and was built for a plan that never undoes it: as the pivot, or past it.
    pub is_final: bool,
    /// The events that a step subscribes to, by the step that emits them in its build's plan. They include those that
    /// it only waits for, and for a first step those by which the owner learns how the saga went.
    pub listens_for: BTreeMap<Name, Vec<Name>>,
}

impl Plan {
    /// Whether a step is the pivot or comes after it, so that it is never undone once it has succeeded.
    pub fn is_final(&self, step: StepIndex) -> bool {
        self.pivot()
            .is_some_and(|pivot| pivot == step || self.ancestors(step).contains(pivot))
    }
}

/// What a handler is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandlerKind {
    /// A step of a plan.
    Step {
        /// The saga's kind.
        saga: Name,
        /// The step's name.
        step: Name,
    },
    /// Follows sagas of this kind from outside their plan.
    Guest(Name),
    /// Reacts to an event.
    Reaction,
    /// Reacts to a timer.
    Timer,
    /// Folds events into a read model.
    View,
}
