//! The requests that both handlers and callers can make: to start a saga, and to finish a step.

use std::time::Duration;

use pavane_events::dynamic::SagaDefinition;
use pavane_events::{Saga, Step};
use pavane_protocol::{EventId, Json, Name, Payload, RunId, Trace, check_id};

use crate::model::error::Error;
use crate::model::event::encode;
use crate::model::value::request::Digests;
use crate::record::{ResultKind, SagaKey, SagaRecord, StepResult, Work, WorkKey};

/// Starts a saga that this service owns.
#[derive(Clone)]
pub(crate) struct StartSaga {
    pub saga: SagaDefinition,
    pub id: Name,
    pub request: Payload,
    /// These tell a repeat of the request from another request.
    pub digests: Digests,
    pub deadline: Option<Duration>,
    /// Whether an aborted and settled saga with this id makes way for a new run.
    pub again: bool,
    pub cause: Option<EventId>,
    pub trace: Trace,
    pub parent: Option<ParentStep>,
}

/// The step that starts a child saga.
#[derive(Clone)]
pub(crate) struct ParentStep {
    pub step: WorkKey,
    /// The step lies past its saga's pivot, so the child may not abort itself.
    pub must_succeed: bool,
}

impl StartSaga {
    pub fn new<S: Saga>(id: &str, request: &S::Request) -> Result<Self, Error> {
        check_id(id)?;
        let payload = encode(request)?;
        let digests = Digests::of_event(request)?;
        Ok(Self::with_digests(
            S::definition(),
            id.into(),
            payload,
            digests,
        ))
    }

    /// For a request that has no Rust type. Its body goes on as it came.
    pub fn untyped(saga: &SagaDefinition, id: &str, request: Json) -> Result<Self, Error> {
        check_id(id)?;
        let digests = Digests::of_json(&request)?;
        let payload = saga.request().payload(request);
        Ok(Self::with_digests(saga, id.into(), payload, digests))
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

    pub fn key(&self) -> SagaKey {
        SagaRecord::key(self.saga.kind(), &self.id)
    }
}

/// Gives one of this service's waiting steps its result.
#[derive(Clone)]
pub(crate) struct FinishStep {
    /// The kind of the step's saga.
    pub kind: Name,
    pub handler: Name,
    pub run: RunId,
    pub result: StepResult,
}

impl FinishStep {
    pub fn new<T: Step>(
        run: RunId,
        result: &Result<T::Output, T::Rejection>,
    ) -> Result<Self, Error> {
        let result = match result {
            Ok(output) => StepResult {
                kind: ResultKind::Success,
                event: encode(output)?,
            },
            Err(rejection) => StepResult {
                kind: ResultKind::Rejection,
                event: encode(rejection)?,
            },
        };
        Ok(Self {
            kind: T::Saga::KIND.into(),
            handler: T::Saga::definition().handler_name(T::INDEX),
            run,
            result,
        })
    }

    pub fn key(&self) -> WorkKey {
        Work::step_key(self.run, &self.handler)
    }
}
