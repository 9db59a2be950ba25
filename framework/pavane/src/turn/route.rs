//! Finds the records that an event concerns. It reads none of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use pavane_protocol::{
    Envelope, Json, Name, Participant, Payload, RawVerdict, Role, RunId, SagaRef, Signal,
    Timestamp, Topic,
};

use super::agenda::{Agenda, OperatorRequest, OwnerMessage, ParticipantMessage, Task};
use super::input::{Delivery, NewDeadLetter};
use crate::bus::Message;
use crate::definition::ServiceDefinition;
use crate::handler::definition::Serves;
use crate::handler::registered::Handler;
use crate::handler::subscriptions::topic_of;
use crate::model::saga::Announcement;
use crate::record::{DeadLetter, SagaRecord, Work, WorkKey, built_in};

pub(super) struct Router<'t> {
    service: &'t ServiceDefinition,
    /// The time from which each handler takes events, for every handler that the service has had.
    first_seen: Arc<BTreeMap<Name, Timestamp>>,
}

impl<'t> Router<'t> {
    pub fn new(service: &'t ServiceDefinition, first_seen: Arc<BTreeMap<Name, Timestamp>>) -> Self {
        Self {
            service,
            first_seen,
        }
    }

    /// Adds a task for each record that the event concerns, or a dead letter if it cannot be read.
    pub fn route(&self, delivery: &Delivery, agenda: &mut Agenda) {
        if let Err(error) = self.try_route(delivery, agenda) {
            let event = &delivery.event;
            let message = Message::of(&self.service.config.namespace, event);
            let letter = DeadLetter::unreadable(&message, event.time);
            let letter = NewDeadLetter::new(event.id, letter, error.to_string());
            agenda.push(Task::DeadLetter(letter));
        }
    }

    fn try_route(
        &self,
        delivery: &Delivery,
        agenda: &mut Agenda,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let event = &delivery.event;
        let body = &event.payload.body;
        match event.topic() {
            Topic::OperatorCommand(service)
                if service == self.service.name && delivery.only_handler.is_none() =>
            {
                agenda.push(Task::Operator(OperatorRequest {
                    inbox: Work::inbox_key(event.id, built_in::OPERATOR_COMMAND),
                    event: event.clone(),
                    command: Ok(body.parse()?),
                }));
            }
            Topic::Saga {
                kind,
                signal: Topic::FORGOTTEN,
            } => {
                let runs: Vec<RunId> = body.parse()?;
                self.route_forgotten(kind, &runs, agenda);
            }
            Topic::Verdict(_) => self.route_reminder(delivery, body.parse()?, agenda),
            _ => {
                let signal = event.signal()?;
                self.route_to_guests(delivery, agenda);
                self.route_to_reactions(delivery, signal.as_ref(), agenda);
                if let Some(signal) = signal {
                    self.route_signal(delivery, signal, agenda);
                }
            }
        }
        Ok(())
    }

    /// Tells this service's steps and guests that the owner has forgotten these runs.
    pub fn route_forgotten(&self, kind: &str, runs: &[RunId], agenda: &mut Agenda) {
        for handler in self.participants(kind) {
            for &run in runs {
                let key = Work::step_key(run, &handler.name);
                agenda.push(Task::Participant(key, ParticipantMessage::RunForgotten));
            }
        }
    }

    fn route_to_guests(&self, delivery: &Delivery, agenda: &mut Agenda) {
        let event = &delivery.event;
        let Some(saga) = &event.saga else {
            return;
        };
        for handler in self.participants(&saga.kind) {
            if let Serves::Guest(_, wanted) = &handler.spec.serves
                && wanted.name == event.payload.name
            {
                let key = Work::step_key(saga.run, &handler.name);
                self.trigger(key, handler, delivery, agenda);
            }
        }
    }

    fn route_to_reactions(
        &self,
        delivery: &Delivery,
        signal: Option<&Signal>,
        agenda: &mut Agenda,
    ) {
        let reactions = &self.service.registry.reactions;
        if reactions.is_empty() {
            return;
        }
        let event = &delivery.event;
        for reading in readings(event, signal) {
            let Some(handlers) = reactions.get(&reading.topic) else {
                continue;
            };
            let mut delivery = delivery.clone();
            // Only a verdict is read under another name, and so needs an envelope of its own.
            if reading.payload.name != event.payload.name {
                Arc::make_mut(&mut delivery.event).payload = reading.payload;
            }
            for handler in handlers {
                let key = Work::inbox_key(event.id, &handler.name);
                self.trigger(key, handler, &delivery, agenda);
            }
        }
    }

    fn trigger(
        &self,
        key: WorkKey,
        handler: &Arc<Handler>,
        delivery: &Delivery,
        agenda: &mut Agenda,
    ) {
        let takes_event = match &delivery.only_handler {
            Some(only) => *only == handler.name,
            // A handler that is added to a running service starts with the events from then on.
            None => {
                let first_seen = self.first_seen.get(&handler.name);
                first_seen.copied().unwrap_or_default() <= delivery.event.time
            }
        };
        if takes_event {
            let message = ParticipantMessage::Trigger(handler.clone(), delivery.clone());
            agenda.push(Task::Participant(key, message));
        }
    }

    /// Routes a verdict that is published again. It goes to guests and to the steps that are not
    /// settled. No reaction gets it, since that would take it for a second verdict.
    pub fn route_reminder(&self, delivery: &Delivery, verdict: Signal, agenda: &mut Agenda) {
        let (Some(saga), Signal::Verdict { settled, .. }) = (&delivery.event.saga, &verdict) else {
            return;
        };
        self.route_to_removed_handlers(saga, &verdict, agenda);
        for handler in self.participants(&saga.kind) {
            let Some(role) = handler.role(Some(saga), None) else {
                continue;
            };
            let is_settled = role.index().is_some_and(|index| settled.contains(index));
            if !is_settled && delivery.is_for(&handler.name) {
                agenda.push(signal_task(saga, handler, delivery, &verdict));
            }
        }
    }

    /// Routes a signal by the plan that its event carries, so a saga keeps its plan through a
    /// deploy.
    pub fn route_signal(&self, delivery: &Delivery, signal: Signal, agenda: &mut Agenda) {
        let Some(saga) = &delivery.event.saga else {
            return;
        };
        for handler in self.participants(&saga.kind) {
            if let Some(role) = handler.role(Some(saga), None)
                && concerns_participant(&signal, &role)
                && delivery.is_for(&handler.name)
            {
                agenda.push(signal_task(saga, handler, delivery, &signal));
            }
        }
        if let Signal::Verdict { .. } = signal {
            self.route_to_removed_handlers(saga, &signal, agenda);
        }

        let owned = &self.service.registry.owned;
        if concerns_owner(&signal, saga) && owned.contains_key(saga.kind.as_str()) {
            let key = SagaRecord::key(&saga.kind, &saga.id);
            let message = OwnerMessage::Signal(delivery.event.clone(), signal);
            agenda.push(Task::Owner(key, message));
        }
    }

    /// A step or guest that this build lacks may have run under another build, and owe something.
    fn route_to_removed_handlers(&self, saga: &SagaRef, verdict: &Signal, agenda: &mut Agenda) {
        for name in self.first_seen.keys() {
            // A step is called `kind.Step`, and a guest `kind:name`.
            let is_of_this_saga = name
                .strip_prefix(saga.kind.as_str())
                .is_some_and(|rest| rest.starts_with(['.', ':']));
            if is_of_this_saga && !self.service.registry.handlers.contains_key(name) {
                let message = ParticipantMessage::VerdictWithoutHandler(verdict.clone());
                agenda.push(Task::Participant(Work::step_key(saga.run, name), message));
            }
        }
    }

    fn participants(&self, kind: &str) -> &'t [Arc<Handler>] {
        self.service.registry.participants_of(kind)
    }
}

fn signal_task(
    saga: &SagaRef,
    handler: &Arc<Handler>,
    delivery: &Delivery,
    signal: &Signal,
) -> Task {
    let key = Work::step_key(saga.run, &handler.name);
    let message = ParticipantMessage::Signal(handler.clone(), delivery.clone(), signal.clone());
    Task::Participant(key, message)
}

/// Whether the signal can mean anything to a step or guest in this role. If not, its record need
/// not be loaded.
fn concerns_participant(signal: &Signal, role: &Role) -> bool {
    // A commit excuses the steps that have no completion. An abort excuses nobody, because a step
    // may yet get a `finish`, or a trigger that is read again.
    if let Signal::Verdict {
        verdict: RawVerdict::Commit,
        settled,
    } = signal
        && role.index().is_some_and(|index| settled.contains(index))
    {
        return false;
    }
    let mut fresh = Participant::default();
    fresh.receive(role, signal);
    fresh != Participant::default()
}

fn concerns_owner(signal: &Signal, saga: &SagaRef) -> bool {
    match signal {
        Signal::Succeeded { step, .. } => saga.plan.watched_by_owner().contains(*step),
        Signal::Waiting {
            has_pivot_begun, ..
        } => *has_pivot_begun,
        Signal::Rejected { .. }
        | Signal::Cancel(_)
        | Signal::Completed(_)
        | Signal::Compensated(_) => true,
        Signal::CancelPivot(_)
        | Signal::Verdict { .. }
        | Signal::Overdue(_)
        | Signal::Settled(_) => false,
    }
}

/// An event as reactions and views take it.
pub(super) struct Reading {
    /// The filter under which its handlers are registered.
    pub topic: Name,
    pub payload: Payload,
}

/// Most events have one reading, which is the event itself. A verdict is read as `Committed` or
/// `Aborted`, and a saga's settlement as `Settled`. One event may be both.
pub(super) fn readings(event: &Envelope, signal: Option<&Signal>) -> Vec<Reading> {
    let (Some(saga), Some(signal @ (Signal::Verdict { verdict, .. } | Signal::Settled(verdict)))) =
        (&event.saga, signal)
    else {
        return vec![Reading {
            topic: topic_of(&event.payload.name),
            payload: event.payload.clone(),
        }];
    };

    let announcement = Announcement {
        id: saga.id.to_string(),
        decision: verdict.clone(),
    };
    let body = Json::of(&announcement).unwrap_or_default();
    let reading = |signal| Reading {
        topic: Topic::Saga {
            kind: &saga.kind,
            signal,
        }
        .filter(),
        payload: Payload::new(signal, body.clone()),
    };

    let mut readings = Vec::new();
    if let Signal::Verdict { .. } = signal {
        readings.push(reading(signal.name()));
    }
    if signal.settled_verdict(&saga.plan).is_some() {
        readings.push(reading(Signal::SETTLED));
    }
    readings
}
