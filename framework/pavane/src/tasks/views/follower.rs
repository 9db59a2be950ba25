//! Reads the stream for one generation of a view, and commits its position with what it folds.

use std::time::Duration;

use pavane_protocol::EventId;
use tokio::time::Instant;

use super::ViewKeeper;
use crate::Error;
use crate::bus::{Feed, Start, StoredMessage, Stream};
use crate::handler::batch_view::RecordedEvent;
use crate::handler::definition::Policy;
use crate::record::{Generation, RecordKey, ViewState};
use crate::store::{Isolation, Session, StoreError, StoreResult};
use crate::turn::{Folded, Input, TurnOptions, ViewBatch, ViewFailure};

/// While a view is behind, batches are joined up to this size, since each commit has a fixed cost.
const CATCH_UP_EVENTS: usize = 4096;
const CATCH_UP_BYTES: usize = 8 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Follower<'k> {
    keeper: &'k ViewKeeper,
    key: RecordKey<ViewState>,
    /// The numbers of the view's generations when this follower began.
    live: Option<u32>,
    building: Option<u32>,
    /// The generation that it fills, as last committed.
    generation: Generation,
}

/// What came of folding some messages.
enum Outcome {
    Committed,
    /// The view has been rewound, rebuilt or swapped, so this follower has to end.
    StateChanged,
    /// The database refused the transaction, because of one of the events or because it took too
    /// long.
    Refused,
}

/// The messages of one batch that are not folded yet, and their events.
struct Remaining<'b> {
    messages: &'b [StoredMessage],
    events: &'b [RecordedEvent],
    /// The messages reach the end of the stream, so a rebuilt generation may become the live one.
    may_swap: bool,
}

/// The failures within one batch.
#[derive(Default)]
struct Failures {
    /// The event that failed last, and how many times in a row.
    event: Option<EventId>,
    attempts: u32,
    given_up: Vec<EventId>,
}

impl<'k> Follower<'k> {
    pub fn new(keeper: &'k ViewKeeper, state: &ViewState, generation: Generation) -> Self {
        Self {
            keeper,
            key: ViewState::key(&keeper.view().stored_name),
            live: number(state.live),
            building: number(state.building),
            generation,
        }
    }

    /// Returns when the view's state has changed.
    pub async fn run(mut self) -> Result<(), Error> {
        let keeper = self.keeper;
        let filters = keeper.view().filters(&keeper.service.config.namespace);
        let start = Start::Sequence(self.generation.position + 1);
        let mut feed = keeper.bus.read(&Stream::Events, start, &filters).await?;
        let is_building = self.building == Some(self.generation.number);
        loop {
            let batch = next_batch(&mut *feed).await?;
            let is_current = if batch.is_empty() && !is_building {
                let state = keeper.database.read(&self.key).await?;
                state.is_some_and(|state| self.is_current(&state))
            } else {
                self.fold_in_parts(&batch, is_building && feed.is_at_end())
                    .await?
            };
            if !is_current {
                return Ok(());
            }
        }
    }

    /// Whether the stored state is still the one that this follower goes by.
    fn is_current(&self, state: &ViewState) -> bool {
        number(state.live) == self.live
            && number(state.building) == self.building
            && [state.live, state.building].contains(&Some(self.generation))
    }

    /// Commits the batch, in halves if the database refuses it whole. It tells whether to go on.
    async fn fold_in_parts(
        &mut self,
        batch: &[StoredMessage],
        may_swap: bool,
    ) -> Result<bool, Error> {
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            match self.fold(part, may_swap && parts.is_empty()).await? {
                Outcome::Committed => {}
                Outcome::StateChanged => return Ok(false),
                Outcome::Refused => {
                    let (first_half, second_half) = part.split_at(part.len() / 2);
                    parts.push(second_half);
                    parts.push(first_half);
                }
            }
        }
        Ok(true)
    }

    /// Commits these messages, however many transactions and attempts that takes.
    async fn fold(&mut self, messages: &[StoredMessage], may_swap: bool) -> Result<Outcome, Error> {
        let events = self.read_events(self.unfolded(messages)).await?;
        let mut failures = Failures::default();
        let mut blame = None;
        loop {
            let folded = events.partition_point(|event| event.sequence <= self.generation.position);
            let remaining = Remaining {
                messages: self.unfolded(messages),
                events: &events[folded..],
                may_swap,
            };
            let was_blamed = blame.is_some();
            let mut session = self.keeper.database.store.session().await?;
            let began = Instant::now();
            let result = self
                .commit_turn(&mut *session, &remaining, &failures.given_up, blame.take())
                .await;
            drop(session);
            match result.map_err(|error| error.in_transaction_of(began.elapsed())) {
                Ok(Ok(Outcome::Committed)) if !self.unfolded(messages).is_empty() => {}
                Ok(Ok(outcome)) => return Ok(outcome),
                Ok(Err(failure)) => self.handle_failure(failure, &mut failures).await,
                Err(StoreError::Data(_) | StoreError::TimedOut(_))
                    if remaining.messages.len() > 1 =>
                {
                    return Ok(Outcome::Refused);
                }
                // A deferred constraint fails the commit and no handler, so the event's handlers
                // are blamed for it.
                Err(StoreError::Data(why)) if !was_blamed => blame = Some(why.to_string()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn unfolded<'b>(&self, messages: &'b [StoredMessage]) -> &'b [StoredMessage] {
        let folded = messages.partition_point(|stored| stored.sequence <= self.generation.position);
        &messages[folded..]
    }

    /// The events in these messages. A message that holds none is parked.
    async fn read_events(&self, messages: &[StoredMessage]) -> Result<Vec<RecordedEvent>, Error> {
        let service = &self.keeper.service;
        let watermark = self.keeper.history.watermarks().effective;
        let mut events = Vec::with_capacity(messages.len());
        for stored in messages {
            // After a rewind, the view's inbox may no longer show that an old event has been
            // folded.
            let was_read_before = stored.sequence <= self.generation.highest_sequence
                && stored.time <= self.generation.latest_time;
            if was_read_before && stored.time < watermark {
                continue;
            }
            match stored.event() {
                Ok(event) => events.push(RecordedEvent {
                    sequence: stored.sequence,
                    event,
                }),
                Err(error) if service.is_passive => {
                    tracing::warn!(
                        service = %service.name,
                        "message {} is passed over: {error}",
                        stored.sequence
                    );
                }
                Err(error) => {
                    self.keeper
                        .turns
                        .apply(Input::unreadable(stored, &error))
                        .await?
                }
            }
        }
        Ok(events)
    }

    /// Waits before the next attempt, or gives the event up if its attempts are spent.
    async fn handle_failure(&self, failed: ViewFailure, failures: &mut Failures) {
        let keeper = self.keeper;
        if failures.event != failed.event {
            failures.event = failed.event;
            failures.attempts = 0;
        }
        failures.attempts = failures.attempts.saturating_add(1);
        tracing::warn!(
            service = %keeper.service.name,
            view = keeper.name.as_str(),
            attempts = failures.attempts,
            error = ?failed.failure.message,
            "a view is held up"
        );
        keeper.supervisor.note_setback(&failed.failure);

        if let Some(event) = failed.event
            && failures.attempts >= failed.max_attempts
        {
            failures.given_up.push(event);
        } else {
            let pause = Policy::DEFAULT.pause(failures.attempts, keeper.random.jitter());
            tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
        }
    }

    /// Folds as many of the events as suit one transaction, and commits the new position with them.
    async fn commit_turn(
        &mut self,
        session: &mut dyn Session,
        remaining: &Remaining<'_>,
        given_up: &[EventId],
        blame: Option<String>,
    ) -> StoreResult<Result<Outcome, ViewFailure>> {
        let keeper = self.keeper;
        let view = keeper.view();
        let isolation = if view.runs_sql() {
            Isolation::AsConfigured
        } else {
            Isolation::ReadCommitted
        };
        let options = TurnOptions {
            blame,
            ..TurnOptions::default()
        };
        let mut turn = keeper
            .factory
            .begin(session.begin_at(isolation).await?, options);
        turn.load(vec![self.key.untyped()]).await?;
        let mut state = turn.records().get(&self.key)?.unwrap_or_default();
        if !self.is_current(&state) {
            return Ok(Ok(Outcome::StateChanged));
        }

        let batch = ViewBatch {
            view,
            generation: self.generation.number,
            events: remaining.events,
            given_up,
        };
        let first_left_over = match turn.fold_view(&batch).await? {
            Folded::Events(count) => remaining.events.get(count),
            Folded::Failed(failure) => return Ok(Err(failure)),
        };
        let last_folded = match first_left_over {
            Some(next) => remaining
                .messages
                .iter()
                .rfind(|stored| stored.sequence < next.sequence),
            None => remaining.messages.last(),
        };

        let mut generation = self.generation;
        if let Some(last) = last_folded {
            generation.position = last.sequence;
            generation.highest_sequence = generation.highest_sequence.max(last.sequence);
            generation.latest_time = generation.latest_time.max(last.time);
        }
        for stored in state.generations_mut() {
            if stored.number == generation.number {
                *stored = generation;
            }
        }
        // Readers must never see the view go back. With nothing left to read, it cannot.
        let has_caught_up = last_folded.is_none()
            || state
                .live
                .is_none_or(|live| live.position <= generation.position);
        let swaps = remaining.may_swap && first_left_over.is_none() && has_caught_up;
        if swaps {
            state.swap();
        }
        turn.records().put(&self.key, &state, None);

        let (tx, after_commit) = turn.write().await?;
        tx.commit().await?;
        self.generation = generation;
        keeper.supervisor.note_progress();
        keeper.dispatcher.dispatch(after_commit).await;
        keeper.view_advanced.notify_waiters();
        Ok(Ok(if swaps {
            Outcome::StateChanged
        } else {
            Outcome::Committed
        }))
    }
}

fn number(generation: Option<Generation>) -> Option<u32> {
    generation.map(|generation| generation.number)
}

async fn next_batch(feed: &mut dyn Feed) -> Result<Vec<StoredMessage>, Error> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    loop {
        for stored in feed.next(true).await? {
            bytes += stored.message().body.len();
            batch.push(stored);
        }
        if feed.is_at_end() || batch.len() >= CATCH_UP_EVENTS || bytes >= CATCH_UP_BYTES {
            return Ok(batch);
        }
    }
}
