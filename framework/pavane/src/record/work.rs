//! What a service stores about one handler's dealings with one saga, event or timer.

use pavane_protocol::{
    Cause, EventId, Name, Participant, Payload, Phase, RunId, SagaRef, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::key::{Key, Scope, Tag};
use super::{Origin, RecordKey, SagaKey};
use pavane_protocol::handler_name;

/// The names under which work is stored that none of the user's handlers does.
pub(crate) mod built_in {
    /// An event that was parked before any handler could be chosen.
    pub const DEAD_LETTER: &str = "pavane:held";
    /// An operator command.
    pub const OPERATOR_COMMAND: &str = "pavane:order";
    /// A result from `finish` that no step used.
    pub const UNUSED_RESULT: &str = "pavane:unused";
}

pub(crate) type WorkKey = RecordKey<Work>;

/// One handler's state for one saga, event or timer. Its key tells which:
///
/// - [`Work::step_key`]: a step or a guest. It stays until the saga's owner has forgotten the run.
/// - [`Work::inbox_key`]: a reaction. Once that is done the record is emptied, and stays for the
///   horizon as the *inbox record* by which a duplicate of the event is recognised.
/// - [`Work::timer_key`]: a timer. It is deleted once its handler has run.
///
/// Whatever else has to wait for an operator is stored as a parked reaction of a [`built_in`]
/// handler, so that one list and one set of commands serve for all parked work.
///
/// A new field has to be stored in the trailer: see `format/bodies.rs`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    pub handler: Name,
    /// Stands for the work in its idempotency keys: the saga's run, or else the event. A step that
    /// has had only a `finish` so far has none.
    pub identity: Option<EventId>,
    pub scope: Scope,
    pub origin: Origin,
    /// The protocol's state machine. A reaction or timer uses it as a guest with no saga would.
    pub step: Participant,
    /// The events that its methods may yet need.
    pub payloads: Vec<Payload>,
    /// What `finish` brought, until the step has used it.
    pub result: Option<StepResult>,
    pub child: Option<SagaKey>,
    /// Why the saga was aborted, until the compensation has run.
    pub abort: Option<Cause>,
    pub job: Option<Job>,
    /// The time of the latest event that it has received. The record outlives that by the horizon.
    pub latest: Timestamp,
    /// Whether it may be deleted once it has nothing left to do.
    pub is_forgettable: bool,
    /// What the builds that ran its forward phase have promised. A record of format 1 does not say.
    pub owes: Option<Obligations>,
    /// A build that allows only one attempt has made it.
    pub is_at_most_once: bool,
    /// The kind of result that `finish` accepted. It stays when the result is used or parked.
    pub accepted: Option<ResultKind>,
}

/// The result that someone outside gives a waiting step.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StepResult {
    pub kind: ResultKind,
    pub event: Payload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResultKind {
    Rejection,
    Success,
}

/// What a step or guest has to do about a verdict, whichever build is running by then.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Obligations {
    pub completion: bool,
    pub compensation: bool,
}

/// A method of the handler that has yet to succeed.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub phase: Phase,
    /// The attempts that have failed.
    pub attempts: u32,
    /// The last attempt's error.
    pub error: String,
    pub state: JobState,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JobState {
    /// It is to run in this turn, and is never committed in this state. A job that is not `trusted`
    /// may have killed a process, so it is claimed first and then runs in a turn of its own.
    Ready { trusted: bool },
    /// It runs at this time.
    Later(Timestamp),
    /// It waits for room under its handler's concurrency limit. The time matters only if the
    /// replica that queued it dies.
    Queued(Timestamp),
    /// A replica is running it.
    Claimed(Claim),
    /// It waits for an operator. This is the event that announced it.
    Parked(EventId),
}

/// A replica's hold on a job. If it lapses, the attempt counts as failed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub token: ClaimToken,
    pub holder: Name,
    pub since: Timestamp,
    pub until: Timestamp,
}

/// Tells one claim from another, so that a replica whose claim has lapsed cannot record a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClaimToken(pub u64);

impl Work {
    /// Run ids rise with time, so the records of new steps are written side by side.
    pub fn step_key(run: RunId, handler: &str) -> WorkKey {
        RecordKey::new(Tag::Step, &[run.0.as_bytes(), handler.as_bytes()])
    }

    /// The prefix of the keys of a run's steps and guests.
    pub fn step_keys_of(run: RunId) -> Key {
        Key::new(Tag::Step, &[run.0.as_bytes()])
    }

    pub fn first_step_key(saga: &SagaRef) -> WorkKey {
        let handler = handler_name::step(&saga.kind, &saga.plan.step(0).name);
        Self::step_key(saga.run, &handler)
    }

    pub fn inbox_key(event: EventId, handler: &str) -> WorkKey {
        RecordKey::new(Tag::Inbox, &[event.0.as_bytes(), handler.as_bytes()])
    }

    /// `event` is the name of the timer's event, and `key` the key that the user gave it.
    pub fn timer_key(event: &str, key: &str) -> WorkKey {
        RecordKey::new(Tag::Timer, &[event.as_bytes(), b"\0", key.as_bytes()])
    }

    /// The record that lists parked work, and holds its key. `parking` is the event that announced
    /// it.
    pub fn parked_key(parking: EventId) -> RecordKey<WorkKey> {
        RecordKey::new(Tag::Parked, &[parking.0.as_bytes()])
    }

    /// Adds what the running build promises. Any attempt may have had its effect, so no earlier
    /// promise is dropped.
    pub fn promise(&mut self, more: Obligations) {
        let owes = self.owes.get_or_insert(more);
        owes.completion |= more.completion;
        owes.compensation |= more.compensation;
    }

    pub fn job_state(&self) -> Option<&JobState> {
        self.job.as_ref().map(|job| &job.state)
    }

    /// The phase of its job, or the forward phase if it has none.
    pub fn phase(&self) -> Phase {
        self.job.as_ref().map_or(Phase::Forward, |job| job.phase)
    }

    pub fn failed_attempts(&self) -> u32 {
        self.job.as_ref().map_or(0, |job| job.attempts)
    }

    pub fn claim(&self) -> Option<&Claim> {
        match self.job_state() {
            Some(JobState::Claimed(claim)) => Some(claim),
            _ => None,
        }
    }

    pub fn is_claimed_with(&self, token: ClaimToken) -> bool {
        self.claim().is_some_and(|claim| claim.token == token)
    }

    /// The event that announced its parking, if it is parked.
    pub fn parking(&self) -> Option<EventId> {
        match self.job_state() {
            Some(JobState::Parked(parking)) => Some(*parking),
            _ => None,
        }
    }

    /// Moves its job to a state, and keeps the count of attempts. If it has no job, it gets one for
    /// `phase`.
    pub fn set_job_state(&mut self, phase: Phase, state: JobState) -> &mut Job {
        let job = self.job.get_or_insert(Job {
            phase,
            attempts: 0,
            error: String::new(),
            state: JobState::Ready { trusted: false },
        });
        job.state = state;
        job
    }
}
