//! Runs the methods that work calls for, and deals with what comes of them.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashSet, HashSetExt};
use pavane_protocol::{Cause, EventId, ForwardResult, Notice, Phase, Role, Signal};
use tracing::Instrument;

use super::deadline::Prospect;
use super::input::{Act, Reply, Start};
use super::{Turn, replay_lock, timer};
use crate::handler::effects::Effects;
use crate::handler::failure::Severity;
use crate::handler::method::Answer;
use crate::handler::method::Method;
use crate::handler::method::Mode;
use crate::handler::method::Prepared;
use crate::handler::registry::Handler;
use crate::metrics::Measure;
use crate::record::key::{Key, Tag};
use crate::record::{Claim, Job, JobState, Work};
use crate::store::StoreResult;
use crate::tasks::calls::{Launch, OutsideCall};
use crate::turn::gate::{Room, Urgency};
use crate::{Call, Context, Error, Failure, Result};

/// How long a claim lasts unless it is renewed, and so how long a dead replica's calls wait.
pub(crate) const CLAIM: Duration = Duration::from_secs(8);
/// A call is announced once it has run for this long.
const LONG_CALL: Duration = Duration::from_secs(5);
pub(super) const CANNOT_REJECT: &str = "the step rejected, but it is the pivot and has begun, or lies past the pivot: resolve it by hand";

struct Ready {
    key: Key,
    work: Work,
    handler: Arc<Handler>,
    mode: Mode,
    call: Call,
    prepared: Prepared,
    room: Option<Room>,
}

impl Ready {
    fn is_replayable(&self) -> bool {
        matches!(self.mode, Mode::Sql(_)) && self.handler.spec.policy.replayable
    }
}

impl Turn<'_> {
    pub(super) async fn run_jobs(&mut self) -> StoreResult<()> {
        let mut touched = std::mem::take(&mut self.touched);
        // A timer that is due has fired, before anything in the same turn can cancel it.
        touched.sort_by_key(|(key, _)| !key.is(Tag::Timer));
        let suspects = HashSet::from_iter(
            touched
                .iter()
                .filter(|(_, suspect)| *suspect)
                .map(|(key, _)| key),
        );
        let mut seen = HashSet::with_capacity(touched.len());
        let mut jobs = Vec::<Box<Ready>>::new();
        for (key, _) in touched.iter().filter(|(key, _)| seen.insert(key)) {
            if let Some((work, phase)) = self.advance(key)? {
                jobs.extend(self.prepare(key, work, phase, suspects.contains(key)));
            }
        }
        // This comes before the entities' locks, or two turns could each hold what the other needs.
        if jobs.iter().any(|job| job.is_replayable()) && !self.take_replay_lock().await? {
            for job in Vec::from_iter(jobs.extract_if(.., |job| job.is_replayable())) {
                self.put_off(
                    &job.key,
                    job.work,
                    job.call.phase,
                    JobState::Later(self.now() + replay_lock::PUT_OFF),
                );
            }
        }
        if !jobs.is_empty() {
            self.load(
                jobs.iter()
                    .flat_map(|job| job.prepared.keys.iter().cloned())
                    .collect(),
            )
            .await?;
        }
        if self.shared.database.store.overlaps() {
            // Or a second copy of an event would run its handler alongside, only to be rolled back.
            let with_sql = jobs.iter().filter(|job| matches!(job.mode, Mode::Sql(_)));
            self.records
                .reserve(with_sql.map(|job| job.key.clone()).collect())
                .await?;
        }
        for job in jobs {
            if matches!(job.mode, Mode::Sql(_)) && self.sql.is_over() {
                self.put_off(
                    &job.key,
                    job.work,
                    job.call.phase,
                    JobState::Later(self.now()),
                );
            } else {
                self.run(*job).await?;
            }
        }
        Ok(())
    }

    /// Makes the job ready to run in this wave, or arranges for it to run later.
    fn prepare(
        &mut self,
        key: &Key,
        work: Work,
        phase: Phase,
        suspect: bool,
    ) -> Option<Box<Ready>> {
        let (handler, role) = self.part(&work)?;
        let method = match self.method_for(&handler, &work, phase) {
            Ok(method) => method,
            Err(failure) => {
                self.fail(key, work, phase, failure);
                return None;
            }
        };
        // The attempt was found to be lost by a build that did not know that it must be the only one.
        if let Some(job) = work
            .job
            .as_ref()
            .filter(|job| job.attempts > 0 && job.phase == Phase::Forward)
            && (handler.spec.policy.at_most_once || work.is_at_most_once)
            && work.step.has_begun()
        {
            let error = job.error.clone();
            self.give_up(key, work, &handler, &role, error);
            return None;
        }
        let is_trusted = work.job.as_ref().map_or(!suspect, |job| {
            job.state == JobState::Ready { trusted: true }
        });
        let mut room = None;
        let put_off = match method.mode {
            Mode::Outside if self.detached => Some(JobState::Later(self.now())),
            Mode::Outside => match self.enter_gate(key, &work, &role, phase) {
                Ok(given) => {
                    room = Some(given);
                    None
                }
                Err(state) => Some(state),
            },
            _ if is_trusted || self.detached => None,
            _ => Some(JobState::Claimed(self.claim(key, None))),
        };
        if let Some(state) = put_off {
            self.put_off(key, work, phase, state);
            return None;
        }
        let call = self.call(&work, phase);
        let probed = |prepared| {
            self.shared
                .service
                .interceptor
                .iter()
                .fold(prepared, |prepared, probe| {
                    probe.clone().wrap(method.mode, prepared)
                })
        };
        match method.prepare(&call, &work.payloads).map(probed) {
            Ok(prepared) => Some(Box::new(Ready {
                key: key.clone(),
                work,
                mode: method.mode,
                call,
                prepared,
                room,
                handler: handler.clone(),
            })),
            Err(failure) => {
                self.fail(key, work, phase, failure);
                None
            }
        }
    }

    /// Gives room for an outside call, or else the state in which its job is to wait.
    fn enter_gate(
        &mut self,
        key: &Key,
        work: &Work,
        role: &Role,
        phase: Phase,
    ) -> Result<Room, JobState> {
        let gate = &self.shared.gates[&work.handler];
        let urgency = match Prospect::of(work, role, phase, self.now(), gate.shortest_call()) {
            Prospect::Hopeless(abort_due) => return Err(JobState::Later(abort_due)),
            Prospect::Unhurried => Urgency::InTime { until: None },
            Prospect::InTime(late_at) => Urgency::InTime {
                until: Some(self.began + late_at.since(self.now())),
            },
            Prospect::Late => Urgency::Late,
        };
        let bytes = work
            .payloads
            .iter()
            .map(|payload| payload.body.0.len())
            .sum();
        if let Some(room) = gate.enter(work.job.is_some() && urgency != Urgency::Late, bytes) {
            return Ok(room);
        }
        self.after_commit
            .queued
            .push((work.handler.clone(), key.clone(), urgency, bytes));
        Err(JobState::Queued(self.now() + CLAIM + gate.backlog()))
    }

    /// The method to run, unless this build cannot honour what the work has been promised or would promise.
    fn method_for<'h>(
        &self,
        handler: &'h Handler,
        work: &Work,
        phase: Phase,
    ) -> Result<&'h Method> {
        let name = &handler.name;
        let Some(method) = handler.spec.method(phase) else {
            return Err(Failure::newer(format_args!(
                "`{name}` owes its {phase} phase, and this build has no method for it"
            )));
        };
        if phase == Phase::Forward
            && work
                .origin
                .saga
                .as_ref()
                .is_some_and(|saga| handler.lacks_undo_for(saga))
        {
            return Err(Failure::newer(format_args!(
                "the saga's plan may undo `{name}`, and this build has it as the pivot or after it, with no compensation"
            )));
        }
        if let Some(output) = handler.output()
            && work.step.has_succeeded()
            && method.reads.contains(output)
            && work.payloads.iter().all(|payload| payload.name != output)
        {
            return Err(Failure::fatal(format_args!(
                "`{name}` succeeded, but the build that ran it did not keep `{output}`, which its {phase} phase now takes"
            )));
        }
        Ok(method)
    }

    fn put_off(&mut self, key: &Key, mut work: Work, phase: Phase, state: JobState) {
        self.show_start(&work, phase);
        work.set(phase, state);
        self.save(key, &work);
    }

    pub(super) fn call(&self, work: &Work, phase: Phase) -> Call {
        Call {
            handler: work.handler.clone(),
            phase,
            origin: work.origin.clone(),
            attempt: work.job.as_ref().map_or(0, |job| job.attempts) + 1,
            now: self.now(),
            identity: work.identity.unwrap_or(EventId(uuid::Uuid::nil())),
            scope: work.scope.clone(),
            abort: work.abort.clone(),
        }
    }

    fn claim(&mut self, key: &Key, call: Option<OutsideCall>) -> Claim {
        let token = self.shared.random.u64();
        self.after_commit.launches.push(Launch {
            key: key.clone(),
            token,
            expires: self.began + CLAIM,
            call,
        });
        Claim {
            token,
            holder: self.shared.membership.replica.clone(),
            since: self.now(),
            until: self.now() + CLAIM,
        }
    }

    /// A saga whose first step does not answer at once would otherwise be in no event, and so unseen.
    fn show_start(&mut self, work: &Work, phase: Phase) {
        let is_first = || {
            self.part(work)
                .is_some_and(|(_, role)| role.index() == Some(0))
        };
        if phase == Phase::Forward && work.job.is_none() && is_first() {
            self.say(
                &work.origin,
                Signal::Waiting {
                    step: 0,
                    child: None,
                    has_pivot_begun: false,
                },
                None,
            );
        }
    }

    async fn run(
        &mut self,
        Ready {
            key,
            mut work,
            handler,
            mode,
            call,
            prepared,
            room,
        }: Ready,
    ) -> StoreResult<()> {
        let phase = call.phase;
        let mut cx = self.context(call, &prepared.keys);
        if let Some(room) = room {
            self.show_start(&work, phase);
            let call = OutsideCall {
                prepared,
                cx,
                timeout: handler.spec.policy.timeout,
                room,
            };
            work.set(phase, JobState::Claimed(self.claim(&key, Some(call))));
            work.step.start_call();
            if phase == Phase::Forward {
                work.promise(handler.spec.obligations());
                work.is_at_most_once = handler.spec.policy.at_most_once;
            }
            self.save(&key, &work);
            return Ok(());
        }
        let result = self
            .execute(&handler, mode, prepared, &mut cx, &work.payloads)
            .await?;
        let state = match result.as_ref().err().map(|failure| failure.severity) {
            Some(Severity::Conflict) if self.sql.is_shared => JobState::Later(self.now()),
            Some(Severity::Crowded) => JobState::Claimed(self.claim(&key, None)),
            _ => return self.record(&key, work, cx, result),
        };
        self.put_off(&key, work, phase, state);
        Ok(())
    }

    pub(super) fn context(&mut self, call: Call, keys: &[Key]) -> Context {
        Context {
            loaded: keys
                .iter()
                .map(|key| (key.clone(), self.records.raw(key)))
                .collect(),
            ..Context::new(call)
        }
    }

    /// Runs a plain or SQL method. If it answers, its effects have been checked and are ready to be kept.
    pub(super) async fn execute(
        &mut self,
        handler: &Handler,
        mode: Mode,
        prepared: Prepared,
        cx: &mut Context,
        payloads: &[pavane_protocol::Payload],
    ) -> StoreResult<Result<Answer>> {
        let (span, began) = (
            crate::handler::span::enter(&self.shared.service.name, &mut cx.call),
            std::time::Instant::now(),
        );
        let result = match mode {
            Mode::Sql(_) => {
                self.execute_sql(handler, prepared, cx, payloads)
                    .instrument(span.clone())
                    .await?
            }
            _ => {
                let result = prepared.run(cx, None).instrument(span.clone()).await;
                self.vet(cx, result).await?
            }
        };
        crate::handler::span::leave(&span, result.as_ref().err());
        let severity = result.as_ref().err().map(|failure| failure.severity);
        if !matches!(severity, Some(Severity::Conflict | Severity::Crowded)) {
            let (handler, failed) = (handler.name.clone(), severity.is_some());
            self.after_commit.measures.push(Measure::Ran {
                handler,
                failed,
                took: began.elapsed(),
            });
        }
        Ok(result)
    }

    pub(super) async fn call_returned(
        &mut self,
        key: &Key,
        token: u64,
        result: Result<(Answer, Effects, pavane_protocol::Trace)>,
    ) -> StoreResult<()> {
        let Some((key, work)) = self.claimed(key, token).await? else {
            return Ok(());
        };
        let mut cx = Context::new(self.call(
            &work,
            work.job.as_ref().map_or(Phase::Forward, |job| job.phase),
        ));
        let result = result.map(|(answer, effects, trace)| {
            (cx.effects, cx.call.origin.trace) = (effects.into(), trace);
            answer
        });
        if timer::is_orphan(&key, &work) {
            timer::keep_off_own_timer(&mut cx);
        }
        let result = self.vet(&mut cx, result).await?;
        self.record(&key, work, cx, result)
    }

    pub(super) async fn recall(&mut self, key: &Key, token: u64) -> StoreResult<()> {
        if let Some((key, mut work)) = self.claimed(key, token).await? {
            work.step.call_not_made();
            self.drop_job(&key, &mut work);
            self.touch(&key, work, false);
        }
        Ok(())
    }

    pub(super) async fn renew(&mut self, key: &Key, token: u64) -> StoreResult<bool> {
        let Some((key, mut work)) = self.claimed(key, token).await? else {
            return Ok(false);
        };
        let Some(Job {
            state: JobState::Claimed(claim),
            ..
        }) = &mut work.job
        else {
            return Ok(false);
        };
        let last_renewal = std::mem::replace(&mut claim.until, self.now() + CLAIM) - CLAIM;
        if (last_renewal..self.now()).contains(&(claim.since + LONG_CALL)) {
            let notice = Notice::Claimed {
                handler: work.handler.clone(),
                holder: claim.holder.clone(),
                since: claim.since,
            };
            self.notify(&work.origin, &notice);
        }
        self.save(&key, &work);
        Ok(true)
    }

    /// Frees a queued job, or with a token the job that it claims.
    pub(super) fn wake(&mut self, key: &Key, token: Option<u64>) -> StoreResult<()> {
        let Some(mut work) = self.records.get::<Work>(key)? else {
            return Ok(());
        };
        let phase = match (&work.job, token) {
            (
                Some(Job {
                    phase,
                    state: JobState::Queued(_),
                    ..
                }),
                None,
            ) => *phase,
            (
                Some(Job {
                    phase,
                    state: JobState::Claimed(claim),
                    ..
                }),
                Some(token),
            ) if claim.token == token => *phase,
            _ => return Ok(()),
        };
        work.set(phase, JobState::Ready { trusted: true });
        self.touch(key, work, false);
        Ok(())
    }

    fn record(
        &mut self,
        key: &Key,
        mut work: Work,
        cx: Context,
        result: Result<Answer>,
    ) -> StoreResult<()> {
        let phase = cx.call.phase;
        if let Some(handler) = self.shared.service.registry.handlers.get(&work.handler)
            && phase == Phase::Forward
            && result.is_ok()
        {
            work.promise(handler.spec.obligations());
        }
        let Some((handler, role)) = self.part(&work) else {
            return Ok(());
        };
        let answer = match result {
            Ok(Answer::Rejected(_)) if !work.step.may_reject(&role) => {
                Err(Failure::fatal(CANNOT_REJECT))
            }
            result => result,
        };
        let starter = self.starting.remove(key);
        let answer = match (answer, starter) {
            (Ok(answer), _) => answer,
            // The caller is still there to be told, so the saga is not started at all.
            (Err(failure), Some((asker, saga)))
                if matches!(failure.downcast_ref(), Some(Error::TooLarge { .. })) =>
            {
                self.refuse_start(asker, &saga, key, failure.into_error());
                return Ok(());
            }
            (Err(failure), _) => {
                self.fail(key, work, phase, failure);
                return Ok(());
            }
        };
        let answer = if phase == Phase::Forward {
            self.prefer_accepted_result(key, &mut work, answer)
        } else {
            answer
        };
        work.origin.trace = cx.call.origin.trace;
        let emitter = if answer.keeps_effects() {
            self.keep(&work.origin, cx.effects.into_inner()).0
        } else {
            None
        };
        self.drop_job(key, &mut work);
        let (ending, event) = match answer {
            _ if matches!(phase, Phase::Complete | Phase::Compensate) => {
                work.step.verdict_carried_out();
                self.touch(key, work, false);
                return Ok(());
            }
            Answer::Done => (ForwardResult::Succeeded, None),
            Answer::Succeeded(event) => (ForwardResult::Succeeded, Some(event)),
            Answer::Skipped(event) => (ForwardResult::Skipped, Some(event)),
            Answer::Rejected(event) => (
                ForwardResult::Rejected(Cause::Rejected(event.clone())),
                Some(event),
            ),
            Answer::Waits => (ForwardResult::Waits, None),
            Answer::Spawns(child, request) => {
                self.spawn_child(key, &mut work, &handler, &role, &child, request);
                (ForwardResult::Spawned, None)
            }
        };
        self.conclude(
            &mut work,
            &handler,
            &role,
            ending,
            event.map(|event| (event, emitter)),
        );
        self.touch(key, work, false);
        Ok(())
    }

    fn refuse_start(&mut self, asker: usize, saga: &Key, first_step: &Key, error: Error) {
        self.records.delete(saga);
        self.records.delete(first_step);
        // Anyone else who started the same saga in this turn was given the same run.
        let refused = std::mem::replace(
            &mut self.after_commit.replies[asker],
            Reply::Refused(error.clone()),
        );
        for reply in &mut self.after_commit.replies {
            if matches!((&*reply, &refused), (Reply::Started { run, .. }, Reply::Started { run: same, .. }) if run == same)
            {
                *reply = Reply::Refused(error.clone());
            }
        }
    }

    fn spawn_child(
        &mut self,
        key: &Key,
        work: &mut Work,
        handler: &Handler,
        role: &Role,
        child: &pavane_events::dynamic::SagaDefinition,
        request: pavane_protocol::Payload,
    ) {
        let id = work
            .origin
            .saga
            .as_ref()
            .map(|saga| saga.run.child_id(&handler.step))
            .unwrap_or_default();
        let (trace, parent) = (
            work.origin.trace.clone(),
            Some((key.clone(), role.must_succeed())),
        );
        let start = Start {
            cause: work.origin.event,
            trace,
            parent,
            ..Start::of(child, id.into(), request)
        };
        work.child = Some(start.key());
        self.task(start.key(), Act::Start(start));
    }
}
