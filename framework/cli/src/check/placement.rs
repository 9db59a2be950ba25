//! Checks that each step is served by one service, and stays with it.

use pavane_tracker::flows::{self, Manifests};

use super::lookup::services_with;

/// The steps that no service serves, or that several do.
pub fn unserved(manifests: &Manifests) -> Vec<String> {
    let mut problems = Vec::new();
    for step in step_handlers(manifests) {
        let services: Vec<&str> = services_with(manifests, &step)
            .map(|(service, _)| service.as_str())
            .collect();
        if services.is_empty() {
            problems.push(format!("nobody serves {step}"));
        } else if services.len() > 1 {
            let services = services.join(" and ");
            problems.push(format!(
                "{step} is served by {services}, and would run in each"
            ));
        }
    }
    problems
}

/// The steps that another service would serve, which has no record of having run them.
pub fn moved(running: &Manifests, after: &Manifests) -> Vec<String> {
    let mut problems = Vec::new();
    for step in step_handlers(after) {
        if let Some((from, _)) = services_with(running, &step).next()
            && let Some((to, _)) = services_with(after, &step).next()
            && from != to
        {
            problems.push(format!(
                "{step} moves from {from} to {to}, which would run it again for past sagas: \
                 give it a new name"
            ));
        }
    }
    problems
}

/// The handler's name for each step of the plans that the owners start.
fn step_handlers(manifests: &Manifests) -> Vec<String> {
    let mut handlers = Vec::new();
    for (kind, plan) in flows::plans(manifests) {
        for step in plan.steps() {
            handlers.push(flows::step_handler(&kind, &step.name));
        }
    }
    handlers
}
