//! Checks that what callers and operators were told has stayed true.

use std::collections::BTreeMap;

use pavane_protocol::{
    Cancellation, EventId, Finish, Name, Notice, RunId, StepIndex, Timestamp, Topic,
};

use super::broker::State;
use super::cluster::DAY;
use super::run::Run;

/// One answer to a caller.
pub(crate) struct Told {
    pub kind: pavane_protocol::Name,
    pub id: String,
    pub answer: Answer,
    /// How many events had been published by then.
    pub place: usize,
    pub time: Timestamp,
}

pub(crate) enum Answer {
    /// The caller repeated one request, so one run may have come of it.
    Started,
    Verdict {
        is_committed: bool,
    },
    Cancel(Cancellation),
    Finish {
        run: RunId,
        step: StepIndex,
        is_success: bool,
        answer: Finish,
    },
}

pub(super) fn check_callers(told: &[Told], runs: &mut BTreeMap<RunId, Run>) {
    let mut by_id = BTreeMap::<(Name, Name), Vec<RunId>>::new();
    for Run { saga, .. } in runs.values() {
        by_id
            .entry((saga.kind.clone(), saga.id.clone()))
            .or_default()
            .push(saga.run);
    }
    for told in told {
        if let Answer::Finish {
            run,
            step,
            is_success,
            answer,
        } = told.answer
        {
            if let Some(run) = runs.get_mut(&run) {
                check_finish(run, step, is_success, answer);
            }
            continue;
        }
        // An id that is forgotten may be used again, so an answer speaks for the run that had it at the time.
        let namesakes = by_id
            .get(&(told.kind.clone(), told.id.as_str().into()))
            .into_iter()
            .flatten();
        let (earlier, later): (Vec<_>, Vec<_>) =
            namesakes.partition(|run| runs[run].first_place < told.place);
        let next = later
            .first()
            .copied()
            .filter(|run| runs[run].began.since(told.time) < DAY);
        let is_recent = |run: &&RunId| {
            runs[run]
                .ended_at
                .is_none_or(|ended| told.time.since(ended) < DAY)
        };
        let current = Vec::from_iter(earlier.iter().filter(is_recent).copied().chain(next));
        let Some(run) = current
            .last()
            .or(earlier.last())
            .and_then(|run| runs.get_mut(run))
        else {
            continue;
        };
        match told.answer {
            Answer::Started => {
                run.require(current.len() <= 1, "P1, P8", None, "it was started twice")
            }
            Answer::Verdict { is_committed } => {
                let holds = run.decision.is_none() || run.is_committed() == is_committed;
                run.require(holds, "P2", None, "its caller was told another verdict");
            }
            Answer::Cancel(Cancellation::Aborted) => {
                run.require(
                    !run.is_committed(),
                    "P2",
                    None,
                    "a cancel said that it was aborted, and it committed",
                );
            }
            Answer::Cancel(Cancellation::TooLate) => {
                let holds = !run.is_aborted() || !run.by_hand.is_empty();
                run.require(
                    holds,
                    "P2",
                    None,
                    "a cancel said that it was too late, and it aborted",
                );
            }
            Answer::Cancel(Cancellation::Unknown) => {
                run.require(
                    current.is_empty(),
                    "P4",
                    None,
                    "a cancel said that it was unknown, and it ran",
                );
            }
            Answer::Cancel(Cancellation::Pending) | Answer::Finish { .. } => {}
        }
    }
}

fn check_finish(run: &mut Run, step: StepIndex, is_success: bool, answer: Finish) {
    match answer {
        Finish::Accepted | Finish::Duplicate
            if !run.has_unused_result && !run.by_hand.contains(step) =>
        {
            let is_used = run.answered.contains(step) && run.succeeded.contains(step) == is_success;
            // An abort may come while the step's own call is under way, and the step then announces no result.
            let may_be_unannounced = !is_success || run.called_outside.contains(step);
            let is_overtaken =
                run.is_aborted() && !run.answered.contains(step) && may_be_unannounced;
            run.require(
                is_used || is_overtaken,
                "P8",
                Some(step),
                "a result was accepted, and not used",
            );
        }
        Finish::TooLate => {
            run.require(
                !run.is_committed(),
                "P2",
                Some(step),
                "a result was said to be too late, and it committed",
            );
        }
        _ => {}
    }
}

/// Each order that reached one of these services has been answered, and none was carried out twice.
pub(super) fn check_orders(state: &State, services: &[Name]) -> Vec<String> {
    let mut answers = BTreeMap::<EventId, Vec<bool>>::new();
    for event in state
        .history
        .iter()
        .filter(|event| event.topic() == Topic::Notice("answered"))
    {
        if let Ok(Notice::CommandAnswered {
            command: order,
            result,
            ..
        }) = event.payload.body.parse()
        {
            answers.entry(order).or_default().push(result.is_ok());
        }
    }
    let mut violations = Vec::new();
    for order in &state.history {
        let Topic::OperatorCommand(service) = order.topic() else {
            continue;
        };
        let answers = answers.remove(&order.id).unwrap_or_default();
        if answers
            .iter()
            .filter(|&&is_carried_out| is_carried_out)
            .count()
            > 1
        {
            violations.push(format!(
                "P1: {service} carried out the order {} twice",
                order.id
            ));
        }
        if answers.is_empty()
            && !state.removed.contains_key(&order.id)
            && services.iter().any(|name| name == service)
        {
            violations.push(format!(
                "P6: {service} never answered the order {}",
                order.id
            ));
        }
    }
    violations
}
