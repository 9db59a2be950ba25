//! Runs one plain or SQL method inside the turn, with its span and its metric.

use std::time::Instant;

use pavane_protocol::{EventId, Payload, Phase, Timestamp};
use tracing::Instrument;

use super::effects;
use super::sql::SqlRunner;
use super::state::TurnState;
use crate::handler::failure::Severity;
use crate::handler::method::{Answer, Mode, Prepared};
use crate::handler::registered::Handler;
use crate::handler::span;
use crate::metrics::Measure;
use crate::record::Work;
use crate::record::key::Key;
use crate::store::StoreResult;
use crate::{Call, Context, Result};

/// A method that is about to run.
pub(super) struct Invocation<'a> {
    pub handler: &'a Handler,
    pub mode: Mode,
    pub prepared: Prepared,
    /// The events that it was prepared from.
    pub payloads: &'a [Payload],
}

/// What the next attempt at a phase of this work is told about itself.
pub(super) fn call_for(work: &Work, phase: Phase, now: Timestamp) -> Call {
    Call {
        handler: work.handler.clone(),
        phase,
        origin: work.origin.clone(),
        attempt: work.failed_attempts().saturating_add(1),
        now,
        identity: work.identity.unwrap_or(EventId(uuid::Uuid::nil())),
        scope: work.scope.clone(),
        abort: work.abort.clone(),
    }
}

/// A context that holds copies of these entities, which must be loaded.
pub(super) fn context_for(turn: &TurnState<'_>, call: Call, entities: &[Key]) -> Context {
    let mut context = Context::new(call);
    for key in entities {
        context.loaded.insert(key.clone(), turn.records.raw(key));
    }
    context
}

/// Runs the method. If it answers, the effects in `context` are valid and ready to be applied.
pub(super) async fn run(
    turn: &mut TurnState<'_>,
    sql: &mut SqlRunner<'_>,
    invocation: Invocation<'_>,
    context: &mut Context,
) -> StoreResult<Result<Answer>> {
    let handler = invocation.handler;
    let span = span::enter(&turn.service.name, &mut context.call);
    let began = Instant::now();
    let outcome = if let Mode::Sql(_) = invocation.mode {
        sql.run(turn, invocation, context)
            .instrument(span.clone())
            .await?
    } else {
        let outcome = invocation
            .prepared
            .run(context, None)
            .instrument(span.clone())
            .await;
        effects::validate(turn, context, outcome).await?
    };
    span::leave(&span, outcome.as_ref().err());

    let severity = outcome.as_ref().err().map(|failure| failure.severity);
    let counts_as_attempt = !matches!(severity, Some(Severity::Conflict | Severity::Crowded));
    if counts_as_attempt {
        turn.after_commit.measures.push(Measure::HandlerRan {
            handler: handler.name.clone(),
            failed: outcome.is_err(),
            took: began.elapsed(),
        });
    }
    Ok(outcome)
}
