//! Drives the owner's state machine.

use std::time::Duration;

use pavane_protocol::{
    Cancellation, Envelope, EventId, Json, Name, Owner, OwnerOutput, Payload, RawVerdict, RunId,
    SagaRef, Signal,
};

use super::Turn;
use super::input::{Act, Cancel, Reply, Start};
use crate::Error;
use crate::flaw::Flaw;
use crate::handler::call::Origin;
use crate::metrics::Measure;
use crate::record::key::{Key, Tag};
use crate::record::{SagaRecord, Work};
use crate::store::StoreResult;
use pavane_protocol::handler_name;

/// A saga that is open for this long gets a record by which the oldest can be found. Most never do.
const LISTED_AFTER: Duration = Duration::from_secs(10);

impl Turn<'_> {
    pub(super) fn start(
        &mut self,
        key: &Key,
        start: Start,
        asker: Option<usize>,
    ) -> StoreResult<Reply> {
        let request = start.digest;
        let mut earlier = self.saga(key)?;
        // A cancel has overtaken this request, which finds the saga over.
        if let Some(record) = earlier.as_mut().filter(|record| record.request.is_none()) {
            record.request = Some(request);
            self.save_saga(key, record);
            return Ok(Reply::Started {
                run: record.saga.run,
                is_new: false,
            });
        }
        if let Some(SagaRecord {
            saga,
            owner,
            request: first,
            ended,
            ..
        }) = &earlier
        {
            let refuse = |problem| {
                Ok(Reply::Refused(Error::Conflict(format!(
                    "the {} {:?} {problem}",
                    saga.kind, saga.id
                ))))
            };
            match (
                start.again && matches!(owner.verdict(), Some(RawVerdict::Abort(_))),
                ended,
            ) {
                (true, &Some(ended)) => {
                    let retired = Key::of_run(Tag::Retired, saga.run);
                    self.records.mint(retired.clone());
                    self.records.put(
                        &retired,
                        &(saga.kind.clone(), saga.run),
                        Some(self.expiry(ended)),
                    );
                }
                (true, None) => return refuse("is still being compensated"),
                _ if first.is_some_and(|first| !start.is_repeat_of(first)) => {
                    return refuse("was started with another request");
                }
                _ => {
                    return Ok(Reply::Started {
                        run: saga.run,
                        is_new: false,
                    });
                }
            }
        }
        let mut record = self.new_saga(&start);
        record.request = Some(request);
        let saga = record.saga.clone();
        let (run, handler) = (
            saga.run,
            handler_name::step(&saga.kind, &saga.plan.step(0).name),
        );
        let first = Key::first_step(&saga);
        let origin = Origin {
            event: start.cause,
            saga: Some(saga),
            trace: start.trace,
            ..Origin::default()
        };
        let (identity, payloads, latest) = (Some(EventId(run.0)), vec![start.request], self.now());
        let mut work = Work {
            handler,
            identity,
            origin,
            payloads,
            latest,
            ..Work::default()
        };
        work.step.trigger();
        self.records.mint(first.clone());
        self.touch(&first, work, false);
        self.save_saga(key, &record);
        if let Some(asker) = asker.filter(|_| earlier.is_none()) {
            self.starting.insert(first, (asker, key.clone()));
        }
        self.after_commit
            .measures
            .push(Measure::Started(start.saga.kind().into()));
        Ok(Reply::Started { run, is_new: true })
    }

    fn new_saga(&mut self, start: &Start) -> SagaRecord {
        let (parent, is_irrevocable) = start.parent.clone().unzip();
        let plan = if is_irrevocable == Some(true) {
            start.saga.plan().to_irrevocable()
        } else {
            start.saga.plan().clone()
        };
        let (now, patience) = (self.now(), self.shared.service.config.overdue_after);
        let deadline = start
            .deadline
            .filter(|_| !plan.is_irrevocable())
            .map(|limit| now + limit);
        SagaRecord {
            owner: Owner::new(&plan, parent.is_some(), deadline, patience, now),
            saga: SagaRef {
                kind: start.saga.kind().into(),
                id: start.id.clone(),
                run: RunId(self.mint_id().0),
                plan,
                deadline,
            },
            request: None,
            parent,
            outputs: Vec::new(),
            trace: start.trace.clone(),
            started: now,
            ended: None,
            listed: false,
            never_began: false,
            remind_at: None,
            decided_in: None,
        }
    }

    pub(super) fn cancel(
        &mut self,
        key: &Key,
        Cancel { saga, id, cause }: Cancel,
    ) -> StoreResult<Cancellation> {
        let (mut says, now) = (Vec::new(), self.now());
        let Some(mut record) = self.saga(key)? else {
            // The request may be on its way, or the saga may have ended long ago. So this is kept, and nobody is told.
            let mut record =
                self.new_saga(&Start::of(&saga, id, Payload::new("", Json::default())));
            record
                .owner
                .abort_before_start(&record.saga.plan, cause, now, &mut says);
            if self.shared.service.has_flaw(Flaw::UnknownIsAborted) {
                self.pass_on(key, record, says, None);
                return Ok(Cancellation::Aborted);
            }
            record.never_began = true;
            record.ended = Some(now);
            self.save_saga(key, &record);
            return Ok(Cancellation::Unknown);
        };
        if record.request.is_none() {
            record.ended = Some(now);
            self.save_saga(key, &record);
            return Ok(Cancellation::Unknown);
        }
        // Whoever asks again may be asking because a participant has missed the first answer.
        if record.owner.is_waiting_for_pivot() {
            says.push(OwnerOutput::Signal(Signal::CancelPivot(cause.clone())));
        }
        self.remind(&mut record);
        let answer = record
            .owner
            .cancel(&record.saga.plan, cause, now, &mut says);
        self.pass_on(key, record, says, None);
        Ok(answer)
    }

    /// Says the verdict again, if there is one.
    fn remind(&mut self, record: &mut SagaRecord) {
        if let Some(verdict) = record.owner.reminder().filter(|_| !record.never_began) {
            let origin = Origin {
                saga: Some(record.saga.clone()),
                trace: record.trace.clone(),
                ..Origin::default()
            };
            self.say_again(&origin, verdict);
            record.remind_at = None;
        }
    }

    /// The saga's record. If it has a verdict from an earlier turn, that turn's row is noted before it is written again.
    fn saga(&mut self, key: &Key) -> StoreResult<Option<SagaRecord>> {
        let mut record: Option<SagaRecord> = self.records.get(key)?;
        if let Some(record) = record
            .as_mut()
            .filter(|record| record.owner.verdict().is_some())
        {
            record.decided_in = record.decided_in.or(self.records.stored_version(key));
        }
        Ok(record)
    }

    pub(super) fn report(
        &mut self,
        key: &Key,
        event: &Envelope,
        signal: &Signal,
    ) -> StoreResult<()> {
        let is_its_run = |record: &SagaRecord| {
            event
                .saga
                .as_ref()
                .is_some_and(|saga| saga.run == record.saga.run && saga.plan == record.saga.plan)
        };
        let Some(mut record) = self.saga(key)?.filter(is_its_run) else {
            return Ok(());
        };
        if record.parent.is_some()
            && record.owner.verdict().is_none()
            && matches!(signal, &Signal::Succeeded { step, .. } if record.saga.plan.last_steps().contains(step))
            && !record.outputs.contains(&event.payload)
        {
            record.outputs.push(event.payload.clone());
        }
        let mut says = Vec::new();
        #[cfg(feature = "testing")]
        if let (Signal::Rejected { cause, .. }, true) =
            (signal, self.shared.service.has_flaw(Flaw::RejectsPastPivot))
        {
            record
                .owner
                .abort_regardless(&record.saga.plan, cause.clone(), self.now(), &mut says);
        }
        let before = record.owner.clone();
        record
            .owner
            .receive(&record.saga.plan, signal, self.now(), &mut says);
        if record.owner == before && says.is_empty() && record.parent.is_none() {
            return Ok(());
        }
        self.pass_on(key, record, says, Some(Origin::of(event)));
        Ok(())
    }

    pub(super) fn inherit(
        &mut self,
        key: &Key,
        commit: pavane_protocol::VerdictKind,
        origin: Origin,
    ) -> StoreResult<()> {
        let Some(mut record) = self.saga(key)? else {
            return Ok(());
        };
        let mut says = Vec::new();
        record
            .owner
            .receive_parent_verdict(&record.saga.plan, commit, self.now(), &mut says);
        self.pass_on(key, record, says, Some(origin));
        Ok(())
    }

    pub(super) fn saga_is_due(&mut self, key: &Key) -> StoreResult<()> {
        let Some(mut record) = self.saga(key)? else {
            return Ok(());
        };
        match record.ended {
            Some(ended) if self.expiry(ended) <= self.now() => {
                self.records.delete(key);
                self.forget_run(record.saga.kind, record.saga.run);
                return Ok(());
            }
            None if !record.listed && record.started + LISTED_AFTER <= self.now() => {
                record.listed = true;
                let open = Key::of_run(Tag::Open, record.saga.run);
                self.records.mint(open.clone());
                self.records.put(&open, &record.started, None);
            }
            _ => {}
        }
        if record.remind_at.is_some_and(|time| time <= self.now()) {
            self.remind(&mut record);
        }
        let mut says = Vec::new();
        record.owner.tick(&record.saga.plan, self.now(), &mut says);
        self.pass_on(key, record, says, None);
        Ok(())
    }

    pub(super) fn retired_is_due(&mut self, key: &Key) -> StoreResult<()> {
        if let Some((kind, run)) = self.records.get(key)? {
            self.forget_run(kind, run);
        }
        self.records.delete(key);
        Ok(())
    }

    /// The steps keep their records until they hear this, however long the saga took.
    fn forget_run(&mut self, kind: Name, run: RunId) {
        self.route_forgotten(&kind, &[run]);
        self.forgotten.entry(kind).or_default().push(run);
    }

    fn pass_on(
        &mut self,
        key: &Key,
        mut record: SagaRecord,
        says: Vec<OwnerOutput>,
        cause: Option<Origin>,
    ) {
        let (event, trace) = cause.map_or_else(
            || (None, record.trace.clone()),
            |cause| (cause.event, cause.trace),
        );
        let mut origin = Origin {
            event,
            saga: Some(record.saga.clone()),
            trace,
            ..Origin::default()
        };
        for said in says {
            let signal = match (said, &record.parent) {
                (OwnerOutput::Signal(signal), _) => signal,
                (OwnerOutput::Ready, parent) => {
                    let ready =
                        Act::ChildReady(std::mem::take(&mut record.outputs), origin.clone());
                    parent
                        .clone()
                        .into_iter()
                        .zip([ready])
                        .for_each(|(parent, ready)| self.task(parent, ready));
                    continue;
                }
            };
            origin.event = Some(self.say(&origin, signal.clone(), None));
            let (Signal::Verdict {
                verdict: decision, ..
            }
            | Signal::Settled(decision)) = signal.clone()
            else {
                continue;
            };
            let ended = matches!(signal, Signal::Settled(_));
            if ended {
                self.end(&mut record, &decision);
            }
            if let Some(parent) = &record.parent {
                self.task(
                    parent.clone(),
                    Act::ChildDecided {
                        decision,
                        ended,
                        origin: origin.clone(),
                    },
                );
            }
        }
        // The stream keeps events for longer than this, so it always holds the verdict of a saga that is unsettled.
        if record.owner.verdict().is_some() && record.ended.is_none() {
            record
                .remind_at
                .get_or_insert(self.now() + self.shared.service.config.outbox_retention / 2);
        }
        self.save_saga(key, &record);
    }

    fn end(&mut self, record: &mut SagaRecord, decision: &RawVerdict) {
        record.ended = Some(self.now());
        record.remind_at = None;
        record.trace = Default::default();
        self.ended.insert(record.saga.run);
        if record.listed {
            self.task(Key::of_run(Tag::Open, record.saga.run), Act::Forget);
        }
        let (kind, committed) = (record.saga.kind.clone(), *decision == RawVerdict::Commit);
        self.after_commit.measures.push(Measure::Ended {
            kind,
            committed,
            took: self.now().since(record.started),
        });
    }

    fn save_saga(&mut self, key: &Key, record: &SagaRecord) {
        let listing = (!record.listed).then_some(record.started + LISTED_AFTER);
        let due = record.ended.map(|ended| self.expiry(ended)).or(record
            .owner
            .due()
            .into_iter()
            .chain(listing)
            .chain(record.remind_at)
            .min());
        self.records.put(key, record, due);
    }
}
