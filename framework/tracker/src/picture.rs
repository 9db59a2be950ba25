//! Puts one saga's plan, events and parked work together, and says in words what each event means.

use std::collections::BTreeMap;

use pavane::Error;
use pavane::tools::protocol::{
    Cause, Decision, Envelope, HandlerKind, Manifest, Name, Notice, Plan, RunId, Signal, StepIndex, Topic, Track,
    causal_order,
};

use crate::{App, Awaited, EventDetail, ParkedItem, SagaDetail, SagaSummary, StepDetail};

/// Enough of a rejection to tell its reason.
const QUOTED_CHARS: usize = 100;

/// The service whose manifest says that it serves a step.
pub fn server<'a>(manifests: &'a BTreeMap<Name, Manifest>, kind: &str, name: &str) -> Option<&'a Name> {
    let serves = |handler: &pavane::tools::protocol::HandlerInfo| matches!(&handler.kind, HandlerKind::Step { saga, step } if saga == kind && step == name);
    manifests.iter().find(|(_, manifest)| manifest.handlers.iter().any(serves)).map(|(service, _)| service)
}

fn notice(event: &Envelope) -> Option<Notice> {
    matches!(event.topic(), Topic::Notice(_)).then(|| event.payload.body.parse().ok())?
}

impl App {
    /// The newest run of the id, unless `run` names another.
    pub async fn picture(&self, kind: &str, id: &str, run: Option<RunId>) -> Result<(Track, SagaDetail), Error> {
        let mut runs = self.runs(kind, id).await?;
        let at = runs.iter().position(|track| run.is_none_or(|run| run == track.saga.run));
        let track = runs.remove(at.ok_or_else(|| Error::NotFound(format!("the tracker knows no {kind} {id:?}")))?);
        let (events, manifests, plan) =
            (causal_order(self.events(&track).await?), self.manifests().await?, &track.saga.plan);

        let name = |step: StepIndex| plan.step(step).name.clone();
        let service =
            |step| track.services.get(&step).or_else(|| server(&manifests, &track.saga.kind, &name(step))).cloned();
        let (mut parked, mut errors, mut children) = (Vec::new(), BTreeMap::new(), Vec::new());
        for event in &events {
            match (notice(event), event.signal()) {
                (Some(Notice::Parked(trouble)), _) => {
                    errors.insert(trouble.step, trouble.error.clone());
                    parked.push(ParkedItem::of(event, trouble));
                }
                (Some(Notice::Failed(trouble)), _) => _ = errors.insert(trouble.step, trouble.error),
                (Some(Notice::Unparked(id)), _) => parked.retain(|item: &ParkedItem| item.id != id),
                (_, Ok(Some(Signal::Waiting { child: Some(child), .. }))) => children.push(child),
                (_, Ok(Some(signal @ (Signal::Succeeded { .. } | Signal::Waiting { .. })))) => {
                    _ = errors.remove(&signal.step())
                }
                _ => {}
            }
        }
        let parent = match id.split_once('.').and_then(|(run, _)| run.parse().ok()) {
            Some(run) => self.run(run).await?.map(|parent| (parent.saga.kind, parent.saga.id)),
            None => None,
        };
        let awaited = |step| {
            let own = plan.step(step).deadline.zip(track.triggered(step)).map(|(limit, triggered)| triggered + limit);
            Awaited {
                step: name(step),
                service: service(step),
                due: own.into_iter().chain(track.saga.deadline).min(),
                error: errors.get(&Some(step)).cloned(),
            }
        };
        let step = |step| StepDetail {
            name: name(step),
            service: service(step),
            state: track.state(step),
            after: plan.step(step).parents.iter().map(name).collect(),
        };
        let detail = SagaDetail {
            steps: plan.all().iter().map(step).collect(),
            waiting_for: track.waiting_for().iter().map(awaited).collect(),
            events: events.into_iter().map(|event| describe(plan, event)).collect(),
            other_runs: runs.iter().map(|other| other.saga.run).collect(),
            trace_id: track.trace_id().map(String::from),
            deadline: track.saga.deadline,
            summary: SagaSummary::of(&track),
            parked,
            parent,
            children,
        };
        Ok((track, detail))
    }
}

fn describe(plan: &Plan, event: Envelope) -> EventDetail {
    let name = |step| &plan.step(step).name;
    let (tone, summary) = match (event.signal().ok().flatten(), notice(&event)) {
        (Some(signal), _) => match signal {
            Signal::Succeeded { step, skipped: true, .. } => ("plain", format!("{} was skipped", name(step))),
            Signal::Succeeded { step, .. } => ("good", format!("{} succeeded", name(step))),
            Signal::Rejected { step, cause: Cause::Rejected(event), .. } => {
                let body = String::from_iter(String::from_utf8_lossy(&event.body.0).chars().take(QUOTED_CHARS));
                ("bad", format!("{}: rejected with {} {body}", name(step), event.name))
            }
            Signal::Rejected { step, cause, .. } => ("bad", format!("{}: {cause}", name(step))),
            Signal::Waiting { step, child: Some((kind, _)) } => {
                ("plain", format!("{} started a {kind} saga", name(step)))
            }
            Signal::Waiting { step, .. } => ("plain", format!("{} is waiting", name(step))),
            Signal::Cancel(cause) => ("bad", format!("An abort was {cause}")),
            Signal::Halt(cause) => ("bad", format!("The pivot was asked to reject: {cause}")),
            Signal::Decided { .. } if signal.end(plan).is_some() => ("good", "Committed, and settled".into()),
            Signal::Decided { decision: Decision::Commit, .. } => ("good", "Committed".into()),
            Signal::Decided { decision: Decision::Abort(cause), .. } => ("undo", format!("Aborted: {cause}")),
            Signal::Completed(step) => ("good", format!("{} completed", name(step))),
            Signal::Compensated(step) => ("undo", format!("{} has nothing left to undo", name(step))),
            Signal::Overdue(steps) => (
                "bad",
                format!(
                    "Overdue, waiting for {}",
                    Vec::from_iter((steps & plan.all()).iter().map(|step| name(step).as_str())).join(", ")
                ),
            ),
            Signal::Ended(Decision::Commit) => ("good", "Settled: every step is complete".into()),
            Signal::Ended(_) => ("undo", "Settled: every step is undone".into()),
        },
        (_, Some(Notice::Failed(it))) => {
            ("bad", format!("{} ({}) failed attempt {}: {}", it.handler, it.phase, it.attempts, it.error))
        }
        (_, Some(Notice::Parked(it))) => ("bad", format!("{} ({}) was parked: {}", it.handler, it.phase, it.error)),
        (_, Some(Notice::Unparked(_))) => ("plain", "Parked work was released".into()),
        (_, Some(Notice::Claimed { handler, holder, since })) => {
            ("plain", format!("{handler} has been running on {holder} since {since}"))
        }
        (_, Some(Notice::Answered { by, why, result: Ok(done), .. })) => {
            ("plain", format!("On the order of {by} ({why}): {done}"))
        }
        (_, Some(Notice::Answered { by, why, result: Err(refusal), .. })) => {
            ("bad", format!("The order of {by} ({why}) was refused: {refusal}"))
        }
        _ => ("plain", format!("Emitted {}", event.payload.name)),
    };
    let Envelope { id, source: service, time, cause, payload, .. } = event;
    EventDetail { id, name: payload.name, service, time, cause, summary, tone: tone.into(), body: payload.body }
}
