//! The owner's state machine: the only source of a saga's verdict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Plan, RawVerdict, Signal, StepIndex, StepSet, Timestamp, VerdictKind};

/// What the owner has to pass on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OwnerOutput {
    /// To be published.
    Signal(Signal),
    /// For the parent's step: every step of this child has succeeded.
    Ready,
}

/// What became of a request to abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cancellation {
    /// The saga is aborted, by this request or before it.
    Aborted,
    /// The pivot has been asked. The saga aborts unless the pivot has already begun.
    Pending,
    /// The saga is committed, or past its point of no return.
    TooLate,
    /// No saga has this id: it has not started, or it ended so long ago that it is forgotten. If its request is still
    /// on its way, that request will do nothing.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Running,
    /// The pivot has been asked to reject.
    Halting,
    /// A child that has reported success, and may no longer abort itself.
    Ready,
    Decided(RawVerdict),
    Ended(RawVerdict),
}

/// One saga, as its owner knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub(crate) stage: Stage,
    pub(crate) is_child: bool,
    pub(crate) succeeded: StepSet,
    pub(crate) completing: StepSet,
    pub(crate) settled: StepSet,
    /// The saga's deadline, and those of the steps that are under way.
    pub(crate) deadlines: Vec<(Option<StepIndex>, Timestamp)>,
    /// How long a saga may stay unsettled after its verdict or deadline.
    pub(crate) patience: Duration,
    pub(crate) overdue_at: Option<Timestamp>,
    /// The pivot has said that it can no longer reject.
    pub has_pivot_begun: bool,
}

impl Owner {
    /// A saga that starts now.
    pub fn new(
        plan: &Plan,
        is_child: bool,
        deadline: Option<Timestamp>,
        patience: Duration,
        now: Timestamp,
    ) -> Self {
        let first = plan.step(0).deadline.map(|limit| (Some(0), now + limit));
        let deadlines = deadline
            .map(|at| (None, at))
            .into_iter()
            .chain(first)
            .filter(|_| !plan.is_irrevocable())
            .collect();
        Self {
            stage: Stage::Running,
            is_child,
            succeeded: StepSet::EMPTY,
            completing: StepSet::EMPTY,
            settled: StepSet::EMPTY,
            deadlines,
            patience,
            overdue_at: None,
            has_pivot_begun: false,
        }
    }

    /// The verdict, once there is one.
    pub fn verdict(&self) -> Option<&RawVerdict> {
        match &self.stage {
            Stage::Decided(verdict) | Stage::Ended(verdict) => Some(verdict),
            _ => None,
        }
    }

    /// Whether every step is settled.
    pub fn is_settled(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    /// When [`Self::tick`] next has work.
    pub fn due(&self) -> Option<Timestamp> {
        self.deadlines
            .iter()
            .map(|&(_, at)| at)
            .chain(self.overdue_at)
            .min()
    }

    /// Takes in a signal of this run.
    pub fn receive(
        &mut self,
        plan: &Plan,
        signal: &Signal,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        match *signal {
            Signal::Succeeded {
                step, completing, ..
            } if self.is_open() => {
                self.completing |= completing & plan.all();
                self.advance(plan, step, now, says);
            }
            // Only a faulty or older build says this. The saga must not abort unless the pivot agrees.
            Signal::Rejected {
                step, ref cause, ..
            } if self.is_open() && !plan.may_reject(step) => {
                self.cancel(plan, cause.clone(), now, says);
                self.overdue_at.get_or_insert(now + self.patience);
            }
            Signal::Waiting {
                step,
                has_pivot_begun: true,
                ..
            } if self.is_open() && plan.pivot() == Some(step) => {
                self.has_pivot_begun = true;
            }
            Signal::Rejected {
                step,
                begun,
                ref cause,
            } if self.is_open() => {
                let itself = if begun {
                    StepSet::EMPTY
                } else {
                    StepSet::of(step)
                };
                self.decide(
                    plan,
                    RawVerdict::Abort(cause.clone()),
                    plan.descendants(step) | itself,
                    now,
                    says,
                );
            }
            Signal::Cancel(ref cause) => _ = self.cancel(plan, cause.clone(), now, says),
            Signal::Completed(step) | Signal::Compensated(step)
                if matches!(self.stage, Stage::Decided(_)) =>
            {
                self.settled |= StepSet::of(step);
                self.end_if_settled(plan, says);
            }
            _ => {}
        }
    }

    /// Asks for an abort.
    pub fn cancel(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) -> Cancellation {
        if matches!(self.verdict(), Some(RawVerdict::Abort(_))) {
            return Cancellation::Aborted;
        } else if !self.is_open() || plan.is_irrevocable() {
            return Cancellation::TooLate;
        }
        match plan.pivot() {
            None => {
                self.decide(plan, RawVerdict::Abort(cause), StepSet::EMPTY, now, says);
                Cancellation::Aborted
            }
            Some(pivot) if self.has_pivot_begun || self.succeeded.contains(pivot) => {
                Cancellation::TooLate
            }
            Some(_) => {
                if self.stage == Stage::Running {
                    self.stage = Stage::Halting;
                    self.overdue_at.get_or_insert(now + self.patience);
                    says.push(OwnerOutput::Signal(Signal::CancelPivot(cause)));
                }
                Cancellation::Pending
            }
        }
    }

    /// Aborts a saga whose request has not come, so that no step has anything to do.
    pub fn abort_before_start(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        self.decide(plan, RawVerdict::Abort(cause), plan.all(), now, says);
    }

    /// The verdict, with the steps that are settled by now, for those who may have missed it.
    pub fn reminder(&self) -> Option<Signal> {
        Some(Signal::Verdict {
            verdict: self.verdict()?.clone(),
            settled: self.settled,
        })
    }

    /// Whether the pivot has been asked to reject, and has not answered.
    pub fn is_waiting_for_pivot(&self) -> bool {
        self.stage == Stage::Halting && !self.has_pivot_begun
    }

    /// Breaks the protocol by aborting whatever the plan says, to show that the checkers notice.
    #[cfg(any(test, feature = "deliberate-bugs"))]
    pub fn abort_regardless(
        &mut self,
        plan: &Plan,
        cause: Cause,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        if self.is_open() {
            self.decide(plan, RawVerdict::Abort(cause), StepSet::EMPTY, now, says);
        }
    }

    /// Gives a child its parent's verdict.
    pub fn receive_parent_verdict(
        &mut self,
        plan: &Plan,
        verdict: VerdictKind,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        match (&self.stage, verdict) {
            (Stage::Ready, VerdictKind::Commit) => self.commit(plan, now, says),
            (Stage::Running | Stage::Ready, VerdictKind::Abort) => {
                self.decide(
                    plan,
                    RawVerdict::Abort(Cause::Parent),
                    StepSet::EMPTY,
                    now,
                    says,
                );
            }
            _ => {}
        }
    }

    /// Acts on whatever is due.
    pub fn tick(&mut self, plan: &Plan, now: Timestamp, says: &mut Vec<OwnerOutput>) {
        if let Some(&(step, _)) = self
            .deadlines
            .iter()
            .filter(|&&(_, at)| at <= now)
            .min_by_key(|&&(_, at)| at)
        {
            self.deadlines.clear();
            self.overdue_at.get_or_insert(now + self.patience);
            self.cancel(
                plan,
                Cause::Deadline(step.map(|step| plan.step(step).name.clone())),
                now,
                says,
            );
        }
        if self.overdue_at.take_if(|at| *at <= now).is_some() {
            let done = if self.verdict().is_some() {
                self.settled
            } else {
                self.succeeded
            };
            says.push(OwnerOutput::Signal(Signal::Overdue(plan.all() - done)));
        }
    }

    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Halting)
    }

    fn advance(
        &mut self,
        plan: &Plan,
        step: StepIndex,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        let before = self.succeeded;
        self.succeeded |= StepSet::of(step) | plan.ancestors(step);
        let succeeded = self.succeeded;
        self.deadlines
            .retain(|&(step, _)| step.is_none_or(|step| !succeeded.contains(step)));
        for step in (plan.all() - succeeded)
            .iter()
            .filter(|_| !plan.is_irrevocable())
        {
            let planned = plan.step(step);
            if let Some(limit) = planned.deadline
                && succeeded.covers(planned.parents)
                && !before.covers(planned.parents)
            {
                self.deadlines.push((Some(step), now + limit));
            }
        }
        match (succeeded == plan.all(), self.is_child) {
            (false, _) => {}
            (true, false) => self.commit(plan, now, says),
            (true, true) => {
                self.stage = Stage::Ready;
                self.deadlines.clear();
                says.push(OwnerOutput::Ready);
            }
        }
    }

    fn commit(&mut self, plan: &Plan, now: Timestamp, says: &mut Vec<OwnerOutput>) {
        self.decide(
            plan,
            RawVerdict::Commit,
            plan.all() - self.completing,
            now,
            says,
        );
    }

    fn decide(
        &mut self,
        plan: &Plan,
        verdict: RawVerdict,
        settled: StepSet,
        now: Timestamp,
        says: &mut Vec<OwnerOutput>,
    ) {
        says.push(OwnerOutput::Signal(Signal::Verdict {
            verdict: verdict.clone(),
            settled,
        }));
        self.stage = Stage::Decided(verdict);
        self.settled = settled;
        self.deadlines.clear();
        self.overdue_at = Some(now + self.patience);
        self.end_if_settled(plan, says);
    }

    fn end_if_settled(&mut self, plan: &Plan, says: &mut Vec<OwnerOutput>) {
        if let Stage::Decided(verdict) = &self.stage
            && self.settled.covers(plan.all())
        {
            says.push(OwnerOutput::Signal(Signal::Settled(verdict.clone())));
            self.stage = Stage::Ended(verdict.clone());
            self.overdue_at = None;
        }
    }
}
