//! What operators tell services.

use serde::de::value::{self, StrDeserializer};
use serde::{Deserialize, Serialize};

use crate::{EventId, Json, Name, Phase, RunId};

/// An operator's request to one service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperatorCommand {
    /// Who asks.
    pub by: String,
    /// Their reason.
    pub why: String,
    /// What they ask for.
    pub action: Action,
    /// What they saw when they asked. Tools of release 0.1 leave it out, and services of that release ignore it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<Precondition>,
}

impl OperatorCommand {
    /// An order. If its target is a [`parked_job`], it holds only for that phase and that parking.
    pub fn new(by: impl Into<String>, why: impl Into<String>, mut action: Action) -> Self {
        let mut seen = None;
        // The job travels bare, since that is the only form that every release reads.
        if let Action::Retry(target) | Action::Discard(target) | Action::Resolve(target, _) =
            &mut action
            && let Target::Job(job) = target
            && let Some((bare, phase, parking)) = read_parked_job(job)
        {
            seen = Some(Precondition::Work {
                phase,
                parking: Some(parking),
            });
            *job = bare;
        }
        Self {
            by: by.into(),
            why: why.into(),
            action,
            seen,
        }
    }
}

/// What an operator saw when they gave an order. The order is refused if that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precondition {
    /// For a retry, a discard or a resolve.
    Work {
        /// The phase that the work was in.
        phase: Phase,
        /// The event that announced its parking, if it was parked.
        parking: Option<EventId>,
    },
    /// For an abort: the saga's run. An id that is started again gets another.
    Run(RunId),
}

/// Names one parking of a job, for [`Target::Job`]. If the job is parked again, it gets another name.
pub fn parked_job(job: &str, phase: Phase, parking: EventId) -> String {
    format!("{job}.{phase}.{parking}")
}

fn read_parked_job(text: &str) -> Option<(String, Phase, EventId)> {
    let (job, rest) = text.trim().split_once('.')?;
    let (phase, parking) = rest.split_once('.')?;
    let phase = Phase::deserialize(StrDeserializer::<value::Error>::new(phase)).ok()?;
    Some((job.into(), phase, parking.parse().ok()?))
}

/// What an operator can ask for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Try failed work again now, with a fresh count of attempts.
    Retry(Target),
    /// Drop failed work. A step's forward phase counts as failed, which aborts its saga. So this is refused for a step
    /// past the pivot, and for a pivot that has begun.
    Discard(Target),
    /// Record an outcome that a person brought about.
    Resolve(Target, Resolution),
    /// Abort a saga that the service owns.
    Abort {
        /// The saga's kind.
        kind: Name,
        /// Its id.
        id: String,
    },
    /// Fill a view again beside the old one, then swap it in.
    Rebuild(Name),
    /// Offer a stretch of the stream to a handler or view again. It handles only what it has not handled.
    Replay {
        /// The handler or view.
        handler: Name,
        /// The first stream sequence.
        from: u64,
        /// Only the events of the saga with this id.
        saga: Option<String>,
    },
}

/// The work that an action is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A [`parked_job`], or a bare [`HandlerFailure::job`](crate::HandlerFailure::job).
    Job(String),
    /// A step of a run, failed or not.
    Step(RunId, Name),
}

/// An outcome given by hand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// A compensation, completion or reaction is done.
    Done,
    /// A step succeeded with this event body.
    Succeeded(Json),
    /// A step rejected with this event body.
    Rejected(Json),
}
