//! Turns a parsed saga into a plan, or points at what is wrong with it.

use pavane_protocol::{MAX_STEPS, Plan, PlanStep, StepIndex, StepSet, check_token};
use quote::ToTokens;
use syn::{Error, Path, Result};

use super::parse::{Saga, Step};

fn text(path: &Path) -> String {
    path.to_token_stream().to_string().replace(' ', "")
}

fn refuse<T>(at: impl ToTokens, message: String) -> Result<T> {
    Err(Error::new_spanned(at, message))
}

pub fn plan(saga: &Saga) -> Result<Plan> {
    check_token(&saga.kind()).or_else(|error| refuse(&saga.name, format!("the saga's kind {error}")))?;
    if let Some(extra) = saga.steps.get(MAX_STEPS) {
        return refuse(&extra.name, format!("a saga has at most {MAX_STEPS} steps: move some into a child saga"));
    }
    one_emitter_each(saga)?;
    let steps = saga.steps.iter().enumerate().map(|(at, step)| {
        let parents = if at == 0 { first(step)? } else { parents(saga, step)? };
        let deadline = step.deadline.map(|deadline| deadline.0);
        Ok(PlanStep { name: step.name.to_string().into(), parents, pivot: step.pivot, deadline })
    });
    let plan = Plan::new(steps.collect::<Result<_>>()?)
        .or_else(|error| refuse(saga.steps.get(error.step).map_or(&saga.name, |step| &step.name), error.to_string()))?;
    for (at, step) in (0..).zip(&saga.steps) {
        let name = &step.name;
        match (&step.rejection, &step.child) {
            (Some(rejection), Some(_)) => {
                return refuse(rejection, format!("`{name}` is a child saga, and rejects with its child's rejections"));
            }
            (_, Some(child)) if step.pivot => {
                return refuse(child, format!("`{name}` is a child saga, so it cannot be the pivot"));
            }
            (Some(rejection), None) if !plan.may_reject(at) => {
                let advice = "make the pivot come `after` it, or drop the rejection";
                return refuse(rejection, format!("`{name}` could reject once the pivot has run: {advice}"));
            }
            _ => {}
        }
    }
    Ok(plan)
}

fn one_emitter_each(saga: &Saga) -> Result<()> {
    let mut seen = Vec::from_iter(saga.steps.first().map(|first| text(&first.triggers[0])));
    for event in saga.steps.iter().flat_map(|step| [&step.output].into_iter().chain(&step.rejection)) {
        if seen.contains(&text(event)) {
            return refuse(
                event,
                format!("`{}` already has a part in this saga: each outcome needs its own event", text(event)),
            );
        }
        seen.push(text(event));
    }
    Ok(())
}

fn first(step: &Step) -> Result<StepSet> {
    if step.triggers.len() > 1 || !step.after.is_empty() {
        return refuse(&step.name, "the first step takes the request that starts the saga, and nothing else".into());
    }
    Ok(StepSet::EMPTY)
}

fn parents(saga: &Saga, step: &Step) -> Result<StepSet> {
    let find = |wanted: &dyn Fn(&Step) -> bool| saga.steps.iter().position(wanted).map(|at| at as StepIndex);
    let triggers = step.triggers.iter().map(|trigger| {
        let name = text(trigger);
        match find(&|step| text(&step.output) == name) {
            Some(at) => Ok(at),
            None if find(&|step| step.rejection.as_ref().is_some_and(|event| text(event) == name)).is_some() => {
                refuse(trigger, format!("`{name}` is a rejection: it aborts the saga, and triggers no step"))
            }
            None => refuse(trigger, format!("no step of `{}` emits `{name}`", saga.name)),
        }
    });
    let after = step.after.iter().map(|name| {
        find(&|step| step.name == *name)
            .map_or_else(|| refuse(name, format!("`{}` has no step `{name}`", saga.name)), Ok)
    });
    triggers.chain(after).collect()
}
