//! A service's parked work, as its announcements told it.

use pavane_protocol::{EventId, HandlerFailure};

use crate::model::inquiry::{PAGE_SIZE, Page, ParkedWork};
use crate::service::parked::{self, ParkedRecord};
use crate::shared::Shared;
use crate::store::StoreResult;

pub(super) async fn list(
    shared: &Shared,
    after: Option<EventId>,
    room: usize,
) -> StoreResult<Page<ParkedWork, EventId>> {
    let (records, next) = parked::records(shared, after, PAGE_SIZE).await?;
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
        let failure = HandlerFailure {
            job: hex::encode(&key.0),
            handler: work.handler,
            step,
            phase: job.phase,
            attempts: job.attempts,
            error: job.error,
        };
        items.push(ParkedWork {
            id,
            failure,
            saga: saga.map(|saga| (saga.kind, saga.id)),
        });
    }
    Ok(Page { items, next }.fitting(room, |item| item.id))
}
