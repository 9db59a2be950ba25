//! Finds changes to events that the other side of a rollout could not read.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use pavane::protocol::{EventShape, Name};
use pavane_tracker::flows::Manifests;
use serde_json::Value;

use super::lookup::shapes_of;

/// Compares each event of the build with the same event in each running service.
pub fn breaking(running: &Manifests, build: &Manifests) -> Vec<String> {
    // Several services may show the same problem, which is reported once.
    let mut problems = BTreeSet::new();
    for new in build.values().flat_map(|manifest| &manifest.events) {
        for (service, old) in shapes_of(running, &new.name) {
            for problem in compare_shapes(build, service, old, new) {
                problems.insert(format!("{}: {problem}", new.name));
            }
        }
    }
    problems.into_iter().collect()
}

/// `old` is the shape that the running `service` knows.
fn compare_shapes(
    build: &Manifests,
    service: &Name,
    old: &EventShape,
    new: &EventShape,
) -> Vec<String> {
    let build_emits_it = !new.emitted_by.is_empty();
    match new.version.cmp(&old.version) {
        Ordering::Less => vec![format!(
            "this build knows version {}, and {service} is at {}",
            new.version, old.version
        )],
        Ordering::Greater if build_emits_it && !build.contains_key(service) => vec![format!(
            "{service} would put off version {} until it is upgraded, so deploy that first",
            new.version
        )],
        Ordering::Greater => Vec::new(),
        Ordering::Equal => {
            let (Some(old), Some(new)) = (schema_of(old), schema_of(new)) else {
                return Vec::new();
            };
            compare_schemas("", &old, &new)
                .iter()
                .map(|change| format!("{change}, with no new version"))
                .collect()
        }
    }
}

fn schema_of(shape: &EventShape) -> Option<Value> {
    shape.schema.as_ref()?.parse().ok()
}

/// The unsafe changes between two JSON Schemas of the value at `path`, which is empty for the body.
///
/// During a rollout each side reads what the other wrote, so a change must be safe in both
/// directions.
fn compare_schemas(path: &str, old: &Value, new: &Value) -> Vec<String> {
    let mut changes = Vec::new();
    let place = if path.is_empty() { "the body" } else { path };

    // The later keywords depend on the earlier ones, so only the first that differs is named.
    for keyword in ["type", "format", "enum", "const"] {
        if old[keyword] != new[keyword] {
            changes.push(format!(
                "the {keyword} of {place} changes from {} to {}",
                old[keyword], new[keyword]
            ));
            break;
        }
    }

    changes.extend(compare_fields(path, old, new));

    if old["items"].is_object() && new["items"].is_object() {
        let path = format!("{path}[]");
        changes.extend(compare_schemas(&path, &old["items"], &new["items"]));
    }

    for keyword in ["oneOf", "anyOf"] {
        let old_variants = items(&old[keyword]);
        let new_variants = items(&new[keyword]);
        if old_variants.len() != new_variants.len() {
            changes.push(format!("the variants of {place} change"));
            continue;
        }
        for (old, new) in old_variants.iter().zip(new_variants) {
            changes.extend(compare_schemas(path, old, new));
        }
    }
    changes
}

fn compare_fields(path: &str, old: &Value, new: &Value) -> Vec<String> {
    let field_path = |name: &str| match path {
        "" => name.to_owned(),
        _ => format!("{path}.{name}"),
    };
    let mut changes = Vec::new();

    let old_required = required_fields(old);
    let new_required = required_fields(new);
    for name in new_required.difference(&old_required) {
        changes.push(format!("{} becomes required", field_path(name)));
    }
    for name in old_required.difference(&new_required) {
        changes.push(format!("{} is no longer always there", field_path(name)));
    }

    if let Some(old_fields) = old["properties"].as_object() {
        for (name, old_field) in old_fields {
            if let Some(new_field) = new["properties"].get(name) {
                changes.extend(compare_schemas(&field_path(name), old_field, new_field));
            }
        }
    }
    changes
}

fn required_fields(schema: &Value) -> BTreeSet<&str> {
    let names = items(&schema["required"]).iter();
    names.filter_map(Value::as_str).collect()
}

/// The items of an array. Any other value has none.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn order(line: Value) -> Value {
        json!({ "type": "object", "properties": { "lines": { "type": "array", "items": line } } })
    }

    #[test]
    fn a_new_optional_field_is_safe() {
        let old = order(json!({ "properties": {} }));
        let new = order(json!({ "properties": { "note": { "type": "string" } } }));
        assert!(compare_schemas("", &old, &new).is_empty());
    }

    #[test]
    fn an_unsafe_change_is_named_by_its_path() {
        let old = order(json!({
            "required": ["sku"],
            "properties": { "count": { "type": "integer", "format": "uint32" } },
        }));
        let new = order(json!({
            "required": ["count"],
            "properties": { "count": { "type": "string" } },
        }));
        let expected = [
            "lines[].count becomes required",
            "lines[].sku is no longer always there",
            r#"the type of lines[].count changes from "integer" to "string""#,
        ];
        assert_eq!(compare_schemas("", &old, &new), expected);
    }

    #[test]
    fn a_new_variant_is_unsafe() {
        let old = json!({ "oneOf": [{ "const": "a" }] });
        let new = json!({ "oneOf": [{ "const": "a" }, { "const": "b" }] });
        let expected = ["the variants of the body change"];
        assert_eq!(compare_schemas("", &old, &new), expected);
    }
}
