//! The request to start a saga.

use std::time::Duration;

use pavane_protocol::{EventId, Json, Name, Payload, Trace, check_id};

use crate::model::event::encode;
use crate::model::saga::SagaInfo;
use crate::model::value::request::Digests;
use crate::record::key::Key;
use crate::{Error, Saga};

#[derive(Clone)]
pub(crate) struct Start {
    pub saga: &'static SagaInfo,
    pub id: Name,
    pub request: Payload,
    /// What the saga's record keeps of the request.
    pub digest: u128,
    /// Tell a repeat of the request from another one.
    pub digests: Digests,
    pub deadline: Option<Duration>,
    /// Whether an aborted and settled saga of this id makes way.
    pub again: bool,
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
            S::INFO,
            id.into(),
            payload,
            Digests::of_event(request)?,
        ))
    }

    /// For a request that has no Rust type. Its body goes on as it came.
    pub fn untyped(saga: &'static SagaInfo, id: &str, request: Json) -> Result<Self, Error> {
        check_id(id)?;
        let digests = Digests::of_json(&request)?;
        Ok(Self::with_digests(
            saga,
            id.into(),
            saga.step(0).triggers[0].payload(request),
            digests,
        ))
    }

    /// For a request that no caller can repeat.
    pub fn of(saga: &'static SagaInfo, id: Name, request: Payload) -> Self {
        let digests = Digests::of_bytes(&request.body);
        Self::with_digests(saga, id, request, digests)
    }

    fn with_digests(saga: &'static SagaInfo, id: Name, request: Payload, digests: Digests) -> Self {
        Self {
            saga,
            id,
            request,
            digest: digests.current,
            digests,
            deadline: saga.deadline,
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

    pub fn key(&self) -> Key {
        Key::owner(self.saga.kind, &self.id)
    }
}
