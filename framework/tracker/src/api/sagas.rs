//! Lists of sagas, and the filters that choose them.

use pavane::protocol::{Name, RawVerdict, RunId, Status, StepSet, Timestamp, TrackedSaga};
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
    /// The id that it was started with.
    pub id: Name,
    /// Tells it from other sagas that were started with the same id.
    pub run: RunId,
    /// Where it stands.
    pub status: Status,
    /// Why it was aborted, if it was.
    pub cause: Option<String>,
    /// The time of its first event.
    pub started: Timestamp,
    /// When it settled.
    #[serde(rename = "ended")]
    pub settled_at: Option<Timestamp>,
    /// The steps that have to act next.
    pub awaits: Vec<Name>,
    /// The steps whose compensation or completion an operator discarded. The saga settles without
    /// them.
    #[serde(default)]
    pub discarded: Vec<Name>,
}

impl SagaSummary {
    pub(crate) fn of(track: &TrackedSaga) -> Self {
        let saga = &track.saga;
        let cause = match &track.verdict {
            Some(RawVerdict::Abort(cause)) => Some(cause.to_string()),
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
            settled_at: track.settled_at,
            awaits: names(track.waiting_for()),
            discarded: names(track.discarded),
        }
    }

    /// Says in words which compensations or completions an operator discarded, if any.
    pub fn discard_note(&self) -> Option<String> {
        let (done, method) = if self.cause.is_some() {
            ("undone", "compensation")
        } else {
            ("completed", "completion")
        };
        let steps = self.discarded.join(", ");
        match self.discarded.len() {
            0 => None,
            1 => Some(format!(
                "{steps} was not {done}: its {method} was discarded"
            )),
            _ => Some(format!(
                "{steps} were not {done}: their {method}s were discarded"
            )),
        }
    }
}

/// The answer of `GET /api/kinds?id=`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KindList {
    /// The kinds that have a saga with the id, sorted by name. There is at least one.
    pub kinds: Vec<Name>,
}
