//! Checks that work is still as its operator saw it, so that a late command does no harm.

use pavane_protocol::{
    Action, EventId, OperatorCommand, Phase, Precondition, Target, Timestamp, Version,
};

const PARKED_SINCE: &str = "it has been parked since the command was given";
const NO_LONGER_PARKED: &str = "it is no longer parked";

/// What an operator can see of a piece of work.
#[derive(Clone, Copy)]
pub(super) struct WorkStatus {
    pub phase: Phase,
    /// The event that announced its parking, if it is parked.
    pub parking: Option<EventId>,
}

/// Fails with what has changed since the command was given.
pub(super) fn check(
    command: &OperatorCommand,
    given_at: Timestamp,
    current: WorkStatus,
) -> Result<(), String> {
    match command.seen {
        Some(Precondition::Work { phase, parking }) => {
            compare(WorkStatus { phase, parking }, current)
        }
        _ => check_without_precondition(&command.action, given_at, current),
    }
}

fn compare(seen: WorkStatus, current: WorkStatus) -> Result<(), String> {
    if seen.phase != current.phase {
        return Err(format!(
            "the command was given for its {} phase, and it is now in its {} phase",
            seen.phase, current.phase
        ));
    }
    match (seen.parking, current.parking) {
        (None, Some(_)) => Err(PARKED_SINCE.into()),
        (Some(_), None) => Err(NO_LONGER_PARKED.into()),
        (Some(seen), Some(current)) if seen != current => {
            Err("it has been tried and parked again since".into())
        }
        _ => Ok(()),
    }
}

/// A command that does not say what was seen holds only where it cannot have been meant for
/// something else.
fn check_without_precondition(
    action: &Action,
    given_at: Timestamp,
    current: WorkStatus,
) -> Result<(), String> {
    let (Action::Discard(target) | Action::Resolve(target, _)) = action else {
        return Ok(());
    };
    if let Some(parking) = current.parking {
        // Event ids rise with time.
        let last_id_before_command = Version::at(given_at).uuid(u64::MAX);
        if parking.0 > last_id_before_command {
            return Err(PARKED_SINCE.into());
        }
        return Ok(());
    }
    if let Target::Job(_) = target {
        return Err(NO_LONGER_PARKED.into());
    }
    // No phase comes before the forward one, and a resolution fits only one side of the verdict. So
    // only a discard can reach the wrong phase of a step.
    let phase = current.phase;
    if matches!(action, Action::Discard(_)) && matches!(phase, Phase::Complete | Phase::Compensate)
    {
        return Err(format!(
            "the command names no phase, and the step has moved on to its {phase} phase"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use pavane_protocol::RunId;

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(seconds)
    }

    fn parked_at(seconds: u64) -> WorkStatus {
        let parking = EventId(Version::at(at(seconds)).uuid(0));
        WorkStatus {
            phase: Phase::Forward,
            parking: Some(parking),
        }
    }

    #[test]
    fn a_command_holds_only_for_the_parking_and_phase_that_were_seen() {
        let seen = parked_at(10);
        assert_eq!(compare(seen, seen), Ok(()));
        assert!(compare(seen, parked_at(20)).is_err());
        assert!(
            compare(
                seen,
                WorkStatus {
                    parking: None,
                    ..seen
                }
            )
            .is_err()
        );
        assert!(
            compare(
                seen,
                WorkStatus {
                    phase: Phase::Compensate,
                    ..seen
                }
            )
            .is_err()
        );
    }

    #[test]
    fn a_bare_discard_holds_only_for_work_that_was_parked_before_it() {
        let discard = Action::Discard(Target::Job("job".into()));
        assert_eq!(
            check_without_precondition(&discard, at(15), parked_at(10)),
            Ok(())
        );
        assert_eq!(
            check_without_precondition(&discard, at(15), parked_at(20)),
            Err(PARKED_SINCE.into())
        );
    }

    #[test]
    fn a_bare_discard_of_a_step_never_drops_a_compensation_that_is_still_being_tried() {
        let discard = Action::Discard(Target::Step(RunId(uuid::Uuid::nil()), "sale.Pay".into()));
        let running = |phase| WorkStatus {
            phase,
            parking: None,
        };
        assert_eq!(
            check_without_precondition(&discard, at(0), running(Phase::Forward)),
            Ok(())
        );
        assert!(check_without_precondition(&discard, at(0), running(Phase::Compensate)).is_err());
    }
}
