//! Puts one saga's plan, events and parked work together.

mod find;
mod wording;

use std::collections::{BTreeMap, BTreeSet};

use pavane::Error;
use pavane::protocol::{
    Envelope, EventId, HandlerFailure, Name, Notice, Phase, Precondition, Signal, StepIndex,
    TrackedSaga, causal_order,
};

pub use self::find::{FoundSaga, find, kinds_with_id};
use crate::api::{Awaited, ParkedItem, SagaDetail, SagaSummary, StepDetail};
use crate::app::App;
use crate::flows::{self, Manifests};
use crate::fold::notice_in;
use crate::tables;

/// All that the tables have on a saga.
pub async fn describe(app: &App, found: &FoundSaga) -> Result<SagaDetail, Error> {
    let track = &found.track;
    let mut db = app.db();
    let events = causal_order(tables::events::of_run(&mut db, &track.saga).await?);
    let history = History::of(track, &events);
    let manifests = tables::manifests::all(&mut db).await?;

    let mut parked = Vec::new();
    for &id in history.parkings.difference(&track.unparked) {
        if let Some(item) = tables::parked::get(&mut db, id).await? {
            parked.push(item);
        }
    }

    let steps = Steps {
        track,
        manifests: &manifests,
        parked: &parked,
        failures: &history.failures,
    };
    let planned = track.saga.plan.all().iter();
    let awaited = track.waiting_for().iter();
    let events = events
        .into_iter()
        .map(|event| wording::describe_event(track, event));
    Ok(SagaDetail {
        summary: SagaSummary::of(track),
        deadline: track.saga.deadline,
        steps: planned.map(|step| steps.detail(step)).collect(),
        waiting_for: awaited.map(|step| steps.awaited(step)).collect(),
        events: events.collect(),
        parked,
        parent: parent_of(app, &track.saga.id).await?,
        children: history.children,
        other_runs: found.other_runs.clone(),
        trace_id: track.trace_id().map(String::from),
    })
}

/// The kind and id of a child saga's parent. A child's id starts with its parent's run and a dot.
async fn parent_of(app: &App, id: &str) -> Result<Option<(Name, Name)>, Error> {
    let Some((start, _)) = id.split_once('.') else {
        return Ok(None);
    };
    let Ok(run) = start.parse() else {
        return Ok(None);
    };
    let parent = tables::runs::get(&mut app.db(), run).await?;
    Ok(parent.map(|parent| (parent.saga.kind, parent.saga.id)))
}

/// What a saga's events tell beyond what its row in the table has.
struct History {
    /// The events that announced parked work, whether or not it has been released.
    parkings: BTreeSet<EventId>,
    /// Each step's last failure, unless it has since succeeded or begun to wait.
    failures: BTreeMap<StepIndex, HandlerFailure>,
    /// The kinds and ids of the child sagas.
    children: Vec<(Name, String)>,
}

impl History {
    /// The events must be in causal order.
    fn of(track: &TrackedSaga, events: &[Envelope]) -> Self {
        let mut history = Self {
            parkings: track.parkings().map(|(id, _)| id).collect(),
            failures: BTreeMap::new(),
            children: Vec::new(),
        };
        for event in events {
            if let Some(notice) = notice_in(event) {
                history.add_notice(event.id, notice);
            } else if let Ok(Some(signal)) = event.signal() {
                history.add_signal(signal);
            }
        }
        history
    }

    fn add_notice(&mut self, event: EventId, notice: Notice) {
        if matches!(notice, Notice::Parked(_)) {
            self.parkings.insert(event);
        }
        if let Notice::Parked(failure) | Notice::Failed(failure) = notice
            && let Some(step) = failure.step
        {
            self.failures.insert(step, failure);
        }
    }

    fn add_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Waiting {
                child: Some(child), ..
            } => self.children.push(child),
            Signal::Succeeded { step, .. } | Signal::Waiting { step, .. } => {
                self.failures.remove(&step);
            }
            _ => {}
        }
    }
}

/// The facts from which each step of one saga is described.
struct Steps<'a> {
    track: &'a TrackedSaga,
    manifests: &'a Manifests,
    parked: &'a [ParkedItem],
    failures: &'a BTreeMap<StepIndex, HandlerFailure>,
}

impl Steps<'_> {
    fn detail(&self, step: StepIndex) -> StepDetail {
        let parents = self.track.saga.plan.step(step).parents;
        StepDetail {
            name: self.name(step),
            service: self.service(step),
            state: self.track.state(step),
            after: parents.iter().map(|parent| self.name(parent)).collect(),
            seen: self.precondition(step),
        }
    }

    fn awaited(&self, step: StepIndex) -> Awaited {
        let mut due = self.track.saga.deadline;
        if let Some(limit) = self.track.saga.plan.step(step).deadline
            && let Some(triggered) = self.track.triggered(step)
        {
            let step_due = triggered + limit;
            due = Some(due.map_or(step_due, |saga_due| saga_due.min(step_due)));
        }

        let error = match self.parked_item(step) {
            Some(item) => Some(&item.error),
            None => self.failures.get(&step).map(|failure| &failure.error),
        };
        Awaited {
            step: self.name(step),
            service: self.service(step),
            due,
            error: error.cloned(),
        }
    }

    fn name(&self, step: StepIndex) -> Name {
        self.track.saga.plan.step(step).name.clone()
    }

    /// The service that has acted for the step in this saga, or else the one that serves it now.
    fn service(&self, step: StepIndex) -> Option<Name> {
        if let Some(service) = self.track.services.get(&step) {
            return Some(service.clone());
        }
        flows::service_of_step(self.manifests, &self.track.saga.kind, &self.name(step)).cloned()
    }

    fn parked_item(&self, step: StepIndex) -> Option<&ParkedItem> {
        let handler = flows::step_handler(&self.track.saga.kind, &self.name(step));
        self.parked.iter().find(|item| item.handler == handler)
    }

    /// What an operator sees of the step. Their command holds only while that stays so.
    fn precondition(&self, step: StepIndex) -> Precondition {
        if let Some(item) = self.parked_item(step) {
            return Precondition::Work {
                phase: item.phase,
                parking: Some(item.id),
            };
        }
        let phase = match (self.track.phase(), self.failures.get(&step)) {
            // Only a failure shows that a step has got as far as its `then`.
            (Phase::Forward, Some(failure)) => failure.phase,
            (phase, _) => phase,
        };
        Precondition::Work {
            phase,
            parking: None,
        }
    }
}
