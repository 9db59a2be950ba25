//! The simulated services, the broker that they share, and their clocks.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Name, Timestamp};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Flaw;
use super::Hazard;
use super::broker::Broker;
use super::member::{Member, Recipe};
use super::probe::Notes;
use super::world::World;
use crate::record::ViewState;

use crate::tasks::audit::Repair;
use crate::{Config, Service};

pub(super) const DAY: Duration = Duration::from_secs(24 * 3600);
/// Long enough for a round of each auditor.
const UPKEEP: Duration = Duration::from_millis(1100);

pub(crate) struct Cluster {
    pub world: Arc<World>,
    pub broker: Arc<Broker>,
    pub notes: Arc<Notes>,
    /// How many each service has.
    pub replicas: usize,
    pub hazards: Vec<Hazard>,
    pub flaw: Option<Flaw>,
    /// What replicas start with.
    pub config: Mutex<Config>,
    pub members: Mutex<Vec<Arc<Member>>>,
    /// What has gone so wrong that the run cannot go on, such as a replica that stopped by itself.
    pub failures: Mutex<Vec<String>>,
    pub has_failed: CancellationToken,
    /// See [`Report::forks`](super::Report::forks).
    pub forks: AtomicU64,
    /// How far the clocks have jumped since the services last had time for their upkeep.
    pub jumped: Mutex<Duration>,
    pub ended: CancellationToken,
}

impl Cluster {
    pub fn new(world: Arc<World>) -> Self {
        Self {
            broker: Broker::new(world.clone()),
            world,
            notes: Arc::default(),
            replicas: 1,
            hazards: Vec::new(),
            flaw: None,
            config: Mutex::default(),
            members: Mutex::default(),
            failures: Mutex::default(),
            has_failed: CancellationToken::new(),
            forks: AtomicU64::new(0),
            jumped: Mutex::default(),
            ended: CancellationToken::new(),
        }
    }

    pub fn has(&self, hazard: Hazard) -> bool {
        self.hazards.contains(&hazard)
    }

    pub fn fail(&self, failure: String) {
        self.failures.lock().push(failure);
        self.has_failed.cancel();
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.lock().clone()
    }

    /// The services that the test has not stopped.
    pub fn running(&self) -> Vec<Arc<Member>> {
        self.members
            .lock()
            .iter()
            .filter(|member| !member.is_down())
            .cloned()
            .collect()
    }

    fn stopped(&self) -> Vec<Name> {
        self.members
            .lock()
            .iter()
            .filter(|member| member.is_down())
            .map(|member| member.name.clone())
            .collect()
    }

    pub fn add(self: &Arc<Self>, name: &str, recipe: Recipe) {
        let member = Arc::new(Member::new(self, name, recipe));
        self.members.lock().push(member.clone());
        for slot in 0..self.replicas {
            tokio::spawn(
                self.ended
                    .clone()
                    .run_until_cancelled_owned(member.clone().keep_alive(self.clone(), slot)),
            );
        }
    }

    /// `None` while anything is going on. Otherwise, how long until something falls due.
    pub async fn lull(&self) -> Option<Duration> {
        let mut next = Duration::MAX;
        let published = self.broker.state.lock().history.len();
        for member in self.running() {
            let replicas = member.ready();
            // Each has one task for each of its consumers. Any other is a batch or an outside call.
            let is_busy = |service: &Service| {
                service.replica.lifecycle.work_in_flight()
                    > usize::from(!service.replica.service.is_passive)
                        + service.replica.service.foreign.len()
            };
            if !member.is_ready() || replicas.iter().any(is_busy) {
                return None;
            }
            next = next.min(self.rest_of(replicas.first()?).await?);
        }
        (self.broker.is_idle(&self.stopped())
            && self.broker.state.lock().history.len() == published)
            .then_some(next)
    }

    async fn rest_of(&self, service: &Service) -> Option<Duration> {
        let shared = &service.replica;
        let look = async {
            let mut session = shared.database.store.session().await.ok()?;
            let crate::store::Schedule { now, records: due } = session.due(1).await.ok()?;
            let next = due.first().map_or(Timestamp::MAX, |record| record.due);
            (next > now && session.unsent_range().await.ok()?.is_none()).then_some(())?;
            drop(session);
            shared
                .database
                .read::<Option<Repair>>(&Repair::key())
                .await
                .ok()?
                .flatten()
                .is_none()
                .then_some(())?;
            for view in shared.service.registry.views.values() {
                let state: ViewState = shared
                    .database
                    .read(&ViewState::key(&view.stored_name))
                    .await
                    .ok()??;
                let (position, filters) = (
                    state.live.filter(|_| state.building.is_none())?.position,
                    view.filters(Broker::NAMESPACE),
                );
                self.broker
                    .state
                    .lock()
                    .stream(Broker::EVENTS)
                    .ok()?
                    .matching(position, &filters)
                    .next()
                    .is_none()
                    .then_some(())?;
            }
            Some(next.since(now))
        };
        shared.lifecycle.killed.run_until_cancelled(look).await?
    }

    /// Jumps ahead. If events expire, it stops on the way, so that none does before the auditors have seen it.
    pub async fn pass_time(&self, mut by: Duration) {
        if self.broker.state.lock().max_age.is_none() {
            return self.jump(by);
        }
        while !by.is_zero() {
            let step = by.min(DAY);
            self.jump(step);
            by -= step;
            *self.jumped.lock() += step;
            if *self.jumped.lock() >= DAY {
                *self.jumped.lock() = Duration::ZERO;
                sleep(UPKEEP).await;
                self.broker.expire(&self.stopped());
            }
        }
    }

    /// Moves every clock on.
    fn jump(&self, by: Duration) {
        let micros = by.as_micros().try_into().unwrap_or(i64::MAX);
        self.broker.shift.add(micros);
        for member in self.members() {
            member.disk.shift.add(micros);
            for Service {
                replica: shared, ..
            } in member.ready()
            {
                shared
                    .database
                    .store
                    .database()
                    .inspect(|_| shared.database.store.clock_offset().add(micros));
                shared.timers.wake();
            }
        }
    }
}
