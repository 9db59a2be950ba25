//! A handler as the registry holds it: its definition, under the name by which records know it.

use pavane_events::dynamic::{EventDefinition, SagaDefinition, StepDefinition};
use pavane_protocol::{Name, Role, SagaRef, Topic, VerdictMethods, handler_name};

use super::definition::{HandlerDefinition, Serves};
use crate::record::Obligations;

pub(crate) struct Handler {
    /// Records refer to the handler by this name.
    pub name: Name,
    /// For a step: its name in the plan. It is empty for any other handler.
    pub step: Name,
    /// The view that the handler belongs to.
    pub view: Option<Name>,
    pub spec: HandlerDefinition,
}

/// What a guest or reaction is called within its saga or view: the name that it was given, or else
/// that of its event.
fn short_name(definition: &HandlerDefinition, event: &EventDefinition) -> Name {
    if let Some(name) = &definition.name {
        return name.clone();
    }
    match event.topic() {
        Topic::Saga { kind, signal } => format!("{kind}.{signal}").into(),
        _ => event.name.clone(),
    }
}

impl Handler {
    /// The index of a step must be within its saga's plan.
    pub(super) fn new(definition: HandlerDefinition, view: Option<&str>) -> Self {
        let mut step = Name::default();
        let name = match (&definition.serves, view) {
            (Serves::Step { saga, index, .. }, _) => {
                step = saga.plan().step(*index).name.clone();
                saga.handler_name(*index)
            }
            (Serves::Guest(saga, event), _) => {
                handler_name::guest(saga.kind(), &short_name(&definition, event))
            }
            (Serves::Timer(event), _) => handler_name::timer(&event.name),
            (Serves::Event(event), Some(view)) => {
                handler_name::in_view(view, &short_name(&definition, event))
            }
            (Serves::Event(event), None) => handler_name::reaction(&short_name(&definition, event)),
        };
        Self {
            name,
            step,
            view: view.map(Name::from),
            spec: definition,
        }
    }

    /// The handler's place in a saga's own plan, which may be older or newer than this build's.
    ///
    /// `recorded` is what the handler's record says that it owes. Returns `None` for a step that
    /// the plan does not have.
    pub fn role(&self, saga: Option<&SagaRef>, recorded: Option<Obligations>) -> Option<Role> {
        let owed = recorded.unwrap_or(self.spec.obligations());
        let methods = VerdictMethods {
            compensates: owed.compensation,
            early: self.spec.policy.early,
            completes: owed.completion,
        };
        if !matches!(self.spec.serves, Serves::Step { .. }) {
            return Some(Role::guest(methods));
        }

        let plan = &saga?.plan;
        Some(Role::step(plan, plan.find(&self.step)?, methods))
    }

    /// Whether this is a step that has no compensation because, in this build's plan, it is the
    /// pivot or comes after it.
    pub(super) fn relies_on_being_final(&self) -> bool {
        let Serves::Step { saga, index, .. } = &self.spec.serves else {
            return false;
        };
        self.spec.compensate.is_none() && self.child().is_none() && saga.plan().is_final(*index)
    }

    /// Whether this build counts on the step's never being undone, and the saga's own plan does not
    /// promise that.
    pub fn lacks_undo_for(&self, saga: &SagaRef) -> bool {
        let Serves::Step { saga: own, .. } = &self.spec.serves else {
            return false;
        };
        if own.plan().as_str() == saga.plan.as_str() || !self.relies_on_being_final() {
            return false;
        }
        match saga.plan.find(&self.step) {
            Some(step) => !saga.plan.is_final(step),
            None => false,
        }
    }

    pub(super) fn step_definition(&self) -> Option<&StepDefinition> {
        match &self.spec.serves {
            Serves::Step { saga, index, .. } => Some(saga.step(*index)),
            _ => None,
        }
    }

    /// For a step: the name of the event of its success.
    pub fn output(&self) -> Option<&Name> {
        Some(&self.step_definition()?.output.name)
    }

    /// For a step that is a child saga: that saga.
    pub fn child(&self) -> Option<&SagaDefinition> {
        self.step_definition()?.child.as_ref()
    }

    /// Whether this is a step that may be finished from outside.
    pub fn may_wait(&self) -> bool {
        matches!(self.spec.serves, Serves::Step { may_wait: true, .. })
    }
}
