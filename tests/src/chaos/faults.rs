//! The faults that a chaos run injects.

use std::time::Duration;

use fastrand::Rng;
use pavane_dev::Proxy;
use tokio::time::sleep;

use super::{NATS_NODES, REPLICAS};
use crate::load::Load;
use crate::system::System;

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

/// The faults of a run that names none, in order. Kills and freezes come up more than once.
pub(super) const DEFAULT_FAULTS: [Fault; 18] = [
    Fault::KillReplica,
    Fault::FreezeReplica,
    Fault::CrashDatabase,
    Fault::KillStreamLeader,
    Fault::DrainReplica,
    Fault::LoseMajority,
    Fault::SilenceDatabase,
    Fault::Failover,
    Fault::KillReplica,
    Fault::CutSome,
    Fault::LoseDatabase,
    Fault::KillReplica,
    Fault::Deploy,
    Fault::SilenceSome,
    Fault::FreezeReplica,
    Fault::Delay,
    Fault::LoseBroker,
    Fault::KillReplica,
];

/// Injects a fault. A fault of the network lasts until [`heal_network`] is called, and any other is
/// over when this returns.
pub(super) async fn inject(fault: Fault, system: &mut System, load: &Load, random: &mut Rng) {
    // There are as many NATS nodes as replicas, so one number picks the victim among either.
    let victim = random.usize(..REPLICAS);
    let moment = Duration::from_millis(random.u64(..500));

    match fault {
        Fault::KillReplica => system.launch(victim),
        Fault::DrainReplica => drain_and_replace(system, victim),
        Fault::Deploy => {
            for index in 0..system.replicas.len() {
                drain_and_replace(system, index);
                system.ready().await;
                load.advance(100).await;
            }
        }
        Fault::FreezeReplica => {
            // One freeze in four outlasts every lease and lock.
            let pause = if one_in(4, random) {
                Duration::from_secs(9)
            } else {
                moment
            };
            system.process(victim).freeze();
            sleep(pause).await;
            system.process(victim).thaw();
        }

        Fault::CrashDatabase => system.postgres_mut().restart().unwrap(),
        Fault::Failover => {
            // One standby in ten is further behind than any lease lasts.
            let lag = if one_in(10, random) {
                Duration::from_secs(7)
            } else {
                3 * moment
            };
            let primary = system.postgres_mut();
            let standby = primary.standby().unwrap();
            standby.promote().unwrap();
            sleep(lag).await;
            primary.fail_over(standby);
        }

        Fault::KillStreamLeader => {
            let leader = stream_leader(system).await.unwrap_or(victim);
            kill_nats_nodes(system, &[leader], moment).await;
        }
        Fault::LoseMajority => {
            let nodes = [victim, (victim + 1) % NATS_NODES];
            kill_nats_nodes(system, &nodes, 2 * moment).await;
        }

        Fault::SilenceDatabase => {
            let proxy = database_proxy(system);
            proxy.silence(proxy.links());
        }
        Fault::SilenceSome => {
            for proxy in proxies(system) {
                let mut links = proxy.links();
                links.retain(|_| one_in(8, random));
                proxy.silence(links);
            }
        }
        Fault::CutSome => {
            for link in proxies(system).flat_map(Proxy::links) {
                if random.bool() {
                    link.cut();
                }
            }
        }
        Fault::Delay => {
            for proxy in proxies(system) {
                proxy.delay(Duration::from_millis(10));
            }
        }
        Fault::LoseDatabase => database_proxy(system).black_hole(),
        Fault::LoseBroker => {
            for proxy in &system.nats_proxies {
                proxy.black_hole();
            }
        }
    }
}

pub(super) fn heal_network(system: &System) {
    for proxy in proxies(system) {
        proxy.heal();
    }
}

pub(super) fn one_in(count: u8, random: &mut Rng) -> bool {
    random.u8(..count) == 0
}

fn database_proxy(system: &System) -> &Proxy {
    system.postgres().proxy().unwrap()
}

/// The proxies in front of NATS and of the database.
fn proxies(system: &System) -> impl Iterator<Item = &Proxy> {
    system.nats_proxies.iter().chain([database_proxy(system)])
}

fn drain_and_replace(system: &mut System, index: usize) {
    assert!(system.process(index).stop().success());
    system.launch(index);
}

async fn kill_nats_nodes(system: &mut System, nodes: &[usize], downtime: Duration) {
    for &node in nodes {
        system.nats[node].kill();
    }
    sleep(downtime).await;
    for &node in nodes {
        system.nats[node].restart().unwrap();
    }
}

/// The index of the NATS node that leads the event stream, if that can be found out.
async fn stream_leader(system: &System) -> Option<usize> {
    let client = async_nats::connect(system.nats[0].url()).await.ok()?;
    let jetstream = async_nats::jetstream::new(client);
    let stream = jetstream.get_stream("pavane-events").await.ok()?;

    let info = stream.cached_info();
    assert_eq!(info.config.num_replicas, NATS_NODES);
    let leader = info.cluster.as_ref()?.leader.as_ref()?;
    leader.strip_prefix("node-")?.parse().ok()
}
