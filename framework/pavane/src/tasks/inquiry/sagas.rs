//! Tells where sagas stand, as their owner and their steps have stored it.

use pavane_protocol::{Cause, Json, Name, Payload, RawVerdict, RunId, SagaReport, StepReport};

use super::cut_to_fit;
use crate::handles::database::Database;
use crate::model::inquiry::{PAGE_SIZE, Page};
use crate::record::key::{Key, Tag};
use crate::record::{self, OpenSaga, SagaKey, SagaRecord, Work};
use crate::store::{Session, StoreResult};
use pavane_protocol::handler_name;

/// Lists the unsettled sagas that have an [`OpenSaga`] record. A saga that is too young to have one
/// is still in the stream.
pub(super) async fn list_open(
    database: &Database,
    after: Option<RunId>,
    max_bytes: usize,
) -> StoreResult<Page<SagaReport, RunId>> {
    let all = Key::all(Tag::Open);
    let from = match after {
        Some(run) => OpenSaga::key(run).successor(),
        None => all.clone(),
    };
    let mut session = database.store.session().await?;
    let listings = session.scan(&from, &all.prefix_end(), PAGE_SIZE).await?;
    let runs: Vec<RunId> = listings
        .iter()
        .filter_map(|listing| listing.key.uuid())
        .map(RunId)
        .collect();

    let mut keys = Vec::new();
    for &run in &runs {
        if let Some(key) = saga_key_of(&mut *session, run).await? {
            keys.push(key.untyped());
        }
    }
    let mut items = Vec::new();
    for found in session.get(&keys).await? {
        let record: SagaRecord = record::decode(&found.key, &found.value)?;
        if record.settled_at.is_none() && runs.contains(&record.saga.run) {
            items.push(report(record));
        }
    }
    items.sort_by_key(|report| report.saga.run);

    let next = if listings.len() == PAGE_SIZE {
        runs.last().copied()
    } else {
        None
    };
    let mut page = Page { items, next };
    cut_to_fit(&mut page, max_bytes, |report| report.saga.run);
    Ok(page)
}

/// Finds a saga's kind and id in the record of its first step, which its owner always has.
async fn saga_key_of(session: &mut dyn Session, run: RunId) -> StoreResult<Option<SagaKey>> {
    let steps = Work::step_keys_of(run);
    for found in session.scan(&steps, &steps.prefix_end(), PAGE_SIZE).await? {
        if found.value.is_empty() {
            continue;
        }
        let work: Work = record::decode(&found.key, &found.value)?;
        if let Some(saga) = work.origin.saga {
            return Ok(Some(SagaRecord::key(&saga.kind, &saga.id)));
        }
    }
    Ok(None)
}

pub(super) async fn find(
    database: &Database,
    kind: &str,
    id: &str,
) -> StoreResult<Page<SagaReport, ()>> {
    let items = match database.read(&SagaRecord::key(kind, id)).await? {
        Some(record) => vec![report(record)],
        None => Vec::new(),
    };
    Ok(Page { items, next: None })
}

fn report(record: SagaRecord) -> SagaReport {
    let mut verdict = record.owner.verdict().cloned();
    // The rejection's body may have secret fields.
    if let Some(RawVerdict::Abort(Cause::Rejected(event))) = &mut verdict {
        *event = Payload::new(event.name.clone(), Json("null".into()));
    }
    SagaReport {
        verdict,
        settled: record.owner.settled(),
        saga: record.saga,
        started: record.started_at,
        settled_at: record.settled_at,
    }
}

/// Reports on one step, in each of these runs that the store has a record of.
pub(super) async fn steps(
    database: &Database,
    kind: &str,
    step: Name,
    runs: &[RunId],
) -> StoreResult<Page<StepReport, ()>> {
    let handler = handler_name::step(kind, &step);
    let keys: Vec<Key> = runs
        .iter()
        .map(|&run| Work::step_key(run, &handler).untyped())
        .collect();
    let mut session = database.store.session().await?;

    let mut items = Vec::new();
    for found in session.get(&keys).await? {
        if !found.value.is_empty()
            && let Some(run) = found.key.uuid()
        {
            let work: Work = record::decode(&found.key, &found.value)?;
            items.push(StepReport {
                run: RunId(run),
                step: step.clone(),
                progress: work.step.progress(),
                parking: work.parking(),
            });
        }
    }
    Ok(Page { items, next: None })
}
