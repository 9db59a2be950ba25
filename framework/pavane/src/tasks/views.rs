//! Keeps views up with the stream, and rebuilds them beside the old generation.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{EventId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::ErrorKind;
use crate::bus::{Message, Start, StoredMessage, Stream};
use crate::handler::batch_view::RecordedEvent;
use crate::handler::call::Origin;
use crate::handler::definition::Policy;
use crate::handler::registry::Folds;
use crate::handler::registry::View;
use crate::record::Row;
use crate::record::key::{Key, UNJOURNALLED};
use crate::shared::Shared;
use crate::store::{Changes, Isolation, SavepointOutcome, StoreError, StoreResult, WaitLimit};
use crate::tasks::journal::Identity;
use crate::turn::Turn;
use crate::turn::records::Records;
use crate::{Call, Context, Error, Failure, Result};

/// Readers that looked up the old generation just before the swap have this long to finish with it.
const RETIRED_FOR: Duration = Duration::from_secs(5);
/// Batches are joined up to this many events while a view is behind, since each commit has a fixed cost.
const CATCH_UP_EVENTS: usize = 4096;
const CATCH_UP_BYTES: usize = 8 << 20;
const CLEARED_AT_ONCE: usize = 4096;
/// It may have a great many rows to delete.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(3600);
/// A generation that starts below this still fits a signed 32-bit column after any number of rebuilds.
const GENERATIONS: u64 = 1 << 30;

/// A failure that holds a view up.
pub(crate) struct Stall {
    /// The event at fault, and how many attempts it gets before it is parked.
    pub event: Option<(EventId, u32)>,
    pub failure: Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u32,
    version: u32,
    pub position: u64,
    /// The highest sequence and the latest broker's time that it has read, whatever rewinds came after.
    seen_to: (u64, Timestamp),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewState {
    pub live: Option<Generation>,
    pub building: Option<Generation>,
    retired: Vec<u32>,
    generations: u32,
}

impl ViewState {
    pub fn rebuild(&mut self, version: u32) {
        self.generations += 1;
        let fresh = Generation {
            number: self.generations,
            version,
            position: 0,
            seen_to: Default::default(),
        };
        let slot = if self.live.is_some() {
            &mut self.building
        } else {
            &mut self.live
        };
        self.retired
            .extend(slot.replace(fresh).map(|abandoned| abandoned.number));
    }

    pub fn rewind(&mut self, sequence: u64) {
        self.live
            .iter_mut()
            .chain(&mut self.building)
            .for_each(|each| each.position = each.position.min(sequence));
    }

    fn numbers(&self) -> [Option<u32>; 2] {
        [self.live, self.building].map(|each| each.map(|each| each.number))
    }

    fn find(&mut self, number: u32) -> Option<&mut Generation> {
        self.live
            .iter_mut()
            .chain(&mut self.building)
            .find(|each| each.number == number)
    }
}

impl View {
    pub fn runs_sql(&self) -> bool {
        self.stored_name.starts_with(UNJOURNALLED)
    }

    /// The subjects that it reads. With none, it reads them all.
    pub fn filters(&self, namespace: &str) -> Vec<String> {
        match &self.folds {
            Folds::Handlers { by_event, .. } => {
                let names = BTreeSet::from_iter(
                    by_event
                        .values()
                        .flatten()
                        .flat_map(|handler| handler.filters()),
                );
                names
                    .iter()
                    .map(|name| Message::subject_of(namespace, name))
                    .collect()
            }
            Folds::Batches(_) => Vec::new(),
        }
    }
}

/// What health calls a view.
fn part(name: &str) -> String {
    format!("view `{name}`")
}

pub(crate) async fn run(shared: &Arc<Shared>, name: &str, view: &View) {
    let keep = || async {
        loop {
            let state = open(shared, name, view).await?;
            let numbers = state.numbers();
            let follow = |generation: Option<Generation>| async move {
                match generation {
                    Some(at) => {
                        Follower {
                            shared,
                            name,
                            view,
                            numbers,
                            at,
                        }
                        .run()
                        .await
                    }
                    None => std::future::pending().await,
                }
            };
            // An older generation that is being replaced stays as it is, since this build may not fit its shape.
            let live = state.live.filter(|live| {
                live.version == view.version
                    || (live.version < view.version && state.building.is_none())
            });
            tokio::select! { biased;
                result = follow(live) => result?,
                result = follow(state.building.filter(|building| building.version == view.version)) => result?,
                result = clear(shared, view, state.retired.first().copied()) => result?,
            }
        }
    };
    shared
        .lifecycle
        .supervisor(&part(name))
        .supervise(keep)
        .await;
}

async fn open(shared: &Shared, name: &str, view: &View) -> Result<ViewState, Error> {
    let is_whole = shared.bus.state(&Stream::Events).await?.first <= 1;
    let key = Key::view_state(&view.stored_name);
    // The user's tables may hold the rows of another store's generations. Those are neither added to nor deleted.
    let has_predecessor = shared.service.is_passive
        || shared
            .database
            .read::<Identity>(&Identity::key())
            .await?
            .is_some_and(|it| it.is_chosen);
    let state = shared.database.edit(&key, |state: &mut ViewState, _, _| {
        if state.generations == 0 && has_predecessor && view.runs_sql() {
            state.generations = (shared.random.u64() % GENERATIONS) as u32;
        }
        match state.building.or(state.live) {
            Some(newest) if newest.version >= view.version => {}
            Some(_) if !is_whole => tracing::error!(
                service = %shared.service.name,
                "the view `{name}` has a new version, but is not rebuilt: the stream has lost its oldest events to \
                 retention, and the result would lack them. To rebuild it anyway: pavane replay {} {name} --rebuild --force",
                shared.service.name
            ),
            _ => state.rebuild(view.version),
        }
        state.clone()
    });
    Ok(state.await?)
}

enum Folded {
    Committed,
    /// The view has been rewound, rebuilt or swapped, so its follower has to start again.
    StateChanged,
    /// The database refused the transaction, for one of its events.
    Refused,
}

struct Follower<'a> {
    shared: &'a Arc<Shared>,
    name: &'a str,
    view: &'a View,
    numbers: [Option<u32>; 2],
    at: Generation,
}

impl Follower<'_> {
    /// Returns when the view's state has changed under it.
    async fn run(mut self) -> Result<(), Error> {
        let shared = self.shared;
        let filters = self.view.filters(&shared.service.config.namespace);
        let mut feed = shared
            .bus
            .read(
                &Stream::Events,
                Start::Sequence(self.at.position + 1),
                &filters,
            )
            .await?;
        loop {
            let mut batch = feed.next(true).await?;
            let is_small = |batch: &[StoredMessage]| {
                batch.len() < CATCH_UP_EVENTS
                    && batch
                        .iter()
                        .map(|each| each.message().body.len())
                        .sum::<usize>()
                        < CATCH_UP_BYTES
            };
            while !feed.is_at_end() && is_small(&batch) {
                batch.extend(feed.next(true).await?);
            }
            let is_building = self.numbers[1] == Some(self.at.number);
            let stands = if batch.is_empty() && !is_building {
                let state = shared
                    .database
                    .read::<ViewState>(&Key::view_state(&self.view.stored_name))
                    .await?;
                state.is_some_and(|mut state| self.stands(&mut state))
            } else {
                self.fold_in_parts(&batch, is_building && feed.is_at_end())
                    .await?
            };
            if !stands {
                return Ok(());
            }
        }
    }

    fn unfolded<'b>(&self, batch: &'b [StoredMessage]) -> &'b [StoredMessage] {
        &batch[batch.partition_point(|stored| stored.sequence <= self.at.position)..]
    }

    fn stands(&self, state: &mut ViewState) -> bool {
        state.numbers() == self.numbers
            && state
                .find(self.at.number)
                .is_some_and(|found| *found == self.at)
    }

    /// Commits the batch, in halves if the database refuses it whole, and tells whether to go on.
    async fn fold_in_parts(
        &mut self,
        batch: &[StoredMessage],
        may_swap: bool,
    ) -> Result<bool, Error> {
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            match self.fold(part, may_swap && parts.is_empty()).await? {
                Folded::Committed => {}
                Folded::StateChanged => return Ok(false),
                Folded::Refused => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
            }
        }
        Ok(true)
    }

    /// Commits what is left of the batch, however many transactions and attempts that takes.
    async fn fold(&mut self, batch: &[StoredMessage], may_swap: bool) -> Result<Folded, Error> {
        let (shared, name) = (self.shared, self.name);
        let batch = self.unfolded(batch);
        // After a rewind, an event whose mark may have expired has been seen before.
        let ((sequence, time), watermark) =
            (self.at.seen_to, shared.history.watermarks().effective);
        let is_forgotten = |stored: &StoredMessage| {
            stored.sequence <= sequence && stored.time <= time && stored.time < watermark
        };
        let mut events = Vec::with_capacity(batch.len());
        for stored in batch.iter().filter(|stored| !is_forgotten(stored)) {
            match stored.event() {
                Ok(event) => events.push(RecordedEvent {
                    sequence: stored.sequence,
                    event,
                }),
                Err(error) if shared.service.is_passive => {
                    tracing::warn!(service = %shared.service.name, "message {} is passed over: {error}", stored.sequence)
                }
                Err(error) => {
                    _ = shared
                        .turns
                        .submit(crate::tasks::consumer::unreadable(stored, error))
                        .await?
                }
            }
        }
        let (mut given_up, mut attempts) = (Vec::new(), (None, 0));
        let mut blame = None;
        loop {
            let is_blamed = blame.is_some();
            let batch = self.unfolded(batch);
            let events =
                &events[events.partition_point(|event| event.sequence <= self.at.position)..];
            let attempt = self.attempt(batch, events, &given_up, may_swap, blame.take());
            let Stall { event, failure } = match attempt.await {
                Ok(Ok(true)) if self.unfolded(batch).is_empty() => return Ok(Folded::Committed),
                Ok(Ok(true)) => continue,
                Ok(Ok(false)) => return Ok(Folded::StateChanged),
                Ok(Err(stall)) => stall,
                Err(StoreError::Data(_)) if batch.len() > 1 => return Ok(Folded::Refused),
                // A deferred constraint fails the commit and no handler, so the event's handlers are blamed for it.
                Err(StoreError::Data(why)) if !is_blamed => {
                    blame = Some(why.to_string());
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            attempts = (
                event,
                if attempts.0 == event {
                    attempts.1 + 1
                } else {
                    1
                },
            );
            tracing::warn!(service = %shared.service.name, view = name, attempts = attempts.1, error = ?failure.message, "a view is held up");
            shared.lifecycle.stalls.note_failure(&part(name), &failure);
            match event {
                Some((event, limit)) if attempts.1 >= limit => given_up.push(event),
                _ => {
                    tokio::time::sleep(
                        Policy::DEFAULT
                            .pause(attempts.1, shared.random.jitter())
                            .min(Duration::from_secs(5)),
                    )
                    .await
                }
            }
        }
    }

    async fn attempt(
        &mut self,
        batch: &[StoredMessage],
        events: &[RecordedEvent],
        given_up: &[EventId],
        may_swap: bool,
        blame: Option<String>,
    ) -> StoreResult<Result<bool, Stall>> {
        let (key, mut session) = (
            Key::view_state(&self.view.stored_name),
            self.shared.database.store.session().await?,
        );
        let isolation = if self.view.runs_sql() {
            Isolation::AsConfigured
        } else {
            Isolation::ReadCommitted
        };
        let mut turn = Turn::new(self.shared, session.begin_at(isolation).await?);
        turn.blame = blame;
        turn.load(vec![key.clone()]).await?;
        let mut state: ViewState = turn.records.get(&key)?.unwrap_or_default();
        if !self.stands(&mut state) {
            return Ok(Ok(false));
        }
        let left_over = match turn
            .fold(self.view, self.at.number, events, given_up)
            .await?
        {
            Ok(count) => events.get(count),
            Err(stall) => return Ok(Err(stall)),
        };
        let last = batch
            .iter()
            .take_while(|stored| left_over.is_none_or(|next| stored.sequence < next.sequence))
            .last();
        let may_swap = may_swap && left_over.is_none();
        let at = last.map_or(self.at, |last| Generation {
            position: last.sequence,
            seen_to: (
                self.at.seen_to.0.max(last.sequence),
                self.at.seen_to.1.max(last.time),
            ),
            ..self.at
        });
        state
            .find(at.number)
            .into_iter()
            .for_each(|found| *found = at);
        // Readers must never see the view go back.
        let swaps = may_swap
            && (last.is_none() || state.live.is_none_or(|live| live.position <= at.position));
        if swaps {
            state.retired.extend(
                std::mem::replace(&mut state.live, state.building.take()).map(|old| old.number),
            );
        }
        turn.records.put(&key, &state, None);
        let (tx, after_commit) = turn.write().await?;
        tx.commit().await?;
        self.at = at;
        self.shared.lifecycle.stalls.clear(&part(self.name));
        self.shared.follow_up(after_commit).await;
        self.shared.view_advanced.notify_waiters();
        Ok(Ok(!swaps))
    }
}

/// Deletes a generation that has been replaced.
async fn clear(shared: &Shared, view: &View, generation: Option<u32>) -> Result<(), Error> {
    let Some(generation) = generation else {
        return std::future::pending().await;
    };
    tokio::time::sleep(RETIRED_FOR).await;
    let (prefix, mut session) = (
        Key::in_view(&view.stored_name, generation, &[]),
        shared.database.store.session().await?,
    );
    loop {
        let keys = Vec::from_iter(
            session
                .scan(&prefix, &prefix.prefix_end(), CLEARED_AT_ONCE)
                .await?
                .into_iter()
                .map(|found| found.key),
        );
        let mut records = Records::new(session.begin().await?);
        records.load(keys.clone()).await?;
        keys.iter().for_each(|key| records.delete(key));
        if keys.is_empty() {
            clear_tables(view, generation, &mut records)
                .await?
                .map_err(|failure| Error::new(ErrorKind::StoreUnavailable, failure.message))?;
        }
        records
            .commit(
                (!shared.service.is_passive).then(Row::default),
                Changes::default(),
            )
            .await?;
        shared.handover.request_store_read();
        if keys.is_empty() {
            drop(session);
            let forget = |state: &mut ViewState, _, _| {
                state.retired.retain(|&retired| retired != generation)
            };
            return Ok(shared
                .database
                .edit(&Key::view_state(&view.stored_name), forget)
                .await?);
        }
    }
}

/// Runs the view's `clear` method for a generation, if it has one.
async fn clear_tables(
    view: &View,
    generation: u32,
    records: &mut Records<'_>,
) -> StoreResult<Result<()>> {
    let Folds::Handlers {
        clear: Some(clear), ..
    } = &view.folds
    else {
        return Ok(Ok(()));
    };
    let call = Call::direct(Origin::default(), records.now, EventId(uuid::Uuid::nil()));
    let mut cx = Context::new(Call {
        scope: Some((view.stored_name.clone(), generation)),
        ..call
    });
    let result = match clear.prepare(&cx, &[]) {
        Ok(prepared) => {
            prepared
                .run_within(
                    CLEAR_TIMEOUT,
                    &mut cx,
                    records.lend(WaitLimit::Unlimited).await?,
                )
                .await
        }
        Err(failure) => return Ok(Err(failure)),
    };
    let is_kept = records.take_back(result.is_ok()).await? == SavepointOutcome::Kept;
    Ok(result.and_then(|_| {
        if is_kept {
            Ok(())
        } else {
            Err(Failure::retry("a statement failed"))
        }
    }))
}
