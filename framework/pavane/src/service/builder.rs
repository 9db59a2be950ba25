//! Describes a service, and starts a replica of it.

use std::sync::Arc;

use futures_util::future::join_all;
use pavane_protocol::{Manifest, Name, check_token};
use tokio_util::sync::CancellationToken;

use super::{Pool, Service, shutdown_signal};
use crate::bus::jetstream::JetStream;
use crate::definition::{Interceptor, REPAIR_PAGE_EVENTS, ServiceDefinition};
use crate::flaw::Flaw;
use crate::handler::batch_view::BatchView;
use crate::handler::plain;
use crate::handler::registry::{Folds, Registry};
use crate::handles::consent;
use crate::replica::{Backends, Replica, retry_while_starting};
use crate::{Config, Error, ErrorKind, Event, Foreign, Handlers, record};
use pavane_events::dynamic::EventDefinition;

/// A service that has yet to start. [`Service::from_env`] and [`Service::builder`] make one.
#[must_use = "a service does nothing until it is run or spawned"]
pub struct ServiceBuilder {
    pub(crate) name: Name,
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    pub(crate) pool: Option<Pool>,
    pub(crate) emitted: Vec<EventDefinition>,
    pub(crate) foreign: Vec<Foreign>,
    /// Only tests change these three.
    pub(crate) repair_page_events: usize,
    pub(crate) flaw: Option<Flaw>,
    pub(crate) interceptor: Option<Arc<dyn Interceptor>>,
    set_up_sql: Vec<&'static str>,
    is_passive: bool,
    shutdown: Option<CancellationToken>,
}

impl Service {
    /// Begins to describe a service with these settings.
    ///
    /// The name must be the same in every replica, and must never change, since the service's
    /// consumer, journal and store are found by it.
    pub fn builder(name: &str, config: Config) -> ServiceBuilder {
        ServiceBuilder {
            name: name.into(),
            config,
            registry: Registry::default(),
            pool: None,
            emitted: Vec::new(),
            foreign: Vec::new(),
            repair_page_events: REPAIR_PAGE_EVENTS,
            flaw: None,
            interceptor: None,
            set_up_sql: Vec::new(),
            is_passive: false,
            shutdown: None,
        }
    }

    /// As [`Self::builder`], with the settings of [`Config::from_env`].
    ///
    /// It fails with [`Error::Config`] if a variable has a value that cannot be used.
    pub fn from_env(name: &str) -> Result<ServiceBuilder, Error> {
        Ok(Self::builder(name, Config::from_env()?))
    }
}

/// Starts several services side by side, and returns them in the same order once all are ready.
///
/// If any fails, the others are stopped. If several need a person's consent, one error has all of
/// their codes.
pub async fn spawn_all(
    builders: impl IntoIterator<Item = ServiceBuilder>,
) -> Result<Vec<Service>, Error> {
    let mut services = Vec::new();
    let mut errors = Vec::new();
    for result in join_all(builders.into_iter().map(ServiceBuilder::spawn)).await {
        match result {
            Ok(service) => services.push(service),
            Err(error) => errors.push(error),
        }
    }
    if errors.is_empty() {
        return Ok(services);
    }
    join_all(services.iter().map(Service::stop)).await;
    Err(consent::join(&errors))
}

impl ServiceBuilder {
    /// Adds the handlers, or the view, of an `impl` block.
    pub fn handle(self, handlers: impl Handlers) -> Self {
        self.handle_shared(Arc::new(handlers))
    }

    /// As [`Self::handle`], for a value that other code holds too.
    pub fn handle_shared(mut self, handlers: Arc<impl Handlers>) -> Self {
        handlers.register(&mut self.registry);
        self
    }

    /// Adds a view that takes every event of the namespace, in batches. It is for tools such as the
    /// tracker.
    pub fn batch_view(mut self, name: &str, view: impl BatchView) -> Self {
        self.registry
            .insert_view(name, 1, Folds::Batches(Box::new(view)));
        self
    }

    /// Declares that the service emits `E` through a [`Context`](crate::Context), so that
    /// [`asyncapi`](crate::asyncapi) lists it. Emitting itself needs no declaration.
    pub fn emits<E: Event>(mut self) -> Self {
        self.emitted.push(EventDefinition::of::<E>());
        self
    }

    /// Reads events from another team's stream too.
    pub fn consume(mut self, foreign: Foreign) -> Self {
        self.foreign.push(foreign);
        self
    }

    /// Keeps the service's store in the database of your own pool. SQL handlers and your own
    /// transactions can then commit together with it.
    pub fn pool(mut self, pool: impl Into<Pool>) -> Self {
        self.pool = Some(pool.into());
        self
    }

    /// Runs SQL at each start, before any handler and on one replica at a time. It is meant for
    /// statements such as `CREATE TABLE IF NOT EXISTS`.
    pub fn set_up(mut self, sql: &'static str) -> Self {
        self.set_up_sql.push(sql);
        self
    }

    /// Declares that the service only has views. It then publishes nothing and keeps no journal,
    /// and any number of stores can run under its name.
    pub fn passive(mut self) -> Self {
        self.is_passive = true;
        self
    }

    /// Drains and stops the service once this token is cancelled.
    pub fn shutdown(mut self, token: CancellationToken) -> Self {
        self.shutdown = Some(token);
        self
    }

    /// What the service handles. It needs no server.
    pub(crate) fn manifest(&self) -> Manifest {
        self.registry.manifest()
    }

    /// Runs the service until SIGTERM or Ctrl-C, or the token of [`Self::shutdown`], and then
    /// drains it. It fails as [`Self::spawn`] and [`Service::stopped`] do.
    pub async fn run(mut self) -> Result<(), Error> {
        self.shutdown.get_or_insert_with(shutdown_signal);
        match self.spawn().await {
            Ok(service) => service.stopped().await,
            // It was asked to stop before it was ready.
            Err(Error::Stopped) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Starts the service in the background, and returns once it is ready. A store that was behind
    /// its journal has caught up by then.
    ///
    /// # Errors
    ///
    /// - [`Error::Config`] if a setting, a handler or a server does not suit the service.
    /// - [`Error::Store`] or [`Error::Broker`] if the database or NATS is still down after a
    ///   minute.
    /// - [`Error::Recovery`] if the store does not match its journal, and a person has to decide.
    pub async fn spawn(mut self) -> Result<Service, Error> {
        if let Err(error) = check_token(&self.name) {
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                format!("the service's name {error}"),
            ));
        }
        self.config.check()?;

        let is_own_pool = self.pool.is_none();
        let store_pool = match &self.pool {
            Some(pool) => pool.clone(),
            None => {
                let pool = Pool::for_store(&self.name, &self.config, &self.registry)?;
                self.pool = Some(pool.for_users_beside(&self.name, &self.config)?);
                pool
            }
        };
        let shutdown = self.shutdown.clone().unwrap_or_default();
        let connecting = self.connect(&store_pool, is_own_pool);
        let backends = shutdown
            .run_until_cancelled(connecting)
            .await
            .ok_or(Error::Stopped)??;

        let (service, starting) = self.assemble(backends)?;
        starting.await?;
        Ok(service)
    }

    async fn connect(&self, pool: &Pool, is_own_pool: bool) -> Result<Backends, Error> {
        let name = &self.name;
        let bus = retry_while_starting(name, || JetStream::connect(&self.config, name)).await?;
        let store =
            retry_while_starting(name, || pool.open(name, &self.config, is_own_pool)).await?;
        let (_, random_bits) = uuid::Uuid::now_v7().as_u64_pair();
        Ok(Backends {
            store,
            bus: Arc::new(bus),
            seed: random_bits,
            killed: CancellationToken::new(),
        })
    }

    /// Returns the service, and the future that starts it. If that future fails or is dropped, the
    /// service is killed.
    pub(crate) fn assemble(
        mut self,
        backends: Backends,
    ) -> Result<(Service, impl Future<Output = Result<(), Error>> + Send), Error> {
        self.check(&backends)?;
        let build = self.build_hash();
        plain::register(&mut self.registry, backends.bus.clone());
        let definition = ServiceDefinition {
            name: self.name,
            config: self.config,
            registry: self.registry,
            foreign: self.foreign,
            is_passive: self.is_passive,
            build,
            repair_page_events: self.repair_page_events,
            flaw: self.flaw,
            interceptor: self.interceptor,
        };

        let stopping = self.shutdown.unwrap_or_default().child_token();
        let (replica, queues) = Replica::assemble(definition, backends, stopping);
        let service = Service {
            replica: replica.clone(),
            pool: self.pool,
        };
        Ok((service, replica.start(queues, self.set_up_sql)))
    }

    /// Refuses handlers and subscriptions that cannot run together, or on this store.
    fn check(&self, backends: &Backends) -> Result<(), Error> {
        self.registry.check(backends.store.database())?;
        for foreign in &self.foreign {
            foreign.check(&self.foreign, &self.registry)?;
        }
        let has_only_views = self
            .registry
            .handlers
            .values()
            .all(|handler| handler.view.is_some());
        if self.is_passive && !has_only_views {
            return Err(Error::new(
                ErrorKind::InvalidDefinition,
                "a passive service can only have views",
            ));
        }
        Ok(())
    }

    /// See [`ServiceDefinition::build`].
    fn build_hash(&self) -> u64 {
        let foreign: Vec<(Name, String)> = self
            .foreign
            .iter()
            .map(|foreign| (foreign.name(), foreign.selection()))
            .collect();
        let description = (env!("CARGO_PKG_VERSION"), self.manifest(), foreign);
        xxhash_rust::xxh3::xxh3_64(&record::encode(&description))
    }
}
