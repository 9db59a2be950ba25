//! Writes the flows of a system as text for graph tools.

use pavane::protocol::{HandlerInfo, HandlerKind, Name, Plan};

use crate::flows::{self, Manifests};

/// The plans, and who else reacts to what, in Mermaid.
pub fn mermaid(manifests: &Manifests) -> String {
    let graph = Graph::of(manifests);
    let mut text = String::from("flowchart LR\n");
    for (index, label) in graph.nodes.iter().enumerate() {
        text += &format!("  n{index}[\"{label}\"]\n");
    }
    for edge in graph.edges {
        let arrow = if edge.is_in_plan { "-->" } else { "-.->" };
        let label = match edge.label {
            "" => String::new(),
            label => format!("|{label}|"),
        };
        text += &format!("  n{} {arrow}{label} n{}\n", edge.from, edge.to);
    }
    text
}

/// The plans, and who else reacts to what, in Graphviz's DOT.
pub fn dot(manifests: &Manifests) -> String {
    let graph = Graph::of(manifests);
    let mut text = String::from("digraph pavane {\n  rankdir=LR;\n  node [shape=box];\n");
    for (index, label) in graph.nodes.iter().enumerate() {
        text += &format!("  n{index} [label=\"{label}\"];\n");
    }
    for edge in graph.edges {
        let style = if edge.is_in_plan { "solid" } else { "dashed" };
        text += &format!(
            "  n{} -> n{} [label=\"{}\", style={style}];\n",
            edge.from, edge.to, edge.label
        );
    }
    text + "}\n"
}

struct Graph<'a> {
    manifests: &'a Manifests,
    /// The nodes' labels. A node is known by its index here.
    nodes: Vec<String>,
    edges: Vec<Edge>,
}

struct Edge {
    from: usize,
    to: usize,
    label: &'static str,
    /// Whether it joins two steps. Otherwise it leads to a service that reacts to an event.
    is_in_plan: bool,
}

impl<'a> Graph<'a> {
    fn of(manifests: &'a Manifests) -> Self {
        let mut graph = Self {
            manifests,
            nodes: Vec::new(),
            edges: Vec::new(),
        };
        for (kind, plan) in flows::plans(manifests) {
            graph.add_plan(&kind, &plan);
        }
        for (service, manifest) in manifests {
            for handler in &manifest.handlers {
                if !matches!(handler.kind, HandlerKind::Step { .. } | HandlerKind::Timer) {
                    graph.add_reader(service, handler);
                }
            }
        }
        graph
    }

    fn add_plan(&mut self, kind: &str, plan: &Plan) {
        for step in plan.steps() {
            let to = self.step_node(kind, &step.name);
            for parent in step.parents.iter() {
                let from = self.step_node(kind, &plan.step(parent).name);
                self.edges.push(Edge {
                    from,
                    to,
                    label: if step.pivot { "pivot" } else { "" },
                    is_in_plan: true,
                });
            }
        }
    }

    /// Adds a handler that takes events from outside any plan.
    fn add_reader(&mut self, service: &str, handler: &HandlerInfo) {
        for event in &handler.events {
            let emitter = flows::emitter(self.manifests, event);
            let from = match emitter.and_then(|emitter| emitter.split_once('.')) {
                Some((kind, step)) => self.step_node(kind, step),
                None => self.node(event),
            };
            let to = self.node(service);
            self.edges.push(Edge {
                from,
                to,
                label: flows::role(&handler.kind),
                is_in_plan: false,
            });
        }
    }

    fn step_node(&mut self, kind: &str, step: &str) -> usize {
        let service = flows::service_of_step(self.manifests, kind, step);
        let service = service.map_or("nobody", Name::as_str);
        self.node(&format!("{kind}.{step} ({service})"))
    }

    /// The node with this label, which is added if it is new.
    fn node(&mut self, label: &str) -> usize {
        // Names come from the stream, so nothing may stay that either language would take as
        // syntax.
        let is_plain = |char: char| char.is_ascii_alphanumeric() || " .:_-*()".contains(char);
        let label = label.replace(|char| !is_plain(char), "_");

        if let Some(index) = self.nodes.iter().position(|other| *other == label) {
            return index;
        }
        self.nodes.push(label);
        self.nodes.len() - 1
    }
}
