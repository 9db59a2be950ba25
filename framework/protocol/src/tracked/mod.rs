//! What an observer, such as the tracker, knows of one run of a saga.
//!
//! The facts come from the run's events, and from the services' stores if the events have expired.
//! Each field only grows, by a union or a minimum. So the events give the same result in any order,
//! with duplicates or without.

mod status;

use std::collections::{BTreeMap, BTreeSet};

pub use self::status::{Status, StepState};
use crate::{
    Envelope, EventId, Name, Notice, RawVerdict, SagaRef, SagaReport, Signal, StepIndex,
    StepProgress, StepReport, StepSet, Timestamp, Topic,
};

/// One run of a saga, as its events tell it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrackedSaga {
    /// The saga and its run.
    pub saga: SagaRef,
    /// The time of its first event.
    pub started: Timestamp,
    /// The verdict, once there is one.
    pub verdict: Option<RawVerdict>,
    /// When the last step was settled.
    pub settled_at: Option<Timestamp>,
    /// The service that runs each step, as far as the events show.
    pub services: BTreeMap<StepIndex, Name>,
    /// When each step succeeded or rejected.
    pub answered_at: BTreeMap<StepIndex, Timestamp>,
    /// The id of the earliest trace, with the time of the event that carried it.
    pub trace: Option<(Timestamp, Name)>,
    /// The steps that succeeded or were skipped.
    pub succeeded: StepSet,
    /// The steps that had nothing to do.
    pub skipped: StepSet,
    /// The steps that rejected.
    pub rejected: StepSet,
    /// The steps that have waited for an outside call, a `finish` or a child saga.
    pub waiting: StepSet,
    /// The steps that have nothing more to do about the verdict.
    pub settled: StepSet,
    /// The steps whose compensation or completion an operator dropped.
    pub discarded: StepSet,
    /// Whether the owner has announced that the saga is overdue.
    pub overdue: bool,
    /// Each event that announced parked work, with the step that was parked.
    pub parked: BTreeMap<EventId, StepIndex>,
    /// Those of these events whose work is no longer parked.
    pub unparked: BTreeSet<EventId>,
}

impl TrackedSaga {
    /// A run of which no event has been seen yet.
    pub fn new(saga: SagaRef) -> Self {
        Self {
            saga,
            started: Timestamp::MAX,
            verdict: None,
            settled_at: None,
            services: BTreeMap::new(),
            answered_at: BTreeMap::new(),
            trace: None,
            succeeded: StepSet::EMPTY,
            skipped: StepSet::EMPTY,
            rejected: StepSet::EMPTY,
            waiting: StepSet::EMPTY,
            settled: StepSet::EMPTY,
            discarded: StepSet::EMPTY,
            overdue: false,
            parked: BTreeMap::new(),
            unparked: BTreeSet::new(),
        }
    }

    /// Takes in an event of this run. An event with another plan is ignored.
    pub fn fold(&mut self, event: &Envelope) {
        let Some(saga) = &event.saga else {
            return;
        };
        if saga.plan != self.saga.plan {
            return;
        }

        self.started = self.started.min(event.time);
        if let Some(id) = event.trace.id() {
            keep_least(&mut self.trace, (event.time, id.into()));
        }

        if let Ok(Some(signal)) = event.signal() {
            // Any service may ask for an abort. The other signals without a step are from the
            // owner, which is the service of the first step.
            if !matches!(signal, Signal::Cancel(_)) {
                self.record_service(signal.step().unwrap_or(0), &event.source);
            }
            self.fold_signal(signal, event.time);
            return;
        }
        match event.topic() {
            Topic::Verdict(_) => self.fold_reminder(event),
            Topic::Notice(_) => self.fold_notice(event),
            _ => {}
        }
    }

    /// Takes in what the store of the service `owner` holds of this run.
    pub fn merge_owner_report(&mut self, owner: &Name, report: &SagaReport) {
        if report.saga.plan != self.saga.plan {
            return;
        }
        self.record_service(0, owner);
        self.started = self.started.min(report.started);
        self.settled |= report.settled & self.saga.plan.all();
        // A verdict from the stream is kept, because only that one has the body of a rejection.
        if self.verdict.is_none() {
            self.verdict.clone_from(&report.verdict);
        }
        if let Some(settled_at) = report.settled_at {
            keep_least(&mut self.settled_at, settled_at);
        }
    }

    /// Takes in what a service's store holds of one step of this run.
    pub fn merge_step_report(&mut self, service: &Name, report: &StepReport) {
        let Some(step) = self.saga.plan.find(&report.step) else {
            return;
        };
        self.record_service(step, service);

        if report.progress != StepProgress::Open {
            self.succeeded |= self.saga.plan.ancestors(step);
        }
        match report.progress {
            StepProgress::Open => {}
            StepProgress::Waiting => self.waiting.insert(step),
            StepProgress::Succeeded => self.succeeded.insert(step),
            StepProgress::Skipped => {
                self.succeeded.insert(step);
                self.skipped.insert(step);
            }
            StepProgress::Rejected => self.rejected.insert(step),
        }
        if let Some(parking) = report.parking {
            self.parked.insert(parking, step);
        }
    }

    fn fold_signal(&mut self, signal: Signal, time: Timestamp) {
        if signal.settled_verdict(&self.saga.plan).is_some() {
            keep_least(&mut self.settled_at, time);
        }
        match signal {
            Signal::Succeeded { step, skipped, .. } => {
                self.record_answer_time(step, time);
                self.succeeded |= StepSet::of(step) | self.saga.plan.ancestors(step);
                if skipped {
                    self.skipped.insert(step);
                }
            }
            Signal::Rejected { step, .. } => {
                self.record_answer_time(step, time);
                self.rejected.insert(step);
            }
            Signal::Waiting { step, .. } => self.waiting.insert(step),
            Signal::Verdict { verdict, settled } => {
                self.verdict = Some(verdict);
                self.settled |= settled & self.saga.plan.all();
            }
            Signal::Completed(step) | Signal::Compensated(step) => self.settled.insert(step),
            Signal::Overdue(_) => self.overdue = true,
            Signal::Settled(verdict) => {
                self.verdict = Some(verdict);
                self.settled = self.saga.plan.all();
            }
            Signal::Cancel(_) | Signal::CancelPivot(_) => {}
        }
    }

    fn fold_reminder(&mut self, event: &Envelope) {
        let Ok(reminder @ Signal::Verdict { .. }) = event.payload.body.parse() else {
            return;
        };
        // A reminder for a saga that is already settled would give the wrong time for that.
        if reminder.settled_verdict(&self.saga.plan).is_none() {
            self.fold_signal(reminder, event.time);
        }
    }

    fn fold_notice(&mut self, event: &Envelope) {
        let Ok(notice) = event.payload.body.parse() else {
            return;
        };
        let plan_steps = self.saga.plan.all();
        match notice {
            Notice::Parked(failure) => {
                if let Some(step) = failure.step
                    && plan_steps.contains(step)
                {
                    self.record_service(step, &event.source);
                    self.parked.insert(event.id, step);
                }
            }
            Notice::Unparked(parking) => {
                self.unparked.insert(parking);
            }
            Notice::CommandAnswered {
                intervention: Some(intervention),
                ..
            } => {
                if let Some(step) = intervention.discarded_step()
                    && plan_steps.contains(step)
                {
                    self.discarded.insert(step);
                }
            }
            _ => {}
        }
    }

    /// If two services speak for one step, the lesser name is kept, whichever was seen first.
    fn record_service(&mut self, step: StepIndex, service: &Name) {
        let known = self.services.entry(step).or_insert_with(|| service.clone());
        if service < known {
            known.clone_from(service);
        }
    }

    fn record_answer_time(&mut self, step: StepIndex, time: Timestamp) {
        let earliest = self.answered_at.entry(step).or_insert(time);
        *earliest = time.min(*earliest);
    }
}

fn keep_least<T: Ord>(least: &mut Option<T>, value: T) {
    if least.as_ref().is_none_or(|least| value < *least) {
        *least = Some(value);
    }
}
