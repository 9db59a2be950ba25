//! The simulated services, the broker that they share, and their clocks.

mod idle;
mod recovery;
mod replica;
mod service;
mod supervisor;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Name;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub(super) use self::recovery::{Backup, LostStore};
pub(super) use self::replica::Replica;
pub(super) use self::service::{Recipe, SimulatedService};
use super::broker::Broker;
use super::database::Pacer;
use super::environment::Environment;
use super::interceptor::HandlerLog;
use super::{FaultKind, Flaw};
use crate::Config;

pub(super) const DAY: Duration = Duration::from_secs(24 * 3600);
/// Long enough for each auditor to make one round.
const AUDIT_ROUND: Duration = Duration::from_millis(1100);

/// Whether services may keep their stores in real databases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Databases {
    /// Time is virtual, so a request to a real database would time out at once.
    InMemory,
    Real,
}

/// What is fixed for the whole of a run.
pub(super) struct Settings {
    pub replicas_per_service: usize,
    pub databases: Databases,
    /// The kinds of fault that a storm brings about, besides the random faults of single requests.
    pub fault_kinds: Vec<FaultKind>,
    pub flaw: Option<Flaw>,
}

pub(super) struct Cluster {
    pub settings: Settings,
    pub environment: Arc<Environment>,
    pub broker: Arc<Broker>,
    pub handler_log: Arc<HandlerLog>,
    /// It has an effect only in a simulation with real databases, which runs it.
    pub pacer: Arc<Pacer>,
    /// What replicas start with.
    pub config: Mutex<Config>,
    services: Mutex<Vec<Arc<SimulatedService>>>,
    /// What has gone so wrong that the run cannot go on, such as a replica that stopped by itself.
    failures: Mutex<Vec<String>>,
    /// Is cancelled at the first failure.
    pub failed: CancellationToken,
    /// See [`Report::forks`](super::Report::forks).
    pub forks: AtomicU64,
    /// How far the clocks have jumped since the auditors last had time for a round.
    jumped_since_audit: Mutex<Duration>,
    /// Cancelling this kills every replica for good.
    pub shutdown: CancellationToken,
}

impl Cluster {
    pub fn new(environment: Arc<Environment>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            broker: Broker::new(environment.clone()),
            environment,
            handler_log: Arc::default(),
            pacer: Arc::default(),
            config: Mutex::default(),
            services: Mutex::default(),
            failures: Mutex::default(),
            failed: CancellationToken::new(),
            forks: AtomicU64::new(0),
            jumped_since_audit: Mutex::default(),
            shutdown: CancellationToken::new(),
        })
    }

    /// Whether this run has faults of this kind.
    pub fn has(&self, kind: FaultKind) -> bool {
        self.settings.fault_kinds.contains(&kind)
    }

    /// Ends the run as a failure.
    pub fn fail(&self, failure: String) {
        self.failures.lock().push(failure);
        self.failed.cancel();
    }

    pub fn failures(&self) -> Vec<String> {
        self.failures.lock().clone()
    }

    /// Adds a service, and keeps its replicas running from now on.
    pub fn add_service(self: &Arc<Self>, name: &str, recipe: Recipe) {
        let service = Arc::new(SimulatedService::new(self, name, recipe));
        self.services.lock().push(service.clone());

        for slot in 0..self.settings.replicas_per_service {
            let supervisor = supervisor::keep_running(self.clone(), service.clone(), slot);
            tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(supervisor));
        }
    }

    pub fn services(&self) -> Vec<Arc<SimulatedService>> {
        self.services.lock().clone()
    }

    pub fn service(&self, name: &str) -> Option<Arc<SimulatedService>> {
        let mut services = self.services().into_iter();
        services.find(|service| service.name == name)
    }

    /// The services that the test has not stopped.
    pub fn running_services(&self) -> Vec<Arc<SimulatedService>> {
        let mut services = self.services();
        services.retain(|service| !service.is_stopped());
        services
    }

    pub fn random_running_service(&self) -> Option<Arc<SimulatedService>> {
        self.environment.pick(self.running_services())
    }

    fn stopped_service_names(&self) -> Vec<Name> {
        self.services()
            .iter()
            .filter(|service| service.is_stopped())
            .map(|service| service.name.clone())
            .collect()
    }

    /// Jumps ahead. If events expire, it stops once a day, so that none expires before the auditors
    /// have seen it.
    pub async fn pass_time(&self, mut remaining: Duration) {
        if self.broker.state.lock().max_age.is_none() {
            self.jump(remaining);
            return;
        }

        let _fast_forward = self.pacer.fast_forward();
        while !remaining.is_zero() {
            let step = remaining.min(DAY);
            self.jump(step);
            remaining -= step;

            *self.jumped_since_audit.lock() += step;
            if *self.jumped_since_audit.lock() >= DAY {
                *self.jumped_since_audit.lock() = Duration::ZERO;
                sleep(AUDIT_ROUND).await;
                self.broker.expire(&self.stopped_service_names());
            }
        }
    }

    /// Moves the clocks of the broker and of every store on, and has the schedulers look at what is
    /// now due.
    fn jump(&self, by: Duration) {
        let micros = by.as_micros().try_into().unwrap_or(i64::MAX);
        self.broker.clock_offset.add(micros);
        for service in self.services() {
            service.disk.clock_offset.add(micros);
            for replica in service.ready_replicas() {
                replica.wake_scheduler();
            }
        }
    }
}
