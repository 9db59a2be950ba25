//! What a turn can be given.

use std::sync::Arc;

use pavane_protocol::{Envelope, EventId, Name, Timestamp, Trace};

use super::command::Command;
use crate::Result;
use crate::bus::StoredMessage;
use crate::handler::effects::Effects;
use crate::handler::method::Answer;
use crate::record::key::Key;
use crate::record::{ClaimToken, DeadLetter, Work, WorkKey, built_in};

#[allow(
    clippy::large_enum_variant,
    reason = "the large one is as common as the small"
)]
pub(crate) enum Input {
    /// An event from a stream.
    Event(Delivery),
    /// A request whose sender waits for a reply.
    Command(Command),
    /// The scheduler has found this record to be due.
    Due(Key),
    /// Something has happened to this work's job outside any turn.
    Job(WorkKey, JobUpdate),
    /// Something that no handler can be given, and that is to be parked.
    DeadLetter(NewDeadLetter),
}

/// An event, and how it came to be here.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub event: Arc<Envelope>,
    pub provenance: Provenance,
    /// For a replay: the one handler that is offered the event, however recently it was added.
    pub only_handler: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// It comes from the stream. If it is too old to tell from a duplicate, it is parked.
    Usual,
    /// It keeps being delivered again, so it may be what kills the process.
    Suspect,
    /// It comes from a second reading of the stream. If it is too old to tell from a duplicate, it
    /// is ignored.
    History,
    /// It was made here just now, or an operator has vouched for it, so its age does not matter.
    Trusted,
}

#[derive(Clone)]
pub(crate) enum JobUpdate {
    /// There is room for the job, which was queued.
    HasRoom,
    /// The job is claimed with this token, and is to run in this turn, which it has to itself.
    RunAlone(ClaimToken),
    /// The claimed outside call was not made, because its saga was aborted or cancelled first.
    CallNotMade(ClaimToken),
    /// The claimed outside call is over.
    CallReturned(ClaimToken, Box<Result<CallResult>>),
}

/// What an outside call that did not fail has to record.
#[derive(Clone)]
pub(crate) struct CallResult {
    pub answer: Answer,
    pub effects: Effects,
    pub trace: Trace,
}

#[derive(Clone)]
pub(crate) struct NewDeadLetter {
    pub key: WorkKey,
    pub letter: DeadLetter,
    /// What to tell the operator.
    pub error: String,
}

impl NewDeadLetter {
    /// Only the first dead letter with a given `id` is parked.
    pub fn new(id: EventId, letter: DeadLetter, error: String) -> Self {
        Self {
            key: Work::inbox_key(id, built_in::DEAD_LETTER),
            letter,
            error,
        }
    }
}

impl Delivery {
    pub fn new(event: impl Into<Arc<Envelope>>, provenance: Provenance) -> Self {
        Self {
            event: event.into(),
            provenance,
            only_handler: None,
        }
    }

    /// Whether this handler may be offered the event.
    pub fn is_for(&self, handler: &str) -> bool {
        self.only_handler
            .as_ref()
            .is_none_or(|only| only == handler)
    }
}

impl Input {
    pub fn event(event: impl Into<Arc<Envelope>>, provenance: Provenance) -> Self {
        Self::Event(Delivery::new(event, provenance))
    }

    /// The event in a message of the event stream, or a dead letter if it holds none.
    pub fn from_message(stored: &StoredMessage, provenance: Provenance) -> Self {
        match stored.event() {
            Ok(event) => Self::event(event, provenance),
            Err(error) => Self::unreadable(stored, &error),
        }
    }

    /// A dead letter for a message that holds no event.
    pub fn unreadable(stored: &StoredMessage, error: &str) -> Self {
        let message = stored.message();
        let position = format!("{}@{}", stored.sequence, stored.time);
        Self::dead_letter(
            EventId::derived(&message.subject, position.as_bytes()),
            DeadLetter::unreadable(message, stored.time),
            format!(
                "message {} on {} cannot be read: {error}",
                stored.sequence, message.subject
            ),
        )
    }

    /// See [`NewDeadLetter::new`].
    pub fn dead_letter(id: EventId, letter: DeadLetter, error: String) -> Self {
        Self::DeadLetter(NewDeadLetter::new(id, letter, error))
    }

    /// Roughly how much it adds to a turn.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Event(delivery) => delivery.event.payload.body.0.len(),
            Self::Command(Command::Start(start)) => start.request.body.0.len(),
            Self::Command(Command::RenewClaim(renew)) => renew.bytes,
            _ => 0,
        }
    }

    /// Whether it is an event of a saga whose deadline has passed.
    pub(super) fn is_past_deadline(&self, now: Timestamp) -> bool {
        if let Self::Event(delivery) = self
            && let Some(saga) = &delivery.event.saga
        {
            return saga.deadline.is_some_and(|deadline| deadline < now);
        }
        false
    }
}
