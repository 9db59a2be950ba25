//! A service's metrics, through OpenTelemetry's global meter. `docs/observability.md` lists them.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::{Counter, Histogram};
use opentelemetry::{KeyValue, Value};
use pavane_protocol::Name;

const SECONDS: [f64; 14] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0,
];

/// Something to count once its turn is committed.
pub(crate) enum Measure {
    Started(Name),
    Ended {
        kind: Name,
        committed: bool,
        took: Duration,
    },
    Ran {
        handler: Name,
        failed: bool,
        took: Duration,
    },
}

pub(crate) struct Metrics {
    service: KeyValue,
    sending: Vec<KeyValue>,
    receiving: Vec<KeyValue>,
    processing: Vec<KeyValue>,
    started: Counter<u64>,
    sagas: Histogram<f64>,
    attempts: Histogram<f64>,
    consumed: Counter<u64>,
    sent: Counter<u64>,
    repaired: Counter<u64>,
}

fn text(text: &str) -> Value {
    Arc::<str>::from(text).into()
}

/// The attributes that OpenTelemetry's messaging conventions require of an operation.
fn messaging(service: &str, operation: &'static str) -> Vec<KeyValue> {
    let mut attributes = vec![
        KeyValue::new("service", text(service)),
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", operation),
    ];
    if operation != "send" {
        attributes.push(KeyValue::new(
            "messaging.consumer.group.name",
            text(service),
        ));
    }
    attributes
}

impl Metrics {
    pub fn new(service: &str) -> Self {
        let meter = opentelemetry::global::meter("pavane");
        let counter = |name: &'static str, about: &'static str| {
            meter.u64_counter(name).with_description(about).build()
        };
        let messages = |name: &'static str, about: &'static str| {
            meter
                .u64_counter(name)
                .with_unit("{message}")
                .with_description(about)
                .build()
        };
        let seconds = |name: &'static str, about: &'static str| {
            meter
                .f64_histogram(name)
                .with_unit("s")
                .with_description(about)
                .with_boundaries(SECONDS.into())
                .build()
        };
        Self {
            service: KeyValue::new("service", text(service)),
            sending: messaging(service, "send"),
            receiving: messaging(service, "receive"),
            processing: messaging(service, "process"),
            started: counter("pavane.sagas.started", "Sagas started"),
            sagas: seconds(
                "pavane.saga.duration",
                "Time from a saga's start until it is settled",
            ),
            attempts: seconds(
                "messaging.process.duration",
                "Time of one attempt of a handler",
            ),
            consumed: messages(
                "messaging.client.consumed.messages",
                "Events taken from the stream",
            ),
            sent: messages("messaging.client.sent.messages", "Events published"),
            repaired: counter(
                "pavane.events.repaired",
                "Events published again after the broker lost them",
            ),
        }
    }

    pub fn record(&self, measures: impl IntoIterator<Item = Measure>) {
        let service = || self.service.clone();
        for measure in measures {
            match measure {
                Measure::Started(kind) => self
                    .started
                    .add(1, &[service(), KeyValue::new("kind", text(&kind))]),
                Measure::Ended {
                    kind,
                    committed,
                    took,
                } => {
                    let verdict =
                        KeyValue::new("verdict", if committed { "committed" } else { "aborted" });
                    self.sagas.record(
                        took.as_secs_f64(),
                        &[service(), KeyValue::new("kind", text(&kind)), verdict],
                    );
                }
                Measure::Ran {
                    handler,
                    failed,
                    took,
                } => {
                    let mut attributes = self.processing.clone();
                    attributes.push(KeyValue::new("handler", text(&handler)));
                    attributes.push(KeyValue::new(
                        "outcome",
                        if failed { "failed" } else { "ok" },
                    ));
                    if failed {
                        // A handler's failure has no type. This is the conventions' word for that.
                        attributes.push(KeyValue::new("error.type", "_OTHER"));
                    }
                    self.attempts.record(took.as_secs_f64(), &attributes);
                }
            }
        }
    }

    pub fn consumed(&self, count: usize) {
        self.consumed.add(count as u64, &self.receiving);
    }

    pub fn sent(&self, count: usize) {
        self.sent.add(count as u64, &self.sending);
    }

    pub fn repaired(&self, count: usize) {
        self.repaired
            .add(count as u64, std::slice::from_ref(&self.service));
    }
}
