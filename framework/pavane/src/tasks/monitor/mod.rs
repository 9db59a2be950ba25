//! Watches how the replica is doing, and says so in metrics and to the other replicas.

mod standstill;

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Gauge;
use pavane_protocol::Name;
use tokio::time::sleep;

pub(crate) use self::standstill::StandstillDetector;
use super::vitals::VitalsReader;
use crate::handles::health::HealthCheck;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::peers::{Note, Peers};

const PERIOD: Duration = Duration::from_secs(5);

/// Reports the replica's health. It asks no server, so a store that does not answer cannot keep the
/// replica from saying so.
pub(crate) struct HealthReporter {
    pub service: Name,
    pub replica: Name,
    pub health: Arc<HealthCheck>,
    pub lifecycle: Arc<Lifecycle>,
    pub peers: Peers,
}

impl HealthReporter {
    pub async fn run(self) {
        let stalled = gauge(
            "pavane.stalled",
            "",
            "1 while the replica's health names a problem",
        );
        let labels = [KeyValue::new("service", self.service.to_string())];
        loop {
            let has_problem =
                self.health.check().problem.is_some() && !self.lifecycle.is_stopping();
            stalled.record(if has_problem { 1.0 } else { 0.0 }, &labels);

            // The other replicas are told only of stalls. They see the store's state for
            // themselves.
            let stalls = self.lifecycle.stalls.own();
            if !stalls.is_empty() {
                let note = Note::Stalled {
                    replica: self.replica.clone(),
                    problem: stalls.join("; "),
                };
                self.peers.broadcast(&note).await;
            }
            sleep(PERIOD).await;
        }
    }
}

/// Measures the work that waits.
pub(crate) struct Monitor {
    pub service: Name,
    pub vitals: Arc<VitalsReader>,
    pub standstills: StandstillDetector,
}

impl Monitor {
    pub async fn run(mut self) {
        let parked = gauge("pavane.parked", "", "Work that waits for a person");
        let oldest_saga = gauge(
            "pavane.saga.oldest_age",
            "s",
            "How long the oldest unsettled saga has been open",
        );
        let outbox = gauge(
            "pavane.outbox.age",
            "s",
            "How long the oldest unpublished commit has waited",
        );
        let lag = gauge(
            "pavane.consumer.lag",
            "",
            "Events that the service has yet to handle",
        );
        let labels = [KeyValue::new("service", self.service.to_string())];
        loop {
            // If a server fails, the tasks that need it say so.
            if let Ok(vitals) = self.vitals.read().await {
                parked.record(vitals.parked as f64, &labels);
                oldest_saga.record(vitals.oldest_saga_age, &labels);
                outbox.record(vitals.outbox_age, &labels);
                if let Some(events) = vitals.lag {
                    lag.record(events as f64, &labels);
                }
            }
            // This reads for itself, so that a damaged record which spoils the vitals hides no
            // stall.
            self.standstills.check().await;
            sleep(PERIOD).await;
        }
    }
}

fn gauge(name: &'static str, unit: &'static str, description: &'static str) -> Gauge<f64> {
    let meter = opentelemetry::global::meter("pavane");
    meter
        .f64_gauge(name)
        .with_unit(unit)
        .with_description(description)
        .build()
}
