//! Turns sagas that were exported from production into a test.

use pavane_protocol::{Envelope, Name, StepIndex, causal_order};
use serde_json::Value;

use super::Harness;
use crate::admin::RawMessage;

impl Harness {
    /// Plays the sagas in the output of `pavane export` to the services here, and checks that their
    /// steps answer as they did then.
    ///
    /// The events of the other services are delivered in their order. An export holds no request,
    /// so if the saga's owner is here, [start](Self::start) the saga first.
    ///
    /// # Panics
    ///
    /// If a line of the export cannot be read, or if a step now emits another event or another
    /// body.
    pub async fn replay(&self, export: &str) {
        let mut own_events = Vec::new();
        for event in causal_order(parse_export(export)) {
            if self.cluster.service(&event.source).is_some() {
                own_events.push(event);
            } else {
                self.deliver_as_new(event).await;
            }
        }

        for recorded in &own_events {
            if let Some(step) = answering_step(recorded) {
                self.assert_same_answer(recorded, step);
            }
        }
    }

    /// Delivers a recorded event with the present time. If its saga has been started here, the
    /// event joins that run.
    async fn deliver_as_new(&self, mut event: Envelope) {
        let history = self.history();
        if let Some(earlier) = history.iter().find(|earlier| is_same_saga(earlier, &event)) {
            event.saga = earlier.saga.clone();
        }
        event.time = self.cluster.broker.now();
        self.deliver(&event).await;
    }

    fn assert_same_answer(&self, recorded: &Envelope, step: StepIndex) {
        let history = self.history();
        let replayed = history
            .iter()
            .find(|event| is_same_saga(event, recorded) && answering_step(event) == Some(step));
        assert_eq!(
            replayed.map(name_and_body),
            Some(name_and_body(recorded)),
            "`{}` now answers (left) unlike in the export (right)",
            recorded.source
        );
    }
}

fn parse_export(export: &str) -> Vec<Envelope> {
    let without_byte_order_mark = export.trim_start_matches('\u{feff}');
    let mut events = Vec::new();
    for (index, line) in without_byte_order_mark.lines().enumerate() {
        if line.trim().is_empty() {
            continue;
        }
        match parse_line(line) {
            Ok(event) => events.push(event),
            Err(error) => panic!("line {} of the export: {error}", index + 1),
        }
    }
    events
}

fn parse_line(line: &str) -> Result<Envelope, Box<dyn std::error::Error>> {
    let message: RawMessage = serde_json::from_str(line)?;
    Ok(message.event()?)
}

/// The step whose success or rejection this event is.
fn answering_step(event: &Envelope) -> Option<StepIndex> {
    let (step, _outcome) = event.outcome?;
    Some(step)
}

/// Compares kinds and ids, since a replayed saga has a run of its own.
fn is_same_saga(first: &Envelope, second: &Envelope) -> bool {
    match (&first.saga, &second.saga) {
        (Some(first), Some(second)) => first.kind == second.kind && first.id == second.id,
        _ => false,
    }
}

/// The body is parsed, so that the order of its fields does not matter.
fn name_and_body(event: &Envelope) -> (Name, Option<Value>) {
    (event.payload.name.clone(), event.payload.body.parse().ok())
}
