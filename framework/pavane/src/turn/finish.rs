//! Takes in the results that come for waiting steps, and parks those that no step will use.

use pavane_protocol::{EventId, Finish, ForwardResult, Name, Payload, Phase, SagaRef};

use super::Turn;
use super::input::{Act, Finishing, Reply};
use crate::handler::call::Origin;
use crate::handler::method::Answer;
use crate::handler::plain;
use crate::record::Work;
use crate::record::key::Key;
use crate::store::StoreResult;

impl Turn<'_> {
    /// `has_caller` is false for a handler's `finish`, whose answer nobody hears.
    pub(super) async fn finish(
        &mut self,
        key: &Key,
        finishing: Finishing,
        has_caller: bool,
    ) -> StoreResult<Reply> {
        let mut work = match self.records.get(key)? {
            Some(work) => work,
            None => self.work_for_early_result(&finishing).await?,
        };
        let Finishing {
            succeeded, event, ..
        } = finishing;
        let envelope = self.envelope(&work.origin, event);
        if let Err(error) = self.check_size(&envelope) {
            return Ok(Reply::Refused(error));
        }
        let result = envelope.payload;
        let answer = match work.step.finish() {
            Finish::Duplicate => compare_with_standing_result(&work, succeeded),
            answer => answer,
        };
        let is_known = work.origin.saga.is_some();
        match answer {
            Finish::Accepted => {
                work.answer = Some((succeeded, result));
                work.accepted = Some(succeeded);
                self.touch(key, work, false);
            }
            Finish::TooLate if succeeded && !has_caller => {
                self.park_unused(key, &work, result, "its saga was aborted first")
            }
            Finish::Conflict if succeeded && !has_caller => {
                self.park_unused(key, &work, result, "its step had ended otherwise")
            }
            _ => {}
        }
        Ok(Reply::Finished(if is_known || answer == Finish::Conflict {
            answer
        } else {
            Finish::Unknown
        }))
    }

    /// The record of a step that has heard nothing yet. Another step of the same service may know the saga.
    async fn work_for_early_result(&mut self, finishing: &Finishing) -> StoreResult<Work> {
        let handlers = self
            .shared
            .service
            .registry
            .participants
            .get(&finishing.kind)
            .into_iter()
            .flatten();
        let keys = Vec::from_iter(handlers.map(|handler| Key::step(finishing.run, &handler.name)));
        self.load(keys.clone()).await?;
        let mut work = Work {
            handler: finishing.handler.clone(),
            forgettable: true,
            latest: self.now(),
            ..Work::default()
        };
        let handler = &self.shared.service.registry.handlers[&finishing.handler];
        for key in keys {
            // One that may be forgotten, or knows of an abort, cannot vouch for this step's still being open.
            if let Some(other) = self.records.get::<Work>(&key)?
                && !other.forgettable
                && !other.step.is_aborted()
                && handler.role(other.origin.saga.as_ref(), None).is_some()
            {
                work.identity = Some(EventId(finishing.run.0));
                work.origin = Origin {
                    saga: other.origin.saga,
                    ..Origin::default()
                };
                work.forgettable = false;
            }
        }
        Ok(work)
    }

    pub(super) fn join(
        &mut self,
        key: &Key,
        handler: Name,
        saga: SagaRef,
        event: Payload,
    ) -> StoreResult<Finish> {
        let (identity, origin) = (
            Some(EventId(saga.run.0)),
            Origin {
                saga: Some(saga),
                ..Origin::default()
            },
        );
        let new = Work {
            handler,
            identity,
            origin,
            latest: self.now(),
            ..Work::default()
        };
        let mut work = self.records.get(key)?.unwrap_or(new);
        let answer = work.step.finish();
        if let (Finish::Accepted, Some((handler, role))) = (answer, self.part(&work)) {
            work.promise(handler.spec.obligations());
            self.conclude(
                &mut work,
                &handler,
                &role,
                ForwardResult::Succeeded,
                Some((event, None)),
            );
            self.touch(key, work, false);
        }
        Ok(answer)
    }

    /// A step answered by itself after a result had been accepted for it. If the two agree, that result is the step's.
    pub(super) fn prefer_accepted_result(
        &mut self,
        key: &Key,
        work: &mut Work,
        answer: Answer,
    ) -> Answer {
        let (succeeded, result) = match (&answer, work.answer.take()) {
            (_, None) => return answer,
            (Answer::Waits, kept) => {
                work.answer = kept;
                return answer;
            }
            (_, Some(accepted)) => accepted,
        };
        match answer {
            Answer::Succeeded(_) if succeeded => Answer::Succeeded(result),
            Answer::Rejected(_) if !succeeded => Answer::Rejected(result),
            answer => {
                self.park_unused(
                    key,
                    work,
                    result,
                    "its step gave another answer, and did not wait",
                );
                answer
            }
        }
    }

    /// Takes out a result that was accepted and can no longer be used, and tells whether there was one.
    pub(super) fn drop_unused_result(&mut self, key: &Key, work: &mut Work) -> bool {
        let has_no_use = work.step.has_no_use_for_result();
        let Some((succeeded, result)) = work.answer.take_if(|_| has_no_use) else {
            return false;
        };
        // A rejection has had its way if the step never succeeded.
        if succeeded || work.step.has_succeeded() {
            self.park_unused(key, work, result, "its step ended without waiting for it");
        }
        true
    }

    /// Someone has been told that the result is kept, or cannot be told that it is not. So a person has to see it.
    pub(super) fn park_unused(&mut self, key: &Key, step: &Work, result: Payload, why: &str) {
        // A result that comes several times is one thing to deal with.
        let id = EventId::derived(&result.name, &[&key.0[..], &result.body.0].concat());
        let error = format!(
            "the result `{}` for {} was not used, because {why}: deal with it by hand, and then discard this",
            result.name, step.handler
        );
        let work = Work {
            handler: plain::UNUSED.into(),
            identity: Some(id),
            origin: step.origin.clone(),
            payloads: vec![result],
            forgettable: true,
            latest: self.now(),
            ..Work::default()
        };
        self.task(
            Key::inbox(id, plain::UNUSED),
            Act::Unused(Box::new(work), error),
        );
    }

    pub(super) fn park_once(&mut self, key: &Key, mut work: Work, error: String) {
        if !self.records.exists(key) {
            self.park(key, &mut work, Phase::Forward, None, error);
            self.save(key, &work);
        }
    }
}

/// The answer for a result that comes after another one, or after the step has ended.
fn compare_with_standing_result(work: &Work, succeeded: bool) -> Finish {
    let accepted = work
        .accepted
        .or(work.answer.as_ref().map(|(succeeded, _)| *succeeded));
    let has_ended_so = if succeeded {
        work.step.has_succeeded()
    } else {
        work.step.has_rejected()
    };
    if accepted == Some(succeeded) || has_ended_so {
        Finish::Duplicate
    } else if work.answer.is_none() && work.step.is_open() {
        Finish::TooLate
    } else {
        Finish::Conflict
    }
}
