//! A participant's state machine, for one step or guest of one saga.
//!
//! Signals only add to what a [`Participant`] knows, and [`Participant::next_action`] derives the work from that. So their order and number
//! do not matter.

use serde::{Deserialize, Serialize};

use crate::{Cause, Plan, RawVerdict, Signal, StepIndex, StepSet, VerdictKind};

/// Which of a handler's methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The step or reaction itself.
    Forward,
    /// Makes the step's event, once its child saga has succeeded.
    Then,
    /// After a commit.
    Complete,
    /// After an abort.
    Compensate,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Forward => "forward",
            Self::Then => "then",
            Self::Complete => "complete",
            Self::Compensate => "compensate",
        })
    }
}

/// What a handler does about a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct VerdictMethods {
    /// It has a compensation.
    pub compensates: bool,
    /// It compensates without waiting for the steps below it.
    pub early: bool,
    /// It has work to do after a commit.
    pub completes: bool,
}

/// A handler's place in one plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    /// `None` for a guest.
    index: Option<StepIndex>,
    parents: StepSet,
    children: StepSet,
    pivot: bool,
    may_reject: bool,
    methods: VerdictMethods,
}

impl Role {
    /// A step of the plan.
    pub fn step(plan: &Plan, index: StepIndex, methods: VerdictMethods) -> Self {
        let (parents, pivot) = (plan.step(index).parents, plan.step(index).pivot);
        let (children, may_reject) = (plan.children(index), plan.may_reject(index));
        Self {
            index: Some(index),
            parents,
            children,
            pivot,
            may_reject,
            methods,
        }
    }

    /// A guest, which nobody waits for.
    pub fn guest(methods: VerdictMethods) -> Self {
        let none = StepSet::EMPTY;
        Self {
            index: None,
            parents: none,
            children: none,
            pivot: false,
            may_reject: false,
            methods,
        }
    }

    /// The step's position, unless this is a guest.
    pub fn index(&self) -> Option<StepIndex> {
        self.index
    }

    /// Whether the step lies past the point of no return, where only success will do.
    pub fn must_succeed(&self) -> bool {
        self.index.is_some() && !self.may_reject
    }
}

/// How the forward phase ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ForwardResult {
    /// It did its work.
    Succeeded,
    /// It had nothing to do.
    Skipped,
    /// It will never succeed.
    Rejected(Cause),
    /// Someone else will finish it.
    Waits,
    /// It started a child saga.
    Spawned,
}

/// What became of a `finish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// This is the step's result.
    Accepted,
    /// The step already has a result of the same kind, success or rejection, which stands.
    Duplicate,
    /// The step has ended otherwise, or already has the opposite result. That stands.
    Conflict,
    /// The saga was aborted first.
    TooLate,
    /// The step has not heard of this run: its trigger is still on its way, or the run is forgotten or never existed.
    /// The result is kept. It is used if the step begins to wait, and is parked for a person otherwise.
    Unknown,
}

/// What a step has to do now.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NextAction {
    /// Run this method.
    Run(Phase),
    /// End the forward phase with the result that `finish` brought.
    Finish,
    /// End the forward phase with this rejection, without running anything.
    Reject(Cause),
    /// Pass the verdict to the child saga. Then call [`Participant::verdict_sent_to_child`].
    SendVerdictToChild(VerdictKind),
    /// Publish this. Then call [`Participant::announced`].
    Announce(Signal),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Forward {
    #[default]
    Idle,
    Waiting,
    ChildReady,
    Succeeded,
    Skipped,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Child {
    Running,
    Told,
    Ended,
}

/// What one step or guest knows of one saga.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Participant {
    pub(crate) invited: bool,
    pub(crate) arrived: StepSet,
    pub(crate) completing: StepSet,
    pub(crate) forward: Forward,
    /// An attempt is running outside the turn.
    pub(crate) in_flight: bool,
    /// An earlier attempt, a wait or a child may have had an effect. Nothing clears this.
    pub(crate) begun: bool,
    pub(crate) answered: bool,
    pub(crate) halt: Option<Cause>,
    pub(crate) child: Option<Child>,
    /// `Some(false)` is the fence.
    pub(crate) committed: Option<bool>,
    pub(crate) settled: StepSet,
    /// The compensation or completion has run.
    pub(crate) closed: bool,
    pub(crate) announced: bool,
}

impl Participant {
    /// The request of a first step, or the event of a guest, has come.
    pub fn trigger(&mut self) {
        self.invited = true;
    }

    /// Takes in a signal of this run.
    pub fn receive(&mut self, role: &Role, signal: &Signal) {
        match signal {
            &Signal::Succeeded {
                step, completing, ..
            } if role.parents.contains(step) => {
                self.arrived |= StepSet::of(step);
                self.completing |= completing;
            }
            Signal::CancelPivot(cause) if role.pivot && self.halt.is_none() => {
                self.halt = Some(cause.clone())
            }
            Signal::Verdict { verdict, settled } if self.committed.is_none() => {
                self.committed = Some(*verdict == RawVerdict::Commit);
                self.settled |= *settled;
            }
            &Signal::Compensated(step) if role.children.contains(step) => {
                self.settled |= StepSet::of(step)
            }
            _ => {}
        }
    }

    /// Takes in a verdict that is said again. If the owner has missed the step's settlement, it is announced again.
    pub fn receive_reminder(&mut self, role: &Role, verdict: &Signal) {
        self.receive(role, verdict);
        if let Signal::Verdict { settled, .. } = verdict {
            self.settled |= *settled;
            self.announced &= role.index.is_none_or(|index| settled.contains(index));
        }
    }

    /// The work that is called for. Asking changes nothing, so a failed attempt is simply asked for again.
    pub fn next_action(&self, role: &Role) -> Option<NextAction> {
        if self.in_flight || self.announced {
            return None;
        } else if role.index.is_some_and(|index| self.settled.contains(index)) {
            // Only if another store has answered for the step can it have run, and yet be excused from an abort.
            let must_undo = self.is_aborted() && (self.begun || self.forward == Forward::Succeeded);
            return self
                .close(role.methods.compensates, Phase::Compensate)
                .flatten()
                .filter(|_| must_undo);
        } else if self.answered && self.begun && self.is_open() {
            return Some(NextAction::Finish);
        }
        match (self.committed, self.forward) {
            (Some(false), _) => self.undo(role),
            (_, Forward::Idle) => match &self.halt {
                Some(cause) if !self.begun => Some(NextAction::Reject(cause.clone())),
                _ if role.parents.is_empty() => {
                    self.invited.then_some(NextAction::Run(Phase::Forward))
                }
                _ => self
                    .arrived
                    .covers(role.parents)
                    .then_some(NextAction::Run(Phase::Forward)),
            },
            (_, Forward::ChildReady) => Some(NextAction::Run(Phase::Then)),
            (Some(true), Forward::Succeeded) => {
                // The verdict excuses each step that promised no completion, so one that it does not excuse owes one.
                let completes =
                    role.methods.completes || (role.index.is_some() && self.child.is_none());
                self.close(completes, Phase::Complete)
                    .unwrap_or(announce(role, Signal::Completed))
            }
            _ => None,
        }
    }

    fn undo(&self, role: &Role) -> Option<NextAction> {
        let has_run = self.begun || self.forward == Forward::Succeeded;
        let below_settled = self.settled.covers(role.children);
        if !has_run && self.forward != Forward::Skipped {
            return announce(role, Signal::Compensated);
        } else if !below_settled && !role.methods.early {
            return None;
        }
        let settle = announce(role, Signal::Compensated).filter(|_| below_settled);
        self.close(has_run && role.methods.compensates, Phase::Compensate)
            .unwrap_or(settle)
    }

    /// What it takes to carry out the verdict, or `None` once that is done.
    fn close(&self, has_method: bool, phase: Phase) -> Option<Option<NextAction>> {
        match self.child {
            Some(Child::Running) => Some(Some(NextAction::SendVerdictToChild(
                if phase == Phase::Complete {
                    VerdictKind::Commit
                } else {
                    VerdictKind::Abort
                },
            ))),
            Some(Child::Told) => Some(None),
            _ => (has_method && !self.closed).then_some(Some(NextAction::Run(phase))),
        }
    }

    /// An attempt leaves the turn. This is the begun mark, and must be committed before the call.
    pub fn start_call(&mut self) {
        self.in_flight = true;
    }

    /// The attempt in flight failed, timed out or was lost. It may have had an effect.
    pub fn call_failed(&mut self) {
        self.begun |= self.in_flight && self.forward == Forward::Idle;
        self.in_flight = false;
    }

    /// Whether the attempt that has departed should not be made after all.
    pub fn should_skip_call(&self) -> bool {
        self.forward == Forward::Idle && (self.is_aborted() || (self.halt.is_some() && !self.begun))
    }

    /// The attempt that had departed was never made.
    pub fn call_not_made(&mut self) {
        self.in_flight = false;
    }

    /// Whether an earlier attempt, a wait or a child may have had an effect.
    pub fn has_begun(&self) -> bool {
        self.begun
    }

    /// What a pivot tells the owner once it can no longer reject, unless it has a result to tell.
    pub fn begun_pivot(&self, role: &Role) -> Option<Signal> {
        let step = role
            .index
            .filter(|_| role.pivot && self.begun && self.is_open() && !self.is_aborted())?;
        Some(Signal::Waiting {
            step,
            child: None,
            has_pivot_begun: true,
        })
    }

    /// Whether the forward phase did its work, and so may have something to complete or undo.
    pub fn has_succeeded(&self) -> bool {
        self.forward == Forward::Succeeded
    }

    /// Whether the forward phase ended in a rejection.
    pub fn has_rejected(&self) -> bool {
        self.forward == Forward::Rejected
    }

    /// Whether a result from outside can no longer come to be used.
    pub fn has_no_use_for_result(&self) -> bool {
        !self.is_open() || (self.is_aborted() && !self.begun && !self.in_flight)
    }

    /// Whether an attempt is running outside the turn.
    pub fn is_in_flight(&self) -> bool {
        self.in_flight
    }

    /// Breaks the protocol by clearing the begun mark, to show that the checkers notice.
    #[cfg(any(test, feature = "deliberate-bugs"))]
    pub fn forget_call(&mut self) {
        self.in_flight = false;
    }

    /// Whether a rejection may end the step. One that may not is parked.
    pub fn may_reject(&self, role: &Role) -> bool {
        self.committed == Some(false) || (role.may_reject && !(role.pivot && self.begun))
    }

    /// Ends the forward phase, and returns what to tell the others. A fenced step or a guest tells them nothing.
    pub fn end_forward(&mut self, role: &Role, ending: ForwardResult) -> Option<Signal> {
        self.in_flight = false;
        self.forward = match ending {
            // An earlier attempt may have done what this one found no need for.
            ForwardResult::Skipped if !self.begun => Forward::Skipped,
            ForwardResult::Succeeded | ForwardResult::Skipped => Forward::Succeeded,
            ForwardResult::Rejected(_) => Forward::Rejected,
            ForwardResult::Waits | ForwardResult::Spawned => Forward::Waiting,
        };
        self.begun |= self.forward == Forward::Waiting;
        if ending == ForwardResult::Spawned {
            self.child = Some(Child::Running);
        }
        let step = role.index.filter(|_| self.committed != Some(false))?;
        Some(match ending {
            ForwardResult::Rejected(cause) => Signal::Rejected {
                step,
                begun: self.begun,
                cause,
            },
            ForwardResult::Waits | ForwardResult::Spawned => Signal::Waiting {
                step,
                child: None,
                has_pivot_begun: role.pivot,
            },
            ForwardResult::Succeeded | ForwardResult::Skipped => {
                let skipped = self.forward == Forward::Skipped;
                let completes = !skipped && (role.methods.completes || self.child.is_some());
                let own = if completes {
                    StepSet::of(step)
                } else {
                    StepSet::EMPTY
                };
                Signal::Succeeded {
                    step,
                    skipped,
                    completing: self.completing | own,
                }
            }
        })
    }

    /// The compensation or completion has run.
    pub fn verdict_carried_out(&mut self) {
        self.in_flight = false;
        self.closed = true;
    }

    /// See [`NextAction::Announce`].
    pub fn announced(&mut self) {
        self.announced = true;
    }

    /// A result has come from outside. If it is accepted, keep it for [`NextAction::Finish`].
    pub fn finish(&mut self) -> Finish {
        if self.answered || !self.is_open() {
            Finish::Duplicate
        } else if self.committed == Some(false) {
            Finish::TooLate
        } else {
            self.answered = true;
            Finish::Accepted
        }
    }

    /// Whether the forward phase has no result yet.
    pub fn is_open(&self) -> bool {
        matches!(
            self.forward,
            Forward::Idle | Forward::Waiting | Forward::ChildReady
        )
    }

    /// Whether the step waits for a `finish`.
    pub fn awaits_finish(&self) -> bool {
        self.forward == Forward::Waiting && self.child.is_none() && self.committed.is_none()
    }

    /// Whether it has heard the saga's verdict.
    pub fn has_verdict(&self) -> bool {
        self.committed.is_some()
    }

    /// Whether the saga is known to be aborted.
    pub fn is_aborted(&self) -> bool {
        self.committed == Some(false)
    }

    /// See [`NextAction::SendVerdictToChild`].
    pub fn verdict_sent_to_child(&mut self) {
        self.child = Some(Child::Told);
    }

    /// Every step of the child has succeeded.
    pub fn child_ready(&mut self) {
        if self.forward == Forward::Waiting {
            self.forward = Forward::ChildReady;
        }
    }

    /// The child is settled.
    pub fn child_settled(&mut self) {
        self.child = Some(Child::Ended);
    }
}

fn announce(role: &Role, signal: fn(StepIndex) -> Signal) -> Option<NextAction> {
    role.index.map(signal).map(NextAction::Announce)
}
