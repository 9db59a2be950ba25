//! Takes in what happens to a job outside any turn: its claim is renewed, or its call returns.

use std::time::Duration;

use pavane_protocol::Notice;

use super::result;
use crate::record::key::Tag;
use crate::record::{ClaimToken, Job, JobState, Work, WorkKey};
use crate::store::StoreResult;
use crate::turn::command::{ClaimStatus, RenewClaim};
use crate::turn::input::{CallResult, JobUpdate};
use crate::turn::participant::{timer, work};
use crate::turn::state::TurnState;
use crate::turn::{effects, execute};
use crate::{Context, Result};

/// How long a claim lasts unless it is renewed, and so how long a dead replica's calls wait.
pub(crate) const CLAIM_DURATION: Duration = Duration::from_secs(8);
/// Operators are told of a call once it has run for this long.
const LONG_CALL: Duration = Duration::from_secs(5);

pub(in crate::turn) async fn update(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    update: JobUpdate,
) -> StoreResult<()> {
    match update {
        JobUpdate::HasRoom => {
            if let Some(work) = turn.records.get(key)?
                && let Some(JobState::Queued(_)) = work.job_state()
            {
                run_in_this_turn(turn, key, work);
            }
        }
        JobUpdate::RunAlone(token) => {
            if let Some(work) = turn.records.get(key)?
                && work.is_claimed_with(token)
            {
                run_in_this_turn(turn, key, work);
            }
        }
        JobUpdate::CallNotMade(token) => {
            if let Some((key, mut work)) = find_claimed(turn, key, token).await? {
                work.step.call_not_made();
                work::drop_job(turn, &key, &mut work);
                work::save_and_revisit(turn, &key, work);
            }
        }
        JobUpdate::CallReturned(token, returned) => {
            if let Some((key, work)) = find_claimed(turn, key, token).await? {
                record_call(turn, &key, work, *returned).await?;
            }
        }
    }
    Ok(())
}

fn run_in_this_turn(turn: &mut TurnState<'_>, key: &WorkKey, mut work: Work) {
    work.set_job_state(work.phase(), JobState::Ready { trusted: true });
    work::save_and_revisit(turn, key, work);
}

async fn record_call(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    work: Work,
    returned: Result<CallResult>,
) -> StoreResult<()> {
    let mut context = Context::new(execute::call_for(&work, work.phase(), turn.now()));
    let outcome = match returned {
        Ok(returned) => {
            *context.effects.get_mut() = returned.effects;
            context.call.origin.trace = returned.trace;
            Ok(returned.answer)
        }
        Err(failure) => Err(failure),
    };
    if timer::is_orphan(key, &work) {
        timer::drop_changes_to_own_timer(&mut context);
    }

    let outcome = effects::validate(turn, &mut context, outcome).await?;
    result::record(turn, key, work, context, outcome);
    Ok(())
}

pub(in crate::turn) async fn renew_claim(
    turn: &mut TurnState<'_>,
    renew: RenewClaim,
) -> StoreResult<ClaimStatus> {
    let Some((key, mut work)) = find_claimed(turn, &renew.key, renew.token).await? else {
        return Ok(ClaimStatus::Lost);
    };
    let Some(Job {
        state: JobState::Claimed(claim),
        ..
    }) = &mut work.job
    else {
        return Ok(ClaimStatus::Lost);
    };
    let now = turn.now();
    let last_renewal = claim.until - CLAIM_DURATION;
    claim.until = now + CLAIM_DURATION;

    let has_just_become_long = (last_renewal..now).contains(&(claim.since + LONG_CALL));
    if has_just_become_long {
        let notice = Notice::Claimed {
            handler: work.handler.clone(),
            holder: claim.holder.clone(),
            since: claim.since,
        };
        turn.publish_notice(&work.origin, &notice);
    }
    work::save(turn, &key, &work);
    Ok(ClaimStatus::Renewed)
}

/// The work that is claimed with this token, and its key. That is `key`, unless the work is that of
/// a timer which has been changed meanwhile.
async fn find_claimed(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    token: ClaimToken,
) -> StoreResult<Option<(WorkKey, Work)>> {
    if let Some(work) = turn.records.get(key)?
        && work.is_claimed_with(token)
    {
        return Ok(Some((key.clone(), work)));
    }
    if key.is(Tag::Timer) {
        let orphan = timer::orphan_key(token);
        if let Some(work) = turn.records.fetch(&orphan).await?
            && work.is_claimed_with(token)
        {
            return Ok(Some((orphan, work)));
        }
    }
    Ok(None)
}
