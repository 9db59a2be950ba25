//! Describes what a build's services handle, with no server.

use serde_json::{Map, Value, json};

use super::ServiceBuilder;

/// What each service handles, by the service's name. `pavane check` compares this with what is
/// running.
pub fn manifests(services: &[ServiceBuilder]) -> Value {
    let mut manifests = Map::new();
    for service in services {
        manifests.insert(service.name.to_string(), json!(service.manifest()));
    }
    manifests.into()
}
