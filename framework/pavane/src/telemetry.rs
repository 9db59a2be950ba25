//! Logs, traces and metrics for a whole process, set up in one call.
//!
//! A program with its own `tracing` subscriber and OpenTelemetry providers needs none of this: Pavane uses the global ones.

mod otlp;

use std::collections::BTreeSet;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::Error;
use crate::ErrorKind;

/// The process's telemetry. Dropping it sends what is still buffered.
#[derive(Debug)]
pub struct Telemetry {
    tracer: SdkTracerProvider,
    meter: SdkMeterProvider,
    prometheus: Prometheus,
}

/// The process's metrics, for a `/metrics` route.
#[derive(Clone, Debug)]
pub struct Prometheus(prometheus::Registry);

impl Prometheus {
    /// The current values, in Prometheus's text format.
    pub fn render(&self) -> String {
        prometheus::TextEncoder::new()
            .encode_to_string(&self.0.gather())
            .unwrap_or_default()
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// Events carry W3C trace context and baggage, so no other set of propagators can be honoured.
fn check_propagators() -> Result<(), Error> {
    let Some(given) = variable("OTEL_PROPAGATORS") else {
        return Ok(());
    };
    if BTreeSet::from_iter(given.split(',').map(str::trim))
        == BTreeSet::from(["baggage", "tracecontext"])
    {
        return Ok(());
    }
    Err(refused(format_args!(
        "OTEL_PROPAGATORS is {given:?}: unset it, or use `tracecontext,baggage`"
    )))
}

fn warn_of_unknown_exporters() {
    for name in ["OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"] {
        for exporter in variable(name)
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
        {
            if !["otlp", "prometheus", "none"].contains(&exporter) {
                tracing::warn!(
                    "{name} names {exporter:?}, which is ignored: only `otlp` is exported"
                );
            }
        }
    }
}

fn refused(error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format!("telemetry cannot be set up: {error}"),
    )
}

impl Telemetry {
    /// Logs to standard error as `RUST_LOG` says, and exports over OTLP/HTTP as the `OTEL_*` variables say.
    ///
    /// Call it before any service starts. `name` is the default for `OTEL_SERVICE_NAME`. It fails, and names the
    /// variable, if one asks for gRPC, another compression than gzip, or other propagators than the W3C's.
    pub fn init(name: &str) -> Result<Self, Error> {
        Self::with_collector(name, None)
    }

    /// As [`Self::init`], but if the variables name no collector, traces go to this one, such as `http://127.0.0.1:4318`.
    pub fn with_collector(name: &str, collector: Option<&str>) -> Result<Self, Error> {
        crate::install_tls_provider();
        let is_on = variable("OTEL_SDK_DISABLED").is_none_or(|disabled| disabled != "true");
        if is_on {
            check_propagators()?;
        }
        let (mut resource, given) = (
            Resource::builder(),
            variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default(),
        );
        if variable("OTEL_SERVICE_NAME").is_none() && !given.contains("service.name") {
            resource = resource.with_service_name(name.to_owned());
        }
        // Replicas that pushed their counters under one identity would overwrite each other.
        if !given.contains("service.instance.id") {
            resource = resource.with_attribute(KeyValue::new(
                "service.instance.id",
                uuid::Uuid::now_v7().to_string(),
            ));
        }
        let resource = resource.build();
        // Spans wait in a bounded queue for a thread of their own, so a dead collector holds nothing up.
        let mut tracer = SdkTracerProvider::builder().with_resource(resource.clone());
        if is_on && let Some(exporter) = otlp::span_exporter(collector)? {
            tracer = tracer.with_batch_exporter(exporter);
        }
        let prometheus = Prometheus(prometheus::Registry::new());
        let reader = opentelemetry_prometheus::exporter()
            .with_registry(prometheus.0.clone())
            .build()
            .map_err(refused)?;
        let mut meter = SdkMeterProvider::builder()
            .with_resource(resource)
            .with_reader(reader);
        if is_on && let Some(exporter) = otlp::metric_exporter()? {
            meter = meter.with_periodic_exporter(exporter);
        }
        let (tracer, meter) = (tracer.build(), meter.build());
        opentelemetry::global::set_meter_provider(meter.clone());

        let quiet = "info,async_nats=warn,sqlx=error";
        let filter =
            std::env::var("RUST_LOG").map_or_else(|_| EnvFilter::new(quiet), EnvFilter::new);
        let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
        let logs = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(is_terminal)
            .with_target(false);
        let spans = tracing_opentelemetry::layer()
            .with_tracer(tracer.tracer("pavane"))
            .with_location(false)
            .with_threads(false);
        let spans = is_on.then(|| {
            spans
                .with_tracked_inactivity(false)
                .with_target(false)
                .with_filter(LevelFilter::INFO)
        });
        tracing_subscriber::registry()
            .with(logs.with_filter(filter))
            .with(spans)
            .try_init()
            .map_err(refused)?;
        warn_of_unknown_exporters();
        Ok(Self {
            tracer,
            meter,
            prometheus,
        })
    }

    /// The metrics, for a `/metrics` route.
    pub fn prometheus(&self) -> Prometheus {
        self.prometheus.clone()
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let _ = self
            .tracer
            .shutdown_with_timeout(std::time::Duration::from_secs(2));
        let _ = self.meter.shutdown();
    }
}
