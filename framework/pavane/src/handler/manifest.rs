//! The manifest: what a build handles, as it tells the tracker and `pavane check`.

use std::collections::BTreeMap;

use pavane_events::dynamic::{EventDefinition, SagaDefinition};
use pavane_protocol::{Contract, EventShape, HandlerInfo, HandlerKind, Json, Manifest, Name};

use super::definition::Serves;
use super::plain::is_built_in;
use super::registered::Handler;
use super::registry::Registry;

impl Registry {
    pub(crate) fn manifest(&self) -> Manifest {
        let mut handlers = Vec::new();
        let mut plans = BTreeMap::new();
        let mut shapes = Shapes::default();
        for handler in self.handlers.values() {
            if is_built_in(&handler.name) {
                continue;
            }
            if let Serves::Step { saga, .. } | Serves::Guest(saga, _) = &handler.spec.serves {
                plans.insert(saga.kind().into(), saga.plan().clone());
            }
            shapes.add_events_of(handler);
            handlers.push(describe(handler));
        }

        Manifest {
            handlers,
            plans: plans.into_iter().collect(),
            events: shapes.0.into_values().collect(),
        }
    }
}

/// The events that a build emits or takes, by their filters.
#[derive(Default)]
struct Shapes(BTreeMap<Name, EventShape>);

impl Shapes {
    fn add_events_of(&mut self, handler: &Handler) {
        if let Some(step) = handler.step_definition() {
            let output = self.add(&step.output);
            output.emitted_by.push((handler.name.clone(), false));
            if let Some(rejection) = &step.rejection {
                let rejection = self.add(rejection);
                rejection.emitted_by.push((handler.name.clone(), true));
            }
        }
        for event in triggers(handler) {
            self.add(event);
        }
    }

    fn add(&mut self, event: &EventDefinition) -> &mut EventShape {
        let name = event.topic().filter();
        self.0.entry(name.clone()).or_insert_with(|| EventShape {
            name,
            version: event.version,
            schema: event.schema().and_then(|schema| Json::of(&schema).ok()),
            emitted_by: Vec::new(),
        })
    }
}

/// The events that make a handler run.
fn triggers(handler: &Handler) -> &[EventDefinition] {
    match &handler.spec.serves {
        Serves::Step { saga, index, .. } => &saga.step(*index).triggers,
        Serves::Guest(_, event) | Serves::Event(event) | Serves::Timer(event) => {
            std::slice::from_ref(event)
        }
    }
}

fn describe(handler: &Handler) -> HandlerInfo {
    let kind = match &handler.spec.serves {
        Serves::Step { saga, .. } => HandlerKind::Step {
            saga: saga.kind().into(),
            step: handler.step.clone(),
        },
        Serves::Guest(saga, _) => HandlerKind::Guest(saga.kind().into()),
        Serves::Event(_) if handler.view.is_some() => HandlerKind::View,
        Serves::Event(_) => HandlerKind::Reaction,
        Serves::Timer(_) => HandlerKind::Timer,
    };
    let events = match &handler.spec.serves {
        // That a saga is settled is said under two names, and a replay has to offer both.
        Serves::Event(_) => handler.filters(),
        _ => triggers(handler)
            .iter()
            .map(|event| event.topic().filter())
            .collect(),
    };
    HandlerInfo {
        name: handler.name.clone(),
        kind,
        events,
        contract: contract(handler),
    }
}

/// What a step or guest promises, which `pavane check` compares between builds.
fn contract(handler: &Handler) -> Option<Contract> {
    let listens_for = match &handler.spec.serves {
        Serves::Step { saga, .. } => subscribed_events(handler, saga),
        Serves::Guest(..) => BTreeMap::new(),
        Serves::Event(_) | Serves::Timer(_) => return None,
    };
    Some(Contract {
        complete: handler.spec.complete.is_some(),
        compensate: handler.spec.compensate.is_some(),
        is_final: handler.relies_on_being_final(),
        listens_for,
    })
}

/// For each step of the saga, those of its events that the handler's filters let through.
fn subscribed_events(handler: &Handler, saga: &SagaDefinition) -> BTreeMap<Name, Vec<Name>> {
    let filters = handler.filters();
    let mut by_step = BTreeMap::<Name, Vec<Name>>::new();
    for (planned, step) in saga.plan().steps().iter().zip(saga.steps()) {
        for event in std::iter::once(&step.output).chain(&step.rejection) {
            let filter = event.topic().filter();
            if filters.contains(&filter) {
                by_step
                    .entry(planned.name.clone())
                    .or_default()
                    .push(filter);
            }
        }
    }
    by_step
}
