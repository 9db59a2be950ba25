//! What the tests share: the events of one saga, and a fixed seed.

use pavane_protocol::{
    Cause, Envelope, EventId, HandlerFailure, Json, Notice, Payload, Phase, RawVerdict, RunId,
    SagaRef, Signal, StepIndex, StepOutcome, StepSet, Timestamp, Topic, Version,
};
use proptest::test_runner::{Config, RngSeed};

const KIND: &str = "checkout";
const PLAN: &str = "Place,Reserve:1@5000,Charge:2!,Ship:5";

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The events of a saga that aborts, and whose compensation is parked, retried and done.
///
/// Each event is caused by the one before, but has an earlier time, as if the clocks disagreed.
pub fn aborted_saga() -> Vec<Envelope> {
    let success = StepOutcome::Succeeded {
        skipped: false,
        completing: StepSet::EMPTY,
    };
    let abort = RawVerdict::Abort(Cause::Deadline(None));
    let verdict = Signal::Verdict {
        verdict: abort.clone(),
        settled: StepSet::of(2) | StepSet::of(3),
    };
    let failure = HandlerFailure {
        job: "00".into(),
        handler: "checkout.Reserve".into(),
        step: Some(1),
        phase: Phase::Compensate,
        attempts: 20,
        error: "down".into(),
    };
    vec![
        step_event(0, "orders", 0, success),
        step_event(1, "inventory", 1, success),
        step_event(2, "payments", 2, StepOutcome::Rejected { begun: false }),
        signal_event(3, "orders", &verdict),
        notice_event(4, "inventory", &Notice::Parked(failure)),
        notice_event(5, "inventory", &Notice::Unparked(event_id(4))),
        signal_event(6, "inventory", &Signal::Compensated(1)),
        signal_event(7, "orders", &Signal::Settled(abort)),
    ]
}

fn event_id(number: u64) -> EventId {
    EventId(Version(number).uuid(number))
}

fn event(number: u64, source: &str, payload: Payload) -> Envelope {
    let time = Timestamp::from_micros(1_900_000_000_000_000 - number as i64);
    let mut event = Envelope::new(event_id(number), source.into(), time, payload);
    event.cause = number.checked_sub(1).map(event_id);
    event.saga = Some(SagaRef {
        kind: KIND.into(),
        id: "o-1".into(),
        run: RunId(Version(1).uuid(1)),
        plan: PLAN.parse().unwrap(),
        deadline: None,
    });
    event
}

fn step_event(number: u64, source: &str, step: StepIndex, outcome: StepOutcome) -> Envelope {
    let payload = Payload::new("some.event", Json("{}".into()));
    let mut event = event(number, source, payload);
    event.outcome = Some((step, outcome));
    event
}

fn signal_event(number: u64, source: &str, signal: &Signal) -> Envelope {
    let topic = Topic::Saga {
        kind: KIND,
        signal: signal.name(),
    };
    let payload = Payload::new(topic.name(source), Json::of(signal).unwrap());
    event(number, source, payload)
}

fn notice_event(number: u64, source: &str, notice: &Notice) -> Envelope {
    let topic = Topic::Notice(notice.name());
    let payload = Payload::new(topic.name(source), Json::of(notice).unwrap());
    event(number, source, payload)
}
