//! Steps that do not fit the plan which their owner starts, because builds or teams have copies of it that differ.

use pavane::protocol::{Contract, HandlerInfo, Manifest, Name, Plan, StepIndex};

use super::{contract, servers};
use crate::stream::Manifests;

/// The handler that serves a step.
struct Served<'a> {
    /// As `<kind>.<Step>`.
    name: &'a str,
    kind: &'a Name,
    step: &'a Name,
    service: &'a Name,
    manifest: &'a Manifest,
    handler: &'a HandlerInfo,
}

impl Served<'_> {
    fn output(&self) -> Option<&Name> {
        self.manifest.output(self.name)
    }

    /// Whether it is known to have no subscription to an event of another step.
    fn misses(&self, running: &Manifests, emitter: &Served<'_>, event: &Name) -> bool {
        let listens = |contract: &Contract| {
            contract
                .listens_for
                .values()
                .any(|events| events.contains(event))
        };
        // Within one service a step's result is handed on directly.
        self.service != emitter.service
            && self.handler.contract.as_ref().is_some_and(|now| !listens(now))
            // A service keeps the subscriptions of its last build for the plans that need them.
            && !contract(running, self.name).is_some_and(listens)
    }

    /// How its build's copy of the plan differs as to a parent whose event it misses.
    fn difference(&self, parent: &Served<'_>) -> Option<String> {
        if let Some(events) = self.handler.contract.as_ref()?.listens_for.get(parent.step) {
            return Some(format!("it waits for {}", events.join(" or ")));
        }
        let (_, plan) = self
            .manifest
            .plans
            .iter()
            .find(|(kind, _)| kind == self.kind)?;
        let parents = plan.step(plan.find(self.step)?).parents;
        let follows = plan
            .find(parent.step)
            .is_some_and(|parent| parents.contains(parent));
        (!follows).then(|| format!("in its plan it does not come after {}", parent.step))
    }

    fn unheard(&self, emitter: &Served<'_>, event: &Name) -> String {
        format!(
            "{} in {} emits {event}, and {} in {} would never hear of it",
            emitter.name, emitter.service, self.name, self.service
        )
    }
}

/// What would stall a new saga, or leave it half undone, once the services are as in `after`.
pub fn mismatched(running: &Manifests, after: &Manifests) -> Vec<String> {
    let mut problems = Vec::new();
    for (kind, plan) in pavane_tracker::plans(after) {
        let names = Vec::from_iter(
            plan.steps()
                .iter()
                .map(|step| format!("{kind}.{}", step.name)),
        );
        let steps = Vec::from_iter(names.iter().zip(plan.steps()).map(|(name, step)| {
            let (service, handler) = servers(after, name).next()?;
            Some(Served {
                name,
                kind: &kind,
                step: &step.name,
                service,
                manifest: &after[service],
                handler,
            })
        }));
        for step in plan.all().iter() {
            problems.extend(lacks_undo(&plan, &steps, step));
            problems.extend(lacks_events(running, &plan, &steps, step));
            problems.extend(unheard_by_owner(running, &plan, &steps, step));
        }
    }
    problems
}

/// A step that nobody serves is `None`, and is reported as that alone.
type Steps<'a> = [Option<Served<'a>>];

fn lacks_undo(plan: &Plan, steps: &Steps<'_>, index: StepIndex) -> Option<String> {
    let step = steps[usize::from(index)].as_ref()?;
    (step.handler.contract.as_ref()?.is_final && !plan.is_final(index)).then(|| {
        format!(
            "{} has no undo in {}, which built it as the pivot or past it, and its owner's plan may undo it",
            step.name, step.service
        )
    })
}

fn lacks_events(
    running: &Manifests,
    plan: &Plan,
    steps: &Steps<'_>,
    index: StepIndex,
) -> Vec<String> {
    let parents = plan
        .step(index)
        .parents
        .iter()
        .map(|parent| steps[usize::from(parent)].as_ref());
    let (Some(step), Some(parents)) = (
        &steps[usize::from(index)],
        parents.collect::<Option<Vec<_>>>(),
    ) else {
        return Vec::new();
    };
    // The first step takes the request.
    if parents.is_empty() {
        return Vec::new();
    }
    let given = Vec::from_iter(
        parents
            .iter()
            .filter_map(|parent| Some((*parent, parent.output()?))),
    );
    let mut problems = Vec::new();
    for taken in step
        .handler
        .events
        .iter()
        .filter(|taken| given.iter().all(|(_, event)| event != taken))
    {
        let offers = given
            .iter()
            .map(|(parent, event)| format!("{} in {} emits {event}", parent.name, parent.service));
        problems.push(format!(
            "{} in {} takes {taken}, which no step before it emits: {}",
            step.name,
            step.service,
            Vec::from_iter(offers).join(", and ")
        ));
    }
    // A renamed event is named once.
    if problems.is_empty() {
        for (parent, event) in given
            .iter()
            .filter(|(parent, event)| step.misses(running, parent, event))
        {
            problems.extend(
                step.difference(parent)
                    .map(|why| format!("{}: {why}", step.unheard(parent, event))),
            );
        }
    }
    problems
}

/// The owner has to hear every rejection, and the successes by which it decides.
fn unheard_by_owner(
    running: &Manifests,
    plan: &Plan,
    steps: &Steps<'_>,
    index: StepIndex,
) -> Vec<String> {
    let (Some(owner), Some(step)) = (&steps[0], &steps[usize::from(index)]) else {
        return Vec::new();
    };
    let output = step
        .output()
        .filter(|_| plan.watched_by_owner().contains(index));
    let events = output.into_iter().chain(step.manifest.rejection(step.name));
    events
        .filter(|event| owner.misses(running, step, event))
        .map(|event| owner.unheard(step, event))
        .collect()
}
