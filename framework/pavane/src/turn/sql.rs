//! Runs a SQL handler in the turn's transaction, so that neither its failure nor its waiting harms the others there.

use std::time::{Duration, Instant};

use pavane_protocol::Payload;

use super::Turn;
use crate::handler::failure::Severity;
use crate::handler::method::Answer;
use crate::handler::method::Prepared;
use crate::handler::registry::Handler;
use crate::record::{self, Redo, Replay};
use crate::store::{
    SHARED_TURN_LIMIT, STALLED_TURN_TIMEOUT, SavepointOutcome, StoreError, StoreResult, WaitLimit,
};
use crate::turn::pace::MOST_HANDLERS;
use crate::{Context, Failure, Result};

const WENT_ON: &str = "the handler went on after a statement of its own had failed";

/// The SQL handlers that have run in a turn.
#[derive(Default)]
pub(crate) struct SqlRuns {
    /// The turn has several inputs, and overlaps with others.
    pub is_shared: bool,
    /// What one handler sets would reach the next, so the transaction takes only one.
    pub takes_one: bool,
    /// The turn is part of a caller's transaction.
    pub is_joined: bool,
    count: usize,
    took: Duration,
}

impl SqlRuns {
    /// Whether a view's further events have to wait for another turn. One event may have several handlers.
    pub fn is_over_for_view(&self, overlaps: bool) -> bool {
        self.is_over() || (overlaps && self.count >= MOST_HANDLERS * 3 / 4)
    }

    /// Whether further handlers have to wait for another turn.
    pub fn is_over(&self) -> bool {
        self.took >= SHARED_TURN_LIMIT
            || (self.is_shared && self.count >= MOST_HANDLERS)
            || (self.takes_one && self.count > 0)
    }
}

/// Tells one outcome from another, whatever the order of an event's keys.
pub(crate) fn answer_hash(answer: &Answer) -> u64 {
    let (event, keeps) = (answer.payload(), answer.keeps_effects());
    let body = event
        .and_then(|event| event.body.parse::<serde_json::Value>().ok())
        .map(|mut body| {
            body.sort_all_objects();
            body.to_string()
        });
    xxhash_rust::xxh3::xxh3_64(&record::encode(&(
        keeps,
        event.map(|event| &event.name),
        body,
    )))
}

impl Turn<'_> {
    /// Says that the turn is part of a caller's transaction, which commits later if at all.
    pub fn set_joined(&mut self) {
        self.detached = true;
        self.sql.is_joined = true;
        self.sql.takes_one = self.shared.database.store.overlaps();
    }

    /// In a shared turn, a failure that is a `Conflict` or `Crowded` is no attempt, and the job is to run in another turn.
    pub(super) async fn execute_sql(
        &mut self,
        handler: &Handler,
        prepared: Prepared,
        cx: &mut Context,
        payloads: &[Payload],
    ) -> StoreResult<Result<Answer>> {
        if let Some(blame) = &self.blame {
            return Ok(Err(Failure::retry(blame)));
        }
        let policy = &handler.spec.policy;
        let (waits, limit) = match (self.sql.is_shared, self.sql.count) {
            (false, _) if !self.shared.database.store.overlaps() => (
                WaitLimit::Unlimited,
                policy.timeout.min(STALLED_TURN_TIMEOUT),
            ),
            (false, _) => (WaitLimit::Unlimited, policy.timeout),
            (true, 0) => (WaitLimit::Brief, policy.timeout.min(SHARED_TURN_LIMIT)),
            (true, _) => (WaitLimit::NoWait, policy.timeout.min(SHARED_TURN_LIMIT)),
        };
        let entities = policy.replayable.then(|| Vec::from_iter(cx.loaded.clone()));
        let sql = self.records.lend(waits).await?;
        let began = Instant::now();
        let result = self
            .shared
            .unless_silenced(prepared.run_within(limit, cx, sql))
            .await?;
        let took = began.elapsed();
        (self.sql.count, self.sql.took) = (self.sql.count + 1, self.sql.took + took);
        if handler.view.is_none() {
            self.shared.pace.note(took);
        }
        let (result, fate) = self.end_sql(cx, result).await.map_err(|error| match error {
            // Unless these use up attempts, the job comes back for ever.
            error if error.is_unavailable() && took >= STALLED_TURN_TIMEOUT.min(limit) => StoreError::Data(format!(
                "the connection was lost, as it is when a handler leaves it idle or a statement outlasts the \
                     handler's timeout: {error}").into()),
            error => error,
        })?;
        // A handler may hide the error of a statement that met the turn's limits, or reject because of it.
        let may_be_crowded =
            waits == WaitLimit::NoWait || (waits == WaitLimit::Brief && took >= SHARED_TURN_LIMIT);
        Ok(match result {
            Err(failure) if failure.severity == Severity::Conflict && took < SHARED_TURN_LIMIT => {
                Err(failure)
            }
            result if may_be_crowded && (result.is_err() || fate == SavepointOutcome::Failed) => {
                Err(Failure::new(
                    Severity::Crowded,
                    "it is run again in a transaction of its own",
                ))
            }
            Ok(answer) if answer.keeps_effects() && fate == SavepointOutcome::Failed => {
                Err(Failure::retry(WENT_ON))
            }
            Ok(answer) if fate == SavepointOutcome::Kept && handler.view.is_none() => {
                let replay = |entities| Replay {
                    payloads: payloads.into(),
                    entities,
                    answer: answer_hash(&answer),
                };
                self.redo.push(Redo {
                    call: cx.call.clone(),
                    replay: entities.map(replay),
                });
                Ok(answer)
            }
            result => result,
        })
    }

    async fn end_sql(
        &mut self,
        cx: &mut Context,
        result: Result<Answer>,
    ) -> StoreResult<(Result<Answer>, SavepointOutcome)> {
        let result = match self.vet(cx, result).await {
            Err(StoreError::Conflict(why)) => Err(Failure::new(Severity::Conflict, why)),
            // Loading what the handler changes is the first statement since it returned.
            Err(StoreError::Data(why)) => Err(Failure::retry(format_args!("{WENT_ON}: {why}"))),
            result => result?,
        };
        if let (
            Err(Failure {
                severity: Severity::Conflict,
                message,
                ..
            }),
            false,
        ) = (&result, self.sql.is_shared)
        {
            return Err(StoreError::Conflict(message.clone().into()));
        }
        let fate = self
            .records
            .take_back(result.as_ref().is_ok_and(Answer::keeps_effects))
            .await?;
        Ok((result, fate))
    }
}
