//! Makes a plan from steps as a user writes them, which are joined by the names of their events.
//!
//! Both `saga!` and the gateway's file use this, so they follow the same rules.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{MAX_STEPS, Plan, PlanStep};
use crate::{StepIndex, StepSet};

/// A name, and the place `P` where it stands in the user's source.
pub type Spanned<P> = (String, P);

/// The place of a mistake in the user's source, and the message to show there.
type DraftError<P> = (P, String);

/// A step as the user wrote it.
pub struct StepDraft<P> {
    /// The step's name.
    pub name: Spanned<P>,
    /// The events that trigger it. The first step's trigger is the saga's request.
    pub triggers: Vec<Spanned<P>>,
    /// The steps that it also waits for.
    pub after: Vec<Spanned<P>>,
    /// The event that it emits when it succeeds.
    pub output: Spanned<P>,
    /// The event that it emits when it rejects.
    pub rejection: Option<Spanned<P>>,
    /// Whether it is the pivot, which cannot be undone.
    pub pivot: bool,
    /// How long it may take.
    pub deadline: Option<Duration>,
}

impl Plan {
    /// Makes the plan of the saga with this name. An error has the place of the first mistake, and
    /// the message to show there.
    pub fn from_drafts<P: Clone>(
        saga: &Spanned<P>,
        drafts: &[StepDraft<P>],
    ) -> Result<Self, (P, String)> {
        if let Some(extra) = drafts.get(MAX_STEPS) {
            let problem =
                format!("a saga has at most {MAX_STEPS} steps: move some into a child saga");
            return Err(error_at(&extra.name, problem));
        }
        validate_events_are_distinct(drafts)?;

        let mut steps = Vec::new();
        for (index, draft) in drafts.iter().enumerate() {
            let parents = if index == 0 {
                validate_first_step(draft)?;
                StepSet::EMPTY
            } else {
                find_parents(text(saga), drafts, draft)?
            };
            steps.push(PlanStep {
                name: text(&draft.name).into(),
                parents,
                pivot: draft.pivot,
                deadline: draft.deadline,
            });
        }

        let plan = Self::new(steps).map_err(|error| {
            let name = drafts.get(error.step).map_or(saga, |draft| &draft.name);
            error_at(name, error.to_string())
        })?;
        validate_rejections(&plan, drafts)?;
        Ok(plan)
    }
}

fn text<P>((text, _): &Spanned<P>) -> &str {
    text
}

fn error_at<P: Clone>((_, place): &Spanned<P>, problem: String) -> DraftError<P> {
    (place.clone(), problem)
}

/// Steps are joined by the names of events, so a name must stand for only one thing in a saga.
fn validate_events_are_distinct<P: Clone>(drafts: &[StepDraft<P>]) -> Result<(), DraftError<P>> {
    let mut events = Vec::new();
    if let Some(request) = drafts.first().and_then(|first| first.triggers.first()) {
        events.push(request);
    }
    for draft in drafts {
        events.push(&draft.output);
        if let Some(rejection) = &draft.rejection {
            events.push(rejection);
        }
    }

    let mut seen = BTreeSet::new();
    for event in events {
        let name = text(event);
        if !seen.insert(name) {
            let problem = format!(
                "`{name}` already has a part in this saga: each outcome needs its own event"
            );
            return Err(error_at(event, problem));
        }
    }
    Ok(())
}

fn validate_first_step<P: Clone>(draft: &StepDraft<P>) -> Result<(), DraftError<P>> {
    if draft.triggers.len() != 1 || !draft.after.is_empty() {
        let problem = "the first step takes the request that starts the saga, and nothing else";
        return Err(error_at(&draft.name, problem.into()));
    }
    Ok(())
}

/// Only the pivot and the steps upstream of it may have a rejection.
fn validate_rejections<P: Clone>(
    plan: &Plan,
    drafts: &[StepDraft<P>],
) -> Result<(), DraftError<P>> {
    for (index, draft) in (0..).zip(drafts) {
        if let Some(rejection) = &draft.rejection
            && !plan.may_reject(index)
        {
            let problem = format!(
                "`{}` could reject once the pivot has run: \
                 make the pivot come `after` it, or drop the rejection",
                text(&draft.name)
            );
            return Err(error_at(rejection, problem));
        }
    }
    Ok(())
}

/// The steps that emit a step's triggers, and those that it comes `after`.
fn find_parents<P: Clone>(
    saga: &str,
    drafts: &[StepDraft<P>],
    draft: &StepDraft<P>,
) -> Result<StepSet, DraftError<P>> {
    if draft.triggers.is_empty() {
        let problem = format!("nothing triggers `{}`", text(&draft.name));
        return Err(error_at(&draft.name, problem));
    }

    let mut parents = StepSet::EMPTY;
    for trigger in &draft.triggers {
        parents.insert(find_emitter(saga, drafts, trigger)?);
    }
    for after in &draft.after {
        let name = text(after);
        let Some(index) = drafts.iter().position(|other| text(&other.name) == name) else {
            return Err(error_at(after, format!("`{saga}` has no step `{name}`")));
        };
        parents.insert(index as StepIndex);
    }
    Ok(parents)
}

/// The step that succeeds with the event `trigger`.
fn find_emitter<P: Clone>(
    saga: &str,
    drafts: &[StepDraft<P>],
    trigger: &Spanned<P>,
) -> Result<StepIndex, DraftError<P>> {
    let event = text(trigger);
    if let Some(index) = drafts.iter().position(|draft| text(&draft.output) == event) {
        return Ok(index as StepIndex);
    }

    let mut rejections = drafts.iter().filter_map(|draft| draft.rejection.as_ref());
    let problem = if rejections.any(|rejection| text(rejection) == event) {
        format!("`{event}` is a rejection: it aborts the saga, and triggers no step")
    } else {
        format!("no step of `{saga}` emits `{event}`")
    };
    Err(error_at(trigger, problem))
}
