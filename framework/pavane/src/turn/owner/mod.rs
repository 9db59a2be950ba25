//! Drives the owner's state machine, which decides each saga's verdict, and keeps its record.

mod start;

use std::time::Duration;

use pavane_protocol::{
    Cancellation, Envelope, Json, Name, OwnerOutput, Payload, RawVerdict, RunId, Signal, Timestamp,
};

pub(super) use self::start::start;
use super::agenda::{OwnerMessage, ParticipantMessage, Task};
use super::command::{CancelSaga, StartSaga};
use super::state::TurnState;
use crate::flaw::Flaw;
use crate::metrics::Measure;
use crate::record::{OpenSaga, Origin, RecordKey, RetiredRun, SagaKey, SagaRecord};
use crate::store::StoreResult;

/// A saga that is open for this long gets an [`OpenSaga`] record. Most sagas never do.
const LISTED_AFTER: Duration = Duration::from_secs(10);

pub(super) fn receive(
    turn: &mut TurnState<'_>,
    key: &SagaKey,
    message: OwnerMessage,
) -> StoreResult<()> {
    let Some(mut record) = read(turn, key)? else {
        return Ok(());
    };
    match message {
        OwnerMessage::Signal(event, signal) => receive_signal(turn, key, record, &event, &signal),
        OwnerMessage::ParentVerdict(verdict, origin) => {
            let mut outputs = Vec::new();
            let plan = &record.saga.plan;
            record
                .owner
                .receive_parent_verdict(plan, verdict, turn.now(), &mut outputs);
            carry_out(turn, key, record, outputs, Some(origin));
        }
    }
    Ok(())
}

fn receive_signal(
    turn: &mut TurnState<'_>,
    key: &SagaKey,
    mut record: SagaRecord,
    event: &Envelope,
    signal: &Signal,
) {
    // The id may have been started again, and the event belong to an earlier run.
    let is_of_this_run = event
        .saga
        .as_ref()
        .is_some_and(|saga| saga.run == record.saga.run && saga.plan == record.saga.plan);
    if !is_of_this_run {
        return;
    }

    let plan = &record.saga.plan;
    let is_child = record.parent.is_some();
    // The parent's step is given the events of a child's last steps.
    if is_child
        && record.owner.verdict().is_none()
        && matches!(signal, Signal::Succeeded { step, .. } if plan.last_steps().contains(*step))
        && !record.outputs.contains(&event.payload)
    {
        record.outputs.push(event.payload.clone());
    }

    let mut outputs = Vec::new();
    #[cfg(feature = "testing")]
    if let Signal::Rejected { cause, .. } = signal
        && turn.service.has_flaw(Flaw::RejectsPastPivot)
    {
        record
            .owner
            .abort_regardless(plan, cause.clone(), turn.now(), &mut outputs);
    }
    let before = record.owner.clone();
    record.owner.receive(plan, signal, turn.now(), &mut outputs);
    if record.owner != before || !outputs.is_empty() || is_child {
        carry_out(turn, key, record, outputs, Some(Origin::of(event)));
    }
}

/// Asks for an abort, for `Service::cancel` or for an operator. A deadline, and a participant's
/// request, reach the state machine without this.
pub(super) fn cancel(turn: &mut TurnState<'_>, cancel: CancelSaga) -> StoreResult<Cancellation> {
    let key = cancel.key();
    let Some(mut record) = read(turn, &key)? else {
        return Ok(cancel_unknown(turn, &key, cancel));
    };
    if record.request.is_none() {
        // An earlier cancel made the record. It is now kept for all of `Config::horizon` again.
        record.settled_at = Some(turn.now());
        save(turn, &key, &record);
        return Ok(Cancellation::Unknown);
    }

    // Whoever asks again may be asking because a participant has missed the first answer.
    let mut outputs = Vec::new();
    if record.owner.is_waiting_for_pivot() {
        outputs.push(OwnerOutput::Signal(Signal::CancelPivot(
            cancel.cause.clone(),
        )));
    }
    remind(turn, &mut record);

    let plan = &record.saga.plan;
    let answer = record
        .owner
        .cancel(plan, cancel.cause, turn.now(), &mut outputs);
    carry_out(turn, &key, record, outputs, None);
    Ok(answer)
}

/// The saga's request may be on its way, so a record is kept that stops it. The saga may just as
/// well have committed long ago and been forgotten, so no abort is announced.
fn cancel_unknown(turn: &mut TurnState<'_>, key: &SagaKey, cancel: CancelSaga) -> Cancellation {
    let no_request = Payload::new("", Json::default());
    let mut record = start::new_record(turn, &StartSaga::of(&cancel.saga, cancel.id, no_request));
    let mut outputs = Vec::new();
    let plan = &record.saga.plan;
    record
        .owner
        .abort_before_start(plan, cancel.cause, turn.now(), &mut outputs);
    if turn.service.has_flaw(Flaw::UnknownIsAborted) {
        carry_out(turn, key, record, outputs, None);
        return Cancellation::Aborted;
    }

    record.never_began = true;
    record.settled_at = Some(turn.now());
    save(turn, key, &record);
    Cancellation::Unknown
}

/// Does whatever [`next_due`] had the record wait for.
pub(super) fn saga_is_due(turn: &mut TurnState<'_>, key: &SagaKey) -> StoreResult<()> {
    let Some(mut record) = read(turn, key)? else {
        return Ok(());
    };
    let now = turn.now();
    if let Some(settled_at) = record.settled_at {
        if turn.horizon.expiry(settled_at) <= now {
            turn.records.delete(key);
            forget_run(turn, record.saga.kind, record.saga.run);
            return Ok(());
        }
    } else if !record.is_listed && record.started_at + LISTED_AFTER <= now {
        record.is_listed = true;
        let open_key = OpenSaga::key(record.saga.run);
        let open = OpenSaga {
            started_at: record.started_at,
        };
        turn.records.mint(&open_key);
        turn.records.put(&open_key, &open, None);
    }
    if record.remind_at.is_some_and(|time| time <= now) {
        remind(turn, &mut record);
    }

    let mut outputs = Vec::new();
    record.owner.tick(&record.saga.plan, now, &mut outputs);
    carry_out(turn, key, record, outputs, None);
    Ok(())
}

pub(super) fn retired_run_is_due(
    turn: &mut TurnState<'_>,
    key: &RecordKey<RetiredRun>,
) -> StoreResult<()> {
    if let Some(retired) = turn.records.get(key)? {
        forget_run(turn, retired.kind, retired.run);
    }
    turn.records.delete(key);
    Ok(())
}

/// Tells the steps that they may delete their records. Until then they keep them, however long the
/// saga takes.
fn forget_run(turn: &mut TurnState<'_>, kind: Name, run: RunId) {
    turn.router.route_forgotten(&kind, &[run], &mut turn.agenda);
    turn.outgoing.note_forgotten(kind, run);
}

/// Publishes the verdict again, if there is one.
fn remind(turn: &mut TurnState<'_>, record: &mut SagaRecord) {
    if !record.never_began
        && let Some(verdict) = record.owner.reminder()
    {
        turn.publish_reminder(&origin_of(record), verdict);
        record.remind_at = None;
    }
}

fn origin_of(record: &SagaRecord) -> Origin {
    Origin {
        trace: record.trace.clone(),
        ..Origin::in_saga(Some(record.saga.clone()))
    }
}

/// Passes on what the state machine has to say, and saves the record. `cause` is what it answers.
fn carry_out(
    turn: &mut TurnState<'_>,
    key: &SagaKey,
    mut record: SagaRecord,
    outputs: Vec<OwnerOutput>,
    cause: Option<Origin>,
) {
    let mut origin = origin_of(&record);
    if let Some(cause) = cause {
        origin.event = cause.event;
        origin.trace = cause.trace;
    }

    for output in outputs {
        match output {
            OwnerOutput::Ready => {
                let message = ParticipantMessage::ChildReady {
                    outputs: std::mem::take(&mut record.outputs),
                    origin: origin.clone(),
                };
                tell_parent(turn, &record, message);
            }
            OwnerOutput::Signal(signal) => {
                origin.event = Some(turn.publish_signal(&origin, signal.clone(), None));
                after_signal(turn, &mut record, signal, &origin);
            }
        }
    }

    // The stream keeps events for longer than this, so it always holds the verdict of a saga that
    // is not settled.
    if record.owner.verdict().is_some() && record.settled_at.is_none() {
        let pause = turn.service.config.outbox_retention / 2;
        record.remind_at.get_or_insert(turn.now() + pause);
    }
    save(turn, key, &record);
}

/// Does what follows at the owner from a verdict or a settlement that it has published.
fn after_signal(
    turn: &mut TurnState<'_>,
    record: &mut SagaRecord,
    signal: Signal,
    origin: &Origin,
) {
    let is_settled = matches!(signal, Signal::Settled(_));
    let (Signal::Verdict { verdict, .. } | Signal::Settled(verdict)) = signal else {
        return;
    };
    if is_settled {
        settle(turn, record, &verdict);
    }
    if record.parent.is_some() {
        let message = ParticipantMessage::ChildVerdict {
            verdict,
            is_settled,
            origin: origin.clone(),
        };
        tell_parent(turn, record, message);
    }
}

fn tell_parent(turn: &mut TurnState<'_>, record: &SagaRecord, message: ParticipantMessage) {
    if let Some(parent) = &record.parent {
        turn.agenda.push(Task::Participant(parent.clone(), message));
    }
}

fn settle(turn: &mut TurnState<'_>, record: &mut SagaRecord, verdict: &RawVerdict) {
    record.settled_at = Some(turn.now());
    record.remind_at = None;
    record.trace = Default::default();

    let run = record.saga.run;
    turn.outgoing.note_settled(run);
    if record.is_listed {
        turn.agenda.push(Task::Delete(OpenSaga::key(run).untyped()));
    }
    let measure = Measure::SagaSettled {
        kind: record.saga.kind.clone(),
        verdict: verdict.kind(),
        took: turn.now().since(record.started_at),
    };
    turn.after_commit.measures.push(measure);
}

/// Reads a saga's record. If an earlier turn gave it its verdict, this notes which outbox row that
/// was, before the record is written again.
fn read(turn: &TurnState<'_>, key: &SagaKey) -> StoreResult<Option<SagaRecord>> {
    let Some(mut record) = turn.records.get(key)? else {
        return Ok(None);
    };
    if record.owner.verdict().is_some() && record.verdict_row.is_none() {
        record.verdict_row = turn.records.stored_version(key);
    }
    Ok(Some(record))
}

fn save(turn: &mut TurnState<'_>, key: &SagaKey, record: &SagaRecord) {
    let due = next_due(turn, record);
    turn.records.put(key, record, due);
}

/// A settled saga waits only to be forgotten. An open one may wait for a deadline, to be listed, or
/// to repeat its verdict.
fn next_due(turn: &TurnState<'_>, record: &SagaRecord) -> Option<Timestamp> {
    if let Some(settled_at) = record.settled_at {
        return Some(turn.horizon.expiry(settled_at));
    }
    let list_at = if record.is_listed {
        None
    } else {
        Some(record.started_at + LISTED_AFTER)
    };
    let times = [record.owner.due(), list_at, record.remind_at];
    times.into_iter().flatten().min()
}
