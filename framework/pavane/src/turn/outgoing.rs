//! The events that a turn will put in the outbox.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pavane_protocol::{Envelope, EventId, Name, Payload, RunId, SagaRef};

use crate::Error;

/// A verdict quotes the rejection that led to it, and must still fit in a message.
const QUOTING_BYTES: usize = 512;
/// What JetStream allows for all of a message's headers.
const MAX_HEADER_BYTES: usize = 65_535;

pub(super) struct Outgoing {
    max_payload: usize,
    events: Vec<Arc<Envelope>>,
    /// Events that are published only if their saga is still unsettled at the end of the turn.
    provisional: Vec<Arc<Envelope>>,
    /// The position in `events` of each commit of a saga.
    commits: BTreeMap<RunId, usize>,
    settled_runs: BTreeSet<RunId>,
    /// By the kind of saga.
    forgotten_runs: BTreeMap<Name, Vec<RunId>>,
}

impl Outgoing {
    pub fn new(max_payload: usize) -> Self {
        Self {
            max_payload,
            events: Vec::new(),
            provisional: Vec::new(),
            commits: BTreeMap::new(),
            settled_runs: BTreeSet::new(),
            forgotten_runs: BTreeMap::new(),
        }
    }

    /// Refuses an event that the broker would refuse, while the turn can still do without it.
    pub fn check_size(&self, event: &Envelope) -> Result<(), Error> {
        let too_large = |bytes, limit| Error::TooLarge {
            name: event.payload.name.clone(),
            bytes,
            limit,
        };
        let bytes = event.size_bound() + QUOTING_BYTES;
        let header_bytes = bytes - event.payload.body.0.len();
        if header_bytes > MAX_HEADER_BYTES {
            return Err(too_large(header_bytes, MAX_HEADER_BYTES));
        }
        if bytes > self.max_payload {
            return Err(too_large(bytes, self.max_payload));
        }
        Ok(())
    }

    pub fn push(&mut self, event: Arc<Envelope>) {
        self.events.push(event);
    }

    /// Adds the event that commits a saga, so that [`Self::take_commit`] can find it.
    pub fn push_commit(&mut self, event: Arc<Envelope>) {
        if let Some(saga) = &event.saga {
            self.commits.insert(saga.run, self.events.len());
        }
        self.events.push(event);
    }

    /// Adds the settlement of a first step. Nobody needs that if the saga settles in this turn.
    pub fn push_unless_saga_settles(&mut self, event: Arc<Envelope>) {
        self.provisional.push(event);
    }

    /// The position of the event that commits this run, if this turn has made one.
    pub fn take_commit(&mut self, run: RunId) -> Option<usize> {
        self.commits.remove(&run)
    }

    /// Changes what an event says, and gives its id.
    pub fn replace_payload(&mut self, position: usize, payload: Payload) -> EventId {
        let event = Arc::make_mut(&mut self.events[position]);
        event.payload = payload;
        event.id
    }

    pub fn note_settled(&mut self, run: RunId) {
        self.settled_runs.insert(run);
    }

    pub fn note_forgotten(&mut self, kind: Name, run: RunId) {
        self.forgotten_runs.entry(kind).or_default().push(run);
    }

    /// The saga of the first event that has one.
    pub fn first_saga(&self) -> Option<SagaRef> {
        self.events.iter().find_map(|event| event.saga.clone())
    }

    pub fn take_events(&mut self) -> Vec<Arc<Envelope>> {
        let mut events = std::mem::take(&mut self.events);
        for event in self.provisional.drain(..) {
            if let Some(saga) = &event.saga
                && !self.settled_runs.contains(&saga.run)
            {
                events.push(event);
            }
        }
        events
    }

    pub fn take_forgotten_runs(&mut self) -> BTreeMap<Name, Vec<RunId>> {
        std::mem::take(&mut self.forgotten_runs)
    }
}
