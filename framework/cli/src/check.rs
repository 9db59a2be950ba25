//! `pavane check`: what would go wrong if a build were deployed now.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use pavane::tools::protocol::{EventShape, HandlerInfo, Json, Name, RunId, StepState, Track};
use pavane::{Config, ReadFrom};
use serde_json::Value;

use crate::output::Output;
use crate::stream::{self, Manifests};

pub async fn run(config: &Config, file: &Path, output: Output) -> Result<()> {
    let text = if file == "-" { std::io::read_to_string(std::io::stdin()) } else { std::fs::read_to_string(file) };
    let build: Manifests = Json(text.with_context(|| format!("{} cannot be read", file.display()))?.into())
        .parse()
        .context("these are not a build's manifests")?;
    let operator = stream::connect(config).await?;
    let running = stream::manifests(&operator).await?;
    let after = Manifests::from_iter(running.clone().into_iter().chain(build.clone()));

    let (mut open, mut ended) = (BTreeMap::<RunId, Track>::new(), BTreeSet::new());
    stream::each(&operator, ReadFrom::Beginning, &[], |message| {
        if let Ok(event) = message.event()
            && let Some(saga) = event.saga.as_ref().filter(|saga| !ended.contains(&saga.run))
        {
            let track = open.entry(saga.run).or_insert_with(|| Track::new(saga.clone()));
            track.fold(&event);
            if track.ended.is_some() {
                ended.extend(open.remove_entry(&saga.run).map(|(run, _)| run));
            }
        }
        Ok(())
    })
    .await?;
    let problems = [
        unserved(&after),
        moved(&running, &after),
        breaking(&running, &build),
        stranded(&running, &after, open.values()),
    ]
    .concat();
    output.problems(
        &problems,
        &format!(
            "Compared {} services with the {} that have run, and {} sagas in flight.\n",
            build.len(),
            running.len(),
            open.len()
        ),
    )
}

fn servers<'a>(manifests: &'a Manifests, handler: &'a str) -> impl Iterator<Item = (&'a Name, &'a HandlerInfo)> {
    manifests.iter().filter_map(move |(service, manifest)| {
        Some((service, manifest.handlers.iter().find(|each| each.name == handler)?))
    })
}

/// Each step of a plan that its owner starts, as `<kind>.<Step>`.
fn steps(manifests: &Manifests) -> Vec<String> {
    let plans = pavane_tracker::plans(manifests);
    plans.iter().flat_map(|(kind, plan)| plan.steps().iter().map(move |step| format!("{kind}.{}", step.name))).collect()
}

pub fn unserved(manifests: &Manifests) -> Vec<String> {
    let problem = |step: String| match Vec::from_iter(servers(manifests, &step).map(|(service, _)| service.as_str())) {
        services if services.is_empty() => Some(format!("nobody serves {step}")),
        services => (services.len() > 1)
            .then(|| format!("{step} is served by {}, and would run in each", services.join(" and "))),
    };
    steps(manifests).into_iter().filter_map(problem).collect()
}

fn moved(running: &Manifests, after: &Manifests) -> Vec<String> {
    let problem = |step: String| {
        let ((from, _), (to, _)) = (servers(running, &step).next()?, servers(after, &step).next()?);
        (from != to).then(|| {
            format!("{step} moves from {from} to {to}, which would run it again for past sagas: give it a new name")
        })
    };
    steps(after).into_iter().filter_map(problem).collect()
}

fn shapes(manifests: &Manifests) -> impl Iterator<Item = (&Name, &EventShape)> {
    manifests.iter().flat_map(|(service, manifest)| manifest.events.iter().map(move |shape| (service, shape)))
}

fn breaking(running: &Manifests, build: &Manifests) -> Vec<String> {
    let mut problems = BTreeSet::new();
    for ((_, new), (service, old)) in shapes(build)
        .flat_map(|new| shapes(running).filter(move |old| old.1.name == new.1.name).map(move |old| (new, old)))
    {
        let schemas = [old, new].map(|shape| shape.schema.as_ref().and_then(|schema| schema.parse::<Value>().ok()));
        match (new.version.cmp(&old.version), schemas) {
            (std::cmp::Ordering::Equal, [Some(old), Some(new_schema)]) => {
                let mut changes = Vec::new();
                compare("", &old, &new_schema, &mut changes);
                problems.extend(changes.iter().map(|change| format!("{}: {change}, with no new version", new.name)));
            }
            (std::cmp::Ordering::Less, _) => {
                _ = problems.insert(format!(
                    "{}: this build knows version {}, and {service} is at {}",
                    new.name, new.version, old.version
                ))
            }
            (std::cmp::Ordering::Greater, _) if !new.emitted_by.is_empty() && !build.contains_key(service) => {
                problems.insert(format!(
                    "{}: {service} would put off version {} until it is upgraded, so deploy that first",
                    new.name, new.version
                ));
            }
            _ => {}
        }
    }
    problems.into_iter().collect()
}

/// During a rollout each side reads what the other wrote, so a change must be safe in both directions.
fn compare(path: &str, old: &Value, new: &Value, changes: &mut Vec<String>) {
    let place = if path.is_empty() { "the body" } else { path.trim_start_matches('.') };
    for keyword in
        ["type", "format", "enum", "const"].into_iter().filter(|keyword| old[keyword] != new[keyword]).take(1)
    {
        changes.push(format!("the {keyword} of {place} changes from {} to {}", old[keyword], new[keyword]));
    }
    let required = |schema: &Value| {
        BTreeSet::from_iter(
            schema["required"].as_array().into_iter().flatten().filter_map(|name| name.as_str().map(String::from)),
        )
    };
    for name in required(old).symmetric_difference(&required(new)) {
        let change = if required(new).contains(name) { "becomes required" } else { "is no longer always there" };
        changes.push(format!("{} {change}", format!("{path}.{name}").trim_start_matches('.')));
    }
    for (name, old) in old["properties"].as_object().into_iter().flatten() {
        new["properties"].get(name).inspect(|new| compare(&format!("{path}.{name}"), old, new, changes));
    }
    if old["items"].is_object() && new["items"].is_object() {
        compare(&format!("{path}[]"), &old["items"], &new["items"], changes);
    }
    for keyword in ["oneOf", "anyOf"] {
        match [old, new].map(|schema| schema[keyword].as_array().map_or(&[][..], Vec::as_slice)) {
            [old, new] if old.len() == new.len() => {
                old.iter().zip(new).for_each(|(old, new)| compare(path, old, new, changes))
            }
            _ => changes.push(format!("the variants of {place} change")),
        }
    }
}

fn stranded<'a>(running: &Manifests, after: &Manifests, open: impl Iterator<Item = &'a Track>) -> Vec<String> {
    let mut stranded = BTreeMap::<String, Vec<&Name>>::new();
    for track in open {
        let (kind, plan) = (&track.saga.kind, &track.saga.plan);
        let name = |step| format!("{kind}.{}", plan.step(step).name);
        for step in plan.all().iter() {
            let state = track.state(step);
            let is_settled = track.decision.is_some()
                && !matches!(state, StepState::Completing | StepState::Compensating | StepState::Parked);
            let has_yet_to_run = step > 0 && matches!(state, StepState::Pending | StepState::Running);
            let is_supplied = |event: &&Name| {
                let emitters = shapes(running)
                    .chain(shapes(after))
                    .filter(|(_, shape)| shape.name == *event)
                    .flat_map(|(_, shape)| &shape.emitted_by);
                let emitters = Vec::from_iter(emitters.map(|(emitter, _)| emitter.to_string()));
                emitters.is_empty() || plan.step(step).parents.iter().any(|parent| emitters.contains(&name(parent)))
            };
            let problem = match servers(after, &name(step)).next() {
                None if !is_settled => format!("nobody would serve {}", name(step)),
                Some((_, handler)) if has_yet_to_run => match handler.events.iter().find(|event| !is_supplied(event)) {
                    Some(event) => format!("{} would need {event}, which their plan does not give it", name(step)),
                    None => continue,
                },
                _ => continue,
            };
            stranded.entry(problem).or_default().push(&track.saga.id);
        }
    }
    stranded
        .into_iter()
        .map(|(problem, ids)| {
            format!("{} sagas in flight would be stranded, such as {:?}: {problem}", ids.len(), ids[0])
        })
        .collect()
}
