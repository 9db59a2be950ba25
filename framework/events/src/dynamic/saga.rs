//! A saga and its steps as values.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Name, Plan, StepIndex, check_event_name, check_token, handler_name};

use super::EventDefinition;

/// The events of one step of a saga.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepDefinition {
    /// The events that it waits for. The first step has one, which is the saga's request.
    pub triggers: Vec<EventDefinition>,
    /// The event of its success.
    pub output: EventDefinition,
    /// The event of its rejection, if it can reject.
    pub rejection: Option<EventDefinition>,
    /// The saga that it runs, if it is a child saga.
    pub child: Option<SagaDefinition>,
}

impl StepDefinition {
    /// A step that cannot reject, and is no child saga.
    pub fn new(triggers: Vec<EventDefinition>, output: EventDefinition) -> Self {
        Self {
            triggers,
            output,
            rejection: None,
            child: None,
        }
    }

    /// Lets the step reject with this event.
    pub fn with_rejection(mut self, rejection: EventDefinition) -> Self {
        self.rejection = Some(rejection);
        self
    }

    /// Makes the step a child saga.
    pub fn with_child(mut self, child: SagaDefinition) -> Self {
        self.child = Some(child);
        self
    }

    fn can_reject(&self) -> bool {
        self.rejection.is_some() || self.child.as_ref().is_some_and(SagaDefinition::can_reject)
    }

    /// Refuses a step that cannot run at this position of the plan.
    fn check(&self, plan: &Plan, index: StepIndex) -> Result<(), String> {
        if self.triggers.is_empty() {
            return Err("has no trigger".into());
        }
        if self.can_reject() && !plan.may_reject(index) {
            return Err("could reject once the pivot has run".into());
        }
        if let Some(child) = &self.child {
            if self.rejection.is_some() {
                return Err("is a child saga, and rejects with its child's rejections".into());
            }
            if plan.step(index).pivot || child.plan().pivot().is_some() {
                return Err("is a child saga, so it can neither be nor have a pivot".into());
            }
        }

        // The derive has checked the name of an event that has a type.
        let events = self
            .triggers
            .iter()
            .chain([&self.output])
            .chain(&self.rejection);
        for event in events.filter(|event| event.is_untyped()) {
            if let Err(error) = check_event_name(&event.name) {
                return Err(format!("has an event whose name is wrong: {error}"));
            }
        }
        Ok(())
    }
}

/// Why a saga cannot be defined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DefinitionError(String);

/// A kind of saga: its plan, and the events of each step. Clones share one copy.
#[derive(Clone, Debug)]
pub struct SagaDefinition(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    kind: Name,
    plan: Plan,
    deadline: Option<Duration>,
    steps: Vec<StepDefinition>,
}

impl SagaDefinition {
    /// Defines a saga. `steps` has one entry for each step of the plan, in the plan's order.
    ///
    /// # Errors
    ///
    /// Fails if the kind or an event's name is malformed, if the steps do not match the plan, or if
    /// a step could reject once the pivot has run.
    pub fn new(
        kind: &str,
        plan: Plan,
        deadline: Option<Duration>,
        steps: Vec<StepDefinition>,
    ) -> Result<Self, DefinitionError> {
        if let Err(error) = check_token(kind) {
            return Err(DefinitionError(format!("the saga's kind {error}")));
        }
        if steps.len() != plan.steps().len() {
            return Err(DefinitionError(format!(
                "the plan of `{kind}` has {} steps, and {} are defined",
                plan.steps().len(),
                steps.len()
            )));
        }
        for (index, step) in (0..).zip(&steps) {
            if let Err(problem) = step.check(&plan, index) {
                let name = &plan.step(index).name;
                return Err(DefinitionError(format!(
                    "the step `{name}` of `{kind}` {problem}"
                )));
            }
        }

        Ok(Self(Arc::new(Parts {
            kind: kind.into(),
            plan,
            deadline,
            steps,
        })))
    }

    /// The name of this kind of saga on the wire.
    pub fn kind(&self) -> &str {
        &self.0.kind
    }

    /// The names of the steps, and the order in which they run.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// How long after its start a saga of this kind is aborted, unless every step has succeeded.
    pub fn deadline(&self) -> Option<Duration> {
        self.0.deadline
    }

    /// The steps, in the plan's order.
    pub fn steps(&self) -> &[StepDefinition] {
        &self.0.steps
    }

    /// The step at this position. It panics if the plan is shorter.
    pub fn step(&self, index: StepIndex) -> &StepDefinition {
        &self.0.steps[usize::from(index)]
    }

    /// The event that starts the saga.
    pub fn request(&self) -> &EventDefinition {
        &self.step(0).triggers[0]
    }

    /// The name of the handler that serves a step, such as `checkout.Reserve`. It panics if the
    /// plan is shorter.
    pub fn handler_name(&self, index: StepIndex) -> Name {
        handler_name::step(self.kind(), &self.plan().step(index).name)
    }

    fn can_reject(&self) -> bool {
        self.steps().iter().any(StepDefinition::can_reject)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(trigger: &str, output: &str) -> StepDefinition {
        let triggers = vec![EventDefinition::untyped(trigger)];
        StepDefinition::new(triggers, EventDefinition::untyped(output))
    }

    fn define(plan: &str, steps: Vec<StepDefinition>) -> Result<SagaDefinition, String> {
        let saga = SagaDefinition::new("order", plan.parse().unwrap(), None, steps);
        saga.map_err(|error| error.to_string())
    }

    #[test]
    fn steps_that_do_not_match_the_plan_are_refused() {
        let error = define("Place,Ship:1", vec![step("asked", "placed")]).unwrap_err();
        assert_eq!(error, "the plan of `order` has 2 steps, and 1 are defined");
    }

    #[test]
    fn a_malformed_event_name_is_refused() {
        let error = define("Place", vec![step("asked", "has a space")]).unwrap_err();
        assert!(
            error.contains("`Place`") && error.contains("has a space"),
            "{error}"
        );
    }

    #[test]
    fn a_child_that_can_reject_is_refused_after_the_pivot() {
        let rejecting = step("asked", "held").with_rejection(EventDefinition::untyped("refused"));
        let child = define("Hold", vec![rejecting]).unwrap();
        let steps = vec![
            step("asked", "paid"),
            step("paid", "sent").with_child(child),
        ];

        assert!(define("Pay,Ship:1", steps.clone()).is_ok());
        assert_eq!(
            define("Pay!,Ship:1", steps).unwrap_err(),
            "the step `Ship` of `order` could reject once the pivot has run"
        );
    }
}
