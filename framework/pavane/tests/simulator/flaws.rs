//! Each test defeats one safeguard, and the simulator must notice.

use pavane::testing::FaultKind::*;
use pavane::testing::{FaultKind, Flaw, Harness, Simulation};

use crate::{bank, plans, seats};

const SEEDS: std::ops::Range<u64> = 0..200;

/// Some seed reports this violation with the flaw, and the same seed reports none at all without
/// it.
fn assert_caught(
    flaw: Flaw,
    violation: &str,
    faults: &'static [FaultKind],
    scenario: impl AsyncFn(&Harness),
) {
    for seed in SEEDS {
        let simulation = Simulation::new(seed).with_faults(faults);
        let flawed = simulation.with_flaw(flaw).run(&scenario);
        if flawed
            .violations
            .iter()
            .any(|found| found.contains(violation))
        {
            println!("seed {seed} catches {flaw:?}");
            let sound = simulation.run(&scenario);
            assert_eq!(
                sound.violations, [""; 0],
                "seed {seed} fails without the flaw too"
            );
            return;
        }
    }
    panic!("no seed reports {violation:?}");
}

#[test]
fn an_ack_before_the_commit_is_caught() {
    assert_caught(
        Flaw::AckBeforeCommit,
        "the books say",
        &[Outages],
        bank::take_deposits,
    );
}

#[test]
fn a_loss_that_nobody_repairs_is_caught() {
    assert_caught(
        Flaw::NoRepair,
        "was lost, and not put back",
        &[BrokerLoss],
        bank::trade,
    );
}

#[test]
fn a_build_that_drops_another_builds_obligation_is_caught() {
    let violation = "promised a compensation, which never ran";
    assert_caught(
        Flaw::ObligationsForgotten,
        violation,
        &[],
        bank::trade_through_a_deploy,
    );
}

#[test]
fn a_consumer_without_an_old_plans_filters_is_caught() {
    assert_caught(
        Flaw::FiltersForgotten,
        "never settled",
        &[BrokerLoss],
        plans::loan_under_an_old_plan,
    );
}

#[test]
fn a_stray_store_that_takes_over_is_caught() {
    assert_caught(Flaw::NoConsent, "was let run", &[Strays], bank::trade);
}

#[test]
fn trust_in_a_follower_is_caught() {
    assert_caught(
        Flaw::TrustsFollowers,
        "never settled",
        &[BrokerLoss, Followers],
        bank::trade,
    );
}

#[test]
fn a_store_that_goes_back_unnoticed_is_caught() {
    assert_caught(Flaw::NoWitness, "decided twice", &[Rewind], bank::trade);
}

#[test]
fn an_auditor_that_saves_into_a_store_that_went_back_is_caught() {
    assert_caught(
        Flaw::BlindAuditSave,
        "saved its position",
        &[Failover],
        bank::take_deposits,
    );
}

#[test]
fn a_purge_that_is_taken_for_expiry_is_caught() {
    assert_caught(
        Flaw::PurgeIsExpiry,
        "was lost, and not put back",
        &[Purge],
        bank::trade,
    );
}

#[test]
fn a_damaged_event_that_is_passed_over_is_caught() {
    assert_caught(
        Flaw::DamageIgnored,
        "never settled",
        &[Damage, Outages],
        bank::trade,
    );
}

#[test]
fn a_foreign_stream_that_is_not_audited_is_caught() {
    assert_caught(
        Flaw::NoForeignAuditor,
        "the books say",
        &[BrokerLoss, Outages],
        bank::take_deposits,
    );
}

#[test]
fn an_absent_entity_that_is_not_locked_is_caught() {
    assert_caught(
        Flaw::AbsentKeysUnlocked,
        "is not the lost one",
        &[Overlap, Rebuild],
        seats::come_and_go,
    );
}

#[test]
fn an_ack_before_the_journal_is_caught() {
    assert_caught(
        Flaw::JournalNotAwaited,
        "the books say",
        &[Failover, StoreLoss],
        bank::take_deposits,
    );
}

#[test]
fn an_answer_before_the_journal_is_caught() {
    assert_caught(
        Flaw::JournalNotAwaited,
        "a result was accepted, and not used",
        &[Failover],
        bank::trade,
    );
}

#[test]
fn an_abort_of_an_unknown_saga_is_caught() {
    assert_caught(
        Flaw::UnknownIsAborted,
        "a run that never began",
        &[Meddling],
        bank::trade,
    );
}

#[test]
fn a_rejection_past_the_pivot_is_caught() {
    assert_caught(
        Flaw::RejectsPastPivot,
        "aborted past the pivot",
        &[],
        bank::trade,
    );
}

#[test]
fn trust_in_a_clock_that_is_ahead_is_caught() {
    assert_caught(
        Flaw::TrustsClock,
        "believed a clock that was ahead",
        &[ClockAhead],
        bank::trade,
    );
}

#[test]
fn a_raised_horizon_that_revives_events_is_caught() {
    assert_caught(Flaw::HorizonRevives, "decided twice", &[Weeks], bank::trade);
}

#[test]
fn a_leader_that_cannot_publish_and_keeps_the_lease_is_caught() {
    assert_caught(
        Flaw::NoRelief,
        "has not given way",
        &[Partition],
        seats::come_and_go,
    );
}
