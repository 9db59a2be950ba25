//! Starts, stops and disturbs the services of a test.

use std::sync::Arc;

use pavane_protocol::Phase;
use tokio::time::Instant;

use super::Harness;
use crate::handler::definition::{HandlerDefinition, Serves};
use crate::handler::glue::StepResult;
use crate::handler::method::{Method, Mode, Prepared};
use crate::testing::Fault;
use crate::testing::cluster::{Replica, SimulatedService};
use crate::{Call, Outcome, Saga, Service, ServiceBuilder, Step};

impl Harness {
    /// Starts a service, and returns a replica of it that is ready. If the service is running, this
    /// deploys a new build of it, which keeps its store.
    ///
    /// `recipe` adds the handlers. It is called again each time that a replica starts.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
    /// let test = Harness::new();
    /// let shop = test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    ///
    /// // It is the same `Service` as in production.
    /// let saga = shop.start::<Checkout>("order-1", &Order { cents: 500 }).await?;
    /// assert!(saga.settled().await?.is_committed());
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// With the service's error, if it cannot start.
    pub async fn service(
        &self,
        name: &str,
        recipe: impl Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync + 'static,
    ) -> Service {
        match self.cluster.service(name) {
            Some(service) => service.deploy(Arc::new(recipe)),
            None => self.cluster.add_service(name, Arc::new(recipe)),
        }
        self.replica(name).await
    }

    /// Stands in for another team's step. The stand-in has no compensation and no completion.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.stub(Checkout::Charge, |_call| reject(Declined)).await;
    ///
    /// let verdict = test.run::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// assert!(!verdict.is_committed());
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the stand-in cannot start, as [`Self::service`] does.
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

        let name = format!("stub-{}-{}", T::INDEX, T::Saga::KIND);
        self.service(&name, recipe).await;
    }

    /// Makes one phase of a step fail, repeat or wait. It replaces the phase's earlier fault, so
    /// `Fault::Fail(0)` cures it.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// use pavane::testing::{Fault, Phase};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    ///
    /// // The bank fails twice, and its third attempt succeeds.
    /// test.inject(Checkout::Charge, Phase::Forward, Fault::Fail(2));
    /// let verdict = test.run::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// assert!(verdict.is_committed());
    /// assert!(test.timeline().contains("the test made this attempt fail"));
    /// # }
    /// ```
    pub fn inject<T: Step>(&self, _step: T, phase: Phase, fault: Fault) {
        let handler = T::Saga::definition().handler_name(T::INDEX);
        self.cluster.handler_log.inject(handler, phase, fault);
    }

    /// Gives a running service a second build, which the next [storm](Self::storm) rolls out one
    /// replica at a time.
    ///
    /// The storm may roll it back and out again, so both builds run side by side. Afterwards only
    /// this one runs.
    ///
    /// # Panics
    ///
    /// If the harness has no service of this name.
    pub fn next_build(
        &self,
        name: &str,
        recipe: impl Fn(ServiceBuilder) -> ServiceBuilder + Send + Sync + 'static,
    ) {
        *self.service_named(name).next_build.lock() = Some(Arc::new(recipe));
    }

    /// Kills the service's replicas, and keeps them down until [`Self::restart`]. The other
    /// services go on without it.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let test = Harness::new();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", |service| service.handle(Bank)).await;
    ///
    /// test.stop("bank");
    /// test.start::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// test.crash("shop").await;
    /// assert!(test.events::<Paid>().is_empty());
    ///
    /// test.restart("bank").await;
    /// assert!(test.settled::<Checkout>("order-1").await.is_committed());
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the harness has no service of this name.
    pub fn stop(&self, name: &str) {
        self.service_named(name).stop();
    }

    /// Starts a service that was [stopped](Self::stop), and returns a replica of it. It panics as
    /// [`Self::replica`] does.
    pub async fn restart(&self, name: &str) -> Service {
        self.service_named(name).restart();
        self.replica(name).await
    }

    /// Kills a replica of the service without warning, and returns one that is ready. The store is
    /// kept.
    ///
    /// Handles of the dead replica are of no more use. It panics as [`Self::replica`] does, and
    /// [`Self::stop`] has an example.
    pub async fn crash(&self, name: &str) -> Service {
        self.ready_replica(name).await.kill();
        self.replica(name).await
    }

    /// Waits for a replica of the service to be ready, and returns it. After a crash, ask again.
    ///
    /// # Panics
    ///
    /// If the harness has no service of this name, or the service is stopped or cannot start.
    pub async fn replica(&self, name: &str) -> Service {
        self.ready_replica(name).await.handle
    }

    fn service_named(&self, name: &str) -> Arc<SimulatedService> {
        match self.cluster.service(name) {
            Some(service) => service,
            None => panic!("the harness has no service `{name}`"),
        }
    }

    pub(in crate::testing) async fn ready_replica(&self, name: &str) -> Replica {
        let service = self.service_named(name);
        let began = Instant::now();
        loop {
            if let Some(replica) = self.cluster.environment.pick(service.ready_replicas()) {
                return replica;
            }
            assert!(!service.is_stopped(), "`{name}` is stopped");
            self.back_off(began, || format!("no replica of `{name}` is ready"))
                .await;
        }
    }

    /// A ready replica of the service that owns sagas of this kind.
    pub(super) async fn owner_of<S: Saga>(&self) -> Replica {
        self.replica_serving(&S::definition().handler_name(0)).await
    }

    /// A ready replica that has this handler.
    pub(super) async fn replica_serving(&self, handler: &str) -> Replica {
        let began = Instant::now();
        loop {
            let services = self.cluster.running_services();
            let candidates = services
                .iter()
                .flat_map(|service| service.ready_replicas())
                .filter(|replica| replica.serves(handler));
            if let Some(replica) = self.cluster.environment.pick(candidates) {
                return replica;
            }

            assert!(
                self.may_gain_handlers(&services),
                "no running service in the harness serves `{handler}`"
            );
            self.back_off(began, || {
                format!("no replica that serves `{handler}` is ready")
            })
            .await;
        }
    }

    /// Whether a replica may yet start, and bring handlers that no ready replica has.
    fn may_gain_handlers(&self, services: &[Arc<SimulatedService>]) -> bool {
        self.cluster.environment.faults_enabled()
            || services.iter().any(|service| {
                !service.are_all_replicas_ready() || service.next_build.lock().is_some()
            })
    }
}
