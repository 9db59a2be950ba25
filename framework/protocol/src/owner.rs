//! The owner's state machine, which is the only source of a saga's verdict.
//!
//! ```text
//!              cancel or deadline,
//!              in a plan with a pivot
//!   Running ---------------------------> WaitingForPivot
//!    |   |                                     |
//!    |   | every step of a child               | every step succeeded: commit
//!    |   | saga succeeded                      | a step rejected: abort
//!    |   v                                     |
//!    |  Ready ---- the parent's verdict ---+   |
//!    |                                     v   v
//!    +-----------------------------------> Decided --- every step settled ---> Settled
//!       every step succeeded: commit
//!       a step rejected: abort
//!       cancel or deadline, in a plan with no pivot: abort
//!       the parent of a child saga aborted: abort
//! ```
//!
//! # Calling contract
//!
//! - Keep one [`Owner`] for each run, and always pass it the plan that the run started with.
//! - Give it the run's signals through [`Owner::receive`], in any order and any number of times.
//!   Every step that a signal names must be in the plan, which
//!   [`Envelope::signal`](crate::Envelope::signal) checks.
//! - After each call, ask [`Owner::due`] when to call [`Owner::tick`].
//! - Store the new state and the outputs of a call in one transaction, and publish the outputs only
//!   after it commits. Otherwise a crash could lead to a second, different verdict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Plan, RawVerdict, Signal, StepIndex, StepSet, Timestamp, VerdictKind};

/// Something that the caller must pass on for the owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OwnerOutput {
    /// Publish this signal.
    Signal(Signal),
    /// Tell the parent's step that every step of this child saga has succeeded.
    Ready,
}

/// What became of a request to abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cancellation {
    /// The saga is aborted, by this request or before it.
    Aborted,
    /// The pivot has been asked to reject. The saga aborts unless the pivot has already begun.
    Pending,
    /// The saga is committed, or past its point of no return.
    TooLate,
    /// No saga has this id: it has not started, or it settled so long ago that it is forgotten. If
    /// its request is still on its way, that request will do nothing.
    Unknown,
}

/// The states in the module's diagram.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Running,
    /// The pivot has been asked to reject.
    WaitingForPivot,
    /// A child saga has reported success to its parent, and may no longer abort itself.
    Ready,
    /// There is a verdict, and some steps have yet to carry it out.
    Decided(RawVerdict),
    /// Every step has carried out the verdict.
    Settled(RawVerdict),
}

/// A time at which the owner tries to abort the saga.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Deadline {
    /// The step that must succeed by then, or `None` for the deadline of the whole saga.
    pub step: Option<StepIndex>,
    pub at: Timestamp,
}

/// One run of a saga, as its owner knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub(crate) stage: Stage,
    pub(crate) is_child: bool,
    /// The steps that are known to have succeeded.
    pub(crate) succeeded: StepSet,
    /// The steps that have said that they have work to do after a commit.
    pub(crate) completing: StepSet,
    /// The steps that have nothing more to do about the verdict.
    pub(crate) settled: StepSet,
    /// The saga's deadline, and those of the steps that are under way.
    pub(crate) deadlines: Vec<Deadline>,
    /// How long the saga may stay unsettled after its verdict or its deadline.
    pub(crate) overdue_after: Duration,
    /// When to publish [`Signal::Overdue`], unless the saga settles first.
    pub(crate) overdue_at: Option<Timestamp>,
    /// Whether the pivot has said that it can no longer reject.
    pub has_pivot_begun: bool,
}

impl Owner {
    /// The owner of a saga that starts at `now`.
    pub fn new(
        plan: &Plan,
        is_child: bool,
        deadline: Option<Timestamp>,
        overdue_after: Duration,
        now: Timestamp,
    ) -> Self {
        let mut owner = Self {
            stage: Stage::Running,
            is_child,
            succeeded: StepSet::EMPTY,
            completing: StepSet::EMPTY,
            settled: StepSet::EMPTY,
            deadlines: Vec::new(),
            overdue_after,
            overdue_at: None,
            has_pivot_begun: false,
        };
        if let Some(at) = deadline
            && !plan.is_irrevocable()
        {
            owner.deadlines.push(Deadline { step: None, at });
        }
        owner.start_step_deadline(plan, 0, now);
        owner
    }

    /// The verdict, once there is one.
    pub fn verdict(&self) -> Option<&RawVerdict> {
        match &self.stage {
            Stage::Decided(verdict) | Stage::Settled(verdict) => Some(verdict),
            Stage::Running | Stage::WaitingForPivot | Stage::Ready => None,
        }
    }

    /// The steps that have nothing more to do about the verdict.
    pub fn settled(&self) -> StepSet {
        self.settled
    }

    /// Whether every step is settled.
    pub fn is_settled(&self) -> bool {
        matches!(self.stage, Stage::Settled(_))
    }

    /// Whether the pivot has been asked to reject, and has not answered.
    pub fn is_waiting_for_pivot(&self) -> bool {
        self.stage == Stage::WaitingForPivot && !self.has_pivot_begun
    }

    /// When [`Self::tick`] next has work to do.
    pub fn due(&self) -> Option<Timestamp> {
        let deadlines = self.deadlines.iter().map(|deadline| deadline.at);
        deadlines.chain(self.overdue_at).min()
    }

    /// The verdict with the steps that are settled by now, to publish for steps that missed it.
    pub fn reminder(&self) -> Option<Signal> {
        Some(Signal::Verdict {
            verdict: self.verdict()?.clone(),
            settled: self.settled,
        })
    }

    /// Takes in a signal of this run. One that does not apply in the present stage is ignored.
    pub fn receive(
        &mut self,
        plan: &Plan,
        signal: &Signal,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        match signal {
            Signal::Succeeded {
                step, completing, ..
            } if self.may_decide() => {
                self.completing |= *completing & plan.all();
                self.step_succeeded(plan, *step, now, outputs);
            }
            Signal::Rejected { step, begun, cause } if self.may_decide() => {
                if plan.may_reject(*step) {
                    let settled = settled_by_rejection(plan, *step, *begun);
                    self.abort(plan, cause.clone(), settled, now, outputs);
                } else {
                    // Only a faulty or an older build rejects past the point of no return. The
                    // saga must not abort unless the pivot agrees, so this counts as a cancel.
                    self.cancel(plan, cause.clone(), now, outputs);
                    self.start_overdue_timer(now);
                }
            }
            Signal::Waiting {
                step,
                has_pivot_begun: true,
                ..
            } if self.may_decide() && plan.pivot() == Some(*step) => {
                self.has_pivot_begun = true;
            }
            Signal::Cancel(cause) => {
                self.cancel(plan, cause.clone(), now, outputs);
            }
            Signal::Completed(step) | Signal::Compensated(step)
                if matches!(self.stage, Stage::Decided(_)) =>
            {
                self.settled.insert(*step);
                self.settle_if_done(plan, outputs);
            }
            _ => {}
        }
    }

    /// Asks for an abort.
    ///
    /// If the plan has a pivot, only the pivot knows whether it has begun. So the owner passes the
    /// request on to it, and aborts when the pivot rejects.
    pub fn cancel(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) -> Cancellation {
        if matches!(self.verdict(), Some(RawVerdict::Abort(_))) {
            return Cancellation::Aborted;
        }
        if !self.may_decide() || plan.is_irrevocable() {
            return Cancellation::TooLate;
        }
        let Some(pivot) = plan.pivot() else {
            self.abort(plan, cause, StepSet::EMPTY, now, outputs);
            return Cancellation::Aborted;
        };
        if self.has_pivot_begun || self.succeeded.contains(pivot) {
            return Cancellation::TooLate;
        }

        if self.stage == Stage::Running {
            self.stage = Stage::WaitingForPivot;
            self.start_overdue_timer(now);
            outputs.push(OwnerOutput::Signal(Signal::CancelPivot(cause)));
        }
        Cancellation::Pending
    }

    /// Aborts a saga whose request has not arrived. No step has run, so it is settled at once.
    pub fn abort_before_start(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        self.abort(plan, cause, plan.all(), now, outputs);
    }

    /// A deliberate bug: aborts without asking the pivot, to show that the checkers notice.
    #[cfg(any(test, feature = "deliberate-bugs"))]
    pub fn abort_regardless(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        if self.may_decide() {
            self.abort(plan, cause, StepSet::EMPTY, now, outputs);
        }
    }

    /// Gives a child saga the verdict of its parent.
    pub fn receive_parent_verdict(
        &mut self,
        plan: &Plan,
        verdict: VerdictKind,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        match (&self.stage, verdict) {
            (Stage::Ready, VerdictKind::Commit) => self.commit(plan, now, outputs),
            (Stage::Running | Stage::Ready, VerdictKind::Abort) => {
                self.abort(plan, Cause::Parent, StepSet::EMPTY, now, outputs);
            }
            _ => {}
        }
    }

    /// Acts on a deadline that has passed, and reports a saga that has become overdue.
    pub fn tick(&mut self, plan: &Plan, now: Timestamp, outputs: &mut Vec<OwnerOutput>) {
        if let Some(deadline) = self.first_deadline_passed(now) {
            self.deadlines.clear();
            // The cancel may come too late. The saga then goes on, and people should know if it
            // takes much longer.
            self.start_overdue_timer(now);
            let step_name = deadline.step.map(|step| plan.step(step).name.clone());
            self.cancel(plan, Cause::Deadline(step_name), now, outputs);
        }

        if self.overdue_at.is_some_and(|at| at <= now) {
            self.overdue_at = None;
            outputs.push(OwnerOutput::Signal(Signal::Overdue(self.awaited(plan))));
        }
    }

    /// Whether the verdict is still this owner's to make. That of a ready child is its parent's.
    fn may_decide(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::WaitingForPivot)
    }

    /// The steps that have yet to succeed, or after the verdict, to settle.
    fn awaited(&self, plan: &Plan) -> StepSet {
        match self.verdict() {
            None => plan.all() - self.succeeded,
            Some(_) => plan.all() - self.settled,
        }
    }

    fn first_deadline_passed(&self, now: Timestamp) -> Option<Deadline> {
        let passed = self.deadlines.iter().filter(|deadline| deadline.at <= now);
        passed.min_by_key(|deadline| deadline.at).copied()
    }

    /// Starts the timer, unless it is running already.
    fn start_overdue_timer(&mut self, now: Timestamp) {
        if self.overdue_at.is_none() {
            self.overdue_at = Some(now + self.overdue_after);
        }
    }

    /// Starts a step's deadline, if it has one. A saga that may not abort itself has no deadlines.
    fn start_step_deadline(&mut self, plan: &Plan, step: StepIndex, now: Timestamp) {
        if let Some(limit) = plan.step(step).deadline
            && !plan.is_irrevocable()
        {
            self.deadlines.push(Deadline {
                step: Some(step),
                at: now + limit,
            });
        }
    }

    fn step_succeeded(
        &mut self,
        plan: &Plan,
        step: StepIndex,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        let succeeded_before = self.succeeded;
        // A step runs only after every step upstream has succeeded. So the owner need not listen
        // to them all, and their successes may arrive late.
        self.succeeded |= StepSet::of(step) | plan.ancestors(step);
        self.update_step_deadlines(plan, succeeded_before, now);

        if self.succeeded != plan.all() {
            return;
        }
        if self.is_child {
            self.stage = Stage::Ready;
            self.deadlines.clear();
            outputs.push(OwnerOutput::Ready);
        } else {
            self.commit(plan, now, outputs);
        }
    }

    /// Drops the deadlines of the steps that have succeeded, and starts those of the steps whose
    /// last parent has just succeeded.
    fn update_step_deadlines(&mut self, plan: &Plan, succeeded_before: StepSet, now: Timestamp) {
        let succeeded = self.succeeded;
        self.deadlines
            .retain(|deadline| deadline.step.is_none_or(|step| !succeeded.contains(step)));

        for step in (plan.all() - succeeded).iter() {
            let parents = plan.step(step).parents;
            if succeeded.covers(parents) && !succeeded_before.covers(parents) {
                self.start_step_deadline(plan, step, now);
            }
        }
    }

    fn commit(&mut self, plan: &Plan, now: Timestamp, outputs: &mut Vec<OwnerOutput>) {
        let settled = plan.all() - self.completing;
        self.decide(plan, RawVerdict::Commit, settled, now, outputs);
    }

    fn abort(
        &mut self,
        plan: &Plan,
        cause: Cause,
        settled: StepSet,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        self.decide(plan, RawVerdict::Abort(cause), settled, now, outputs);
    }

    /// Makes the verdict. `settled` holds the steps that have nothing to do about it.
    fn decide(
        &mut self,
        plan: &Plan,
        verdict: RawVerdict,
        settled: StepSet,
        now: Timestamp,
        outputs: &mut Vec<OwnerOutput>,
    ) {
        outputs.push(OwnerOutput::Signal(Signal::Verdict {
            verdict: verdict.clone(),
            settled,
        }));
        self.stage = Stage::Decided(verdict);
        self.settled = settled;
        self.deadlines.clear();
        self.overdue_at = Some(now + self.overdue_after);

        self.settle_if_done(plan, outputs);
    }

    fn settle_if_done(&mut self, plan: &Plan, outputs: &mut Vec<OwnerOutput>) {
        if let Stage::Decided(verdict) = &self.stage
            && self.settled.covers(plan.all())
        {
            outputs.push(OwnerOutput::Signal(Signal::Settled(verdict.clone())));
            self.stage = Stage::Settled(verdict.clone());
            self.overdue_at = None;
        }
    }
}

/// The steps that have nothing to compensate when `step` rejects.
///
/// The steps downstream were never triggered. The step itself has nothing to compensate either,
/// unless an earlier attempt, a wait or a child saga had begun its work.
fn settled_by_rejection(plan: &Plan, step: StepIndex, has_begun: bool) -> StepSet {
    let mut settled = plan.descendants(step);
    if !has_begun {
        settled.insert(step);
    }
    settled
}
