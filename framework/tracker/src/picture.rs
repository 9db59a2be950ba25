//! Puts one saga's plan, events and parked work together, and says in words what each event means.

use std::collections::{BTreeMap, BTreeSet};

use pavane::Error;
use pavane::protocol::{
    ActionTaken, Cause, Envelope, HandlerKind, Manifest, Name, Notice, Phase, Precondition,
    RawVerdict, RunId, Signal, StepIndex, Topic, TrackedSaga, causal_order,
};

use crate::fold::minted_at;
use crate::{App, Awaited, EventDetail, SagaDetail, SagaSummary, StepDetail};

/// Enough of a rejection to tell its reason.
const QUOTED_CHARS: usize = 100;

/// The service whose manifest says that it serves a step.
pub fn server<'a>(
    manifests: &'a BTreeMap<Name, Manifest>,
    kind: &str,
    name: &str,
) -> Option<&'a Name> {
    let serves = |handler: &pavane::protocol::HandlerInfo| matches!(&handler.kind, HandlerKind::Step { saga, step } if saga == kind && step == name);
    manifests
        .iter()
        .find(|(_, manifest)| manifest.handlers.iter().any(serves))
        .map(|(service, _)| service)
}

fn notice(event: &Envelope) -> Option<Notice> {
    matches!(event.topic(), Topic::Notice(_)).then(|| event.payload.body.parse().ok())?
}

impl App {
    /// The newest run of the id, unless `run` names another.
    pub async fn picture(
        &self,
        kind: &str,
        id: &str,
        run: Option<RunId>,
    ) -> Result<(TrackedSaga, SagaDetail), Error> {
        let is_wanted = |track: &TrackedSaga| run.is_none_or(|run| run == track.saga.run);
        let mut runs = self.runs(kind, id).await?;
        let known = runs.iter().find(|track| is_wanted(track));
        let mut problem = None;
        if known.is_none_or(|track| track.settled_at.is_none()) {
            // The first event that the tracker saw may be a late one, so it is the run's id that tells its age.
            let started = known.map(|track| minted_at(track.saga.run.0));
            problem = self.backfill_saga(kind, id, started).await?;
            runs = self.runs(kind, id).await?;
        }
        let Some(at) = runs.iter().position(is_wanted) else {
            let problem = problem
                .map(|problem| format!(", and {problem}"))
                .unwrap_or_default();
            return Err(Error::NotFound(format!(
                "the tracker knows no {kind} {id:?}{problem}"
            )));
        };
        let track = runs.remove(at);
        let (events, manifests, plan) = (
            causal_order(self.events(&track).await?),
            self.manifests().await?,
            &track.saga.plan,
        );

        let name = |step: StepIndex| plan.step(step).name.clone();
        let service = |step| {
            track
                .services
                .get(&step)
                .or_else(|| server(&manifests, &track.saga.kind, &name(step)))
                .cloned()
        };
        let mut parkings = BTreeSet::from_iter(track.parkings().map(|(id, _)| id));
        let mut failures = BTreeMap::new();
        let mut children = Vec::new();
        for event in &events {
            match (notice(event), event.signal()) {
                (Some(Notice::Parked(trouble)), _) => {
                    parkings.insert(event.id);
                    failures.insert(trouble.step, trouble);
                }
                (Some(Notice::Failed(trouble)), _) => _ = failures.insert(trouble.step, trouble),
                (
                    _,
                    Ok(Some(Signal::Waiting {
                        child: Some(child), ..
                    })),
                ) => children.push(child),
                (_, Ok(Some(signal @ (Signal::Succeeded { .. } | Signal::Waiting { .. })))) => {
                    _ = failures.remove(&signal.step())
                }
                _ => {}
            }
        }
        let mut parked = Vec::new();
        for id in parkings.difference(&track.unparked) {
            parked.extend(self.parked_item(*id).await?);
        }
        let parent = match id.split_once('.').and_then(|(run, _)| run.parse().ok()) {
            Some(run) => self
                .run(run)
                .await?
                .map(|parent| (parent.saga.kind, parent.saga.id)),
            None => None,
        };
        let parking = |step| {
            let handler = format!("{}.{}", track.saga.kind, name(step));
            parked.iter().find(|item| item.handler == handler)
        };
        let awaited = |step| {
            let own = plan
                .step(step)
                .deadline
                .zip(track.triggered(step))
                .map(|(limit, triggered)| triggered + limit);
            let failure = failures.get(&Some(step)).map(|failure| &failure.error);
            Awaited {
                step: name(step),
                service: service(step),
                due: own.into_iter().chain(track.saga.deadline).min(),
                error: parking(step).map(|item| &item.error).or(failure).cloned(),
            }
        };
        let seen = |step| match (parking(step), failures.get(&Some(step)), track.phase()) {
            (Some(item), ..) => Precondition::Work {
                phase: item.phase,
                parking: Some(item.id),
            },
            // Only a failure shows that a step has got as far as its `then`.
            (None, Some(failure), Phase::Forward) => Precondition::Work {
                phase: failure.phase,
                parking: None,
            },
            (None, _, phase) => Precondition::Work {
                phase,
                parking: None,
            },
        };
        let step = |step| StepDetail {
            name: name(step),
            service: service(step),
            state: track.state(step),
            after: plan.step(step).parents.iter().map(name).collect(),
            seen: seen(step),
        };
        let detail = SagaDetail {
            steps: plan.all().iter().map(step).collect(),
            waiting_for: track.waiting_for().iter().map(awaited).collect(),
            events: events
                .into_iter()
                .map(|event| describe(&track, event))
                .collect(),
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

fn describe(track: &TrackedSaga, event: Envelope) -> EventDetail {
    let plan = &track.saga.plan;
    let name = |step| &plan.step(step).name;
    let (tone, summary) = match (event.signal().ok().flatten(), notice(&event)) {
        (Some(signal), _) => match signal {
            Signal::Succeeded {
                step,
                skipped: true,
                ..
            } => ("plain", format!("{} was skipped", name(step))),
            Signal::Succeeded { step, .. } => ("good", format!("{} succeeded", name(step))),
            Signal::Rejected {
                step,
                cause: Cause::Rejected(event),
                ..
            } => {
                let body = String::from_iter(
                    String::from_utf8_lossy(&event.body.0)
                        .chars()
                        .take(QUOTED_CHARS),
                );
                (
                    "bad",
                    format!("{}: rejected with {} {body}", name(step), event.name),
                )
            }
            Signal::Rejected { step, cause, .. } => ("bad", format!("{}: {cause}", name(step))),
            Signal::Waiting {
                step,
                child: Some((kind, _)),
                ..
            } => ("plain", format!("{} started a {kind} saga", name(step))),
            Signal::Waiting { step, .. } => ("plain", format!("{} is waiting", name(step))),
            Signal::Cancel(cause) => ("bad", format!("An abort was {cause}")),
            Signal::CancelPivot(cause) => {
                ("bad", format!("The pivot was asked to reject: {cause}"))
            }
            Signal::Verdict { .. } if signal.settled_verdict(plan).is_some() => {
                ("good", "Committed, and settled".into())
            }
            Signal::Verdict {
                verdict: RawVerdict::Commit,
                ..
            } => ("good", "Committed".into()),
            Signal::Verdict {
                verdict: RawVerdict::Abort(cause),
                ..
            } => ("undo", format!("Aborted: {cause}")),
            Signal::Completed(step) if track.discarded.contains(step) => (
                "bad",
                format!(
                    "{} was not completed: its completion was discarded",
                    name(step)
                ),
            ),
            Signal::Compensated(step) if track.discarded.contains(step) => (
                "bad",
                format!(
                    "{} was not undone: its compensation was discarded",
                    name(step)
                ),
            ),
            Signal::Settled(_) if let Some(shortfall) = SagaSummary::of(track).shortfall() => {
                ("bad", format!("Settled, but {shortfall}"))
            }
            Signal::Completed(step) => ("good", format!("{} completed", name(step))),
            Signal::Compensated(step) => {
                ("undo", format!("{} has nothing left to undo", name(step)))
            }
            Signal::Overdue(steps) => (
                "bad",
                format!(
                    "Overdue, waiting for {}",
                    Vec::from_iter((steps & plan.all()).iter().map(|step| name(step).as_str()))
                        .join(", ")
                ),
            ),
            Signal::Settled(RawVerdict::Commit) => {
                ("good", "Settled: every step is complete".into())
            }
            Signal::Settled(_) => ("undo", "Settled: every step is undone".into()),
        },
        (_, Some(Notice::Failed(it))) => (
            "bad",
            format!(
                "{} ({}) failed attempt {}: {}",
                it.handler, it.phase, it.attempts, it.error
            ),
        ),
        (_, Some(Notice::Parked(it))) => (
            "bad",
            format!("{} ({}) was parked: {}", it.handler, it.phase, it.error),
        ),
        (_, Some(Notice::Unparked(_))) => ("plain", "Parked work was released".into()),
        (
            _,
            Some(Notice::Claimed {
                handler,
                holder,
                since,
            }),
        ) => (
            "plain",
            format!("{handler} has been running on {holder} since {since}"),
        ),
        (
            _,
            Some(Notice::CommandAnswered {
                by,
                why,
                result: Ok(done),
                intervention,
                ..
            }),
        ) => {
            let is_discard = intervention
                .as_ref()
                .is_some_and(|it| it.action == ActionTaken::Discarded);
            let work = intervention
                .map(|it| format!("for {}, ", it.handler))
                .unwrap_or_default();
            (
                if is_discard { "bad" } else { "plain" },
                format!("On the order of {by} ({why}): {work}{done}"),
            )
        }
        (
            _,
            Some(Notice::CommandAnswered {
                by,
                why,
                result: Err(refusal),
                ..
            }),
        ) => (
            "bad",
            format!("The order of {by} ({why}) was refused: {refusal}"),
        ),
        _ => ("plain", format!("Emitted {}", event.payload.name)),
    };
    let Envelope {
        id,
        source: service,
        time,
        cause,
        payload,
        ..
    } = event;
    EventDetail {
        id,
        name: payload.name,
        service,
        time,
        cause,
        summary,
        tone: tone.into(),
        body: payload.body,
    }
}
