//! Logs, traces and metrics for a whole process, set up in one call.
//!
//! A program with its own `tracing` subscriber and OpenTelemetry providers needs none of this: Pavane uses the global ones.

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::Error;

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
        prometheus::TextEncoder::new().encode_to_string(&self.0.gather()).unwrap_or_default()
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

/// Whether the standard variables ask for a signal to be exported.
fn is_exported(signal: &str) -> bool {
    let has_endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT")
        .or(variable(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")))
        .is_some();
    has_endpoint && variable(&format!("OTEL_{signal}_EXPORTER")).is_none_or(|exporter| exporter.contains("otlp"))
}

fn refused(error: impl std::fmt::Display) -> Error {
    Error::Config(format!("telemetry cannot be set up: {error}"))
}

impl Telemetry {
    /// Logs to standard error as `RUST_LOG` says, and exports over OTLP/HTTP as the `OTEL_*` variables say.
    ///
    /// Call it before any service starts. `name` is the default for `OTEL_SERVICE_NAME`.
    pub fn init(name: &str) -> Result<Self, Error> {
        Self::with_collector(name, None)
    }

    /// As [`Self::init`], but if the variables name no collector, traces go to this one, such as `http://127.0.0.1:4318`.
    pub fn with_collector(name: &str, collector: Option<&str>) -> Result<Self, Error> {
        crate::install_tls_provider();
        let is_on = variable("OTEL_SDK_DISABLED").is_none_or(|disabled| disabled != "true");
        let (mut resource, given) = (Resource::builder(), variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default());
        if variable("OTEL_SERVICE_NAME").is_none() && !given.contains("service.name") {
            resource = resource.with_service_name(name.to_owned());
        }
        // Replicas that pushed their counters under one identity would overwrite each other.
        if !given.contains("service.instance.id") {
            resource = resource.with_attribute(KeyValue::new("service.instance.id", uuid::Uuid::now_v7().to_string()));
        }
        let resource = resource.build();
        // Spans wait in a bounded queue for a thread of their own, so a dead collector holds nothing up.
        let mut tracer = SdkTracerProvider::builder().with_resource(resource.clone());
        let collector =
            collector.filter(|_| variable("OTEL_TRACES_EXPORTER").is_none_or(|exporter| exporter != "none"));
        if is_on && (is_exported("TRACES") || collector.is_some()) {
            let mut exporter = SpanExporter::builder().with_http();
            if let Some(collector) = collector.filter(|_| !is_exported("TRACES")) {
                exporter = exporter.with_endpoint(format!("{collector}/v1/traces"));
            }
            tracer = tracer.with_batch_exporter(exporter.build().map_err(refused)?);
        }
        let prometheus = Prometheus(prometheus::Registry::new());
        let reader =
            opentelemetry_prometheus::exporter().with_registry(prometheus.0.clone()).build().map_err(refused)?;
        let mut meter = SdkMeterProvider::builder().with_resource(resource).with_reader(reader);
        if is_on && is_exported("METRICS") {
            meter = meter.with_periodic_exporter(MetricExporter::builder().with_http().build().map_err(refused)?);
        }
        let (tracer, meter) = (tracer.build(), meter.build());
        opentelemetry::global::set_meter_provider(meter.clone());

        let quiet = "info,async_nats=warn,sqlx=error";
        let filter = std::env::var("RUST_LOG").map_or_else(|_| EnvFilter::new(quiet), EnvFilter::new);
        let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
        let logs =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(is_terminal).with_target(false);
        let spans = tracing_opentelemetry::layer()
            .with_tracer(tracer.tracer("pavane"))
            .with_location(false)
            .with_threads(false);
        let spans =
            is_on.then(|| spans.with_tracked_inactivity(false).with_target(false).with_filter(LevelFilter::INFO));
        tracing_subscriber::registry().with(logs.with_filter(filter)).with(spans).try_init().map_err(refused)?;
        Ok(Self { tracer, meter, prometheus })
    }

    /// The metrics, for a `/metrics` route.
    pub fn prometheus(&self) -> Prometheus {
        self.prometheus.clone()
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let _ = self.tracer.shutdown_with_timeout(std::time::Duration::from_secs(2));
        let _ = self.meter.shutdown();
    }
}
