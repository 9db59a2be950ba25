//! The circumstances in which a handler runs.

use std::time::SystemTime;

use pavane_events::Saga;
use pavane_protocol::{Cause, EventId, Name, Phase, RunId, Timestamp, Version};
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::outcome::Result;
use crate::model::saga::Abort;
use crate::model::trace;
use crate::record::key::{Key, Scope};
use crate::record::{Origin, RedoCall};

/// Names one run of a saga to [`Service::finish`](crate::Service::finish). It converts to and from
/// text.
pub type Token = RunId;

/// What a handler can learn about the call that it is in. A [`Context`](crate::Context) offers all
/// of it too.
///
/// A handler takes it as `&Call`. A unit test makes one with [`Call::for_test`], as the examples
/// below do. Only [`Call::key`] can fail.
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
    /// In a compensation: why the saga was aborted.
    pub(crate) abort: Option<Cause>,
}

impl Call {
    /// A call of code that no event led to.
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

    /// The id that the call's saga was started with. It is empty if the call belongs to no saga.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("asked")] pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("paid")] pub struct Paid;
    /// # saga! { Checkout { Charge: Asked => Paid; } }
    /// let call = Call::for_test().in_saga::<Checkout>("order-7");
    /// assert_eq!(call.saga_id(), "order-7");
    /// assert_eq!(Call::for_test().saga_id(), "");
    /// ```
    pub fn saga_id(&self) -> &str {
        match &self.origin.saga {
            Some(saga) => &saga.id,
            None => "",
        }
    }

    /// What a bare `#[key]` stands for: the key that the event or timer was addressed to, else the
    /// id of its saga, else the key of the entity that emitted it.
    ///
    /// If the call has none of these, it fails, and passing that on with `?` parks the work.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// assert_eq!(Call::for_test().addressed_to("ann").key()?, "ann");
    /// assert!(Call::for_test().key().is_err());
    /// # Ok::<(), pavane::Failure>(())
    /// ```
    pub fn key(&self) -> Result<&str> {
        if let Some(to) = &self.origin.to {
            Ok(to)
        } else if let Some(saga) = &self.origin.saga {
            Ok(&saga.id)
        } else if let Some(emitter) = &self.origin.emitter {
            Ok(&emitter.key)
        } else {
            Err(Failure::fatal(
                "the event has no address, saga or entity, so write `#[key(expression)]`",
            ))
        }
    }

    /// What [`Service::finish`](crate::Service::finish) needs to find this step. A step that waits
    /// stores the token, or hands it to whoever will answer. Outside a saga it finds nothing.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("asked")] pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("paid")] pub struct Paid;
    /// # saga! { Checkout { Charge: Asked => Paid; } }
    /// let call = Call::for_test().in_saga::<Checkout>("order-7");
    /// let in_callback_url = call.token().to_string();
    ///
    /// assert_eq!(in_callback_url.parse::<pavane::Token>()?, call.token());
    /// # Ok::<(), pavane::Failure>(())
    /// ```
    pub fn token(&self) -> Token {
        match &self.origin.saga {
            Some(saga) => saga.run,
            None => RunId(uuid::Uuid::nil()),
        }
    }

    /// The id of the event that led to this call. A timer and a saga's first step have none.
    pub fn event_id(&self) -> Option<EventId> {
        self.origin.event
    }

    /// The key and version of the entity whose change the event reports. Later changes have higher
    /// versions, so a handler can ignore an event that was overtaken.
    ///
    /// ```
    /// # use pavane::{Version, prelude::*};
    /// # #[derive(Entity, Serialize, Deserialize)]
    /// # #[entity("customer")]
    /// # struct Customer;
    /// let call = Call::for_test().emitted_by::<Customer>("ann", Version(8));
    /// assert_eq!(call.emitter(), Some(("ann", Version(8))));
    /// ```
    pub fn emitter(&self) -> Option<(&str, Version)> {
        let emitter = self.origin.emitter.as_ref()?;
        Some((&emitter.key, emitter.version))
    }

    /// In a compensation: why the saga was aborted. In any other call it is `None`.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("asked")] pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("paid")] pub struct Paid;
    /// # saga! { Checkout { Charge: Asked => Paid; } }
    /// let call = Call::for_test().in_saga::<Checkout>("order-7").after_deadline();
    /// assert!(matches!(call.aborted_by::<Checkout>(), Some(Abort::Deadline)));
    /// ```
    pub fn aborted_by<S: Saga>(&self) -> Option<Abort<S>> {
        self.abort.as_ref().map(Abort::of)
    }

    /// Which attempt this is, from 1.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// assert_eq!(Call::for_test().attempt(), 1);
    /// assert_eq!(Call::for_test().on_attempt(3).attempt(), 3);
    /// ```
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The time by the store's clock. Use it in place of `SystemTime::now`, since tests control it.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// use std::time::{Duration, SystemTime};
    ///
    /// let noon = SystemTime::UNIX_EPOCH + Duration::from_secs(12 * 3600);
    /// assert_eq!(Call::for_test().at(noon).now(), noon);
    /// ```
    pub fn now(&self) -> SystemTime {
        self.now.into()
    }

    /// A key by which the outside world can recognise a repeat of this call.
    ///
    /// It is the same in each attempt and on each replica. It differs between handlers, between
    /// sagas, and between a step's forward call, its completion and its compensation.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("asked")] pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("paid")] pub struct Paid;
    /// # saga! { Checkout { Charge: Asked => Paid; } }
    /// let charge = Call::for_test().in_saga::<Checkout>("order-7");
    /// let retry = charge.clone().on_attempt(2);
    /// let refund = charge.clone().after_deadline();
    ///
    /// assert_eq!(retry.idempotency_key(), charge.idempotency_key());
    /// assert_ne!(refund.idempotency_key(), charge.idempotency_key());
    /// ```
    pub fn idempotency_key(&self) -> String {
        self.idempotency_key_of(self.phase)
    }

    /// The idempotency key of the forward call, by which a compensation or completion finds what
    /// that call did.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("asked")] pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)] #[event("paid")] pub struct Paid;
    /// # saga! { Checkout { Charge: Asked => Paid; } }
    /// let charge = Call::for_test().in_saga::<Checkout>("order-7");
    /// let refund = charge.clone().after_deadline();
    ///
    /// assert_eq!(refund.forward_key(), charge.idempotency_key());
    /// ```
    pub fn forward_key(&self) -> String {
        self.idempotency_key_of(Phase::Forward)
    }

    fn idempotency_key_of(&self, phase: Phase) -> String {
        let method = format!("{}/{phase}", self.handler);
        EventId::derived(&method, self.identity.0.as_bytes()).to_string()
    }

    /// The names and values of the W3C headers that carry the saga's trace into an outside call.
    /// There are none if the saga has no trace.
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        trace::headers(&self.origin.trace)
    }

    /// In a view: which generation is being filled. Anywhere else it is 0.
    ///
    /// A SQL view keeps it in its rows, so that a new generation can be built beside the old one.
    pub fn generation(&self) -> u32 {
        match self.scope {
            Some((_, generation)) => generation,
            None => 0,
        }
    }

    /// Where an entity is stored for this call. A view's entities are apart from the service's.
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
