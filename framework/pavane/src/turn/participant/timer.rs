//! Sets and cancels timers.
//!
//! A timer may be changed while its handler's outside call is under way. That call's work is then
//! moved to a key of its own, as an *orphan*, so that its result is still recorded.

use pavane_protocol::{EventId, Phase};

use super::{failure, work};
use crate::Context;
use crate::record::key::Tag;
use crate::record::{ClaimToken, JobState, Work, WorkKey};
use crate::store::StoreResult;
use crate::turn::agenda::NewTimer;
use crate::turn::state::TurnState;
use pavane_protocol::handler_name;

/// Replaces the timer at `key`, if there is one, with `timer`, if there is one.
pub(in crate::turn) fn replace(
    turn: &mut TurnState<'_>,
    key: &WorkKey,
    timer: Option<NewTimer>,
) -> StoreResult<()> {
    if let Some(replaced) = turn.records.get(key)? {
        retire(turn, key, replaced);
    }
    let Some(timer) = timer else {
        turn.records.delete(key);
        return Ok(());
    };

    let mut work = Work {
        handler: timer.handler,
        identity: Some(turn.mint_id()),
        origin: timer.origin,
        payloads: vec![timer.event],
        is_forgettable: true,
        ..Work::default()
    };
    work.step.trigger();
    work.set_job_state(Phase::Forward, JobState::Later(turn.now() + timer.delay));
    work::save(turn, key, &work);
    Ok(())
}

/// Keeps a replaced timer's work if its call is under way, and parks it if a call has failed.
fn retire(turn: &mut TurnState<'_>, key: &WorkKey, mut replaced: Work) {
    if replaced.step.is_in_flight()
        && let Some(claim) = replaced.claim()
    {
        let orphan = orphan_key(claim.token);
        turn.records.mint(&orphan);
        work::save(turn, &orphan, &replaced);
        return;
    }

    let last_error = replaced.job.as_ref().map(|job| job.error.clone());
    work::drop_job(turn, key, &mut replaced);
    if replaced.step.has_begun()
        && let Some(error) = last_error
    {
        let orphan = orphan_key(ClaimToken(turn.random.u64()));
        let error =
            format!("its timer was changed after a call that may have had its effect: {error}");
        turn.records.mint(&orphan);
        failure::park_once(turn, &orphan, replaced, error);
    }
}

/// Where the work of the call with this claim is kept, once its timer has been replaced.
pub(in crate::turn) fn orphan_key(token: ClaimToken) -> WorkKey {
    let id = EventId::derived("a timer's call", &token.0.to_be_bytes());
    Work::inbox_key(id, "")
}

pub(in crate::turn) fn is_orphan(key: &WorkKey, work: &Work) -> bool {
    key.is(Tag::Inbox) && handler_name::is_timer(&work.handler)
}

/// Drops what an orphan's handler did to its own timer. The timer was changed after the handler was
/// called, and that change stands.
pub(in crate::turn) fn drop_changes_to_own_timer(context: &mut Context) {
    let call = &context.call;
    context.effects.get_mut().timers.retain(|timer| {
        let is_own = handler_name::timer(timer.event) == call.handler
            && call.origin.to.as_ref() == Some(&timer.key);
        !is_own
    });
}
