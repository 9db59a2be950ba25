//! One run of a saga as its events tell it, and the promises that concern it alone.

use std::collections::BTreeMap;
use std::time::Duration;

use pavane_protocol::{
    ActionTaken, Cause, Envelope, Notice, RawVerdict, SagaRef, Signal, StepIndex, StepSet,
    Timestamp, Topic,
};

use super::probe::Calls;

/// More than the clocks differ by.
const SLACK: Duration = Duration::from_secs(3600);

pub(super) struct Run {
    pub saga: SagaRef,
    /// Where in the history its first event is, and that event's time.
    pub first_place: usize,
    pub began: Timestamp,
    pub decision: Option<RawVerdict>,
    pub ended_at: Option<Timestamp>,
    pub succeeded: StepSet,
    pub answered: StepSet,
    skipped: StepSet,
    /// The steps that have promised a completion.
    completing: StepSet,
    /// The steps that are child sagas.
    pub spawned: StepSet,
    /// When each step began to wait.
    waiting: BTreeMap<StepIndex, Timestamp>,
    /// Where in the history each step succeeded.
    succeeded_at: BTreeMap<StepIndex, usize>,
    /// Where each step first settled, and how often it has.
    settled_at: BTreeMap<StepIndex, (usize, usize)>,
    /// The verdict was said again. A step may then announce its settlement whenever that is delivered.
    was_reminded: bool,
    /// The verdict left no step anything to do.
    is_verdict_bare: bool,
    /// The steps that an operator has resolved or discarded.
    pub by_hand: StepSet,
    pub called_outside: StepSet,
    pub has_unused_result: bool,
    parked: Option<String>,
    pub broken: Vec<String>,
}

impl Run {
    pub fn new(saga: SagaRef, first_place: usize, began: Timestamp) -> Self {
        Self {
            saga,
            first_place,
            began,
            decision: None,
            ended_at: None,
            succeeded: StepSet::EMPTY,
            answered: StepSet::EMPTY,
            skipped: StepSet::EMPTY,
            completing: StepSet::EMPTY,
            spawned: StepSet::EMPTY,
            waiting: BTreeMap::new(),
            succeeded_at: BTreeMap::new(),
            settled_at: BTreeMap::new(),
            was_reminded: false,
            is_verdict_bare: false,
            by_hand: StepSet::EMPTY,
            called_outside: StepSet::EMPTY,
            has_unused_result: false,
            parked: None,
            broken: Vec::new(),
        }
    }

    pub fn is_committed(&self) -> bool {
        self.decision == Some(RawVerdict::Commit)
    }

    pub fn is_aborted(&self) -> bool {
        matches!(self.decision, Some(RawVerdict::Abort(_)))
    }

    pub fn require(&mut self, holds: bool, promise: &str, step: Option<StepIndex>, problem: &str) {
        if !holds {
            let step = step
                .map(|step| format!(", step {}", self.saga.plan.step(step).name))
                .unwrap_or_default();
            self.broken.push(format!(
                "{promise}: {} {:?}{step}: {problem}",
                self.saga.kind, self.saga.id
            ));
        }
    }

    /// Takes in the event at this place in the history.
    pub fn read(&mut self, event: &Envelope, place: usize) {
        match (event.topic(), event.signal()) {
            (_, Ok(Some(signal))) => self.hear(signal, place, event.time),
            (Topic::Verdict(_), _) => {
                self.was_reminded = true;
                if let (
                    Ok(Signal::Verdict {
                        verdict: decision, ..
                    }),
                    Some(first),
                ) = (event.payload.body.parse(), &self.decision)
                {
                    self.require(
                        decision == *first,
                        "P2",
                        None,
                        "its verdict was another when it was said again",
                    );
                }
            }
            (Topic::Notice(_), _) => match event.payload.body.parse() {
                Ok(Notice::Parked(trouble)) => {
                    self.has_unused_result |=
                        trouble.handler == crate::record::built_in::UNUSED_RESULT;
                    self.parked = Some(trouble.error);
                }
                Ok(Notice::CommandAnswered {
                    intervention: Some(intervention),
                    ..
                }) => {
                    if let Some(step) = intervention.step
                        && intervention.action != ActionTaken::Retried
                    {
                        self.by_hand |= StepSet::of(step);
                    }
                }
                _ => {}
            },
            _ => {}
        }
    }

    /// Each event is here once, so a second signal of a kind is a second decision.
    fn hear(&mut self, signal: Signal, place: usize, time: Timestamp) {
        if signal.settled_verdict(&self.saga.plan).is_some() {
            self.ended_at = Some(time);
        }
        match signal {
            Signal::Succeeded {
                step,
                skipped,
                completing,
            } => {
                self.answer(step);
                self.succeeded_at.insert(step, place);
                self.succeeded |= StepSet::of(step);
                self.completing |= completing;
                if skipped {
                    self.skipped |= StepSet::of(step);
                }
            }
            Signal::Rejected { step, .. } => {
                self.answer(step);
                self.require(
                    self.saga.plan.may_reject(step),
                    "P3",
                    Some(step),
                    "it rejected past the pivot",
                );
            }
            Signal::Waiting { step, child, .. } => {
                self.waiting.entry(step).or_insert(time);
                if child.is_some() {
                    self.spawned |= StepSet::of(step);
                }
            }
            Signal::Verdict {
                verdict: decision,
                settled,
            } => {
                self.require(
                    self.decision.is_none(),
                    "P2, P8",
                    None,
                    "it has two verdicts",
                );
                self.decision = Some(decision);
                self.is_verdict_bare = settled.covers(self.saga.plan.all());
            }
            Signal::Completed(step) | Signal::Compensated(step) => {
                self.settled_at.entry(step).or_insert((place, 0)).1 += 1
            }
            _ => {}
        }
    }

    fn answer(&mut self, step: StepIndex) {
        self.require(
            !self.answered.contains(step),
            "P1, P8",
            Some(step),
            "it was decided twice",
        );
        self.answered |= StepSet::of(step);
    }

    /// Each step was settled once, after it had run and after the steps below it.
    pub fn check_order(&mut self, history: &[Envelope]) {
        // One service's events may be published out of order, but their ids are in the order of their commits.
        let is_before = |a: usize, b: usize| {
            if history[a].source == history[b].source {
                history[a].id < history[b].id
            } else {
                a < b
            }
        };
        for (step, (settled_at, times)) in self.settled_at.clone() {
            self.require(
                times == 1 || self.was_reminded,
                "P1, P8",
                Some(step),
                "it was settled twice",
            );
            let Some(&ran_at) = self.succeeded_at.get(&step) else {
                continue;
            };
            self.require(
                is_before(ran_at, settled_at),
                "P4",
                Some(step),
                "it ran after it was settled",
            );
            let below = self
                .saga
                .plan
                .children(step)
                .iter()
                .filter(|&child| self.succeeded.contains(child));
            let mut settlements = below.map(|child| self.settled_at.get(&child));
            let is_in_order =
                settlements.all(|child| child.is_some_and(|&(at, _)| is_before(at, settled_at)));
            drop(settlements);
            self.require(
                is_in_order || self.is_committed(),
                "P3",
                Some(step),
                "it was settled before a step below it",
            );
        }
    }

    pub fn check_verdict(&mut self) {
        let plan = self.saga.plan.clone();
        match self.decision.clone() {
            None => {}
            Some(RawVerdict::Commit) => {
                self.require(
                    self.succeeded == plan.all(),
                    "P3",
                    None,
                    "it was committed with a step missing",
                );
            }
            Some(RawVerdict::Abort(cause)) => {
                let has_pivoted = plan
                    .pivot()
                    .is_some_and(|pivot| self.succeeded.contains(pivot));
                let is_past_pivot =
                    plan.is_irrevocable() || (has_pivoted && cause != Cause::Parent);
                self.require(!is_past_pivot, "P3", None, "it was aborted past the pivot");
                // Only the first step's own rejection leaves no step anything to do.
                let has_begun = !self.is_verdict_bare || self.answered.contains(0);
                self.require(
                    has_begun,
                    "P2",
                    None,
                    "an abort was announced for a run that never began",
                );
                // The first step's settlement is part of the saga's end.
                let is_undone = self
                    .succeeded
                    .iter()
                    .all(|step| step == 0 || self.settled_at.contains_key(&step));
                self.require(
                    is_undone || self.ended_at.is_none(),
                    "P3",
                    None,
                    "a step that ran was not undone",
                );
            }
        }
    }

    /// What the step's methods promised has been carried out, and not only announced.
    pub fn check_calls(&mut self, step: StepIndex, calls: Calls) {
        if calls.forward > 0 {
            self.called_outside |= StepSet::of(step);
        }
        if self.ended_at.is_none() || self.by_hand.contains(step) || self.spawned.contains(step) {
            return;
        }
        if self.is_committed() {
            let holds = calls.completed || !self.completing.contains(step) || calls.succeeded == 0;
            self.require(
                holds,
                "P3",
                Some(step),
                "it promised a completion, which never ran",
            );
        } else if !calls.compensated {
            let may_have_acted = calls.left_with_undo && calls.forward > calls.refused;
            self.require(
                !may_have_acted,
                "P5",
                Some(step),
                "it may have reached the outside, and was not compensated",
            );
            let has_acted = (self.succeeded - self.skipped).contains(step);
            let has_promised = calls.succeeded > 0 && calls.succeeded_with_undo == calls.succeeded;
            self.require(
                !(has_acted && has_promised),
                "P3",
                Some(step),
                "it promised a compensation, which never ran",
            );
        }
    }

    /// The steps that could run and have no result, provided that each has begun to wait and may go on waiting.
    pub fn waiting_steps(&self, now: Timestamp) -> Option<Vec<StepIndex>> {
        let plan = &self.saga.plan;
        let has_pivoted = plan.is_irrevocable()
            || plan.pivot().is_some_and(|pivot| {
                self.succeeded.contains(pivot) || self.waiting.contains_key(&pivot)
            });
        let is_late = |deadline: Option<Timestamp>| {
            !has_pivoted && deadline.is_some_and(|at| at + SLACK < now)
        };
        if self.decision.is_some() || self.answered != self.succeeded || is_late(self.saga.deadline)
        {
            return None;
        }
        let mut steps = Vec::new();
        for step in (plan.all() - self.answered)
            .iter()
            .filter(|&step| self.succeeded.covers(plan.step(step).parents))
        {
            let since = *self.waiting.get(&step)?;
            if is_late(plan.step(step).deadline.map(|limit| since + limit)) {
                return None;
            }
            steps.push(step);
        }
        Some(steps)
    }

    pub fn report_unsettled(&mut self) {
        let cause = self
            .parked
            .clone()
            .map_or("it never settled".into(), |error| {
                format!("it is parked: {error}")
            });
        self.require(false, "P6", None, &cause);
    }
}
