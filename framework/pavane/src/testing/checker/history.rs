//! What the published events tell about one run of a saga.

use std::collections::BTreeMap;

use pavane_protocol::{
    ActionTaken, Envelope, Name, Notice, RawVerdict, SagaRef, Signal, StepIndex, StepSet,
    Timestamp, Topic,
};

use super::Sagas;
use crate::record::built_in;
use pavane_protocol::handler_name;

/// Sorts the events by saga. A *position* is an index into `history`.
pub(super) fn read_all(history: &[Envelope]) -> Sagas {
    let mut sagas = Sagas::new();
    for (position, event) in history.iter().enumerate() {
        if let Some(saga) = &event.saga {
            sagas
                .entry(saga.run)
                .or_insert_with(|| SagaHistory::new(saga.clone(), position, event.time))
                .read(event, position);
        }
    }
    sagas
}

pub(super) struct SagaHistory {
    pub saga: SagaRef,
    /// The position and the time of its first event.
    pub first_position: usize,
    pub began_at: Timestamp,

    pub verdict: Option<RawVerdict>,
    /// The steps that, according to the verdict, have nothing to do about it.
    pub excused: StepSet,
    /// The owner repeated the verdict. A step may then announce its settlement again for each
    /// repetition.
    pub verdict_was_repeated: bool,
    pub settled_at: Option<Timestamp>,

    /// The steps that have succeeded or rejected.
    pub answered: StepSet,
    pub succeeded: StepSet,
    /// The position at which each step succeeded.
    pub success_positions: BTreeMap<StepIndex, usize>,
    pub skipped: StepSet,
    /// The steps that have promised a completion.
    pub completing: StepSet,
    /// When each step began to wait for an outside call, a `finish` or a child saga.
    pub waiting_since: BTreeMap<StepIndex, Timestamp>,
    /// The id of each step's child saga.
    pub child_ids: BTreeMap<StepIndex, String>,
    /// The steps that have announced their completion or compensation.
    pub settlements: BTreeMap<StepIndex, Settlement>,

    /// The steps that an operator has resolved or discarded.
    pub handled_by_operator: StepSet,
    /// The steps whose forward method was started as an outside call. Events do not tell this, so
    /// the rules fill it in.
    pub called_outside: StepSet,
    /// A result that was given to `finish` has been parked, because its step had no use for it.
    pub has_unused_result: bool,

    pub violations: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Settlement {
    pub first_position: usize,
    pub announcements: usize,
}

impl SagaHistory {
    fn new(saga: SagaRef, first_position: usize, began_at: Timestamp) -> Self {
        Self {
            saga,
            first_position,
            began_at,
            verdict: None,
            excused: StepSet::EMPTY,
            verdict_was_repeated: false,
            settled_at: None,
            answered: StepSet::EMPTY,
            succeeded: StepSet::EMPTY,
            success_positions: BTreeMap::new(),
            skipped: StepSet::EMPTY,
            completing: StepSet::EMPTY,
            waiting_since: BTreeMap::new(),
            child_ids: BTreeMap::new(),
            settlements: BTreeMap::new(),
            handled_by_operator: StepSet::EMPTY,
            called_outside: StepSet::EMPTY,
            has_unused_result: false,
            violations: Vec::new(),
        }
    }

    pub fn is_committed(&self) -> bool {
        self.verdict == Some(RawVerdict::Commit)
    }

    pub fn is_aborted(&self) -> bool {
        matches!(self.verdict, Some(RawVerdict::Abort(_)))
    }

    pub fn is_settled(&self) -> bool {
        self.settled_at.is_some()
    }

    /// The name of the handler that serves a step.
    pub fn handler_of(&self, step: StepIndex) -> Name {
        handler_name::step(&self.saga.kind, &self.saga.plan.step(step).name)
    }

    /// The steps that have no result, although the steps upstream of them have succeeded.
    pub fn runnable_steps(&self) -> Vec<StepIndex> {
        let plan = &self.saga.plan;
        let unanswered = plan.all() - self.answered;
        unanswered
            .iter()
            .filter(|&step| self.succeeded.covers(plan.step(step).parents))
            .collect()
    }

    /// The history of a step's child saga.
    pub fn child<'s>(&self, step: StepIndex, sagas: &'s Sagas) -> Option<&'s SagaHistory> {
        let id = self.saga.run.child_id(&self.saga.plan.step(step).name);
        sagas.values().rfind(|child| child.saga.id == id)
    }

    pub fn is_child_of(&self, parent: &SagaHistory) -> bool {
        self.saga.id.starts_with(&parent.saga.run.child_id(""))
    }

    /// Records that the saga has broken a promise.
    pub fn report(&mut self, promise: &str, problem: &str) {
        let SagaRef { kind, id, .. } = &self.saga;
        self.violations
            .push(format!("{promise}: {kind} {id:?}: {problem}"));
    }

    /// Records that one of the saga's steps has broken a promise.
    pub fn report_step(&mut self, promise: &str, step: StepIndex, problem: &str) {
        let SagaRef { kind, id, plan, .. } = &self.saga;
        let step = &plan.step(step).name;
        self.violations
            .push(format!("{promise}: {kind} {id:?}, step {step}: {problem}"));
    }

    fn read(&mut self, event: &Envelope, position: usize) {
        if let Ok(Some(signal)) = event.signal() {
            self.read_signal(signal, position, event.time);
            return;
        }
        match event.topic() {
            Topic::Verdict(_) => self.read_repeated_verdict(event),
            Topic::Notice(_) => {
                if let Ok(notice) = event.payload.body.parse() {
                    self.read_notice(notice);
                }
            }
            _ => {}
        }
    }

    /// The history has each event once. So a second result or verdict is no redelivery, but was
    /// decided a second time.
    fn read_signal(&mut self, signal: Signal, position: usize, time: Timestamp) {
        if signal.settled_verdict(&self.saga.plan).is_some() {
            self.settled_at = Some(time);
        }

        match signal {
            Signal::Succeeded {
                step,
                skipped,
                completing,
            } => {
                self.read_result(step);
                self.success_positions.insert(step, position);
                self.succeeded |= StepSet::of(step);
                self.completing |= completing;
                if skipped {
                    self.skipped |= StepSet::of(step);
                }
            }
            Signal::Rejected { step, .. } => {
                self.read_result(step);
                if !self.saga.plan.may_reject(step) {
                    self.report_step("P3", step, "it rejected past the pivot");
                }
            }
            Signal::Waiting { step, child, .. } => {
                self.waiting_since.entry(step).or_insert(time);
                if let Some((_kind, id)) = child {
                    self.child_ids.insert(step, id);
                }
            }
            Signal::Verdict { verdict, settled } => {
                if self.verdict.is_some() {
                    self.report("P2, P8", "it has two verdicts");
                }
                self.verdict = Some(verdict);
                self.excused = settled;
            }
            Signal::Completed(step) | Signal::Compensated(step) => {
                let settlement = self.settlements.entry(step).or_insert(Settlement {
                    first_position: position,
                    announcements: 0,
                });
                settlement.announcements += 1;
            }
            _ => {}
        }
    }

    fn read_result(&mut self, step: StepIndex) {
        if self.answered.contains(step) {
            self.report_step("P1, P8", step, "it was decided twice");
        }
        self.answered |= StepSet::of(step);
    }

    fn read_repeated_verdict(&mut self, event: &Envelope) {
        self.verdict_was_repeated = true;
        if let Ok(Signal::Verdict { verdict, .. }) = event.payload.body.parse()
            && let Some(first) = &self.verdict
            && verdict != *first
        {
            self.report("P2", "its verdict was another when it was said again");
        }
    }

    fn read_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Parked(failure) => {
                self.has_unused_result |= failure.handler == built_in::UNUSED_RESULT
            }
            Notice::CommandAnswered {
                intervention: Some(intervention),
                ..
            } => {
                if let Some(step) = intervention.step
                    && intervention.action != ActionTaken::Retried
                {
                    self.handled_by_operator |= StepSet::of(step);
                }
            }
            _ => {}
        }
    }
}
