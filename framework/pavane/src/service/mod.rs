//! A running service, as the code around its handlers sees it.

mod asyncapi;
mod builder;
mod entities;
mod life;
mod manifests;
mod parked;
mod pending;
mod pool;
mod saga_client;
mod saga_handle;
mod sagas;
mod status;
mod updates;
mod views;

use std::sync::Arc;

pub use asyncapi::asyncapi;
pub use builder::{ServiceBuilder, spawn_all};
pub use entities::Versioned;
pub use life::shutdown_signal;
pub use manifests::manifests;
pub use parked::Parked;
pub use pending::Pending;
pub use pool::Pool;
pub use saga_client::{SagaClient, SagaStatus, Started, StepResult};
pub use saga_handle::SagaHandle;
pub use updates::Updated;
pub use views::ViewReader;

use crate::replica::Replica;

/// A handle on a running replica of a service. Cloning is cheap, and dropping it stops nothing.
///
/// [`Service::from_env`] describes a service, and [`ServiceBuilder::spawn`] starts it. Code outside
/// the handlers, such as an HTTP route, then uses this handle:
///
/// | To | Call |
/// |---|---|
/// | run sagas | [`start`](Self::start), [`status`](Self::status), [`cancel`](Self::cancel), [`finish`](Self::finish) |
/// | change data | [`update`](Self::update), [`emit`](Self::emit) |
/// | read data | [`get`](Self::get), [`list`](Self::list), [`view`](Self::view) |
/// | operate it | [`health`](Self::health), [`parked`](Self::parked), [`stop`](Self::stop) |
///
/// # Example
///
/// The examples of the methods all use the service `orders` from this one. It runs in the test
/// harness, and so needs no server.
///
/// ```
#[doc = include_str!("example.in")]
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let harness = Harness::new();
/// let orders = harness.service("orders", |service| service.handle(Orders)).await;
///
/// let saga = orders.start::<Checkout>("order-1", &PlaceOrder { cents: 0 }).await?;
/// assert!(matches!(saga.settled().await?, Verdict::Aborted(Abort::Rejected(_))));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Service {
    pub(crate) replica: Arc<Replica>,
    pool: Option<Pool>,
}

impl Service {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.replica.service.name
    }

    /// A connection pool on the database of its store, for your own tables. A test's store in
    /// memory has none.
    pub fn pool(&self) -> Option<&Pool> {
        self.pool.as_ref()
    }

    /// The limits that its settings give to an HTTP server.
    #[cfg(feature = "axum")]
    pub(crate) fn http_limits(&self) -> crate::HttpLimits {
        self.replica.service.config.http
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Service")
            .field("name", &self.replica.service.name)
            .field("replica", &self.replica.membership.replica)
            .finish()
    }
}
