//! Checks what a handler asked for, and then carries it out. Only the check can fail, so all of it happens or none.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pavane_protocol::{Cause, EmittingEntity, Envelope, EventId, Payload, Signal};

use super::Turn;
use super::input::{Act, Arrival, Manner, Start};
use crate::handler::call::Origin;
use crate::handler::effects::Effects;
use crate::handler::method::Answer;
use crate::record::key::Key;
use crate::store::StoreResult;
use crate::{Context, Failure, Result, handler::plain};
use pavane_protocol::handler_name;

impl Turn<'_> {
    pub(super) async fn vet(
        &mut self,
        cx: &mut Context,
        result: Result<Answer>,
    ) -> StoreResult<Result<Answer>> {
        let Ok(answer) = result else {
            return Ok(result);
        };
        if !answer.keeps_effects() {
            *cx.effects.get_mut() = Effects::default();
        }
        let changes = std::mem::take(&mut cx.effects.get_mut().changes);
        if !changes.is_empty() {
            self.load(changes.iter().map(|(key, _)| key.clone()).collect())
                .await?;
        }
        for (key, change) in changes {
            let stored = self.records.raw(&key);
            let version = stored
                .as_ref()
                .map(|&(version, _)| version)
                .unwrap_or_default();
            let current = cx
                .effects
                .get_mut()
                .writes
                .get(&key)
                .map_or(stored, |written| {
                    written.clone().map(|value| (version, value))
                });
            cx.loaded.insert(key, current);
            if let Err(failure) = catch_unwind(AssertUnwindSafe(|| change(cx)))
                .unwrap_or_else(|panic| Err(Failure::panicked(panic)))
            {
                return Ok(Err(failure));
            }
        }
        Ok(self.check(cx, answer.payload()).map(|()| answer))
    }

    fn check(&mut self, cx: &mut Context, answer: Option<&Payload>) -> Result<()> {
        let (registry, effects) = (&self.shared.service.registry, &*cx.effects.get_mut());
        if let Some(timer) = effects.timers.iter().find(|timer| {
            !registry
                .handlers
                .contains_key(&handler_name::timer(timer.event))
        }) {
            return Err(Failure::fatal(format_args!(
                "this service has no `#[on(timer)]` handler for `{}`",
                timer.event
            )));
        }
        effects
            .starts
            .iter()
            .try_for_each(|start| self.shared.service.check_owns(&start.saga))?;
        effects
            .finishes
            .iter()
            .try_for_each(|finish| self.shared.service.check_waits(&finish.handler))?;

        let events = effects
            .events
            .iter()
            .map(|(to, event)| (to.as_ref(), event));
        let finishes = effects.finishes.iter().map(|finish| &finish.event);
        for (to, payload) in events.chain(
            answer
                .into_iter()
                .chain(finishes)
                .chain(&effects.messages)
                .map(|event| (None, event)),
        ) {
            let emitter = effects.written.first().map(|(_, emitter)| emitter.clone());
            let event = Envelope {
                to: to.cloned(),
                emitter,
                ..self.envelope(&cx.call.origin, payload.clone())
            };
            self.check_size(&event)?;
        }
        Ok(())
    }

    /// Returns the entity that the work's events speak for, if it changed exactly one, and the ids of those events.
    pub(super) fn keep(
        &mut self,
        origin: &Origin,
        mut effects: Effects,
    ) -> (Option<EmittingEntity>, Vec<EventId>) {
        let mut emitter = effects
            .written
            .pop()
            .filter(|_| effects.writes.len() == 1)
            .map(|(_, emitter)| emitter);
        for (key, value) in effects.writes {
            let version = self.records.set(&key, value, None);
            emitter
                .iter_mut()
                .for_each(|emitter| emitter.version = version);
        }
        let mut ids = Vec::new();
        for (to, payload) in effects.events {
            let event = Envelope {
                to,
                emitter: emitter.clone(),
                ..self.envelope(origin, payload)
            };
            ids.push(event.id);
            self.events.push(Arc::new(event));
        }
        for timer in effects.timers {
            let origin = Origin {
                to: Some(timer.key.clone()),
                emitter: None,
                ..origin.clone()
            };
            let set = timer
                .set
                .map(|(delay, event)| (handler_name::timer(timer.event), delay, event, origin));
            self.task(Key::timer(timer.event, &timer.key), Act::Timer(set));
        }
        for start in effects.starts {
            self.task(
                start.key(),
                Act::Start(Start {
                    cause: origin.event,
                    trace: origin.trace.clone(),
                    ..start
                }),
            );
        }
        for finish in effects.finishes {
            self.task(finish.key(), Act::Finish(finish));
        }
        for message in effects.messages {
            let handler = self.shared.service.registry.handlers[plain::PUBLISH].clone();
            let event = Arc::new(self.envelope(origin, message));
            self.task(
                Key::inbox(event.id, plain::PUBLISH),
                Act::Invite(
                    handler,
                    Arrival {
                        event,
                        manner: Manner::Trusted,
                        only: None,
                    },
                ),
            );
        }
        if let Some(why) = effects.abort {
            self.say(
                origin,
                Signal::Cancel(Cause::Requested {
                    by: self.shared.service.name.to_string(),
                    why,
                }),
                None,
            );
        }
        (emitter, ids)
    }
}
