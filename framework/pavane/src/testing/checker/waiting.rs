//! Finds the sagas that are allowed to be unsettled at the end of a run, because they wait for a
//! `finish`.

use std::collections::BTreeSet;
use std::time::Duration;

use pavane_protocol::{RunId, StepIndex, Timestamp};

use super::Sagas;
use super::blockers::stored_work;
use super::history::SagaHistory;
use crate::testing::cluster::Cluster;

/// A deadline counts as missed only after this, which is more than the clocks differ by.
const DEADLINE_SLACK: Duration = Duration::from_secs(3600);

/// The sagas that are held up only by a step that waits for a `finish`, be it their own, a child's
/// or a parent's.
pub(super) async fn sagas_awaiting_finish(cluster: &Cluster, sagas: &Sagas) -> BTreeSet<RunId> {
    let undecided: Vec<&SagaHistory> = sagas
        .values()
        .filter(|saga| saga.verdict.is_none())
        .collect();
    let mut waiting = BTreeSet::new();

    // A child is younger than its parent, so this takes children first.
    for saga in undecided.iter().rev() {
        if awaits_finish(cluster, saga, sagas, &waiting).await {
            waiting.insert(saga.saga.run);
        }
    }

    // A child whose steps have all succeeded gets its verdict from its parent.
    for saga in &undecided {
        let has_waiting_parent = waiting.iter().any(|run| saga.is_child_of(&sagas[run]));
        if saga.succeeded == saga.saga.plan.all() && has_waiting_parent {
            waiting.insert(saga.saga.run);
        }
    }
    waiting
}

/// Whether each step that could run waits for a `finish`, or for a child saga that is among
/// `waiting`.
async fn awaits_finish(
    cluster: &Cluster,
    saga: &SagaHistory,
    sagas: &Sagas,
    waiting: &BTreeSet<RunId>,
) -> bool {
    let steps = saga.runnable_steps();
    let has_rejection = saga.answered != saga.succeeded;
    if steps.is_empty() || has_rejection || !may_go_on_waiting(saga, &steps, cluster.broker.now()) {
        return false;
    }

    for step in steps {
        let step_waits = match saga.child(step, sagas) {
            Some(child) => waiting.contains(&child.saga.run),
            None => step_awaits_finish(cluster, saga, step).await,
        };
        if !step_waits {
            return false;
        }
    }
    true
}

/// Whether each of the steps has begun to wait, and no deadline should have ended the wait by now.
fn may_go_on_waiting(saga: &SagaHistory, steps: &[StepIndex], now: Timestamp) -> bool {
    let plan = &saga.saga.plan;
    let pivot_has_begun = plan.pivot().is_some_and(|pivot| {
        saga.succeeded.contains(pivot) || saga.waiting_since.contains_key(&pivot)
    });
    let deadlines_apply = !plan.is_irrevocable() && !pivot_has_begun;
    let is_missed = |deadline: Timestamp| deadlines_apply && deadline + DEADLINE_SLACK < now;

    if saga.saga.deadline.is_some_and(is_missed) {
        return false;
    }
    for &step in steps {
        let Some(&since) = saga.waiting_since.get(&step) else {
            return false;
        };
        if let Some(limit) = plan.step(step).deadline
            && is_missed(since + limit)
        {
            return false;
        }
    }
    true
}

/// The events do not tell a step that waits from one whose first attempt is failing, so this asks
/// the stores.
async fn step_awaits_finish(cluster: &Cluster, saga: &SagaHistory, step: StepIndex) -> bool {
    for service in cluster.services() {
        if let Some(work) = stored_work(&service, saga, step).await
            && work.step.awaits_finish()
        {
            return true;
        }
    }
    false
}
