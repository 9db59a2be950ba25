//! The header `ce-saga`, which has one of these forms:
//!
//! ```text
//! kind;plan;deadline                         any event of a saga
//! kind;plan;deadline;step;ok;completing      a step's success, with `skip` for `ok` if it was skipped
//! kind;plan;deadline;step;no;begun           a step's rejection
//! ```

use std::error::Error;
use std::fmt::Write;

use crate::{Name, Plan, SagaRef, StepIndex, StepOutcome, StepSet, Timestamp, check_token};

const SUCCEEDED: &str = "ok";
const SKIPPED: &str = "skip";
const REJECTED: &str = "no";

/// What the header says. The saga's id and run have headers of their own.
pub(super) struct SagaHeader {
    pub kind: Name,
    pub plan: Plan,
    pub deadline: Option<Timestamp>,
    pub outcome: Option<(StepIndex, StepOutcome)>,
}

pub(super) fn write(saga: &SagaRef, outcome: Option<(StepIndex, StepOutcome)>) -> String {
    let mut text = String::with_capacity(saga.plan.as_str().len() + 64);
    let _ = write!(text, "{};{};", saga.kind, saga.plan.as_str());
    if let Some(deadline) = saga.deadline {
        let _ = write!(text, "{}", deadline.micros());
    }

    let Some((step, outcome)) = outcome else {
        return text;
    };
    match outcome {
        StepOutcome::Succeeded {
            skipped,
            completing,
        } => {
            let result = if skipped { SKIPPED } else { SUCCEEDED };
            let _ = write!(text, ";{step};{result};{:x}", completing.0);
        }
        StepOutcome::Rejected { begun } => {
            let _ = write!(text, ";{step};{REJECTED};{}", u8::from(begun));
        }
    }
    text
}

pub(super) fn parse(text: &str) -> Result<SagaHeader, Box<dyn Error>> {
    let mut parts = text.splitn(6, ';');
    let mut next_part = || parts.next().unwrap_or_default();

    let kind = next_part();
    check_token(kind)?;
    let plan: Plan = next_part().parse()?;
    let deadline = match next_part() {
        "" => None,
        micros => Some(Timestamp::from_micros(micros.parse()?)),
    };

    let step = next_part();
    let result = next_part();
    let detail = next_part();
    let outcome = if step.is_empty() && result.is_empty() {
        None
    } else {
        let outcome = parse_outcome(result, detail)?;
        Some((parse_step(step, &plan)?, outcome))
    };

    Ok(SagaHeader {
        kind: kind.into(),
        plan,
        deadline,
        outcome,
    })
}

fn parse_outcome(result: &str, detail: &str) -> Result<StepOutcome, Box<dyn Error>> {
    match result {
        SUCCEEDED | SKIPPED => Ok(StepOutcome::Succeeded {
            skipped: result == SKIPPED,
            completing: StepSet(u64::from_str_radix(detail, 16)?),
        }),
        REJECTED => Ok(StepOutcome::Rejected {
            begun: detail.parse::<u8>()? != 0,
        }),
        _ => Err(format!("the outcome must be `{SUCCEEDED}`, `{SKIPPED}` or `{REJECTED}`").into()),
    }
}

fn parse_step(text: &str, plan: &Plan) -> Result<StepIndex, Box<dyn Error>> {
    let step = text.parse()?;
    if !plan.all().contains(step) {
        return Err(format!("step {step} is not in the plan").into());
    }
    Ok(step)
}
