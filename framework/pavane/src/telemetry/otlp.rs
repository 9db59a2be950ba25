//! The OTLP exporters, as the standard `OTEL_*` variables describe them. A value that cannot be honoured is refused.

use std::time::Duration;

use opentelemetry_otlp::{MetricExporter, SpanExporter, WithExportConfig, WithHttpConfig};
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};

use super::{refused, variable};
use crate::Error;
use crate::handler::outcome::with_causes;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// `TRACES` or `METRICS`, as the variables' names have it.
#[derive(Clone, Copy)]
struct Signal(&'static str);

/// A variable that is set.
struct Setting {
    name: String,
    value: String,
}

/// `collector` is where traces go if the variables name no place.
pub(super) fn span_exporter(collector: Option<&str>) -> Result<Option<SpanExporter>, Error> {
    let signal = Signal("TRACES");
    let named = signal.setting("ENDPOINT").map(|endpoint| endpoint.value);
    let Some(endpoint) = named
        .as_deref()
        .or(collector)
        .filter(|_| signal.is_wanted())
    else {
        return Ok(None);
    };
    let mut exporter = SpanExporter::builder()
        .with_http()
        .with_http_client(signal.client(endpoint)?);
    if named.is_none() {
        exporter = exporter.with_endpoint(format!("{endpoint}/v1/traces"));
    }
    exporter.build().map(Some).map_err(refused)
}

pub(super) fn metric_exporter() -> Result<Option<MetricExporter>, Error> {
    let signal = Signal("METRICS");
    let Some(endpoint) = signal.setting("ENDPOINT").filter(|_| signal.is_wanted()) else {
        return Ok(None);
    };
    MetricExporter::builder()
        .with_http()
        .with_http_client(signal.client(&endpoint.value)?)
        .build()
        .map(Some)
        .map_err(refused)
}

impl Signal {
    fn is_wanted(self) -> bool {
        variable(&format!("OTEL_{}_EXPORTER", self.0))
            .is_none_or(|exporters| exporters.contains("otlp"))
    }

    /// A signal's own variable comes before the one for all signals.
    fn setting(self, option: &str) -> Option<Setting> {
        for name in [
            format!("OTEL_EXPORTER_OTLP_{}_{option}", self.0),
            format!("OTEL_EXPORTER_OTLP_{option}"),
        ] {
            let value = std::env::var(&name).unwrap_or_default();
            if !value.trim().is_empty() {
                return Some(Setting {
                    name,
                    value: value.trim().into(),
                });
            }
        }
        None
    }

    fn check_choice(self, option: &str, choices: &[&str], advice: &str) -> Result<(), Error> {
        match self.setting(option) {
            Some(Setting { name, value }) if !choices.contains(&value.to_lowercase().as_str()) => {
                Err(refused(format_args!("{name} is {value:?}: {advice}")))
            }
            _ => Ok(()),
        }
    }

    fn client(self, endpoint: &str) -> Result<Client, Error> {
        let advice = "use `http/protobuf`, with the collector's HTTP port, which is usually 4318";
        self.check_choice("PROTOCOL", &["http/protobuf"], advice)?;
        self.check_choice("COMPRESSION", &["gzip", "none"], "use `gzip` or `none`")?;
        let mut client = Client::builder().timeout(self.timeout()?);
        if let Some(file) = self.setting("CERTIFICATE") {
            let certificates = Certificate::from_pem_bundle(&file.read()?).unwrap_or_default();
            if certificates.is_empty() {
                return Err(refused(format_args!(
                    "{} names a file with no PEM certificate",
                    file.name
                )));
            }
            client = client.tls_certs_only(certificates);
        } else if !endpoint.to_lowercase().starts_with("https:") {
            // Plain HTTP works on a machine that has no CA certificates.
            client = client.tls_certs_only([]);
        }
        if let Some(identity) = self.identity()? {
            client = client.identity(identity);
        }
        // A blocking client cannot be built on a thread of the async runtime.
        let built = std::thread::spawn(|| client.build())
            .join()
            .map_err(|_| refused("the HTTP client panicked"))?;
        built.map_err(|error| refused(with_causes(&error)))
    }

    fn timeout(self) -> Result<Duration, Error> {
        let Some(Setting { name, value }) = self.setting("TIMEOUT") else {
            return Ok(DEFAULT_TIMEOUT);
        };
        let millis = value
            .parse()
            .map_err(|_| refused(format_args!("{name} must be a number of milliseconds")))?;
        Ok(Duration::from_millis(millis))
    }

    fn identity(self) -> Result<Option<Identity>, Error> {
        match (
            self.setting("CLIENT_CERTIFICATE"),
            self.setting("CLIENT_KEY"),
        ) {
            (None, None) => Ok(None),
            (Some(certificate), Some(key)) => {
                let pem = [certificate.read()?, key.read()?].join(&b'\n');
                let problem = |_| {
                    refused(format_args!(
                        "{} and {} must name PEM files",
                        certificate.name, key.name
                    ))
                };
                Identity::from_pem(&pem).map(Some).map_err(problem)
            }
            _ => Err(refused(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together",
            )),
        }
    }
}

impl Setting {
    /// The error does not quote the value, which may be a key that was given in place of its path.
    fn read(&self) -> Result<Vec<u8>, Error> {
        let problem = |error| {
            refused(format_args!(
                "{} names a file that cannot be read: {error}",
                self.name
            ))
        };
        std::fs::read(&self.value).map_err(problem)
    }
}
