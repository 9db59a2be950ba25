//! The commands that operators send to services: retry, discard, resolve, abort, rebuild and
//! replay.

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
    /// What the operator saw when they asked. Tools of release 0.1 leave this out, and services of
    /// that release ignore it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<Precondition>,
}

impl OperatorCommand {
    /// Makes a command. If its target is a [`parked_job`], the command applies only to that phase
    /// and that parking.
    pub fn new(by: impl Into<String>, why: impl Into<String>, mut action: Action) -> Self {
        let mut seen = None;
        // Not every release can read the name of a parking. So the target keeps only the job's id,
        // and the rest travels as the precondition.
        if let Some(Target::Job(name)) = action.target_mut()
            && let Some(parked) = ParkedJob::parse(name)
        {
            seen = Some(Precondition::Work {
                phase: parked.phase,
                parking: Some(parked.parking),
            });
            *name = parked.job;
        }
        Self {
            by: by.into(),
            why: why.into(),
            action,
            seen,
        }
    }
}

/// What an operator saw when they gave a command. The command is refused if that has changed.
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
    /// For an abort: the saga's run. A saga that is started again gets a new run.
    Run(RunId),
}

/// Names one parking of a job, for [`Target::Job`]. If the job is parked again, it gets another
/// name.
pub fn parked_job(job: &str, phase: Phase, parking: EventId) -> String {
    format!("{job}.{phase}.{parking}")
}

/// The parts of a name that [`parked_job`] made.
struct ParkedJob {
    job: String,
    phase: Phase,
    parking: EventId,
}

impl ParkedJob {
    fn parse(name: &str) -> Option<Self> {
        let (job, rest) = name.trim().split_once('.')?;
        let (phase, parking) = rest.split_once('.')?;
        Some(Self {
            job: job.into(),
            phase: Phase::deserialize(StrDeserializer::<value::Error>::new(phase)).ok()?,
            parking: parking.parse().ok()?,
        })
    }
}

/// What an operator can ask for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Try failed work again now, with a fresh count of attempts.
    Retry(Target),
    /// Drop failed work. Dropping a step's forward phase makes the step fail, which aborts its
    /// saga. That is refused for a step past the pivot, and for a pivot that has begun.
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
    /// Offer part of the stream to a handler or view again. It skips the events that it has
    /// handled.
    Replay {
        /// The handler or view.
        handler: Name,
        /// The first stream sequence.
        from: u64,
        /// Only the events of the saga with this id.
        saga: Option<String>,
    },
}

impl Action {
    fn target_mut(&mut self) -> Option<&mut Target> {
        match self {
            Self::Retry(target) | Self::Discard(target) | Self::Resolve(target, _) => Some(target),
            Self::Abort { .. } | Self::Rebuild(_) | Self::Replay { .. } => None,
        }
    }
}

/// The work that an action is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A [`parked_job`], or a bare [`HandlerFailure::job`](crate::HandlerFailure::job).
    Job(String),
    /// The named step of a run, whether it has failed or not.
    Step(RunId, Name),
}

/// An outcome that an operator records.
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
