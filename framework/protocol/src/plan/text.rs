//! A plan's compact text, such as `Place,Reserve:1@5000,Charge:2!`, in which it travels and is
//! stored.
//!
//! Commas separate the steps, and each is written as `Name[:parents][!][@deadline]`. The parents
//! are a bit set in hexadecimal, `!` marks the pivot, and the deadline is in milliseconds. A `!`
//! before the whole text marks a plan that may not abort itself.

use std::cell::RefCell;
use std::fmt::Write;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{MAX_STEPS, Plan, PlanError, PlanStep};
use crate::{Name, StepSet};

/// Stands before the text of a plan that may not abort itself.
pub(super) const IRREVOCABLE: char = '!';
const PIVOT: char = '!';
const CACHED_PLANS: usize = 16;

thread_local! {
    /// The plans that this thread parsed last, newest first. Every event and record repeats its
    /// plan, and a process meets only a few different ones, so most need no parsing.
    static CACHE: RefCell<Vec<Plan>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn write_steps(steps: &[PlanStep]) -> String {
    let mut text = String::new();
    for step in steps {
        if !text.is_empty() {
            text.push(',');
        }
        text.push_str(&step.name);
        if !step.parents.is_empty() {
            let _ = write!(text, ":{:x}", step.parents.0);
        }
        if step.pivot {
            text.push(PIVOT);
        }
        if let Some(deadline) = step.deadline {
            let _ = write!(text, "@{}", deadline.as_millis());
        }
    }
    text
}

fn parse_plan(text: &str) -> Result<Plan, PlanError> {
    match text.strip_prefix(IRREVOCABLE) {
        Some(steps) => Ok(parse_steps(steps)?.to_irrevocable()),
        None => parse_steps(text),
    }
}

fn parse_steps(text: &str) -> Result<Plan, PlanError> {
    let mut steps = Vec::new();
    // One step too many is enough for the plan to be refused, however long the text is.
    for (index, step) in text.split(',').take(MAX_STEPS + 1).enumerate() {
        let Some(step) = parse_step(step) else {
            return Err(PlanError::new(index, format!("step {index} is garbled")));
        };
        steps.push(step);
    }
    Plan::new(steps)
}

/// Takes the optional parts off the end of the text, one after another.
fn parse_step(mut text: &str) -> Option<PlanStep> {
    let mut deadline = None;
    if let Some((rest, millis)) = text.split_once('@') {
        deadline = Some(Duration::from_millis(millis.parse().ok()?));
        text = rest;
    }

    let mut pivot = false;
    if let Some(rest) = text.strip_suffix(PIVOT) {
        pivot = true;
        text = rest;
    }

    let mut parents = StepSet::EMPTY;
    if let Some((rest, bits)) = text.split_once(':') {
        parents = StepSet(u64::from_str_radix(bits, 16).ok()?);
        text = rest;
    }

    Some(PlanStep {
        name: text.into(),
        parents,
        pivot,
        deadline,
    })
}

impl FromStr for Plan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        CACHE.with_borrow_mut(|cache| {
            if let Some(plan) = cache.iter().find(|plan| plan.as_str() == text) {
                return Ok(plan.clone());
            }
            let plan = parse_plan(text)?;
            cache.truncate(CACHED_PLANS - 1);
            cache.insert(0, plan.clone());
            Ok(plan)
        })
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Name::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}
