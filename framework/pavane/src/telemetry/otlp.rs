//! The OTLP exporters, as the standard `OTEL_*` variables describe them. A value that cannot be
//! honoured is refused.

use std::time::Duration;

use opentelemetry_otlp::{MetricExporter, SpanExporter, WithExportConfig, WithHttpConfig};
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};

use super::settings::{set_up_failed, variable};
use crate::Error;
use crate::store::with_causes;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A kind of telemetry. Each has variables of its own.
#[derive(Clone, Copy)]
enum Signal {
    Traces,
    Metrics,
}

/// A variable that is set.
struct Setting {
    name: String,
    value: String,
}

/// The exporter of traces, if they are wanted. They go to `collector` unless the variables name an
/// endpoint.
pub(super) fn span_exporter(collector: Option<&str>) -> Result<Option<SpanExporter>, Error> {
    let signal = Signal::Traces;
    if !signal.is_wanted() {
        return Ok(None);
    }

    let builder = SpanExporter::builder().with_http();
    let builder = match (signal.setting("ENDPOINT"), collector) {
        // The exporter reads this variable by itself.
        (Some(endpoint), _) => builder.with_http_client(signal.client(&endpoint.value)?),
        (None, Some(collector)) => builder
            .with_http_client(signal.client(collector)?)
            .with_endpoint(format!("{collector}/v1/traces")),
        (None, None) => return Ok(None),
    };
    let exporter = builder
        .build()
        .map_err(|error| set_up_failed(&error).with_source(error))?;
    Ok(Some(exporter))
}

/// The exporter of metrics, if they are wanted and the variables name an endpoint.
pub(super) fn metric_exporter() -> Result<Option<MetricExporter>, Error> {
    let signal = Signal::Metrics;
    if !signal.is_wanted() {
        return Ok(None);
    }
    let Some(endpoint) = signal.setting("ENDPOINT") else {
        return Ok(None);
    };

    let exporter = MetricExporter::builder()
        .with_http()
        .with_http_client(signal.client(&endpoint.value)?)
        .build()
        .map_err(|error| set_up_failed(&error).with_source(error))?;
    Ok(Some(exporter))
}

impl Signal {
    /// The word for this signal in the names of variables.
    fn word(self) -> &'static str {
        match self {
            Self::Traces => "TRACES",
            Self::Metrics => "METRICS",
        }
    }

    fn is_wanted(self) -> bool {
        match variable(&format!("OTEL_{}_EXPORTER", self.word())) {
            Some(exporters) => exporters.contains("otlp"),
            None => true,
        }
    }

    /// The variable for an option such as `TIMEOUT`. The signal's own variable comes before the one
    /// for all signals.
    fn setting(self, option: &str) -> Option<Setting> {
        let own = format!("OTEL_EXPORTER_OTLP_{}_{option}", self.word());
        let common = format!("OTEL_EXPORTER_OTLP_{option}");
        Setting::named(own).or_else(|| Setting::named(common))
    }

    /// Fails with the advice if the option is set to anything but one of the choices.
    fn check_choice(self, option: &str, choices: &[&str], advice: &str) -> Result<(), Error> {
        let Some(Setting { name, value }) = self.setting(option) else {
            return Ok(());
        };
        if choices.contains(&value.to_lowercase().as_str()) {
            return Ok(());
        }
        Err(set_up_failed(format_args!("{name} is {value:?}: {advice}")))
    }

    fn client(self, endpoint: &str) -> Result<Client, Error> {
        self.check_choice(
            "PROTOCOL",
            &["http/protobuf"],
            "use `http/protobuf`, with the collector's HTTP port, which is usually 4318",
        )?;
        self.check_choice("COMPRESSION", &["gzip", "none"], "use `gzip` or `none`")?;

        let mut builder = Client::builder().timeout(self.timeout()?);
        if let Some(file) = self.setting("CERTIFICATE") {
            builder = builder.tls_certs_only(file.read_certificates()?);
        } else if !endpoint.to_lowercase().starts_with("https:") {
            // Plain HTTP must work on a machine that has no CA certificates, so none are loaded.
            builder = builder.tls_certs_only([]);
        }
        if let Some(identity) = self.identity()? {
            builder = builder.identity(identity);
        }

        // A blocking client cannot be built on a thread of the async runtime.
        match std::thread::spawn(|| builder.build()).join() {
            Ok(Ok(client)) => Ok(client),
            Ok(Err(error)) => Err(set_up_failed(with_causes(&error)).with_source(error)),
            Err(_) => Err(set_up_failed("the HTTP client panicked")),
        }
    }

    fn timeout(self) -> Result<Duration, Error> {
        let Some(Setting { name, value }) = self.setting("TIMEOUT") else {
            return Ok(DEFAULT_TIMEOUT);
        };
        match value.parse() {
            Ok(millis) => Ok(Duration::from_millis(millis)),
            Err(error) => {
                let problem = format!("{name} must be a number of milliseconds");
                Err(set_up_failed(problem).with_source(error))
            }
        }
    }

    /// The client's certificate and key, for a collector that asks for them.
    fn identity(self) -> Result<Option<Identity>, Error> {
        let certificate = self.setting("CLIENT_CERTIFICATE");
        let key = self.setting("CLIENT_KEY");
        match (certificate, key) {
            (None, None) => Ok(None),
            (Some(certificate), Some(key)) => Ok(Some(read_identity(&certificate, &key)?)),
            _ => Err(set_up_failed(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and \
                 OTEL_EXPORTER_OTLP_CLIENT_KEY go together",
            )),
        }
    }
}

fn read_identity(certificate: &Setting, key: &Setting) -> Result<Identity, Error> {
    let mut pem = certificate.read_file()?;
    pem.push(b'\n');
    pem.extend(key.read_file()?);

    // The parser's error is dropped, because it may quote the key.
    Identity::from_pem(&pem).map_err(|_| {
        set_up_failed(format_args!(
            "{} and {} must name PEM files",
            certificate.name, key.name
        ))
    })
}

impl Setting {
    fn named(name: String) -> Option<Self> {
        let value = std::env::var(&name).ok()?.trim().to_owned();
        if value.is_empty() {
            return None;
        }
        Some(Self { name, value })
    }

    /// Reads the file that the value names. The error does not quote the value, which may be a key
    /// that was given in place of its path.
    fn read_file(&self) -> Result<Vec<u8>, Error> {
        std::fs::read(&self.value).map_err(|error| {
            let problem = format!("{} names a file that cannot be read: {error}", self.name);
            set_up_failed(problem).with_source(error)
        })
    }

    fn read_certificates(&self) -> Result<Vec<Certificate>, Error> {
        match Certificate::from_pem_bundle(&self.read_file()?) {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => Err(set_up_failed(format_args!(
                "{} names a file with no PEM certificate",
                self.name
            ))),
        }
    }
}
