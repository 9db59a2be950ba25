//! Lets a unit test make a [`Call`] and a [`Context`], and see what a handler did with them.

use std::time::{Duration, SystemTime};

use pavane_events::{Saga, Step};
use pavane_protocol::{
    Cause, EmittingEntity, EventId, Name, Payload, Phase, RunId, SagaRef, Timestamp, Version,
};
use serde_json::Value;

use super::call::{Call, Token};
use super::context::Context;
use super::effects::Effects;
use super::entities::One;
use super::failure::Failure;
use super::outcome::Result;
use super::plain::PlainMessage;
use crate::model::event::{Entity, Event, decode, encode};
use crate::model::value::entity::{self, UnknownFields};
use crate::record::{Origin, ResultKind};

/// These make a call for a unit test, which runs a handler as the ordinary method that it is.
impl Call {
    /// The first attempt of a forward call, outside any saga, at the Unix epoch.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// let first = Call::for_test().addressed_to("ann");
    /// let second = first.clone().on_attempt(2);
    ///
    /// assert_eq!(second.key()?, "ann");
    /// assert_eq!(second.attempt(), 2);
    /// assert_eq!(second.idempotency_key(), first.idempotency_key());
    /// # Ok::<(), pavane::Failure>(())
    /// ```
    pub fn for_test() -> Self {
        let identity = EventId::derived("test", b"");
        Self::direct(Origin::default(), Timestamp::default(), identity)
    }

    /// Puts the call in the saga with this id. Its token and idempotency key follow from the id.
    pub fn in_saga<S: Saga>(mut self, id: &str) -> Self {
        self.identity = EventId::derived(S::KIND, id.as_bytes());
        self.origin.saga = Some(SagaRef {
            kind: S::KIND.into(),
            id: id.into(),
            run: RunId(self.identity.0),
            plan: S::definition().plan().clone(),
            deadline: None,
        });
        self
    }

    /// Makes it a call for an event or timer that was addressed to this key.
    pub fn addressed_to(mut self, key: &str) -> Self {
        self.origin.to = Some(key.into());
        self
    }

    /// Makes it a call for the event with this id. Its idempotency key follows from the id.
    pub fn for_event(mut self, id: EventId) -> Self {
        self.identity = id;
        self.origin.event = Some(id);
        self
    }

    /// Makes it a call for an event that reports a change of this entity.
    pub fn emitted_by<T: Entity>(mut self, key: &str, version: Version) -> Self {
        self.origin.emitter = Some(EmittingEntity {
            entity: T::NAME.into(),
            key: key.into(),
            version,
        });
        self
    }

    /// Sets what [`Self::attempt`] returns.
    pub fn on_attempt(mut self, attempt: u32) -> Self {
        self.attempt = attempt;
        self
    }

    /// Sets what [`Self::now`] returns.
    pub fn at(mut self, now: SystemTime) -> Self {
        self.now = now.into();
        self
    }

    /// Makes it the call of a completion.
    pub fn after_commit(mut self) -> Self {
        self.phase = Phase::Complete;
        self.abort = None;
        self
    }

    /// Makes it the call of a compensation, in a saga whose deadline has passed.
    pub fn after_deadline(self) -> Self {
        self.after_abort(Cause::Deadline(None))
    }

    /// Makes it the call of a compensation, in a saga that somebody has cancelled.
    pub fn after_cancel(self, by: &str, why: &str) -> Self {
        self.after_abort(Cause::Requested {
            by: by.into(),
            why: why.into(),
        })
    }

    /// Makes it the call of a compensation, in a saga in which a step rejected with this event.
    ///
    /// It panics if the event cannot be written as JSON.
    #[track_caller]
    pub fn after_rejection(self, rejection: &impl Event) -> Self {
        let rejection = encode(rejection).expect("the rejection cannot be written");
        self.after_abort(Cause::Rejected(rejection))
    }

    fn after_abort(mut self, cause: Cause) -> Self {
        self.phase = Phase::Compensate;
        self.abort = Some(cause);
        self
    }
}

impl Context {
    /// What has been done with this context so far. It is for unit tests.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// let cx = Context::new(Call::for_test());
    /// cx.abort("no saga is running");
    ///
    /// let failure = cx.inspect().check().unwrap_err();
    /// assert_eq!(failure.to_string(), "`abort` was called outside any saga");
    /// ```
    pub fn inspect(&self) -> Inspection {
        Inspection {
            call: self.call.clone(),
            effects: self.effects.lock().clone(),
        }
    }
}

/// What a handler did with its [`Context`]. [`Context::inspect`] makes one.
///
/// It shows what the handler asked for. A service would drop all of it if the handler failed,
/// rejected or skipped. A method panics if it finds an event of the name that it looks for, and
/// cannot read it as the type that it was given.
pub struct Inspection {
    call: Call,
    effects: Effects,
}

/// What a handler did last to one timer.
#[derive(Debug, PartialEq, Eq)]
pub enum TimerChange<E> {
    /// The handler left the timer alone.
    Untouched,
    /// See [`Context::schedule`].
    Set {
        /// The delay.
        after: Duration,
        /// The event that the timer carries.
        event: E,
    },
    /// See [`Context::unschedule`].
    Cancelled,
}

fn read<E: Event>(payload: &Payload) -> E {
    decode(payload).unwrap_or_else(|error| panic!("{error}"))
}

impl Inspection {
    /// Fails if the context refused something, which would fail the handler's attempt.
    ///
    /// It cannot make the checks that need a service: an event's size, and whether a timer, saga or
    /// step has a handler there.
    pub fn check(&self) -> Result<(), Failure> {
        match &self.effects.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// The events of this type that were passed to [`Context::emit`], in order.
    pub fn emitted<E: Event>(&self) -> Vec<E> {
        self.events_to(None)
    }

    /// The events of this type that were passed to [`Context::send`] with this key, in order.
    pub fn sent<E: Event>(&self, to: &str) -> Vec<E> {
        self.events_to(Some(to))
    }

    fn events_to<E: Event>(&self, address: Option<&str>) -> Vec<E> {
        let mut events = Vec::new();
        for (to, event) in &self.effects.events {
            if to.as_ref().map(Name::as_str) == address && event.name == E::NAME {
                events.push(read(event));
            }
        }
        events
    }

    /// The bodies that were passed to [`Context::publish`] with this subject, in order.
    pub fn published(&self, subject: &str) -> Vec<Value> {
        let mut bodies = Vec::new();
        for message in &self.effects.messages {
            let message: PlainMessage = read(message);
            if message.subject == subject {
                bodies.push(message.body.parse().expect("the body is no JSON value"));
            }
        }
        bodies
    }

    /// What was done last to the timer of this type and key.
    pub fn timer<E: Event>(&self, key: &str) -> TimerChange<E> {
        let mut timers = self.effects.timers.iter();
        let Some(timer) = timers.rfind(|timer| timer.event == E::NAME && timer.key == key) else {
            return TimerChange::Untouched;
        };
        match &timer.set {
            Some((after, event)) => TimerChange::Set {
                after: *after,
                event: read(event),
            },
            None => TimerChange::Cancelled,
        }
    }

    /// The request that was first passed to [`Context::start`] for the saga with this id.
    pub fn started<S: Saga>(&self, id: &str) -> Option<S::Request> {
        let mut starts = self.effects.starts.iter();
        let start = starts.find(|start| start.saga.kind() == S::KIND && start.id == id)?;
        Some(read(&start.request))
    }

    /// The result that was first passed to [`Context::finish`] for this step and token.
    pub fn finished<T: Step>(
        &self,
        _step: T,
        token: Token,
    ) -> Option<Result<T::Output, T::Rejection>> {
        let handler = T::Saga::definition().handler_name(T::INDEX);
        let mut finishes = self.effects.finishes.iter();
        let finish = finishes.find(|finish| finish.handler == handler && finish.run == token)?;
        match finish.result.kind {
            ResultKind::Success => Some(Ok(read(&finish.result.event))),
            ResultKind::Rejection => Some(Err(read(&finish.result.event))),
        }
    }

    /// The reason that was passed to [`Context::abort`].
    pub fn abort_reason(&self) -> Option<&str> {
        self.effects.abort.as_deref()
    }

    /// Runs the closures that were passed to [`Context::update`] for this entity's key, in order.
    ///
    /// It fails where a service would: if the entity cannot be written as JSON and read back.
    pub fn apply_updates<T: Entity>(&self, target: &mut One<T>) -> Result<(), Failure> {
        let key = self.call.entity_key(T::NAME, target.key())?;
        let mut stored = match target.as_ref() {
            Some(value) => Some(entity::encode(value, &UnknownFields::default())?),
            None => None,
        };

        for (changed, change) in &self.effects.changes {
            if *changed != key {
                continue;
            }
            let mut cx = Context::new(self.call.clone());
            let loaded = stored.clone().map(|bytes| (Version::default(), bytes));
            cx.loaded.insert(key.clone(), loaded);
            change(&mut cx)?;
            if let Some(written) = cx.effects.get_mut().writes.remove(&key) {
                stored = written;
            }
        }

        match stored {
            Some(bytes) => {
                let (value, _unknown) = entity::decode(target.key(), &bytes)?;
                target.set(value);
            }
            None => target.delete(),
        }
        Ok(())
    }
}
