//! What a method has asked for besides its answer. The turn applies all of it, or none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use pavane_protocol::{EmittingEntity, Name, Payload};

use super::context::Context;
use super::failure::Failure;
use super::outcome::Result;
use super::requests::{FinishStep, StartSaga};
use crate::model::error::Error;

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
    pub starts: Vec<StartSaga>,
    pub finishes: Vec<FinishStep>,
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
