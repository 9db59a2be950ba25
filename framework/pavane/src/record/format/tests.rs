//! Pins the stored bytes of each kind of record. A failure here means that released data would no longer open.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{
    Cause, EmittingEntity, Envelope, EventId, ForwardResult, Json, Owner, Participant, Payload,
    Phase, RawVerdict, Role, RunId, SagaRef, Signal, StepOutcome, StepSet, Timestamp, Trace,
    VerdictMethods, Version,
};
use uuid::Uuid;

use super::{Layout, decode, to_stored};
use crate::record::Origin;
use crate::record::key::Key;
use crate::record::{Claim, Job, JobState, Obligations, Redo, Replay, Row, SagaRecord, Work};
use crate::record::{ClaimToken, RecordKey, RedoCall, ResultKind, StepResult};
use crate::store::{OutboxRow, Record};
use crate::tasks::journal::Identity;
use crate::tasks::journal::frame::{Entry, Frame};

fn time(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

fn id(byte: u8) -> EventId {
    EventId(Uuid::from_bytes([byte; 16]))
}

fn payload() -> Payload {
    Payload {
        name: "paid".into(),
        version: 2,
        body: Json("{}".into()),
        fields: "!card".into(),
    }
}

fn saga() -> SagaRef {
    let plan = "A,B:1!".parse().unwrap();
    SagaRef {
        kind: "sale".into(),
        id: "s".into(),
        run: RunId(id(1).0),
        plan,
        deadline: Some(time(9)),
    }
}

fn event() -> Envelope {
    Envelope {
        cause: Some(id(3)),
        to: Some("to".into()),
        emitter: Some(EmittingEntity {
            entity: "e".into(),
            key: "k".into(),
            version: Version(4),
        }),
        saga: Some(saga()),
        outcome: Some((
            1,
            StepOutcome::Succeeded {
                skipped: true,
                completing: StepSet(2),
            },
        )),
        trace: Trace {
            parent: "p".into(),
            state: "s".into(),
            baggage: "b".into(),
        },
        ..Envelope::new(id(2), "shop".into(), time(5), payload())
    }
}

fn saga_record() -> SagaRecord {
    let saga = saga();
    let mut owner = Owner::new(
        &saga.plan,
        false,
        saga.deadline,
        Duration::from_secs(60),
        time(1),
    );
    let rejected = Signal::Rejected {
        step: 1,
        begun: true,
        cause: Cause::Rejected(payload()),
    };
    owner.receive(&saga.plan, &rejected, time(2), &mut Vec::new());
    SagaRecord {
        saga,
        owner,
        request: Some(77),
        parent: Some(RecordKey::assume(Key::of(b"parent"))),
        outputs: vec![payload()],
        trace: event().trace,
        started_at: time(1),
        settled_at: Some(time(3)),
        is_listed: true,
        never_began: false,
        remind_at: None,
        verdict_row: None,
    }
}

fn work() -> Work {
    let (role, mut step) = (
        Role::step(&saga().plan, 1, VerdictMethods::default()),
        Participant::default(),
    );
    step.receive(
        &role,
        &Signal::Succeeded {
            step: 0,
            skipped: false,
            completing: StepSet(1),
        },
    );
    step.receive(
        &role,
        &Signal::CancelPivot(Cause::Deadline(Some("A".into()))),
    );
    step.end_forward(&role, ForwardResult::Spawned);
    step.receive(
        &role,
        &Signal::Verdict {
            verdict: RawVerdict::Abort(Cause::Parent),
            settled: StepSet(4),
        },
    );
    let claim = Claim {
        token: ClaimToken(6),
        holder: "replica".into(),
        since: time(7),
        until: time(8),
    };
    Work {
        handler: "sale.B".into(),
        identity: Some(id(1)),
        scope: Some(("view".into(), 3)),
        origin: Origin::of(&event()),
        step,
        payloads: vec![payload()],
        result: Some(StepResult {
            kind: ResultKind::Success,
            event: payload(),
        }),
        child: Some(RecordKey::assume(Key::of(b"child"))),
        abort: Some(Cause::Requested {
            by: "by".into(),
            why: "why".into(),
        }),
        job: Some(Job {
            phase: Phase::Compensate,
            attempts: 2,
            error: "no".into(),
            state: JobState::Claimed(claim),
        }),
        latest: time(6),
        is_forgettable: true,
        owes: None,
        is_at_most_once: false,
        accepted: None,
    }
}

fn row() -> Row {
    let abort = Some(Cause::Failed {
        step: "A".into(),
        error: "no".into(),
    });
    let call = RedoCall {
        abort,
        ..crate::Call::direct(Origin::default(), time(4), id(5)).into()
    };
    let entities = vec![(Key::of(b"e"), Some((Version(1), "v".into())))];
    Row {
        writes: vec![Record {
            key: Key::of(b"k"),
            version: Version(2),
            due: Some(time(3)),
            value: "v".into(),
        }],
        deletes: vec![(Key::of(b"d"), Version(4))],
        events: vec![Arc::new(event())],
        redo: vec![Redo {
            call,
            replay: Some(Replay {
                payloads: vec![payload()],
                entities,
                answer: 9,
            }),
        }],
    }
}

/// `body` is what format 1 stored. It must open, and be written back as that body and a trailer with no fields.
fn pin_body<T: Layout>(body: &str) -> T {
    let body = hex::decode(body).unwrap();
    let value: T = decode("the pinned body", &body).unwrap();
    let stored = to_stored(&value);
    assert_eq!(
        hex::encode(&stored[..stored.len() - 4]),
        hex::encode([&body[..], &[2]].concat())
    );
    value
}

fn assert_pinned<T: Layout>(value: &T, body: &str) {
    assert_eq!(
        hex::encode(to_stored(value)),
        hex::encode(to_stored(&pin_body::<T>(body)))
    );
}

/// The stored value must end in this trailer, and read back with its fields.
fn assert_trailer<T: Layout>(value: &T, body: &str, trailer: &str) {
    let stored = to_stored(value);
    assert_eq!(hex::encode(&stored), [body, trailer].concat());
    assert_eq!(
        to_stored(&decode::<T>("the value", &stored).unwrap()),
        stored
    );
}

// The first release wrote these for the values above.
const SAGA: &str = "\
    0473616c650173100101010101010101010101010101010106412c423a31210112030100047061696402027b7d0521636172640000000000\
    3c0001849c9c39014d0106706172656e7401047061696402027b7d05216361726401700173016202010601";
const WORK: &str = "\
    0673616c652e4201100101010101010101010101010101010101047669657703011002020202020202020202020202020202010473616c65\
    0173100101010101010101010101010101010106412c423a312101120102746f010165016b04017001730162000101010001000101010141\
    0100010004000001047061696402027b7d0521636172640101047061696402027b7d05216361726401056368696c64010202627903776879\
    010302026e6f0306077265706c6963610e100c01";
const ROW: &str = "\
    01016b0201060176010164040110020202020202020202020202020202020473686f700a047061696402027b7d0521636172640110030303\
    030303030303030303030303030102746f010165016b04010473616c650173100101010101010101010101010101010106412c423a312101\
    12010100010201700173016201000000000000000000010810050505050505050505050505050505050001030141026e6f01010470616964\
    02027b7d0521636172640101650101017609";

#[test]
fn a_saga_keeps_its_bytes() {
    let mut record = saga_record();
    assert_pinned(&record, SAGA);
    record.owner.has_pivot_begun = true;
    record.never_began = true;
    record.remind_at = Some(time(10));
    record.verdict_row = Some(Version(11));
    assert_trailer(&record, SAGA, "020200040006011408010bee8b54af");
}

#[test]
fn work_keeps_its_bytes() {
    assert_pinned(&work(), WORK);
    let owes = Some(Obligations {
        completion: true,
        compensation: false,
    });
    assert_trailer(
        &Work {
            owes,
            is_at_most_once: true,
            accepted: Some(ResultKind::Success),
            ..work()
        },
        WORK,
        "02020201000400060101924d72ec",
    );
}

#[test]
fn a_log_row_keeps_its_bytes() {
    assert_pinned(&row(), ROW);
}

#[test]
fn a_journal_entry_keeps_its_bytes() {
    let rows = vec![OutboxRow {
        id: Version(3),
        body: "b".into(),
    }];
    assert_pinned(
        &Entry::Rows {
            sent: vec![crate::store::SentMark {
                row: Version(1),
                sequence: 2,
            }],
            rows,
        },
        "0001010201030162",
    );
    assert_pinned(&Entry::Ids(vec![Version(1)]), "010101");
    assert_pinned(&Entry::Begin, "02");
    assert_pinned(&Entry::Records("r".into()), "030172");
    assert_pinned(
        &Entry::End {
            is_whole: true,
            has_sql: false,
        },
        "040100",
    );
}

#[test]
fn a_frame_and_a_stores_identity_keep_their_bytes() {
    let store = format!("10{}", "07".repeat(16));
    let frame: Frame = pin_body(&format!("01{store}0501000162"));
    assert_eq!(
        (frame.store, frame.count, frame.writer.is_none()),
        (id(7).0, 5, true)
    );
    let identity: Identity = pin_body(&format!("03612e62{store}01{store}0506070108120100"));
    assert_eq!(identity.count, 5);
}
