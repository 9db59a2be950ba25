//! Feeds the state machine of a step, guest, reaction or timer, and does the part of its bidding that runs no handler.

use bytes::Bytes;
use pavane_protocol::{
    Cause, EmittingEntity, EventId, ForwardResult, NextAction, Notice, Payload, Phase, RawVerdict,
    Role, Signal, Topic, VerdictMethods,
};

use super::Turn;
use super::input::{Act, Arrival, Held, Manner};
use crate::handler::call::Origin;
use crate::handler::registry::Handler;
use crate::record::key::{Key, Tag};
use crate::record::{Job, JobState, Work};
use crate::store::StoreResult;
use crate::{Failure, handler::plain};

impl Turn<'_> {
    /// Takes in a signal, or with none the event of a guest or reaction.
    pub(super) fn hear(
        &mut self,
        key: &Key,
        handler: &Handler,
        arrival: &Arrival,
        signal: Option<&Signal>,
    ) -> StoreResult<()> {
        let event = &arrival.event;
        let Some(role) = handler.role(event.saga.as_ref(), None) else {
            return Ok(());
        };
        // A result that was accepted earlier in this turn is announced before an abort can silence the step.
        if matches!(
            signal,
            Some(Signal::Verdict {
                verdict: RawVerdict::Abort(_),
                ..
            })
        ) && self
            .records
            .get::<Work>(key)?
            .is_some_and(|work| work.answer.is_some())
        {
            self.advance(key)?;
        }
        let mut work = match self.records.get::<Work>(key)? {
            // A record that only a late `finish` made does not show that the step has not run and been forgotten.
            Some(work) if work.identity.is_some() || !self.is_too_old(arrival) => work,
            None if self.records.exists(key) => return Ok(()),
            _ if self.is_too_old(arrival) => {
                if arrival.manner != Manner::History {
                    let error = format!(
                        "the event is from {}, too old to tell whether it has been handled",
                        event.time
                    );
                    self.task(
                        Key::inbox(event.id, plain::HELD),
                        Act::Hold(Held::Unhandled(Box::new((**event).clone())), error),
                    );
                }
                return Ok(());
            }
            // A step has run before its saga commits, so it has been forgotten. A new record would let its trigger in again.
            None if role.index().is_some()
                && matches!(
                    signal,
                    Some(Signal::Verdict {
                        verdict: RawVerdict::Commit,
                        ..
                    })
                ) =>
            {
                return Ok(());
            }
            _ => Work {
                handler: handler.name.clone(),
                forgettable: key.is(Tag::Inbox),
                ..Work::default()
            },
        };
        let before = work.step.clone();
        match signal {
            Some(verdict) if matches!(event.topic(), Topic::Verdict(_)) => {
                work.step.receive_reminder(&role, verdict)
            }
            Some(signal) => work.step.receive(&role, signal),
            None => work.step.trigger(),
        }
        if work.step == before {
            return Ok(());
        }
        if signal.is_none_or(|signal| matches!(signal, Signal::Succeeded { .. }))
            && work.step.is_open()
        {
            work.payloads.push(event.payload.clone());
        }
        if let Some(Signal::Verdict {
            verdict: RawVerdict::Abort(cause),
            ..
        }) = signal
        {
            let compensates = work
                .owes
                .map_or(handler.spec.compensate.is_some(), |owes| owes.compensation);
            work.abort = compensates.then(|| cause.clone());
        }
        if key.is(Tag::Step) {
            // A `finish` that came first made the record, and could not know that the saga exists.
            work.forgettable &= work.origin.saga.is_some();
        }
        let run = event
            .saga
            .as_ref()
            .filter(|_| key.is(Tag::Step))
            .map(|saga| EventId(saga.run.0));
        work.identity = Some(run.unwrap_or(event.id));
        // A guest's bare `#[key]` must mean the same in each of its phases.
        let to = work.origin.to.take().or(event.to.clone());
        work.origin = Origin {
            to,
            ..Origin::of(event)
        };
        work.latest = work.latest.max(event.time).max(self.now());
        // The owner would not ask if it had heard this.
        if let (Some(Signal::CancelPivot(_)), Some(begun)) = (signal, work.step.begun_pivot(&role))
        {
            self.say(&work.origin, begun, None);
        }
        self.touch(key, work, arrival.manner == Manner::Suspect);
        Ok(())
    }

    /// Makes a job of what is owed, so that it waits for a build that has its handler, and is parked if none comes.
    pub(super) fn owed(&mut self, key: &Key, verdict: &Signal) -> StoreResult<()> {
        let (
            Some(mut work),
            Signal::Verdict {
                verdict: decision, ..
            },
        ) = (self.records.get::<Work>(key)?, verdict)
        else {
            return Ok(());
        };
        let owes = work.owes.unwrap_or_default();
        // With nobody to wait for, a guest's role shows whether there is anything to do at all.
        let role = Role::guest(VerdictMethods {
            compensates: owes.compensation,
            early: true,
            completes: owes.completion,
        });
        work.step.receive(&role, verdict);
        if let Some(NextAction::Run(phase @ (Phase::Complete | Phase::Compensate))) =
            work.step.next_action(&role)
            && work.job.as_ref().is_none_or(|job| job.phase != phase)
        {
            if let RawVerdict::Abort(cause) = decision {
                work.abort = Some(cause.clone());
            }
            self.drop_job(key, &mut work);
            work.set(phase, JobState::Ready { trusted: false });
            self.touch(key, work, false);
        }
        Ok(())
    }

    pub(super) fn child_ready(
        &mut self,
        key: &Key,
        outputs: Vec<Payload>,
        origin: Origin,
    ) -> StoreResult<()> {
        let Some(mut work) = self.records.get::<Work>(key)? else {
            return Ok(());
        };
        work.step.child_ready();
        work.payloads.extend(outputs);
        work.origin.trace = origin.trace;
        self.touch(key, work, false);
        Ok(())
    }

    pub(super) fn child_decided(
        &mut self,
        key: &Key,
        decision: RawVerdict,
        ended: bool,
        origin: Origin,
    ) -> StoreResult<()> {
        let Some(mut work) = self.records.get::<Work>(key)? else {
            return Ok(());
        };
        work.origin.trace = origin.trace;
        if let RawVerdict::Abort(cause) = decision
            && work.step.is_open()
            && let Some((handler, role)) = self.part(&work)
        {
            self.conclude(
                &mut work,
                &handler,
                &role,
                ForwardResult::Rejected(cause),
                None,
            );
        }
        if ended {
            work.step.child_settled();
        }
        self.touch(key, work, false);
        Ok(())
    }

    pub(super) fn forget(&mut self, key: &Key) -> StoreResult<()> {
        if !key.is(Tag::Step) {
            self.records.delete(key);
        } else if let Some(work) = self.records.get::<Work>(key)? {
            self.save(
                key,
                &Work {
                    forgettable: true,
                    ..work
                },
            );
        }
        Ok(())
    }

    pub(super) fn work_is_due(&mut self, key: &Key) -> StoreResult<()> {
        let Some(mut work) = self.records.get::<Work>(key)? else {
            self.expire(key);
            return Ok(());
        };
        match work.job.clone() {
            Some(Job {
                phase,
                state: JobState::Claimed(claim),
                ..
            }) => {
                let lost = Failure::retry(format_args!(
                    "the attempt on replica {} was never heard of again",
                    claim.holder
                ));
                self.fail(key, work, phase, lost);
            }
            Some(Job {
                phase,
                attempts,
                state: JobState::Later(due) | JobState::Queued(due),
                ..
            }) => {
                // Work that fell due before this process started may be what ended the last one.
                let trusted = attempts == 0 && !self.shared.membership.may_have_crashed_on(due);
                work.set(phase, JobState::Ready { trusted });
                self.touch(key, work, false);
            }
            _ => self.save(key, &work),
        }
        Ok(())
    }

    /// Stores the work, and has it looked at in this wave.
    pub(super) fn touch(&mut self, key: &Key, work: Work, suspect: bool) {
        self.save(key, &work);
        self.records.remember(key, work);
        self.touched.push((key.clone(), suspect));
    }

    pub(super) fn save(&mut self, key: &Key, work: &Work) {
        let due = match work.job.as_ref().map(|job| &job.state) {
            Some(JobState::Later(due) | JobState::Queued(due)) => Some(*due),
            Some(JobState::Claimed(claim)) => Some(claim.until),
            Some(JobState::Ready { .. } | JobState::Parked(_)) => None,
            None => work.forgettable.then(|| self.expiry(work.latest)),
        };
        match (&work.job, work.step.is_open()) {
            (None, false) if key.is(Tag::Timer) => self.records.delete(key),
            (None, _) if key.is(Tag::Step) && due.is_some_and(|due| due <= self.now()) => {
                if let Some((_, result)) = &work.answer {
                    self.park_unused(
                        key,
                        work,
                        result.clone(),
                        "its step never came to wait for it",
                    );
                }
                self.delete_mark(key, work.latest);
            }
            (None, false) if key.is(Tag::Inbox) => {
                _ = self.records.set(
                    key,
                    Some(Bytes::new()),
                    due.max(Some(self.expiry(self.now()))),
                )
            }
            _ => self.records.put(key, work, due),
        }
    }

    /// The work's handler and its role, if this build has the one and the work knows the other.
    pub(super) fn part(&self, work: &Work) -> Option<(std::sync::Arc<Handler>, Role)> {
        let handler = self.shared.service.registry.handlers.get(&work.handler)?;
        Some((
            handler.clone(),
            handler.role(work.origin.saga.as_ref(), work.owes)?,
        ))
    }

    /// Follows the state machine until it is at rest, or calls for a method that is free to run.
    pub(super) fn advance(&mut self, key: &Key) -> StoreResult<Option<(Work, Phase)>> {
        let Some(mut work) = self.records.work(key)? else {
            return Ok(None);
        };
        let is_ready = |work: &Work| {
            work.job
                .as_ref()
                .is_none_or(|job| matches!(job.state, JobState::Ready { .. }))
        };
        let Some((handler, role)) = self.part(&work) else {
            if !self
                .shared
                .service
                .registry
                .handlers
                .contains_key(&work.handler)
                && is_ready(&work)
            {
                let phase = work.job.as_ref().map_or(Phase::Forward, |job| job.phase);
                let unknown =
                    Failure::newer(format_args!("this build has no handler `{}`", work.handler));
                self.fail(key, work, phase, unknown);
            }
            return Ok(None);
        };
        let (before, had_job) = (work.step.clone(), work.job.is_some());
        let wanted = loop {
            match work.step.next_action(&role) {
                None => break None,
                Some(NextAction::Run(phase)) => break Some(phase),
                Some(NextAction::Reject(cause)) => self.conclude(
                    &mut work,
                    &handler,
                    &role,
                    ForwardResult::Rejected(cause),
                    None,
                ),
                Some(NextAction::Finish) => match work.answer.clone() {
                    Some((true, event)) => {
                        work.answer = None;
                        self.conclude(
                            &mut work,
                            &handler,
                            &role,
                            ForwardResult::Succeeded,
                            Some((event, None)),
                        )
                    }
                    Some((false, event)) if work.step.may_reject(&role) => {
                        work.answer = None;
                        let ending = ForwardResult::Rejected(Cause::Rejected(event.clone()));
                        self.conclude(&mut work, &handler, &role, ending, Some((event, None)));
                    }
                    _ => {
                        if !matches!(
                            work.job,
                            Some(Job {
                                state: JobState::Parked(_),
                                ..
                            })
                        ) {
                            self.park(
                                key,
                                &mut work,
                                Phase::Forward,
                                role.index(),
                                super::job::CANNOT_REJECT.into(),
                            );
                        }
                        self.save(key, &work);
                        return Ok(None);
                    }
                },
                Some(NextAction::SendVerdictToChild(commit)) => {
                    work.step.verdict_sent_to_child();
                    work.child.clone().into_iter().for_each(|child| {
                        self.task(child, Act::Inherit(commit, work.origin.clone()))
                    });
                }
                Some(NextAction::Announce(signal)) => {
                    work.step.announced();
                    self.say(&work.origin, signal, None);
                    work.payloads.clear();
                    work.abort = None;
                    work.origin.trace = Default::default();
                }
            }
        };
        if work
            .job
            .as_ref()
            .is_some_and(|job| Some(job.phase) != wanted)
            && !work.step.is_in_flight()
        {
            self.drop_job(key, &mut work);
        }
        let has_dropped_result = self.drop_unused_result(key, &mut work);
        if work.step != before || had_job != work.job.is_some() || has_dropped_result {
            self.save(key, &work);
        }
        Ok(wanted
            .filter(|_| is_ready(&work))
            .map(|phase| (work, phase)))
    }

    /// Ends the forward phase, and tells the others. `event` is the user's event that says so.
    pub(super) fn conclude(
        &mut self,
        work: &mut Work,
        handler: &Handler,
        role: &Role,
        ending: ForwardResult,
        event: Option<(Payload, Option<EmittingEntity>)>,
    ) {
        let was_answered = work.step.next_action(role) == Some(NextAction::Finish);
        let mut signal = work.step.end_forward(role, ending);
        if work.step.has_succeeded() {
            work.payloads
                .extend(event.as_ref().map(|(event, _)| event.clone()));
        }
        if !work.step.is_open() {
            // A later build's methods may take events that this one's do not, so it is all of them or none.
            let owes = work.owes.unwrap_or(handler.spec.obligations());
            if !owes.completion && !owes.compensation {
                work.payloads.clear();
            }
            // A result that is still here by now was parked, and a person has overruled it.
            if was_answered {
                work.answer = None;
            }
        }
        if let (Some(Signal::Waiting { child, .. }), Some(saga), Some(info)) =
            (&mut signal, &work.origin.saga, handler.child())
        {
            *child = Some((info.kind().into(), saga.run.child_id(&handler.step)));
        }
        if let Some(signal) = signal {
            work.origin.event = Some(self.say(&work.origin, signal, event));
        }
    }

    /// Forgets the job, and says so if a person was asked to look at it.
    pub(super) fn drop_job(&mut self, key: &Key, work: &mut Work) {
        work.latest = work.latest.max(self.now());
        if let Some(Job {
            state: JobState::Parked(parked),
            ..
        }) = work.job.take()
        {
            self.notify(
                &Origin {
                    event: Some(parked),
                    ..work.origin.clone()
                },
                &Notice::Unparked(parked),
            );
            self.task(parked_key(parked), Act::Forget);
            tracing::info!(service = %self.shared.service.name, ?key, "parked work is released");
        }
    }
}

/// The record that lists parked work. It holds the work's key.
pub(super) fn parked_key(parked: EventId) -> Key {
    Key::new(Tag::Parked, &[parked.0.as_bytes()])
}
