//! Decides by its saga's deadline whether an outside call is worth making, and how soon.
//!
//! The deadline was set by another service's clock, and a call's length is a guess. So a call is only ever delayed. It
//! is dropped when the owner says that the saga is aborted.

use std::time::Duration;

use pavane_protocol::{Phase, Role, Timestamp};

use crate::record::Work;

/// How long past the deadline a call waits for the abort, as a share of the time that it had, and its bounds.
const GRACE_SHARE: u32 = 4;
const LEAST_GRACE: Duration = Duration::from_secs(1);
const MOST_GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prospect {
    /// No deadline can abort it.
    Unhurried,
    /// It keeps its place in the queue until this time, when half of the time that it had to spare is gone.
    InTime(Timestamp),
    Late,
    /// It cannot end in time, and waits until this time for the abort.
    Hopeless(Timestamp),
}

impl Prospect {
    /// `shortest` is the least time that the handler's calls have taken of late.
    pub fn of(work: &Work, role: &Role, phase: Phase, now: Timestamp, shortest: Duration) -> Self {
        let (Some(saga), Some(index)) = (&work.origin.saga, role.index()) else {
            return Self::Unhurried;
        };
        if phase != Phase::Forward || !work.step.may_reject(role) {
            return Self::Unhurried;
        }
        let own_deadline = saga
            .plan
            .step(index)
            .deadline
            .map(|limit| work.latest + limit);
        match saga.deadline.into_iter().chain(own_deadline).min() {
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
        let abort_due =
            deadline.max(arrived) + (allowed / GRACE_SHARE).clamp(LEAST_GRACE, MOST_GRACE);
        if now + shortest >= deadline && now < abort_due {
            Self::Hopeless(abort_due)
        } else if now < late_at {
            Self::InTime(late_at)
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
        assert_eq!(
            [prospect(100), prospect(104)],
            [Prospect::InTime(at(105)); 2]
        );
        assert_eq!([prospect(105), prospect(109)], [Prospect::Late; 2]);
        assert_eq!(
            [prospect(110), prospect(114)],
            [Prospect::Hopeless(at(115)); 2]
        );
        assert_eq!(prospect(115), Prospect::Late);
    }

    #[test]
    fn a_clock_that_is_far_ahead_of_the_owners_costs_a_second() {
        let prospect = |now| Prospect::between(at(1000), at(112), at(now), Duration::ZERO);
        assert_eq!(
            [prospect(1000), prospect(1001)],
            [Prospect::Hopeless(at(1001)), Prospect::Late]
        );
    }
}
