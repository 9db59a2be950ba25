//! A result for a waiting step that comes before the step has run, or after the saga was aborted.

use super::*;

events!(
    Applied = "applied",
    Approved = "approved",
    Refused = "refused"
);

saga! {
    Loan {
        Approve: Applied  => Approved | Refused;
        Deposit: Approved => Paid | Declined;
    }
}

struct Bank;

#[pavane::handlers]
impl Bank {
    #[step(Loan::Approve, compensate = none)]
    fn approve(&self) -> Deferred<Approved, Refused> {
        wait()
    }

    #[step(Loan::Deposit, compensate = none)]
    fn deposit(&self, approved: &Approved) -> Deferred<Paid, Declined> {
        match approved.0.as_str() {
            "pay at once" => Ok(Paid("at once".into())),
            "skip" => skip(Paid::default()),
            "decline at once" => reject(Declined::default()),
            _ => wait(),
        }
    }

    #[on]
    fn transfer_came(&self, ping: &Ping, cx: &mut Context) -> Result<()> {
        cx.finish(Loan::Deposit, ping.0.parse()?, paid());
        Ok(())
    }
}

/// Runs a loan whose `Deposit` step is given its result early, before the step has been triggered.
/// The `Approve` step gets this result only after more than the horizon.
async fn loan_with_early_deposit(
    approval: Result<&str, Refused>,
) -> Result<(Harness, Service, Verdict<Loan>)> {
    let test = Harness::new();
    let bank = test.service("bank", |service| service.handle(Bank)).await;
    let token = bank.start::<Loan>("l", &Applied::default()).await?.token();
    let finish = bank.finish(Loan::Deposit, token, paid()).await?;
    assert_eq!(finish, Finish::Accepted);

    test.advance(20 * DAY).await;
    bank.finish(
        Loan::Approve,
        token,
        approval.map(|script| Approved(script.into())),
    )
    .await?;
    let verdict = test.settled::<Loan>("l").await;
    Ok((test, bank, verdict))
}

#[tokio::test]
async fn an_early_result_outlasts_the_horizon() -> Result<()> {
    let (test, bank, verdict) = loan_with_early_deposit(Ok("wait")).await?;
    assert!(verdict.is_committed());
    assert!(parked_events(&bank).await.is_empty());
    assert_eq!(test.events::<Paid>(), [paid().unwrap()]);
    Ok(())
}

#[tokio::test]
async fn an_early_result_stands_for_a_step_that_succeeds_by_itself() -> Result<()> {
    let (test, bank, _) = loan_with_early_deposit(Ok("pay at once")).await?;
    assert!(parked_events(&bank).await.is_empty());
    assert_eq!(test.events::<Paid>(), [paid().unwrap()]);
    Ok(())
}

#[tokio::test]
async fn an_early_result_is_parked_if_its_step_rejects() -> Result<()> {
    let (_test, bank, verdict) = loan_with_early_deposit(Ok("decline at once")).await?;
    assert!(!verdict.is_committed());
    assert_eq!(parked_events(&bank).await, ["paid"]);
    Ok(())
}

#[tokio::test]
async fn an_early_result_is_parked_if_its_saga_aborts_first() -> Result<()> {
    let (_test, bank, verdict) = loan_with_early_deposit(Err(Refused::default())).await?;
    assert!(!verdict.is_committed());
    assert_eq!(parked_events(&bank).await, ["paid"]);

    let token = bank.saga::<Loan>("l").await?.unwrap().token();
    let finish = bank.finish(Loan::Deposit, token, paid()).await?;
    assert_eq!(
        finish,
        Finish::Duplicate,
        "it is not the caller's to refund"
    );
    Ok(())
}

#[tokio::test]
async fn a_handlers_result_that_comes_too_late_is_parked_once() -> Result<()> {
    let test = Harness::new();
    let bank = test.service("bank", |service| service.handle(Bank)).await;
    let token = bank.start::<Loan>("l", &Applied::default()).await?.token();
    bank.cancel::<Loan>("l", "changed my mind").await?;
    for _ in 0..3 {
        bank.emit(&Ping(token.to_string())).await?;
    }
    test.quiet().await;
    let status = test.status::<Loan>("l").await;
    assert!(matches!(status, Status::Settled(Verdict::Aborted(_))));
    assert_eq!(parked_events(&bank).await, ["paid"]);
    Ok(())
}

#[tokio::test]
async fn a_payment_for_a_step_that_skipped_is_no_duplicate() -> Result<()> {
    let test = Harness::new();
    let bank = test.service("bank", |service| service.handle(Bank)).await;
    let token = bank.start::<Loan>("l", &Applied::default()).await?.token();
    bank.finish(Loan::Approve, token, Ok(Approved("skip".into())))
        .await?;
    let finish = bank.finish(Loan::Deposit, token, paid()).await?;
    assert_eq!(finish, Finish::Conflict);
    Ok(())
}
