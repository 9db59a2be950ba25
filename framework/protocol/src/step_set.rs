//! Sets of a plan's steps.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::MAX_STEPS;

/// A step's position in its plan. The owner's step is 0.
pub type StepIndex = u8;

/// A set of step positions. Written as a list in JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StepSet(pub u64);

impl StepSet {
    /// No steps.
    pub const EMPTY: Self = Self(0);

    /// The set of one step. A position that no plan can have gives the empty set.
    pub fn of(step: StepIndex) -> Self {
        Self(1u64.checked_shl(step.into()).unwrap_or(0))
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
        (0..(MAX_STEPS as u32 - self.0.leading_zeros()) as StepIndex)
            .filter(move |&step| self.contains(step))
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
        steps
            .into_iter()
            .fold(Self::EMPTY, |set, step| set | Self::of(step))
    }
}

impl Serialize for StepSet {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() {
            to.collect_seq(self.iter())
        } else {
            to.serialize_u64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for StepSet {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        if from.is_human_readable() {
            Vec::deserialize(from).map(Self::from_iter)
        } else {
            u64::deserialize(from).map(Self)
        }
    }
}
