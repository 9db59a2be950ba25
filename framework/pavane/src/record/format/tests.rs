//! Pins the stored bytes of each kind of record. A failure here means that released data would no
//! longer open.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{
    Cause, EmittingEntity, Envelope, EventId, ForwardResult, Json, Owner, Participant, Payload,
    Phase, RawVerdict, Role, RunId, SagaRef, Signal, StepOutcome, StepSet, Timestamp, Trace,
    VerdictMethods, Version,
};
use uuid::Uuid;

use super::pinning::{assert_pinned, assert_trailer};

use crate::record::key::Key;
use crate::record::{
    Claim, ClaimToken, Job, JobState, Obligations, Origin, RecordKey, Redo, RedoCall, Replay,
    ResultKind, Row, SagaRecord, StepResult, Work,
};
use crate::store::Record;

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
    let role = Role::step(&saga().plan, 1, VerdictMethods::default());
    let mut step = Participant::default();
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
        handler: Default::default(),
        phase: Phase::Forward,
        origin: Origin::default(),
        attempt: 1,
        now: time(4),
        identity: id(5),
        scope: None,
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

// The first release wrote these for the values above.
const SAGA: &str = "\
    0473616c650173100101010101010101010101010101010106412c423a31210112030100047061696402027b7d05\
    216361726400000000003c0001849c9c39014d0106706172656e7401047061696402027b7d052163617264017001\
    73016202010601";
const WORK: &str = "\
    0673616c652e42011001010101010101010101010101010101010476696577030110020202020202020202020202\
    02020202010473616c650173100101010101010101010101010101010106412c423a312101120102746f01016501\
    6b040170017301620001010100010001010101410100010004000001047061696402027b7d052163617264010104\
    7061696402027b7d05216361726401056368696c64010202627903776879010302026e6f0306077265706c696361\
    0e100c01";
const ROW: &str = "\
    01016b0201060176010164040110020202020202020202020202020202020473686f700a047061696402027b7d05\
    21636172640110030303030303030303030303030303030102746f010165016b04010473616c6501731001010101\
    01010101010101010101010106412c423a3121011201010001020170017301620100000000000000000001081005\
    0505050505050505050505050505050001030141026e6f0101047061696402027b7d052163617264010165010101\
    7609";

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
fn an_outbox_row_keeps_its_bytes() {
    assert_pinned(&row(), ROW);
}
