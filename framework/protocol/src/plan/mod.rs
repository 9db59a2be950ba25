//! A saga's plan: a directed acyclic graph of steps.
//!
//! A step's *parents* are the steps directly upstream, whose successes trigger it. Its *children*
//! are the steps directly downstream. Every step is downstream of the first one.

mod draft;
mod text;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

pub use self::draft::{Spanned, StepDraft};
use crate::{Name, StepIndex, StepSet, check_token};

/// The most steps in one plan. A larger flow is split into child sagas.
pub const MAX_STEPS: usize = 64;

/// One step of a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanStep {
    /// The step's name, which is unique within the plan.
    pub name: Name,
    /// The steps that must succeed first.
    pub parents: StepSet,
    /// Whether this is the pivot, the step that cannot be undone.
    pub pivot: bool,
    /// How long the step may take once its parents have succeeded.
    pub deadline: Option<Duration>,
}

/// A plan that has been validated. Cloning it is cheap.
#[derive(Clone)]
pub struct Plan(Arc<Inner>);

struct Inner {
    /// The text form, which also decides whether two plans are equal.
    text: String,
    steps: Vec<PlanStep>,
    /// For each step, every step upstream of it.
    ancestors: Vec<StepSet>,
    is_irrevocable: bool,
}

/// Why a list of steps is not a valid plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct PlanError {
    /// The position of the step at fault.
    pub step: usize,
    problem: String,
}

impl PlanError {
    fn new(step: usize, problem: String) -> Self {
        Self { step, problem }
    }
}

impl Plan {
    /// Makes a plan. It fails unless every step is downstream of the first one, the steps form no
    /// cycle, their names are valid and unique, and at most one is a pivot.
    pub fn new(steps: Vec<PlanStep>) -> Result<Self, PlanError> {
        let count = steps.len();
        if !(1..=MAX_STEPS).contains(&count) {
            let problem = format!("a plan has 1 to {MAX_STEPS} steps, and this one has {count}");
            return Err(PlanError::new(0, problem));
        }
        for index in 0..count {
            validate_step(&steps, index).map_err(|problem| PlanError::new(index, problem))?;
        }

        let ancestors = find_ancestors(&steps);
        for (index, step) in steps.iter().enumerate() {
            if ancestors[index].contains(index as StepIndex) {
                let problem = format!("`{}` waits for itself: the plan has a cycle", step.name);
                return Err(PlanError::new(index, problem));
            }
        }

        Ok(Self(Arc::new(Inner {
            text: text::write_steps(&steps),
            steps,
            ancestors,
            is_irrevocable: false,
        })))
    }

    /// The same plan for a child saga that runs past its parent's point of no return, and so may
    /// not abort itself.
    pub fn to_irrevocable(&self) -> Self {
        let steps = text::write_steps(self.steps());
        Self(Arc::new(Inner {
            text: format!("{}{steps}", text::IRREVOCABLE),
            steps: self.0.steps.clone(),
            ancestors: self.0.ancestors.clone(),
            is_irrevocable: true,
        }))
    }

    /// Whether the saga may not abort itself. See [`Self::to_irrevocable`].
    pub fn is_irrevocable(&self) -> bool {
        self.0.is_irrevocable
    }

    /// The steps, by position.
    pub fn steps(&self) -> &[PlanStep] {
        &self.0.steps
    }

    /// The step at a position. It panics if the plan has no such position.
    pub fn step(&self, step: StepIndex) -> &PlanStep {
        &self.0.steps[usize::from(step)]
    }

    /// The position of the step with this name.
    pub fn find(&self, name: &str) -> Option<StepIndex> {
        self.select(|_, step| step.name == name).iter().next()
    }

    /// Every step.
    pub fn all(&self) -> StepSet {
        self.select(|_, _| true)
    }

    /// The step that cannot be undone, if there is one.
    pub fn pivot(&self) -> Option<StepIndex> {
        self.select(|_, step| step.pivot).iter().next()
    }

    /// The steps directly downstream of a step.
    pub fn children(&self, parent: StepIndex) -> StepSet {
        self.select(|_, step| step.parents.contains(parent))
    }

    /// Every step upstream of a step.
    pub fn ancestors(&self, step: StepIndex) -> StepSet {
        self.0.ancestors[usize::from(step)]
    }

    /// Every step downstream of a step.
    pub fn descendants(&self, ancestor: StepIndex) -> StepSet {
        self.select(|index, _| self.ancestors(index).contains(ancestor))
    }

    /// The steps that have no step downstream.
    pub fn last_steps(&self) -> StepSet {
        let mut last = self.all();
        for step in self.steps() {
            last = last - step.parents;
        }
        last
    }

    /// The steps whose successes the owner has to receive.
    ///
    /// The last steps decide the commit, and the pivot's success ends the chance to cancel. A
    /// step's deadline starts with the success of its parents, and ends with its own.
    pub fn watched_by_owner(&self) -> StepSet {
        let mut watched = self.last_steps();
        for (index, step) in (0..).zip(self.steps()) {
            if step.pivot {
                watched.insert(index);
            }
            if step.deadline.is_some() {
                watched.insert(index);
                watched |= step.parents;
            }
        }
        watched
    }

    /// Whether a step may reject, because its rejection always comes before the point of no return.
    pub fn may_reject(&self, step: StepIndex) -> bool {
        if self.is_irrevocable() {
            return false;
        }
        match self.pivot() {
            Some(pivot) => step == pivot || self.ancestors(pivot).contains(step),
            None => true,
        }
    }

    /// Whether a step is the pivot or downstream of it, so that its success is never compensated.
    pub fn is_final(&self, step: StepIndex) -> bool {
        match self.pivot() {
            Some(pivot) => step == pivot || self.ancestors(step).contains(pivot),
            None => false,
        }
    }

    /// The compact text that events carry.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    fn select(&self, is_wanted: impl Fn(StepIndex, &PlanStep) -> bool) -> StepSet {
        let mut selected = StepSet::EMPTY;
        for (index, step) in (0..).zip(self.steps()) {
            if is_wanted(index, step) {
                selected.insert(index);
            }
        }
        selected
    }
}

/// Validates the step at `index`, by itself and against the steps that are listed before it.
fn validate_step(steps: &[PlanStep], index: usize) -> Result<(), String> {
    let step = &steps[index];
    let name = &step.name;
    let earlier = &steps[..index];
    let all: StepSet = (0..steps.len() as StepIndex).collect();

    check_token(name).map_err(|error| format!("the step name {error}"))?;
    if earlier.iter().any(|other| other.name == *name) {
        return Err(format!("two steps are called `{name}`"));
    }
    if step.pivot && earlier.iter().any(|other| other.pivot) {
        return Err(format!(
            "`{name}` is a second pivot, and a plan has at most one"
        ));
    }
    if !all.covers(step.parents) {
        return Err(format!("`{name}` follows a step that is not in the plan"));
    }
    if index > 0 && step.parents.is_empty() {
        return Err(format!("nothing triggers `{name}`"));
    }
    Ok(())
}

/// The transitive closure of the steps' parents, by Warshall's algorithm.
fn find_ancestors(steps: &[PlanStep]) -> Vec<StepSet> {
    let mut ancestors: Vec<StepSet> = steps.iter().map(|step| step.parents).collect();
    for via in 0..steps.len() {
        let upstream_of_via = ancestors[via];
        for upstream in &mut ancestors {
            if upstream.contains(via as StepIndex) {
                *upstream |= upstream_of_via;
            }
        }
    }
    ancestors
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl PartialEq for Plan {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Plan {}

impl Hash for Plan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}
