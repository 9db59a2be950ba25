//! The manifest, in which a build of a service describes its handlers and events to the tools.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Json, Name, Plan};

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
        let is_rejection = false;
        self.emitted(handler, is_rejection)
    }

    /// The event with which a step's handler rejects, if it has one.
    pub fn rejection(&self, handler: &str) -> Option<&Name> {
        let is_rejection = true;
        self.emitted(handler, is_rejection)
    }

    fn emitted(&self, handler: &str, is_rejection: bool) -> Option<&Name> {
        let emitter = (Name::from(handler), is_rejection);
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
    /// Each step that emits it, as `<kind>.<Step>`, and whether it is that step's rejection.
    pub emitted_by: Vec<(Name, bool)>,
}

/// One handler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandlerInfo {
    /// The handler's name, which is unique within its service.
    pub name: Name,
    /// Its kind.
    pub kind: HandlerKind,
    /// The names of the events that make it run. For a step, these are the events that it
    /// takes from the steps upstream.
    pub events: Vec<Name>,
    /// The contract of a step or guest. Manifests of release 0.1 have none, so its absence says
    /// nothing about the handler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contract: Option<Contract>,
}

/// What a step or guest does in a saga, and needs from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contract {
    /// Whether it has a completion.
    pub complete: bool,
    /// Whether it has a compensation.
    pub compensate: bool,
    /// Whether it has no compensation, and was built for a plan in which it needs none, because it
    /// is the pivot or downstream of it.
    pub is_final: bool,
    /// The events that a step subscribes to, grouped by the step that emits them in this build's
    /// plan. They include the events that it only waits for. For a first step, they also include
    /// the events from which the owner makes the verdict.
    pub listens_for: BTreeMap<Name, Vec<Name>>,
}

/// The kinds of handler.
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
    /// A guest, which joins sagas of this kind from outside their plan.
    Guest(Name),
    /// A reaction to an event.
    Reaction,
    /// A reaction to a timer.
    Timer,
    /// A view, which folds events into a read model.
    View,
}
