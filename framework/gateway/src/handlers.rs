//! The gateway's handlers: one for each step that it serves, and one for each guest.

use std::sync::Arc;

use pavane::dynamic::{
    Answer, HandlerDefinition, Method, Registry, SagaDefinition, Serves, StepDefinition,
};
use pavane::protocol::{Name, StepIndex};
use pavane::{Handlers, Payload, Phase};
use reqwest::Url;

use crate::calls::{Caller, Target};
use crate::file::{Guest, Participant, Saga};
use crate::reply::derived_event;

/// The participants of a gateway's file, as the handlers of a service.
pub struct Participants {
    pub sagas: Arc<[Saga]>,
    pub caller: Arc<Caller>,
}

impl Handlers for Participants {
    fn register(self: Arc<Self>, registry: &mut Registry) {
        for saga in self.sagas.iter() {
            for (index, participant) in &saga.steps {
                registry.add(step_handler(
                    &self.caller,
                    &saga.definition,
                    *index,
                    participant,
                ));
            }
            for guest in &saga.guests {
                registry.add(guest_handler(&self.caller, &saga.definition, guest));
            }
        }
    }
}

fn step_handler(
    caller: &Arc<Caller>,
    saga: &SagaDefinition,
    index: StepIndex,
    participant: &Participant,
) -> HandlerDefinition {
    let step = saga.step(index);
    let events = step.triggers.iter().chain([&step.output]);
    let methods = Methods {
        caller,
        kind: saga.kind(),
        name: &saga.plan().step(index).name,
        reads: events.map(|event| event.name.clone()).collect(),
    };

    let forward = match &participant.forward {
        Some(url) => methods.calling(url, Phase::Forward, Some(step)),
        None => {
            let step = step.clone();
            Method::plain(methods.reads.clone(), move |_cx, events| {
                Ok(echo(&step, events))
            })
        }
    };
    let serves = Serves::Step {
        saga: saga.clone(),
        index,
        may_wait: true,
    };
    methods.handler(serves, forward, participant)
}

fn guest_handler(caller: &Arc<Caller>, saga: &SagaDefinition, guest: &Guest) -> HandlerDefinition {
    let methods = Methods {
        caller,
        kind: saga.kind(),
        name: &guest.name,
        reads: vec![guest.event.name.clone()],
    };

    // A guest has already done its part when it joins.
    let forward = Method::plain(methods.reads.clone(), |_cx, _events| Ok(Answer::Done));
    let serves = Serves::Guest(saga.clone(), guest.event.clone());
    let mut handler = methods.handler(serves, forward, &guest.participant);
    handler.name = Some(guest.name.as_str().into());
    handler
}

/// The answer of a step that has no URL: it succeeds with the body of its first trigger.
fn echo(step: &StepDefinition, events: &[Payload]) -> Answer {
    let first_trigger = &step.triggers[0].name;
    match events.iter().find(|event| event.name == first_trigger) {
        Some(trigger) => {
            Answer::Succeeded(derived_event(&step.output, trigger.body.clone(), events))
        }
        None => Answer::Done,
    }
}

/// Makes the methods of one step or guest.
struct Methods<'a> {
    caller: &'a Arc<Caller>,
    kind: &'a str,
    name: &'a str,
    /// The names of the events that each call holds.
    reads: Vec<Name>,
}

impl Methods<'_> {
    fn handler(
        &self,
        serves: Serves,
        forward: Method,
        participant: &Participant,
    ) -> HandlerDefinition {
        let mut handler = HandlerDefinition::new(serves, forward);
        handler.policy = participant.policy;
        if let Some(url) = &participant.complete {
            handler.complete = Some(self.calling(url, Phase::Complete, None));
        }
        if let Some(url) = &participant.compensate {
            handler.compensate = Some(self.calling(url, Phase::Compensate, None));
        }
        handler
    }

    /// A method that calls `url`. `step` is set for a step's forward call.
    fn calling(&self, url: &Url, phase: Phase, step: Option<&StepDefinition>) -> Method {
        let caller = self.caller.clone();
        let target = Arc::new(Target {
            url: url.clone(),
            kind: self.kind.into(),
            name: self.name.into(),
            phase,
            step: step.cloned(),
        });
        Method::outside(self.reads.clone(), move |cx, events| {
            let caller = caller.clone();
            let target = target.clone();
            Box::pin(async move { caller.call(&target, cx, events).await })
        })
    }
}
