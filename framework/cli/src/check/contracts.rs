//! Finds steps that do not fit the plan which their owner starts.
//!
//! Each build has its own copy of a plan and its events, and the copies of two teams or two
//! releases may differ.

use std::fmt;

use pavane::protocol::{Contract, HandlerInfo, Manifest, Name, Plan, StepIndex};
use pavane_tracker::flows::{self, Manifests};

use super::lookup::{find_contract, services_with};

/// What would stall a new saga, or leave it half compensated, once the services are as in `after`.
pub fn mismatched(running: &Manifests, after: &Manifests) -> Vec<String> {
    let mut problems = Vec::new();
    for (kind, plan) in flows::plans(after) {
        let steps = plan
            .steps()
            .iter()
            .map(|step| ServedStep::find(after, &kind, &step.name))
            .collect();
        let check = PlanCheck {
            running,
            plan: &plan,
            steps,
        };
        for index in plan.all().iter() {
            problems.extend(check.step_problems(index));
        }
    }
    problems
}

/// One owner's plan, with the handlers that would serve it.
struct PlanCheck<'a> {
    running: &'a Manifests,
    plan: &'a Plan,
    /// By the step's index. A step that nobody serves is `None`, and another check reports that.
    steps: Vec<Option<ServedStep<'a>>>,
}

impl PlanCheck<'_> {
    fn step(&self, index: StepIndex) -> Option<&ServedStep<'_>> {
        self.steps[usize::from(index)].as_ref()
    }

    fn step_problems(&self, index: StepIndex) -> Vec<String> {
        let Some(step) = self.step(index) else {
            return Vec::new();
        };
        let mut problems = Vec::new();
        if step.contract().is_some_and(|contract| contract.is_final) && !self.plan.is_final(index) {
            problems.push(format!(
                "{} has no undo in {}, which built it as the pivot or past it, \
                 and its owner's plan may undo it",
                step.handler.name, step.service
            ));
        }
        problems.extend(self.input_problems(index, step));
        problems.extend(self.unheard_by_owner(index, step));
        problems
    }

    /// Compares the events that a step takes with those that the steps directly upstream emit.
    fn input_problems(&self, index: StepIndex, step: &ServedStep<'_>) -> Vec<String> {
        let parents = self.plan.step(index).parents;
        // The first step takes the request.
        if parents.is_empty() {
            return Vec::new();
        }
        let mut outputs = Vec::new();
        for parent in parents.iter() {
            let Some(parent) = self.step(parent) else {
                return Vec::new();
            };
            if let Some(event) = parent.output() {
                outputs.push((parent, event));
            }
        }

        // A renamed event would fail both checks, and should be reported once.
        let problems = unemitted_inputs(step, &outputs);
        if !problems.is_empty() {
            return problems;
        }
        self.unheard_outputs(step, &outputs)
    }

    fn unheard_outputs(&self, step: &ServedStep<'_>, outputs: &[Output<'_>]) -> Vec<String> {
        let mut problems = Vec::new();
        for &(parent, event) in outputs {
            if self.would_miss(step, parent, event)
                && let Some(why) = step.plan_difference(parent)
            {
                problems.push(format!("{}: {why}", never_heard(step, parent, event)));
            }
        }
        problems
    }

    /// The owner has to hear every rejection, and the successes by which it reaches its verdict.
    fn unheard_by_owner(&self, index: StepIndex, step: &ServedStep<'_>) -> Vec<String> {
        let Some(owner) = self.step(0) else {
            return Vec::new();
        };
        let mut needed = Vec::new();
        if self.plan.watched_by_owner().contains(index)
            && let Some(output) = step.output()
        {
            needed.push(output);
        }
        if let Some(rejection) = step.manifest.rejection(&step.handler.name) {
            needed.push(rejection);
        }

        needed
            .into_iter()
            .filter(|event| self.would_miss(owner, step, event))
            .map(|event| never_heard(owner, step, event))
            .collect()
    }

    /// Whether `listener` is known to have no subscription to an event of `emitter`.
    fn would_miss(
        &self,
        listener: &ServedStep<'_>,
        emitter: &ServedStep<'_>,
        event: &Name,
    ) -> bool {
        // Within one service a step's result is handed on directly.
        if listener.service == emitter.service {
            return false;
        }
        let Some(contract) = listener.contract() else {
            return false;
        };
        // A service keeps the subscriptions of its last build for the plans that need them.
        let old_contract = find_contract(self.running, &listener.handler.name);
        !listens_for(contract, event) && !old_contract.is_some_and(|old| listens_for(old, event))
    }
}

/// A step, and the event that it emits when it succeeds.
type Output<'a> = (&'a ServedStep<'a>, &'a Name);

fn unemitted_inputs(step: &ServedStep<'_>, outputs: &[Output<'_>]) -> Vec<String> {
    let offers: Vec<String> = outputs
        .iter()
        .map(|(parent, event)| format!("{parent} emits {event}"))
        .collect();

    let mut problems = Vec::new();
    for input in &step.handler.events {
        if !outputs.iter().any(|&(_, event)| event == input) {
            problems.push(format!(
                "{step} takes {input}, which no step before it emits: {}",
                offers.join(", and ")
            ));
        }
    }
    problems
}

fn listens_for(contract: &Contract, event: &Name) -> bool {
    let mut subscriptions = contract.listens_for.values();
    subscriptions.any(|events| events.contains(event))
}

fn never_heard(listener: &ServedStep<'_>, emitter: &ServedStep<'_>, event: &Name) -> String {
    format!("{emitter} emits {event}, and {listener} would never hear of it")
}

/// A step of a plan, with the handler that serves it.
struct ServedStep<'a> {
    kind: &'a Name,
    /// Its name in the plan.
    name: &'a Name,
    service: &'a Name,
    manifest: &'a Manifest,
    handler: &'a HandlerInfo,
}

impl<'a> ServedStep<'a> {
    fn find(manifests: &'a Manifests, kind: &'a Name, name: &'a Name) -> Option<Self> {
        let handler_name = flows::step_handler(kind, name);
        let (service, handler) = services_with(manifests, &handler_name).next()?;
        Some(Self {
            kind,
            name,
            service,
            manifest: &manifests[service],
            handler,
        })
    }

    /// `None` in a manifest of release 0.1.
    fn contract(&self) -> Option<&Contract> {
        self.handler.contract.as_ref()
    }

    /// The event that it emits when it succeeds.
    fn output(&self) -> Option<&Name> {
        self.manifest.output(&self.handler.name)
    }

    /// What its own copy of the plan says about an upstream step whose event it would miss.
    fn plan_difference(&self, parent: &ServedStep<'_>) -> Option<String> {
        if let Some(events) = self.contract()?.listens_for.get(parent.name) {
            return Some(format!("it waits for {}", events.join(" or ")));
        }

        let plans = &self.manifest.plans;
        let (_, own_plan) = plans.iter().find(|(kind, _)| kind == self.kind)?;
        let own_parents = own_plan.step(own_plan.find(self.name)?).parents;
        match own_plan.find(parent.name) {
            Some(index) if own_parents.contains(index) => None,
            _ => Some(format!(
                "in its plan it does not come after {}",
                parent.name
            )),
        }
    }
}

/// As in "checkout.Reserve in inventory".
impl fmt::Display for ServedStep<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} in {}", self.handler.name, self.service)
    }
}
