//! Faults against real processes, NATS and PostgreSQL, under load.

use std::time::Duration;

use tokio::time::sleep;

use crate::books::{self, Load};
use crate::system::{CHECKOUT, System};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillReplica,
    FreezeReplica,
    DrainReplica,
    CrashDatabase,
    KillStreamLeader,
    LoseMajority,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [
        KillReplica,
        FreezeReplica,
        CrashDatabase,
        KillStreamLeader,
        DrainReplica,
        LoseMajority,
        KillReplica,
        KillReplica,
        FreezeReplica,
        KillReplica,
    ]
};

/// Three replicas of each service on PostgreSQL and three NATS nodes. It ends after both counts are reached, and
/// returns how many sagas ran. It panics unless the books are exact.
pub async fn run(sagas: usize, faults: usize, seed: u64) -> usize {
    let (mut system, mut random) = (System::new(3, true), fastrand::Rng::with_seed(seed));
    system.deadline = "2h";
    system.add([CHECKOUT.join(",").as_str(); 3]).await;
    books::seed(&system).await;
    let load = Load::start(&system, usize::MAX, 64, 0.5);
    for fault in FAULTS.iter().cycle().take(faults) {
        load.advance((sagas / faults.max(1)).min(200)).await;
        eprintln!("{fault:?} after {} orders", load.placed());
        strike(&mut system, *fault, &mut random).await;
        system.ready().await;
    }
    let sagas = load.end_at(sagas).await;
    books::check(&system, sagas).await;
    sagas
}

async fn strike(system: &mut System, fault: Fault, random: &mut fastrand::Rng) {
    let (at, moment) = (random.usize(..3), Duration::from_millis(random.u64(..500)));
    match fault {
        Fault::KillReplica => system.launch(at),
        Fault::DrainReplica => {
            assert!(system.process(at).stop().success());
            system.launch(at);
        }
        Fault::FreezeReplica => {
            system.process(at).freeze();
            // One freeze in four outlasts every lease and lock.
            sleep(if random.u8(..4) == 0 { Duration::from_secs(9) } else { moment }).await;
            system.process(at).thaw();
        }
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
            nodes.iter().for_each(|&node| system.nats[node].restart().unwrap());
        }
    }
}

async fn stream_leader(system: &System) -> Option<usize> {
    let client = async_nats::connect(system.nats[0].url()).await.ok()?;
    let stream = async_nats::jetstream::new(client).get_stream("pavane-events").await.ok()?;
    assert_eq!(stream.cached_info().config.num_replicas, 3);
    stream.cached_info().cluster.as_ref()?.leader.as_ref()?.strip_prefix("node-")?.parse().ok()
}
