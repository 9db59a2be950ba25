//! The standard `OTEL_*` variables that concern the whole process. Those of the exporters are in
//! [`super::otlp`].

use std::collections::BTreeSet;

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;

use crate::{Error, ErrorKind};

pub(super) fn set_up_failed(problem: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format!("telemetry cannot be set up: {problem}"),
    )
}

/// A variable's value in lower case, unless it is unset or blank.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_lowercase();
    if value.is_empty() { None } else { Some(value) }
}

/// Whether spans are recorded, and anything is exported over OTLP. Logs and Prometheus work either
/// way.
pub(super) fn is_sdk_enabled() -> bool {
    variable("OTEL_SDK_DISABLED").as_deref() != Some("true")
}

/// Events carry W3C trace context and baggage, so no other set of propagators can be honoured.
pub(super) fn check_propagators() -> Result<(), Error> {
    let Some(given) = variable("OTEL_PROPAGATORS") else {
        return Ok(());
    };
    let propagators: BTreeSet<&str> = given.split(',').map(str::trim).collect();
    if propagators == BTreeSet::from(["baggage", "tracecontext"]) {
        return Ok(());
    }
    Err(set_up_failed(format_args!(
        "OTEL_PROPAGATORS is {given:?}: unset it, or use `tracecontext,baggage`"
    )))
}

pub(super) fn warn_of_unknown_exporters() {
    for name in ["OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"] {
        let Some(exporters) = variable(name) else {
            continue;
        };
        for exporter in exporters.split(',').map(str::trim) {
            if !matches!(exporter, "otlp" | "prometheus" | "none") {
                tracing::warn!(
                    "{name} names {exporter:?}, which is ignored: only `otlp` is exported"
                );
            }
        }
    }
}

/// Describes the process to a collector. The variables come first, and this fills in what they
/// leave out.
pub(super) fn resource(default_name: &str) -> Resource {
    let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    let mut builder = Resource::builder();

    if variable("OTEL_SERVICE_NAME").is_none() && !attributes.contains("service.name") {
        builder = builder.with_service_name(default_name.to_owned());
    }
    // Replicas that pushed their counters under one identity would overwrite each other.
    if !attributes.contains("service.instance.id") {
        let instance = uuid::Uuid::now_v7().to_string();
        builder = builder.with_attribute(KeyValue::new("service.instance.id", instance));
    }
    builder.build()
}
