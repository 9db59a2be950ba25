//! What a method has asked for besides its answer. The turn applies all of it, or none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pavane_events::{Saga, Step};
use pavane_protocol::{EmittingEntity, Name, Payload, RunId};

use super::context::Context;
use super::failure::Failure;
use super::outcome::Result;
use super::start::Start;
use crate::model::error::Error;
use crate::model::event::encode;
use crate::record::key::Key;

/// Changes one entity, which it finds loaded in the context.
pub(crate) type Change = Arc<dyn Fn(&mut Context) -> Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Effects {
    /// The new bytes of each entity that has changed. `None` deletes the entity.
    pub writes: BTreeMap<Key, Option<Bytes>>,
    /// The entities behind `writes`, in the order of their parameters.
    pub written: Vec<(Key, EmittingEntity)>,
    /// From [`Context::update`]. They run after the method has returned.
    pub changes: Vec<(Key, Change)>,
    /// Each event, and the key that it is addressed to.
    pub events: Vec<(Option<Name>, Payload)>,
    pub timers: Vec<Timer>,
    pub starts: Vec<Start>,
    pub finishes: Vec<Finishing>,
    /// Plain messages for other teams' streams.
    pub messages: Vec<Payload>,
    /// Why the method asks for its saga to be aborted.
    pub abort: Option<String>,
    /// The first effect that could not be recorded. It fails the attempt.
    pub failure: Option<Failure>,
}

impl Effects {
    /// Fails the attempt, unless an earlier effect has already.
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            self.failure = Some(error.into());
        }
    }
}

/// A timer to set or to cancel.
#[derive(Clone)]
pub(crate) struct Timer {
    /// The name of the event that the timer carries.
    pub event: &'static str,
    pub key: Name,
    /// The delay and the event. `None` cancels the timer.
    pub set: Option<(Duration, Payload)>,
}

/// The result of a waiting step, given from outside that step.
#[derive(Clone)]
pub(crate) struct Finishing {
    /// The kind of the step's saga.
    pub kind: Name,
    pub handler: Name,
    pub run: RunId,
    /// Whether `event` is the step's output. If not, it is the step's rejection.
    pub succeeded: bool,
    pub event: Payload,
}

impl Finishing {
    pub fn new<T: Step>(
        run: RunId,
        result: &Result<T::Output, T::Rejection>,
    ) -> Result<Self, Error> {
        let event = match result {
            Ok(output) => encode(output)?,
            Err(rejection) => encode(rejection)?,
        };
        Ok(Self {
            kind: T::Saga::KIND.into(),
            handler: T::Saga::definition().handler_name(T::INDEX),
            run,
            succeeded: result.is_ok(),
            event,
        })
    }

    /// The key of the step's record.
    pub fn key(&self) -> Key {
        Key::step(self.run, &self.handler)
    }
}
