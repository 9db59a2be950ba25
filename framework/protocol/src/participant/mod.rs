//! The state machine of a participant, which is one step or guest in one run of a saga.
//!
//! ```text
//! The forward phase, which starts once the participant is triggered:
//!
//!   Idle --+------------------------------------------+--> Succeeded, Skipped or Rejected
//!          |                                          |
//!          +--> Waiting --+-- `finish`, or the -------+
//!                         |   child saga aborts       |
//!                         |                           |
//!                         +--> ChildReady -- `then` --+
//!
//! The verdict, of which an abort may arrive in any of those states:
//!
//!   commit --------------------------------------> complete ----> announce `completed`
//!   abort --+-- it ran --> wait for downstream --> compensate --> announce `compensated`
//!           +-- it never ran, and now never will ---------------> announce `compensated`
//! ```
//!
//! Signals only add to what a [`Participant`] knows, and [`Participant::next_action`] derives the
//! work from that knowledge. So neither the order of the signals nor duplicates matter.
//!
//! # Calling contract
//!
//! - Keep one [`Participant`] for each handler and run. Make its [`Role`] from the plan that the
//!   run started with.
//! - Give it the run's signals through [`Participant::receive`]. A first step and a guest have no
//!   parents, and are started by [`Participant::trigger`].
//! - After each change, do what [`Participant::next_action`] returns until it returns `None`. Each
//!   [`NextAction`] names the method by which to report that it is done.
//! - Store the new state, the handler's changes and the signals to publish in one transaction.
//! - For an outside call, first call [`Participant::start_call`] and commit. Then report exactly
//!   one of: its result, [`Participant::call_failed`] or [`Participant::call_not_made`].

mod next_action;
mod role;

use serde::{Deserialize, Serialize};

pub use self::next_action::NextAction;
pub use self::role::{Role, VerdictMethods};
use crate::{Cause, Signal, StepIndex, StepProgress, StepSet, VerdictKind};

/// How a run of the forward method ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ForwardResult {
    /// It did its work.
    Succeeded,
    /// It had nothing to do.
    Skipped,
    /// It will never succeed.
    Rejected(Cause),
    /// Its result will come from outside, through [`Participant::finish`].
    Waits,
    /// It started a child saga.
    Spawned,
}

/// What became of a `finish`, which gives a waiting step its result from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// This is the step's result.
    Accepted,
    /// The step already has a result of the same kind, success or rejection. That result stands.
    Duplicate,
    /// The step already has the opposite result, or has ended in another way. That result stands.
    Conflict,
    /// The saga was aborted first.
    TooLate,
    /// The step does not know this run: its trigger is still on its way, or the run is forgotten or
    /// never existed. The result is kept. It is used if the step begins to wait, and is parked for
    /// an operator otherwise.
    Unknown,
}

/// The states of the forward phase in the module's diagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Forward {
    /// No attempt has returned a result.
    #[default]
    Idle,
    /// The step waits for a `finish` or for its child saga.
    Waiting,
    /// Every step of the child saga has succeeded, and the `then` method has yet to run.
    ChildReady,
    Succeeded,
    Skipped,
    Rejected,
}

/// How far a step's child saga has got with the verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Child {
    /// It has not been given the parent's verdict.
    Running,
    HasVerdict,
    Settled,
}

/// What one step or guest knows of one run of a saga.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Participant {
    /// The request of a first step, or the event of a guest, has arrived.
    pub(crate) has_direct_trigger: bool,
    /// The parents whose successes have arrived.
    pub(crate) succeeded_parents: StepSet,
    /// The steps upstream that have work to do after a commit. This step's success passes them on.
    pub(crate) completing: StepSet,
    pub(crate) forward: Forward,
    /// An outside call is running.
    pub(crate) is_in_flight: bool,
    /// An earlier attempt, a wait or a child saga may have had an effect. Nothing clears this.
    pub(crate) has_begun: bool,
    /// A result from outside has been accepted.
    pub(crate) has_outside_result: bool,
    /// Why the owner has asked this step, the pivot, to reject.
    pub(crate) cancel_request: Option<Cause>,
    pub(crate) child: Option<Child>,
    /// An abort here is the fence: the participant can then neither start nor be finished.
    pub(crate) verdict: Option<VerdictKind>,
    /// The steps that are known to be settled, from the verdict and from the steps downstream.
    pub(crate) settled: StepSet,
    /// The compensation or the completion has run.
    pub(crate) has_carried_out_verdict: bool,
    /// The step has published that it is settled.
    pub(crate) has_announced: bool,
}

/// What arrives from elsewhere.
impl Participant {
    /// Records that the request of a first step, or the event of a guest, has arrived.
    pub fn trigger(&mut self) {
        self.has_direct_trigger = true;
    }

    /// Takes in a signal of this run. One that does not concern this role is ignored.
    pub fn receive(&mut self, role: &Role, signal: &Signal) {
        match signal {
            Signal::Succeeded {
                step, completing, ..
            } if role.parents.contains(*step) => {
                self.succeeded_parents.insert(*step);
                self.completing |= *completing;
            }
            Signal::CancelPivot(cause) if role.is_pivot && self.cancel_request.is_none() => {
                self.cancel_request = Some(cause.clone());
            }
            Signal::Verdict { verdict, settled } if self.verdict.is_none() => {
                self.verdict = Some(verdict.kind());
                self.settled |= *settled;
            }
            Signal::Compensated(step) if role.children.contains(*step) => {
                self.settled.insert(*step);
            }
            _ => {}
        }
    }

    /// Takes in a verdict that the owner has published again.
    ///
    /// If the reminder does not list this step as settled, the owner has missed its announcement,
    /// and the step makes it again.
    pub fn receive_reminder(&mut self, role: &Role, reminder: &Signal) {
        self.receive(role, reminder);

        let Signal::Verdict { settled, .. } = reminder else {
            return;
        };
        self.settled |= *settled;
        if role.index.is_some() && !role.is_among(*settled) {
            self.has_announced = false;
        }
    }

    /// Offers a result from outside. If it is accepted, keep it for [`NextAction::Finish`].
    pub fn finish(&mut self) -> Finish {
        if self.has_outside_result || !self.is_open() {
            return Finish::Duplicate;
        }
        if self.is_aborted() {
            return Finish::TooLate;
        }
        self.has_outside_result = true;
        Finish::Accepted
    }

    /// Records that every step of the child saga has succeeded.
    pub fn child_ready(&mut self) {
        if self.forward == Forward::Waiting {
            self.forward = Forward::ChildReady;
        }
    }

    /// Records that the child saga is settled.
    pub fn child_settled(&mut self) {
        self.child = Some(Child::Settled);
    }
}

/// What the caller reports of the work that it does.
impl Participant {
    /// Records that an outside call is about to be made.
    ///
    /// Commit this before making the call, so that after a crash the step is known to have begun.
    pub fn start_call(&mut self) {
        self.is_in_flight = true;
    }

    /// Records that the outside call failed, timed out or was lost. It may have had an effect.
    pub fn call_failed(&mut self) {
        if self.is_in_flight && self.forward == Forward::Idle {
            self.has_begun = true;
        }
        self.is_in_flight = false;
    }

    /// Records that the outside call was never made, and so had no effect.
    pub fn call_not_made(&mut self) {
        self.is_in_flight = false;
    }

    /// A deliberate bug: forgets that a failed call may have had an effect, to show that the
    /// checkers notice.
    #[cfg(any(test, feature = "deliberate-bugs"))]
    pub fn forget_call(&mut self) {
        self.is_in_flight = false;
    }

    /// Records the forward method's result, and returns the signal to publish.
    ///
    /// A guest publishes nothing, and neither does a step that knows of an abort.
    pub fn end_forward(&mut self, role: &Role, result: ForwardResult) -> Option<Signal> {
        self.record_result(&result);

        if self.is_aborted() {
            return None;
        }
        let step = role.index?;
        Some(match result {
            ForwardResult::Succeeded | ForwardResult::Skipped => self.success_signal(role, step),
            ForwardResult::Rejected(cause) => Signal::Rejected {
                step,
                begun: self.has_begun,
                cause,
            },
            ForwardResult::Waits | ForwardResult::Spawned => Signal::Waiting {
                step,
                child: None,
                has_pivot_begun: role.is_pivot,
            },
        })
    }

    /// Records that the compensation or the completion has run.
    pub fn verdict_carried_out(&mut self) {
        self.is_in_flight = false;
        self.has_carried_out_verdict = true;
    }

    /// Records that [`NextAction::SendVerdictToChild`] is done.
    pub fn verdict_sent_to_child(&mut self) {
        self.child = Some(Child::HasVerdict);
    }

    /// Records that [`NextAction::Announce`] is done.
    pub fn announced(&mut self) {
        self.has_announced = true;
    }

    fn record_result(&mut self, result: &ForwardResult) {
        self.is_in_flight = false;
        match result {
            ForwardResult::Succeeded => self.forward = Forward::Succeeded,
            // An earlier attempt may have done the work that this one found no need for.
            ForwardResult::Skipped if self.has_begun => self.forward = Forward::Succeeded,
            ForwardResult::Skipped => self.forward = Forward::Skipped,
            ForwardResult::Rejected(_) => self.forward = Forward::Rejected,
            ForwardResult::Waits => {
                self.forward = Forward::Waiting;
                self.has_begun = true;
            }
            ForwardResult::Spawned => {
                self.forward = Forward::Waiting;
                self.has_begun = true;
                self.child = Some(Child::Running);
            }
        }
    }

    fn success_signal(&self, role: &Role, step: StepIndex) -> Signal {
        let skipped = self.forward == Forward::Skipped;
        let mut completing = self.completing;
        // A step with a child saga has to pass a commit on to it.
        if !skipped && (role.methods.completes || self.child.is_some()) {
            completing.insert(step);
        }
        Signal::Succeeded {
            step,
            skipped,
            completing,
        }
    }
}

/// What the caller may ask.
impl Participant {
    /// How far the forward phase has got.
    pub fn progress(&self) -> StepProgress {
        match self.forward {
            Forward::Idle => StepProgress::Open,
            Forward::Waiting | Forward::ChildReady => StepProgress::Waiting,
            Forward::Succeeded => StepProgress::Succeeded,
            Forward::Skipped => StepProgress::Skipped,
            Forward::Rejected => StepProgress::Rejected,
        }
    }

    /// Whether the forward phase has no result yet.
    pub fn is_open(&self) -> bool {
        matches!(
            self.forward,
            Forward::Idle | Forward::Waiting | Forward::ChildReady
        )
    }

    /// Whether the forward phase did its work, and so may have something to complete or compensate.
    pub fn has_succeeded(&self) -> bool {
        self.forward == Forward::Succeeded
    }

    /// Whether the forward phase ended in a rejection.
    pub fn has_rejected(&self) -> bool {
        self.forward == Forward::Rejected
    }

    /// Whether an earlier attempt, a wait or a child saga may have had an effect.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Whether the saga's verdict has arrived.
    pub fn has_verdict(&self) -> bool {
        self.verdict.is_some()
    }

    /// Whether the saga is known to be aborted.
    pub fn is_aborted(&self) -> bool {
        self.verdict == Some(VerdictKind::Abort)
    }

    /// Whether an outside call is running.
    pub fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }

    /// Whether a forward call should not be made after all, because of an abort or a request to
    /// reject that arrived after [`Self::start_call`].
    pub fn should_skip_call(&self) -> bool {
        let must_reject = self.cancel_request.is_some() && !self.has_begun;
        self.forward == Forward::Idle && (self.is_aborted() || must_reject)
    }

    /// Whether the step waits for a `finish`.
    pub fn awaits_finish(&self) -> bool {
        self.forward == Forward::Waiting && self.child.is_none() && self.verdict.is_none()
    }

    /// Whether a result from outside could never be used any more.
    pub fn has_no_use_for_result(&self) -> bool {
        let will_never_start = self.is_aborted() && !self.has_begun && !self.is_in_flight;
        !self.is_open() || will_never_start
    }

    /// Whether a rejection may end the step. One that may not is parked for an operator.
    pub fn may_reject_now(&self, role: &Role) -> bool {
        let is_begun_pivot = role.is_pivot && self.has_begun;
        self.is_aborted() || (role.may_reject && !is_begun_pivot)
    }

    /// The signal by which a pivot tells the owner that it has begun, and can no longer reject.
    ///
    /// There is none once the pivot has a result to publish instead, or knows of an abort.
    pub fn begun_pivot(&self, role: &Role) -> Option<Signal> {
        if !role.is_pivot || !self.has_begun || !self.is_open() || self.is_aborted() {
            return None;
        }
        Some(Signal::Waiting {
            step: role.index?,
            child: None,
            has_pivot_begun: true,
        })
    }
}
