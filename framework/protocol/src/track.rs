//! The tracker's fold: one saga's picture, from its events, and from the stores where those have expired.
//!
//! Every field only grows, by union or minimum, so any order of the events gives the same picture, with duplicates
//! or without.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Envelope, EventId, Name, Notice, Phase, RawVerdict, SagaRef, SagaReport, Signal, StepIndex,
    StepProgress, StepReport, StepSet, Timestamp, Topic,
};

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As the API spells it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }
    };
}

words! {
    /// Where a saga stands.
    Status {
        /// It has no verdict.
        Running = "running",
        /// It is committed, and not yet settled.
        Completing = "completing",
        /// It is aborted, and not yet settled.
        Compensating = "compensating",
        /// It is committed and settled.
        Completed = "completed",
        /// It is aborted and settled.
        Compensated = "compensated",
        /// A step is parked, or the saga is overdue.
        NeedsAttention = "needs_attention",
    }
}

words! {
    /// Where a step stands.
    StepState {
        /// Its triggers have not all come.
        Pending = "pending",
        /// It is triggered, and has no result.
        Running = "running",
        /// It waits for a call, a `finish` or a child.
        Waiting = "waiting",
        /// It did its work, and there is no verdict.
        Succeeded = "succeeded",
        /// It had nothing to do.
        Skipped = "skipped",
        /// It rejected.
        Rejected = "rejected",
        /// It has yet to do its part of the commit.
        Completing = "completing",
        /// It is committed and settled.
        Completed = "completed",
        /// It has yet to do its part of the abort.
        Compensating = "compensating",
        /// It ran, and was undone.
        Compensated = "compensated",
        /// An operator dropped its compensation or its completion, so nobody has carried that out.
        Discarded = "discarded",
        /// The abort came before it had a result.
        Cancelled = "cancelled",
        /// It waits for a person.
        Parked = "parked",
    }
}

/// One run of a saga, as its events tell it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrackedSaga {
    /// Which saga.
    pub saga: SagaRef,
    /// The time of its first event.
    pub started: Timestamp,
    /// The verdict.
    pub verdict: Option<RawVerdict>,
    /// When every step was settled.
    pub settled_at: Option<Timestamp>,
    /// The service that was heard for each step.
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
    /// The steps that have waited for a call, a `finish` or a child.
    pub waiting: StepSet,
    /// The steps that have nothing more to do about the verdict.
    pub settled: StepSet,
    /// The steps whose compensation or completion an operator dropped.
    pub discarded: StepSet,
    /// Whether the owner has said that it takes too long.
    pub overdue: bool,
    /// Each event that announced a parking, with its step.
    pub parked: BTreeMap<EventId, StepIndex>,
    /// The parkings that are over.
    pub unparked: BTreeSet<EventId>,
}

impl TrackedSaga {
    /// A run of which nothing is known.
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

    /// Takes in an event of this run.
    pub fn fold(&mut self, event: &Envelope) {
        if event
            .saga
            .as_ref()
            .is_none_or(|saga| saga.plan != self.saga.plan)
        {
            return;
        }
        self.started = self.started.min(event.time);
        if let Some(id) = event.trace.id() {
            keep_least(&mut self.trace, (event.time, id.into()));
        }
        if let Ok(Some(signal)) = event.signal() {
            // Any service may ask for an abort. The other signals without a step are the owner's.
            if !matches!(signal, Signal::Cancel(_)) {
                self.served(signal.step().unwrap_or(0), &event.source);
            }
            self.receive(signal, event.time);
        } else if let (Topic::Verdict(_), Ok(verdict @ Signal::Verdict { .. })) =
            (event.topic(), event.payload.body.parse())
        {
            // A verdict that is said again after the saga's end does not tell when that was.
            if verdict.settled_verdict(&self.saga.plan).is_none() {
                self.receive(verdict, event.time);
            }
        } else if let (Topic::Notice(_), Ok(notice)) = (event.topic(), event.payload.body.parse()) {
            match notice {
                Notice::Parked(trouble) => {
                    if let Some(step) = trouble
                        .step
                        .filter(|&step| self.saga.plan.all().contains(step))
                    {
                        self.served(step, &event.source);
                        self.parked.insert(event.id, step);
                    }
                }
                Notice::Unparked(parked) => _ = self.unparked.insert(parked),
                Notice::CommandAnswered {
                    intervention: Some(intervention),
                    ..
                } => {
                    if let Some(step) = intervention
                        .discarded_step()
                        .filter(|&step| self.saga.plan.all().contains(step))
                    {
                        self.discarded |= StepSet::of(step);
                    }
                }
                _ => {}
            }
        }
    }

    /// Takes in what the owner's store holds of this run.
    pub fn merge_owner_report(&mut self, owner: &Name, report: &SagaReport) {
        if report.saga.plan != self.saga.plan {
            return;
        }
        self.served(0, owner);
        self.started = self.started.min(report.started);
        self.settled |= report.settled & self.saga.plan.all();
        // A verdict from the stream is kept, since it has the rejection's body.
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
        self.served(step, service);
        if report.progress != StepProgress::Open {
            self.succeeded |= self.saga.plan.ancestors(step);
        }
        match report.progress {
            StepProgress::Open => {}
            StepProgress::Waiting => self.waiting |= StepSet::of(step),
            StepProgress::Succeeded => self.succeeded |= StepSet::of(step),
            StepProgress::Skipped => {
                self.succeeded |= StepSet::of(step);
                self.skipped |= StepSet::of(step);
            }
            StepProgress::Rejected => self.rejected |= StepSet::of(step),
        }
        if let Some(parking) = report.parking {
            self.parked.insert(parking, step);
        }
    }

    fn served(&mut self, step: StepIndex, source: &Name) {
        let known = self.services.entry(step).or_insert_with(|| source.clone());
        if source < known {
            known.clone_from(source);
        }
    }

    fn receive(&mut self, signal: Signal, time: Timestamp) {
        let plan = &self.saga.plan;
        if let Signal::Succeeded { step, .. } | Signal::Rejected { step, .. } = signal {
            self.answered_at
                .entry(step)
                .and_modify(|known| *known = time.min(*known))
                .or_insert(time);
        }
        if signal.settled_verdict(plan).is_some() {
            keep_least(&mut self.settled_at, time);
        }
        match signal {
            Signal::Succeeded { step, skipped, .. } => {
                self.succeeded |= StepSet::of(step) | plan.ancestors(step);
                self.skipped |= if skipped {
                    StepSet::of(step)
                } else {
                    StepSet::EMPTY
                };
            }
            Signal::Rejected { step, .. } => self.rejected |= StepSet::of(step),
            Signal::Waiting { step, .. } => self.waiting |= StepSet::of(step),
            Signal::Verdict { verdict, settled } => {
                self.verdict = Some(verdict);
                self.settled |= settled & plan.all();
            }
            Signal::Completed(step) | Signal::Compensated(step) => {
                self.settled |= StepSet::of(step)
            }
            Signal::Overdue(_) => self.overdue = true,
            Signal::Settled(verdict) => {
                self.verdict = Some(verdict);
                self.settled = plan.all();
            }
            Signal::Cancel(_) | Signal::CancelPivot(_) => {}
        }
    }

    /// When the last of a step's triggers was emitted, if all have been.
    pub fn triggered(&self, step: StepIndex) -> Option<Timestamp> {
        let mut parents = self.saga.plan.step(step).parents.iter();
        parents.try_fold(self.started, |latest, parent| {
            Some(latest.max(*self.answered_at.get(&parent)?))
        })
    }

    /// The id of the saga's trace.
    pub fn trace_id(&self) -> Option<&str> {
        self.trace.as_ref().map(|(_, id)| id.as_str())
    }

    /// The parkings that are not over, each with its step.
    pub fn parkings(&self) -> impl Iterator<Item = (EventId, StepIndex)> {
        let all = self.parked.iter().map(|(&id, &step)| (id, step));
        all.filter(|(id, step)| !self.unparked.contains(id) && !self.settled.contains(*step))
    }

    fn parked(&self) -> StepSet {
        self.parkings().map(|(_, step)| step).collect()
    }

    /// The phase of the steps that it waits for.
    pub fn phase(&self) -> Phase {
        match self.verdict {
            None => Phase::Forward,
            Some(RawVerdict::Commit) => Phase::Complete,
            Some(RawVerdict::Abort(_)) => Phase::Compensate,
        }
    }

    /// Where the saga stands.
    pub fn status(&self) -> Status {
        match (&self.verdict, self.settled_at) {
            (Some(RawVerdict::Commit), Some(_)) => Status::Completed,
            (Some(RawVerdict::Abort(_)), Some(_)) => Status::Compensated,
            _ if self.overdue || !self.parked().is_empty() => Status::NeedsAttention,
            (Some(RawVerdict::Commit), None) => Status::Completing,
            (Some(RawVerdict::Abort(_)), None) => Status::Compensating,
            (None, _) => Status::Running,
        }
    }

    /// The steps that have to act before anything else can.
    pub fn waiting_for(&self) -> StepSet {
        let plan = &self.saga.plan;
        let unsettled = plan.all() - self.settled;
        let ready = |step: &StepIndex| match self.verdict {
            None => {
                self.succeeded.covers(plan.step(*step).parents) && !self.succeeded.contains(*step)
            }
            Some(RawVerdict::Commit) => true,
            Some(RawVerdict::Abort(_)) => {
                !self.succeeded.contains(*step) || self.settled.covers(plan.children(*step))
            }
        };
        match (
            &self.verdict,
            unsettled.iter().filter(ready).collect::<StepSet>(),
        ) {
            // With every step done or one rejected, it is the owner's move.
            (None, ready) if ready.is_empty() || !self.rejected.is_empty() => StepSet::of(0),
            (_, ready) => ready,
        }
    }

    /// Where a step stands.
    pub fn state(&self, step: StepIndex) -> StepState {
        let has = |set: StepSet| set.contains(step);
        let ran = has(self.succeeded | self.waiting);
        match &self.verdict {
            _ if has(self.parked()) => StepState::Parked,
            _ if has(self.discarded) => StepState::Discarded,
            _ if has(self.skipped) => StepState::Skipped,
            _ if has(self.rejected) => StepState::Rejected,
            Some(RawVerdict::Commit) if has(self.settled) => StepState::Completed,
            Some(RawVerdict::Commit) => StepState::Completing,
            Some(RawVerdict::Abort(_)) if !has(self.settled) => StepState::Compensating,
            Some(RawVerdict::Abort(_)) if ran => StepState::Compensated,
            Some(RawVerdict::Abort(_)) => StepState::Cancelled,
            None if has(self.succeeded) => StepState::Succeeded,
            None if has(self.waiting) => StepState::Waiting,
            None if self.succeeded.covers(self.saga.plan.step(step).parents) => StepState::Running,
            None => StepState::Pending,
        }
    }
}

fn keep_least<T: Ord>(least: &mut Option<T>, value: T) {
    if least.as_ref().is_none_or(|least| value < *least) {
        *least = Some(value);
    }
}

/// Drops duplicates, and puts each event after its cause, and otherwise by time.
pub fn causal_order(events: Vec<Envelope>) -> Vec<Envelope> {
    let mut events = BTreeMap::from_iter(events.into_iter().map(|event| (event.id, event)));
    let mut effects = BTreeMap::<EventId, Vec<_>>::new();
    let mut ready = BTreeSet::new();
    for event in events.values() {
        match event.cause.filter(|cause| events.contains_key(cause)) {
            Some(cause) => effects
                .entry(cause)
                .or_default()
                .push((event.time, event.id)),
            None => _ = ready.insert((event.time, event.id)),
        }
    }
    let mut ordered = Vec::with_capacity(events.len());
    while let Some((_, id)) = ready.pop_first() {
        ordered.extend(events.remove(&id));
        ready.extend(effects.remove(&id).unwrap_or_default());
    }
    // Only events that name each other as causes are left.
    ordered.extend(events.into_values());
    ordered
}
