//! Runs a scenario through the faults of one seed, lets the services recover, and checks the
//! promises.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use pavane_protocol::Envelope;
use serde::Serialize;
use tokio::runtime::Runtime;

use super::checker::{self, Ending, Findings};
use super::cluster::{Cluster, Databases, Settings};
use super::environment::Environment;
use super::faults::after_scenario;
use super::{FaultKind, Flaw, Harness, timeline};
use crate::handler::failure::panic_text;
use crate::{Config, record};

const MAX_VIOLATIONS: usize = 20;
const MAX_REPLICAS: u64 = 3;

/// Runs a scenario through faults that a seed chooses, and checks that Pavane's promises and your
/// own invariants held.
///
/// A scenario starts its services, does its work inside [`Harness::storm`], and then states its
/// invariants with [`Harness::require`]. Each service runs as one to three replicas. The same seed
/// gives the same run, provided that your handlers take time and ids from [`Call`](crate::Call).
/// For SQL handlers, see [`Self::with_databases`].
///
/// A simulation makes a runtime of its own, so call it from a plain `#[test]`, and not from a
/// `#[tokio::test]`.
///
/// ```
#[doc = include_str!("harness/example_setup.txt")]
/// use pavane::testing::Simulation;
///
/// Simulation::check(0..3, async |test| {
///     test.service("shop", |service| service.handle(Shop)).await;
///     test.service("bank", |service| service.handle(Bank)).await;
///
///     let order = Order { cents: 500 };
///     let verdict = test.storm(test.insist::<Checkout>("order-1", &order)).await;
///
///     let payments = test.events::<Paid>().len();
///     test.require(verdict.is_committed(), "the order went through");
///     test.require(payments == 1, format_args!("it was paid {payments} times"));
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Simulation {
    seed: u64,
    databases: Databases,
    flaw: Option<Flaw>,
    /// If these are given, the seed draws no others.
    fault_kinds: Option<&'static [FaultKind]>,
}

/// How a simulation went. The run is sound if [`Self::violations`] is empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The run's seed.
    pub seed: u64,
    /// How many sagas settled.
    pub settled: usize,
    /// How many faults were injected.
    pub faults: u64,
    /// How often a service refused to go on, because it had committed to a store that had gone back
    /// unnoticed. The simulator then has the store rebuilt, as an operator would.
    pub forks: u64,
    /// The kinds of fault that the seed drew, besides crashes, delays and lost answers.
    pub hazards: Vec<String>,
    /// The first promises and invariants that were broken.
    pub violations: Vec<String>,
    /// A hash of every event, with its id and time. Two runs with the same digest published the
    /// same events.
    pub digest: String,
    /// The timelines of the sagas that the violations name.
    #[serde(skip)]
    pub timeline: String,
}

impl Simulation {
    /// The run of this seed, in virtual time and with every store in memory.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            databases: Databases::InMemory,
            flaw: None,
            fault_kinds: None,
        }
    }

    /// The run of this seed, for a scenario in which services have a real
    /// [`pool`](crate::ServiceBuilder::pool) on SQLite or PostgreSQL. Their SQL handlers run on
    /// your own tables, which the scenario can query after the storm.
    ///
    /// Make the pool inside the scenario, on a database or schema that no earlier run has used. A
    /// service whose database is not fresh fails the run.
    ///
    /// # Which faults are injected
    ///
    /// Replicas crash, freeze and restart. They lose their database or their broker, their
    /// transactions are rolled back, and they miss the answers to their commits. Messages are
    /// doubled, delayed and reordered, the broker loses data, clocks are skewed, and weeks pass.
    ///
    /// The database itself is never harmed, so these are left out for every service of the run: a
    /// store that is lost, restored from a backup, failed over or taken back in time; an empty or
    /// copied store that starts under a service's name; and a store's clock that is days ahead. A
    /// replica also never freezes inside a transaction.
    ///
    /// # How far a seed repeats
    ///
    /// The seed fixes the number of replicas, the kinds of fault and their probabilities. It does
    /// not fix which request a fault hits, nor the numbers from [`Harness::random`], because those
    /// depend on how fast the database answers. So a seed that has failed may need several runs to
    /// fail again.
    ///
    /// # Time
    ///
    /// The clock runs at real speed while Pavane or a handler waits for a database. At other
    /// moments of a storm it runs up to about 25 times as fast, so a run takes seconds. Timeouts
    /// around the scenario's own queries inside a storm are that much shorter.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("seats.requested")]
    /// # pub struct Requested;
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("seats.booked")]
    /// # pub struct Booked;
    /// # saga! { Booking { Book: Requested => Booked, pivot; } }
    /// use pavane::sqlx::{self, SqliteConnection, SqlitePool};
    /// use pavane::testing::Simulation;
    ///
    /// struct Seats;
    ///
    /// #[pavane::handlers]
    /// impl Seats {
    ///     #[step(Booking::Book, compensate = keep)]
    ///     async fn book(&self, db: &mut SqliteConnection) -> Outcome<Booked> {
    ///         sqlx::query("INSERT INTO bookings DEFAULT VALUES").execute(db).await?;
    ///         Ok(Booked)
    ///     }
    /// }
    ///
    /// let report = Simulation::with_databases(7).run(async |test| {
    ///     let folder = tempfile::tempdir().unwrap();
    ///     let url = format!("sqlite:{}/seats.db?mode=rwc", folder.path().display());
    ///     let pool = SqlitePool::connect(&url).await.unwrap();
    ///
    ///     let seats_pool = pool.clone();
    ///     test.service("seats", move |service| {
    ///         service
    ///             .pool(seats_pool.clone())
    ///             .set_up("CREATE TABLE IF NOT EXISTS bookings (id integer PRIMARY KEY)")
    ///             .handle(Seats)
    ///     })
    ///     .await;
    ///     test.storm(test.insist::<Booking>("booking-1", &Requested)).await;
    ///
    ///     let count = sqlx::query_scalar("SELECT count(*) FROM bookings");
    ///     let bookings: i64 = count.fetch_one(&pool).await.unwrap();
    ///     test.require(bookings == 1, format_args!("there are {bookings} bookings"));
    /// });
    /// assert!(report.violations.is_empty(), "{report:?}");
    /// ```
    pub fn with_databases(seed: u64) -> Self {
        Self {
            databases: Databases::Real,
            ..Self::new(seed)
        }
    }

    /// Defeats one of the runtime's safeguards, to show that the simulator notices.
    #[doc(hidden)]
    pub fn with_flaw(self, flaw: Flaw) -> Self {
        Self {
            flaw: Some(flaw),
            ..self
        }
    }

    /// Injects these kinds of fault in place of those that the seed would draw.
    #[doc(hidden)]
    pub fn with_faults(self, kinds: &'static [FaultKind]) -> Self {
        Self {
            fault_kinds: Some(kinds),
            ..self
        }
    }

    /// Runs a scenario once for each seed. If the variable `PAVANE_TEST_SEED` is set, it runs only
    /// that seed.
    ///
    /// # Panics
    ///
    /// At the first run that has violations. The message lists them, shows the timelines of the
    /// sagas that they name, and gives the command that repeats the run.
    pub fn check(seeds: Range<u64>, scenario: impl AsyncFn(&Harness)) {
        for seed in seeds_to_run(seeds) {
            assert_sound(&Self::new(seed).run(&scenario));
        }
    }

    /// Does the same as [`Self::check`], with each run [on real databases](Self::with_databases).
    pub fn check_with_databases(seeds: Range<u64>, scenario: impl AsyncFn(&Harness)) {
        for seed in seeds_to_run(seeds) {
            assert_sound(&Self::with_databases(seed).run(&scenario));
        }
    }

    /// Runs a scenario once, and reports what came of it.
    ///
    /// A broken promise, a broken invariant, a service that stops by itself and a panic of the
    /// scenario all become [`Report::violations`]. So does a saga that has not settled, with what
    /// it is waiting for, unless that is only a `finish`.
    ///
    /// ```
    #[doc = include_str!("harness/example_setup.txt")]
    /// use pavane::testing::Simulation;
    ///
    /// let report = Simulation::new(1).run(async |test| {
    ///     // Nobody has started the bank.
    ///     test.service("shop", |service| service.handle(Shop)).await;
    ///     test.start::<Checkout>("order-1", &Order { cents: 500 }).await;
    /// });
    /// assert!(report.violations[0].contains("`checkout.Charge`, which no service serves"));
    /// ```
    ///
    /// # Panics
    ///
    /// If it is called on a thread that already runs a Tokio runtime.
    pub fn run(self, scenario: impl AsyncFnOnce(&Harness)) -> Report {
        self.runtime().block_on(async {
            let cluster = self.cluster();
            if self.databases == Databases::Real {
                tokio::spawn(cluster.pacer.clone().run());
            }
            let harness = Harness::on(cluster);

            let mut findings = run_and_check(&harness, Box::pin(scenario(&harness))).await;
            // These faults would upset the scenario's own checks, so they come after them.
            if findings.violations.is_empty() && after_scenario::is_wanted(&harness.cluster) {
                let later = run_and_check(&harness, Box::pin(after_scenario::run(&harness))).await;
                findings.violations = later.violations;
            }
            self.report(&harness, findings)
        })
    }

    fn runtime(self) -> Runtime {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true);
        if self.databases == Databases::Real {
            builder.enable_io();
        }
        builder
            .build()
            .expect("the simulation's runtime can be made")
    }

    fn cluster(self) -> Arc<Cluster> {
        let environment = match self.databases {
            Databases::InMemory => Environment::new(self.seed),
            Databases::Real => Environment::at_present(self.seed),
        };
        let replicas = 1 + environment.below(MAX_REPLICAS);
        let mut fault_kinds = match self.fault_kinds {
            Some(kinds) => kinds.to_vec(),
            None => FaultKind::draw(&environment),
        };
        if self.databases == Databases::Real {
            fault_kinds.retain(|kind| !kind.needs_store_in_memory());
        }

        let settings = Settings {
            replicas_per_service: replicas as usize,
            databases: self.databases,
            fault_kinds,
            flaw: self.flaw,
        };
        let cluster = Cluster::new(environment, settings);
        cluster.broker.state.lock().max_age = Some(Config::default().stream_retention);
        cluster
    }

    fn report(self, harness: &Harness, findings: Findings) -> Report {
        let cluster = &harness.cluster;
        let mut violations = findings.violations;
        violations.truncate(MAX_VIOLATIONS);

        let mut history = harness.history();
        let digest = xxhash_rust::xxh3::xxh3_64(&record::encode(&history));
        history.retain(|event| is_saga_named_in(&violations, event));

        let fault_kinds = &cluster.settings.fault_kinds;
        Report {
            seed: self.seed,
            settled: findings.settled,
            faults: cluster.environment.faults_injected(),
            forks: cluster.forks.load(Ordering::Relaxed),
            hazards: fault_kinds.iter().map(|kind| format!("{kind:?}")).collect(),
            violations,
            digest: format!("{digest:016x}"),
            timeline: timeline::render(&history),
        }
    }
}

fn seeds_to_run(seeds: Range<u64>) -> Range<u64> {
    let Ok(chosen) = std::env::var("PAVANE_TEST_SEED") else {
        return seeds;
    };
    let seed: u64 = chosen.trim().parse().expect("PAVANE_TEST_SEED is a number");
    seed..seed + 1
}

fn assert_sound(report: &Report) {
    // The test runner names each test's thread after the test.
    let thread = std::thread::current();
    assert!(
        report.violations.is_empty(),
        "{}\n{}\nTo repeat this run: PAVANE_TEST_SEED={} cargo test {}",
        report.violations.join("\n"),
        report.timeline,
        report.seed,
        thread.name().unwrap_or_default(),
    );
}

/// Does the work until it ends or a service fails, and checks all that has happened so far.
async fn run_and_check(harness: &Harness, work: impl Future<Output = ()>) -> Findings {
    let cluster = &harness.cluster;
    let work = AssertUnwindSafe(work).catch_unwind();
    let outcome = cluster.failed.run_until_cancelled(work).await;
    let ending = match outcome {
        Some(_) => Ending::Finished,
        None => Ending::CutShort,
    };
    let findings = checker::check(harness, ending).await;

    let mut violations = cluster.failures();
    violations.extend(findings.violations);
    violations.extend(harness.broken_invariants.lock().clone());
    if let Some(Err(panic)) = outcome {
        violations.push(describe_panic(panic_text(&*panic)));
    }
    Findings {
        settled: findings.settled,
        violations,
    }
}

fn describe_panic(message: &str) -> String {
    // Tokio panics like this when a scenario in virtual time opens a socket. A panic has nothing
    // but its text.
    if message.contains("IO is disabled") {
        return "the scenario opened a connection, which cannot be done in virtual time: \
            for a real database, use `Simulation::with_databases` or \
             `Simulation::check_with_databases`"
            .into();
    }
    format!("the scenario panicked: {message}")
}

fn is_saga_named_in(violations: &[String], event: &Envelope) -> bool {
    let Some(saga) = &event.saga else {
        return false;
    };
    let quoted_id = format!("{:?}", saga.id.as_str());
    violations
        .iter()
        .any(|violation| violation.contains(&quoted_id))
}
