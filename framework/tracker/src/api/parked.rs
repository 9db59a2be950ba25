//! Parked work.

use pavane::admin::ParkedWork;
use pavane::protocol::{Envelope, EventId, HandlerFailure, Name, Phase, Timestamp, parked_job};
use serde::{Deserialize, Serialize};

use crate::time::created_at;

/// The answer of `GET /api/parked`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedList {
    /// Oldest first, up to 1,000.
    pub parked: Vec<ParkedItem>,
    /// The cursor of the next page, if there is one.
    pub next: Option<EventId>,
}

/// Failed work that waits for an operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedItem {
    /// The event that announced it.
    pub id: EventId,
    /// The service that parked it.
    pub service: Name,
    /// Its handler.
    pub handler: Name,
    /// Which of the handler's methods failed.
    pub phase: Phase,
    /// Whether it is a plan's step that has yet to succeed or reject.
    pub needs_outcome: bool,
    /// The last error.
    pub error: String,
    /// How many attempts failed.
    pub attempts: u32,
    /// When it was parked.
    pub time: Timestamp,
    /// The kind and id of its saga.
    pub saga: Option<(Name, Name)>,
    /// Names it in an operator command, which is refused if the work has been released or parked
    /// again since.
    pub job: String,
}

impl ParkedItem {
    /// The work that this event announces as parked.
    pub(crate) fn from_notice(event: &Envelope, failure: HandlerFailure) -> Self {
        let saga = event.saga.as_ref();
        let work = ParkedWork {
            id: event.id,
            failure,
            saga: saga.map(|saga| (saga.kind.clone(), saga.id.clone())),
        };
        Self::new(&event.source, work, event.time)
    }

    /// Work that a service has listed from its store.
    pub(crate) fn from_store(service: &Name, work: ParkedWork) -> Self {
        let time = created_at(work.id.0);
        Self::new(service, work, time)
    }

    fn new(service: &Name, work: ParkedWork, time: Timestamp) -> Self {
        let failure = work.failure;
        let is_before_outcome = matches!(failure.phase, Phase::Forward | Phase::Then);
        Self {
            id: work.id,
            service: service.clone(),
            handler: failure.handler,
            phase: failure.phase,
            needs_outcome: failure.step.is_some() && is_before_outcome,
            error: failure.error,
            attempts: failure.attempts,
            time,
            saga: work.saga,
            job: parked_job(&failure.job, failure.phase, work.id),
        }
    }
}
