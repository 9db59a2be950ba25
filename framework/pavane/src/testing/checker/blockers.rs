//! Says what a saga that does not settle is waiting for, so that a failed test names the cause.
//!
//! The events tell which steps the saga waits for. The store of each step's service tells why the
//! step does not go on.

use pavane_protocol::{Name, Phase, StepIndex};

use super::Sagas;
use super::history::{self, SagaHistory};
use crate::record::{self, JobState, Work};
use crate::testing::cluster::{Cluster, SimulatedService};

/// A simulation can leave thousands of sagas waiting for the same thing.
const MAX_SAGAS_DESCRIBED: usize = 5;

/// What the latest saga of this kind and id is waiting for.
pub(in crate::testing) async fn why_unsettled(cluster: &Cluster, kind: &str, id: &str) -> String {
    let sagas = history::read_all(&cluster.broker.state.lock().history);
    let latest = sagas
        .values()
        .rfind(|saga| saga.saga.kind == kind && saga.saga.id == id);
    match latest {
        Some(saga) => explain(cluster, &sagas, saga).await,
        None => "it has published no event".into(),
    }
}

/// A line for each of the oldest sagas that have not settled, which says what it is waiting for.
pub(in crate::testing) async fn describe_unsettled(cluster: &Cluster) -> String {
    let sagas = history::read_all(&cluster.broker.state.lock().history);
    let unsettled = sagas.values().filter(|saga| !saga.is_settled());

    let mut text = String::new();
    for saga in unsettled.take(MAX_SAGAS_DESCRIBED) {
        let reason = explain(cluster, &sagas, saga).await;
        text += &format!(
            "\nthe {} {:?} does not settle: {reason}",
            saga.saga.kind, saga.saga.id
        );
    }
    text
}

/// What the saga is waiting for, as a clause that begins with "it".
pub(super) async fn explain(cluster: &Cluster, sagas: &Sagas, saga: &SagaHistory) -> String {
    let steps = awaited_steps(saga);
    if steps.is_empty() {
        return explain_missing_verdict(cluster, sagas, saga);
    }

    let mut clauses = Vec::new();
    for step in steps {
        let blocker = find_blocker(cluster, sagas, saga, step).await;
        clauses.push(format!("`{}`, {blocker}", saga.handler_of(step)));
    }
    let subject = if saga.is_committed() {
        "it is committed, and"
    } else if saga.is_aborted() {
        "it is aborted, and"
    } else {
        "it"
    };
    format!("{subject} waits for {}", clauses.join("; and for "))
}

/// The steps that must do something before the saga can go on.
fn awaited_steps(saga: &SagaHistory) -> Vec<StepIndex> {
    if saga.verdict.is_none() {
        return saga.runnable_steps();
    }

    let plan = &saga.saga.plan;
    let is_settled = |step| saga.excused.contains(step) || saga.settlements.contains_key(&step);
    let unsettled = plan.all().iter().filter(|&step| !is_settled(step));
    let steps: Vec<StepIndex> = if saga.is_committed() {
        unsettled.filter(|&step| step != 0).collect()
    } else {
        // A step compensates only after the steps downstream of it.
        unsettled
            .filter(|&step| plan.children(step).iter().all(is_settled))
            .collect()
    };

    // The first step announces no settlement of its own, so it is to blame only if no other step
    // is.
    if steps.is_empty() { vec![0] } else { steps }
}

/// No step has anything to do, so the saga waits for whoever gives its verdict.
fn explain_missing_verdict(cluster: &Cluster, sagas: &Sagas, saga: &SagaHistory) -> String {
    if saga.succeeded == saga.saga.plan.all()
        && let Some(parent) = sagas.values().find(|parent| saga.is_child_of(parent))
    {
        return format!(
            "it waits for the verdict of its parent, the {} {:?}",
            parent.saga.kind, parent.saga.id
        );
    }

    let first_step = saga.handler_of(0);
    match cluster
        .services()
        .iter()
        .find(|service| service.serves(&first_step))
    {
        Some(owner) if owner.is_stopped() => {
            format!(
                "it waits for the verdict of `{}`, which is stopped",
                owner.name
            )
        }
        Some(owner) => format!("it waits for the verdict of `{}`", owner.name),
        None => {
            format!("it waits for a verdict, and no service serves its first step `{first_step}`")
        }
    }
}

/// Why a step does not go on. Its text follows the step's name.
#[derive(Debug, thiserror::Error)]
enum Blocker {
    #[error(
        "which no service serves (start one with `Harness::service`, or stand in for the \
         step with `Harness::stub`)"
    )]
    Unserved,
    #[error("whose service `{0}` is stopped")]
    Stopped(Name),
    #[error("whose {phase} phase is parked in `{service}` until an operator's command: {error}")]
    Parked {
        service: Name,
        phase: Phase,
        error: String,
    },
    #[error("whose {phase} phase keeps failing in `{service}`: {error}")]
    Failing {
        service: Name,
        phase: Phase,
        error: String,
    },
    #[error("whose {phase} phase has not finished in `{service}`")]
    Running { service: Name, phase: Phase },
    #[error("which waits in `{0}` for a call of `finish`")]
    AwaitsFinish(Name),
    #[error("whose child, the {kind} {id:?}, does not settle: {reason}")]
    Child {
        kind: Name,
        id: Name,
        reason: String,
    },
    #[error("which `{0}` serves and has not answered")]
    Silent(Name),
}

async fn find_blocker(
    cluster: &Cluster,
    sagas: &Sagas,
    saga: &SagaHistory,
    step: StepIndex,
) -> Blocker {
    let handler = saga.handler_of(step);
    let mut servers = cluster.services();
    servers.retain(|service| service.serves(&handler));
    let Some(service) = servers.iter().find(|service| !service.is_stopped()) else {
        return match servers.first() {
            Some(stopped) => Blocker::Stopped(stopped.name.clone()),
            None => Blocker::Unserved,
        };
    };

    if let Some(work) = stored_work(service, saga, step).await
        && let Some(blocker) = blocker_in(work, service.name.clone())
    {
        return blocker;
    }
    match saga.child(step, sagas) {
        Some(child) if !child.is_settled() => Blocker::Child {
            kind: child.saga.kind.clone(),
            id: child.saga.id.clone(),
            reason: Box::pin(explain(cluster, sagas, child)).await,
        },
        _ => Blocker::Silent(service.name.clone()),
    }
}

/// What a step's own record says about why the step does not go on.
fn blocker_in(work: Work, service: Name) -> Option<Blocker> {
    let Some(job) = work.job else {
        if work.step.awaits_finish() {
            return Some(Blocker::AwaitsFinish(service));
        }
        return None;
    };

    let phase = job.phase;
    let error = job.error;
    Some(match job.state {
        JobState::Parked(_) => Blocker::Parked {
            service,
            phase,
            error,
        },
        _ if error.is_empty() => Blocker::Running { service, phase },
        _ => Blocker::Failing {
            service,
            phase,
            error,
        },
    })
}

/// The record that this service's store has of the step, if it has one.
pub(super) async fn stored_work(
    service: &SimulatedService,
    saga: &SagaHistory,
    step: StepIndex,
) -> Option<Work> {
    let key = Work::step_key(saga.saga.run, &saga.handler_of(step)).untyped();
    let stored = service.read_record(&key).await?;
    record::decode(&key, &stored.value).ok()
}
