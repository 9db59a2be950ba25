//! Derives a participant's next piece of work from what it knows. Nothing here changes its state.

use super::{Child, Forward, Participant, Role};
use crate::{Cause, Phase, Signal, StepIndex, VerdictKind};

/// What a participant has to do now.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NextAction {
    /// Run this method of the handler. Then call [`Participant::end_forward`] for the phases
    /// `Forward` and `Then`, and [`Participant::verdict_carried_out`] for the others.
    Run(Phase),
    /// Call [`Participant::end_forward`] with the result that [`Participant::finish`] accepted.
    Finish,
    /// Call [`Participant::end_forward`] with this rejection, without running anything.
    Reject(Cause),
    /// Pass the verdict to the child saga. Then call [`Participant::verdict_sent_to_child`].
    SendVerdictToChild(VerdictKind),
    /// Publish this signal. Then call [`Participant::announced`].
    Announce(Signal),
}

/// How far a participant has got in completing or compensating.
enum VerdictWork {
    /// This has to be done next.
    Due(NextAction),
    /// The child saga has the verdict, and is not settled yet.
    WaitingForChild,
    Done,
}

impl Participant {
    /// The work to do now, or `None` if the participant is waiting or has finished.
    ///
    /// Asking changes nothing, so after a failed attempt the same work is returned again.
    pub fn next_action(&self, role: &Role) -> Option<NextAction> {
        if self.is_in_flight || self.has_announced {
            return None;
        }
        if role.is_among(self.settled) {
            return self.next_when_counted_as_settled(role);
        }
        if self.has_outside_result && self.has_begun && self.is_open() {
            return Some(NextAction::Finish);
        }
        if self.is_aborted() {
            return self.next_after_abort(role);
        }

        match self.forward {
            Forward::Idle => self.next_before_result(role),
            Forward::ChildReady => Some(NextAction::Run(Phase::Then)),
            Forward::Succeeded if self.verdict == Some(VerdictKind::Commit) => {
                self.next_after_commit(role)
            }
            Forward::Succeeded | Forward::Waiting | Forward::Skipped | Forward::Rejected => None,
        }
    }

    fn next_before_result(&self, role: &Role) -> Option<NextAction> {
        // A pivot that is asked to reject does so whether it has been triggered or not.
        if let Some(cause) = &self.cancel_request
            && !self.has_begun
        {
            return Some(NextAction::Reject(cause.clone()));
        }
        if !self.is_triggered(role) {
            return None;
        }
        Some(NextAction::Run(Phase::Forward))
    }

    fn is_triggered(&self, role: &Role) -> bool {
        if role.parents.is_empty() {
            self.has_direct_trigger
        } else {
            self.succeeded_parents.covers(role.parents)
        }
    }

    fn next_after_commit(&self, role: &Role) -> Option<NextAction> {
        // A commit counts as settled every step that promised no completion. This step is not among
        // them, so it owes one even if this build lacks the method, unless its child saga does it.
        let has_promised = role.index.is_some() && self.child.is_none();
        let owes_completion = role.methods.completes || has_promised;

        match self.verdict_work(VerdictKind::Commit, owes_completion) {
            VerdictWork::Due(action) => Some(action),
            VerdictWork::WaitingForChild => None,
            VerdictWork::Done => announce(role, Signal::Completed),
        }
    }

    fn next_after_abort(&self, role: &Role) -> Option<NextAction> {
        let has_run = self.may_have_had_effect();
        // A step that never started has triggered nothing downstream, so it need not wait. One
        // that was skipped has, and its own signal tells the steps upstream that they may go ahead.
        if !has_run && self.forward != Forward::Skipped {
            return announce(role, Signal::Compensated);
        }

        let is_downstream_settled = self.settled.covers(role.children);
        if !is_downstream_settled && !role.methods.early {
            return None;
        }

        match self.verdict_work(VerdictKind::Abort, has_run && role.methods.compensates) {
            VerdictWork::Due(action) => Some(action),
            VerdictWork::Done if is_downstream_settled => announce(role, Signal::Compensated),
            // A step that compensated early still waits for those downstream before it says so.
            VerdictWork::Done | VerdictWork::WaitingForChild => None,
        }
    }

    /// The owner does not wait for this step, which normally has nothing to do.
    ///
    /// The exception is a step that ran here while another store rejected in its name. The abort
    /// then counts it as settled, and it must compensate all the same.
    fn next_when_counted_as_settled(&self, role: &Role) -> Option<NextAction> {
        if !self.is_aborted() || !self.may_have_had_effect() {
            return None;
        }
        match self.verdict_work(VerdictKind::Abort, role.methods.compensates) {
            VerdictWork::Due(action) => Some(action),
            VerdictWork::WaitingForChild | VerdictWork::Done => None,
        }
    }

    fn may_have_had_effect(&self) -> bool {
        self.has_begun || self.forward == Forward::Succeeded
    }

    /// What is left of carrying out the verdict: first in the child saga, then by the handler's
    /// own method if it owes one.
    fn verdict_work(&self, verdict: VerdictKind, owes_method: bool) -> VerdictWork {
        match self.child {
            Some(Child::Running) => {
                return VerdictWork::Due(NextAction::SendVerdictToChild(verdict));
            }
            Some(Child::HasVerdict) => return VerdictWork::WaitingForChild,
            Some(Child::Settled) | None => {}
        }
        if !owes_method || self.has_carried_out_verdict {
            return VerdictWork::Done;
        }
        VerdictWork::Due(NextAction::Run(match verdict {
            VerdictKind::Commit => Phase::Complete,
            VerdictKind::Abort => Phase::Compensate,
        }))
    }
}

/// Announces that a step is settled. A guest announces nothing, since nobody waits for it.
fn announce(role: &Role, signal: fn(StepIndex) -> Signal) -> Option<NextAction> {
    let step = role.index?;
    Some(NextAction::Announce(signal(step)))
}
