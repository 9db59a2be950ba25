//! Checks Pavane's promises against everything that was published in a run.

use std::collections::{BTreeMap, BTreeSet};

use pavane_protocol::{Decision, Envelope, EventId, Notice, RunId, SagaRef, Signal, StepIndex, StepSet};

use super::Harness;
use super::broker::Broker;
use crate::saga::handler_name;

struct Run {
    saga: SagaRef,
    decision: Option<Decision>,
    succeeded: StepSet,
    answered: StepSet,
    settled: StepSet,
    /// Where in the history each step succeeded, and where it settled.
    places: [BTreeMap<StepIndex, usize>; 2],
    ended: bool,
    parked: Option<String>,
    broken: Vec<String>,
}

impl Run {
    fn new(saga: SagaRef) -> Self {
        let (decision, succeeded, answered, settled, places, ended, parked, broken) = Default::default();
        Self { saga, decision, succeeded, answered, settled, places, ended, parked, broken }
    }

    fn require(&mut self, holds: bool, promise: &str, step: Option<StepIndex>, problem: &str) {
        let step = step.map(|step| format!(", step {}", self.saga.plan.step(step).name)).unwrap_or_default();
        self.broken
            .extend((!holds).then(|| format!("{promise}: {} {:?}{step}: {problem}", self.saga.kind, self.saga.id)));
    }

    /// Each event is here once, so a second signal of a kind is a second decision.
    fn hear(&mut self, signal: Signal, place: usize) {
        let step = signal.step();
        let this = step.map_or(StepSet::EMPTY, StepSet::of);
        self.ended |= signal.end(&self.saga.plan).is_some();
        match signal {
            Signal::Succeeded { .. } | Signal::Rejected { .. } => {
                self.require(!self.answered.covers(this), "P1, P8", step, "it was decided twice");
                self.answered |= this;
                if matches!(signal, Signal::Succeeded { .. }) {
                    self.places[0].extend(step.zip(Some(place)));
                    self.succeeded |= this;
                }
            }
            Signal::Decided { decision, .. } => {
                self.require(self.decision.is_none(), "P2, P8", None, "it has two verdicts");
                self.decision = Some(decision);
            }
            Signal::Completed(_) | Signal::Compensated(_) => {
                self.require(!self.settled.covers(this), "P1, P8", step, "it was settled twice");
                self.settled |= this;
                self.places[1].extend(step.zip(Some(place)));
            }
            _ => {}
        }
    }

    fn conclude(&mut self, history: &[Envelope]) {
        // One service's events may be published out of order, but their ids are in the order of their commits.
        let is_before = |a: usize, b: usize| {
            if history[a].source == history[b].source { history[a].id < history[b].id } else { a < b }
        };
        let [ran, settled] = self.places.clone();
        for (&step, (&ran_at, &settled_at)) in
            ran.iter().filter_map(|(step, ran_at)| Some((step, (ran_at, settled.get(step)?))))
        {
            self.require(is_before(ran_at, settled_at), "P4", Some(step), "it ran after it was settled");
            let mut below = self.saga.plan.children(step).iter().filter(|child| ran.contains_key(child));
            let in_order =
                below.all(|child| settled.get(&child).is_some_and(|&child_at| is_before(child_at, settled_at)));
            self.require(
                in_order || self.decision == Some(Decision::Commit),
                "P3",
                Some(step),
                "it was settled before a step below it",
            );
        }
        let cause = self.parked.clone().map_or("it never settled".into(), |error| format!("it is parked: {error}"));
        self.require(self.ended, "P6", None, &cause);
        match self.decision {
            Some(Decision::Commit) => {
                self.require(self.succeeded == self.saga.plan.all(), "P3", None, "it was committed with a step missing")
            }
            // The first step's settlement is part of the saga's end.
            _ if self.ended => self.require(
                (self.settled | StepSet::of(0)).covers(self.succeeded),
                "P3",
                None,
                "a step that ran was not undone",
            ),
            _ => {}
        }
    }
}

/// Returns how many sagas settled, and the promises that were broken.
pub(super) fn check(harness: &Harness, history: &[Envelope]) -> (usize, Vec<String>) {
    let mut runs = BTreeMap::<RunId, Run>::new();
    for (place, event, saga) in
        history.iter().enumerate().filter_map(|(place, event)| Some((place, event, event.saga.as_ref()?)))
    {
        let run = runs.entry(saga.run).or_insert_with(|| Run::new(saga.clone()));
        match (event.signal(), event.payload.body.parse()) {
            (Ok(Some(signal)), _) => run.hear(signal, place),
            (_, Ok(Notice::Parked(trouble))) => run.parked = Some(trouble.error),
            _ => {}
        }
    }
    let services = Vec::from_iter(harness.cluster.members().iter().flat_map(|member| member.ready().pop()));
    let compensates = |handler: &str| {
        services
            .iter()
            .filter_map(|service| service.shared.registry.handlers.get(handler))
            .any(|found| found.spec.compensate.is_some())
    };
    let (calls, told, mut ids) = (harness.cluster.probe.calls.lock(), harness.told.lock(), BTreeSet::new());
    let told = BTreeMap::from_iter(told.iter().map(|((kind, id), committed)| ((*kind, id.as_str()), *committed)));
    for run in runs.values_mut() {
        run.conclude(history);
        let (saga, is_committed) = (run.saga.clone(), run.decision == Some(Decision::Commit));
        if let Some(&told) = told.get(&(saga.kind.as_str(), saga.id.as_str())) {
            run.require(ids.insert((saga.kind.clone(), saga.id.clone())), "P1, P8", None, "it was started twice");
            run.require(told == is_committed, "P2", None, "its caller was told another verdict");
        }
        for step in saga.plan.all().iter().filter(|_| run.ended && !is_committed).collect::<Vec<_>>() {
            let handler = handler_name(&saga.kind, &saga.plan.step(step).name);
            let calls = calls.get(&(EventId(saga.run.0), handler.clone())).copied().unwrap_or_default();
            let may_have_acted = calls.forward > calls.refused && compensates(&handler);
            run.require(
                !may_have_acted || calls.compensated,
                "P5",
                Some(step),
                "it may have reached the outside, and was not compensated",
            );
        }
    }
    let mut state = harness.cluster.broker.state.lock();
    let stored = state.stream(Broker::EVENTS).into_iter().flat_map(|log| log.messages.values());
    let kept = BTreeSet::from_iter(stored.filter_map(|stored| stored.event().ok()).map(|event| event.id));
    let lost = history
        .iter()
        .filter(|event| !kept.contains(&event.id) && services.iter().any(|service| service.name() == event.source));
    let lost = lost.map(|event| format!("P7: {} of {} was lost, and not put back", event.payload.name, event.source));
    (runs.values().filter(|run| run.ended).count(), lost.chain(runs.into_values().flat_map(|run| run.broken)).collect())
}
