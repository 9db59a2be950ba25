//! Faults against real processes, NATS and PostgreSQL, under load.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use pavane_dev::{Postgres, Proxy};
use tokio::time::sleep;

use crate::books::{self, Load, Tally};
use crate::system::{CHECKOUT, System};
use crate::{eventually, http};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fault {
    KillReplica,
    FreezeReplica,
    DrainReplica,
    CrashDatabase,
    KillStreamLeader,
    LoseMajority,
    /// A standby that is behind takes over the database's address
    Failover,
    /// Each replica in turn is drained and replaced
    Deploy,
    /// Every open connection to the database goes silent, and new ones work
    SilenceDatabase,
    /// A few of the connections to either server go silent
    SilenceSome,
    /// Half of the connections to either server are closed
    CutSome,
    /// Both servers are 10 ms further away
    Delay,
    /// The database answers nobody for a while
    LoseDatabase,
    /// NATS answers nobody for a while
    LoseBroker,
}

/// After any fault, either orders end or health names the cause, within this time.
const NOTICED_WITHIN: Duration = Duration::from_secs(30);
/// How many orders have to end to show that work goes on.
const WORK: usize = 20;

const FAULTS: [Fault; 18] = {
    use Fault::*;
    [
        KillReplica,
        FreezeReplica,
        CrashDatabase,
        KillStreamLeader,
        DrainReplica,
        LoseMajority,
        SilenceDatabase,
        Failover,
        KillReplica,
        CutSome,
        LoseDatabase,
        KillReplica,
        Deploy,
        SilenceSome,
        FreezeReplica,
        Delay,
        LoseBroker,
        KillReplica,
    ]
};

/// Kills, freezes, cuts off, fails over and replaces real services, NATS nodes and PostgreSQL under load, and checks
/// the books.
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
    /// Another build's `shop`. The run begins on it, and each deploy rolls from the one build to the other
    #[arg(long, value_name = "PATH", value_parser = absolute_path)]
    pub other_shop: Option<String>,
}

fn absolute_path(path: &str) -> std::io::Result<String> {
    Ok(PathBuf::from(path).canonicalize()?.display().to_string())
}

/// Runs every kind of fault in turn, and returns how many sagas ran.
pub async fn run(sagas: usize, faults: usize, seed: u64) -> usize {
    Chaos {
        sagas,
        faults,
        seed,
        ..Chaos::default()
    }
    .run()
    .await
    .orders
}

impl Chaos {
    /// Three replicas of each service on PostgreSQL and three NATS nodes. It ends after both counts are reached. It
    /// panics unless the books are exact, if a replica stops to ask for a person, and if work stops with no cause named.
    pub async fn run(self) -> Tally {
        let kinds = if self.only.is_empty() {
            &FAULTS[..]
        } else {
            &self.only
        };
        let faults = Vec::from_iter(kinds.iter().copied().cycle().take(self.faults));
        let mut random = fastrand::Rng::with_seed(self.seed);

        let mut system = System::new(3, false);
        system.postgres = Some(Postgres::start_with_movable_address().unwrap());
        system.nats_proxies = system
            .nats
            .iter()
            .map(|node| Proxy::start(node.port()).unwrap())
            .collect();
        system.deadline = "2h";
        let mut next_build = system.example;
        if let Some(other) = self.other_shop {
            system.example = other.leak();
        }
        system.add([CHECKOUT.join(",").as_str(); 3]).await;
        books::seed(&system).await;

        let load = if faults.contains(&Fault::Failover) {
            Load::through_failovers(&system, 64, 2.0)
        } else {
            Load::start(&system, usize::MAX, 64, 0.5)
        };
        let orders_between = (self.sagas / self.faults.max(1)).min(200);
        for fault in faults {
            // One failover in four does not wait for the services to get over the fault before.
            if fault != Fault::Failover || random.u8(..4) > 0 {
                system.ready().await;
                // A cause that is left from the fault before would pass for this one's.
                eventually("no problem is left", async || {
                    system.problems().await.is_empty().then_some(())
                })
                .await;
                load.advance(orders_between).await;
            }
            eprintln!("{fault:?} after {} orders", load.placed());
            if fault == Fault::Deploy {
                std::mem::swap(&mut system.example, &mut next_build);
            }
            strike(&mut system, &load, fault, &mut random).await;
            let began = Instant::now();
            // Orders that were about to end anyway show nothing.
            sleep(Duration::from_millis(300)).await;
            let outcome = work_or_cause(&system).await;
            eprintln!("  after {:.1} s: {outcome}", began.elapsed().as_secs_f64());
            if matches!(fault, Fault::SilenceDatabase | Fault::SilenceSome) {
                // The services have to get over these with no help.
                let goal = ended(&system).await + WORK;
                eventually("orders end again", async || {
                    (ended(&system).await >= goal).then_some(())
                })
                .await;
                eprintln!("  after {:.1} s: orders end", began.elapsed().as_secs_f64());
            }
            proxies(&system).for_each(Proxy::heal);
        }
        system.ready().await;
        let tally = load.tally_at(self.sagas).await;
        books::check(&system, tally.orders).await;
        system.ready().await;
        tally
    }
}

fn database_proxy(system: &System) -> &Proxy {
    system.postgres.as_ref().and_then(Postgres::proxy).unwrap()
}

fn proxies(system: &System) -> impl Iterator<Item = &Proxy> {
    system.nats_proxies.iter().chain([database_proxy(system)])
}

/// How many sagas the running processes have settled.
async fn ended(system: &System) -> usize {
    let mut count = 0;
    for replica in &system.replicas {
        let request = http::client().get(format!("http://127.0.0.1:{}/metrics", replica.port));
        let metrics = async { request.send().await?.text().await }
            .await
            .unwrap_or_default();
        for line in metrics
            .lines()
            .filter(|line| line.starts_with("pavane_saga_duration_seconds_count"))
        {
            count += line.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
        }
    }
    count
}

/// Waits until orders end, or some replica's health says why they do not.
async fn work_or_cause(system: &System) -> String {
    let began = Instant::now();
    let goal = ended(system).await + WORK;
    while ended(system).await < goal {
        if let Some(problem) = system.problems().await.pop() {
            return format!("health says that {problem}");
        }
        assert!(
            began.elapsed() < NOTICED_WITHIN,
            "no orders end, and every replica says that it is well"
        );
        sleep(Duration::from_millis(250)).await;
    }
    "work goes on".into()
}

fn replace(system: &mut System, at: usize) {
    assert!(system.process(at).stop().success());
    system.launch(at);
}

async fn strike(system: &mut System, load: &Load, fault: Fault, random: &mut fastrand::Rng) {
    let (at, moment) = (random.usize(..3), Duration::from_millis(random.u64(..500)));
    match fault {
        Fault::KillReplica => system.launch(at),
        Fault::DrainReplica => replace(system, at),
        Fault::Deploy => {
            for at in 0..system.replicas.len() {
                replace(system, at);
                system.ready().await;
                load.advance(100).await;
            }
        }
        Fault::Failover => {
            let primary = system.postgres.as_mut().unwrap();
            let standby = primary.standby().unwrap();
            standby.promote().unwrap();
            // One standby in ten is further behind than any lease lasts.
            sleep(if random.u8(..10) == 0 {
                Duration::from_secs(7)
            } else {
                3 * moment
            })
            .await;
            primary.fail_over(standby);
        }
        Fault::FreezeReplica => {
            system.process(at).freeze();
            // One freeze in four outlasts every lease and lock.
            sleep(if random.u8(..4) == 0 {
                Duration::from_secs(9)
            } else {
                moment
            })
            .await;
            system.process(at).thaw();
        }
        Fault::SilenceDatabase => database_proxy(system).silence(database_proxy(system).links()),
        Fault::SilenceSome => {
            for proxy in proxies(system) {
                proxy.silence(proxy.links().into_iter().filter(|_| random.u8(..8) == 0));
            }
        }
        Fault::CutSome => {
            for link in proxies(system)
                .flat_map(Proxy::links)
                .filter(|_| random.bool())
            {
                link.cut();
            }
        }
        Fault::Delay => proxies(system).for_each(|proxy| proxy.delay(Duration::from_millis(10))),
        Fault::LoseDatabase => database_proxy(system).black_hole(),
        Fault::LoseBroker => system.nats_proxies.iter().for_each(Proxy::black_hole),
        Fault::CrashDatabase => system.postgres.as_mut().unwrap().restart().unwrap(),
        Fault::KillStreamLeader => {
            let leader = stream_leader(system).await.unwrap_or(at);
            system.nats[leader].kill();
            sleep(moment).await;
            system.nats[leader].restart().unwrap();
        }
        Fault::LoseMajority => {
            let nodes = [at, (at + 1) % 3];
            nodes.iter().for_each(|&node| system.nats[node].kill());
            sleep(2 * moment).await;
            nodes
                .iter()
                .for_each(|&node| system.nats[node].restart().unwrap());
        }
    }
}

async fn stream_leader(system: &System) -> Option<usize> {
    let client = async_nats::connect(system.nats[0].url()).await.ok()?;
    let stream = async_nats::jetstream::new(client)
        .get_stream("pavane-events")
        .await
        .ok()?;
    assert_eq!(stream.cached_info().config.num_replicas, 3);
    stream
        .cached_info()
        .cluster
        .as_ref()?
        .leader
        .as_ref()?
        .strip_prefix("node-")?
        .parse()
        .ok()
}
