//! Turns steps as a user writes them, joined by events, into a plan. `saga!` and the gateway's file share it.

use std::time::Duration;

use crate::{MAX_STEPS, Plan, PlanStep, StepIndex, StepSet};

/// A name, and the place `P` in the user's source where it stands.
pub type Spanned<P> = (String, P);

/// A step as it is written.
pub struct StepDraft<P> {
    /// Its name.
    pub name: Spanned<P>,
    /// The events that it runs on. The first step's is the saga's request.
    pub triggers: Vec<Spanned<P>>,
    /// The steps that it also waits for.
    pub after: Vec<Spanned<P>>,
    /// The event of its success.
    pub output: Spanned<P>,
    /// The event of its rejection.
    pub rejection: Option<Spanned<P>>,
    /// Whether it cannot be undone.
    pub pivot: bool,
    /// How long it may take.
    pub deadline: Option<Duration>,
}

fn refuse<T, P: Clone>((_, place): &Spanned<P>, problem: String) -> Result<T, (P, String)> {
    Err((place.clone(), problem))
}

impl Plan {
    /// The plan of the saga with this name, or the place of what is wrong and the problem there.
    pub fn from_drafts<P: Clone>(
        saga: &Spanned<P>,
        drafts: &[StepDraft<P>],
    ) -> Result<Self, (P, String)> {
        if let Some(extra) = drafts.get(MAX_STEPS) {
            return refuse(
                &extra.name,
                format!("a saga has at most {MAX_STEPS} steps: move some into a child saga"),
            );
        }
        let request = drafts.first().and_then(|first| first.triggers.first());
        let outcomes = drafts
            .iter()
            .flat_map(|step| [&step.output].into_iter().chain(&step.rejection));
        let mut seen = std::collections::BTreeSet::new();
        if let Some(twice) = request
            .into_iter()
            .chain(outcomes)
            .find(|(event, _)| !seen.insert(event))
        {
            return refuse(
                twice,
                format!(
                    "`{}` already has a part in this saga: each outcome needs its own event",
                    twice.0
                ),
            );
        }
        let steps = drafts.iter().enumerate().map(|(at, step)| {
            let parents = if at == 0 {
                first(step)?
            } else {
                parents(&saga.0, drafts, step)?
            };
            Ok(PlanStep {
                name: step.name.0.as_str().into(),
                parents,
                pivot: step.pivot,
                deadline: step.deadline,
            })
        });
        let plan = Self::new(steps.collect::<Result<_, _>>()?).or_else(|error| {
            refuse(
                drafts.get(error.step).map_or(saga, |step| &step.name),
                error.to_string(),
            )
        })?;
        for (at, step) in (0..).zip(drafts) {
            if let Some(rejection) = step.rejection.as_ref().filter(|_| !plan.may_reject(at)) {
                let advice = "make the pivot come `after` it, or drop the rejection";
                return refuse(
                    rejection,
                    format!(
                        "`{}` could reject once the pivot has run: {advice}",
                        step.name.0
                    ),
                );
            }
        }
        Ok(plan)
    }
}

fn first<P: Clone>(step: &StepDraft<P>) -> Result<StepSet, (P, String)> {
    if step.triggers.len() != 1 || !step.after.is_empty() {
        return refuse(
            &step.name,
            "the first step takes the request that starts the saga, and nothing else".into(),
        );
    }
    Ok(StepSet::EMPTY)
}

fn parents<P: Clone>(
    saga: &str,
    drafts: &[StepDraft<P>],
    step: &StepDraft<P>,
) -> Result<StepSet, (P, String)> {
    let find = |wanted: &str, of: fn(&StepDraft<P>) -> Option<&Spanned<P>>| {
        drafts
            .iter()
            .position(|step| of(step).is_some_and(|(word, _)| word == wanted))
            .map(|at| at as StepIndex)
    };
    if step.triggers.is_empty() {
        return refuse(&step.name, format!("nothing triggers `{}`", step.name.0));
    }
    let triggers = step.triggers.iter().map(|trigger @ (event, _)| {
        match find(event, |step| Some(&step.output)) {
            Some(at) => Ok(at),
            None if find(event, |step| step.rejection.as_ref()).is_some() => refuse(
                trigger,
                format!("`{event}` is a rejection: it aborts the saga, and triggers no step"),
            ),
            None => refuse(trigger, format!("no step of `{saga}` emits `{event}`")),
        }
    });
    let after = step.after.iter().map(|after @ (name, _)| {
        find(name, |step| Some(&step.name)).map_or_else(
            || refuse(after, format!("`{saga}` has no step `{name}`")),
            Ok,
        )
    });
    triggers.chain(after).collect()
}
