//! Sets of a plan's steps.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A step's position in its plan. The owner's step is 0.
pub type StepIndex = u8;

/// A set of step positions, with one bit for each step. In JSON it is a list of the positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StepSet(pub u64);

impl StepSet {
    /// No steps.
    pub const EMPTY: Self = Self(0);

    /// The set of one step. A position that no plan can have gives the empty set.
    pub fn of(step: StepIndex) -> Self {
        Self(1u64.checked_shl(step.into()).unwrap_or(0))
    }

    /// Adds a step. A position that no plan can have is ignored.
    pub fn insert(&mut self, step: StepIndex) {
        *self |= Self::of(step);
    }

    /// Whether the step is in the set.
    pub fn contains(self, step: StepIndex) -> bool {
        !(self & Self::of(step)).is_empty()
    }

    /// Whether every step of `other` is in the set.
    pub fn covers(self, other: Self) -> bool {
        (other - self).is_empty()
    }

    /// Whether there are no steps.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The steps, in plan order.
    pub fn iter(self) -> impl Iterator<Item = StepIndex> {
        let past_last = (u64::BITS - self.0.leading_zeros()) as StepIndex;
        (0..past_last).filter(move |&step| self.contains(step))
    }
}

impl BitOr for StepSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for StepSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for StepSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for StepSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl FromIterator<StepIndex> for StepSet {
    fn from_iter<I: IntoIterator<Item = StepIndex>>(steps: I) -> Self {
        let mut set = Self::EMPTY;
        for step in steps {
            set.insert(step);
        }
        set
    }
}

impl Serialize for StepSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_seq(self.iter())
        } else {
            serializer.serialize_u64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for StepSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let steps = Vec::<StepIndex>::deserialize(deserializer)?;
            Ok(steps.into_iter().collect())
        } else {
            u64::deserialize(deserializer).map(Self)
        }
    }
}
