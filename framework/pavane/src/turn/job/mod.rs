//! Runs the handler methods that a wave's work calls for.
//!
//! A *job* is one method that has to succeed. A plain or SQL method runs right here, in the turn.
//! An outside call is only claimed here. It is made after the commit, and a later turn records what
//! came of it.

mod claim;
mod deadline;
mod result;

use foldhash::{HashSet, HashSetExt};
use pavane_protocol::{Name, Phase, Signal};
use tokio::time::Instant;

pub(crate) use self::claim::CLAIM_DURATION;
pub(super) use self::claim::{renew_claim, update};
use self::deadline::Prospect;
use super::after_commit::{ClaimedJob, OutsideCall};
use super::execute::{self, Invocation};
use super::gate::{Gates, Permit, QueuedJob, Urgency};
use super::participant::advance::{Runnable, advance};
use super::participant::{failure, work};
use super::sql::{REPLAY_LOCK_PAUSE, SqlRunner};
use super::state::TurnState;
use crate::handler::failure::Severity;
use crate::handler::method::{Method, Mode, Prepared};
use crate::handler::registered::Handler;
use crate::record::key::{Key, Tag};
use crate::record::{Claim, ClaimToken, JobState, Work, WorkKey};
use crate::store::StoreResult;
use crate::{Call, Failure, Result};

pub(super) struct JobRunner<'t> {
    pub sql: SqlRunner<'t>,
    replica: &'t Name,
    gates: &'t Gates,
    /// Whether this replica can run what the turn claims. If not, outside calls are left for later,
    /// and a job that would have had a turn of its own runs in this one.
    may_claim: bool,
    /// No later than the store's clock was read.
    began: Instant,
}

/// A job whose events are decoded, and whose entities' keys are known.
struct PreparedJob<'t> {
    key: WorkKey,
    runnable: Runnable<'t>,
    mode: Mode,
    call: Call,
    prepared: Prepared,
    /// Only an outside call has one.
    permit: Option<Permit>,
}

impl PreparedJob<'_> {
    fn runs_sql(&self) -> bool {
        matches!(self.mode, Mode::Sql(_))
    }

    fn is_replayable(&self) -> bool {
        self.runs_sql() && self.runnable.assignment.handler.spec.policy.replayable
    }
}

/// When a job may run.
enum Admission {
    InThisTurn,
    AfterCommit(Permit),
    /// It waits in this state.
    NotYet(JobState),
}

impl<'t> JobRunner<'t> {
    pub fn new(replica: &'t Name, gates: &'t Gates, sql: SqlRunner<'t>, may_claim: bool) -> Self {
        Self {
            sql,
            replica,
            gates,
            may_claim,
            began: Instant::now(),
        }
    }

    /// Advances all the work that this wave has changed, and runs the jobs that it calls for.
    pub async fn run_wave(&mut self, turn: &mut TurnState<'t>) -> StoreResult<()> {
        let mut jobs = self.prepare_all(turn)?;

        // This lock comes before those on entities, or two turns could each hold what the other
        // needs.
        if jobs.iter().any(|job| job.is_replayable()) && !self.sql.take_replay_lock(turn).await? {
            let later = JobState::Later(turn.now() + REPLAY_LOCK_PAUSE);
            for job in jobs.extract_if(.., |job| job.is_replayable()) {
                put_off(turn, &job.key, job.runnable, later.clone());
            }
        }
        if jobs.is_empty() {
            return Ok(());
        }

        let entities = jobs
            .iter()
            .flat_map(|job| job.prepared.keys.iter().cloned());
        turn.load(entities.collect()).await?;
        if self.sql.turns_overlap() {
            // Without these locks, a second copy of an event would run its handler alongside the
            // first, only to be rolled back.
            let sql_jobs = jobs.iter().filter(|job| job.runs_sql());
            let keys = sql_jobs.map(|job| job.key.untyped()).collect();
            turn.records.reserve(keys).await?;
        }

        for job in jobs {
            if job.runs_sql() && self.sql.is_full() {
                put_off(turn, &job.key, job.runnable, JobState::Later(turn.now()));
            } else {
                self.run(turn, *job).await?;
            }
        }
        Ok(())
    }

    #[allow(
        clippy::vec_box,
        reason = "a job is large, and a wave may have hundreds"
    )]
    fn prepare_all(&self, turn: &mut TurnState<'t>) -> StoreResult<Vec<Box<PreparedJob<'t>>>> {
        let mut changed = turn.agenda.take_changed_work();
        // A timer that is due has fired, before anything in the same turn can cancel it.
        changed.sort_by_key(|work| !work.key.is(Tag::Timer));
        let suspects: HashSet<&Key> = changed
            .iter()
            .filter(|work| work.is_suspect)
            .map(|work| &*work.key)
            .collect();

        let mut seen: HashSet<&Key> = HashSet::with_capacity(changed.len());
        let mut jobs = Vec::new();
        for work in &changed {
            let key = &work.key;
            if seen.insert(key)
                && let Some(runnable) = advance(turn, key)?
                && let Some(job) = self.prepare(turn, key, runnable, suspects.contains(&**key))
            {
                jobs.push(job);
            }
        }
        Ok(jobs)
    }

    /// Makes the job ready to run in this wave. If it cannot, this stores what becomes of it.
    fn prepare(
        &self,
        turn: &mut TurnState<'t>,
        key: &WorkKey,
        runnable: Runnable<'t>,
        is_suspect: bool,
    ) -> Option<Box<PreparedJob<'t>>> {
        let handler = runnable.assignment.handler;
        let phase = runnable.phase;
        let method = match find_method(handler, &runnable.work, phase) {
            Ok(method) => method,
            Err(problem) => {
                failure::record(turn, key, runnable.work, phase, problem);
                return None;
            }
        };
        if let Some(error) = lost_only_attempt(handler, &runnable.work) {
            failure::end_only_attempt(turn, key, runnable.work, &runnable.assignment, error);
            return None;
        }

        let permit = match self.admit(turn, key, &runnable, method.mode, is_suspect) {
            Admission::InThisTurn => None,
            Admission::AfterCommit(permit) => Some(permit),
            Admission::NotYet(state) => {
                put_off(turn, key, runnable, state);
                return None;
            }
        };

        let call = execute::call_for(&runnable.work, phase, turn.now());
        let mut prepared = match method.prepare(&call, &runnable.work.payloads) {
            Ok(prepared) => prepared,
            Err(problem) => {
                failure::record(turn, key, runnable.work, phase, problem);
                return None;
            }
        };
        if let Some(interceptor) = &turn.service.interceptor {
            prepared = interceptor.clone().wrap(method.mode, prepared);
        }
        Some(Box::new(PreparedJob {
            key: key.clone(),
            runnable,
            mode: method.mode,
            call,
            prepared,
            permit,
        }))
    }

    fn admit(
        &self,
        turn: &mut TurnState<'_>,
        key: &WorkKey,
        runnable: &Runnable<'_>,
        mode: Mode,
        is_suspect: bool,
    ) -> Admission {
        if mode == Mode::Outside {
            return self.admit_outside_call(turn, key, runnable);
        }
        let is_trusted = match runnable.work.job_state() {
            Some(state) => *state == JobState::Ready { trusted: true },
            None => !is_suspect,
        };
        if is_trusted || !self.may_claim {
            return Admission::InThisTurn;
        }
        // If the job kills the process, the lapse of its claim counts as a failed attempt.
        Admission::NotYet(JobState::Claimed(self.claim(turn, key, None)))
    }

    fn admit_outside_call(
        &self,
        turn: &mut TurnState<'_>,
        key: &WorkKey,
        runnable: &Runnable<'_>,
    ) -> Admission {
        let now = turn.now();
        if !self.may_claim {
            return Admission::NotYet(JobState::Later(now));
        }
        let work = &runnable.work;
        let gate = self.gates.of(&work.handler);
        let role = &runnable.assignment.role;
        let urgency = match Prospect::of(work, role, runnable.phase, now, gate.shortest_call()) {
            Prospect::Hopeless { abort_due } => {
                return Admission::NotYet(JobState::Later(abort_due));
            }
            Prospect::Unhurried => Urgency::InTime { until: None },
            Prospect::InTime { late_at } => Urgency::InTime {
                until: Some(self.began + late_at.since(now)),
            },
            Prospect::Late => Urgency::Late,
        };

        let bytes = work
            .payloads
            .iter()
            .map(|payload| payload.body.0.len())
            .sum();
        let has_had_its_wait = work.job.is_some() && urgency != Urgency::Late;
        let permit = if has_had_its_wait {
            gate.enter_ahead_of_queue(bytes)
        } else {
            gate.enter(bytes)
        };
        if let Some(permit) = permit {
            return Admission::AfterCommit(permit);
        }

        turn.after_commit.queued.push(QueuedJob {
            handler: work.handler.clone(),
            key: key.clone(),
            urgency,
            bytes,
        });
        Admission::NotYet(JobState::Queued(now + CLAIM_DURATION + gate.spacing()))
    }

    /// Claims the job for this replica, which runs it after the commit.
    fn claim(&self, turn: &mut TurnState<'_>, key: &WorkKey, call: Option<OutsideCall>) -> Claim {
        let token = ClaimToken(turn.random.u64());
        turn.after_commit.claimed.push(ClaimedJob {
            key: key.clone(),
            token,
            expires: self.began + CLAIM_DURATION,
            call,
        });
        Claim {
            token,
            holder: self.replica.clone(),
            since: turn.now(),
            until: turn.now() + CLAIM_DURATION,
        }
    }

    async fn run(&mut self, turn: &mut TurnState<'t>, job: PreparedJob<'t>) -> StoreResult<()> {
        let PreparedJob {
            key,
            runnable,
            mode,
            call,
            prepared,
            permit,
        } = job;
        let handler = runnable.assignment.handler;
        let mut context = execute::context_for(turn, call, &prepared.keys);
        if let Some(permit) = permit {
            let timeout = handler.spec.policy.timeout;
            let call = OutsideCall {
                prepared,
                context,
                timeout,
                permit,
            };
            self.claim_outside_call(turn, &key, runnable, call);
            return Ok(());
        }

        let invocation = Invocation {
            handler,
            mode,
            prepared,
            payloads: &runnable.work.payloads,
        };
        let outcome = execute::run(turn, &mut self.sql, invocation, &mut context).await?;
        // Neither of these is the handler's fault, so neither uses an attempt.
        match outcome.as_ref().err().map(|failure| failure.severity) {
            Some(Severity::Conflict) if self.sql.is_shared() => {
                put_off(turn, &key, runnable, JobState::Later(turn.now()));
            }
            Some(Severity::Crowded) => {
                let claim = self.claim(turn, &key, None);
                put_off(turn, &key, runnable, JobState::Claimed(claim));
            }
            _ => result::record(turn, &key, runnable.work, context, outcome),
        }
        Ok(())
    }

    /// Stores that the call may be made from now on. So even if this replica dies, an abort will
    /// compensate the step.
    fn claim_outside_call(
        &self,
        turn: &mut TurnState<'_>,
        key: &WorkKey,
        runnable: Runnable<'_>,
        call: OutsideCall,
    ) {
        announce_slow_start(turn, &runnable);
        let Runnable {
            mut work,
            assignment,
            phase,
        } = runnable;
        let claim = self.claim(turn, key, Some(call));
        work.set_job_state(phase, JobState::Claimed(claim));
        work.step.start_call();
        if phase == Phase::Forward {
            let spec = &assignment.handler.spec;
            work.promise(spec.obligations());
            work.is_at_most_once = spec.policy.at_most_once;
        }
        work::save(turn, key, &work);
    }
}

/// The method to run, unless this build cannot honour what the work has promised or would promise.
fn find_method<'h>(handler: &'h Handler, work: &Work, phase: Phase) -> Result<&'h Method> {
    let name = &handler.name;
    let Some(method) = handler.spec.method(phase) else {
        return Err(Failure::newer(format_args!(
            "`{name}` owes its {phase} phase, and this build has no method for it"
        )));
    };
    if phase == Phase::Forward
        && let Some(saga) = &work.origin.saga
        && handler.lacks_undo_for(saga)
    {
        return Err(Failure::newer(format_args!(
            "the saga's plan may undo `{name}`, and this build has it as the pivot or after it, \
             with no compensation"
        )));
    }
    if let Some(output) = handler.output()
        && work.step.has_succeeded()
        && method.reads.contains(output)
        && work.payloads.iter().all(|payload| payload.name != *output)
    {
        return Err(Failure::fatal(format_args!(
            "`{name}` succeeded, but the build that ran it did not keep `{output}`, which its \
             {phase} phase now takes"
        )));
    }
    Ok(method)
}

/// The error of an `at_most_once` step's only attempt, if that was recorded as an ordinary failure
/// by a build which did not know that it must be the only one.
fn lost_only_attempt(handler: &Handler, work: &Work) -> Option<String> {
    let job = work.job.as_ref()?;
    let is_at_most_once = handler.spec.policy.at_most_once || work.is_at_most_once;
    let was_made = job.phase == Phase::Forward && job.attempts > 0 && work.step.has_begun();
    (is_at_most_once && was_made).then(|| job.error.clone())
}

fn put_off(turn: &mut TurnState<'_>, key: &WorkKey, mut runnable: Runnable<'_>, state: JobState) {
    announce_slow_start(turn, &runnable);
    runnable.work.set_job_state(runnable.phase, state);
    work::save(turn, key, &runnable.work);
}

/// Says that a saga's first step is waiting, if it does not answer in the turn that starts it. The
/// saga would otherwise be in no event, and so unknown to the tracker.
fn announce_slow_start(turn: &mut TurnState<'_>, runnable: &Runnable<'_>) {
    let is_first_step = runnable.assignment.role.index() == Some(0);
    if is_first_step && runnable.phase == Phase::Forward && runnable.work.job.is_none() {
        let waiting = Signal::Waiting {
            step: 0,
            child: None,
            has_pivot_begun: false,
        };
        turn.publish_signal(&runnable.work.origin, waiting, None);
    }
}
