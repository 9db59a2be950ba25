//! What a run does to the services once the scenario is over: weeks pass, and a store is lost.

use std::time::Duration;

use tokio::time::sleep;

use super::cluster::{Cluster, DAY};
use super::{Harness, Hazard};
use crate::record::key::{Key, Tag};

/// More than any retention, and than the horizon.
const DAYS: u32 = 10;
/// Lets a new leader's auditor read the stream.
const CATCHING_UP: Duration = Duration::from_secs(3);

pub(super) fn is_due(cluster: &Cluster) -> bool {
    cluster.has(Hazard::Weeks) || cluster.has(Hazard::Rebuild)
}

pub(super) async fn run(harness: &Harness) {
    let cluster = &harness.cluster;
    harness.quiet().await;
    if cluster.has(Hazard::Weeks) {
        let member = cluster
            .world
            .pick(cluster.running())
            .filter(|_| cluster.world.one_in(2));
        let backup = member.map(|member| (member.back_up(), member));
        pass_weeks(harness).await;
        // The journal may have been trimmed past the backup, which then catches up from a snapshot.
        if let Some((backup, member)) = backup {
            member.restore(backup);
            catch_up(harness).await;
        }
    }
    if cluster.has(Hazard::Rebuild)
        && let Some(member) = cluster.world.pick(cluster.running())
    {
        member.lose_store(true);
        catch_up(harness).await;
    }
    if cluster.has(Hazard::Weeks) {
        bring_back_the_past(harness).await;
    }
}

async fn catch_up(harness: &Harness) {
    harness.quiet().await;
    sleep(CATCHING_UP).await;
    harness.quiet().await;
}

/// A day passes at a time, so that a timer which sets itself again does not fire without end.
async fn pass_weeks(harness: &Harness) {
    let cluster = &harness.cluster;
    // A service that is away for this long misses what timers and deadlines start meanwhile, and then needs a person.
    let is_at_rest = !cluster.has_work_to_come();
    let absent = cluster
        .world
        .pick(cluster.running())
        .filter(|_| is_at_rest && cluster.world.one_in(2));
    if let Some(absent) = &absent {
        absent.stop();
    }
    for _ in 0..DAYS {
        cluster.pass_time(DAY).await;
        harness.quiet().await;
    }
    if let Some(absent) = absent {
        absent.bring_up();
    }
    catch_up(harness).await;
}

/// Cancels a saga that is forgotten by now, and delivers the old events again, perhaps under a longer horizon.
async fn bring_back_the_past(harness: &Harness) {
    let cluster = &harness.cluster;
    if cluster.world.one_in(2) {
        cluster.config.lock().horizon *= 4;
        for member in cluster.running() {
            member.kill();
        }
        harness.quiet().await;
    }
    let ended = harness.history().into_iter().filter_map(|event| {
        let signal = event.signal().ok()??;
        event
            .saga
            .filter(|saga| signal.settled_verdict(&saga.plan).is_some())
    });
    if let Some(saga) = cluster.world.pick(ended) {
        for service in cluster
            .running()
            .iter()
            .filter_map(|member| member.ready().pop())
        {
            if let Some(info) = service
                .replica
                .service
                .registry
                .owned
                .get(saga.kind.as_str())
            {
                harness.try_cancel(&service, info, &saga.id).await;
            }
        }
    }
    harness.redeliver_all().await;
}

impl Cluster {
    /// Whether any store holds a timer, or a saga that is not settled.
    fn has_work_to_come(&self) -> bool {
        let has_work = |key: &Key| key.is(Tag::Timer) || key.is(Tag::Open);
        self.members()
            .iter()
            .any(|member| member.disk.tables.lock().records.keys().any(has_work))
    }
}

#[cfg(test)]
mod tests {
    use pavane_protocol::Version;
    use serde::{Deserialize, Serialize};

    use super::*;
    use crate::store::Direction;
    use crate::testing::Simulation;
    use crate::testing::broker::Broker;

    #[derive(crate::Event, Serialize, Deserialize)]
    #[event("tick")]
    struct Tick;

    #[test]
    fn weeks_take_the_stream_the_journal_and_the_log_past_their_retentions() {
        let report = Simulation::new(0).with_hazards(&[]).run(async |test| {
            let service = test.service("clock", |service| service).await;
            for _ in 0..3 {
                service.emit(&Tick).await.unwrap();
                test.advance(2 * DAY).await;
            }
            pass_weeks(test).await;
            let mut session = test
                .replica("clock")
                .await
                .replica
                .database
                .store
                .session()
                .await
                .unwrap();
            let rows = session
                .sent_after(0, Version(0)..=Version(u64::MAX), Direction::OldestFirst, 9)
                .await
                .unwrap();
            assert!(rows.len() <= 2, "the log still has {rows:?}");
            let mut broker = test.cluster.broker.state.lock();
            assert!(broker.stream(Broker::EVENTS).unwrap().state().first > 4);
            assert!(broker.stream("journal-clock").unwrap().state().first > 1);
        });
        assert_eq!(report.violations, [""; 0]);
    }
}
