//! Parks what no handler could be given, and lets it go again when an operator asks.

use std::sync::Arc;

use pavane_protocol::{ActionTaken, Envelope, Topic};

use super::agenda::{OperatorRequest, Task};
use super::input::{Delivery, NewDeadLetter, Provenance};
use super::participant::{failure, work};
use super::state::TurnState;
use crate::record::{DeadLetter, Origin, Work, WorkKey, built_in};
use crate::store::StoreResult;

pub(super) fn park(turn: &mut TurnState<'_>, new: NewDeadLetter) {
    let NewDeadLetter { key, letter, error } = new;
    if turn.records.exists(&key) {
        return;
    }
    // An operator command is refused instead. If it were parked, it could be carried out long after
    // its operator has given up on it.
    if let Ok(event) = letter.event()
        && event.topic() == Topic::OperatorCommand(&turn.service.name)
    {
        turn.agenda.push(Task::Operator(OperatorRequest {
            inbox: Work::inbox_key(event.id, built_in::OPERATOR_COMMAND),
            event: Arc::new(event),
            command: Err(error),
        }));
        return;
    }

    let origin = match &letter {
        DeadLetter::Unhandled(event) | DeadLetter::Unsendable(event) => Origin::of(event),
        DeadLetter::Unreadable { .. } => Origin::default(),
    };
    let work = Work {
        handler: built_in::DEAD_LETTER.into(),
        origin,
        payloads: vec![letter.to_payload()],
        is_forgettable: true,
        latest: turn.now(),
        ..Work::default()
    };
    failure::park_once(turn, &key, work, error);
}

/// Retries a dead letter, or with any other action drops it. The inner error says why it stays.
pub(super) fn release(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    mut work: Work,
    action: ActionTaken,
) -> StoreResult<Result<(), String>> {
    let letter = DeadLetter::in_work(key, &work)?;
    if action != ActionTaken::Retried {
        work::drop_job(turn, key, &mut work);
        turn.horizon
            .write_inbox_record(&mut turn.records, key, work.latest);
        return Ok(Ok(()));
    }

    if let Some(letter) = letter
        && let Err(refusal) = retry(turn, letter)
    {
        return Ok(Err(refusal));
    }
    work::drop_job(turn, key, &mut work);
    // An inbox record would keep it from being parked again if it fails again.
    turn.records.delete(key);
    Ok(Ok(()))
}

fn retry(turn: &mut TurnState<'_>, letter: DeadLetter) -> Result<(), String> {
    let event = match letter {
        DeadLetter::Unsendable(event) => {
            turn.outgoing
                .check_size(&event)
                .map_err(|error| error.to_string())?;
            turn.outgoing.push(event.into());
            return Ok(());
        }
        DeadLetter::Unhandled(event) => *event,
        DeadLetter::Unreadable { subject, .. } if subject.is_empty() => {
            return Err(
                "there is no event to try again: discard it once the loss is dealt with".into(),
            );
        }
        DeadLetter::Unreadable { .. } => {
            read_again(&letter).map_err(|error| format!("it still cannot be read: {error}"))?
        }
    };
    let delivery = Delivery::new(event, Provenance::Trusted);
    turn.router.route(&delivery, &mut turn.agenda);
    Ok(())
}

/// A newer build may be able to read what an older one could not.
fn read_again(letter: &DeadLetter) -> Result<Envelope, String> {
    let event = letter.event()?;
    event.signal().map_err(|error| error.to_string())?;
    Ok(event)
}
