//! The simulator does not report what the promises allow, but does report a failure that looks much
//! the same.

use std::time::Duration;

use pavane::prelude::*;
use pavane::testing::{Fault, FaultKind, Harness, Phase, Simulation};
use tokio::time::sleep;

use crate::{DAY, events};

events!(
    Claim = "claim",
    Logged = "logged",
    Checked = "checked",
    Query = "query",
    Reviewed = "reviewed"
);

saga! { Note { Log: Claim => Logged; } }
saga! {
    Audit {
        Log:   Claim  => Logged;
        Check: Logged => Checked, child = Review;
    }
}
saga! { Review { Read: Query => Reviewed; } }

struct Office;

#[pavane::handlers]
impl Office {
    #[step(Note::Log, Audit::Log, compensate = none)]
    fn log(&self) -> Outcome<Logged> {
        Ok(Logged(0))
    }

    #[step(Audit::Check, then = checked)]
    fn check(&self) -> Child<Review, Checked> {
        Ok(Query(0))
    }

    fn checked(&self) -> Result<Checked> {
        Ok(Checked(0))
    }

    #[step(Review::Read, compensate = none)]
    fn read(&self) -> Deferred<Reviewed> {
        wait()
    }
}

async fn start_office(test: &Harness) {
    test.service("office", |service| service.handle(Office))
        .await;
}

#[test]
fn events_that_are_older_than_the_outbox_need_not_be_put_back() {
    for seed in 0..10 {
        let report = Simulation::new(seed)
            .with_faults(&[FaultKind::BrokerLoss])
            .run(async |test| {
                start_office(test).await;
                test.run::<Note>("old", &Claim(0)).await;
                test.advance(2 * DAY).await;
                test.storm(async {
                    test.insist::<Note>("new", &Claim(0)).await;
                    sleep(Duration::from_secs(10)).await;
                })
                .await;
            });
        assert_eq!(report.violations, [""; 0], "seed {seed}");
        assert_eq!(report.settled, 2);
    }
}

#[test]
fn a_saga_may_be_left_waiting_for_a_person_and_so_may_its_parent() {
    Simulation::check(0..6, async |test| {
        start_office(test).await;
        test.start::<Review>("alone", &Query(0)).await;
        test.start::<Audit>("parent", &Claim(0)).await;
        test.storm(sleep(Duration::from_secs(5))).await;
    });
}

#[test]
fn a_step_that_fails_before_it_can_wait_is_reported() {
    let report = Simulation::new(0).with_faults(&[]).run(async |test| {
        start_office(test).await;
        test.inject(Review::Read, Phase::Forward, Fault::Fail(u32::MAX));
        test.start::<Review>("stuck", &Query(0)).await;
    });
    assert_eq!(
        report.violations,
        [concat!(
            r#"P6: review "stuck": it never settled: it waits for `review.Read`, "#,
            "whose forward phase keeps failing in `office`: the test made this attempt fail"
        )]
    );
}
