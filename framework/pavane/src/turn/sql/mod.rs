//! Runs SQL handlers in the turn's transaction.
//!
//! Each runs under a savepoint, so its failure undoes only its own statements. On PostgreSQL
//! several inputs may share a turn to save commits. A handler in such a *shared* turn may wait only
//! briefly, and one that needs more is run again in a turn of its own.

mod pace;
mod replay_lock;

use std::time::{Duration, Instant};

use tokio::sync::OwnedMutexGuard;

pub(super) use self::pace::Pace;
pub(super) use self::replay_lock::{REPLAY_LOCK_PAUSE, ReplayLock};
use super::effects;
use super::execute::Invocation;
use super::factory::TransactionKind;
use super::state::TurnState;
use crate::handler::failure::Severity;
use crate::handler::method::Answer;
use crate::record::{self, Redo, Replay};
use crate::store::{
    SHARED_TURN_LIMIT, STALLED_TURN_TIMEOUT, SavepointEnd, SavepointOutcome, Store, StoreError,
    StoreResult, WaitLimit,
};
use crate::{Context, Failure, Result};

/// Each handler is a subtransaction, and past 64 in one transaction PostgreSQL slows every snapshot
/// down.
const MAX_HANDLERS: usize = 60;
const IGNORED_FAILURE: &str = "the handler went on after a statement of its own had failed";

pub(super) struct SqlRunner<'t> {
    store: &'t dyn Store,
    pace: &'t Pace,
    replay_lock: &'t ReplayLock,
    kind: TransactionKind,
    /// See [`TurnOptions::blame`](super::TurnOptions::blame).
    blame: Option<String>,
    /// How many handlers have run in this turn, and how long they took together.
    runs: usize,
    took: Duration,
    /// One for each handler whose statements were kept.
    pub redo: Vec<Redo>,
    pub replay_guard: Option<OwnedMutexGuard<()>>,
}

/// What one handler is allowed.
#[derive(Clone, Copy)]
struct Limits {
    lock_wait: WaitLimit,
    timeout: Duration,
}

impl<'t> SqlRunner<'t> {
    pub fn new(
        store: &'t dyn Store,
        pace: &'t Pace,
        replay_lock: &'t ReplayLock,
        kind: TransactionKind,
        blame: Option<String>,
    ) -> Self {
        Self {
            store,
            pace,
            replay_lock,
            kind,
            blame,
            runs: 0,
            took: Duration::ZERO,
            redo: Vec::new(),
            replay_guard: None,
        }
    }

    /// Whether the store runs transactions side by side. If not, it has one writer at a time.
    pub fn turns_overlap(&self) -> bool {
        self.store.overlaps()
    }

    /// Whether the turn has several inputs, and overlaps with other turns.
    pub fn is_shared(&self) -> bool {
        self.kind == TransactionKind::Batch && self.turns_overlap() && self.store.can_share_turns()
    }

    /// Whether further SQL handlers have to wait for another turn.
    pub fn is_full(&self) -> bool {
        // Where a handler's settings would reach the next one, a transaction takes only one.
        let takes_only_one = match self.kind {
            TransactionKind::Callers => self.turns_overlap(),
            _ => !self.store.can_share_turns(),
        };
        self.took >= SHARED_TURN_LIMIT
            || (self.is_shared() && self.runs >= MAX_HANDLERS)
            || (takes_only_one && self.runs > 0)
    }

    /// As [`Self::is_full`], with room to spare, since one event of a view may have several
    /// handlers.
    pub fn is_full_for_view(&self) -> bool {
        self.is_full() || (self.turns_overlap() && self.runs >= MAX_HANDLERS * 3 / 4)
    }

    /// Takes the lock that `replayable` handlers share, and tells whether they may run in this
    /// turn.
    pub async fn take_replay_lock(&mut self, turn: &mut TurnState<'_>) -> StoreResult<bool> {
        // A store with one writer needs no lock, and a caller's transaction cannot be redone
        // anyway.
        if !self.turns_overlap() || self.kind == TransactionKind::Callers {
            return Ok(true);
        }
        if self.replay_guard.is_none() {
            self.replay_guard = self.replay_lock.acquire(&mut turn.records).await?;
        }
        Ok(self.replay_guard.is_some())
    }

    /// Waits for a user's statements, which may take long, unless the store's connections go
    /// silent.
    pub async fn unless_silenced<T>(&self, statements: impl Future<Output = T>) -> StoreResult<T> {
        tokio::select! { biased;
            result = statements => Ok(result),
            () = self.store.until_silence() => {
                Err(StoreError::Unavailable("its connections have gone silent".into()))
            }
        }
    }

    /// Runs a handler. A failure that is a [`Severity::Conflict`] or [`Severity::Crowded`] is no
    /// attempt, and the job is to run in another turn.
    pub async fn run(
        &mut self,
        turn: &mut TurnState<'_>,
        invocation: Invocation<'_>,
        context: &mut Context,
    ) -> StoreResult<Result<Answer>> {
        if let Some(blame) = &self.blame {
            return Ok(Err(Failure::retry(blame)));
        }
        let Invocation {
            handler,
            prepared,
            payloads,
            ..
        } = invocation;
        let policy = &handler.spec.policy;
        let is_view = handler.view.is_some();
        let limits = self.limits(policy.timeout);
        // The handler takes its entities out of the context, so a replay needs a copy from before.
        let entities_for_replay = policy.replayable.then(|| context.loaded.clone());

        let connection = turn.records.begin_savepoint(limits.lock_wait).await?;
        let began = Instant::now();
        let running = prepared.run_within(limits.timeout, context, connection);
        let outcome = self.unless_silenced(running).await?;
        let took = began.elapsed();
        self.runs += 1;
        self.took += took;
        if !is_view {
            self.pace.note_run(took);
        }

        let ended = self.end_savepoint(turn, context, outcome).await;
        let (outcome, statements) =
            ended.map_err(|error| blame_slow_handler(error, took, limits))?;
        let outcome = judge(outcome, statements, limits.lock_wait, took);

        if let Ok(answer) = &outcome
            && statements == SavepointOutcome::Kept
            && !is_view
        {
            let replay = entities_for_replay.map(|entities| Replay {
                payloads: payloads.to_vec(),
                entities: entities.into_iter().collect(),
                answer: answer_hash(answer),
            });
            self.redo.push(Redo {
                call: context.call.clone().into(),
                replay,
            });
        }
        Ok(outcome)
    }

    fn limits(&self, handler_timeout: Duration) -> Limits {
        if self.is_shared() {
            // A later handler must not wait while the turn holds the earlier ones' locks, since
            // that could be a deadlock.
            let lock_wait = if self.runs == 0 {
                WaitLimit::Brief
            } else {
                WaitLimit::NoWait
            };
            return Limits {
                lock_wait,
                timeout: handler_timeout.min(SHARED_TURN_LIMIT),
            };
        }
        let mut timeout = handler_timeout;
        if !self.turns_overlap() {
            // The handler holds the only writer, which leases and claims need too.
            timeout = timeout.min(STALLED_TURN_TIMEOUT);
        }
        Limits {
            lock_wait: WaitLimit::Unlimited,
            timeout,
        }
    }

    /// Validates the handler's effects, and then keeps or rolls back its statements.
    async fn end_savepoint(
        &self,
        turn: &mut TurnState<'_>,
        context: &mut Context,
        outcome: Result<Answer>,
    ) -> StoreResult<(Result<Answer>, SavepointOutcome)> {
        let outcome = match effects::validate(turn, context, outcome).await {
            Ok(outcome) => outcome,
            Err(StoreError::Conflict(why)) => Err(Failure::new(Severity::Conflict, why)),
            // Loading the entities that the handler changes was the first statement since it
            // returned.
            Err(StoreError::Data(why)) => {
                Err(Failure::retry(format_args!("{IGNORED_FAILURE}: {why}")))
            }
            Err(error) => return Err(error),
        };

        let end = match &outcome {
            // With no other input to spare, the whole turn starts over.
            Err(failure) if failure.severity == Severity::Conflict && !self.is_shared() => {
                return Err(StoreError::Conflict(failure.message.clone().into()));
            }
            Ok(answer) if answer.keeps_effects() => SavepointEnd::Keep,
            _ => SavepointEnd::RollBack,
        };
        let statements = turn.records.end_savepoint(end).await?;
        Ok((outcome, statements))
    }
}

/// A connection that is lost after a slow handler is that handler's doing. Unless that uses up
/// attempts, its job comes back for ever.
fn blame_slow_handler(error: StoreError, took: Duration, limits: Limits) -> StoreError {
    if !error.is_unavailable() || took < STALLED_TURN_TIMEOUT.min(limits.timeout) {
        return error;
    }
    let problem = format!(
        "the connection was lost, as it is when a handler leaves it idle or a statement outlasts \
         the handler's timeout: {error}"
    );
    StoreError::Data(problem.into())
}

/// Decides what a handler's outcome counts as, given what became of its statements.
fn judge(
    outcome: Result<Answer>,
    statements: SavepointOutcome,
    lock_wait: WaitLimit,
    took: Duration,
) -> Result<Answer> {
    let is_quick = took < SHARED_TURN_LIMIT;
    if is_quick && matches!(&outcome, Err(failure) if failure.severity == Severity::Conflict) {
        return outcome;
    }

    // A handler may hide the error of a statement that met a shared turn's limits, or reject
    // because of it.
    let may_have_met_limits =
        lock_wait == WaitLimit::NoWait || (lock_wait == WaitLimit::Brief && !is_quick);
    let has_failed_statement = statements == SavepointOutcome::Failed;
    if may_have_met_limits && (outcome.is_err() || has_failed_statement) {
        return Err(Failure::new(
            Severity::Crowded,
            "it is run again in a transaction of its own",
        ));
    }
    if has_failed_statement && outcome.as_ref().is_ok_and(Answer::keeps_effects) {
        return Err(Failure::retry(IGNORED_FAILURE));
    }
    outcome
}

/// Tells one answer from another, whatever the order of the fields in its event.
pub(crate) fn answer_hash(answer: &Answer) -> u64 {
    let event = answer.payload();
    let name = event.map(|event| &event.name);
    let body = event.and_then(|event| {
        let body = event.body.parse().ok()?;
        Some(crate::model::value::canonical::sorted(body))
    });
    xxhash_rust::xxh3::xxh3_64(&record::encode(&(answer.keeps_effects(), name, body)))
}

#[cfg(test)]
mod tests {
    use pavane_protocol::{Json, Payload};

    use super::*;

    const QUICK: Duration = Duration::from_millis(1);

    fn severity(outcome: Result<Answer>) -> Option<Severity> {
        outcome.err().map(|failure| failure.severity)
    }

    fn rejected() -> Result<Answer> {
        Ok(Answer::Rejected(Payload::new("refused", Json::default())))
    }

    #[test]
    fn a_success_after_a_failed_statement_is_a_failed_attempt() {
        let judged = judge(
            Ok(Answer::Done),
            SavepointOutcome::Failed,
            WaitLimit::Unlimited,
            QUICK,
        );
        assert_eq!(severity(judged), Some(Severity::Transient));
    }

    #[test]
    fn a_rejection_after_a_failed_statement_stands_only_if_no_limit_can_have_caused_it() {
        let judged = |lock_wait, took| {
            severity(judge(rejected(), SavepointOutcome::Failed, lock_wait, took))
        };
        assert_eq!(judged(WaitLimit::Unlimited, SHARED_TURN_LIMIT), None);
        assert_eq!(judged(WaitLimit::Brief, QUICK), None);
        assert_eq!(
            judged(WaitLimit::Brief, SHARED_TURN_LIMIT),
            Some(Severity::Crowded)
        );
        assert_eq!(judged(WaitLimit::NoWait, QUICK), Some(Severity::Crowded));
    }

    #[test]
    fn a_quick_conflict_is_tried_again_without_a_turn_of_its_own() {
        let conflict = Err(Failure::new(Severity::Conflict, "a deadlock"));
        let judged = judge(conflict, SavepointOutcome::Failed, WaitLimit::NoWait, QUICK);
        assert_eq!(severity(judged), Some(Severity::Conflict));
    }
}
