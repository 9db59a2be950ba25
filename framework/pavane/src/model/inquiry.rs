//! The questions that tools ask a running service about its store, and the answers.
//!
//! Both travel as JSON between programs of different releases, so their names must not change.

use pavane_protocol::{EventId, HandlerFailure, Name, RunId};
use serde::{Deserialize, Serialize};

/// The most records that the store lists for one question.
pub(crate) const PAGE_SIZE: usize = 200;

/// A question to one service.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    /// Its parked work, oldest first.
    Parked { after: Option<EventId> },
    /// The unsettled sagas that it owns, oldest first.
    OpenSagas { after: Option<RunId> },
    /// One saga that it owns, settled or not.
    Saga { kind: Name, id: String },
    /// One of its steps, in up to [`PAGE_SIZE`] runs.
    Steps {
        kind: Name,
        step: Name,
        runs: Vec<RunId>,
    },
}

/// The answer to a [`Question`]: a page, or the reason why there is none.
///
/// A replica of release 0.1 sends its vitals instead. They have no field `page`, which is how the
/// asker tells the two apart.
#[derive(Serialize, Deserialize)]
pub(crate) struct Response<T, C> {
    pub page: Result<Page<T, C>, String>,
}

/// A part of a list of `T`, with a cursor of type `C` for the rest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page<T, C> {
    /// The items. A page may be empty although another follows.
    pub items: Vec<T>,
    /// The cursor with which to ask for the next page. `None` at the end of the list.
    pub next: Option<C>,
}

/// Failed work that waits for an operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedWork {
    /// The id of the event that announced it.
    pub id: EventId,
    /// Which handler failed, and how.
    #[serde(rename = "trouble")]
    pub failure: HandlerFailure,
    /// The kind and id of its saga, if it belongs to one.
    pub saga: Option<(Name, Name)>,
}

/// Why a service did not say what its store holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unanswered {
    /// No replica listens.
    #[error("no replica is running")]
    NotRunning,
    /// Its replicas are of release 0.1.
    #[error("its release of Pavane cannot list what its store holds")]
    OldRelease,
    /// NATS or the store failed, or no answer came in time.
    #[error("{0}")]
    Failed(String),
}
