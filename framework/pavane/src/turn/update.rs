//! Runs a closure from outside any handler, which may change one entity and emit events.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pavane_protocol::{Json, Version};

use super::command::{ExpectedVersion, Update, UpdateClosure, UpdateReply};
use super::state::TurnState;
use super::{effects, execute};
use crate::handler::method::Answer;
use crate::record::{Origin, UpdateAnswer};
use crate::store::StoreResult;
use crate::{Call, Context, Error, Failure, Result};

pub(super) async fn apply(
    turn: &mut TurnState<'_>,
    update: Update,
) -> StoreResult<Result<UpdateReply, Error>> {
    if let Some(answer_key) = &update.answer_key
        && let Some(answer) = turn.records.get(answer_key)?
    {
        return Ok(Ok(UpdateReply {
            answer,
            is_repeat: true,
        }));
    }
    if let Some(entity) = &update.entity
        && let Err(error) = check_version(entity.expected, turn.records.version(&entity.key))
    {
        return Ok(Err(error));
    }

    let entity_key = update.entity.as_ref().map(|entity| entity.key.clone());
    let origin = Origin {
        to: update.entity.map(|entity| entity.name),
        trace: update.trace,
        ..Origin::default()
    };
    let call = Call::direct(origin.clone(), turn.now(), turn.mint_id());
    let mut context = execute::context_for(turn, call, entity_key.as_slice());
    let returned = match run_closure(&update.closure, &mut context) {
        Ok(returned) => returned,
        Err(failure) => return Ok(Err(failure.into_error())),
    };
    if let Err(failure) = effects::validate(turn, &mut context, Ok(Answer::Done)).await? {
        return Ok(Err(failure.into_error()));
    }

    let applied = effects::apply(turn, &origin, context.effects.into_inner());
    let answer = UpdateAnswer {
        answer: returned,
        version: entity_key.and_then(|key| turn.records.version(&key)),
        events: applied.events,
    };
    if let Some(answer_key) = &update.answer_key {
        let expiry = turn.horizon.expiry(turn.now());
        turn.records.put(answer_key, &answer, Some(expiry));
    }
    Ok(Ok(UpdateReply {
        answer,
        is_repeat: false,
    }))
}

fn run_closure(closure: &UpdateClosure, context: &mut Context) -> Result<Json> {
    let returned = catch_unwind(AssertUnwindSafe(|| closure(context)));
    // Something that the closure asked of its context could not be done.
    if let Some(failure) = context.effects.get_mut().failure.take() {
        return Err(failure);
    }
    returned.map_err(Failure::panicked)?
}

fn check_version(expected: ExpectedVersion, current: Option<Version>) -> Result<(), Error> {
    match expected {
        ExpectedVersion::Absent if current.is_some() => Err(Error::Blind),
        ExpectedVersion::Exactly(version) if current != Some(version) => {
            Err(Error::Stale { current })
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_refused_unless_the_entity_is_as_the_caller_saw_it() {
        let seen = ExpectedVersion::Exactly(Version(1));
        let newer = Some(Version(2));

        assert_eq!(check_version(seen, Some(Version(1))), Ok(()));
        assert_eq!(
            check_version(seen, newer),
            Err(Error::Stale { current: newer })
        );
        assert_eq!(
            check_version(seen, None),
            Err(Error::Stale { current: None })
        );
        assert_eq!(check_version(ExpectedVersion::Absent, None), Ok(()));
        assert_eq!(
            check_version(ExpectedVersion::Absent, newer),
            Err(Error::Blind)
        );
        assert_eq!(check_version(ExpectedVersion::Any, newer), Ok(()));
    }
}
