//! What a handler can do besides returning. Nothing takes effect unless the handler succeeds.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pavane_protocol::{EmittingEntity, Name, Payload, Version, check_id};
use serde::Serialize;

use super::call::{Call, Token};
use super::entities::One;
use super::outcome::cut_short;
use crate::model::event::encode;
use crate::record::key::Key;
use crate::turn::input::{Finishing, Start};
use crate::{Entity, Error, Event, Failure, Result, Saga, Step, handler::plain, model::value};

/// Changes one entity, which it finds loaded in the context.
pub(crate) type Change = Arc<dyn Fn(&mut Context) -> Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Effects {
    pub writes: BTreeMap<Key, Option<Bytes>>,
    /// The entities behind `writes`, in the order of their parameters.
    pub written: Vec<(Key, EmittingEntity)>,
    pub changes: Vec<(Key, Change)>,
    pub events: Vec<(Option<Name>, Payload)>,
    pub timers: Vec<Timer>,
    pub starts: Vec<Start>,
    pub finishes: Vec<Finishing>,
    pub messages: Vec<Payload>,
    pub abort: Option<String>,
    /// The first thing that could not be done. It fails the attempt.
    pub failure: Option<Failure>,
}

#[derive(Clone)]
pub(crate) struct Timer {
    pub event: &'static str,
    pub key: Name,
    /// `None` cancels.
    pub set: Option<(Duration, Payload)>,
}

/// Lets a handler emit events, set timers and more, all in the same commit as its other work.
///
/// It also offers everything that a [`Call`] does.
pub struct Context {
    pub(crate) call: Call,
    /// The entities that the handler asked for and has not opened yet.
    pub(crate) loaded: BTreeMap<Key, Option<(Version, Bytes)>>,
    pub(crate) effects: Effects,
}

impl Deref for Context {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

impl Context {
    pub(crate) fn new(call: Call) -> Self {
        Self {
            call,
            loaded: BTreeMap::new(),
            effects: Effects::default(),
        }
    }

    fn attempt<T>(&mut self, result: Result<T, Error>, keep: impl FnOnce(&mut Effects, T)) {
        match result {
            Ok(value) => keep(&mut self.effects, value),
            Err(error) => _ = self.effects.failure.get_or_insert(error.into()),
        }
    }

    /// Publishes an event.
    pub fn emit<E: Event>(&mut self, event: &E) {
        self.attempt(encode(event), |effects, event| {
            effects.events.push((None, event))
        });
    }

    /// Publishes an event addressed to a key, which its handlers get through a bare `#[key]`.
    pub fn send<E: Event>(&mut self, to: &str, event: &E) {
        let event = check_id(to)
            .map_err(Error::from)
            .and_then(|()| encode(event));
        self.attempt(event, |effects, event| {
            effects.events.push((Some(to.into()), event))
        });
    }

    /// Publishes plain JSON to a subject of someone else's stream, with a `Nats-Msg-Id` and no other header.
    pub fn publish(&mut self, subject: &str, body: &impl Serialize) {
        let body = value::write_only(subject, body);
        self.attempt(
            body.and_then(|body| plain::message(subject, body)),
            |effects, message| effects.messages.push(message),
        );
    }

    /// Hands `event` to this service's `#[on(timer)]` handler after a delay. It replaces the timer of the same type
    /// and key.
    pub fn schedule<E: Event>(&mut self, key: &str, after: Duration, event: &E) {
        self.timer::<E>(key, encode(event).map(|event| Some((after, event))));
    }

    /// Cancels the timer of this type and key, if there is one.
    pub fn unschedule<E: Event>(&mut self, key: &str) {
        self.timer::<E>(key, Ok(None));
    }

    fn timer<E: Event>(&mut self, key: &str, set: Result<Option<(Duration, Payload)>, Error>) {
        let set = check_id(key).map_err(Error::from).and(set);
        self.attempt(set, |effects, set| {
            effects.timers.push(Timer {
                event: E::NAME,
                key: key.into(),
                set,
            })
        });
    }

    /// Changes an entity in the commit that records the handler's result. This is how an outside handler writes.
    ///
    /// `change` runs after the handler has returned, and again if the commit has to be redone.
    pub fn update<T: Entity>(
        &mut self,
        key: &str,
        change: impl Fn(&mut One<T>) + Send + Sync + 'static,
    ) {
        let name = Name::from(key);
        self.attempt(
            Key::entity(&self.call.scope, T::NAME, key),
            |effects, key| {
                let chosen = (name, key.clone());
                let change = move |cx: &mut Context| {
                    let mut entity = One::open(cx, chosen.clone())?;
                    change(&mut entity);
                    entity.close(cx)
                };
                effects.changes.push((key, Arc::new(change)));
            },
        );
    }

    /// Starts a saga that this service owns. If the id is taken, nothing is started.
    pub fn start<S: Saga>(&mut self, id: &str, request: &S::Request) {
        self.attempt(Start::new::<S>(id, request), |effects, start| {
            effects.starts.push(start)
        });
    }

    /// Finishes one of this service's waiting steps, as [`Service::finish`](crate::Service::finish) does.
    pub fn finish<T: Step>(
        &mut self,
        _step: T,
        token: Token,
        result: Result<T::Output, T::Rejection>,
    ) {
        self.attempt(Finishing::new::<T>(token, &result), |effects, finish| {
            effects.finishes.push(finish)
        });
    }

    /// Asks the owner to abort the saga that this call belongs to. The owner may have committed it already.
    pub fn abort(&mut self, why: impl Into<String>) {
        let none = || Error::Invalid("`abort` was called outside any saga".into());
        let saga = self.call.origin.saga.as_ref().map(drop).ok_or_else(none);
        self.attempt(saga, |effects, ()| {
            effects.abort = Some(cut_short(why.into()))
        });
    }
}
