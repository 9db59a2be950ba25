//! What a service is: its name, settings and handlers. None of it changes while the service runs.

use std::sync::Arc;

use pavane_protocol::Name;

use crate::config::Config;
use crate::flaw::Flaw;
use crate::foreign::Foreign;
use crate::handler::method::Mode;
use crate::handler::method::Prepared;
use crate::handler::registry::Registry;
use crate::{Error, ErrorKind};
use pavane_events::dynamic::SagaDefinition;

/// The size of a repair's pages outside tests. A consumer gets through this many events in a
/// fraction of a second.
pub(crate) const REPAIR_PAGE_EVENTS: usize = 1000;

/// A service as its builder described it.
pub(crate) struct ServiceDefinition {
    pub name: Name,
    pub config: Config,
    pub registry: Registry,
    /// Its subscriptions to other teams' streams.
    pub foreign: Vec<Foreign>,
    /// It only has views, and so publishes nothing and keeps no journal.
    pub is_passive: bool,
    /// Tells one build from another: a hash of the manifest and of Pavane's version.
    pub build: u64,
    /// About how many events a repair deals with in one step.
    pub repair_page_events: usize,
    /// Only the simulator sets this.
    pub flaw: Option<Flaw>,
    /// Only the test harness and the simulator set this.
    pub interceptor: Option<Arc<dyn Interceptor>>,
}

/// Stands between the runtime and each call of a handler, so that a test can watch or disturb it.
pub(crate) trait Interceptor: Send + Sync {
    fn wrap(self: Arc<Self>, mode: Mode, call: Prepared) -> Prepared;
}

impl ServiceDefinition {
    /// Whether the simulator has taken this safeguard out. It is always false in production.
    pub fn has_flaw(&self, flaw: Flaw) -> bool {
        cfg!(feature = "testing") && self.flaw == Some(flaw)
    }

    /// Fails unless the service owns sagas of this kind.
    pub fn check_owns(&self, saga: &SagaDefinition) -> Result<(), Error> {
        if self.registry.owned.contains_key(saga.kind()) {
            return Ok(());
        }
        let message = format!(
            "`{}` does not serve the first step of `{}`, so it does not own it",
            self.name,
            saga.kind()
        );
        Err(Error::new(ErrorKind::WrongService, message))
    }

    /// Fails unless the service has this step's handler, and the handler can wait for a `finish`.
    pub fn check_waits(&self, handler: &str) -> Result<(), Error> {
        if let Some(handler) = self.registry.handlers.get(handler)
            && handler.may_wait()
        {
            return Ok(());
        }
        let message = format!(
            "`{}` has no handler for `{handler}` that returns `Deferred`",
            self.name
        );
        Err(Error::new(ErrorKind::WrongService, message))
    }
}
