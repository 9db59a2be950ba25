//! What a turn has yet to do.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Envelope, Name, OperatorCommand, Payload, RawVerdict, Signal, VerdictKind};

use super::command::Command;
use super::input::{Delivery, JobUpdate, NewDeadLetter};
use super::replies::Caller;
use crate::handler::registered::Handler;
use crate::record::key::Key;
use crate::record::{Origin, SagaKey, Work, WorkKey};

/// A part of a turn that needs to change a record which may not be loaded leaves a [`Task`] here.
/// The next wave loads the task's records, and applies it.
#[derive(Default)]
pub(super) struct Agenda {
    tasks: Vec<Task>,
    changed_work: Vec<ChangedWork>,
}

/// Work whose state machine may now call for something.
pub(super) struct ChangedWork {
    pub key: WorkKey,
    /// The event that changed it may be what kills the process.
    pub is_suspect: bool,
}

/// One thing to do to one record.
pub(super) enum Task {
    Command {
        command: Command,
        /// A command that a handler gave has no caller to answer.
        caller: Option<Caller>,
    },
    Due(Key),
    Job(WorkKey, JobUpdate),
    Owner(SagaKey, OwnerMessage),
    Participant(WorkKey, ParticipantMessage),
    /// Sets a timer, or with `None` cancels it.
    Timer(WorkKey, Option<NewTimer>),
    Operator(OperatorRequest),
    DeadLetter(NewDeadLetter),
    /// Parks work that no handler will do, unless its record exists.
    ParkOnce {
        key: WorkKey,
        work: Box<Work>,
        error: String,
    },
    Delete(Key),
}

pub(super) enum OwnerMessage {
    /// What a participant says, and the event that carried it.
    Signal(Arc<Envelope>, Signal),
    /// For a child saga: the verdict on its parent.
    ParentVerdict(VerdictKind, Origin),
}

pub(super) enum ParticipantMessage {
    /// For a guest or a reaction: the event that it handles.
    Trigger(Arc<Handler>, Delivery),
    /// For a step or a guest: a signal of its saga.
    Signal(Arc<Handler>, Delivery, Signal),
    /// For a step or a guest whose handler this build lacks: its saga's verdict.
    VerdictWithoutHandler(Signal),
    /// For a step: every step of its child saga has succeeded.
    ChildReady {
        outputs: Vec<Payload>,
        origin: Origin,
    },
    /// For a step: its child saga has a verdict.
    ChildVerdict {
        verdict: RawVerdict,
        is_settled: bool,
        origin: Origin,
    },
    /// For a step or a guest: the owner has forgotten the run.
    RunForgotten,
}

pub(super) struct NewTimer {
    pub handler: Name,
    pub delay: Duration,
    pub event: Payload,
    pub origin: Origin,
}

pub(super) struct OperatorRequest {
    /// The inbox record that shows that the command has been answered.
    pub inbox: WorkKey,
    pub event: Arc<Envelope>,
    /// The command, or why this build cannot read it.
    pub command: Result<OperatorCommand, String>,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.changed_work.is_empty()
    }

    pub fn push(&mut self, task: Task) {
        self.tasks.push(task);
    }

    /// Adds a command of a handler's.
    pub fn push_command(&mut self, command: Command) {
        self.push(Task::Command {
            command,
            caller: None,
        });
    }

    pub fn take_tasks(&mut self) -> Vec<Task> {
        std::mem::take(&mut self.tasks)
    }

    pub fn note_changed(&mut self, work: ChangedWork) {
        self.changed_work.push(work);
    }

    pub fn take_changed_work(&mut self) -> Vec<ChangedWork> {
        std::mem::take(&mut self.changed_work)
    }
}

impl Task {
    /// Adds the records that have to be loaded before it is applied.
    pub fn add_keys(&self, keys: &mut Vec<Key>) {
        match self {
            Self::Command { command, .. } => command.add_keys(keys),
            Self::Due(key) | Self::Delete(key) => keys.push(key.clone()),
            Self::Job(key, _)
            | Self::Participant(key, _)
            | Self::Timer(key, _)
            | Self::ParkOnce { key, .. } => keys.push(key.untyped()),
            Self::Operator(request) => keys.push(request.inbox.untyped()),
            Self::DeadLetter(letter) => keys.push(letter.key.untyped()),
            Self::Owner(key, message) => {
                keys.push(key.untyped());
                // This may bring on a commit, for which the first step has a completion. Loading
                // that step now saves a round trip.
                if let OwnerMessage::Signal(event, Signal::Succeeded { completing, .. }) = message
                    && completing.contains(0)
                    && let Some(saga) = &event.saga
                {
                    keys.push(Work::first_step_key(saga).untyped());
                }
            }
        }
    }
}
