//! The wire format and the tracker's fold, on seeded inputs.

use pavane_protocol::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const PLAN: &str = "Place,Reserve:1@5000,Charge:2!,Ship:5";

fn event(number: u64, source: &str, name: &str, body: Json) -> Envelope {
    let (id, time) = (
        EventId(Version(number).uuid(number)),
        Timestamp::from_micros(1_900_000_000_000_000 - number as i64),
    );
    let saga = SagaRef {
        kind: "checkout".into(),
        id: "o-1".into(),
        run: RunId(Version(1).uuid(1)),
        plan: PLAN.parse().unwrap(),
        deadline: Some(time),
    };
    let cause = number
        .checked_sub(1)
        .map(|before| EventId(Version(before).uuid(before)));
    Envelope {
        saga: Some(SagaRef {
            deadline: None,
            ..saga
        }),
        cause,
        ..Envelope::new(id, source.into(), time, Payload::new(name, body))
    }
}

fn headers(event: &Envelope) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    event.write_headers(|name, value| headers.push((name.into(), value)));
    headers
}

fn read(headers: &[(String, String)]) -> Result<Envelope, WireError> {
    Envelope::read(
        headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str())),
        "{}".into(),
        Timestamp::default(),
    )
}

/// An abort whose compensation is parked, released and done. Its clocks run backwards.
fn story() -> Vec<Envelope> {
    let step = |number, source, at, mark| Envelope {
        outcome: Some((at, mark)),
        ..event(number, source, "some.event", Json("{}".into()))
    };
    let signal = |number, source, signal: Signal| {
        event(
            number,
            source,
            &Topic::Saga {
                kind: "checkout",
                signal: signal.name(),
            }
            .name(source),
            Json::of(&signal).unwrap(),
        )
    };
    let notice = |number, notice: Notice| {
        event(
            number,
            "inventory",
            &Topic::Notice(notice.name()).name("inventory"),
            Json::of(&notice).unwrap(),
        )
    };
    let (success, abort) = (
        StepOutcome::Succeeded {
            skipped: false,
            completing: StepSet::EMPTY,
        },
        RawVerdict::Abort(Cause::Deadline(None)),
    );
    let trouble = HandlerFailure {
        job: "00".into(),
        handler: "checkout.Reserve".into(),
        step: Some(1),
        phase: Phase::Compensate,
        attempts: 20,
        error: "down".into(),
    };
    vec![
        step(0, "orders", 0, success),
        step(1, "inventory", 1, success),
        step(2, "payments", 2, StepOutcome::Rejected { begun: false }),
        signal(
            3,
            "orders",
            Signal::Verdict {
                verdict: abort.clone(),
                settled: StepSet(0b1100),
            },
        ),
        notice(4, Notice::Parked(trouble)),
        notice(5, Notice::Unparked(EventId(Version(4).uuid(4)))),
        signal(6, "inventory", Signal::Compensated(1)),
        signal(7, "orders", Signal::Settled(abort)),
    ]
}

fn fold(events: &[Envelope]) -> TrackedSaga {
    let mut track = TrackedSaga::new(events[0].saga.clone().unwrap());
    events.iter().for_each(|event| track.fold(event));
    track
}

#[test]
fn the_fold_follows_a_saga_through_its_statuses() {
    use Status::*;
    let statuses = Vec::from_iter((1..=8).map(|count| fold(&story()[..count]).status()));
    assert_eq!(
        statuses,
        [
            Running,
            Running,
            Running,
            Compensating,
            NeedsAttention,
            Compensating,
            Compensating,
            Compensated
        ]
    );
    assert_eq!(fold(&story()[..2]).waiting_for(), StepSet::of(2));
    assert_eq!(fold(&story()[..4]).waiting_for(), StepSet::of(1));
    let states = [0, 1, 2, 3].map(|step| fold(&story()).state(step));
    assert_eq!(
        states,
        [
            StepState::Compensated,
            StepState::Compensated,
            StepState::Rejected,
            StepState::Cancelled
        ]
    );
}

#[test]
fn attributes_follow_the_cloudevents_binding() {
    assert_eq!(
        encode_attribute("Euro € 😀"),
        "Euro%20%E2%82%AC%20%F0%9F%98%80"
    );
    assert_eq!(decode_attribute("Euro%20%e2%82%ac").unwrap(), "Euro €");
    assert_eq!(decode_attribute(r#""a \"b\" %41""#).unwrap(), r#"a "b" A"#);
    assert!(decode_attribute("%C0%A0").is_err());
}

#[test]
fn an_unreadable_message_names_the_header_at_fault() {
    let wrong = [
        ("ce-saga", "checkout;A,B:2;"),
        ("ce-saga", "checkout;A;;7;ok;0"),
        ("ce-time", "today"),
        ("ce-correlationid", "7"),
        ("ce-subject", ""),
        ("ce-specversion", "0.3"),
    ];
    for (name, value) in wrong {
        let error =
            read(&[headers(&story()[0]), vec![(name.into(), value.into())]].concat()).unwrap_err();
        assert!(error.to_string().starts_with(name), "{error}");
    }
}

#[test]
fn a_plan_may_have_64_steps_and_no_more() {
    let chain = |count: usize| {
        (1..count).fold("S0".to_owned(), |text, at| {
            format!("{text},S{at}:{:x}", 1u64 << (at - 1))
        })
    };
    assert_eq!(
        chain(64).parse::<Plan>().unwrap().last_steps(),
        StepSet::of(63)
    );
    assert!(
        chain(65)
            .parse::<Plan>()
            .unwrap_err()
            .to_string()
            .contains("1 to 64 steps")
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_order_with_duplicates_gives_the_same_picture(count in 1usize..=8, seed: u64) {
        let (events, mut random) = (&story()[..count], fastrand::Rng::with_seed(seed));
        let mut shuffled = Vec::from_iter(events.iter().flat_map(|event| vec![event.clone(); random.usize(1..4)]));
        random.shuffle(&mut shuffled);
        prop_assert_eq!(fold(&shuffled), fold(events));
        prop_assert_eq!(causal_order(shuffled), events);
    }

    #[test]
    fn any_id_survives_the_wire_in_any_header_case(id in "(?s).{1,60}", key in "(?s).{1,60}", shout: bool) {
        let mut event = story().remove(1);
        event.saga.as_mut().unwrap().id = id.into();
        (event.to, event.emitter) = (Some(key.as_str().into()), Some(EmittingEntity { entity: "stock".into(), key: key.into(), version: Version(7) }));
        let mut headers = headers(&event);
        prop_assert!(headers.iter().all(|(_, value)| value.bytes().all(|byte| byte.is_ascii_graphic())));
        prop_assert!(headers.iter().map(|(name, value)| name.len() + value.len() + 4).sum::<usize>() + 64 <= event.size_bound());
        headers.iter_mut().filter(|_| shout).for_each(|(name, _)| name.make_ascii_uppercase());
        prop_assert_eq!(read(&headers), Ok(event));
    }

    #[test]
    fn a_plan_that_parses_reads_back_the_same(text in "!?[A-C](,[A-D]:[0-9a-f]{1,2}!?(@[0-9]{1,3})?){0,3}") {
        if let Ok(plan) = text.parse::<Plan>() {
            prop_assert_eq!(plan.as_str().parse::<Plan>().map(|again| again.steps().to_vec()), Ok(plan.steps().to_vec()));
            prop_assert!(plan.all().iter().skip(1).all(|step| plan.ancestors(step).contains(0)));
        }
    }
}

#[test]
fn an_unknown_header_is_passed_over_unless_it_must_be_understood() {
    let known = [
        ("ce-specversion", "1.0"),
        ("ce-id", "1"),
        ("ce-source", "shop"),
        ("ce-type", "paid"),
        ("ce-tenant", "a"),
    ];
    let read = |extra: (&'static str, &'static str)| {
        let headers = known.into_iter().chain([extra]);
        let event = Envelope::read(headers.clone(), "{}".into(), Timestamp::default());
        assert_eq!(
            event.is_err(),
            pavane_protocol::needs_newer_release(headers)
        );
        event.map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(read(("ce-pavaneversion", "1")), Ok(()));
    assert_eq!(read(("CE-MustUnderstand", "Saga, traceparent")), Ok(()));
    assert!(
        read(("ce-pavaneversion", "2"))
            .unwrap_err()
            .contains("knows up to 1")
    );
    assert!(
        read(("ce-mustunderstand", "saga,tenant"))
            .unwrap_err()
            .contains(r#"names "tenant""#)
    );
}
