//! Where sagas stand, as their owner and their steps have stored it.

use pavane_protocol::{Cause, Json, Name, Payload, RawVerdict, RunId, SagaReport, StepReport};

use crate::model::inquiry::{PAGE_SIZE, Page};
use crate::record::key::{Key, Tag};
use crate::record::{self, SagaRecord, Work};
use crate::shared::Shared;
use crate::store::StoreResult;
use pavane_protocol::handler_name;

/// Lists the unsettled sagas that have an `Open` record. One that is too young for that is still in the stream.
pub(super) async fn open(
    shared: &Shared,
    after: Option<RunId>,
    room: usize,
) -> StoreResult<Page<SagaReport, RunId>> {
    let all = Key::all(Tag::Open);
    let from = after.map_or(all.clone(), |run| Key::of_run(Tag::Open, run).successor());
    let mut session = shared.database.store.session().await?;
    let listed = session.scan(&from, &all.prefix_end(), PAGE_SIZE).await?;
    let runs = Vec::from_iter(listed.iter().filter_map(|each| each.key.uuid()).map(RunId));

    // An `Open` record names only the run. The saga's kind and id are in the record of its first step, which is here.
    let mut owners = Vec::new();
    for &run in &runs {
        let steps = Key::of_run(Tag::Step, run);
        for found in session.scan(&steps, &steps.prefix_end(), PAGE_SIZE).await? {
            if found.value.is_empty() {
                continue;
            }
            if let Some(saga) = record::decode::<Work>(&found.key, &found.value)?
                .origin
                .saga
            {
                owners.push(Key::owner(&saga.kind, &saga.id));
                break;
            }
        }
    }
    let mut items = Vec::new();
    for found in session.get(&owners).await? {
        let record: SagaRecord = record::decode(&found.key, &found.value)?;
        if record.ended.is_none() && runs.contains(&record.saga.run) {
            items.push(report(record));
        }
    }
    items.sort_by_key(|report| report.saga.run);
    let next = runs.last().copied().filter(|_| listed.len() == PAGE_SIZE);
    Ok(Page { items, next }.fitting(room, |report| report.saga.run))
}

pub(super) async fn find(
    shared: &Shared,
    kind: &str,
    id: &str,
) -> StoreResult<Page<SagaReport, ()>> {
    let record = shared
        .database
        .read::<SagaRecord>(&Key::owner(kind, id))
        .await?;
    Ok(Page {
        items: Vec::from_iter(record.map(report)),
        next: None,
    })
}

fn report(record: SagaRecord) -> SagaReport {
    let decision = record.owner.verdict().map(|decision| match decision {
        // The body may have secret fields.
        RawVerdict::Abort(Cause::Rejected(event)) => RawVerdict::Abort(Cause::Rejected(
            Payload::new(event.name.clone(), Json("null".into())),
        )),
        other => other.clone(),
    });
    let settled = record.owner.settled();
    SagaReport {
        saga: record.saga,
        started: record.started,
        verdict: decision,
        settled,
        settled_at: record.ended,
    }
}

/// Reports on one step in each of these runs that the store has a record of.
pub(super) async fn steps(
    shared: &Shared,
    kind: &str,
    step: Name,
    runs: &[RunId],
) -> StoreResult<Page<StepReport, ()>> {
    let handler = handler_name::step(kind, &step);
    let keys = Vec::from_iter(runs.iter().map(|&run| Key::step(run, &handler)));
    let mut items = Vec::new();
    for found in shared.database.store.session().await?.get(&keys).await? {
        let Some(run) = found
            .key
            .uuid()
            .map(RunId)
            .filter(|_| !found.value.is_empty())
        else {
            continue;
        };
        let work: Work = record::decode(&found.key, &found.value)?;
        items.push(StepReport {
            run,
            step: step.clone(),
            progress: work.step.progress(),
            parking: work.parking(),
        });
    }
    Ok(Page { items, next: None })
}
