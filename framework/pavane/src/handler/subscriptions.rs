//! Which events a handler and a service need. The consumer's filters and the manifest both come
//! from here.

use std::collections::BTreeSet;

use pavane_events::dynamic::{EventDefinition, SagaDefinition};
use pavane_protocol::{Name, Signal, StepIndex, StepSet, Topic};

use super::definition::Serves;
use super::registered::Handler;
use super::registry::Registry;

impl Registry {
    /// The filters of the service's durable consumer. Views read the stream by themselves.
    pub(crate) fn filters(&self, service: &str) -> BTreeSet<Name> {
        let mut filters = BTreeSet::from([Topic::OperatorCommand(service).filter()]);
        for handler in self.handlers_outside_views() {
            filters.extend(handler.filters());
        }
        filters
    }
}

impl Handler {
    /// The filters of the events that the handler needs, from whichever source.
    pub fn filters(&self) -> Vec<Name> {
        match &self.spec.serves {
            Serves::Timer(_) => Vec::new(),
            Serves::Event(event) => reaction_filters(event),
            Serves::Guest(saga, event) => guest_filters(saga, event),
            Serves::Step { saga, index: 0, .. } => owner_filters(saga),
            Serves::Step { saga, index, .. } => self.later_step_filters(saga, *index),
        }
    }

    fn later_step_filters(&self, saga: &SagaDefinition, index: StepIndex) -> Vec<Name> {
        let planned = saga.plan().step(index);
        let mut signals = vec![Signal::ABORTED, Signal::COMPENSATED, Topic::FORGOTTEN];
        if self.spec.complete.is_some() || self.spec.then.is_some() {
            signals.push(Signal::COMMITTED);
        }
        if planned.pivot {
            signals.push(Signal::CANCEL_PIVOT);
        }

        let mut filters = outputs_of(saga, planned.parents);
        filters.extend(signal_filters(saga.kind(), &signals));
        filters.push(Topic::Verdict(saga.kind()).filter());
        filters
    }
}

fn reaction_filters(event: &EventDefinition) -> Vec<Name> {
    match event.topic() {
        // A commit that leaves no step anything to do also says that the saga is settled.
        Topic::Saga {
            kind,
            signal: Signal::SETTLED,
        } => signal_filters(kind, &[Signal::COMMITTED, Signal::SETTLED]),
        topic => vec![topic.filter()],
    }
}

fn guest_filters(saga: &SagaDefinition, event: &EventDefinition) -> Vec<Name> {
    let signals = [Signal::COMMITTED, Signal::ABORTED, Topic::FORGOTTEN];
    let mut filters = vec![event.name.clone(), Topic::Verdict(saga.kind()).filter()];
    filters.extend(signal_filters(saga.kind(), &signals));
    filters
}

/// The service of the first step owns the saga. The owner and the first step share a store and
/// tell each other directly, so the owner subscribes only to what the later steps say.
fn owner_filters(saga: &SagaDefinition) -> Vec<Name> {
    let plan = saga.plan();
    let mut signals = vec![
        Signal::REJECTED,
        Signal::CANCEL,
        Signal::COMPLETED,
        Signal::COMPENSATED,
    ];
    if plan.pivot().is_some_and(|pivot| pivot > 0) {
        signals.push(Signal::WAITING);
    }

    let mut filters = outputs_of(saga, plan.watched_by_owner() - StepSet::of(0));
    for step in &saga.steps()[1..] {
        if let Some(rejection) = &step.rejection {
            filters.push(rejection.name.clone());
        }
    }
    filters.extend(signal_filters(saga.kind(), &signals));
    filters
}

fn outputs_of(saga: &SagaDefinition, steps: StepSet) -> Vec<Name> {
    steps
        .iter()
        .map(|step| saga.step(step).output.name.clone())
        .collect()
}

fn signal_filters(kind: &str, signals: &[&str]) -> Vec<Name> {
    signals
        .iter()
        .map(|signal| Topic::Saga { kind, signal }.filter())
        .collect()
}

/// The filter that a received event's name falls under.
pub(crate) fn topic_of(name: &str) -> Name {
    Topic::of(name).filter()
}
