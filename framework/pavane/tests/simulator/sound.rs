//! With every safeguard in place, no seed breaks a promise.

use pavane::testing::{FaultKind, Simulation};

use crate::{bank, plans, seats};

#[test]
fn the_bank_keeps_its_books() {
    Simulation::check(0..40, bank::trade);
}

#[test]
fn the_bank_keeps_its_books_through_deploys_and_rollbacks() {
    Simulation::check(100..130, bank::trade_through_a_deploy);
}

#[test]
fn each_deposit_from_a_foreign_stream_is_booked_once() {
    Simulation::check(0..30, bank::take_deposits);
}

#[test]
fn a_commit_to_a_store_that_has_gone_back_hides_no_deposit() {
    let mut forks = 0;
    for seed in 5040..5100 {
        let report = Simulation::new(seed)
            .with_faults(&[FaultKind::Rewind, FaultKind::Overlap])
            .run(bank::take_deposits);
        assert_eq!(report.violations, [""; 0], "seed {seed}");
        forks += report.forks;
    }
    assert!(
        forks > 0,
        "no replica committed before the loss was noticed"
    );
}

#[test]
fn a_stream_that_is_full_while_it_is_repaired_gets_every_event_in_the_end() {
    use FaultKind::{BrokerLoss, FullStream, Purge, Restarts};
    for seed in 0..12 {
        let report = Simulation::new(seed)
            .with_faults(&[FullStream, BrokerLoss, Purge, Restarts])
            .run(bank::trade);
        assert_eq!(report.violations, [""; 0], "seed {seed}");
    }
}

#[test]
fn a_participant_that_was_down_for_weeks_carries_out_its_verdicts() {
    Simulation::check(10_020..10_030, bank::weeks_without_the_ledger);
}

#[test]
fn entities_that_come_and_go_are_rebuilt_as_they_were() {
    Simulation::check(10_000..10_040, seats::come_and_go);
}

#[test]
fn a_saga_outlives_the_plan_that_it_began_with() {
    Simulation::check(0..20, plans::loan_under_an_old_plan);
}

#[test]
fn the_same_seed_gives_the_same_run() {
    for seed in 0..6 {
        let run = || Simulation::new(seed).run(bank::trade_through_a_deploy);
        assert_eq!(run(), run());
    }
}
