//! Answers the tools' questions about what only a store knows, since the stream drops old events.
//!
//! Whoever may ask a service for its vitals may ask these too, so no answer holds an event's body.

mod parked;
mod sagas;

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use super::vitals::VitalsReader;
use crate::bus::Bus;
use crate::handles::database::Database;
use crate::model::inquiry::{PAGE_SIZE, Page, Question, Response};
use crate::store::StoreResult;

pub(crate) struct Inquiries {
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub vitals: Arc<VitalsReader>,
}

impl Inquiries {
    /// An empty question asks for the vitals.
    pub async fn answer(&self, question: &[u8]) -> Bytes {
        if question.is_empty() {
            return match self.vitals.read().await {
                Ok(vitals) => to_json(&Ok::<_, &str>(vitals)),
                Err(_) => to_json(&Err::<(), _>("its store cannot be reached")),
            };
        }
        let Ok(question) = serde_json::from_slice(question) else {
            return refusal("it does not know this question");
        };
        if !self.database.verification.is_verified() {
            return refusal("its store is still being compared with the stream");
        }

        let database = &self.database;
        let max_bytes = self.bus.max_payload() / 2;
        match question {
            Question::Parked { after } => respond(parked::list(database, after, max_bytes).await),
            Question::OpenSagas { after } => {
                respond(sagas::list_open(database, after, max_bytes).await)
            }
            Question::Saga { kind, id } => respond(sagas::find(database, &kind, &id).await),
            Question::Steps { runs, .. } if runs.len() > PAGE_SIZE => {
                refusal("the question names too many runs")
            }
            Question::Steps { kind, step, runs } => {
                respond(sagas::steps(database, &kind, step, &runs).await)
            }
        }
    }
}

fn respond<T: Serialize, C: Serialize>(page: StoreResult<Page<T, C>>) -> Bytes {
    match page {
        Ok(page) => to_json(&Response { page: Ok(page) }),
        Err(error) => {
            // A database's error may name a host or a user, so it stays in the service's log.
            tracing::warn!(%error, "a tool's question was not answered");
            refusal("its store cannot be read")
        }
    }
}

fn refusal(reason: &str) -> Bytes {
    to_json(&Response::<(), ()> {
        page: Err(reason.into()),
    })
}

fn to_json(answer: &impl Serialize) -> Bytes {
    serde_json::to_vec(answer).unwrap_or_default().into()
}

/// Leaves the items that do not fit into `max_bytes` for the next page.
fn cut_to_fit<T: Serialize, C>(page: &mut Page<T, C>, max_bytes: usize, cursor: impl Fn(&T) -> C) {
    let mut bytes = 0;
    for (index, item) in page.items.iter().enumerate() {
        bytes += to_json(item).len() + 1;
        if bytes > max_bytes {
            // One item always stays, so that the asker gets on.
            page.items.truncate(index.max(1));
            page.next = page.items.last().map(cursor);
            return;
        }
    }
}
