//! Puts a service together, and starts it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pavane_protocol::{Manifest, Name, check_token};
use sqlx::Executor;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Pool, Service, life, shutdown_signal};
use crate::ErrorKind;
use crate::bus::Bus;
use crate::bus::jetstream::JetStream;
use crate::handler::batch_view::BatchView;
use crate::handler::method::Mode;
use crate::handler::registry::Folds;
use crate::handler::registry::Registry;
use crate::turn::gate::{self, Gate};

use crate::definition::Interceptor;
use crate::definition::ServiceDefinition;
use crate::flaw::Flaw;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::handover::Handover;
use crate::handles::history::History;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::membership::Membership;
use crate::handles::outbox::Outbox;
use crate::handles::peers::Peers;
use crate::handles::relay_health::RelayHealth;
use crate::handles::supervisor::RETRY;
use crate::handles::timers::Timers;
use crate::handles::turns::Turns;
use crate::handles::verification::Verification;
use crate::metrics::Metrics;
use crate::random::Random;
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::SqlErrorClass;
use crate::store::{Isolation, Store, StoreError, WaitLimit};
use crate::tasks::election::{Election, Heartbeat, RivalCheck, Rivals};
use crate::tasks::journal::SentMarks;
use crate::tasks::monitor;
use crate::tasks::publisher::Publisher;
use crate::turn::records::Records;
use crate::{
    Config, Error, Foreign, Handlers, Sql, handler::plain, handles::consent, record,
    replica::declare, replica::introduce::Introduction, replica::leader, tasks::consumer as intake,
    tasks::election::clock, tasks::peers,
};
use pavane_events::dynamic::EventDefinition;

/// How long a start waits for a NATS server or a database that is not up yet.
const START_PATIENCE: Duration = Duration::from_secs(60);
/// Replicas that start together wait for each other for less than this, which is not worth a warning.
const USUAL_WAIT: Duration = Duration::from_secs(4);
/// It may be a long migration.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(3600);

/// A service that has yet to start.
#[must_use = "a service does nothing until it is run or spawned"]
pub struct ServiceBuilder {
    pub(crate) name: Name,
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    pub(crate) pool: Option<Pool>,
    pub(crate) emitted: Vec<EventDefinition>,
    pub(crate) foreign: Vec<Foreign>,
    set_up: Vec<&'static str>,
    passive: bool,
    shutdown: Option<CancellationToken>,
}

/// What a replica runs on.
pub(crate) struct Ground {
    pub store: Arc<dyn Store>,
    pub bus: Arc<dyn Bus>,
    pub seed: u64,
    pub killed: CancellationToken,
    pub flaw: Option<Flaw>,
    pub probe: Option<Arc<dyn Interceptor>>,
}

impl Service {
    /// A service with these settings. Its name must be the same in every replica, and stay the same.
    pub fn builder(name: &str, config: Config) -> ServiceBuilder {
        ServiceBuilder {
            name: name.into(),
            config,
            registry: Registry::default(),
            pool: None,
            emitted: Vec::new(),
            foreign: Vec::new(),
            set_up: Vec::new(),
            passive: false,
            shutdown: None,
        }
    }

    /// A service with the settings of [`Config::from_env`].
    pub fn from_env(name: &str) -> Result<ServiceBuilder, Error> {
        Ok(Self::builder(name, Config::from_env()?))
    }
}

/// Starts several services side by side, and returns them in the same order once all are ready.
///
/// If any fails, the others are stopped. If several need a person's consent, one error has all of their codes.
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

/// Tries again while a server is not up yet.
async fn patiently<T, F: Future<Output = Result<T, Error>>>(
    service: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Error> {
    let (began, mut is_reported) = (Instant::now(), false);
    loop {
        match attempt().await {
            Err(error) if error.is_transient() && began.elapsed() < START_PATIENCE => {
                if began.elapsed() >= USUAL_WAIT && !std::mem::replace(&mut is_reported, true) {
                    tracing::warn!(service, "waiting to start: {error}");
                }
                tokio::time::sleep(RETRY).await;
            }
            result => return result,
        }
    }
}

impl ServiceBuilder {
    /// Adds the handlers or the view of an `impl` block.
    pub fn handle(self, handlers: impl Handlers) -> Self {
        self.handle_shared(Arc::new(handlers))
    }

    /// As [`Self::handle`], for a value that other code holds too.
    pub fn handle_shared(mut self, handlers: Arc<impl Handlers>) -> Self {
        handlers.register(&mut self.registry);
        self
    }

    /// Adds a view that takes every event of the namespace, in batches. It is for tools such as the tracker.
    pub fn batch_view(mut self, name: &str, view: impl BatchView) -> Self {
        self.registry
            .insert_view(name, 1, Folds::Batches(Box::new(view)));
        self
    }

    /// Declares that the service emits `E` through a [`Context`](crate::Context), so that [`asyncapi`](crate::asyncapi)
    /// lists it. Emitting needs no declaration.
    pub fn emits<E: crate::Event>(mut self) -> Self {
        self.emitted.push(EventDefinition::of::<E>());
        self
    }

    /// Reads events from someone else's stream too.
    pub fn consume(mut self, foreign: Foreign) -> Self {
        self.foreign.push(foreign);
        self
    }

    /// Keeps the store in the user's own database, so that SQL handlers and callers' transactions can commit with it.
    pub fn pool(self, pool: impl Into<Pool>) -> Self {
        Self {
            pool: Some(pool.into()),
            ..self
        }
    }

    /// Runs SQL at each start, before any handler and one replica at a time. It is for `CREATE TABLE IF NOT EXISTS`.
    pub fn set_up(mut self, sql: &'static str) -> Self {
        self.set_up.push(sql);
        self
    }

    /// Declares that the service only has views. It then publishes nothing and keeps no journal, and any number of
    /// stores can run under its name.
    pub fn passive(self) -> Self {
        Self {
            passive: true,
            ..self
        }
    }

    /// Drains and stops the service once this token is cancelled.
    pub fn shutdown(self, token: CancellationToken) -> Self {
        Self {
            shutdown: Some(token),
            ..self
        }
    }

    /// What the service handles. It needs no server.
    pub(crate) fn manifest(&self) -> Manifest {
        self.registry.manifest()
    }

    /// Runs the service until SIGTERM or Ctrl-C, or the token of [`Self::shutdown`], and then drains it.
    pub async fn run(mut self) -> Result<(), Error> {
        self.shutdown.get_or_insert_with(shutdown_signal);
        match self.spawn().await {
            Err(Error::Stopped) => Ok(()),
            service => service?.stopped().await,
        }
    }

    /// Starts the service in the background, and returns once it is ready. An outdated store has caught up by then.
    pub async fn spawn(mut self) -> Result<Service, Error> {
        check_token(&self.name).map_err(|error| {
            Error::new(
                ErrorKind::InvalidSetting,
                format!("the service's name {error}"),
            )
        })?;
        self.config.check()?;
        let is_own = self.pool.is_none();
        let (pool, lent) = match self.pool.take() {
            Some(pool) => (pool.clone(), pool),
            None => Pool::own(&self.name, &self.config, &self.registry)?,
        };
        let connect = async {
            let bus = Arc::new(
                patiently(&self.name, || JetStream::connect(&self.config, &self.name)).await?,
            );
            let store =
                patiently(&self.name, || pool.open(&self.name, &self.config, is_own)).await?;
            Ok::<_, Error>(Ground {
                store,
                bus,
                seed: uuid::Uuid::now_v7().as_u64_pair().1,
                killed: CancellationToken::new(),
                flaw: None,
                probe: None,
            })
        };
        let ground = self
            .shutdown
            .clone()
            .unwrap_or_default()
            .run_until_cancelled(connect)
            .await
            .ok_or(Error::Stopped)??;
        self.pool = Some(lent);
        let (service, starting) = self.assemble(ground)?;
        starting.await.map(|()| service)
    }

    /// Returns the service, and the future that starts it. If that is dropped or fails, the service is killed.
    pub(crate) fn assemble(
        mut self,
        ground: Ground,
    ) -> Result<(Service, impl Future<Output = Result<(), Error>> + Send), Error> {
        let Ground {
            store,
            bus,
            seed,
            killed,
            flaw,
            probe,
        } = ground;
        self.registry.check(store.database())?;
        self.foreign
            .iter()
            .try_for_each(|foreign| foreign.check(&self.foreign, &self.registry))?;
        if self.passive
            && self
                .registry
                .handlers
                .values()
                .any(|handler| handler.view.is_none())
        {
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                "a passive service can only have views",
            ));
        }
        let foreign = Vec::from_iter(
            self.foreign
                .iter()
                .map(|foreign| (foreign.name(), foreign.selection())),
        );
        let build = xxhash_rust::xxh3::xxh3_64(&record::encode(&(
            env!("CARGO_PKG_VERSION"),
            self.registry.manifest(),
            foreign,
        )));
        let isolation = if self.registry.runs_sql() {
            Isolation::AsConfigured
        } else {
            Isolation::ReadCommitted
        };
        plain::register(&mut self.registry, bus.clone());
        let outside = self.registry.handlers.values().filter(|handler| {
            handler
                .spec
                .methods()
                .any(|method| method.mode == Mode::Outside)
        });
        let gates = outside
            .map(|handler| {
                (
                    handler.name.clone(),
                    Gate::new(handler.spec.policy.concurrency),
                )
            })
            .collect();
        let random = Arc::new(Random::with_seed(seed));
        let replica = format!("{}-{:08x}", self.name, random.u32());
        let stopping = self.shutdown.unwrap_or_default().child_token();
        let lifecycle = Arc::new(Lifecycle::new(self.name.clone(), stopping, killed.clone()));
        let membership = Arc::new(Membership::new(replica.into()));
        let handover = Arc::new(Handover::default());
        let verification = Verification::new(membership.clone());
        let relay = (!self.passive).then(|| handover.clone());
        let database = Arc::new(Database::new(store, verification, relay, killed.clone()));
        let durability = Arc::new(Durability::new(database.clone(), killed));
        let (turns, queues) = Turns::new(durability.clone());
        let peers = Peers::new(bus.clone());
        let timers = Arc::new(Timers::default());
        let outbox = Outbox::new(
            membership.clone(),
            peers.clone(),
            handover.clone(),
            timers.clone(),
        );
        let metrics = Arc::new(Metrics::new(&self.name));
        let service = Arc::new(ServiceDefinition {
            name: self.name,
            config: self.config,
            registry: self.registry,
            foreign: self.foreign,
            is_passive: self.passive,
            build,
            flaw,
            interceptor: probe,
        });
        let turns = Arc::new(turns);
        let history = Arc::new(History::default());
        let relay_health = RelayHealth::new(lifecycle.clone());
        let rivals = Arc::new(Rivals::default());
        let rival_check = RivalCheck {
            service: service.clone(),
            lifecycle: lifecycle.clone(),
            membership: membership.clone(),
            database: database.clone(),
            peers: peers.clone(),
            rivals: rivals.clone(),
        };
        let heartbeat = Arc::new(Heartbeat::new(
            service.clone(),
            bus.clone(),
            membership.clone(),
            database.clone(),
            history.clone(),
            relay_health.clone(),
            rival_check,
        ));
        let publisher = Arc::new(Publisher {
            service: service.clone(),
            bus: bus.clone(),
            database: database.clone(),
            turns: turns.clone(),
            metrics: metrics.clone(),
            health: relay_health,
        });
        let sent_marks = Arc::new(SentMarks::new(database.clone(), membership.clone()));
        let shared = Arc::new(Shared {
            metrics,
            service,
            bus,
            peers,
            random,
            lifecycle,
            membership,
            database,
            durability,
            handover,
            timers,
            isolation,
            gates,
            history,
            turns,
            outbox: Arc::new(outbox),
            audit_wanted: Default::default(),
            view_advanced: Default::default(),
            admission: Default::default(),
            joined: Default::default(),
            expired: Default::default(),
            pace: Default::default(),
            replay_lock: Default::default(),
            heartbeat,
            rivals,
            publisher,
            sent_marks,
        });
        let service = Service {
            shared: shared.clone(),
            pool: self.pool,
        };
        let starting = async move {
            let guard = shared.lifecycle.killed.clone().drop_guard();
            crate::tasks::committer::spawn(&shared, queues);
            match shared
                .lifecycle
                .stopping
                .run_until_cancelled(start(&shared, &self.set_up))
                .await
            {
                Some(Ok(())) => {
                    guard.disarm();
                    Ok(())
                }
                Some(Err(error)) => Err(error),
                None => Err(shared.lifecycle.failure().unwrap_or(Error::Stopped)),
            }
        };
        Ok((service, starting))
    }
}

async fn start(shared: &Arc<Shared>, set_up: &[&'static str]) -> Result<(), Error> {
    let name = &shared.service.name;
    patiently(name, || {
        clock::check_at_start(name, &*shared.bus, &*shared.database.store)
    })
    .await?;
    for sql in set_up {
        patiently(name, || run_set_up(shared, sql)).await?;
    }
    shared
        .lifecycle
        .spawn(peers::listen(shared.clone(), shared.bus.listen().await?));
    let introduction = Introduction {
        service: shared.service.clone(),
        bus: shared.bus.clone(),
        membership: shared.membership.clone(),
        database: shared.database.clone(),
        random: shared.random.clone(),
        heartbeat: shared.heartbeat.clone(),
    };
    patiently(name, || introduction.run()).await?;
    let election = Election {
        lifecycle: shared.lifecycle.clone(),
        membership: shared.membership.clone(),
        database: shared.database.clone(),
        heartbeat: shared.heartbeat.clone(),
    };
    let leading = shared.clone();
    shared
        .lifecycle
        .spawn(election.run(move || leader::lead(leading.clone())));
    shared.database.verification.until_verified().await;
    if !shared.service.is_passive {
        let is_new = patiently(name, || declare::declare(shared, true)).await?;
        let subscription = crate::tasks::subscription::of(shared, is_new);
        patiently(name, || shared.bus.subscribe(&subscription)).await?;
        shared.lifecycle.spawn_work(intake::run(
            shared.clone(),
            crate::tasks::subscription::of(shared, false),
            Arc::new(intake::translate),
        ));
        for foreign in &shared.service.foreign {
            shared.lifecycle.spawn_work(intake::run(
                shared.clone(),
                foreign.subscription(shared),
                foreign.clone().translator(),
            ));
        }
        shared.gates.keys().for_each(|handler| {
            shared
                .lifecycle
                .spawn(gate::admit(shared.clone(), handler.clone()))
        });
        shared.lifecycle.spawn(declare::repeat(shared.clone()));
        shared
            .lifecycle
            .spawn(crate::handles::admission::watch(shared.clone()));
        shared
            .lifecycle
            .spawn(crate::handles::joined::watch(shared.clone()));
    }
    shared.lifecycle.set_started();

    shared.lifecycle.spawn(monitor::run(shared.clone()));
    shared
        .lifecycle
        .spawn(life::drain_when_told(shared.clone()));
    tracing::info!(service = %name, replica = %shared.membership.replica, "ready");
    Ok(())
}

async fn run_set_up(shared: &Shared, sql: &'static str) -> Result<(), Error> {
    let key = Key::local("set-up");
    let mut session = shared.database.store.session().await?;
    let mut records = Records::new(session.begin().await?);
    // Writing the record first makes replicas take turns.
    records.load(vec![key.clone()]).await?;
    records.put(&key, &records.now.clone(), None);
    records.write(None, Default::default()).await?;
    let connection = records.lend(WaitLimit::Unlimited).await?;
    let statements = async {
        match connection {
            Some(Sql::Sqlite(connection)) => connection.execute(sql).await.map(drop),
            #[cfg(feature = "postgres")]
            Some(Sql::Postgres(connection)) => connection.execute(sql).await.map(drop),
            None => Ok(()),
        }
    };
    let result = tokio::time::timeout(SET_UP_TIMEOUT, statements).await;
    result
        .map_err(|_| {
            Error::new(
                ErrorKind::InvalidSetting,
                "the set-up SQL took over an hour",
            )
        })?
        .map_err(|error| match SqlErrorClass::of(&error) {
            SqlErrorClass::Access | SqlErrorClass::Refused => Error::new(
                ErrorKind::InvalidSetting,
                format!("the set-up SQL failed: {}", StoreError::from(error)),
            ),
            _ => StoreError::from(error).into(),
        })?;
    Ok(records.tx.commit().await?)
}
