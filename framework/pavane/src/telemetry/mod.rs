//! Logs, traces and metrics for a whole process, set up in one call.
//!
//! A program with its own `tracing` subscriber and OpenTelemetry providers needs none of this:
//! Pavane uses the global ones.

mod otlp;
mod settings;

use std::io::IsTerminal;
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use self::settings::set_up_failed;
use crate::Error;

/// What is logged unless `RUST_LOG` is set.
const DEFAULT_LOG_FILTER: &str = "info,async_nats=warn,sqlx=error";
/// How long an exit waits for a collector to take the last spans.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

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

impl Telemetry {
    /// Logs to standard error as `RUST_LOG` says, and exports over OTLP/HTTP as the `OTEL_*`
    /// variables say.
    ///
    /// Call it before any service starts. `name` is the default for `OTEL_SERVICE_NAME`. It fails,
    /// and names the variable, if one asks for gRPC, for a compression other than gzip, or for
    /// propagators other than the W3C's.
    pub fn init(name: &str) -> Result<Self, Error> {
        Self::with_collector(name, None)
    }

    /// Does the same as [`Self::init`]. If the variables name no collector, traces go to this one,
    /// such as `http://127.0.0.1:4318`.
    pub fn with_collector(name: &str, collector: Option<&str>) -> Result<Self, Error> {
        crate::install_tls_provider();
        if settings::is_sdk_enabled() {
            settings::check_propagators()?;
        }

        let resource = settings::resource(name);
        let prometheus = Prometheus(prometheus::Registry::new());
        let tracer = tracer_provider(resource.clone(), collector)?;
        let meter = meter_provider(resource, &prometheus)?;

        opentelemetry::global::set_meter_provider(meter.clone());
        install_subscriber(&tracer)?;
        settings::warn_of_unknown_exporters();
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
        let _ = self.tracer.shutdown_with_timeout(FLUSH_TIMEOUT);
        let _ = self.meter.shutdown();
    }
}

fn tracer_provider(
    resource: Resource,
    collector: Option<&str>,
) -> Result<SdkTracerProvider, Error> {
    let mut builder = SdkTracerProvider::builder().with_resource(resource);
    if settings::is_sdk_enabled()
        && let Some(exporter) = otlp::span_exporter(collector)?
    {
        // Spans wait in a bounded queue for a thread of their own, so a dead collector holds
        // nothing up.
        builder = builder.with_batch_exporter(exporter);
    }
    Ok(builder.build())
}

fn meter_provider(resource: Resource, prometheus: &Prometheus) -> Result<SdkMeterProvider, Error> {
    let reader = opentelemetry_prometheus::exporter()
        .with_registry(prometheus.0.clone())
        .build()
        .map_err(|error| set_up_failed(&error).with_source(error))?;

    let mut builder = SdkMeterProvider::builder()
        .with_resource(resource)
        .with_reader(reader);
    if settings::is_sdk_enabled()
        && let Some(exporter) = otlp::metric_exporter()?
    {
        builder = builder.with_periodic_exporter(exporter);
    }
    Ok(builder.build())
}

/// Installs the global `tracing` subscriber, which writes logs and hands spans to the tracer.
fn install_subscriber(tracer: &SdkTracerProvider) -> Result<(), Error> {
    let log_filter = match std::env::var("RUST_LOG") {
        Ok(directives) => EnvFilter::new(directives),
        Err(_) => EnvFilter::new(DEFAULT_LOG_FILTER),
    };
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .with_filter(log_filter);

    let mut spans = None;
    if settings::is_sdk_enabled() {
        let layer = tracing_opentelemetry::layer()
            .with_tracer(tracer.tracer("pavane"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_target(false)
            .with_filter(LevelFilter::INFO);
        spans = Some(layer);
    }

    tracing_subscriber::registry()
        .with(logs)
        .with(spans)
        .try_init()
        .map_err(|error| set_up_failed(&error).with_source(error))
}
