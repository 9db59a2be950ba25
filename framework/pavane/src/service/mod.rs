//! A running service, as the code around its handlers sees it.

mod builder;
pub(crate) mod describe;
mod entities;
mod life;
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

pub use builder::{ServiceBuilder, spawn_all};
pub use entities::Versioned;
pub use life::shutdown_signal;
pub use parked::Parked;
pub use pending::Pending;
pub use pool::Pool;
pub use saga_client::{SagaClient, SagaStatus, Started, StepResult};
pub use saga_handle::SagaHandle;
pub use updates::Updated;
pub use views::ViewReader;

use crate::replica::Replica;

/// A handle on a running replica of a service. Cloning is cheap, and dropping it stops nothing.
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

    /// A connection pool on the database of its store, for the user's own tables. A store in memory has none.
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
