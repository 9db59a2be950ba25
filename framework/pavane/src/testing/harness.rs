//! The handle by which a test drives simulated services.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Envelope, Json, Phase, causal_order};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::answers::Told;
use super::broker::Broker;
use super::cluster::Cluster;
use super::member::Member;
use super::probe::Fault;
use super::timeline;
use super::world::World;
use crate::admin::RawMessage;
use crate::bus::{Message, Retention};
use crate::handler::definition::HandlerDefinition;
use crate::handler::definition::Serves;
use crate::handler::glue::StepResult;
use crate::handler::method::Method;
use crate::handler::method::Mode;
use crate::handler::method::Prepared;
use crate::model::event::decode;
use crate::{Call, Error, Event, Outcome, Saga, Service, ServiceBuilder, Status, Step, Verdict};

/// Services that are still busy after this long never will be quiet.
const NEVER_QUIET: Duration = Duration::from_secs(3600);
/// How far [`Harness::settled`] moves the clock for a saga that does not settle.
const NEVER_SETTLED: Duration = Duration::from_secs(400 * 24 * 3600);

/// Real handlers on the real runtime, over a broker and stores in memory. If the test panics, it prints each saga's timeline.
///
/// Its methods panic where a test should fail.
pub struct Harness {
    pub(super) cluster: Arc<Cluster>,
    pub(super) violations: parking_lot::Mutex<Vec<String>>,
    /// The answers that callers were given.
    pub(super) told: parking_lot::Mutex<Vec<Told>>,
}

impl Harness {
    /// A harness in virtual time. Call it from a plain `#[tokio::test]`, whose clock it pauses.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        tokio::time::pause();
        Self::of(Cluster::new(World::new(0, None)))
    }

    /// A harness whose clock runs, for services with a real [`pool`](ServiceBuilder::pool). Jumps still take no time.
    pub fn with_databases() -> Self {
        let seed = uuid::Uuid::now_v7().as_u64_pair().1;
        Self::of(Cluster::new(World::new(
            seed,
            Some(std::time::SystemTime::now().into()),
        )))
    }

    pub(super) fn of(cluster: Cluster) -> Self {
        Self {
            cluster: Arc::new(cluster),
            violations: Default::default(),
            told: Default::default(),
        }
    }

    /// Starts a service, or deploys a new build of one that is running. `recipe` adds its handlers, for each start.
    pub async fn service(
        &self,
        name: &str,
        recipe: impl Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync + 'static,
    ) -> Service {
        match self
            .cluster
            .members()
            .into_iter()
            .find(|member| member.name == name)
        {
            Some(member) => member.deploy(Arc::new(recipe)),
            None => self.cluster.add(name, Arc::new(recipe)),
        }
        self.replica(name).await
    }

    /// Gives a running service a second build, which the next [storm](Self::storm) rolls out one replica at a time.
    ///
    /// The storm may roll it back and out again, so both builds run side by side. Afterwards only this one runs.
    pub fn next_build(
        &self,
        name: &str,
        recipe: impl Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync + 'static,
    ) {
        *self.member(name).next_build.lock() = Some(Arc::new(recipe));
    }

    /// Kills the service's replicas, and keeps them down until [`Self::restart`]. The others go on without it.
    pub fn stop(&self, name: &str) {
        self.member(name).stop();
    }

    /// Starts a service that was [stopped](Self::stop), and returns a replica of it.
    pub async fn restart(&self, name: &str) -> Service {
        self.member(name).bring_up();
        self.replica(name).await
    }

    fn member(&self, name: &str) -> Arc<Member> {
        let member = self
            .cluster
            .members()
            .into_iter()
            .find(|member| member.name == name);
        member.unwrap_or_else(|| panic!("the harness has no service `{name}`"))
    }

    /// A replica of the service that is ready now. After a crash, ask again.
    pub async fn replica(&self, name: &str) -> Service {
        self.replica_of(&self.member(name)).await
    }

    pub(super) async fn replica_of(&self, member: &Member) -> Service {
        let began = Instant::now();
        loop {
            if let Some(service) = self.cluster.world.pick(member.ready()) {
                return service;
            }
            assert!(!member.is_down(), "`{}` is stopped", member.name);
            self.pause(began, "no replica is ready").await;
        }
    }

    /// Waits a little, and longer the longer it has been.
    pub(super) async fn pause(&self, began: Instant, problem: &str) {
        assert!(
            self.cluster.failures.lock().is_empty(),
            "{}",
            self.cluster.failures.lock().join("\n")
        );
        assert!(
            began.elapsed() < NEVER_QUIET,
            "after {NEVER_QUIET:?}, {problem}"
        );
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250)))
            .await;
    }

    /// Kills the service's replicas, and returns one that has started again.
    pub async fn crash(&self, name: &str) -> Service {
        self.replica(name).await.replica.lifecycle.killed.cancel();
        self.replica(name).await
    }

    /// Stands in for another team's step, which needs nothing undone.
    pub async fn stub<T: Step>(
        &self,
        step: T,
        answer: impl Fn(&Call) -> Outcome<T::Output, T::Rejection> + Send + Sync + 'static,
    ) {
        let answer = Arc::new(answer);
        let recipe = move |mut service: ServiceBuilder| {
            let answer = answer.clone();
            let method = Method::new(Mode::Plain, Vec::new(), move |call, _| {
                let answer = answer(call).answer();
                Ok(Prepared::new(Vec::new(), move |_, _| {
                    Box::pin(async move { answer })
                }))
            });
            service
                .registry
                .add(HandlerDefinition::new(Serves::step(step, false), method));
            service
        };
        self.service(&format!("stub-{}-{}", T::INDEX, T::Saga::KIND), recipe)
            .await;
    }

    /// Makes one phase of a step fail, repeat or wait. It replaces the phase's earlier fault, so `Fault::Fail(0)` cures it.
    pub fn inject<T: Step>(&self, _step: T, phase: Phase, fault: Fault) {
        let (handler, mut faults) = (
            T::Saga::definition().handler_name(T::INDEX),
            self.cluster.notes.faults.lock(),
        );
        faults.retain(|(other, its_phase, _)| (other, *its_phase) != (&handler, phase));
        faults.push((handler, phase, fault));
    }

    async fn owner<S: Saga>(&self) -> Service {
        self.server_of(&S::definition().handler_name(0)).await
    }

    /// A ready replica that has this handler.
    pub(super) async fn server_of(&self, handler: &str) -> Service {
        let began = Instant::now();
        loop {
            let members = self.cluster.running();
            let ready = Vec::from_iter(members.iter().flat_map(|member| member.ready()));
            let servers = ready.iter().filter(|service| {
                service
                    .replica
                    .service
                    .registry
                    .handlers
                    .contains_key(handler)
            });
            if let Some(service) = self.cluster.world.pick(servers) {
                return service.clone();
            }
            let may_come = self.cluster.world.is_stormy()
                || members
                    .iter()
                    .any(|member| !member.is_ready() || member.next_build.lock().is_some());
            assert!(
                may_come,
                "no running service in the harness serves `{handler}`"
            );
            self.pause(
                began,
                &format!("no replica that serves `{handler}` is ready"),
            )
            .await;
        }
    }

    /// Starts a saga at its owner, and runs until all is quiet.
    pub async fn start<S: Saga>(&self, id: &str, request: &S::Request) {
        self.owner::<S>()
            .await
            .start::<S>(id, request)
            .await
            .unwrap_or_else(|error| panic!("{id} did not start: {error}"));
        self.quiet().await;
    }

    /// Starts a saga, and returns its verdict once it is [settled](Self::settled).
    pub async fn run<S: Saga>(&self, id: &str, request: &S::Request) -> Verdict<S> {
        self.start::<S>(id, request).await;
        self.settled(id).await
    }

    /// Where a saga stands now.
    pub async fn status<S: Saga>(&self, id: &str) -> Status<S> {
        self.owner::<S>()
            .await
            .status(id)
            .await
            .ok()
            .flatten()
            .unwrap_or_else(|| panic!("there is no {} {id:?}", S::KIND))
    }

    /// Moves time on, through retries and deadlines, until the saga is settled.
    pub async fn settled<S: Saga>(&self, id: &str) -> Verdict<S> {
        let mut left = NEVER_SETTLED;
        loop {
            let next = self.lull().await;
            if let Status::Settled(verdict) = self.status::<S>(id).await {
                return verdict;
            }
            left = left
                .checked_sub(next)
                .unwrap_or_else(|| panic!("the {} {id:?} does not settle", S::KIND));
            self.cluster.pass_time(next).await;
        }
    }

    /// Runs until no service has anything to do now. What is due later, such as a retry, stays undone.
    pub async fn quiet(&self) {
        self.lull().await;
    }

    pub(super) async fn lull(&self) -> Duration {
        let began = Instant::now();
        loop {
            match self.cluster.lull().await {
                Some(next) => return next,
                None => self.pause(began, "the services are still busy").await,
            }
        }
    }

    /// Jumps ahead in time. Each timer, retry and deadline on the way fires in its turn.
    pub async fn advance(&self, mut by: Duration) {
        while !by.is_zero() {
            let step = self.lull().await.min(by);
            self.cluster.pass_time(step).await;
            by -= step;
        }
        self.quiet().await;
    }

    /// The bodies of the events of this type that have been published, in order.
    pub fn events<E: Event>(&self) -> Vec<E> {
        let history = self
            .history()
            .into_iter()
            .filter(|event| event.payload.name == E::NAME);
        history
            .map(|event| decode(&event.payload).unwrap_or_else(|failure| panic!("{failure}")))
            .collect()
    }

    /// Every event that has been published, Pavane's own included, in order.
    pub fn history(&self) -> Vec<Envelope> {
        self.cluster.broker.state.lock().history.clone()
    }

    /// What has happened in each saga, a line for each event.
    pub fn timeline(&self) -> String {
        timeline::write(&self.history())
    }

    /// Publishes an event as it is, even if it has been published before, and runs until all is quiet.
    pub async fn deliver(&self, event: &Envelope) {
        self.cluster
            .broker
            .publish(Message::of(Broker::NAMESPACE, event), false);
        self.quiet().await;
    }

    /// Publishes every event again, last first, and runs until all is quiet. Nothing should come of it.
    pub async fn redeliver_all(&self) {
        self.history().iter().rev().for_each(|event| {
            _ = self
                .cluster
                .broker
                .publish(Message::of(Broker::NAMESPACE, event), false)
        });
        self.quiet().await;
    }

    /// Publishes JSON to the foreign stream that is named after the subject's first word. Outside a storm, it then
    /// runs until all is quiet.
    pub async fn publish_foreign(&self, subject: &str, body: &impl Serialize) {
        let body = Json::of(body).unwrap_or_else(|error| panic!("{error}")).0;
        self.cluster.broker.publish(
            Message::plain(subject.into(), self.cluster.world.below(u64::MAX), body),
            false,
        );
        if !self.cluster.world.is_stormy() {
            self.quiet().await;
        }
    }

    /// Makes a foreign stream a work queue, which deletes each message that is acknowledged.
    pub fn work_queue(&self, stream: &str) {
        let broker = &self.cluster.broker;
        broker
            .state
            .lock()
            .stream_or_new(stream.into(), broker.now())
            .retention = Retention::WorkQueue;
    }

    /// Plays sagas from `pavane export` to the services here, and fails unless their steps answer as they did then.
    ///
    /// The other services' events are delivered in their order. An export holds no request, so if the owner is here,
    /// [start](Self::start) the saga first.
    pub async fn replay(&self, export: &str) {
        let lines = export
            .trim_start_matches('\u{feff}')
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty());
        let recorded = lines.map(|(line, number)| {
            let message = serde_json::from_str::<RawMessage>(line)
                .map_err(|error| Error::Invalid(error.to_string()));
            message
                .and_then(|message| message.event())
                .unwrap_or_else(|error| panic!("line {number} of the export: {error}"))
        });
        let same_saga = |a: &Envelope, b: &Envelope| {
            a.saga
                .as_ref()
                .zip(b.saga.as_ref())
                .is_some_and(|(a, b)| (&a.kind, &a.id) == (&b.kind, &b.id))
        };
        let mut own = Vec::new();
        for event in causal_order(recorded.collect()) {
            if self
                .cluster
                .members()
                .iter()
                .any(|member| member.name == event.source)
            {
                own.push(event);
            } else {
                let saga = self
                    .history()
                    .into_iter()
                    .find(|other| same_saga(other, &event))
                    .and_then(|other| other.saga)
                    .or(event.saga.clone());
                self.deliver(&Envelope {
                    saga,
                    time: self.cluster.broker.now(),
                    ..event
                })
                .await;
            }
        }
        let said = |event: &Envelope| {
            (
                event.payload.name.clone(),
                event.payload.body.parse::<serde_json::Value>().ok(),
            )
        };
        for then in own.iter().filter(|event| event.outcome.is_some()) {
            let step = |event: &Envelope| event.outcome.map(|(step, _)| step);
            let now = self
                .history()
                .into_iter()
                .find(|now| same_saga(now, then) && step(now) == step(then));
            assert_eq!(
                now.as_ref().map(said),
                Some(said(then)),
                "`{}` now answers (left) unlike in the export (right)",
                then.source
            );
        }
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.cluster.ended.cancel();
        if std::thread::panicking() {
            eprintln!("{}", self.timeline());
        }
    }
}
