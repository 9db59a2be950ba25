//! Lists a service's parked work, as its announcements told it.

use pavane_protocol::{EventId, HandlerFailure, StepIndex};

use super::cut_to_fit;
use crate::handles::database::Database;
use crate::handles::parked::{self, ParkedRecord};
use crate::model::inquiry::{PAGE_SIZE, Page, ParkedWork};
use crate::record::Work;
use crate::store::StoreResult;

pub(super) async fn list(
    database: &Database,
    after: Option<EventId>,
    max_bytes: usize,
) -> StoreResult<Page<ParkedWork, EventId>> {
    let parked = parked::read_page(database, after, PAGE_SIZE).await?;
    let mut page = Page {
        items: parked.records.into_iter().map(describe).collect(),
        next: parked.next,
    };
    cut_to_fit(&mut page, max_bytes, |item| item.id);
    Ok(page)
}

fn describe(record: ParkedRecord) -> ParkedWork {
    let ParkedRecord { id, key, work, job } = record;
    let failure = HandlerFailure {
        job: hex::encode(&key.0),
        step: step_of(&work),
        handler: work.handler,
        phase: job.phase,
        attempts: job.attempts,
        error: job.error,
    };
    ParkedWork {
        id,
        failure,
        saga: work.origin.saga.map(|saga| (saga.kind, saga.id)),
    }
}

/// The work's place in its saga's plan, if it is a step. This build need not have its handler.
fn step_of(work: &Work) -> Option<StepIndex> {
    let saga = work.origin.saga.as_ref()?;
    let name = work
        .handler
        .strip_prefix(saga.kind.as_str())?
        .strip_prefix('.')?;
    saga.plan.find(name)
}
