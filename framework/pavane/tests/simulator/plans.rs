//! A loan that waits for its approval while a step is added to the plan, so that its payer's
//! trigger changes.

use std::time::Duration;

use pavane::prelude::*;
use pavane::testing::Harness;
use tokio::time::sleep;

use crate::events;

events!(
    Applied = "applied",
    Granted = "granted",
    Screened = "screened",
    Paid = "paid"
);

saga! {
    Loan {
        Grant: Applied => Granted;
        Pay:   Granted => Paid;
    }
}

saga! {
    ScreenedLoan(kind = "loan") {
        Grant:  Applied  => Granted;
        Screen: Granted  => Screened;
        Pay:    Screened => Paid;
    }
}

struct Lender;

#[pavane::handlers]
impl Lender {
    #[step(Loan::Grant, compensate = none)]
    fn grant(&self) -> Deferred<Granted> {
        wait()
    }
}

struct Payer;

#[pavane::handlers]
impl Payer {
    #[step(Loan::Pay, compensate = none)]
    fn pay(&self) -> Outcome<Paid> {
        Ok(Paid(0))
    }
}

struct ScreenedPayer;

#[pavane::handlers]
impl ScreenedPayer {
    #[step(ScreenedLoan::Pay, compensate = none)]
    fn pay(&self) -> Outcome<Paid> {
        Ok(Paid(0))
    }
}

/// The loan starts under the old plan, and is granted once only the new build of its payer is left.
pub async fn loan_under_an_old_plan(test: &Harness) {
    let lender = test
        .service("lender", |service| service.handle(Lender))
        .await;
    test.service("payer", |service| service.handle(Payer)).await;
    let token = lender
        .start::<Loan>("loan", &Applied(0))
        .await
        .unwrap()
        .token();

    test.next_build("payer", |service| service.handle(ScreenedPayer));
    test.storm(sleep(Duration::from_secs(8))).await;

    // After this, the auditor trusts the consumer again and no longer reads the stream itself. So
    // the payer gets its old trigger only if the consumer still has a filter for it.
    test.advance(Duration::from_secs(3600)).await;
    sleep(Duration::from_secs(3)).await;
    test.finish(Loan::Grant, token, Ok(Granted(0))).await;
    test.quiet().await;
}
