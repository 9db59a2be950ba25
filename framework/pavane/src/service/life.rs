//! A service's health, and its end.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Service;
use crate::shared::Shared;
use crate::tasks::election::Intent;
use crate::{Error, Health, Vitals, tasks::peers};

/// How long a shutdown waits to publish what is left. The next replica to lead publishes the rest.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// A token that is cancelled by SIGTERM or Ctrl-C.
pub fn shutdown_signal() -> CancellationToken {
    let token = CancellationToken::new();
    let cancel = token.clone();
    #[cfg(unix)]
    let terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate());
    tokio::spawn(async move {
        #[cfg(unix)]
        let terminate = async { terminate.ok()?.recv().await };
        #[cfg(not(unix))]
        let terminate = async { None::<()> };
        tokio::select! { biased;
            Some(()) = terminate => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        cancel.cancel();
    });
    token
}

impl Service {
    /// What its readiness and liveness probes should say. It asks no server.
    pub fn health(&self) -> Health {
        self.shared.health()
    }

    /// Its replicas, lag, outbox age and parked count.
    pub async fn vitals(&self) -> Result<Vitals, Error> {
        peers::vitals(&self.shared).await
    }

    /// Takes no more events, finishes the work in flight, hands its lease on, and stops.
    pub async fn stop(&self) -> Result<(), Error> {
        self.shared.lifecycle.stopping.cancel();
        self.stopped().await
    }

    /// Waits until the service has stopped. An error tells why it stopped by itself, and should end the process.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.shared.lifecycle.until_stopped().await
    }
}

pub(super) async fn drain_when_told(shared: Arc<Shared>) {
    shared.lifecycle.stopping.cancelled().await;

    if timeout(
        shared.service.config.drain,
        shared.lifecycle.until_work_is_done(),
    )
    .await
    .is_err()
    {
        tracing::warn!(service = %shared.service.name, "work in flight is left for another replica to retry");
    }
    if shared.bus.is_connected() {
        let _ = timeout(LAST_WORDS, shared.durability.until_all_published()).await;
    }
    shared.lifecycle.set_drained();
    // If this fails, the lease runs out by itself.
    let _ = timeout(LAST_WORDS, shared.heartbeat.send(Intent::Leave)).await;
    shared.bus.flush().await;
    shared.lifecycle.killed.cancel();
}
