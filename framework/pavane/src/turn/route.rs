//! Finds the records that an event concerns.

use std::sync::Arc;

use pavane_protocol::{
    Envelope, Json, Name, OperatorCommand, Participant, Payload, RawVerdict, Role, RunId, SagaRef,
    Signal, Topic,
};

use super::Turn;
use super::input::{Act, Arrival, Held, Manner};
use crate::bus::Message;
use crate::handler::definition::Serves;
use crate::handler::plain;
use crate::handler::registry::Handler;
use crate::handler::subscriptions::topic_of;
use crate::model::saga::Announcement;
use crate::record::key::Key;

impl Turn<'_> {
    pub(super) fn route(&mut self, arrival: &Arrival) {
        let event = &arrival.event;
        let routed = match event.topic() {
            Topic::OperatorCommand(service)
                if service == self.shared.service.name && arrival.only.is_none() =>
            {
                let act = |order: OperatorCommand| Act::OperatorCommand(event.clone(), order);
                event
                    .payload
                    .body
                    .parse()
                    .map(|order| self.task(Key::inbox(event.id, plain::ORDER), act(order)))
                    .map_err(|error| error.to_string())
            }
            Topic::Saga {
                kind,
                signal: Topic::FORGOTTEN,
            } => event
                .payload
                .body
                .parse()
                .map(|runs: Vec<RunId>| self.route_forgotten(kind, &runs))
                .map_err(|error| error.to_string()),
            Topic::Verdict(_) => event
                .payload
                .body
                .parse()
                .map(|verdict| self.route_reminder(arrival, verdict))
                .map_err(|error| error.to_string()),
            _ => event
                .signal()
                .map(|signal| self.route_event(arrival, signal))
                .map_err(|error| error.to_string()),
        };
        if let Err(error) = routed {
            let message = Message::of(&self.shared.service.config.namespace, event);
            self.task(
                Key::inbox(event.id, plain::HELD),
                Act::Hold(Held::unreadable(&message, event.time), error),
            );
        }
    }

    pub(super) fn route_forgotten(&mut self, kind: &str, runs: &[RunId]) {
        for handler in self
            .shared
            .service
            .registry
            .participants
            .get(kind)
            .into_iter()
            .flatten()
        {
            runs.iter()
                .for_each(|&run| self.task(Key::step(run, &handler.name), Act::Forget));
        }
    }

    fn route_event(&mut self, arrival: &Arrival, signal: Option<Signal>) {
        let (registry, event) = (&self.shared.service.registry, &arrival.event);
        if let Some(saga) = &event.saga {
            for handler in registry
                .participants
                .get(saga.kind.as_str())
                .into_iter()
                .flatten()
            {
                if matches!(&handler.spec.serves, Serves::Guest(_, wanted) if wanted.name == event.payload.name)
                {
                    self.invite(Key::step(saga.run, &handler.name), handler, arrival);
                }
            }
        }
        if !registry.reactions.is_empty() {
            for (topic, payload) in readings(event, signal.as_ref()) {
                let Some(handlers) = registry.reactions.get(&topic) else {
                    continue;
                };
                let mut arrival = arrival.clone();
                // Only a verdict is read under another name, and needs an envelope of its own.
                if payload.name != event.payload.name {
                    Arc::make_mut(&mut arrival.event).payload = payload;
                }
                for handler in handlers {
                    self.invite(Key::inbox(event.id, &handler.name), handler, &arrival);
                }
            }
        }
        if let Some(signal) = signal {
            self.route_signal(arrival, signal);
        }
    }

    fn invite(&mut self, key: Key, handler: &Arc<Handler>, arrival: &Arrival) {
        // A handler that is added to a running service starts with the events from then on.
        let is_new = || self.shared.history.first_seen(&handler.name) <= arrival.event.time;
        if arrival
            .only
            .as_ref()
            .map_or_else(is_new, |only| *only == handler.name)
        {
            self.task(key, Act::Invite(handler.clone(), arrival.clone()));
        }
    }

    /// A verdict that is said again is for steps and guests. No reaction may take it for a second one.
    pub(super) fn route_reminder(&mut self, arrival: &Arrival, verdict: Signal) {
        let (Some(saga), Signal::Verdict { settled, .. }) = (&arrival.event.saga, &verdict) else {
            return;
        };
        self.route_to_former_handlers(saga, &verdict);
        for handler in self
            .shared
            .service
            .registry
            .participants
            .get(saga.kind.as_str())
            .into_iter()
            .flatten()
        {
            let is_awaited = |role: Role| role.index().is_none_or(|index| !settled.contains(index));
            if handler.role(Some(saga), None).is_some_and(is_awaited) && arrival.is_for(handler) {
                self.task(
                    Key::step(saga.run, &handler.name),
                    Act::Hear(handler.clone(), arrival.clone(), verdict.clone()),
                );
            }
        }
    }

    /// A step or guest that this build lacks may have run under another, and owe something.
    fn route_to_former_handlers(&mut self, saga: &SagaRef, verdict: &Signal) {
        let is_former = |name: &&Name| {
            name.strip_prefix(saga.kind.as_str())
                .is_some_and(|rest| rest.starts_with(['.', ':']))
                && !self.shared.service.registry.handlers.contains_key(*name)
        };
        let former = Vec::from_iter(
            self.shared
                .history
                .all_first_seen()
                .keys()
                .filter(is_former)
                .cloned(),
        );
        for name in former {
            self.task(Key::step(saga.run, &name), Act::Owed(verdict.clone()));
        }
    }

    /// Routes by the plan that the event carries, so a saga keeps its plan through any deploy.
    pub(super) fn route_signal(&mut self, arrival: &Arrival, signal: Signal) {
        let (registry, Some(saga)) = (&self.shared.service.registry, &arrival.event.saga) else {
            return;
        };
        for handler in registry
            .participants
            .get(saga.kind.as_str())
            .into_iter()
            .flatten()
        {
            let Some(role) = handler.role(Some(saga), None) else {
                continue;
            };
            let mut probe = Participant::default();
            probe.receive(&role, &signal);
            let is_excused = match (&signal, role.index()) {
                // An abort fences every step, which may yet get a `finish`, or a trigger that is read again.
                (
                    Signal::Verdict {
                        verdict: RawVerdict::Commit,
                        settled,
                    },
                    Some(index),
                ) => settled.contains(index),
                _ => false,
            };
            if probe != Participant::default() && !is_excused && arrival.is_for(handler) {
                self.task(
                    Key::step(saga.run, &handler.name),
                    Act::Hear(handler.clone(), arrival.clone(), signal.clone()),
                );
            }
        }
        if matches!(signal, Signal::Verdict { .. }) {
            self.route_to_former_handlers(saga, &signal);
        }
        let for_owner = match signal {
            Signal::Succeeded { step, .. } => saga.plan.watched_by_owner().contains(step),
            Signal::Waiting {
                has_pivot_begun, ..
            } => has_pivot_begun,
            Signal::Rejected { .. }
            | Signal::Cancel(_)
            | Signal::Completed(_)
            | Signal::Compensated(_) => true,
            _ => false,
        };
        if for_owner && registry.owned.contains_key(saga.kind.as_str()) {
            self.task(
                Key::owner(&saga.kind, &saga.id),
                Act::Report(arrival.event.clone(), signal),
            );
        }
    }

    /// Whether the store may have forgotten having handled the event.
    pub(super) fn is_too_old(&self, arrival: &Arrival) -> bool {
        arrival.manner != Manner::Trusted && arrival.event.time < self.watermark
    }
}

/// What an event is to reactions and views, and the topic under which they take it. A verdict comes in the form in
/// which `Committed`, `Aborted` and `Settled` read it, and may be two of them.
pub(super) fn readings(event: &Envelope, signal: Option<&Signal>) -> Vec<(Name, Payload)> {
    let (
        Some(saga),
        Some(
            signal @ (Signal::Verdict {
                verdict: decision, ..
            }
            | Signal::Settled(decision)),
        ),
    ) = (&event.saga, signal)
    else {
        return vec![(topic_of(&event.payload.name), event.payload.clone())];
    };
    let body = Json::of(&Announcement {
        id: saga.id.to_string(),
        decision: decision.clone(),
    })
    .unwrap_or_default();
    let verdict = matches!(signal, Signal::Verdict { .. }).then(|| signal.name());
    let words = verdict
        .into_iter()
        .chain(signal.settled_verdict(&saga.plan).map(|_| "ended"));
    words
        .map(|word| {
            (
                Topic::Saga {
                    kind: &saga.kind,
                    signal: word,
                }
                .filter(),
                Payload::new(word, body.clone()),
            )
        })
        .collect()
}

impl Held {
    pub fn unreadable(message: &Message, time: pavane_protocol::Timestamp) -> Self {
        let mut headers = Vec::from_iter(
            message
                .pairs()
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        headers.sort();
        Self::Unreadable {
            subject: message.subject.to_string(),
            headers,
            body: message.body.clone(),
            time,
        }
    }
}
