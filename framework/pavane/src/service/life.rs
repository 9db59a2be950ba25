//! A service's health, and its end.

use tokio_util::sync::CancellationToken;

use super::Service;
use crate::{Error, Health, Vitals};

/// A token that is cancelled by SIGTERM or Ctrl-C.
pub fn shutdown_signal() -> CancellationToken {
    let token = CancellationToken::new();
    let to_cancel = token.clone();
    let terminated = terminate_signal();
    tokio::spawn(async move {
        tokio::select! { biased;
            () = terminated => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        to_cancel.cancel();
    });
    token
}

/// The handler is installed by this call, so that a signal before the first poll is not fatal.
#[cfg(unix)]
fn terminate_signal() -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};

    let signals = signal(SignalKind::terminate());
    async move {
        if let Ok(mut signals) = signals
            && signals.recv().await.is_some()
        {
            return;
        }
        std::future::pending().await
    }
}

#[cfg(not(unix))]
fn terminate_signal() -> impl Future<Output = ()> {
    std::future::pending()
}

impl Service {
    /// What this replica's readiness and liveness probes should say. It asks no server.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let health = orders.health();
    /// assert!(health.ready);
    /// assert_eq!(health.problem, None);
    /// # Ok(())
    /// # }
    /// ```
    pub fn health(&self) -> Health {
        self.replica.health.check()
    }

    /// The service's replicas, and how much work waits. It fails with [`Error::Store`] if the store
    /// cannot be read.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// let vitals = orders.vitals().await?;
    /// assert_eq!(vitals.replicas.len(), 1);
    /// assert_eq!(vitals.parked, 0);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn vitals(&self) -> Result<Vitals, Error> {
        self.replica.vitals.read().await
    }

    /// Takes no more events, finishes the work in flight, hands the lease on, and stops. It fails
    /// as [`Self::stopped`] does.
    ///
    /// # Example
    ///
    #[doc = include_str!("example_setup.txt")]
    /// orders.stop().await?;
    ///
    /// let refused = orders.start::<Checkout>("order-1", &PlaceOrder { cents: 900 }).await;
    /// assert!(matches!(refused, Err(pavane::Error::Stopped)));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn stop(&self) -> Result<(), Error> {
        self.replica.lifecycle.stopping.cancel();
        self.stopped().await
    }

    /// Waits until the service has stopped.
    ///
    /// An error means that it stopped by itself, because of something that only a person can put
    /// right. That should end the process.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.replica.lifecycle.until_stopped().await
    }
}
