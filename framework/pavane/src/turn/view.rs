//! Folds a stretch of the stream into one generation of a view.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Envelope, EventId, Name, Payload, Phase};
use tokio::time::{Instant, timeout};

use super::effects;
use super::execute::{self, Invocation};
use super::participant::failure;
use super::route::readings;
use super::sql::SqlRunner;
use super::state::TurnState;
use crate::handler::batch_view::{BatchView, RecordedEvent};
use crate::handler::failure::Severity;
use crate::handler::method::Prepared;
use crate::handler::registered::Handler;
use crate::handler::registry::{Folds, View};
use crate::record::{Origin, RecordKey, ViewInbox, Work};
use crate::store::{SavepointEnd, SavepointOutcome, StoreError, StoreResult, WaitLimit};
use crate::{Call, Failure, Result};

/// A view's turn takes no more events after this long. On SQLite it holds the only writer, which
/// the lease needs.
const TURN_LIMIT: Duration = Duration::from_millis(500);
/// How many events a view without SQL folds between two looks at the clock.
const PLAIN_CHUNK: usize = 512;
/// For a view that takes whole batches.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// The events that a view is to fold next.
pub(crate) struct ViewBatch<'a> {
    pub view: &'a View,
    pub generation: u32,
    pub events: &'a [RecordedEvent],
    /// The events whose attempts are spent. If one fails again it is parked, and the view goes on.
    pub given_up: &'a [EventId],
}

pub(crate) enum Folded {
    /// This many of the first events are folded.
    Events(usize),
    /// The turn must be dropped, and tried again later.
    Failed(ViewFailure),
}

pub(crate) struct ViewFailure {
    /// The event at fault. A view that takes whole batches cannot tell.
    pub event: Option<EventId>,
    /// How many attempts that event gets before it is parked.
    pub max_attempts: u32,
    pub failure: Failure,
}

/// One handler's run for one event.
struct ViewJob<'a> {
    event: EventId,
    handler: &'a Handler,
    work: Work,
    call: Call,
    prepared: Result<Prepared>,
}

pub(super) async fn fold(
    turn: &mut TurnState<'_>,
    sql: &mut SqlRunner<'_>,
    batch: &ViewBatch<'_>,
) -> StoreResult<Folded> {
    let handlers = match &batch.view.folds {
        Folds::Handlers { by_event, .. } => by_event,
        Folds::Batches(view) => return fold_whole_batch(turn, sql, &**view, batch.events).await,
    };

    let began = Instant::now();
    let chunk_size = if batch.view.runs_sql() {
        1
    } else {
        PLAIN_CHUNK
    };
    let mut folded = 0;
    for chunk in batch.events.chunks(chunk_size) {
        let events = drop_duplicates(turn, batch, chunk).await?;
        let jobs = prepare_jobs(turn, batch, handlers, &events);
        if let Some(failure) = run_jobs(turn, sql, batch, jobs).await? {
            return Ok(Folded::Failed(failure));
        }
        folded += chunk.len();
        if began.elapsed() >= TURN_LIMIT || sql.is_full_for_view() {
            break;
        }
    }
    Ok(Folded::Events(folded))
}

async fn fold_whole_batch(
    turn: &mut TurnState<'_>,
    sql: &SqlRunner<'_>,
    view: &dyn BatchView,
    events: &[RecordedEvent],
) -> StoreResult<Folded> {
    let failed = |failure| {
        Ok(Folded::Failed(ViewFailure {
            event: None,
            max_attempts: u32::MAX,
            failure,
        }))
    };
    let Some(connection) = turn.records.begin_savepoint(WaitLimit::Unlimited).await? else {
        return failed(Failure::fatal("this store has no SQL"));
    };
    let folding = timeout(BATCH_TIMEOUT, view.apply(events, connection));
    match sql.unless_silenced(folding).await? {
        Ok(Ok(())) => {}
        Ok(Err(failure)) => return failed(failure),
        // A batch that the store refuses is tried in halves, which is what a slow one needs too.
        Err(_) => {
            return Err(StoreError::Data(
                "the view took too long over a batch".into(),
            ));
        }
    }
    match turn.records.end_savepoint(SavepointEnd::Keep).await? {
        SavepointOutcome::Kept => Ok(Folded::Events(events.len())),
        _ => failed(Failure::retry("a statement failed")),
    }
}

/// Adds the events to the generation's inbox, and returns those that were not in it.
async fn drop_duplicates<'e>(
    turn: &mut TurnState<'_>,
    batch: &ViewBatch<'_>,
    events: &'e [RecordedEvent],
) -> StoreResult<Vec<&'e Envelope>> {
    let keys: Vec<RecordKey<ViewInbox>> = events
        .iter()
        .map(|each| ViewInbox::key(&batch.view.stored_name, batch.generation, each.event.id))
        .collect();
    turn.load(keys.iter().map(RecordKey::untyped).collect())
        .await?;

    let mut inboxes = BTreeMap::new();
    let mut unseen = Vec::new();
    for (key, each) in keys.into_iter().zip(events) {
        let inbox = match inboxes.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let stored = turn.records.get(entry.key())?;
                entry.insert(stored.unwrap_or_default())
            }
        };
        if inbox.0.insert(each.event.id) {
            unseen.push(&*each.event);
        }
    }

    if !unseen.is_empty() {
        let expiry = turn.horizon.expiry(turn.now());
        for (key, inbox) in &inboxes {
            turn.records.put(key, inbox, Some(expiry));
        }
    }
    Ok(unseen)
}

fn prepare_jobs<'a>(
    turn: &TurnState<'_>,
    batch: &ViewBatch<'_>,
    handlers: &'a BTreeMap<Name, Vec<Arc<Handler>>>,
    events: &[&Envelope],
) -> Vec<ViewJob<'a>> {
    let mut jobs = Vec::new();
    for event in events {
        let signal = event.signal().ok().flatten();
        for reading in readings(event, signal.as_ref()) {
            let Some(handlers) = handlers.get(&reading.topic) else {
                continue;
            };
            for handler in handlers {
                let work = work_for(handler, batch, event, reading.payload.clone());
                let call = execute::call_for(&work, Phase::Forward, turn.now());
                let prepared = handler.spec.forward.prepare(&call, &work.payloads);
                jobs.push(ViewJob {
                    event: event.id,
                    handler,
                    work,
                    call,
                    prepared,
                });
            }
        }
    }
    jobs
}

/// A view's work is stored only if it has to be parked.
fn work_for(handler: &Handler, batch: &ViewBatch<'_>, event: &Envelope, payload: Payload) -> Work {
    let mut work = Work {
        handler: handler.name.clone(),
        identity: Some(event.id),
        scope: Some((batch.view.stored_name.clone(), batch.generation)),
        origin: Origin::of(event),
        payloads: vec![payload],
        is_forgettable: true,
        ..Work::default()
    };
    work.step.trigger();
    work
}

/// Runs the jobs in order, and stops at the first failure that is to be tried again.
async fn run_jobs(
    turn: &mut TurnState<'_>,
    sql: &mut SqlRunner<'_>,
    batch: &ViewBatch<'_>,
    jobs: Vec<ViewJob<'_>>,
) -> StoreResult<Option<ViewFailure>> {
    let mut entities = Vec::new();
    for job in &jobs {
        if let Ok(prepared) = &job.prepared {
            entities.extend_from_slice(&prepared.keys);
        }
    }
    turn.load(entities).await?;

    for ViewJob {
        event,
        handler,
        mut work,
        call,
        prepared,
    } in jobs
    {
        let problem = match prepared {
            Err(problem) => problem,
            Ok(prepared) => {
                let mut context = execute::context_for(turn, call, &prepared.keys);
                let mode = handler.spec.forward.mode;
                let invocation = Invocation {
                    handler,
                    mode,
                    prepared,
                    payloads: &[],
                };
                let Err(problem) = execute::run(turn, sql, invocation, &mut context).await? else {
                    effects::apply(turn, &work.origin, context.effects.into_inner());
                    continue;
                };
                problem
            }
        };

        if problem.severity != Severity::Fatal && !batch.given_up.contains(&event) {
            return Ok(Some(ViewFailure {
                event: Some(event),
                max_attempts: handler.spec.policy_for(&problem).attempts,
                failure: problem,
            }));
        }
        let key = Work::inbox_key(event, &format!("{}#{}", handler.name, batch.generation));
        turn.load(vec![key.untyped()]).await?;
        work.latest = turn.now();
        failure::park(turn, &key, &mut work, Phase::Forward, None, problem.message);
    }
    Ok(None)
}
