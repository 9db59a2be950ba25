//! What `cancel`, `finish` and `status` answer is true, and stays true.

use std::time::Duration;

use pavane::{Cancellation, Finish, Status};

use crate::events;
use crate::fixtures::*;

fn paid() -> Result<Paid, Declined> {
    Ok(Paid("by transfer".into()))
}

async fn parked_events(service: &Service) -> Vec<String> {
    service
        .parked(9)
        .await
        .unwrap()
        .iter()
        .map(|it| it.events[0].name.to_string())
        .collect()
}

#[tokio::test]
async fn a_cancel_of_a_forgotten_or_mistyped_id_says_unknown_and_announces_nothing() -> Result<()> {
    let (shop, _) = Shop::open().await;
    assert!(shop.run("old").await.is_committed());
    shop.test.advance(9 * DAY).await;
    for id in ["old", "mistyped", "mistyped"] {
        assert_eq!(
            shop.orders.cancel::<Checkout>(id, "why not").await?,
            Cancellation::Unknown
        );
        assert!(shop.orders.status::<Checkout>(id).await?.is_none());
    }
    shop.test.advance(9 * DAY).await;
    assert!(notices(&shop.test, "aborted").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_cancel_holds_against_a_request_that_asks_to_run_again() -> Result<()> {
    let (shop, _) = Shop::open().await;
    shop.orders.cancel::<Checkout>("o", "too slow").await?;
    let saga = shop
        .orders
        .start::<Checkout>("o", &order("fine"))
        .again()
        .await?;
    assert!(matches!(
        saga.settled().await?,
        Verdict::Aborted(Abort::Requested { .. })
    ));
    assert_eq!(
        shop.orders.cancel::<Checkout>("o", "still").await?,
        Cancellation::Aborted
    );
    shop.test.quiet().await;
    assert!(shop.test.history().iter().all(|event| event.saga.is_none()));

    let saga = shop
        .orders
        .start::<Checkout>("o", &order("fine"))
        .again()
        .await?;
    assert!(
        saga.settled().await?.is_committed(),
        "a request after the one that was cancelled runs"
    );
    Ok(())
}

#[tokio::test]
async fn a_second_result_is_told_whether_it_agrees_with_the_first() -> Result<()> {
    let (shop, payments) = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let token = shop.token("o").await;
    assert_eq!(
        payments.finish(Checkout::Charge, token, paid()).await?,
        Finish::Accepted
    );
    assert_eq!(
        payments.finish(Checkout::Charge, token, paid()).await?,
        Finish::Duplicate
    );
    assert_eq!(
        payments
            .finish(Checkout::Charge, token, Err(Declined::default()))
            .await?,
        Finish::Conflict
    );
    Ok(())
}

#[tokio::test]
async fn a_result_for_a_forgotten_saga_is_unknown_and_ends_up_parked() -> Result<()> {
    let (shop, payments) = Shop::open().await;
    assert!(!shop.run("wait").await.is_committed());
    let token = shop.token("wait").await;
    assert_eq!(
        payments.finish(Checkout::Charge, token, paid()).await?,
        Finish::TooLate
    );
    shop.test.advance(9 * DAY).await;
    for _ in 0..2 {
        assert_eq!(
            payments.finish(Checkout::Charge, token, paid()).await?,
            Finish::Unknown
        );
    }
    shop.test.advance(9 * DAY).await;
    assert_eq!(parked_events(&payments).await, ["paid"]);

    let job = Target::Job(payments.parked(1).await?.remove(0).job);
    assert!(
        shop.test
            .order("payments", Action::Discard(job))
            .await
            .is_ok()
    );
    assert!(parked_events(&payments).await.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_late_result_does_not_let_a_forgotten_step_run_again() -> Result<()> {
    let (shop, payments) = Shop::open().await;
    assert!(shop.run("fine").await.is_committed());
    let token = shop.token("fine").await;
    let trigger = shop
        .test
        .history()
        .into_iter()
        .find(|event| event.payload.name == "reserved")
        .unwrap();
    shop.test.advance(9 * DAY).await;
    assert_eq!(
        payments.finish(Checkout::Charge, token, paid()).await?,
        Finish::Unknown
    );
    shop.test.deliver(&trigger).await;
    assert_eq!(
        shop.deeds().iter().filter(|deed| *deed == "charge").count(),
        1
    );
    assert_eq!(parked_events(&payments).await, ["reserved"]);
    Ok(())
}

#[tokio::test]
async fn a_step_that_never_had_its_turn_knows_of_the_abort() -> Result<()> {
    let (shop, payments) = Shop::open().await;
    assert!(!shop.run("no stock").await.is_committed());
    assert_eq!(
        payments
            .finish(Checkout::Charge, shop.token("no stock").await, paid())
            .await?,
        Finish::TooLate
    );
    Ok(())
}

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

/// Pays the deposit early, and ends the approval after more than the horizon.
async fn loan(approval: Result<&str, Refused>) -> Result<(Harness, Service, Verdict<Loan>)> {
    let test = Harness::new();
    let bank = test.service("bank", |service| service.handle(Bank)).await;
    let token = bank.start::<Loan>("l", &Applied::default()).await?.token();
    assert_eq!(
        bank.finish(Loan::Deposit, token, paid()).await?,
        Finish::Accepted
    );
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
    let (test, bank, verdict) = loan(Ok("wait")).await?;
    assert!(verdict.is_committed() && parked_events(&bank).await.is_empty());
    assert_eq!(test.events::<Paid>(), [paid().unwrap()]);
    Ok(())
}

#[tokio::test]
async fn an_early_result_stands_for_a_step_that_succeeds_by_itself() -> Result<()> {
    let (test, bank, _) = loan(Ok("pay at once")).await?;
    assert!(parked_events(&bank).await.is_empty());
    assert_eq!(test.events::<Paid>(), [paid().unwrap()]);
    Ok(())
}

#[tokio::test]
async fn an_early_result_is_parked_if_its_step_rejects() -> Result<()> {
    let (_test, bank, verdict) = loan(Ok("decline at once")).await?;
    assert_eq!(
        (verdict.is_committed(), parked_events(&bank).await),
        (false, vec!["paid".into()])
    );
    Ok(())
}

#[tokio::test]
async fn an_early_result_is_parked_if_its_saga_aborts_first() -> Result<()> {
    let (_test, bank, verdict) = loan(Err(Refused::default())).await?;
    assert_eq!(
        (verdict.is_committed(), parked_events(&bank).await),
        (false, vec!["paid".into()])
    );
    let token = bank.saga::<Loan>("l").await?.unwrap().token();
    assert_eq!(
        bank.finish(Loan::Deposit, token, paid()).await?,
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
    assert!(matches!(
        test.status::<Loan>("l").await,
        Status::Settled(Verdict::Aborted(_))
    ));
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
    assert_eq!(
        bank.finish(Loan::Deposit, token, paid()).await?,
        Finish::Conflict
    );
    Ok(())
}

#[tokio::test]
async fn each_cancel_of_an_unknown_id_holds_for_a_whole_horizon() -> Result<()> {
    let (shop, _) = Shop::open().await;
    for _ in 0..2 {
        assert_eq!(
            shop.orders.cancel::<Checkout>("fine", "no").await?,
            Cancellation::Unknown
        );
        shop.test.advance(7 * DAY).await;
    }
    assert!(!shop.run("fine").await.is_committed());
    Ok(())
}

struct Counter;

#[pavane::handlers]
impl Counter {
    #[on]
    fn count(&self, _: &Ping, #[key("pings")] pings: &mut One<Count>) {
        pings.or_default().0 += 1;
    }
}

#[tokio::test]
async fn a_forgotten_event_is_parked_and_a_fresh_one_handled() -> Result<()> {
    let test = Harness::new();
    let counter = test
        .service("counter", |service| service.handle(Counter))
        .await;
    counter.emit(&Ping::default()).await?;
    test.advance(8 * DAY + Duration::from_secs(5)).await;
    let old = test
        .history()
        .into_iter()
        .find(|event| event.payload.name == "ping")
        .unwrap();
    test.deliver(&old).await;
    counter.emit(&Ping::default()).await?;
    test.quiet().await;
    assert_eq!(
        (
            count(&counter, "pings").await,
            parked_events(&counter).await
        ),
        (2, vec!["ping".into()])
    );
    Ok(())
}
