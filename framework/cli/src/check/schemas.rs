//! Changes to events that the other side of a rollout could not read.

use std::collections::BTreeSet;

use serde_json::Value;

use super::shapes;
use crate::stream::Manifests;

pub fn breaking(running: &Manifests, build: &Manifests) -> Vec<String> {
    let mut problems = BTreeSet::new();
    for ((_, new), (service, old)) in shapes(build).flat_map(|new| {
        shapes(running)
            .filter(move |old| old.1.name == new.1.name)
            .map(move |old| (new, old))
    }) {
        let schemas = [old, new].map(|shape| {
            shape
                .schema
                .as_ref()
                .and_then(|schema| schema.parse::<Value>().ok())
        });
        match (new.version.cmp(&old.version), schemas) {
            (std::cmp::Ordering::Equal, [Some(old), Some(new_schema)]) => {
                let mut changes = Vec::new();
                compare("", &old, &new_schema, &mut changes);
                problems.extend(
                    changes
                        .iter()
                        .map(|change| format!("{}: {change}, with no new version", new.name)),
                );
            }
            (std::cmp::Ordering::Less, _) => {
                _ = problems.insert(format!(
                    "{}: this build knows version {}, and {service} is at {}",
                    new.name, new.version, old.version
                ))
            }
            (std::cmp::Ordering::Greater, _)
                if !new.emitted_by.is_empty() && !build.contains_key(service) =>
            {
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
    let place = if path.is_empty() {
        "the body"
    } else {
        path.trim_start_matches('.')
    };
    for keyword in ["type", "format", "enum", "const"]
        .into_iter()
        .filter(|keyword| old[keyword] != new[keyword])
        .take(1)
    {
        changes.push(format!(
            "the {keyword} of {place} changes from {} to {}",
            old[keyword], new[keyword]
        ));
    }
    let required = |schema: &Value| {
        BTreeSet::from_iter(
            schema["required"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|name| name.as_str().map(String::from)),
        )
    };
    for name in required(old).symmetric_difference(&required(new)) {
        let change = if required(new).contains(name) {
            "becomes required"
        } else {
            "is no longer always there"
        };
        changes.push(format!(
            "{} {change}",
            format!("{path}.{name}").trim_start_matches('.')
        ));
    }
    for (name, old) in old["properties"].as_object().into_iter().flatten() {
        new["properties"]
            .get(name)
            .inspect(|new| compare(&format!("{path}.{name}"), old, new, changes));
    }
    if old["items"].is_object() && new["items"].is_object() {
        compare(&format!("{path}[]"), &old["items"], &new["items"], changes);
    }
    for keyword in ["oneOf", "anyOf"] {
        match [old, new].map(|schema| schema[keyword].as_array().map_or(&[][..], Vec::as_slice)) {
            [old, new] if old.len() == new.len() => old
                .iter()
                .zip(new)
                .for_each(|(old, new)| compare(path, old, new, changes)),
            _ => changes.push(format!("the variants of {place} change")),
        }
    }
}
