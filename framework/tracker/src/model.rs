//! What the API answers and takes.

use pavane::Vitals;
use pavane::admin::{CommandOutcome, ParkedWork};
use pavane::protocol::{
    Action, Envelope, EventId, HandlerFailure, Json, Manifest, Name, Phase, Precondition, RunId,
    Status, StepSet, StepState, Timestamp, TrackedSaga, parked_job,
};
use serde::{Deserialize, Serialize};

/// The filters of `GET /api/sagas`. An empty one is ignored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// The saga's kind.
    pub kind: String,
    /// Its status.
    pub status: String,
    /// The start of its id, or of the value of a searchable field, in any case.
    pub q: String,
    /// A step that it waits for.
    pub awaits: String,
    /// It started at or after this: a time in RFC 3339, or an age such as `15m`.
    pub since: String,
    /// It started before this.
    pub until: String,
    /// How many to list, up to 1,000.
    pub limit: String,
    /// The `next` of the page before.
    pub cursor: String,
}

/// One page of sagas, newest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SagaList {
    /// The sagas.
    pub sagas: Vec<SagaSummary>,
    /// The cursor of the next page, if there is one.
    pub next: Option<RunId>,
}

/// A saga, in brief.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SagaSummary {
    /// Its kind.
    pub kind: Name,
    /// Its business id.
    pub id: Name,
    /// Which run of that id.
    pub run: RunId,
    /// Where it stands.
    pub status: Status,
    /// Why it was aborted, if it was.
    pub cause: Option<String>,
    /// The time of its first event.
    pub started: Timestamp,
    /// When it was settled.
    pub ended: Option<Timestamp>,
    /// The steps that have to act next.
    pub awaits: Vec<Name>,
    /// The steps whose compensation or completion an operator discarded. The saga settles without them.
    #[serde(default)]
    pub discarded: Vec<Name>,
}

impl SagaSummary {
    pub(crate) fn of(track: &TrackedSaga) -> Self {
        let saga = &track.saga;
        let cause = match &track.verdict {
            Some(pavane::protocol::RawVerdict::Abort(cause)) => Some(cause.to_string()),
            _ => None,
        };
        let names = |steps: StepSet| {
            steps
                .iter()
                .map(|step| saga.plan.step(step).name.clone())
                .collect()
        };
        Self {
            kind: saga.kind.clone(),
            id: saga.id.clone(),
            run: saga.run,
            status: track.status(),
            cause,
            started: track.started,
            ended: track.settled_at,
            awaits: names(track.waiting_for()),
            discarded: names(track.discarded),
        }
    }

    /// Says in words what was left undone because an operator discarded it, if anything was.
    pub fn shortfall(&self) -> Option<String> {
        let (done, method) = if self.cause.is_some() {
            ("undone", "compensation")
        } else {
            ("completed", "completion")
        };
        match self.discarded.as_slice() {
            [] => None,
            [step] => Some(format!("{step} was not {done}: its {method} was discarded")),
            steps => Some(format!(
                "{} were not {done}: their {method}s were discarded",
                steps.join(", ")
            )),
        }
    }
}

/// A saga, in full. If it is older than the stream, some or all of its events may be missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SagaDetail {
    /// All that a list says of it.
    #[serde(flatten)]
    pub summary: SagaSummary,
    /// When its owner gives up.
    pub deadline: Option<Timestamp>,
    /// Its plan's steps.
    pub steps: Vec<StepDetail>,
    /// The steps that have to act next.
    pub waiting_for: Vec<Awaited>,
    /// Its events, each after its cause.
    pub events: Vec<EventDetail>,
    /// Its parked work.
    pub parked: Vec<ParkedItem>,
    /// The kind and id of the saga whose step it is.
    pub parent: Option<(Name, Name)>,
    /// The kinds and ids of its child sagas.
    pub children: Vec<(Name, String)>,
    /// Other runs of the same id, newest first.
    pub other_runs: Vec<RunId>,
    /// The id of its trace.
    pub trace_id: Option<String>,
}

/// One step of one saga.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepDetail {
    /// Its name in the plan.
    pub name: Name,
    /// The service that serves it, if one is known.
    pub service: Option<Name>,
    /// Where it stands.
    pub state: StepState,
    /// The steps that it comes after.
    pub after: Vec<Name>,
    /// Its phase and its parking, for an order about it.
    pub seen: Precondition,
}

/// A step that a saga waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Awaited {
    /// Its name in the plan.
    pub step: Name,
    /// The service that serves it, if one is known.
    pub service: Option<Name>,
    /// When it should have answered.
    pub due: Option<Timestamp>,
    /// Its last error, if it is failing.
    pub error: Option<String>,
}

/// One event of a saga.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventDetail {
    /// Its id.
    pub id: EventId,
    /// Its wire name.
    pub name: Name,
    /// The service that emitted it.
    pub service: Name,
    /// When.
    pub time: Timestamp,
    /// The event that led to it.
    pub cause: Option<EventId>,
    /// What it means, in words.
    pub summary: String,
    /// `good`, `bad`, `undo` or `plain`.
    pub tone: Name,
    /// Its body, with secret fields masked.
    pub body: Json,
}

/// Work that waits for a person.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedItem {
    /// The event that announced it.
    pub id: EventId,
    /// The service that holds it.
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
    /// Names it in an order, which is refused if the work has been released or parked again since.
    pub job: String,
}

impl ParkedItem {
    pub(crate) fn of(event: &Envelope, trouble: HandlerFailure) -> Self {
        let saga = event
            .saga
            .as_ref()
            .map(|saga| (saga.kind.clone(), saga.id.clone()));
        Self::new(event.id, event.source.clone(), event.time, saga, trouble)
    }

    pub(crate) fn from_store(
        service: &Name,
        ParkedWork {
            id,
            failure: trouble,
            saga,
        }: ParkedWork,
    ) -> Self {
        Self::new(
            id,
            service.clone(),
            crate::fold::minted_at(id.0),
            saga,
            trouble,
        )
    }

    fn new(
        id: EventId,
        service: Name,
        time: Timestamp,
        saga: Option<(Name, Name)>,
        trouble: HandlerFailure,
    ) -> Self {
        let HandlerFailure {
            job,
            handler,
            step,
            phase,
            attempts,
            error,
        } = trouble;
        let needs_outcome = step.is_some() && matches!(phase, Phase::Forward | Phase::Then);
        let job = parked_job(&job, phase, id);
        Self {
            id,
            service,
            handler,
            phase,
            needs_outcome,
            error,
            attempts,
            time,
            saga,
            job,
        }
    }
}

/// The answer of `GET /api/parked`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedList {
    /// Oldest first, up to 1,000.
    pub parked: Vec<ParkedItem>,
    /// The cursor of the next page, if there is one.
    pub next: Option<EventId>,
}

/// One service, in `GET /api/services`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceDetail {
    /// Its name.
    pub name: Name,
    /// What it handles.
    pub manifest: Manifest,
    /// How it is, unless no replica answers.
    pub vitals: Option<Vitals>,
    /// Why that is not known, if a replica answered with a problem.
    pub problem: Option<String>,
}

/// The body of `POST /api/orders`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    /// Who asks.
    pub by: String,
    /// Their reason.
    pub why: String,
    /// Each service, and what it is asked to do.
    pub actions: Vec<(String, Action)>,
    /// What they saw of the step or the saga that the actions name. A parked item's `job` says that by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<Precondition>,
}

/// What came of one order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// What was done.
    Done(String),
    /// Why nothing was.
    Refused(String),
    /// The service has not answered yet. It carries the order out or refuses it when it next runs.
    Sent,
}

impl From<CommandOutcome> for Outcome {
    fn from(outcome: CommandOutcome) -> Self {
        match outcome {
            CommandOutcome::Done(account) => Self::Done(account),
            CommandOutcome::Refused(reason) => Self::Refused(reason),
            CommandOutcome::Sent => Self::Sent,
        }
    }
}
