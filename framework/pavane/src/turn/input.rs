//! What a turn can be given, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pavane_protocol::stored::{As, Envelope1};
use pavane_protocol::{
    Cancellation, Cause, Envelope, EventId, Finish, Json, Name, OperatorCommand, Payload,
    RawVerdict, RunId, Signal, Timestamp, Trace, Version,
};
use serde::{Deserialize, Serialize};

use crate::handler::call::Origin;
use crate::handler::effects::Effects;
pub(crate) use crate::handler::effects::Finishing;
use crate::handler::method::Answer;
use crate::handler::registry::Handler;
pub(crate) use crate::handler::start::Start;
use crate::record::Work;
use crate::record::key::Key;
use crate::{Context, Error, Result};
use pavane_events::dynamic::SagaDefinition;

#[allow(
    clippy::large_enum_variant,
    reason = "the large one is as common as the small"
)]
pub(crate) enum Input {
    Event(Arrival),
    Task(Key, Act),
}

#[derive(Clone)]
pub(crate) struct Arrival {
    pub event: Arc<Envelope>,
    pub manner: Manner,
    /// For a replay: the one handler that is offered the event, however recently it was added.
    pub only: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Manner {
    Usual,
    /// It keeps coming back, so it may be what kills the process.
    Suspect,
    /// From a second reading of history, where an event that is too old to judge is passed over.
    History,
    /// Made here just now, or vouched for by a person.
    Trusted,
}

impl Arrival {
    pub fn is_for(&self, handler: &Handler) -> bool {
        self.only.as_ref().is_none_or(|only| *only == handler.name)
    }
}

impl Input {
    pub fn event(event: impl Into<Arc<Envelope>>, manner: Manner) -> Self {
        Self::Event(Arrival {
            event: event.into(),
            manner,
            only: None,
        })
    }

    /// Roughly what it adds to a turn.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Event(arrival) => arrival.event.payload.body.0.len(),
            Self::Task(_, Act::Start(start)) => start.request.body.0.len(),
            Self::Task(_, Act::Renew { bytes, .. }) => *bytes,
            Self::Task(..) => 0,
        }
    }
}

/// One thing to do to one record.
#[derive(Clone)]
pub(crate) enum Act {
    /// The record may be due.
    Due,
    Start(Start),
    Cancel(Cancel),
    /// For an owner.
    Report(Arc<Envelope>, Signal),
    /// For a child's owner: whether its parent committed.
    Inherit(pavane_protocol::VerdictKind, Origin),
    /// For a step or guest.
    Hear(Arc<Handler>, Arrival, Signal),
    /// For a step or guest that this build has no handler for: the verdict.
    Owed(Signal),
    /// For a guest or reaction: its event.
    Invite(Arc<Handler>, Arrival),
    /// For a step: its child has succeeded, with these events.
    ChildReady(Vec<Payload>, Origin),
    /// For a step: its child has a verdict, and perhaps is settled.
    ChildDecided {
        decision: RawVerdict,
        ended: bool,
        origin: Origin,
    },
    Finish(Finishing),
    /// For a guest of this name: it has already done its part, outside.
    Join(Name, pavane_protocol::SagaRef, Payload),
    /// Sets or cancels a timer.
    Timer(Option<(Name, Duration, Payload, Origin)>),
    /// The owner has forgotten the record's saga.
    Forget,
    /// There is room for a queued job.
    Wake,
    /// Runs a claimed job in this turn, which is its own.
    Alone(u64),
    /// Extends a claim. The size is that of the events that its record holds.
    Renew {
        token: u64,
        bytes: usize,
    },
    /// A claimed outside call was not made, because its saga was aborted or halted first.
    Recall(u64),
    /// An outside call is over.
    Return(u64, Box<Result<(Answer, Effects, Trace)>>),
    Update(Update),
    OperatorCommand(Arc<Envelope>, OperatorCommand),
    /// Parks a result that no step used, unless that has been done.
    Unused(Box<Work>, String),
    /// Parks what cannot be handled at all.
    Hold(Held, String),
}

/// What is parked without any handler having run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Held {
    Unreadable {
        subject: String,
        headers: Vec<(String, String)>,
        body: Bytes,
        time: Timestamp,
    },
    /// The event is too old to judge, or the store refuses what it leads to.
    Unhandled(#[serde(with = "As::<Box<Envelope1>>")] Box<Envelope>),
    /// The server refused this event of ours.
    Unsendable(#[serde(with = "As::<Box<Envelope1>>")] Box<Envelope>),
}

#[derive(Clone)]
pub(crate) struct Cancel {
    pub saga: SagaDefinition,
    pub id: Name,
    pub cause: Cause,
}

/// Code outside a handler that changes an entity, or only emits.
#[derive(Clone)]
pub(crate) struct Update {
    /// The user's key of the entity that the task names, if it names one.
    pub key: Option<Name>,
    /// Where the answer is kept, so that a repeat of the request gets it again.
    pub answer: Option<Key>,
    /// The version that the caller read, which is `None` if they saw no entity.
    pub expected: Option<Option<Version>>,
    pub trace: Trace,
    pub run: Run,
}

pub(crate) type Run = Arc<dyn Fn(&mut Context) -> Result<Json> + Send + Sync>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Updated {
    pub answer: Json,
    pub version: Option<Version>,
    pub events: Vec<EventId>,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Reply {
    #[default]
    Done,
    Started {
        run: RunId,
        is_new: bool,
    },
    Cancelled(Cancellation),
    Finished(Finish),
    /// Whether the claim is still the caller's.
    Renewed(bool),
    /// And whether it is the answer to an earlier request.
    Updated(Updated, bool),
    Refused(Error),
}
