//! What the services' manifests say together: each saga's plan, and who serves and emits what.

use std::collections::BTreeMap;

use pavane::protocol::{HandlerInfo, HandlerKind, Manifest, Name, Plan};

pub use crate::graph::{dot, mermaid};

/// Each service's manifest, by the service's name.
pub type Manifests = BTreeMap<Name, Manifest>;

/// The name of the handler that serves a step: `<kind>.<Step>`.
pub fn step_handler(kind: &str, step: &str) -> String {
    pavane::protocol::handler_name::step(kind, step).into()
}

/// Each kind's plan, as its owner knows it, or failing that as any service does.
pub fn plans(manifests: &Manifests) -> BTreeMap<Name, Plan> {
    let mut plans = BTreeMap::new();
    for (service, manifest) in manifests {
        for (kind, plan) in &manifest.plans {
            if !plans.contains_key(kind) || owner(manifests, kind, plan) == Some(service) {
                plans.insert(kind.clone(), plan.clone());
            }
        }
    }
    plans
}

/// The service that owns each kind of saga. A kind whose first step nobody serves is left out.
pub fn owners(manifests: &Manifests) -> BTreeMap<Name, &Name> {
    let mut owners = BTreeMap::new();
    for (kind, plan) in plans(manifests) {
        if let Some(owner) = owner(manifests, &kind, &plan) {
            owners.insert(kind, owner);
        }
    }
    owners
}

/// The owner of a saga is the service that serves its first step.
fn owner<'a>(manifests: &'a Manifests, kind: &str, plan: &Plan) -> Option<&'a Name> {
    service_of_step(manifests, kind, &plan.step(0).name)
}

/// The service whose manifest says that it serves a step.
pub(crate) fn service_of_step<'a>(
    manifests: &'a Manifests,
    kind: &str,
    step_name: &str,
) -> Option<&'a Name> {
    let serves_step = |handler: &HandlerInfo| match &handler.kind {
        HandlerKind::Step { saga, step } => saga == kind && step == step_name,
        _ => false,
    };
    manifests
        .iter()
        .find(|(_, manifest)| manifest.handlers.iter().any(serves_step))
        .map(|(service, _)| service)
}

/// The handler of the step that emits an event.
pub(crate) fn emitter<'a>(manifests: &'a Manifests, event: &str) -> Option<&'a Name> {
    let (handler, _) = manifests
        .values()
        .flat_map(|manifest| &manifest.events)
        .filter(|shape| shape.name == event)
        .find_map(|shape| shape.emitted_by.first())?;
    Some(handler)
}

/// The word for a kind of handler.
pub(crate) fn role(kind: &HandlerKind) -> &'static str {
    match kind {
        HandlerKind::Step { .. } => "step",
        HandlerKind::Guest(_) => "guest",
        HandlerKind::Reaction => "reaction",
        HandlerKind::Timer => "timer",
        HandlerKind::View => "view",
    }
}
