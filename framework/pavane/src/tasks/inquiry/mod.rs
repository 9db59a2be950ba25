//! Answers the tools' questions about what only a store knows, since the stream drops its events in time.
//!
//! Whoever may ask a service for its vitals may ask these too, so no answer holds an event's body.

mod parked;
mod sagas;

use bytes::Bytes;
use serde::Serialize;

use crate::model::inquiry::{PAGE_SIZE, Page, Question, Response};
use crate::record::key::Key;
use crate::shared::Shared;
use crate::store::StoreResult;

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

pub(crate) async fn answer(shared: &Shared, question: &[u8]) -> Bytes {
    let Ok(question) = serde_json::from_slice(question) else {
        return refusal("it does not know this question");
    };
    if shared.database.verification.epoch().is_none() {
        return refusal("its store is still being compared with the stream");
    }
    let room = shared.bus.max_payload() / 2;
    match question {
        Question::Parked { after } => respond(parked::list(shared, after, room).await),
        Question::OpenSagas { after } => respond(sagas::open(shared, after, room).await),
        Question::Saga { kind, id } => respond(sagas::find(shared, &kind, &id).await),
        Question::Steps { runs, .. } if runs.len() > PAGE_SIZE => {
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
