//! Documents that describe a build's services, made from their handlers with no server.

use pavane_protocol::{EventShape, HandlerKind, Topic};
use serde_json::{Map, Value, json};

use crate::ServiceBuilder;
use crate::bus::Message;

/// What each service handles, by name. `pavane check` compares this with what is running.
pub fn manifests(services: &[ServiceBuilder]) -> Value {
    Map::from_iter(services.iter().map(|service| (service.name.to_string(), json!(service.manifest())))).into()
}

/// An AsyncAPI 3 document of the events that the services' steps emit and their handlers read.
///
/// An event whose type derives `schemars::JsonSchema` gets its schema, and any other is described as any JSON.
pub fn asyncapi(title: &str, version: &str, services: &[ServiceBuilder]) -> Value {
    let (mut channels, mut operations) = (Map::new(), Map::new());
    for service in services {
        let manifest = service.manifest();
        let mut add = |action: &str, event: &EventShape, summary: String| {
            let name = event.name.replace('.', "_");
            let mut payload = event.schema.as_ref().and_then(|schema| schema.parse().ok()).unwrap_or(json!({}));
            payload.as_object_mut().map(|schema| schema.remove("$schema"));
            let message = json!({ "name": event.name, "payload": payload, "traits": [{ "$ref": "#/components/messageTraits/cloudEvent" }] });
            let address = Message::subject_of(&service.config.namespace, &event.name);
            channels.insert(name.clone(), json!({ "address": address, "messages": { "event": message } }));
            let operation =
                json!({ "action": action, "summary": summary, "channel": { "$ref": format!("#/channels/{name}") } });
            operations.insert(format!("{}_{action}s_{name}", service.name), operation);
        };
        for event in manifest.events.iter().filter(|event| !Topic::of(&event.name).is_own()) {
            for (step, is_rejection) in &event.emitted_by {
                add(
                    "send",
                    event,
                    format!("{} {} in {}", step, if *is_rejection { "rejects" } else { "succeeds" }, service.name),
                );
            }
            // A timer's event and a first step's request never travel.
            let travels = |kind: &HandlerKind| match kind {
                HandlerKind::Step { saga, step } => {
                    !manifest.plans.iter().any(|(kind, plan)| kind == saga && plan.step(0).name == step)
                }
                kind => *kind != HandlerKind::Timer,
            };
            for handler in manifest
                .handlers
                .iter()
                .filter(|handler| handler.events.contains(&event.name) && travels(&handler.kind))
            {
                add("receive", event, format!("{} in {}", handler.name, service.name));
            }
        }
    }
    let required = ["ce-specversion", "ce-id", "ce-source", "ce-type"];
    let headers = Map::from_iter(
        required
            .into_iter()
            .chain(["ce-time", "ce-subject", "traceparent"])
            .map(|name| (name.into(), json!({ "type": "string" }))),
    );
    json!({
        "asyncapi": "3.0.0",
        "info": { "title": title, "version": version },
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": { "messageTraits": { "cloudEvent": { "headers": { "type": "object", "required": required, "properties": headers } } } },
    })
}
