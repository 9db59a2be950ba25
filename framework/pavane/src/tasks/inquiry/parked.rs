//! A service's parked work, as its announcements told it.

use pavane_protocol::{EventId, HandlerFailure, Name};
use serde::{Deserialize, Serialize};

use super::{PAGE, Page};
use crate::service::parked::{self, ParkedRecord};
use crate::shared::Shared;
use crate::store::StoreResult;

/// Work that waits for a person.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedWork {
    /// The event that announced it.
    pub id: EventId,
    /// What that event said.
    pub trouble: HandlerFailure,
    /// The kind and id of its saga.
    pub saga: Option<(Name, Name)>,
}

pub(super) async fn list(
    shared: &Shared,
    after: Option<EventId>,
    room: usize,
) -> StoreResult<Page<ParkedWork, EventId>> {
    let (records, next) = parked::records(shared, after, PAGE).await?;
    let mut items = Vec::new();
    for ParkedRecord { id, key, work, job } in records {
        let saga = work.origin.saga;
        let step = saga.as_ref().and_then(|saga| {
            let name = work
                .handler
                .strip_prefix(saga.kind.as_str())?
                .strip_prefix('.')?;
            saga.plan.find(name)
        });
        let trouble = HandlerFailure {
            job: hex::encode(&key.0),
            handler: work.handler,
            step,
            phase: job.phase,
            attempts: job.attempts,
            error: job.error,
        };
        items.push(ParkedWork {
            id,
            trouble,
            saga: saga.map(|saga| (saga.kind, saga.id)),
        });
    }
    Ok(Page { items, next }.fitting(room, |item| item.id))
}
