//! What a build handles, as it tells the tracker and `pavane check`.

use std::collections::BTreeMap;

use pavane_protocol::{Contract, EventShape, HandlerInfo, HandlerKind, Json, Manifest, Name};

use super::registry::{Handler, Registry, topic};
use super::spec::Serves;
use crate::model::event::EventInfo;
use crate::model::saga::SagaInfo;

#[derive(Default)]
struct Shapes(BTreeMap<Name, EventShape>);

impl Shapes {
    fn note(&mut self, event: &EventInfo) -> &mut EventShape {
        self.0.entry(topic(event)).or_insert_with(|| {
            let schema = (event.schema)().and_then(|schema| Json::of(&schema).ok());
            EventShape {
                name: topic(event),
                version: event.version,
                schema,
                emitted_by: Vec::new(),
            }
        })
    }
}

impl Registry {
    pub(crate) fn manifest(&self) -> Manifest {
        let (mut shapes, mut plans) = (Shapes::default(), BTreeMap::new());
        let handlers = self
            .handlers
            .values()
            .filter(|handler| !crate::handler::plain::is_built_in(&handler.name));
        let handlers = handlers.map(|handler| {
            let (kind, events) = describe(handler);
            if let Serves::Step { saga, .. } | Serves::Guest(saga, _) = handler.spec.serves {
                plans.insert(saga.kind.into(), saga.plan());
            }
            if let Serves::Step { saga, index, .. } = handler.spec.serves {
                let step = saga.step(index);
                shapes
                    .note(&step.output)
                    .emitted_by
                    .push((handler.name.clone(), false));
                step.rejection.inspect(|event| {
                    shapes
                        .note(event)
                        .emitted_by
                        .push((handler.name.clone(), true))
                });
            }
            let events = events
                .iter()
                .map(|event| shapes.note(event).name.clone())
                .collect();
            // A saga's end comes under two names, and a replay has to offer both.
            let events = if matches!(handler.spec.serves, Serves::Event(_)) {
                handler.filters()
            } else {
                events
            };
            HandlerInfo {
                name: handler.name.clone(),
                kind,
                events,
                contract: contract(handler),
            }
        });
        let handlers = handlers.collect();
        Manifest {
            handlers,
            plans: plans.into_iter().collect(),
            events: shapes.0.into_values().collect(),
        }
    }
}

/// What a handler is, and the events that it cannot do without.
fn describe(handler: &Handler) -> (HandlerKind, Vec<EventInfo>) {
    match handler.spec.serves {
        Serves::Step { saga, index, .. } => (
            HandlerKind::Step {
                saga: saga.kind.into(),
                step: handler.step.clone(),
            },
            saga.step(index).triggers.into(),
        ),
        Serves::Guest(saga, event) => (HandlerKind::Guest(saga.kind.into()), vec![event]),
        Serves::Event(event) if handler.view.is_some() => (HandlerKind::View, vec![event]),
        Serves::Event(event) => (HandlerKind::Reaction, vec![event]),
        Serves::Timer(event) => (HandlerKind::Timer, vec![event]),
    }
}

fn contract(handler: &Handler) -> Option<Contract> {
    let complete = handler.spec.complete.is_some();
    let compensate = handler.spec.compensate.is_some();
    match handler.spec.serves {
        Serves::Step { saga, index, .. } => {
            let is_final = !compensate && handler.child().is_none() && saga.plan().is_final(index);
            Some(Contract {
                complete,
                compensate,
                is_final,
                listens_for: subscriptions(handler, saga),
            })
        }
        Serves::Guest(..) => Some(Contract {
            complete,
            compensate,
            is_final: false,
            listens_for: BTreeMap::new(),
        }),
        Serves::Event(_) | Serves::Timer(_) => None,
    }
}

/// The events of each step that the handler's filters let through.
fn subscriptions(handler: &Handler, saga: &SagaInfo) -> BTreeMap<Name, Vec<Name>> {
    let filters = handler.filters();
    let mut by_step = BTreeMap::<Name, Vec<Name>>::new();
    for (planned, step) in saga.plan().steps().iter().zip(saga.steps) {
        let events = [&step.output].into_iter().chain(&step.rejection).map(topic);
        for event in events.filter(|event| filters.contains(event)) {
            by_step.entry(planned.name.clone()).or_default().push(event);
        }
    }
    by_step
}
