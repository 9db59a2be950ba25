//! What led to a piece of work.

use pavane_protocol::{EmittingEntity, Envelope, EventId, Name, SagaRef, Trace};
use serde::{Deserialize, Serialize};

/// What a piece of work keeps of the event that led to it. The events that the work emits inherit
/// their cause, saga and trace from this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub event: Option<EventId>,
    pub saga: Option<SagaRef>,
    /// The key that the event or timer was addressed to.
    pub to: Option<Name>,
    pub emitter: Option<EmittingEntity>,
    pub trace: Trace,
}

impl Origin {
    pub fn of(event: &Envelope) -> Self {
        Self {
            event: Some(event.id),
            saga: event.saga.clone(),
            to: event.to.clone(),
            emitter: event.emitter.clone(),
            trace: event.trace.clone(),
        }
    }

    /// For work that belongs to a saga, and that no event led to.
    pub fn in_saga(saga: Option<SagaRef>) -> Self {
        Self {
            saga,
            ..Self::default()
        }
    }

    pub fn saga_id(&self) -> Option<&str> {
        self.saga.as_ref().map(|saga| saga.id.as_str())
    }
}
