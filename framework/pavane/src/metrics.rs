//! A service's metrics, through OpenTelemetry's global meter. The manual lists them.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};
use pavane_protocol::{Name, VerdictKind};

/// The buckets of every histogram, in seconds.
const BUCKETS: [f64; 14] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0,
];

/// Something to count. A turn collects these, so that one which is rolled back counts nothing.
pub(crate) enum Measure {
    SagaStarted {
        kind: Name,
    },
    SagaSettled {
        kind: Name,
        verdict: VerdictKind,
        took: Duration,
    },
    HandlerRan {
        handler: Name,
        failed: bool,
        took: Duration,
    },
}

pub(crate) struct Metrics {
    service: KeyValue,
    send_labels: Vec<KeyValue>,
    receive_labels: Vec<KeyValue>,
    process_labels: Vec<KeyValue>,
    sagas_started: Counter<u64>,
    saga_duration: Histogram<f64>,
    attempt_duration: Histogram<f64>,
    consumed: Counter<u64>,
    sent: Counter<u64>,
    repaired: Counter<u64>,
}

impl Metrics {
    pub fn new(service: &str) -> Self {
        let meter = opentelemetry::global::meter("pavane");
        Self {
            service: label("service", service),
            send_labels: messaging_labels(service, "send"),
            receive_labels: messaging_labels(service, "receive"),
            process_labels: messaging_labels(service, "process"),
            sagas_started: counter(&meter, "pavane.sagas.started", "", "Sagas started"),
            saga_duration: histogram(
                &meter,
                "pavane.saga.duration",
                "Time from a saga's start until it is settled",
            ),
            attempt_duration: histogram(
                &meter,
                "messaging.process.duration",
                "Time of one attempt of a handler",
            ),
            consumed: counter(
                &meter,
                "messaging.client.consumed.messages",
                "{message}",
                "Events taken from the stream",
            ),
            sent: counter(
                &meter,
                "messaging.client.sent.messages",
                "{message}",
                "Events published",
            ),
            repaired: counter(
                &meter,
                "pavane.events.repaired",
                "",
                "Events published again after the broker lost them",
            ),
        }
    }

    pub fn record(&self, measures: impl IntoIterator<Item = Measure>) {
        for measure in measures {
            match measure {
                Measure::SagaStarted { kind } => {
                    self.sagas_started
                        .add(1, &[self.service.clone(), label("kind", &kind)]);
                }
                Measure::SagaSettled {
                    kind,
                    verdict,
                    took,
                } => self.record_saga(&kind, verdict, took),
                Measure::HandlerRan {
                    handler,
                    failed,
                    took,
                } => self.record_attempt(&handler, failed, took),
            }
        }
    }

    fn record_saga(&self, kind: &str, verdict: VerdictKind, took: Duration) {
        let verdict = match verdict {
            VerdictKind::Commit => "committed",
            VerdictKind::Abort => "aborted",
        };
        let labels = [
            self.service.clone(),
            label("kind", kind),
            KeyValue::new("verdict", verdict),
        ];
        self.saga_duration.record(took.as_secs_f64(), &labels);
    }

    fn record_attempt(&self, handler: &str, failed: bool, took: Duration) {
        let mut labels = self.process_labels.clone();
        labels.push(label("handler", handler));
        if failed {
            labels.push(KeyValue::new("outcome", "failed"));
            // A handler's failure has no type. This is the conventions' word for that.
            labels.push(KeyValue::new("error.type", "_OTHER"));
        } else {
            labels.push(KeyValue::new("outcome", "ok"));
        }
        self.attempt_duration.record(took.as_secs_f64(), &labels);
    }

    pub fn consumed(&self, count: usize) {
        self.consumed.add(count as u64, &self.receive_labels);
    }

    pub fn sent(&self, count: usize) {
        self.sent.add(count as u64, &self.send_labels);
    }

    pub fn repaired(&self, count: usize) {
        self.repaired
            .add(count as u64, std::slice::from_ref(&self.service));
    }
}

/// A label that is cheap to clone.
fn label(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, Arc::<str>::from(value))
}

/// The labels that OpenTelemetry's messaging conventions require of an operation.
fn messaging_labels(service: &str, operation: &'static str) -> Vec<KeyValue> {
    let mut labels = vec![
        label("service", service),
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", operation),
    ];
    if operation != "send" {
        labels.push(label("messaging.consumer.group.name", service));
    }
    labels
}

fn counter(
    meter: &Meter,
    name: &'static str,
    unit: &'static str,
    description: &'static str,
) -> Counter<u64> {
    meter
        .u64_counter(name)
        .with_unit(unit)
        .with_description(description)
        .build()
}

fn histogram(meter: &Meter, name: &'static str, description: &'static str) -> Histogram<f64> {
    meter
        .f64_histogram(name)
        .with_unit("s")
        .with_description(description)
        .with_boundaries(BUCKETS.into())
        .build()
}
