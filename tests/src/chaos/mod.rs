//! Injects faults into real processes, NATS and PostgreSQL under load, and checks the books.

mod faults;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pavane_dev::Proxy;
use tokio::time::sleep;

pub use self::faults::Fault;
use self::faults::{DEFAULT_FAULTS, one_in};
use crate::load::{Load, Tally};
use crate::system::{CHECKOUT, Database, System};
use crate::{books, http, wait_until};

/// Each replica runs all four services of the checkout.
const REPLICAS: usize = 3;
const NATS_NODES: usize = 3;
const CALLERS: usize = 64;

/// Within this time after any fault, either orders settle or a health probe names the cause.
const NOTICED_WITHIN: Duration = Duration::from_secs(30);
/// How many orders have to settle to show that work goes on.
const PROOF_OF_PROGRESS: usize = 20;

/// Kills, freezes, cuts off, fails over and replaces real services, NATS nodes and PostgreSQL under
/// load, and checks the books.
#[derive(clap::Parser, Default)]
pub struct Chaos {
    /// At least this many sagas
    #[arg(long, default_value_t = 100_000)]
    pub sagas: usize,
    #[arg(long, default_value_t = 200)]
    pub faults: usize,
    /// Picks the victims and the moments
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Only these faults, in turn
    #[arg(long, value_name = "a,b", value_delimiter = ',')]
    pub only: Vec<Fault>,
    /// Another build's `shop`. The run begins on it, and each deploy rolls from the one build to
    /// the other
    #[arg(long, value_name = "PATH", value_parser = absolute_path)]
    pub other_shop: Option<String>,
}

fn absolute_path(path: &str) -> std::io::Result<String> {
    Ok(PathBuf::from(path).canonicalize()?.display().to_string())
}

impl Chaos {
    /// Runs until both the count of sagas and the count of faults are reached.
    ///
    /// It panics if the books are not exact, if a replica stops to ask for a person, or if work
    /// stops and no health probe names a cause.
    pub async fn run(self) -> Tally {
        let faults = self.planned_faults();
        let mut random = Rng::with_seed(self.seed);

        let mut system = start_servers();
        let mut next_build = system.example;
        if let Some(other) = self.other_shop {
            system.example = other.leak();
        }
        system.add([CHECKOUT.join(",").as_str(); REPLICAS]).await;
        books::seed(&system).await;

        let load = if faults.contains(&Fault::Failover) {
            Load::through_failovers(&system, CALLERS, 2.0)
        } else {
            Load::start(&system, usize::MAX, CALLERS, 0.5)
        };
        let orders_between_faults = (self.sagas / self.faults.max(1)).min(200);

        for fault in faults {
            // One failover in four strikes before the services have recovered from the last fault.
            let strikes_early = fault == Fault::Failover && one_in(4, &mut random);
            if !strikes_early {
                wait_until_healthy(&mut system).await;
                load.advance(orders_between_faults).await;
            }

            eprintln!("{fault:?} after {} orders", load.placed());
            if fault == Fault::Deploy {
                std::mem::swap(&mut system.example, &mut next_build);
            }
            faults::inject(fault, &mut system, &load, &mut random).await;
            check_response_to(fault, &system).await;
            faults::heal_network(&system);
        }

        system.ready().await;
        let tally = load.tally_at(self.sagas).await;
        books::check(&system, tally.orders).await;
        system.ready().await;
        tally
    }

    fn planned_faults(&self) -> Vec<Fault> {
        let kinds = if self.only.is_empty() {
            &DEFAULT_FAULTS[..]
        } else {
            &self.only
        };
        kinds.iter().copied().cycle().take(self.faults).collect()
    }
}

/// Starts NATS and PostgreSQL, each behind a proxy.
fn start_servers() -> System {
    let mut system = System::new(NATS_NODES, Database::PostgresBehindProxy);
    for node in &system.nats {
        system.nats_proxies.push(Proxy::start(node.port()).unwrap());
    }
    system.deadline = "2h";
    system
}

/// A problem that is left from the last fault would pass for the cause of the next one.
async fn wait_until_healthy(system: &mut System) {
    system.ready().await;
    wait_until("no problem is left", async || {
        system.problems().await.is_empty()
    })
    .await;
}

/// Checks that the services either go on after a fault, or say why they do not.
async fn check_response_to(fault: Fault, system: &System) {
    let began = Instant::now();

    // Orders that were about to settle anyway prove nothing.
    sleep(Duration::from_millis(300)).await;
    let outcome = wait_for_progress_or_cause(system).await;
    eprintln!("  after {:.1} s: {outcome}", began.elapsed().as_secs_f64());

    // The services have to recover from silent connections before the network is healed.
    if matches!(fault, Fault::SilenceDatabase | Fault::SilenceSome) {
        let goal = settled_sagas(system).await + PROOF_OF_PROGRESS;
        wait_until("orders settle again", async || {
            settled_sagas(system).await >= goal
        })
        .await;
        eprintln!(
            "  after {:.1} s: orders settle",
            began.elapsed().as_secs_f64()
        );
    }
}

/// Waits until orders settle, or a replica's health probe says why they do not. Returns which.
async fn wait_for_progress_or_cause(system: &System) -> String {
    let began = Instant::now();
    let goal = settled_sagas(system).await + PROOF_OF_PROGRESS;

    while settled_sagas(system).await < goal {
        if let Some(problem) = system.problems().await.pop() {
            return format!("health says that {problem}");
        }
        assert!(
            began.elapsed() < NOTICED_WITHIN,
            "no orders settle, and every replica says that it is well"
        );
        sleep(Duration::from_millis(250)).await;
    }
    "work goes on".into()
}

/// How many sagas the running processes have settled, according to their metrics.
async fn settled_sagas(system: &System) -> usize {
    let mut count = 0;
    for replica in &system.replicas {
        let url = format!("http://127.0.0.1:{}/metrics", replica.port);
        let metrics = http::get_text(&url).await.unwrap_or_default();
        for line in metrics.lines() {
            if line.starts_with("pavane_saga_duration_seconds_count") {
                let (_series, value) = line.rsplit_once(' ').unwrap();
                count += value.parse::<usize>().unwrap();
            }
        }
    }
    count
}
