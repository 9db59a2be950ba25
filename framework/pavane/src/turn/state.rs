//! What a turn has changed so far, and the few operations that every part of it needs.

use std::sync::Arc;

use pavane_protocol::{
    EmittingEntity, Envelope, EventId, Json, Notice, Payload, RawVerdict, Signal, StepOutcome,
    Timestamp, Topic,
};
use serde::Serialize;

use super::after_commit::AfterCommit;
use super::agenda::Agenda;
use super::factory::{FactSource, Facts};
use super::horizon::Horizon;
use super::input::{Delivery, Provenance};
use super::outgoing::Outgoing;
use super::replies::Replies;
use super::route::Router;
use crate::definition::ServiceDefinition;
use crate::random::Random;
use crate::record::key::Key;
use crate::record::{Origin, Records};
use crate::store::StoreResult;

/// Keeps a list of forgotten runs far below any server's limit on a message.
const FORGOTTEN_RUNS_PER_EVENT: usize = 500;

pub(super) struct TurnState<'t> {
    pub service: &'t ServiceDefinition,
    pub random: &'t Random,
    pub records: Records<'t>,
    pub router: Router<'t>,
    pub agenda: Agenda,
    pub outgoing: Outgoing,
    pub horizon: Horizon,
    pub replies: Replies,
    pub after_commit: AfterCommit,
    fact_source: &'t dyn FactSource,
    last_crash_in_loop: Timestamp,
}

/// The user's event with which a step succeeds or rejects.
pub(super) struct StepEvent {
    pub payload: Payload,
    pub emitter: Option<EmittingEntity>,
}

impl From<Payload> for StepEvent {
    fn from(payload: Payload) -> Self {
        Self {
            payload,
            emitter: None,
        }
    }
}

impl<'t> TurnState<'t> {
    pub fn new(
        service: &'t ServiceDefinition,
        random: &'t Random,
        fact_source: &'t dyn FactSource,
        facts: Facts,
        records: Records<'t>,
    ) -> Self {
        Self {
            service,
            random,
            records,
            router: Router::new(service, facts.first_seen),
            agenda: Agenda::default(),
            outgoing: Outgoing::new(facts.max_payload),
            horizon: Horizon::new(service.config.horizon),
            replies: Replies::default(),
            after_commit: AfterCommit::default(),
            fact_source,
            last_crash_in_loop: Timestamp::default(),
        }
    }

    /// Loads records. The first load fails unless the store is verified.
    pub async fn load(&mut self, keys: Vec<Key>) -> StoreResult<()> {
        let is_first = !self.records.has_loaded();
        self.records.load(keys).await?;
        if is_first {
            let facts = self.fact_source.store_facts(self.records.epoch)?;
            self.after_commit.generation = Some(facts.generation);
            self.last_crash_in_loop = facts.last_crash_in_loop;
            self.horizon.begin(self.now(), &facts);
        }
        Ok(())
    }

    /// The store's time at the first load. The whole turn goes by it.
    pub fn now(&self) -> Timestamp {
        self.records.now
    }

    /// Whether work that was due at this time may be what has been killing replicas.
    pub fn may_have_crashed_on(&self, due: Timestamp) -> bool {
        due <= self.last_crash_in_loop
    }

    /// A new id. Ids rise with time.
    pub fn mint_id(&mut self) -> EventId {
        EventId(self.records.next_version().uuid(self.random.u64()))
    }

    /// A new event of this service, which is not published yet.
    pub fn new_event(&mut self, origin: &Origin, payload: Payload) -> Envelope {
        let id = self.mint_id();
        Envelope {
            cause: origin.event,
            saga: origin.saga.clone(),
            trace: origin.trace.clone(),
            ..Envelope::new(id, self.service.name.clone(), self.now(), payload)
        }
    }

    /// The payload of one of Pavane's own events.
    fn internal_payload(&self, topic: Topic<'_>, body: &impl Serialize) -> Payload {
        let body = Json::of(body).expect("Pavane's own events always encode");
        Payload::new(topic.name(&self.service.name), body)
    }

    fn signal_payload(&self, origin: &Origin, signal: &Signal) -> Payload {
        let topic = Topic::Saga {
            kind: saga_kind(origin),
            signal: signal.name(),
        };
        self.internal_payload(topic, signal)
    }

    /// Publishes a signal, and hands it straight to this service's own steps and owner. A success
    /// or a rejection travels as the step's own `event`, if it has one.
    pub fn publish_signal(
        &mut self,
        origin: &Origin,
        signal: Signal,
        event: Option<StepEvent>,
    ) -> EventId {
        if let Signal::Settled(_) = signal
            && let Some(id) = self.settle_within_commit(origin)
        {
            return id;
        }

        let event = match (event, step_outcome(&signal)) {
            (Some(event), Some(outcome)) => Envelope {
                outcome: Some(outcome),
                emitter: event.emitter,
                ..self.new_event(origin, event.payload)
            },
            _ => self.new_event(origin, self.signal_payload(origin, &signal)),
        };
        let id = event.id;
        let mut event = Arc::new(event);

        match signal {
            Signal::Completed(0) | Signal::Compensated(0) => {
                self.outgoing.push_unless_saga_settles(event.clone());
                // What follows must not name as its cause an event that may never be published.
                Arc::make_mut(&mut event).id = origin.event.unwrap_or(id);
            }
            Signal::Verdict {
                verdict: RawVerdict::Commit,
                ..
            } => self.outgoing.push_commit(event.clone()),
            _ => self.outgoing.push(event.clone()),
        }

        let delivery = Delivery::new(event, Provenance::Trusted);
        self.router
            .route_signal(&delivery, signal, &mut self.agenda);
        id
    }

    /// If this turn has also committed the saga, has that event say that every step is settled.
    /// Most sagas save a message that way.
    fn settle_within_commit(&mut self, origin: &Origin) -> Option<EventId> {
        let saga = origin.saga.as_ref()?;
        let position = self.outgoing.take_commit(saga.run)?;
        let settled_commit = Signal::Verdict {
            verdict: RawVerdict::Commit,
            settled: saga.plan.all(),
        };
        let payload = self.signal_payload(origin, &settled_commit);
        Some(self.outgoing.replace_payload(position, payload))
    }

    /// Publishes a verdict again, under a name that reactions do not take.
    pub fn publish_reminder(&mut self, origin: &Origin, verdict: Signal) {
        let payload = self.internal_payload(Topic::Verdict(saga_kind(origin)), &verdict);
        let event = Arc::new(self.new_event(origin, payload));
        self.outgoing.push(event.clone());

        let delivery = Delivery::new(event, Provenance::Trusted);
        self.router
            .route_reminder(&delivery, verdict, &mut self.agenda);
    }

    pub fn publish_notice(&mut self, origin: &Origin, notice: &Notice) -> EventId {
        let payload = self.internal_payload(Topic::Notice(notice.name()), notice);
        let event = self.new_event(origin, payload);
        let id = event.id;
        self.outgoing.push(Arc::new(event));
        id
    }

    /// All the events of the turn, in order. The last ones list the runs that it has forgotten.
    pub fn take_events(&mut self) -> Vec<Arc<Envelope>> {
        let mut events = self.outgoing.take_events();
        for (kind, runs) in self.outgoing.take_forgotten_runs() {
            let topic = Topic::Saga {
                kind: &kind,
                signal: Topic::FORGOTTEN,
            };
            for runs in runs.chunks(FORGOTTEN_RUNS_PER_EVENT) {
                let payload = self.internal_payload(topic, &runs);
                events.push(Arc::new(self.new_event(&Origin::default(), payload)));
            }
        }
        events
    }
}

fn saga_kind(origin: &Origin) -> &str {
    origin.saga.as_ref().map_or("", |saga| &saga.kind)
}

/// The headers by which a user's event carries this signal, if one can.
fn step_outcome(signal: &Signal) -> Option<(pavane_protocol::StepIndex, StepOutcome)> {
    match *signal {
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
    }
}
