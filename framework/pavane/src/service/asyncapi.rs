//! Describes the events of a build's services as an AsyncAPI document, with no server.

use std::collections::BTreeMap;

use pavane_protocol::{HandlerKind, Manifest, Topic};
use serde_json::{Map, Value, json};

use crate::ServiceBuilder;
use crate::bus::Message;

/// An AsyncAPI 3 document of the events that the services send and receive, with a channel for
/// each.
///
/// It finds the events of steps, and those that handlers read. Declare any other with
/// [`ServiceBuilder::emits`]. An event whose type derives `schemars::JsonSchema` gets its schema,
/// and any other is described as any JSON.
pub fn asyncapi(title: &str, version: &str, services: &[ServiceBuilder]) -> Value {
    let mut document = Document::default();
    for service in services {
        document.add_service(service);
    }
    json!({
        "asyncapi": "3.0.0",
        "info": { "title": title, "version": version },
        "defaultContentType": "application/json",
        "channels": document.channels,
        "operations": document.operations,
        "components": { "messageTraits": { "cloudEvent": cloud_event_trait() } },
    })
}

/// The headers that every event on the event stream has, or may have.
fn cloud_event_trait() -> Value {
    let required = ["ce-specversion", "ce-id", "ce-source", "ce-type"];
    let optional = ["ce-time", "ce-subject", "traceparent"];
    let mut properties = Map::new();
    for name in required.into_iter().chain(optional) {
        properties.insert(name.into(), json!({ "type": "string" }));
    }
    json!({ "headers": { "type": "object", "required": required, "properties": properties } })
}

#[derive(Default)]
struct Document {
    /// By event name.
    channel_ids: BTreeMap<String, String>,
    channels: Map<String, Value>,
    operations: Map<String, Value>,
}

impl Document {
    fn add_service(&mut self, service: &ServiceBuilder) {
        let manifest = service.manifest();
        for event in manifest
            .events
            .iter()
            .filter(|event| !Topic::of(&event.name).is_internal())
        {
            let schema = event
                .schema
                .as_ref()
                .and_then(|schema| schema.parse::<Value>().ok());
            let mut senders = Vec::new();
            for (step, is_rejection) in &event.emitted_by {
                senders.push(format!(
                    "{step} {}",
                    if *is_rejection { "rejects" } else { "succeeds" }
                ));
            }
            if !senders.is_empty() {
                self.add_channel(service, &event.name, schema.as_ref());
                self.add_operation(service, "send", &event.name, &senders.join(", "));
            }

            let mut readers = Vec::new();
            for handler in &manifest.handlers {
                if handler.events.contains(&event.name)
                    && reads_from_a_stream(&manifest, &handler.kind)
                {
                    readers.push(handler.name.as_str());
                }
            }
            if !readers.is_empty() {
                self.add_channel(service, &event.name, schema.as_ref());
                self.add_operation(service, "receive", &event.name, &readers.join(", "));
            }
        }
        for event in &service.emitted {
            self.add_channel(service, &event.name, event.schema().as_ref());
            self.add_operation(service, "send", &event.name, "Emitted");
        }
    }

    fn add_channel(&mut self, service: &ServiceBuilder, event: &str, schema: Option<&Value>) {
        let id = self
            .channel_ids
            .entry(event.into())
            .or_insert_with(|| free_id(&self.channels, event.replace('.', "_")));
        let channel = self.channels.entry(&*id).or_insert_with(|| {
            let mut message = json!({ "name": event, "payload": {} });
            let address = match service
                .foreign
                .iter()
                .find(|foreign| foreign.event.name == event)
            {
                Some(foreign) => foreign.subject().to_owned(),
                None => {
                    message["traits"] =
                        json!([{ "$ref": "#/components/messageTraits/cloudEvent" }]);
                    Message::subject_of(&service.config.namespace, event)
                }
            };
            json!({ "address": address, "messages": { "event": message } })
        });
        // Each service may have a type of its own for the event, and only some of those a schema.
        if let Some(Value::Object(schema)) = schema {
            let mut schema = schema.clone();
            schema.remove("$schema");
            channel["messages"]["event"]["payload"] = schema.into();
        }
    }

    fn add_operation(
        &mut self,
        service: &ServiceBuilder,
        action: &str,
        event: &str,
        summary: &str,
    ) {
        let channel = &self.channel_ids[event];
        let id = free_id(
            &self.operations,
            format!("{}_{action}s_{channel}", service.name),
        );
        self.operations.insert(
            id,
            json!({
                "action": action,
                "summary": format!("{summary} in {}", service.name),
                "channel": { "$ref": format!("#/channels/{channel}") },
            }),
        );
    }
}

/// Names such as `a.b_c` and `a_b.c` ask for the same id.
fn free_id(taken: &Map<String, Value>, mut id: String) -> String {
    while taken.contains_key(&id) {
        id.push('_');
    }
    id
}

/// A timer's event and a first step's request never travel.
fn reads_from_a_stream(manifest: &Manifest, handler: &HandlerKind) -> bool {
    match handler {
        HandlerKind::Step { saga, step } => !manifest
            .plans
            .iter()
            .any(|(kind, plan)| kind == saga && plan.step(0).name == step),
        handler => *handler != HandlerKind::Timer,
    }
}
