//! An event, with the metadata that travels beside its body.

use serde::{Deserialize, Serialize};

use crate::{
    Cause, EventId, Name, Payload, Plan, RunId, Signal, StepIndex, StepOutcome, Timestamp, Topic,
    Trace, Version, WireError,
};

/// The saga that an event belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SagaRef {
    /// The kind of saga.
    pub kind: Name,
    /// The business id that it was started with.
    pub id: Name,
    /// The id of this run, which the owner makes at the start.
    pub run: RunId,
    /// The plan as it was at the start.
    pub plan: Plan,
    /// When the owner tries to abort the saga, unless it has a verdict by then.
    pub deadline: Option<Timestamp>,
}

/// The entity whose change an event reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EmittingEntity {
    /// The entity's type.
    pub entity: Name,
    /// Its key.
    pub key: Name,
    /// Its version after the change.
    pub version: Version,
}

/// One event, with its metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The event's id, which is the same in every copy.
    pub id: EventId,
    /// The service that emitted it.
    pub source: Name,
    /// When it was emitted, by the clock of that service's store.
    pub time: Timestamp,
    /// Its name and body.
    pub payload: Payload,
    /// The event that led to it.
    pub cause: Option<EventId>,
    /// The key that it is addressed to.
    pub to: Option<Name>,
    /// The entity that emitted it.
    pub emitter: Option<EmittingEntity>,
    /// The saga that it belongs to.
    pub saga: Option<SagaRef>,
    /// The step that emitted it and that step's outcome, if it is a success or a rejection.
    pub outcome: Option<(StepIndex, StepOutcome)>,
    /// The trace that it continues.
    pub trace: Trace,
}

impl Envelope {
    /// An event with no cause, key, entity, saga or trace.
    pub fn new(id: EventId, source: Name, time: Timestamp, payload: Payload) -> Self {
        Self {
            id,
            source,
            time,
            payload,
            cause: None,
            to: None,
            emitter: None,
            saga: None,
            outcome: None,
            trace: Trace::default(),
        }
    }

    /// What the event's name says about it.
    pub fn topic(&self) -> Topic<'_> {
        Topic::of(&self.payload.name)
    }

    /// The signal that the event carries for its saga, if any.
    ///
    /// It fails if the body of a signal is malformed, or names a step that is not in the plan.
    pub fn signal(&self) -> Result<Option<Signal>, WireError> {
        let Some(saga) = &self.saga else {
            return Ok(None);
        };
        let signal = if let Some((step, outcome)) = self.outcome {
            self.outcome_signal(step, outcome)
        } else if matches!(self.topic(), Topic::Saga { .. }) {
            let parsed = self.payload.body.parse();
            parsed.map_err(|error| WireError::new("the body", error))?
        } else {
            return Ok(None);
        };

        if let Some(step) = signal.step()
            && !saga.plan.all().contains(step)
        {
            return Err(WireError::new("the step", "it is not in the plan"));
        }
        Ok(Some(signal))
    }

    /// The signal that a step's own event stands for.
    fn outcome_signal(&self, step: StepIndex, outcome: StepOutcome) -> Signal {
        match outcome {
            StepOutcome::Succeeded {
                skipped,
                completing,
            } => Signal::Succeeded {
                step,
                skipped,
                completing,
            },
            StepOutcome::Rejected { begun } => Signal::Rejected {
                step,
                begun,
                cause: Cause::Rejected(self.payload.clone()),
            },
        }
    }
}
