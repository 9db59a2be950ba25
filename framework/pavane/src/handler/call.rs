//! The circumstances in which a handler runs.

use std::time::SystemTime;

use pavane_protocol::{Cause, EventId, Name, Phase, RunId, Timestamp, Version};
use serde::{Deserialize, Serialize};

use crate::record::key::{Key, Scope};
use crate::record::{Origin, RedoCall};
use crate::{Abort, Failure, Result, Saga};

/// Names one run of a saga to [`Service::finish`](crate::Service::finish). It converts to and from text.
pub type Token = RunId;

/// What a handler can learn about the call that it is in. A [`Context`](crate::Context) offers all of it too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub(crate) handler: Name,
    pub(crate) phase: Phase,
    pub(crate) origin: Origin,
    pub(crate) attempt: u32,
    pub(crate) now: Timestamp,
    /// Stands for the work across attempts, replicas and restores.
    pub(crate) identity: EventId,
    pub(crate) scope: Scope,
    pub(crate) abort: Option<Cause>,
}

impl Call {
    /// For code that no event led to.
    pub(crate) fn direct(origin: Origin, now: Timestamp, identity: EventId) -> Self {
        Self {
            handler: Name::default(),
            phase: Phase::Forward,
            origin,
            attempt: 1,
            now,
            identity,
            scope: None,
            abort: None,
        }
    }

    /// The business id of the saga that the event belongs to. Empty if it belongs to none.
    pub fn saga_id(&self) -> &str {
        self.origin.saga.as_ref().map_or("", |saga| &saga.id)
    }

    /// What a bare `#[key]` stands for: the key that the event or timer was addressed to, else the id of its saga,
    /// else the key of the entity that emitted it.
    pub fn key(&self) -> Result<&str> {
        let Origin {
            to, saga, emitter, ..
        } = &self.origin;
        let key = to
            .as_ref()
            .or(saga.as_ref().map(|saga| &saga.id))
            .or(emitter.as_ref().map(|emitter| &emitter.key));
        let none = || {
            Failure::fatal(
                "the event has no address, saga or entity, so write `#[key(expression)]`",
            )
        };
        key.map(Name::as_str).ok_or_else(none)
    }

    /// What [`Service::finish`](crate::Service::finish) needs to find this step. Outside a saga it finds nothing.
    pub fn token(&self) -> Token {
        self.origin
            .saga
            .as_ref()
            .map_or(RunId(uuid::Uuid::nil()), |saga| saga.run)
    }

    /// The id of the event that led to this call. A timer and a saga's first step have none.
    pub fn event_id(&self) -> Option<EventId> {
        self.origin.event
    }

    /// The key and version of the entity whose change the event reports. Later changes have higher versions.
    pub fn emitter(&self) -> Option<(&str, Version)> {
        self.origin
            .emitter
            .as_ref()
            .map(|emitter| (emitter.key.as_str(), emitter.version))
    }

    /// In a compensation: why the saga was aborted.
    pub fn aborted_by<S: Saga>(&self) -> Option<Abort<S>> {
        self.abort.as_ref().map(Abort::of)
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The time by the store's clock, which tests control.
    pub fn now(&self) -> SystemTime {
        self.now.into()
    }

    /// A key for the outside world, the same in each attempt of this phase and different from any other's.
    pub fn idempotency_key(&self) -> String {
        self.key_of(self.phase)
    }

    /// The idempotency key of the forward call, by which a compensation or completion finds what that call did.
    pub fn forward_key(&self) -> String {
        self.key_of(Phase::Forward)
    }

    fn key_of(&self, phase: Phase) -> String {
        EventId::derived(
            &format!("{}/{phase}", self.handler),
            self.identity.0.as_bytes(),
        )
        .to_string()
    }

    /// The W3C headers that carry the saga's trace into an outside call.
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        crate::model::trace::headers(&self.origin.trace)
    }

    /// In a view: which generation is being filled. A SQL view keeps it in its rows, so that two can stand side by side.
    pub fn generation(&self) -> u32 {
        self.scope.as_ref().map_or(0, |&(_, generation)| generation)
    }

    pub(crate) fn entity_key(&self, entity: &str, key: &str) -> Result<Key> {
        Ok(Key::entity(&self.scope, entity, key)?)
    }
}

impl From<Call> for RedoCall {
    fn from(call: Call) -> Self {
        Self {
            handler: call.handler,
            phase: call.phase,
            origin: call.origin,
            attempt: call.attempt,
            now: call.now,
            identity: call.identity,
            scope: call.scope,
            abort: call.abort,
        }
    }
}

impl From<RedoCall> for Call {
    fn from(call: RedoCall) -> Self {
        Self {
            handler: call.handler,
            phase: call.phase,
            origin: call.origin,
            attempt: call.attempt,
            now: call.now,
            identity: call.identity,
            scope: call.scope,
            abort: call.abort,
        }
    }
}
