//! Folds a stretch of the stream into one generation of a view.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Envelope, EventId, Name, Payload, Phase};
use tokio::time::{Instant, timeout};

use super::Turn;
use super::route::readings;
use crate::Failure;
use crate::handler::batch_view::{BatchView, RecordedEvent};
use crate::handler::call::Origin;
use crate::handler::failure::Severity;
use crate::handler::registry::Folds;
use crate::handler::registry::Handler;
use crate::handler::registry::View;
use crate::record::Work;
use crate::record::key::Key;
use crate::store::{SavepointOutcome, StoreError, StoreResult, WaitLimit};
use crate::tasks::views::Stall;

/// A view's turn takes no more events after this long. On SQLite it holds the only writer, which the lease needs.
const LONG_ENOUGH: Duration = Duration::from_millis(500);
/// How many events a view without SQL folds between two looks at the clock.
const PLAIN_CHUNK: usize = 512;
/// For a view that takes whole batches.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);

impl Turn<'_> {
    /// Folds the first events, as many as suit one transaction, and tells how many those were.
    ///
    /// On a stall the turn must be dropped. `given_up` names the events whose failures are to be parked instead.
    pub async fn fold(
        &mut self,
        view: &View,
        generation: u32,
        events: &[RecordedEvent],
        given_up: &[EventId],
    ) -> StoreResult<Result<usize, Stall>> {
        let by_event = match &view.folds {
            Folds::Handlers { by_event, .. } => by_event,
            Folds::Batches(fold) => {
                let result = self.fold_batch(&**fold, events).await?;
                return Ok(result.map(|()| events.len()).map_err(|failure| Stall {
                    event: None,
                    failure,
                }));
            }
        };
        let began = Instant::now();
        let mut count = 0;
        for chunk in events.chunks(if view.runs_sql() { 1 } else { PLAIN_CHUNK }) {
            if let Some(stall) = self
                .fold_each(view, by_event, generation, chunk, given_up)
                .await?
            {
                return Ok(Err(stall));
            }
            count += chunk.len();
            if began.elapsed() >= LONG_ENOUGH
                || self
                    .sql
                    .is_over_for_view(self.shared.database.store.overlaps())
            {
                break;
            }
        }
        Ok(Ok(count))
    }

    async fn fold_batch(
        &mut self,
        fold: &dyn BatchView,
        events: &[RecordedEvent],
    ) -> StoreResult<Result<(), Failure>> {
        let Some(sql) = self.records.lend(WaitLimit::Unlimited).await? else {
            return Ok(Err(Failure::fatal("this store has no SQL")));
        };
        let result = self
            .shared
            .unless_silenced(timeout(BATCH_TIMEOUT, fold.apply(events, sql)))
            .await?;
        // A batch that is refused is tried in halves.
        let result =
            result.map_err(|_| StoreError::Data("the view took too long over a batch".into()))?;
        if result.is_ok() && self.records.take_back(true).await? != SavepointOutcome::Kept {
            return Ok(Err(Failure::retry("a statement failed")));
        }
        Ok(result)
    }

    async fn fold_each(
        &mut self,
        view: &View,
        by_event: &BTreeMap<Name, Vec<Arc<Handler>>>,
        generation: u32,
        events: &[RecordedEvent],
        given_up: &[EventId],
    ) -> StoreResult<Option<Stall>> {
        let mut jobs = Vec::new();
        for event in self.unseen(view, generation, events).await? {
            for (topic, payload) in readings(event, event.signal().ok().flatten().as_ref()) {
                for handler in by_event.get(&topic).into_iter().flatten() {
                    let work = work(
                        handler,
                        (view.stored_name.clone(), generation),
                        event,
                        payload.clone(),
                    );
                    let call = self.call(&work, Phase::Forward);
                    let prepared = handler.spec.forward.prepare(&call, &work.payloads);
                    jobs.push((event.id, handler, work, call, prepared));
                }
            }
        }
        let keys = jobs
            .iter()
            .filter_map(|(.., prepared)| prepared.as_ref().ok())
            .flat_map(|prepared| prepared.keys.clone());
        self.load(keys.collect()).await?;
        for (event, handler, mut work, call, prepared) in jobs {
            let failure = match prepared {
                Ok(prepared) => {
                    let mut cx = self.context(call, &prepared.keys);
                    let result = self
                        .execute(handler, handler.spec.forward.mode, prepared, &mut cx, &[])
                        .await?;
                    result
                        .map(|_| self.keep(&work.origin, cx.effects.into_inner()))
                        .err()
                }
                Err(failure) => Some(failure),
            };
            let Some(failure) = failure else { continue };
            if failure.severity != Severity::Fatal && !given_up.contains(&event) {
                return Ok(Some(Stall {
                    event: Some((event, handler.spec.policy_for(&failure).attempts)),
                    failure,
                }));
            }
            let key = Key::inbox(event, &format!("{}#{generation}", handler.name));
            self.load(vec![key.clone()]).await?;
            work.latest = self.now();
            self.park(&key, &mut work, Phase::Forward, None, failure.message);
            self.save(&key, &work);
        }
        Ok(None)
    }

    /// Marks the events as seen, and returns those that were not. The stream can hold an event twice.
    async fn unseen<'e>(
        &mut self,
        view: &View,
        generation: u32,
        events: &'e [RecordedEvent],
    ) -> StoreResult<Vec<&'e Envelope>> {
        let keys = Vec::from_iter(
            events
                .iter()
                .map(|each| Key::view_marks(&view.stored_name, generation, each.event.id)),
        );
        self.load(keys.clone()).await?;
        let (mut marks, mut unseen) = (
            BTreeMap::<Key, std::collections::BTreeSet<EventId>>::new(),
            Vec::new(),
        );
        for (key, RecordedEvent { event, .. }) in keys.into_iter().zip(events) {
            if !marks.contains_key(&key) {
                marks.insert(key.clone(), self.records.get(&key)?.unwrap_or_default());
            }
            if marks.entry(key).or_default().insert(event.id) {
                unseen.push(&**event);
            }
        }
        if !unseen.is_empty() {
            marks
                .iter()
                .for_each(|(key, seen)| self.records.put(key, seen, Some(self.expiry(self.now()))));
        }
        Ok(unseen)
    }
}

fn work(handler: &Handler, scope: (Name, u32), event: &Envelope, payload: Payload) -> Work {
    let (handler, identity, origin) = (handler.name.clone(), Some(event.id), Origin::of(event));
    let mut work = Work {
        handler,
        identity,
        scope: Some(scope),
        origin,
        payloads: vec![payload],
        forgettable: true,
        ..Work::default()
    };
    work.step.trigger();
    work
}
