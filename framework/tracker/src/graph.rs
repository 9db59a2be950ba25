//! The flows of a system as text for graph tools.

use std::collections::BTreeMap;
use std::fmt::Write;

use pavane::protocol::{HandlerKind, Manifest, Name, Plan};

use crate::picture::server;

/// Each kind's plan, as its owner knows it, or failing that as anyone does.
pub fn plans(manifests: &BTreeMap<Name, Manifest>) -> BTreeMap<Name, Plan> {
    let mut plans = BTreeMap::new();
    for (service, manifest) in manifests {
        for (kind, plan) in &manifest.plans {
            if !plans.contains_key(kind)
                || server(manifests, kind, &plan.step(0).name) == Some(service)
            {
                plans.insert(kind.clone(), plan.clone());
            }
        }
    }
    plans
}

/// The service that owns each kind of saga, if any serves its first step.
pub fn owners(manifests: &BTreeMap<Name, Manifest>) -> BTreeMap<Name, &Name> {
    let owner = |(kind, plan): (Name, Plan)| {
        server(manifests, &kind, &plan.step(0).name).map(|owner| (kind, owner))
    };
    plans(manifests).into_iter().filter_map(owner).collect()
}

/// The step that emits an event, as `<kind>.<Step>`.
pub(crate) fn emitter<'a>(
    manifests: &'a BTreeMap<Name, Manifest>,
    event: &str,
) -> Option<&'a Name> {
    let shapes = manifests
        .values()
        .flat_map(|manifest| &manifest.events)
        .filter(|shape| shape.name == event);
    shapes
        .flat_map(|shape| &shape.emitted_by)
        .map(|(handler, _)| handler)
        .next()
}

#[derive(Default)]
struct Graph {
    nodes: Vec<String>,
    /// From, to, label, and whether it lies outside any plan.
    edges: Vec<(usize, usize, String, bool)>,
}

impl Graph {
    fn node(&mut self, label: String) -> usize {
        // Names come from the stream, and must stay text in either language.
        let label = label.replace(
            |char: char| !(char.is_ascii_alphanumeric() || " .:_-*()".contains(char)),
            "_",
        );
        self.nodes
            .iter()
            .position(|other| *other == label)
            .unwrap_or_else(|| {
                self.nodes.push(label);
                self.nodes.len() - 1
            })
    }

    fn of(manifests: &BTreeMap<Name, Manifest>) -> Self {
        let mut graph = Self::default();
        let step = |kind: &str, step: &str| {
            format!(
                "{kind}.{step} ({})",
                server(manifests, kind, step).map_or("nobody", Name::as_str)
            )
        };
        for (kind, plan) in plans(manifests) {
            for planned in plan.steps() {
                let to = graph.node(step(&kind, &planned.name));
                for parent in planned.parents.iter() {
                    let from = graph.node(step(&kind, &plan.step(parent).name));
                    graph.edges.push((
                        from,
                        to,
                        if planned.pivot {
                            "pivot".into()
                        } else {
                            String::new()
                        },
                        false,
                    ));
                }
            }
        }
        for (service, manifest) in manifests {
            for handler in manifest.handlers.iter().filter(|handler| {
                !matches!(handler.kind, HandlerKind::Step { .. } | HandlerKind::Timer)
            }) {
                for event in &handler.events {
                    let source = emitter(manifests, event)
                        .and_then(|handler| handler.split_once('.'))
                        .map_or(event.to_string(), |(kind, name)| step(kind, name));
                    let edge = (
                        graph.node(source),
                        graph.node(service.to_string()),
                        role(&handler.kind).into(),
                        true,
                    );
                    graph.edges.push(edge);
                }
            }
        }
        graph
    }
}

pub(crate) fn role(kind: &HandlerKind) -> &'static str {
    match kind {
        HandlerKind::Step { .. } => "step",
        HandlerKind::Guest(_) => "guest",
        HandlerKind::Reaction => "reaction",
        HandlerKind::Timer => "timer",
        HandlerKind::View => "view",
    }
}

/// The plans, and who else reacts to what, in Mermaid.
pub fn mermaid(manifests: &BTreeMap<Name, Manifest>) -> String {
    let (graph, mut text) = (Graph::of(manifests), "flowchart LR\n".to_owned());
    graph
        .nodes
        .iter()
        .enumerate()
        .for_each(|(at, label)| _ = writeln!(text, "  n{at}[\"{label}\"]"));
    for (from, to, label, is_outside) in graph.edges {
        let label = if label.is_empty() {
            label
        } else {
            format!("|{label}|")
        };
        let _ = writeln!(
            text,
            "  n{from} {}{label} n{to}",
            if is_outside { "-.->" } else { "-->" }
        );
    }
    text
}

/// The same in Graphviz's DOT.
pub fn dot(manifests: &BTreeMap<Name, Manifest>) -> String {
    let (graph, mut text) = (
        Graph::of(manifests),
        "digraph pavane {\n  rankdir=LR;\n  node [shape=box];\n".to_owned(),
    );
    graph
        .nodes
        .iter()
        .enumerate()
        .for_each(|(at, label)| _ = writeln!(text, "  n{at} [label=\"{label}\"];"));
    for (from, to, label, is_outside) in graph.edges {
        let _ = writeln!(
            text,
            "  n{from} -> n{to} [label=\"{label}\", style={}];",
            if is_outside { "dashed" } else { "solid" }
        );
    }
    text + "}\n"
}
