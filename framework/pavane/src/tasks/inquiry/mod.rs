//! Answers the tools' questions about what only a store knows, since the stream drops its events in time.
//!
//! Whoever may ask a service for its vitals may ask these too, so no answer holds an event's body.

mod parked;
mod sagas;

use bytes::Bytes;
use pavane_protocol::{EventId, Name, RunId};
use serde::{Deserialize, Serialize};

pub use self::parked::ParkedWork;
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::StoreResult;

/// The most records that one question has the store list.
pub(crate) const PAGE: usize = 200;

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
    /// One of its steps, in up to a [`PAGE`] of runs.
    Steps {
        kind: Name,
        step: Name,
        runs: Vec<RunId>,
    },
}

/// What goes back to the asker. A replica of release 0.1 sends its vitals instead, which have no such field.
#[derive(Serialize, Deserialize)]
pub(crate) struct Response<T, C> {
    pub page: Result<Page<T, C>, String>,
}

/// A part of a list, with cursors of type `C`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page<T, C> {
    /// There may be none, and yet a next page.
    pub items: Vec<T>,
    /// Where the next page begins, if there may be one.
    pub next: Option<C>,
}

impl<T: Serialize, C> Page<T, C> {
    /// Leaves the items that do not fit into `bytes` for the next page.
    fn fitting(mut self, bytes: usize, cursor: impl Fn(&T) -> C) -> Self {
        let mut used = 0;
        let first_left_out = self.items.iter().position(|item| {
            used += serde_json::to_vec(item).map_or(0, |json| json.len() + 1);
            used > bytes
        });
        if let Some(first_left_out) = first_left_out {
            // One item always goes, so that the asker gets on.
            self.items.truncate(first_left_out.max(1));
            self.next = self.items.last().map(cursor);
        }
        self
    }
}

impl Key {
    /// The event or run that follows the tag, which serves as the cursor of a list.
    pub(crate) fn uuid(&self) -> Option<uuid::Uuid> {
        uuid::Uuid::from_slice(self.0.get(1..17)?).ok()
    }
}

/// Why a service's store could not be asked.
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

pub(crate) async fn answer(shared: &Shared, question: &[u8]) -> Bytes {
    let Ok(question) = serde_json::from_slice(question) else {
        return refusal("it does not know this question");
    };
    if shared.standing.lock().verified.is_none() {
        return refusal("its store is still being compared with the stream");
    }
    let room = shared.bus.max_payload() / 2;
    match question {
        Question::Parked { after } => respond(parked::list(shared, after, room).await),
        Question::OpenSagas { after } => respond(sagas::open(shared, after, room).await),
        Question::Saga { kind, id } => respond(sagas::find(shared, &kind, &id).await),
        Question::Steps { runs, .. } if runs.len() > PAGE => {
            refusal("the question names too many runs")
        }
        Question::Steps { kind, step, runs } => {
            respond(sagas::steps(shared, &kind, step, &runs).await)
        }
    }
}

fn respond<T: Serialize, C: Serialize>(page: StoreResult<Page<T, C>>) -> Bytes {
    // A database's error may name a host or a user, so it stays in the service's log.
    let page = page.map_err(|error| {
        tracing::warn!(%error, "a tool's question was not answered");
        "its store cannot be read".into()
    });
    serde_json::to_vec(&Response { page })
        .unwrap_or_default()
        .into()
}

fn refusal(reason: &str) -> Bytes {
    serde_json::to_vec(&Response::<(), ()> {
        page: Err(reason.into()),
    })
    .unwrap_or_default()
    .into()
}
