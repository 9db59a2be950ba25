//! Checks that what callers and operators were told has stayed true.

use std::collections::BTreeMap;

use pavane_protocol::{
    Cancellation, EventId, Finish, Name, Notice, RunId, StepIndex, Timestamp, Topic,
};

use super::Sagas;
use super::history::SagaHistory;
use crate::testing::broker::BrokerState;
use crate::testing::cluster::DAY;

/// One answer that a caller was given.
pub(in crate::testing) enum RecordedAnswer {
    /// An answer about the saga that had this id at the time.
    AboutId {
        kind: Name,
        id: Name,
        answer: Answer,
        /// How many events had been published by then.
        position: usize,
        time: Timestamp,
    },
    /// The answer to a `finish`, which names its run.
    Finish {
        run: RunId,
        step: StepIndex,
        /// Whether the result that the caller brought was a success.
        is_success: bool,
        answer: Finish,
    },
}

#[derive(Clone, Copy)]
pub(in crate::testing) enum Answer {
    /// The start was accepted. The caller may have repeated the request, but only one run may have
    /// come of it.
    Started,
    Verdict {
        is_committed: bool,
    },
    Cancel(Cancellation),
}

pub(super) fn check_callers(answers: &[RecordedAnswer], sagas: &mut Sagas) {
    let mut runs_by_id: BTreeMap<(Name, Name), Vec<RunId>> = BTreeMap::new();
    for SagaHistory { saga, .. } in sagas.values() {
        let runs = runs_by_id.entry((saga.kind.clone(), saga.id.clone()));
        runs.or_default().push(saga.run);
    }

    for recorded in answers {
        match *recorded {
            RecordedAnswer::Finish {
                run,
                step,
                is_success,
                answer,
            } => {
                if let Some(saga) = sagas.get_mut(&run) {
                    check_finish(saga, step, is_success, answer);
                }
            }
            RecordedAnswer::AboutId {
                ref kind,
                ref id,
                answer,
                position,
                time,
            } => {
                if let Some(runs) = runs_by_id.get(&(kind.clone(), id.clone()))
                    && let Some(subject) = subject_of_answer(runs, sagas, position, time)
                    && let Some(saga) = sagas.get_mut(&subject.run)
                {
                    check_answer(saga, answer, subject.current_runs);
                }
            }
        }
    }
}

/// Which run an answer speaks for.
struct Subject {
    run: RunId,
    /// How many runs had the id around the time of the answer.
    current_runs: usize,
}

/// An id that has been forgotten may be used again. So an answer speaks for the run that had the id
/// within a day of the answer, or else for the last run before it.
fn subject_of_answer(
    runs: &[RunId],
    sagas: &Sagas,
    position: usize,
    time: Timestamp,
) -> Option<Subject> {
    let mut current = Vec::new();
    let mut last_before = None;
    let mut first_after = None;
    for &run in runs {
        let saga = &sagas[&run];
        if saga.first_position >= position {
            first_after.get_or_insert(run);
            continue;
        }
        last_before = Some(run);
        if saga
            .settled_at
            .is_none_or(|settled| time.since(settled) < DAY)
        {
            current.push(run);
        }
    }

    // A run's first event may be published only after its caller has been answered.
    if let Some(run) = first_after
        && sagas[&run].began_at.since(time) < DAY
    {
        current.push(run);
    }

    Some(Subject {
        run: current.last().copied().or(last_before)?,
        current_runs: current.len(),
    })
}

fn check_answer(saga: &mut SagaHistory, answer: Answer, current_runs: usize) {
    match answer {
        Answer::Started if current_runs > 1 => saga.report("P1, P8", "it was started twice"),
        Answer::Verdict { is_committed }
            if saga.verdict.is_some() && saga.is_committed() != is_committed =>
        {
            saga.report("P2", "its caller was told another verdict");
        }
        Answer::Cancel(Cancellation::Aborted) if saga.is_committed() => {
            saga.report("P2", "a cancel said that it was aborted, and it committed");
        }
        Answer::Cancel(Cancellation::TooLate)
            if saga.is_aborted() && saga.handled_by_operator.is_empty() =>
        {
            saga.report("P2", "a cancel said that it was too late, and it aborted");
        }
        Answer::Cancel(Cancellation::Unknown) if current_runs > 0 => {
            saga.report("P4", "a cancel said that it was unknown, and it ran");
        }
        _ => {}
    }
}

fn check_finish(saga: &mut SagaHistory, step: StepIndex, is_success: bool, answer: Finish) {
    match answer {
        Finish::Accepted | Finish::Duplicate if !is_accounted_for(saga, step, is_success) => {
            saga.report_step("P8", step, "a result was accepted, and not used");
        }
        Finish::TooLate if saga.is_committed() => {
            let problem = "a result was said to be too late, and it committed";
            saga.report_step("P2", step, problem);
        }
        _ => {}
    }
}

/// Whether a result that `finish` accepted became the step's result, or there is a good reason why
/// it did not.
fn is_accounted_for(saga: &SagaHistory, step: StepIndex, is_success: bool) -> bool {
    if saga.has_unused_result || saga.handled_by_operator.contains(step) {
        return true;
    }
    if saga.answered.contains(step) {
        return saga.succeeded.contains(step) == is_success;
    }
    // An abort may come while the step's own call is under way, and the step then announces no
    // result.
    saga.is_aborted() && (!is_success || saga.called_outside.contains(step))
}

/// Each operator command that reached one of these services has been answered, and none was carried
/// out twice.
pub(super) fn check_commands(broker: &BrokerState, services: &[Name]) -> Vec<String> {
    // A command that was answered has an entry, even if it was refused.
    let mut times_carried_out: BTreeMap<EventId, usize> = BTreeMap::new();
    for event in &broker.history {
        if event.topic() == Topic::Notice("answered")
            && let Ok(Notice::CommandAnswered {
                command, result, ..
            }) = event.payload.body.parse()
        {
            *times_carried_out.entry(command).or_default() += usize::from(result.is_ok());
        }
    }

    let mut violations = Vec::new();
    for command in &broker.history {
        let Topic::OperatorCommand(service) = command.topic() else {
            continue;
        };
        let id = command.id;
        let was_deliverable =
            !broker.removed.contains_key(&id) && services.iter().any(|name| name == service);
        match times_carried_out.get(&id) {
            Some(2..) => {
                violations.push(format!("P1: {service} carried out the command {id} twice"));
            }
            None if was_deliverable => {
                violations.push(format!("P6: {service} never answered the command {id}"));
            }
            _ => {}
        }
    }
    violations
}
