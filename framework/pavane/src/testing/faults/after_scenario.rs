//! The faults that come once the scenario is over: weeks pass, a store is lost, and old events are
//! delivered again.

use std::time::Duration;

use pavane_protocol::{Envelope, SagaRef};
use tokio::time::sleep;

use super::FaultKind;
use crate::record::key::Tag;
use crate::testing::Harness;
use crate::testing::cluster::{Cluster, DAY, Databases, LostStore};

/// This is longer than any retention, and than the horizon.
const DAYS: u32 = 10;
/// Long enough for a new leader's auditor to read the stream.
const CATCH_UP: Duration = Duration::from_secs(3);

/// Whether the run has any of these faults.
pub(in crate::testing) fn is_wanted(cluster: &Cluster) -> bool {
    cluster.has(FaultKind::Weeks) || cluster.has(FaultKind::Rebuild)
}

pub(in crate::testing) async fn run(harness: &Harness) {
    let cluster = &harness.cluster;
    let _fast_forward = cluster.pacer.fast_forward();
    harness.quiet().await;

    if cluster.has(FaultKind::Weeks) {
        pass_weeks_and_restore_backup(harness).await;
    }
    if cluster.has(FaultKind::Rebuild)
        && let Some(service) = cluster.random_running_service()
    {
        service.lose_store(LostStore::Current);
        catch_up(harness).await;
    }
    if cluster.has(FaultKind::Weeks) {
        repeat_old_events(harness).await;
    }
}

async fn catch_up(harness: &Harness) {
    harness.quiet().await;
    sleep(CATCH_UP).await;
    harness.quiet().await;
}

/// In half of the runs, one store is then replaced by a backup from before those weeks. The journal
/// may have been trimmed past the backup, which then has to catch up from a snapshot.
async fn pass_weeks_and_restore_backup(harness: &Harness) {
    let cluster = &harness.cluster;
    if cluster.settings.databases == Databases::InMemory
        && let Some(service) = cluster.random_running_service()
        && cluster.environment.one_in(2)
    {
        let backup = service.back_up();
        pass_weeks(harness).await;
        service.restore(backup);
        catch_up(harness).await;
    } else {
        pass_weeks(harness).await;
    }
}

/// Lets time pass, perhaps with one service stopped.
async fn pass_weeks(harness: &Harness) {
    let cluster = &harness.cluster;

    // A service that is away for this long would miss what timers and deadlines start meanwhile,
    // and then need a person.
    let mut absent = None;
    if let Some(service) = cluster.random_running_service()
        && !has_work_to_come(cluster).await
        && cluster.environment.one_in(2)
    {
        service.stop();
        absent = Some(service);
    }

    // A whole day passes at a time, so that a timer which sets itself again does not fire without
    // end.
    for _ in 0..DAYS {
        cluster.pass_time(DAY).await;
        harness.quiet().await;
    }

    if let Some(service) = absent {
        service.restart();
    }
    catch_up(harness).await;
}

/// Whether any store holds a timer, or a saga that is not settled.
async fn has_work_to_come(cluster: &Cluster) -> bool {
    for service in cluster.services() {
        if service.has_record(Tag::Timer).await || service.has_record(Tag::Open).await {
            return true;
        }
    }
    false
}

/// Cancels a saga that is forgotten by now, and delivers the old events again, perhaps under a
/// longer horizon.
async fn repeat_old_events(harness: &Harness) {
    let cluster = &harness.cluster;
    if cluster.environment.one_in(2) {
        cluster.config.lock().horizon *= 4;
        for service in cluster.running_services() {
            service.kill_replicas();
        }
        harness.quiet().await;
    }

    let history = harness.history();
    if let Some(saga) = cluster
        .environment
        .pick(history.iter().filter_map(saga_settled_by))
    {
        for service in cluster.running_services() {
            if let Some(replica) = service.ready_replicas().pop()
                && let Some(info) = replica.registry().owned.get(saga.kind.as_str())
            {
                harness.try_cancel(&replica, info, &saga.id).await;
            }
        }
    }

    harness.redeliver_all().await;
}

/// The event's saga, if the event says that the saga is settled.
fn saga_settled_by(event: &Envelope) -> Option<&SagaRef> {
    let saga = event.saga.as_ref()?;
    match event.signal() {
        Ok(Some(signal)) if signal.settled_verdict(&saga.plan).is_some() => Some(saga),
        _ => None,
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
    fn weeks_take_the_stream_the_journal_and_the_outbox_past_their_retentions() {
        let report = Simulation::new(0).with_faults(&[]).run(async |test| {
            let clock = test.service("clock", |service| service).await;
            for _ in 0..3 {
                clock.emit(&Tick).await.unwrap();
                test.advance(2 * DAY).await;
            }

            pass_weeks(test).await;

            let replica = test.ready_replica("clock").await;
            let mut session = replica.store().session().await.unwrap();
            let every_id = Version(0)..=Version(u64::MAX);
            let rows = session.sent_after(0, every_id, Direction::OldestFirst, 9);
            let rows = rows.await.unwrap();
            assert!(rows.len() <= 2, "the outbox still has {rows:?}");

            let mut broker = test.cluster.broker.state.lock();
            assert!(broker.stream(Broker::EVENTS).unwrap().state().first > 4);
            assert!(broker.stream("journal-clock").unwrap().state().first > 1);
        });
        assert_eq!(report.violations, [""; 0]);
    }
}
