//! Carries out what a handler asked for through its `Context`.
//!
//! Only [`validate`] can fail, and only [`apply`] changes anything. So all of a handler's effects
//! happen, or none.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pavane_protocol::{Cause, EmittingEntity, Envelope, EventId, Name, Payload, Signal};

use super::agenda::{NewTimer, ParticipantMessage, Task};
use super::command::Command;
use super::input::{Delivery, Provenance};
use super::state::TurnState;
use crate::handler::effects::Effects;
use crate::handler::method::Answer;
use crate::handler::plain::PUBLISH;
use crate::record::{Origin, Work};
use crate::store::StoreResult;
use crate::{Context, Failure, Result};
use pavane_protocol::handler_name;

/// Turns a handler's answer into a failure if its effects cannot be carried out. A rejection or a
/// skip loses its effects here.
pub(super) async fn validate(
    turn: &mut TurnState<'_>,
    context: &mut Context,
    outcome: Result<Answer>,
) -> StoreResult<Result<Answer>> {
    let Ok(answer) = outcome else {
        return Ok(outcome);
    };
    if !answer.keeps_effects() {
        *context.effects.get_mut() = Effects::default();
    }
    if !context.effects.get_mut().changes.is_empty() {
        let keys = context
            .effects
            .get_mut()
            .changes
            .iter()
            .map(|(key, _)| key.clone());
        turn.load(keys.collect()).await?;
    }

    let checked = run_deferred_changes(turn, context)
        .and_then(|()| check_targets(turn, context.effects.get_mut()))
        .and_then(|()| check_sizes(turn, context, answer.payload()));
    Ok(checked.map(|()| answer))
}

/// Runs the closures that the handler gave to `Context::update`, on the entities as they are now.
fn run_deferred_changes(turn: &TurnState<'_>, context: &mut Context) -> Result<()> {
    for (key, change) in std::mem::take(&mut context.effects.get_mut().changes) {
        // The handler, or an earlier closure, may have written the entity already.
        let current = match context.effects.get_mut().writes.get(&key) {
            Some(written) => {
                let version = turn.records.version(&key).unwrap_or_default();
                written.clone().map(|value| (version, value))
            }
            None => turn.records.raw(&key),
        };
        context.loaded.insert(key, current);
        catch_unwind(AssertUnwindSafe(|| change(context))).map_err(Failure::panicked)??;
    }
    Ok(())
}

/// Checks that this service has the timers, sagas and steps that the effects name.
fn check_targets(turn: &TurnState<'_>, effects: &Effects) -> Result<()> {
    let service = turn.service;
    for timer in &effects.timers {
        if !service
            .registry
            .handlers
            .contains_key(&handler_name::timer(timer.event))
        {
            return Err(Failure::fatal(format_args!(
                "this service has no `#[on(timer)]` handler for `{}`",
                timer.event
            )));
        }
    }
    for start in &effects.starts {
        service.check_owns(&start.saga)?;
    }
    for finish in &effects.finishes {
        service.check_waits(&finish.handler)?;
    }
    Ok(())
}

/// Checks that the broker would take each event that the handler has led to.
fn check_sizes(
    turn: &mut TurnState<'_>,
    context: &mut Context,
    answer: Option<&Payload>,
) -> Result<()> {
    let effects = &*context.effects.get_mut();
    let mut check = |to: Option<&Name>, payload: &Payload| {
        let event = Envelope {
            to: to.cloned(),
            emitter: effects.written.first().map(|(_, emitter)| emitter.clone()),
            ..turn.new_event(&context.call.origin, payload.clone())
        };
        turn.outgoing.check_size(&event)
    };

    for (to, payload) in &effects.events {
        check(to.as_ref(), payload)?;
    }
    if let Some(payload) = answer {
        check(None, payload)?;
    }
    for finish in &effects.finishes {
        check(None, &finish.result.event)?;
    }
    for message in &effects.messages {
        check(None, message)?;
    }
    Ok(())
}

pub(super) struct Applied {
    /// The entity that the handler's events speak for, if it changed exactly one.
    pub emitter: Option<EmittingEntity>,
    /// The events that it emitted through its context.
    pub events: Vec<EventId>,
}

/// Carries out effects that [`validate`] has passed.
pub(super) fn apply(turn: &mut TurnState<'_>, origin: &Origin, mut effects: Effects) -> Applied {
    let mut emitter = None;
    if effects.writes.len() == 1 {
        emitter = effects.written.pop().map(|(_, emitter)| emitter);
    }
    for (key, value) in effects.writes {
        let version = turn.records.set(&key, value, None);
        if let Some(emitter) = &mut emitter {
            emitter.version = version;
        }
    }

    let mut events = Vec::new();
    for (to, payload) in effects.events {
        let event = Envelope {
            to,
            emitter: emitter.clone(),
            ..turn.new_event(origin, payload)
        };
        events.push(event.id);
        turn.outgoing.push(Arc::new(event));
    }

    for timer in effects.timers {
        let key = Work::timer_key(timer.event, &timer.key);
        let new_timer = timer.set.map(|(delay, event)| NewTimer {
            handler: handler_name::timer(timer.event),
            delay,
            event,
            origin: Origin {
                to: Some(timer.key),
                emitter: None,
                ..origin.clone()
            },
        });
        turn.agenda.push(Task::Timer(key, new_timer));
    }
    for mut start in effects.starts {
        start.cause = origin.event;
        start.trace = origin.trace.clone();
        turn.agenda.push_command(Command::Start(start));
    }
    for finish in effects.finishes {
        turn.agenda.push_command(Command::Finish(finish));
    }
    for message in effects.messages {
        publish_plain_message(turn, origin, message);
    }
    if let Some(why) = effects.abort {
        let by = turn.service.name.to_string();
        turn.publish_signal(origin, Signal::Cancel(Cause::Requested { by, why }), None);
    }
    Applied { emitter, events }
}

/// A message to another team's stream is sent by a built-in handler, as an outside call.
fn publish_plain_message(turn: &mut TurnState<'_>, origin: &Origin, message: Payload) {
    let handler = turn.service.registry.handlers[PUBLISH].clone();
    let event = turn.new_event(origin, message);
    let key = Work::inbox_key(event.id, PUBLISH);
    let trigger = ParticipantMessage::Trigger(handler, Delivery::new(event, Provenance::Trusted));
    turn.agenda.push(Task::Participant(key, trigger));
}
