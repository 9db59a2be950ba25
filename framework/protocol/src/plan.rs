//! A saga's plan: a DAG of steps, and its compact text.
//!
//! The text lists the steps with commas, each as `Name[:parents][!][@deadline]`: the parents as a hexadecimal bit
//! set, `!` for the pivot, and the deadline in milliseconds. A leading `!` marks a plan that may not abort itself.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Name, StepIndex, StepSet, check_token};

/// The most steps in one plan. A larger flow is split into child sagas.
pub const MAX_STEPS: usize = 64;
/// Every event and record repeats its plan, and a process meets only a few.
const REMEMBERED_PLANS: usize = 16;

/// One step, as the plan knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanStep {
    /// Unique within the plan.
    pub name: Name,
    /// The steps that must succeed first.
    pub parents: StepSet,
    /// Whether this is the step that cannot be undone.
    pub pivot: bool,
    /// How long the step may take once its parents have succeeded.
    pub deadline: Option<Duration>,
}

/// A checked plan. Cloning is cheap.
#[derive(Clone)]
pub struct Plan(Arc<Shape>);

struct Shape {
    text: String,
    steps: Vec<PlanStep>,
    ancestors: Vec<StepSet>,
    firm: bool,
}

/// Why steps do not make a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct PlanError {
    /// The step at fault.
    pub step: usize,
    problem: String,
}

fn refuse<T>(step: usize, problem: String) -> Result<T, PlanError> {
    Err(PlanError { step, problem })
}

impl Plan {
    /// Checks that the steps form a DAG below the first one, with at most one pivot.
    pub fn new(steps: Vec<PlanStep>) -> Result<Self, PlanError> {
        if !(1..=MAX_STEPS).contains(&steps.len()) {
            return refuse(
                0,
                format!(
                    "a plan has 1 to {MAX_STEPS} steps, and this one has {}",
                    steps.len()
                ),
            );
        }
        let all = StepSet::from_iter(0..steps.len() as StepIndex);
        for (at, step) in steps.iter().enumerate() {
            let (name, earlier) = (&step.name, &steps[..at]);
            check_token(name).or_else(|error| refuse(at, format!("the step name {error}")))?;
            if earlier.iter().any(|other| other.name == *name) {
                return refuse(at, format!("two steps are called `{name}`"));
            } else if step.pivot && earlier.iter().any(|other| other.pivot) {
                return refuse(
                    at,
                    format!("`{name}` is a second pivot, and a plan has at most one"),
                );
            } else if !all.covers(step.parents) {
                return refuse(
                    at,
                    format!("`{name}` follows a step that is not in the plan"),
                );
            } else if at > 0 && step.parents.is_empty() {
                return refuse(at, format!("nothing triggers `{name}`"));
            }
        }
        let ancestors = ancestors(&steps);
        match all
            .iter()
            .map(usize::from)
            .find(|&at| ancestors[at].contains(at as StepIndex))
        {
            Some(at) => refuse(
                at,
                format!(
                    "`{}` waits for itself: the plan has a cycle",
                    steps[at].name
                ),
            ),
            None => Ok(Self(Arc::new(Shape {
                text: write(&steps),
                steps,
                ancestors,
                firm: false,
            }))),
        }
    }

    /// The same plan for a child that runs past its parent's point of no return, and so may not abort itself.
    pub fn to_irrevocable(&self) -> Self {
        let Shape {
            steps, ancestors, ..
        } = &*self.0;
        let text = format!("!{}", write(steps));
        Self(Arc::new(Shape {
            text,
            steps: steps.clone(),
            ancestors: ancestors.clone(),
            firm: true,
        }))
    }

    /// Whether the saga may not abort itself.
    pub fn is_irrevocable(&self) -> bool {
        self.0.firm
    }

    /// The steps, by position.
    pub fn steps(&self) -> &[PlanStep] {
        &self.0.steps
    }

    /// The step at a position in this plan.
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

    /// The step that cannot be undone.
    pub fn pivot(&self) -> Option<StepIndex> {
        self.select(|_, step| step.pivot).iter().next()
    }

    /// The steps directly below one.
    pub fn children(&self, parent: StepIndex) -> StepSet {
        self.select(|_, step| step.parents.contains(parent))
    }

    /// Every step above one.
    pub fn ancestors(&self, step: StepIndex) -> StepSet {
        self.0.ancestors[usize::from(step)]
    }

    /// Every step below one.
    pub fn descendants(&self, ancestor: StepIndex) -> StepSet {
        self.select(|at, _| self.ancestors(at).contains(ancestor))
    }

    /// The steps with nothing below them.
    pub fn last_steps(&self) -> StepSet {
        self.steps()
            .iter()
            .fold(self.all(), |last, step| last - step.parents)
    }

    /// The steps whose success the owner has to hear.
    pub fn watched_by_owner(&self) -> StepSet {
        let timed = self.select(|_, step| step.deadline.is_some());
        let watched = self.last_steps() | timed | self.select(|_, step| step.pivot);
        timed
            .iter()
            .fold(watched, |watched, step| watched | self.step(step).parents)
    }

    /// Whether a rejection by this step always comes before the point of no return.
    pub fn may_reject(&self, step: StepIndex) -> bool {
        !self.is_irrevocable()
            && self
                .pivot()
                .is_none_or(|pivot| pivot == step || self.ancestors(pivot).contains(step))
    }

    /// The compact text that events carry.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    fn select(&self, wanted: impl Fn(StepIndex, &PlanStep) -> bool) -> StepSet {
        (0..)
            .zip(self.steps())
            .filter(|&(at, step)| wanted(at, step))
            .map(|(at, _)| at)
            .collect()
    }
}

fn ancestors(steps: &[PlanStep]) -> Vec<StepSet> {
    let mut above = Vec::from_iter(steps.iter().map(|step| step.parents));
    for via in 0..steps.len() {
        let beyond = above[via];
        above
            .iter_mut()
            .filter(|set| set.contains(via as StepIndex))
            .for_each(|set| *set |= beyond);
    }
    above
}

fn write(steps: &[PlanStep]) -> String {
    let mut text = String::new();
    for step in steps {
        text += if text.is_empty() { "" } else { "," };
        text += &step.name;
        if !step.parents.is_empty() {
            let _ = write!(text, ":{:x}", step.parents.0);
        }
        text += if step.pivot { "!" } else { "" };
        if let Some(deadline) = step.deadline {
            let _ = write!(text, "@{}", deadline.as_millis());
        }
    }
    text
}

fn read_step(text: &str) -> Option<PlanStep> {
    let (text, deadline) = match text.split_once('@') {
        Some((text, millis)) => (text, Some(Duration::from_millis(millis.parse().ok()?))),
        None => (text, None),
    };
    let (text, pivot) = text
        .strip_suffix('!')
        .map_or((text, false), |text| (text, true));
    let (name, parents) = text.split_once(':').unwrap_or((text, "0"));
    Some(PlanStep {
        name: name.into(),
        parents: StepSet(u64::from_str_radix(parents, 16).ok()?),
        pivot,
        deadline,
    })
}

fn read(text: &str) -> Result<Plan, PlanError> {
    let steps = text
        .strip_prefix('!')
        .unwrap_or(text)
        .split(',')
        .take(MAX_STEPS + 1)
        .enumerate();
    let steps = steps.map(|(at, step)| {
        read_step(step).map_or_else(|| refuse(at, format!("step {at} is garbled")), Ok)
    });
    let plan = Plan::new(steps.collect::<Result<_, _>>()?)?;
    Ok(if text.starts_with('!') {
        plan.to_irrevocable()
    } else {
        plan
    })
}

impl FromStr for Plan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        thread_local!(static RECENT: RefCell<Vec<Plan>> = const { RefCell::new(Vec::new()) });
        RECENT.with_borrow_mut(|recent| {
            if let Some(plan) = recent.iter().find(|plan| plan.as_str() == text) {
                return Ok(plan.clone());
            }
            let plan = read(text)?;
            recent.truncate(REMEMBERED_PLANS - 1);
            recent.insert(0, plan.clone());
            Ok(plan)
        })
    }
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

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Name::deserialize(from)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
