//! Decides by its saga's deadline whether an outside call is worth making, and how soon.
//!
//! The deadline was set by another service's clock, and a call's length is a guess. So a call is
//! only ever delayed here. It is dropped when the owner says that the saga is aborted.

use std::time::Duration;

use pavane_protocol::{Phase, Role, Timestamp};

use crate::record::Work;

/// Past its deadline, a call waits for the abort for one part in this many of the time that it had.
const GRACE_SHARE: u32 = 4;
const MIN_GRACE: Duration = Duration::from_secs(1);
const MAX_GRACE: Duration = Duration::from_secs(60);

/// An outside call's chance of ending before its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prospect {
    /// No deadline can abort it.
    Unhurried,
    /// It keeps its place in the queue until half of the time that it had to spare is gone.
    InTime {
        late_at: Timestamp,
    },
    Late,
    /// It cannot end in time, so it waits for the abort. If none has come by then, it is made.
    Hopeless {
        abort_due: Timestamp,
    },
}

impl Prospect {
    /// `shortest` is the least time that the handler's calls have taken lately.
    pub fn of(work: &Work, role: &Role, phase: Phase, now: Timestamp, shortest: Duration) -> Self {
        let (Some(saga), Some(index)) = (&work.origin.saga, role.index()) else {
            return Self::Unhurried;
        };
        if phase != Phase::Forward || !work.step.may_reject_now(role) {
            return Self::Unhurried;
        }
        let step_deadline = saga
            .plan
            .step(index)
            .deadline
            .map(|limit| work.latest + limit);
        match [saga.deadline, step_deadline].into_iter().flatten().min() {
            Some(deadline) => Self::between(work.latest, deadline, now, shortest),
            None => Self::Unhurried,
        }
    }

    fn between(
        arrived: Timestamp,
        deadline: Timestamp,
        now: Timestamp,
        shortest: Duration,
    ) -> Self {
        let allowed = deadline.since(arrived);
        let late_at = arrived + allowed.saturating_sub(shortest) / 2;
        let grace = (allowed / GRACE_SHARE).clamp(MIN_GRACE, MAX_GRACE);
        let abort_due = deadline.max(arrived) + grace;
        if now + shortest >= deadline && now < abort_due {
            Self::Hopeless { abort_due }
        } else if now < late_at {
            Self::InTime { late_at }
        } else {
            Self::Late
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(seconds)
    }

    #[test]
    fn a_call_of_two_seconds_with_twelve_to_go_falls_behind_and_then_waits_for_the_abort() {
        let prospect = |now| Prospect::between(at(100), at(112), at(now), Duration::from_secs(2));
        assert_eq!(prospect(100), Prospect::InTime { late_at: at(105) });
        assert_eq!(prospect(104), Prospect::InTime { late_at: at(105) });
        assert_eq!(prospect(105), Prospect::Late);
        assert_eq!(prospect(109), Prospect::Late);
        assert_eq!(prospect(110), Prospect::Hopeless { abort_due: at(115) });
        assert_eq!(prospect(114), Prospect::Hopeless { abort_due: at(115) });
        assert_eq!(prospect(115), Prospect::Late);
    }

    #[test]
    fn a_clock_that_is_far_ahead_of_the_owners_costs_a_second() {
        let prospect = |now| Prospect::between(at(1000), at(112), at(now), Duration::ZERO);
        assert_eq!(
            prospect(1000),
            Prospect::Hopeless {
                abort_due: at(1001)
            }
        );
        assert_eq!(prospect(1001), Prospect::Late);
    }
}
