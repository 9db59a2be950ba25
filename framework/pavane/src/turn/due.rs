//! Deals with a record whose due time has come.

use std::time::Duration;

use super::state::TurnState;
use super::{owner, participant};
use crate::record::RecordKey;
use crate::record::key::{Key, Tag};
use crate::store::{StoreError, StoreResult};

/// How long a record that this build cannot read is left alone, for a newer build or an operator.
const UNREADABLE_PAUSE: Duration = Duration::from_secs(60);

pub(super) fn handle(turn: &mut TurnState<'_>, key: Key) -> StoreResult<()> {
    // Another turn may have dealt with it since the scheduler looked.
    if !turn.records.is_due(&key) {
        return Ok(());
    }
    match handle_by_kind(turn, key.clone()) {
        Err(problem @ (StoreError::Damaged(_) | StoreError::Newer(_))) => {
            tracing::error!(
                service = %turn.service.name,
                "a record that is due is left as it is: {problem}"
            );
            turn.records.postpone(&key, turn.now() + UNREADABLE_PAUSE);
            Ok(())
        }
        result => result,
    }
}

fn handle_by_kind(turn: &mut TurnState<'_>, key: Key) -> StoreResult<()> {
    match key.tag() {
        Some(Tag::Owner) => owner::saga_is_due(turn, &RecordKey::assume(key)),
        Some(Tag::Retired) => owner::retired_run_is_due(turn, &RecordKey::assume(key)),
        Some(Tag::Step | Tag::Inbox | Tag::Timer) => {
            participant::work_is_due(turn, &RecordKey::assume(key))
        }
        Some(Tag::Answer | Tag::View) => {
            turn.horizon.expire(&mut turn.records, &key);
            Ok(())
        }
        _ => {
            let problem = format!("{key:?} is of a kind that only a newer release of Pavane knows");
            Err(StoreError::Newer(problem.into()))
        }
    }
}
