//! Runs a SQL handler in the turn's transaction, so that neither its failure nor its waiting harms the others there.

use std::time::Instant;

use pavane_protocol::Payload;

use super::Turn;
use super::pace::MOST_HANDLERS;
use crate::handler::outcome::Severity;
use crate::handler::registry::Handler;
use crate::handler::spec::{Answer, Prepared};
use crate::record::{self, Redo, Replay};
use crate::store::{SHARED_TURN, StoreError, StoreResult, Waits};
use crate::{Context, Failure, Result};

/// The SQL handlers that have run in a turn of several inputs.
#[derive(Clone, Copy, Default)]
pub(super) struct Company {
    handlers: usize,
    was_held_up: bool,
}

impl Company {
    /// Whether further handlers have to wait for another turn.
    pub fn is_closed(self) -> bool {
        self.was_held_up || self.handlers >= MOST_HANDLERS
    }
}

/// Tells one outcome from another, whatever the order of an event's keys.
pub(crate) fn answer_hash(answer: &Answer) -> u64 {
    let (event, keeps) = (answer.payload(), answer.keeps_effects());
    let body = event.and_then(|event| event.body.parse::<serde_json::Value>().ok()).map(|mut body| {
        body.sort_all_objects();
        body.to_string()
    });
    xxhash_rust::xxh3::xxh3_64(&record::encode(&(keeps, event.map(|event| &event.name), body)))
}

impl Turn<'_> {
    /// In company, a failure that is a `Conflict` or `Slow` is no attempt, and the job is to run in another turn.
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
        let (waits, limit) = match self.company {
            None => (Waits::Freely, policy.timeout),
            Some(Company { handlers: 0, .. }) => (Waits::Briefly, policy.timeout.min(SHARED_TURN)),
            Some(_) => (Waits::Never, policy.timeout.min(SHARED_TURN)),
        };
        let entities = policy.replayable.then(|| Vec::from_iter(cx.loaded.clone()));
        let sql = self.records.lend(waits).await?;
        let began = Instant::now();
        let result = prepared.run_within(limit, cx, sql).await;
        let took = began.elapsed();
        let result = match self.vet(cx, result).await {
            Err(StoreError::Conflict(why)) => Err(Failure::new(Severity::Conflict, why)),
            result => result?,
        };
        if handler.view.is_none() {
            self.shared.pace.note(took);
        }
        let result = match (result, &mut self.company) {
            (result, Some(company)) => {
                (company.handlers, company.was_held_up) = (company.handlers + 1, took >= SHARED_TURN);
                let slow = |failure| {
                    if company.was_held_up { Failure { severity: Severity::Slow, ..failure } } else { failure }
                };
                result.map_err(slow)
            }
            (Err(Failure { severity: Severity::Conflict, message, .. }), None) => {
                return Err(StoreError::Conflict(message));
            }
            (result, None) => result,
        };
        let keep = result.as_ref().is_ok_and(Answer::keeps_effects);
        let kept = self.records.take_back(keep).await?;
        if let (true, Ok(answer), None) = (kept, &result, &handler.view) {
            let replay =
                entities.map(|entities| Replay { payloads: payloads.into(), entities, answer: answer_hash(answer) });
            self.redo.push(Redo { call: cx.call.clone(), replay });
        }
        Ok(match result {
            Ok(_) if keep && !kept => {
                Err(Failure::retry("the handler went on after a statement of its own had failed"))
            }
            result => result,
        })
    }
}
