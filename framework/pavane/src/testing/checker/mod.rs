//! Checks Pavane's promises against everything that was published in a run.
//!
//! A violation begins with the number of the promise that it breaks, as `docs/promises.md` lists
//! them.

mod answers;
mod blockers;
mod history;
mod saga_rules;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};

use pavane_protocol::{EventId, Name, RunId, Timestamp};

pub(super) use self::answers::{Answer, RecordedAnswer};
pub(super) use self::blockers::{describe_unsettled, why_unsettled};
use self::history::SagaHistory;
use super::Harness;
use super::broker::{Broker, BrokerState, Removal};
use super::cluster::{Cluster, DAY};

/// Every saga of a run. Run ids rise with time, so the oldest comes first.
type Sagas = BTreeMap<RunId, SagaHistory>;

pub(super) struct Findings {
    /// How many sagas settled.
    pub settled: usize,
    pub violations: Vec<String>,
}

/// How the work of a run ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// The work ran to its end, so all that it began must be finished.
    Finished,
    /// A failure cut the run short, so only what must hold at every moment can be checked.
    CutShort,
}

pub(super) async fn check(harness: &Harness, ending: Ending) -> Findings {
    let cluster = &harness.cluster;
    let mut violations = Vec::new();
    let mut sagas = {
        let broker = cluster.broker.state.lock();
        if let Some(violation) = first_event_from_the_future(&broker, cluster.broker.now()) {
            violations.push(violation);
        }
        let mut sagas = history::read_all(&broker.history);
        for saga in sagas.values_mut() {
            saga_rules::check(saga, &broker.history, &cluster.handler_log);
        }
        sagas
    };

    if ending == Ending::Finished {
        answers::check_callers(&harness.answers.lock(), &mut sagas);
        violations.extend(check_broker_at_end(cluster));
        check_all_settled(cluster, &mut sagas).await;
    }

    let settled = sagas.values().filter(|saga| saga.is_settled()).count();
    for saga in sagas.into_values() {
        violations.extend(saga.violations);
    }
    Findings {
        settled,
        violations,
    }
}

/// Each saga has settled, unless all that holds it up is a step that waits for a `finish`.
async fn check_all_settled(cluster: &Cluster, sagas: &mut Sagas) {
    let excused = waiting::sagas_awaiting_finish(cluster, sagas).await;
    let unsettled: Vec<RunId> = sagas
        .iter()
        .filter(|(run, saga)| !saga.is_settled() && !excused.contains(run))
        .map(|(run, _)| *run)
        .collect();

    for run in unsettled {
        let reason = blockers::explain(cluster, sagas, &sagas[&run]).await;
        if let Some(saga) = sagas.get_mut(&run) {
            saga.report("P6", &format!("it never settled: {reason}"));
        }
    }
}

fn check_broker_at_end(cluster: &Cluster) -> Vec<String> {
    let running: Vec<Name> = cluster
        .running_services()
        .iter()
        .map(|service| service.name.clone())
        .collect();

    let broker = cluster.broker.state.lock();
    let mut violations = lost_events(&broker, &running);
    violations.extend(answers::check_commands(&broker, &running));
    violations
}

/// A store's clock may be days ahead for a moment, and no event may be dated by it.
fn first_event_from_the_future(broker: &BrokerState, now: Timestamp) -> Option<String> {
    let event = broker.history.iter().find(|event| event.time > now + DAY)?;
    Some(format!(
        "{} believed a clock that was ahead, and dated {} at {}",
        event.source, event.payload.name, event.time
    ))
}

/// The events of these services that the stream has lost, and that should have been repaired by
/// now.
fn lost_events(broker: &BrokerState, services: &[Name]) -> Vec<String> {
    let mut in_stream: BTreeSet<EventId> = BTreeSet::new();
    if let Some(stream) = broker.streams.get(Broker::EVENTS) {
        for stored in stream.messages.values() {
            if let Ok(event) = stored.event() {
                in_stream.insert(event.id);
            }
        }
    }

    let mut violations = Vec::new();
    for event in &broker.history {
        let must_be_there = services.contains(&event.source)
            && broker.removed.get(&event.id) != Some(&Removal::Final);
        if must_be_there && !in_stream.contains(&event.id) {
            violations.push(format!(
                "P7: {} of {} was lost, and not put back",
                event.payload.name, event.source
            ));
        }
    }
    violations
}
