//! The request to start a saga.

use std::time::Duration;

use pavane_events::Saga;
use pavane_events::dynamic::SagaDefinition;
use pavane_protocol::{EventId, Json, Name, Payload, Trace, check_id};

use crate::model::error::Error;
use crate::model::event::encode;
use crate::model::value::request::Digests;
use crate::record::key::Key;

/// All that a turn needs to start one saga.
#[derive(Clone)]
pub(crate) struct Start {
    pub saga: SagaDefinition,
    pub id: Name,
    pub request: Payload,
    /// What the saga's record keeps of the request.
    pub digest: u128,
    /// These tell a repeat of the request from another request.
    pub digests: Digests,
    pub deadline: Option<Duration>,
    /// Whether a saga of this id that is aborted and settled is replaced by a new run.
    pub again: bool,
    /// The event whose handler starts the saga.
    pub cause: Option<EventId>,
    pub trace: Trace,
    /// For a child: the record of its parent's step, and whether it may not abort itself.
    pub parent: Option<(Key, bool)>,
}

impl Start {
    pub fn new<S: Saga>(id: &str, request: &S::Request) -> Result<Self, Error> {
        check_id(id)?;
        let payload = encode(request)?;
        Ok(Self::with_digests(
            S::definition(),
            id.into(),
            payload,
            Digests::of_event(request)?,
        ))
    }

    /// For a request that has no Rust type. Its body goes on as it came.
    pub fn untyped(saga: &SagaDefinition, id: &str, request: Json) -> Result<Self, Error> {
        check_id(id)?;
        let digests = Digests::of_json(&request)?;
        Ok(Self::with_digests(
            saga,
            id.into(),
            saga.request().payload(request),
            digests,
        ))
    }

    /// For a request that no caller can repeat.
    pub fn of(saga: &SagaDefinition, id: Name, request: Payload) -> Self {
        let digests = Digests::of_bytes(&request.body);
        Self::with_digests(saga, id, request, digests)
    }

    fn with_digests(saga: &SagaDefinition, id: Name, request: Payload, digests: Digests) -> Self {
        Self {
            saga: saga.clone(),
            id,
            request,
            digest: digests.current,
            digests,
            deadline: saga.deadline(),
            again: false,
            cause: None,
            trace: Trace::default(),
            parent: None,
        }
    }

    /// Whether this asks for the same as the request that left `stored_digest` in a saga's record.
    pub fn is_repeat_of(&self, stored_digest: u128) -> bool {
        self.digests.matches(&self.request, stored_digest)
    }

    /// The key of the saga's record at its owner.
    pub fn key(&self) -> Key {
        Key::owner(self.saga.kind(), &self.id)
    }
}
