//! Keeps turns from deadlocking on Pavane's own records.
//!
//! A turn learns which records it needs as it goes. It waits only for a record that comes later in
//! [`Key::lock_order`] than all that it holds. If an earlier one is taken, the turn starts over,
//! and then locks at once all that it is known to need.

use super::key::{Key, Tag};
use crate::store::IfLocked;

/// A turn that has started over this often waits for any record, and leaves a deadlock to the
/// database.
const MAX_RESTARTS: u32 = 4;

/// What the attempts at one turn have learnt about the locks that it needs.
#[derive(Default)]
pub(crate) struct LockPlan {
    /// What the previous attempt came to need.
    known: Vec<Key>,
    /// What this attempt has asked for.
    asked: Vec<Key>,
    /// The position in `asked` of the key that is last in the lock order.
    highest: Option<usize>,
    restarts: u32,
}

impl LockPlan {
    /// Begins another attempt, after a conflict.
    pub fn restart(&mut self) {
        self.known = std::mem::take(&mut self.asked);
        // A local record is a lock on the whole service, for which a turn has to queue first.
        self.known.retain(|key| !key.is(Tag::Local));
        self.highest = None;
        self.restarts += 1;
    }

    /// What to lock along with an attempt's first keys.
    pub fn take_known(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.known)
    }

    /// Notes keys that are about to be locked, and says whether to wait for them. The keys must be
    /// in lock order.
    pub fn ask(&mut self, keys: &[Key]) -> IfLocked {
        let (Some(first), Some(last)) = (keys.first(), keys.last()) else {
            return IfLocked::Wait;
        };
        let highest_held = self.highest.map(|index| self.asked[index].lock_order());
        let is_in_order = highest_held < Some(first.lock_order());
        if highest_held < Some(last.lock_order()) {
            self.highest = Some(self.asked.len() + keys.len() - 1);
        }
        self.asked.extend_from_slice(keys);

        if is_in_order || self.restarts >= MAX_RESTARTS {
            IfLocked::Wait
        } else {
            IfLocked::Fail
        }
    }
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use super::*;

    #[test]
    fn a_turn_waits_only_for_later_keys_and_locks_the_others_first_next_time() {
        let step = Key::of(b"s1");
        let apple = Key::of(b"eapple");
        let pear = Key::of(b"epear");
        let mut plan = LockPlan::default();

        assert_eq!(plan.ask(from_ref(&step)), IfLocked::Wait);
        assert_eq!(plan.ask(from_ref(&pear)), IfLocked::Wait);
        assert_eq!(plan.ask(from_ref(&apple)), IfLocked::Fail);

        plan.restart();
        assert_eq!(plan.take_known(), [step, pear, apple]);
    }
}
