//! What is fixed about a participant: its place in the plan, and the methods that it has.

use crate::{Plan, StepIndex, StepSet};

/// What a handler does about a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct VerdictMethods {
    /// It has a compensation, which runs after an abort.
    pub compensates: bool,
    /// It compensates without waiting for the steps downstream.
    pub early: bool,
    /// It has a completion, which runs after a commit.
    pub completes: bool,
}

/// A handler's place in one plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    /// The step's position, or `None` for a guest.
    pub(super) index: Option<StepIndex>,
    /// The steps directly upstream, whose successes trigger this one.
    pub(super) parents: StepSet,
    /// The steps directly downstream, which compensate before this one.
    pub(super) children: StepSet,
    pub(super) is_pivot: bool,
    /// See [`Plan::may_reject`].
    pub(super) may_reject: bool,
    pub(super) methods: VerdictMethods,
}

impl Role {
    /// The role of the step at `index` in the plan.
    pub fn step(plan: &Plan, index: StepIndex, methods: VerdictMethods) -> Self {
        let step = plan.step(index);
        Self {
            index: Some(index),
            parents: step.parents,
            children: plan.children(index),
            is_pivot: step.pivot,
            may_reject: plan.may_reject(index),
            methods,
        }
    }

    /// The role of a guest, which joins a saga from outside its plan. Nobody waits for a guest.
    pub fn guest(methods: VerdictMethods) -> Self {
        Self {
            index: None,
            parents: StepSet::EMPTY,
            children: StepSet::EMPTY,
            is_pivot: false,
            may_reject: false,
            methods,
        }
    }

    /// The step's position in the plan, or `None` for a guest.
    pub fn index(&self) -> Option<StepIndex> {
        self.index
    }

    /// Whether this is a step past the point of no return, which is retried until it succeeds.
    pub fn must_succeed(&self) -> bool {
        self.index.is_some() && !self.may_reject
    }

    /// Whether this is one of the given steps. A guest never is.
    pub(super) fn is_among(&self, steps: StepSet) -> bool {
        self.index.is_some_and(|index| steps.contains(index))
    }
}
