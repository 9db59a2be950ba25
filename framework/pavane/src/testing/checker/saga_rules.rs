//! The promises that concern one saga alone: the order of its steps, its verdict, and the methods
//! that really ran.

use pavane_protocol::{Cause, Envelope, EventId, RawVerdict, StepIndex, StepSet};

use super::history::SagaHistory;
use crate::testing::interceptor::{HandlerLog, StepCalls};

pub(super) fn check(saga: &mut SagaHistory, events: &[Envelope], handler_log: &HandlerLog) {
    check_order(saga, events);

    match saga.verdict.clone() {
        Some(RawVerdict::Commit) => check_commit(saga),
        Some(RawVerdict::Abort(cause)) => check_abort(saga, &cause),
        None => {}
    }

    for step in saga.saga.plan.all().iter() {
        let calls = handler_log.calls_of(EventId(saga.saga.run.0), saga.handler_of(step));
        if calls.outside_calls > 0 {
            saga.called_outside |= StepSet::of(step);
        }
        check_calls(saga, step, calls);
    }
}

/// Each step was settled once, after it had run. After an abort, the steps downstream of it were
/// settled first.
fn check_order(saga: &mut SagaHistory, events: &[Envelope]) {
    for (step, settlement) in saga.settlements.clone() {
        if settlement.announcements > 1 && !saga.verdict_was_repeated {
            saga.report_step("P1, P8", step, "it was settled twice");
        }
        let Some(&success) = saga.success_positions.get(&step) else {
            continue;
        };

        let settled = settlement.first_position;
        if !happened_before(events, success, settled) {
            saga.report_step("P4", step, "it ran after it was settled");
        }
        if !saga.is_committed() && !downstream_settled_before(saga, step, settled, events) {
            saga.report_step("P3", step, "it was settled before a step downstream of it");
        }
    }
}

/// Whether each of the step's children that had run was settled before the event at this position.
fn downstream_settled_before(
    saga: &SagaHistory,
    step: StepIndex,
    position: usize,
    events: &[Envelope],
) -> bool {
    for child in saga.saga.plan.children(step).iter() {
        if !saga.succeeded.contains(child) {
            continue;
        }
        match saga.settlements.get(&child) {
            Some(settlement) if happened_before(events, settlement.first_position, position) => {}
            _ => return false,
        }
    }
    true
}

/// One service's events may be published out of order, but their ids are in the order of their
/// commits.
fn happened_before(events: &[Envelope], first: usize, second: usize) -> bool {
    if events[first].source == events[second].source {
        events[first].id < events[second].id
    } else {
        first < second
    }
}

fn check_commit(saga: &mut SagaHistory) {
    if saga.succeeded != saga.saga.plan.all() {
        saga.report("P3", "it was committed with a step missing");
    }
}

fn check_abort(saga: &mut SagaHistory, cause: &Cause) {
    let plan = saga.saga.plan.clone();

    // A child saga gets its verdict from its parent, which may abort it whatever its own steps have
    // done.
    let has_pivoted = plan
        .pivot()
        .is_some_and(|pivot| saga.succeeded.contains(pivot));
    if plan.is_irrevocable() || (has_pivoted && *cause != Cause::Parent) {
        saga.report("P3", "it was aborted past the pivot");
    }

    // Only the first step's own rejection leaves no step anything to do.
    if saga.excused.covers(plan.all()) && !saga.answered.contains(0) {
        saga.report("P2", "an abort was announced for a run that never began");
    }

    // The first step announces no settlement of its own, since the owner's announcement for the
    // saga includes it.
    let all_are_compensated = saga
        .succeeded
        .iter()
        .all(|step| step == 0 || saga.settlements.contains_key(&step));
    if saga.is_settled() && !all_are_compensated {
        saga.report("P3", "a step that ran was not undone");
    }
}

/// What the step's build promised has been carried out, and not only announced.
fn check_calls(saga: &mut SagaHistory, step: StepIndex, calls: StepCalls) {
    let runs_its_own_methods =
        !saga.handled_by_operator.contains(step) && !saga.child_ids.contains_key(&step);
    if !saga.is_settled() || !runs_its_own_methods {
        return;
    }

    if saga.is_committed() {
        if saga.completing.contains(step) && calls.successes > 0 && !calls.completed {
            saga.report_step("P3", step, "it promised a completion, which never ran");
        }
        return;
    }
    if calls.compensated {
        return;
    }

    if calls.called_outside_with_compensation && calls.outside_calls > calls.refusals {
        let problem = "it may have reached the outside, and was not compensated";
        saga.report_step("P5", step, problem);
    }

    // It is not known which success was committed, so a compensation is certainly owed only if each
    // promised one.
    let has_acted = saga.succeeded.contains(step) && !saga.skipped.contains(step);
    let has_promised = calls.successes > 0 && calls.successes_with_compensation == calls.successes;
    if has_acted && has_promised {
        saga.report_step("P3", step, "it promised a compensation, which never ran");
    }
}
