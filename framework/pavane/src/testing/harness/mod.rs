//! The handle by which a test drives simulated services. Its methods are in one file for each
//! subject.

mod callers;
mod events;
mod replay;
mod sagas;
mod services;
mod storm;
mod time;

use std::sync::Arc;

use parking_lot::Mutex;

use super::checker::RecordedAnswer;
use super::cluster::{Cluster, Databases, Settings};
use super::environment::Environment;

/// Runs your real handlers on the real runtime, with the broker and the stores in memory and in
/// virtual time.
///
/// Its methods return no errors. They panic where a test should fail, and say why. If the test
/// panics, the harness prints the timeline of each saga.
///
/// ```
/// use pavane::prelude::*;
/// use pavane::testing::Harness;
///
/// #[derive(Event, Serialize, Deserialize)]
/// #[event("shop.order")]
/// pub struct Order { cents: u64 }
///
/// #[derive(Event, Serialize, Deserialize)]
/// #[event("shop.placed")]
/// pub struct Placed { cents: u64 }
///
/// #[derive(Event, Serialize, Deserialize)]
/// #[event("bank.paid")]
/// pub struct Paid;
///
/// #[derive(Debug, Event, Serialize, Deserialize)]
/// #[event("bank.declined")]
/// pub struct Declined;
///
/// saga! {
///     Checkout {
///         Place:  Order  => Placed;
///         Charge: Placed => Paid | Declined;
///     }
/// }
///
/// struct Shop;
///
/// #[pavane::handlers]
/// impl Shop {
///     #[step(Checkout::Place, compensate = none)]
///     fn place(&self, order: &Order) -> Outcome<Placed> {
///         Ok(Placed { cents: order.cents })
///     }
/// }
///
/// struct Bank;
///
/// #[pavane::handlers]
/// impl Bank {
///     #[step(Checkout::Charge, compensate = none)]
///     fn charge(&self, order: &Placed) -> Outcome<Paid, Declined> {
///         if order.cents > 1000 {
///             return reject(Declined);
///         }
///         Ok(Paid)
///     }
/// }
///
/// // In a test, this is the body of a `#[tokio::test]`.
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let test = Harness::new();
/// test.service("shop", |service| service.handle(Shop)).await;
/// test.service("bank", |service| service.handle(Bank)).await;
///
/// let verdict = test.run::<Checkout>("order-1", &Order { cents: 500 }).await;
/// assert!(verdict.is_committed());
/// # }
/// ```
///
/// The examples on the methods use this saga and these two services.
///
/// | To | Call |
/// |---|---|
/// | start services, or stand in for a step | [`service`](Self::service), [`stub`](Self::stub) |
/// | run sagas | [`run`](Self::run), or [`start`](Self::start) and [`status`](Self::status) |
/// | let time pass | [`advance`](Self::advance) |
/// | make something go wrong | [`inject`](Self::inject), [`crash`](Self::crash), [`stop`](Self::stop), [`redeliver_all`](Self::redeliver_all) |
/// | play an operator | [`order`](Self::order) |
/// | look at what happened | [`events`](Self::events), [`timeline`](Self::timeline) |
/// | write the scenario of a [`Simulation`](super::Simulation) | [`storm`](Self::storm), [`insist`](Self::insist), [`require`](Self::require) |
pub struct Harness {
    pub(super) cluster: Arc<Cluster>,
    /// What the test has reported through [`Self::require`].
    pub(super) broken_invariants: Mutex<Vec<String>>,
    /// The answers that callers were given, for a simulation to check at its end.
    pub(super) answers: Mutex<Vec<RecordedAnswer>>,
}

impl Harness {
    /// A harness in virtual time. Call it from a plain `#[tokio::test]`, whose clock it pauses.
    ///
    /// # Panics
    ///
    /// If the runtime has several threads, or its clock is paused already.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        tokio::time::pause();
        Self::without_simulation(Environment::new(0), Databases::InMemory)
    }

    /// A harness whose clock runs, for services with a real [`pool`](crate::ServiceBuilder::pool).
    /// Jumps in time still take no time.
    ///
    /// Give each test a fresh database. [`Self::service`] panics on one that an earlier test has
    /// used.
    ///
    /// ```
    #[doc = include_str!("example_setup.txt")]
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
    /// let folder = tempfile::tempdir()?;
    /// let url = format!("sqlite:{}/bank.db?mode=rwc", folder.path().display());
    /// let pool = pavane::sqlx::SqlitePool::connect(&url).await?;
    ///
    /// let test = Harness::with_databases();
    /// test.service("shop", |service| service.handle(Shop)).await;
    /// test.service("bank", move |service| service.pool(pool.clone()).handle(Bank)).await;
    ///
    /// let verdict = test.run::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// assert!(verdict.is_committed());
    /// # Ok(()) }
    /// ```
    pub fn with_databases() -> Self {
        let seed = uuid::Uuid::now_v7().as_u64_pair().1;
        Self::without_simulation(Environment::at_present(seed), Databases::Real)
    }

    fn without_simulation(environment: Arc<Environment>, databases: Databases) -> Self {
        let settings = Settings {
            replicas_per_service: 1,
            databases,
            fault_kinds: Vec::new(),
            flaw: None,
        };
        Self::on(Cluster::new(environment, settings))
    }

    pub(super) fn on(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            broken_invariants: Mutex::default(),
            answers: Mutex::default(),
        }
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.cluster.shutdown.cancel();
        if std::thread::panicking() {
            eprintln!("{}", self.timeline());
        }
    }
}
