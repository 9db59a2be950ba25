//! Starts a saga, unless its id is taken.

use pavane_protocol::{EventId, Owner, RawVerdict, RunId, SagaRef, Timestamp};

use super::{read, save};
use crate::Error;
use crate::metrics::Measure;
use crate::record::{Origin, RetiredRun, SagaKey, SagaRecord, Work};
use crate::store::StoreResult;
use crate::turn::command::{StartSaga, Started};
use crate::turn::participant::work;
use crate::turn::replies::{Caller, FreshStart};
use crate::turn::state::TurnState;
use pavane_protocol::handler_name;

/// What a start does about the saga that has its id already.
enum Existing {
    /// A cancel has overtaken the request, which finds the saga aborted.
    CancelledFirst,
    /// It is the same saga.
    Repeat,
    /// It was aborted and is settled, and the caller has asked for a new run.
    MakesWay { settled_at: Timestamp },
    /// The start is refused, because the saga is as described.
    Conflict(&'static str),
}

fn judge_existing(existing: &SagaRecord, start: &StartSaga) -> Existing {
    let Some(first_request) = existing.request else {
        return Existing::CancelledFirst;
    };
    if start.again && matches!(existing.owner.verdict(), Some(RawVerdict::Abort(_))) {
        return match existing.settled_at {
            Some(settled_at) => Existing::MakesWay { settled_at },
            None => Existing::Conflict("is still being compensated"),
        };
    }
    if start.is_repeat_of(first_request) {
        Existing::Repeat
    } else {
        Existing::Conflict("was started with another request")
    }
}

pub(in crate::turn) fn start(
    turn: &mut TurnState<'_>,
    start: StartSaga,
    caller: Option<Caller>,
) -> StoreResult<Result<Started, Error>> {
    let key = start.key();
    let Some(mut existing) = read(turn, &key)? else {
        return Ok(Ok(begin_run(turn, &key, start, caller)));
    };

    let run = existing.saga.run;
    let found = Started { run, is_new: false };
    let reply = match judge_existing(&existing, &start) {
        Existing::Repeat => Ok(found),
        Existing::CancelledFirst => {
            existing.request = Some(start.digests.current);
            save(turn, &key, &existing);
            Ok(found)
        }
        Existing::Conflict(problem) => {
            let SagaRef { kind, id, .. } = &existing.saga;
            Err(Error::Conflict(format!("the {kind} {id:?} {problem}")))
        }
        Existing::MakesWay { settled_at } => {
            let retired_key = RetiredRun::key(run);
            let retired = RetiredRun {
                kind: existing.saga.kind,
                run,
            };
            let expiry = turn.horizon.expiry(settled_at);
            turn.records.mint(&retired_key);
            turn.records.put(&retired_key, &retired, Some(expiry));
            // Refusing this start later would delete the earlier run's record too, so it stands.
            Ok(begin_run(turn, &key, start, None))
        }
    };
    Ok(reply)
}

/// Writes the records of a new run and of its first step, which then runs in this wave. If `caller`
/// is given, the start may still be refused when that step has run.
fn begin_run(
    turn: &mut TurnState<'_>,
    key: &SagaKey,
    start: StartSaga,
    caller: Option<Caller>,
) -> Started {
    let mut record = new_record(turn, &start);
    record.request = Some(start.digests.current);
    let saga = &record.saga;

    let mut first_step = Work {
        handler: handler_name::step(&saga.kind, &saga.plan.step(0).name),
        identity: Some(EventId(saga.run.0)),
        origin: Origin {
            event: start.cause,
            trace: start.trace,
            ..Origin::in_saga(Some(saga.clone()))
        },
        payloads: vec![start.request],
        latest: turn.now(),
        ..Work::default()
    };
    first_step.step.trigger();
    let step_key = Work::step_key(saga.run, &first_step.handler);
    turn.records.mint(&step_key);
    work::save_and_revisit(turn, &step_key, first_step);
    save(turn, key, &record);

    if let Some(caller) = caller {
        let fresh = FreshStart {
            caller,
            saga: key.clone(),
        };
        turn.replies.add_fresh_start(&step_key, fresh);
    }
    let kind = saga.kind.clone();
    turn.after_commit
        .measures
        .push(Measure::SagaStarted { kind });
    Started {
        run: saga.run,
        is_new: true,
    }
}

/// The record of a run that starts now, without the digest of its request.
pub(super) fn new_record(turn: &mut TurnState<'_>, start: &StartSaga) -> SagaRecord {
    let now = turn.now();
    let mut plan = start.saga.plan().clone();
    if start
        .parent
        .as_ref()
        .is_some_and(|parent| parent.must_succeed)
    {
        plan = plan.to_irrevocable();
    }
    let deadline = match start.deadline {
        Some(limit) if !plan.is_irrevocable() => Some(now + limit),
        _ => None,
    };
    let parent = start.parent.as_ref().map(|parent| parent.step.clone());
    let overdue_after = turn.service.config.overdue_after;

    SagaRecord {
        owner: Owner::new(&plan, parent.is_some(), deadline, overdue_after, now),
        saga: SagaRef {
            kind: start.saga.kind().into(),
            id: start.id.clone(),
            run: RunId(turn.mint_id().0),
            plan,
            deadline,
        },
        request: None,
        parent,
        outputs: Vec::new(),
        trace: start.trace.clone(),
        started_at: now,
        settled_at: None,
        is_listed: false,
        never_began: false,
        remind_at: None,
        verdict_row: None,
    }
}
