//! `pavane check`: what would go wrong if a build were deployed now.

mod contracts;
mod in_flight;
mod schemas;

use std::path::Path;

use anyhow::{Context, Result};
use pavane::Config;
use pavane::protocol::{Contract, EventShape, HandlerInfo, Json, Name};

pub use self::contracts::mismatched;
use self::in_flight::InFlight;
use crate::output::Output;
use crate::stream::{self, Manifests};

pub async fn run(config: &Config, file: &Path, output: Output) -> Result<()> {
    let text = if file == "-" {
        std::io::read_to_string(std::io::stdin())
    } else {
        std::fs::read_to_string(file)
    };
    let build: Manifests = Json(
        text.with_context(|| format!("{} cannot be read", file.display()))?
            .into(),
    )
    .parse()
    .context("these are not a build's manifests")?;
    let operator = stream::connect(config).await?;
    let running = stream::manifests(&operator).await?;
    let after = Manifests::from_iter(running.clone().into_iter().chain(build.clone()));
    let in_flight = InFlight::find(&operator, &running).await?;

    let problems = [
        unserved(&after),
        moved(&running, &after),
        mismatched(&running, &after),
        schemas::breaking(&running, &build),
        in_flight.stranded(&running, &after),
        in_flight.unverified(&running, &after),
    ]
    .concat();
    let report = format!(
        "Compared {} services with the {} that have run, and {} sagas in flight.\n",
        build.len(),
        running.len(),
        in_flight.sagas.len()
    );
    output.problems(&problems, &report)
}

/// The contract of a step or guest, if it has a handler whose manifest states one.
fn contract<'a>(manifests: &'a Manifests, handler: &'a str) -> Option<&'a Contract> {
    servers(manifests, handler).next()?.1.contract.as_ref()
}

fn servers<'a>(
    manifests: &'a Manifests,
    handler: &'a str,
) -> impl Iterator<Item = (&'a Name, &'a HandlerInfo)> {
    manifests
        .iter()
        .filter_map(move |(service, manifest)| Some((service, manifest.handler(handler)?)))
}

/// Each step of a plan that its owner starts, as `<kind>.<Step>`.
fn steps(manifests: &Manifests) -> Vec<String> {
    let plans = pavane_tracker::plans(manifests);
    plans
        .iter()
        .flat_map(|(kind, plan)| {
            plan.steps()
                .iter()
                .map(move |step| format!("{kind}.{}", step.name))
        })
        .collect()
}

pub fn unserved(manifests: &Manifests) -> Vec<String> {
    let problem = |step: String| match Vec::from_iter(
        servers(manifests, &step).map(|(service, _)| service.as_str()),
    ) {
        services if services.is_empty() => Some(format!("nobody serves {step}")),
        services => (services.len() > 1).then(|| {
            format!(
                "{step} is served by {}, and would run in each",
                services.join(" and ")
            )
        }),
    };
    steps(manifests).into_iter().filter_map(problem).collect()
}

fn moved(running: &Manifests, after: &Manifests) -> Vec<String> {
    let problem = |step: String| {
        let ((from, _), (to, _)) = (
            servers(running, &step).next()?,
            servers(after, &step).next()?,
        );
        (from != to).then(|| {
            format!("{step} moves from {from} to {to}, which would run it again for past sagas: give it a new name")
        })
    };
    steps(after).into_iter().filter_map(problem).collect()
}

fn shapes(manifests: &Manifests) -> impl Iterator<Item = (&Name, &EventShape)> {
    manifests
        .iter()
        .flat_map(|(service, manifest)| manifest.events.iter().map(move |shape| (service, shape)))
}
