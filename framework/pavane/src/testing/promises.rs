//! Checks Pavane's promises against everything that was published in a run.

use std::collections::{BTreeMap, BTreeSet};

use pavane_protocol::{EventId, Name, RunId, StepIndex, Timestamp};

use super::broker::{Broker, Removal, State};
use super::cluster::{Cluster, DAY};
use super::run::Run;
use super::{Harness, answers};

use crate::record::{self, Work};
use pavane_protocol::handler_name;

pub(super) struct Findings {
    /// How many sagas settled.
    pub settled: usize,
    pub violations: Vec<String>,
}

/// `is_over` is false for a run that was cut short, whose work had no time to end.
pub(super) fn check(harness: &Harness, is_over: bool) -> Findings {
    let cluster = &harness.cluster;
    let now = cluster.broker.now();
    let state = cluster.broker.state.lock();
    let mut runs = BTreeMap::<RunId, Run>::new();
    for (place, event) in state.history.iter().enumerate() {
        if let Some(saga) = &event.saga {
            runs.entry(saga.run)
                .or_insert_with(|| Run::new(saga.clone(), place, event.time))
                .read(event, place);
        }
    }
    let calls = cluster.notes.calls.lock();
    for run in runs.values_mut() {
        run.check_order(&state.history);
        run.check_verdict();
        for step in run.saga.plan.all().iter() {
            let handler = handler_name::step(&run.saga.kind, &run.saga.plan.step(step).name);
            run.check_calls(
                step,
                calls
                    .get(&(EventId(run.saga.run.0), handler))
                    .copied()
                    .unwrap_or_default(),
            );
        }
    }
    let mut violations = Vec::from_iter(first_event_from_the_future(&state, now));
    if is_over {
        answers::check_callers(&harness.told.lock(), &mut runs);
        let waiting = waiting_for_people(cluster, &runs, now);
        for run in runs
            .values_mut()
            .filter(|run| run.ended_at.is_none() && !waiting.contains(&run.saga.run))
        {
            run.report_unsettled();
        }
        let running = Vec::from_iter(cluster.running().iter().map(|member| member.name.clone()));
        violations.extend(lost_events(&state, &running));
        violations.extend(answers::check_orders(&state, &running));
    }
    let settled = runs.values().filter(|run| run.ended_at.is_some()).count();
    violations.extend(runs.into_values().flat_map(|run| run.broken));
    Findings {
        settled,
        violations,
    }
}

fn first_event_from_the_future(state: &State, now: Timestamp) -> Option<String> {
    let event = state.history.iter().find(|event| event.time > now + DAY)?;
    Some(format!(
        "{} believed a clock that was ahead, and dated {} at {}",
        event.source, event.payload.name, event.time
    ))
}

fn lost_events(state: &State, services: &[Name]) -> Vec<String> {
    let stored = state
        .streams
        .get(Broker::EVENTS)
        .into_iter()
        .flat_map(|log| log.messages.values());
    let kept = BTreeSet::from_iter(
        stored
            .filter_map(|stored| stored.event().ok())
            .map(|event| event.id),
    );
    let lost = state.history.iter().filter(|event| {
        !kept.contains(&event.id)
            && services.contains(&event.source)
            && state.removed.get(&event.id) != Some(&Removal::Final)
    });
    lost.map(|event| {
        format!(
            "P7: {} of {} was lost, and not put back",
            event.payload.name, event.source
        )
    })
    .collect()
}

/// The runs that are held up only by a step that waits for a `finish`, be it their own, a child's or a parent's.
fn waiting_for_people(
    cluster: &Cluster,
    runs: &BTreeMap<RunId, Run>,
    now: Timestamp,
) -> BTreeSet<RunId> {
    let open = Vec::from_iter(runs.values().filter(|run| run.decision.is_none()));
    let child_of = |parent: &Run, step| {
        let id = parent.saga.run.child_id(&parent.saga.plan.step(step).name);
        open.iter().find(|child| child.saga.id == id)
    };
    let mut waiting = BTreeSet::new();
    // A child is younger than its parent, so this takes children first.
    for run in open.iter().rev() {
        let is_waiting = |step| match child_of(run, step) {
            Some(child) => waiting.contains(&child.saga.run),
            None => awaits_finish(cluster, run, step),
        };
        if run
            .waiting_steps(now)
            .is_some_and(|steps| !steps.is_empty() && steps.into_iter().all(is_waiting))
        {
            waiting.insert(run.saga.run);
        }
    }
    // A child that has succeeded gets its verdict from its parent.
    for run in &open {
        if run.succeeded == run.saga.plan.all() && is_child_of_any(run, &waiting) {
            waiting.insert(run.saga.run);
        }
    }
    waiting
}

fn is_child_of_any(run: &Run, parents: &BTreeSet<RunId>) -> bool {
    parents
        .iter()
        .any(|parent| run.saga.id.starts_with(&parent.child_id("")))
}

/// The events do not tell a step that waits from one whose first attempt is failing, so this asks its store.
fn awaits_finish(cluster: &Cluster, run: &Run, step: StepIndex) -> bool {
    let key = Work::step_key(
        run.saga.run,
        &handler_name::step(&run.saga.kind, &run.saga.plan.step(step).name),
    );
    cluster.members().iter().any(|member| {
        let tables = member.disk.tables.lock();
        let work = tables
            .records
            .get(&key)
            .and_then(|found| record::decode::<Work>(&key, &found.value).ok());
        work.is_some_and(|work| work.step.awaits_finish())
    })
}
