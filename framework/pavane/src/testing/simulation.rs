//! Runs services through a storm of faults from one seed, heals them, and checks the promises.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use serde::Serialize;

use super::Flaw;
use super::cluster::Cluster;
use super::promises::{self, Findings};
use super::world::World;
use super::{Harness, Hazard, aftermath, timeline};
use crate::handler::failure::panic_text;
use crate::{Config, record};

const MOST_VIOLATIONS: usize = 20;

/// One seeded run of a scenario. The same seed gives the same run.
#[derive(Clone, Copy, Debug)]
pub struct Simulation {
    seed: u64,
    flaw: Option<Flaw>,
    /// In place of those that the seed would draw.
    hazards: Option<&'static [Hazard]>,
}

/// How a simulation went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Its seed.
    pub seed: u64,
    /// The sagas that settled.
    pub settled: usize,
    /// How many faults struck.
    pub faults: u64,
    /// How often a service refused to go on, because it had committed to a store that had gone back unnoticed. The
    /// simulator then has the store rebuilt, as an operator would.
    pub forks: u64,
    /// The kinds of fault that its seed drew, besides crashes, delays and lost answers.
    pub hazards: Vec<String>,
    /// The first promises and invariants that were broken.
    pub violations: Vec<String>,
    /// A hash of every event, with its id and time.
    pub digest: String,
    /// The timeline of the first saga that broke a promise.
    #[serde(skip)]
    pub timeline: String,
}

impl Simulation {
    /// The run of this seed.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            flaw: None,
            hazards: None,
        }
    }

    #[doc(hidden)]
    pub fn with_flaw(self, flaw: Flaw) -> Self {
        Self {
            flaw: Some(flaw),
            ..self
        }
    }

    #[doc(hidden)]
    pub fn with_hazards(self, hazards: &'static [Hazard]) -> Self {
        Self {
            hazards: Some(hazards),
            ..self
        }
    }

    /// Runs a scenario for each seed, and panics with the command that repeats the first run that fails.
    ///
    /// `PAVANE_TEST_SEED` picks one seed instead.
    pub fn check(seeds: Range<u64>, scenario: impl AsyncFn(&Harness)) {
        let chosen = std::env::var("PAVANE_TEST_SEED")
            .ok()
            .map(|seed| seed.trim().parse().expect("PAVANE_TEST_SEED is a number"));
        for seed in chosen.map_or(seeds, |seed| seed..seed + 1) {
            let Report {
                violations,
                timeline,
                ..
            } = Self::new(seed).run(&scenario);
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            assert!(
                violations.is_empty(),
                "{}\n{timeline}\nTo repeat this run: PAVANE_TEST_SEED={seed} cargo test {test}",
                violations.join("\n")
            );
        }
    }

    /// Runs a scenario, on a runtime of its own. The scenario starts its services, and does its work in a
    /// [`storm`](Harness::storm).
    pub fn run(self, scenario: impl AsyncFnOnce(&Harness)) -> Report {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        runtime
            .expect("a runtime with no I/O needs nothing from the system")
            .block_on(async {
                let harness = Harness::of(self.cluster());
                let mut findings = harness.examine(Box::pin(scenario(&harness))).await;
                // What follows would upset the scenario's own checks, so it comes after them.
                if findings.violations.is_empty() && aftermath::is_due(&harness.cluster) {
                    findings.violations = harness
                        .examine(Box::pin(aftermath::run(&harness)))
                        .await
                        .violations;
                }
                self.report(&harness, findings)
            })
    }

    fn cluster(self) -> Cluster {
        let world = World::new(self.seed, None);
        let cluster = Cluster {
            replicas: 1 + world.below(3) as usize,
            hazards: self.hazards.map_or_else(|| Hazard::draw(&world), Vec::from),
            flaw: self.flaw,
            ..Cluster::new(world)
        };
        cluster.broker.state.lock().max_age = Some(Config::default().stream_retention);
        cluster
    }

    fn report(self, harness: &Harness, findings: Findings) -> Report {
        let Findings {
            settled,
            mut violations,
        } = findings;
        violations.truncate(MOST_VIOLATIONS);
        let mut history = harness.history();
        let digest = format!(
            "{:016x}",
            xxhash_rust::xxh3::xxh3_64(&record::encode(&history))
        );
        let is_named = |id: &str| {
            violations
                .iter()
                .any(|violation| violation.contains(&format!("{id:?}")))
        };
        history.retain(|event| event.saga.as_ref().is_some_and(|saga| is_named(&saga.id)));
        Report {
            seed: self.seed,
            settled,
            faults: harness.cluster.world.faults.load(Ordering::Relaxed),
            forks: harness.cluster.forks.load(Ordering::Relaxed),
            hazards: harness
                .cluster
                .hazards
                .iter()
                .map(|hazard| format!("{hazard:?}"))
                .collect(),
            violations,
            digest,
            timeline: timeline::write(&history),
        }
    }
}

impl Harness {
    /// Does the work until it ends or a service fails, and checks all that has happened so far.
    async fn examine(&self, work: impl Future<Output = ()>) -> Findings {
        let ending = self
            .cluster
            .has_failed
            .run_until_cancelled(AssertUnwindSafe(work).catch_unwind())
            .await;
        let mut violations = self.cluster.failures.lock().clone();
        let findings = promises::check(self, ending.is_some());
        violations.extend(findings.violations);
        violations.extend(self.violations.lock().clone());
        if let Some(Err(panic)) = ending {
            violations.push(format!("the scenario panicked: {}", panic_text(&*panic)));
        }
        Findings {
            violations,
            ..findings
        }
    }

    /// A number below `bound`, from the run's seed.
    pub fn random(&self, bound: u64) -> u64 {
        self.cluster.world.below(bound)
    }

    /// Reports one of the user's own invariants as broken, unless it holds.
    pub fn require(&self, holds: bool, invariant: impl std::fmt::Display) {
        self.violations
            .lock()
            .extend((!holds).then(|| invariant.to_string()));
    }
}
