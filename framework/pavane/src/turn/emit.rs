//! Makes the events that a turn publishes.

use std::sync::Arc;

use pavane_protocol::{
    EmittingEntity, Envelope, EventId, Json, Notice, Payload, RawVerdict, Signal, StepOutcome,
    Topic,
};
use serde::Serialize;

use super::Turn;
use super::input::{Arrival, Manner};
use crate::Error;
use crate::handler::call::Origin;

/// A verdict quotes its rejection, and must still fit.
const QUOTING_BYTES: usize = 512;
/// Keeps a list of forgotten runs far below any server's limit.
const RUNS_PER_EVENT: usize = 500;

impl Turn<'_> {
    pub(super) fn envelope(&mut self, origin: &Origin, payload: Payload) -> Envelope {
        let event = Envelope::new(
            self.mint_id(),
            self.shared.service.name.clone(),
            self.now(),
            payload,
        );
        Envelope {
            cause: origin.event,
            saga: origin.saga.clone(),
            trace: origin.trace.clone(),
            ..event
        }
    }

    fn own(&self, topic: Topic<'_>, body: &impl Serialize) -> Payload {
        Payload::new(
            topic.name(&self.shared.service.name),
            Json::of(body).expect("Pavane's own events always encode"),
        )
    }

    /// Refuses an event that the server would refuse, while the turn can still do without it.
    pub(super) fn check_size(&self, event: &Envelope) -> Result<(), Error> {
        /// What JetStream allows for all of a message's headers.
        const HEADER_BYTES: usize = 65_535;
        let (bytes, limit) = (
            event.size_bound() + QUOTING_BYTES,
            self.shared.bus.max_payload(),
        );
        let (bytes, limit) = match bytes - event.payload.body.0.len() {
            headers if headers > HEADER_BYTES => (headers, HEADER_BYTES),
            _ => (bytes, limit),
        };
        if bytes > limit {
            Err(Error::TooLarge {
                name: event.payload.name.clone(),
                bytes,
                limit,
            })
        } else {
            Ok(())
        }
    }

    /// Publishes a signal, and hands it straight to this service's own steps and owner. `event` is the user's event
    /// that carries it, if there is one.
    pub(super) fn say(
        &mut self,
        origin: &Origin,
        signal: Signal,
        event: Option<(Payload, Option<EmittingEntity>)>,
    ) -> EventId {
        let kind = origin.saga.as_ref().map_or("", |saga| &saga.kind);
        match (&signal, &origin.saga) {
            (
                Signal::Verdict {
                    verdict: RawVerdict::Commit,
                    ..
                },
                Some(saga),
            ) => {
                self.commits.insert(saga.run, self.events.len());
            }
            // One event then says both, and most sagas save a message.
            (Signal::Settled(_), Some(saga)) if let Some(at) = self.commits.remove(&saga.run) => {
                let both = Signal::Verdict {
                    verdict: RawVerdict::Commit,
                    settled: saga.plan.all(),
                };
                let payload = self.own(
                    Topic::Saga {
                        kind,
                        signal: both.name(),
                    },
                    &both,
                );
                Arc::make_mut(&mut self.events[at]).payload = payload;
                return self.events[at].id;
            }
            _ => {}
        }
        let outcome = match signal {
            Signal::Succeeded {
                step,
                skipped,
                completing,
            } => Some((
                step,
                StepOutcome::Succeeded {
                    skipped,
                    completing,
                },
            )),
            Signal::Rejected { step, begun, .. } => Some((step, StepOutcome::Rejected { begun })),
            _ => None,
        };
        let event = match event.zip(outcome) {
            Some(((payload, emitter), outcome)) => Envelope {
                outcome: Some(outcome),
                emitter,
                ..self.envelope(origin, payload)
            },
            None => self.envelope(
                origin,
                self.own(
                    Topic::Saga {
                        kind,
                        signal: signal.name(),
                    },
                    &signal,
                ),
            ),
        };
        let (id, mut event) = (event.id, Arc::new(event));
        if matches!(signal, Signal::Completed(0) | Signal::Compensated(0)) {
            self.held_back.push(event.clone());
            // What follows must not name as its cause an event that may never be published.
            Arc::make_mut(&mut event).id = origin.event.unwrap_or(id);
        } else {
            self.events.push(event.clone());
        }
        self.route_signal(
            &Arrival {
                event,
                manner: Manner::Trusted,
                only: None,
            },
            signal,
        );
        id
    }

    /// Publishes a verdict again, under a name of its own.
    pub(super) fn say_again(&mut self, origin: &Origin, verdict: Signal) {
        let kind = origin.saga.as_ref().map_or("", |saga| &saga.kind);
        let event = Arc::new(self.envelope(origin, self.own(Topic::Verdict(kind), &verdict)));
        self.events.push(event.clone());
        self.route_reminder(
            &Arrival {
                event,
                manner: Manner::Trusted,
                only: None,
            },
            verdict,
        );
    }

    pub fn notify(&mut self, origin: &Origin, notice: &Notice) -> EventId {
        let event = self.envelope(origin, self.own(Topic::Notice(notice.name()), notice));
        let id = event.id;
        self.events.push(Arc::new(event));
        id
    }

    pub(super) fn emit_leftovers(&mut self) {
        let is_open = |event: &Arc<Envelope>| {
            event
                .saga
                .as_ref()
                .is_some_and(|saga| !self.ended.contains(&saga.run))
        };
        self.events.extend(
            std::mem::take(&mut self.held_back)
                .into_iter()
                .filter(is_open),
        );
        for (kind, runs) in std::mem::take(&mut self.forgotten) {
            for runs in runs.chunks(RUNS_PER_EVENT) {
                let event = self.envelope(
                    &Origin::default(),
                    self.own(
                        Topic::Saga {
                            kind: &kind,
                            signal: Topic::FORGOTTEN,
                        },
                        &runs,
                    ),
                );
                self.events.push(Arc::new(event));
            }
        }
    }
}
