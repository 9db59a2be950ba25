//! Answers, calls and marks hold through outages of NATS, changes of settings, and damage to a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pavane::prelude::*;
use pavane::protocol::{Action, OperatorCommand};
use pavane::sqlx;
use pavane::{Cancellation, Config, Error, Pool, Status};
use pavane_tests::system::System;
use pavane_tests::{eventually, with_consent};

use crate::bank::{self, Balance, Deposit, balance, close, in_folder};

#[derive(Event, Serialize, Deserialize)]
#[event("asked")]
struct Asked;

#[derive(Event, Serialize, Deserialize)]
#[event("charged")]
struct Charged;

#[derive(Event, Serialize, Deserialize)]
#[event("shipped")]
struct Shipped;

saga! {
    Sale {
        Charge: Asked   => Charged;
        Hold:   Charged => Deposit;
        Ship:   Deposit => Shipped;
    }
}

#[derive(Default)]
struct Card {
    charges: AtomicU32,
    refunds: AtomicU32,
}

#[pavane::handlers]
impl Card {
    #[step(Sale::Charge, compensate = refund)]
    async fn charge(&self) -> Outcome<Charged> {
        self.charges.fetch_add(1, Ordering::SeqCst);
        Ok(Charged)
    }

    async fn refund(&self) {
        self.refunds.fetch_add(1, Ordering::SeqCst);
    }
}

struct Stock;

#[pavane::handlers]
impl Stock {
    #[step(Sale::Hold, compensate = release, early)]
    fn hold(&self, #[key("held")] held: &mut One<Balance>) -> Outcome<Deposit> {
        held.or_default().0 += 1;
        Ok(Deposit(1))
    }

    fn release(&self, #[key("held")] held: &mut One<Balance>) {
        held.or_default().0 -= 1;
    }
}

async fn card(config: Config) -> (Service, Arc<Card>) {
    let card = Arc::<Card>::default();
    (
        Service::builder("card", config)
            .handle_shared(card.clone())
            .spawn()
            .await
            .unwrap(),
        card,
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abort_is_not_told_before_it_is_journalled_and_the_call_that_waited_is_never_made()
-> Result<()> {
    let mut system = System::new(1, false);
    let (service, card) = card(system.config()).await;
    system.nats[0].kill();
    service.start::<Sale>("s", &Asked).await?;
    assert!(matches!(
        service.cancel::<Sale>("s", "no").await,
        Err(Error::Broker(_))
    ));
    assert!(matches!(
        service.status::<Sale>("s").await?,
        Some(Status::Running)
    ));

    system.nats[0].restart()?;
    assert_eq!(
        eventually("it answers", async || service
            .cancel::<Sale>("s", "no")
            .await
            .ok())
        .await,
        Cancellation::Aborted
    );
    assert!(matches!(
        service.status::<Sale>("s").await?,
        Some(Status::Decided(Verdict::Aborted(_)))
    ));
    // A second saga's call leaves after the first one's would have.
    service.start::<Sale>("later", &Asked).await?;
    eventually("the second is charged", async || {
        (card.charges.load(Ordering::SeqCst) > 0).then_some(())
    })
    .await;
    service.stop().await?;
    assert_eq!(
        (
            card.charges.load(Ordering::SeqCst),
            card.refunds.load(Ordering::SeqCst)
        ),
        (1, 0)
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_was_down_while_the_verdict_left_the_stream_is_undone() -> Result<()> {
    let system = System::new(1, false);
    let mut config = system.config();
    config.outbox_retention = Duration::from_secs(2);
    config.stream_retention = Duration::from_secs(3);
    let stock = async || {
        Service::builder("stock", config.clone())
            .handle(Stock)
            .spawn()
            .await
    };
    let (owner, _) = card(config.clone()).await;
    let first = stock().await?;
    owner.start::<Sale>("s", &Asked).await?;
    eventually("it is held", async || balance(&first, "held").await).await;
    close(first).await;

    assert_eq!(
        owner.cancel::<Sale>("s", "no").await?,
        Cancellation::Aborted
    );
    let jetstream = async_nats::jetstream::new(async_nats::connect(system.nats_url()).await?);
    let stream = jetstream.get_stream("pavane-events").await?;
    let has_verdict = async || {
        stream
            .get_last_raw_message_by_subject("pavane.event.card.pavane.saga.sale.aborted")
            .await
            .is_ok()
    };
    eventually("the verdict is published", async || {
        has_verdict().await.then_some(())
    })
    .await;
    eventually("the verdict has expired", async || {
        (!has_verdict().await).then_some(())
    })
    .await;

    let second = stock().await?;
    eventually("it is released", async || {
        balance(&second, "held").await.filter(|&held| held == 0)
    })
    .await;
    Ok(tokio::try_join!(owner.stop(), second.stop()).map(drop)?)
}

/// Books a deposit under a horizon of 3 s, and rebuilds the store under one of an hour, once its mark has fallen due.
async fn rebuilt_with_a_longer_horizon(is_raised_in_time: bool) -> Result<()> {
    let system = System::new(1, false);
    let config = |folder: &str, horizon: u64| {
        let mut config = in_folder(&system, folder);
        config.outbox_retention = Duration::from_secs(2);
        config.horizon = Duration::from_secs(horizon);
        config
    };
    let mut service = bank::spawn(config("first", 3)).await?;
    service.emit(&Deposit(100)).await?;
    eventually("it is booked", async || balance(&service, "deposits").await).await;
    if is_raised_in_time {
        close(service).await;
        service = bank::spawn(config("first", 3600)).await?;
    }
    let Some(Pool::Sqlite(pool)) = service.pool() else {
        unreachable!()
    };
    let due_soon = "SELECT count(*) FROM pavane_record WHERE due < (unixepoch() + 60) * 1000000";
    let count = async || {
        sqlx::query_scalar::<_, i64>(due_soon)
            .fetch_one(pool)
            .await
            .ok()
    };
    eventually("the mark has fallen due", async || {
        count().await.filter(|&count| count == 0)
    })
    .await;
    close(service).await;

    let rebuilt = with_consent(config("second", 3600), bank::spawn).await?;
    let jetstream = async_nats::jetstream::new(async_nats::connect(system.nats_url()).await?);
    let stream = jetstream.get_stream("pavane-events").await?;
    let mut copy = stream
        .get_last_raw_message_by_subject("pavane.event.deposited")
        .await?;
    copy.headers.insert("Nats-Msg-Id", "a copy");
    jetstream
        .publish_with_headers(copy.subject, copy.headers, copy.payload)
        .await?
        .await?;
    rebuilt.emit(&Deposit(1)).await?;
    let sum = eventually("the next is booked", async || {
        balance(&rebuilt, "deposits")
            .await
            .filter(|sum| sum % 100 == 1)
    });
    assert_eq!(sum.await, 101);
    Ok(rebuilt.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_horizon_that_is_raised_keeps_the_marks_that_were_about_to_expire() -> Result<()> {
    rebuilt_with_a_longer_horizon(true).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_horizon_that_is_raised_revives_no_forgotten_event() -> Result<()> {
    rebuilt_with_a_longer_horizon(false).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_record_says_so_and_one_of_an_unknown_kind_is_left_alone() -> Result<()> {
    let system = System::new(1, false);
    let (service, _) = card(system.config()).await;
    service.start::<Sale>("damaged", &Asked).await?;
    let Some(Pool::Sqlite(pool)) = service.pool() else {
        unreachable!()
    };
    let harm = "UPDATE pavane_record SET value = CAST(replace(value, 'damaged', 'damages') AS BLOB), due = 1
                  WHERE key = CAST('osale' || char(0) || 'damaged' AS BLOB);
                INSERT INTO pavane_record VALUES (CAST('z' AS BLOB), 1, 1, x'07')";
    assert_eq!(sqlx::raw_sql(harm).execute(pool).await?.rows_affected(), 2);

    let error = service.status::<Sale>("damaged").await.unwrap_err();
    assert!(
        matches!(&error, Error::Damaged(text) if text.contains("rebuild it from the journal")),
        "{error}"
    );
    let put_off = "SELECT count(*) FROM pavane_record WHERE due > (unixepoch() + 30) * 1000000
                     AND (value = x'07' OR instr(value, CAST('damages' AS BLOB)))";
    let count = async || {
        sqlx::query_scalar::<_, i64>(put_off)
            .fetch_one(pool)
            .await
            .ok()
    };
    eventually("both are put off", async || {
        count().await.filter(|&count| count == 2)
    })
    .await;

    let abort = OperatorCommand::new(
        "test",
        "it is stuck",
        Action::Abort {
            kind: "sale".into(),
            id: "damaged".into(),
        },
    );
    let answers = system
        .operator()
        .await
        .send_commands(&[("card".into(), abort)], Duration::from_secs(30))
        .await?;
    assert!(
        matches!(&answers[..], [pavane::admin::CommandOutcome::Refused(text)] if text.contains("rebuild it from the journal")),
        "{answers:?}"
    );
    Ok(service.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_for_a_damaged_record_is_parked() -> Result<()> {
    let system = System::new(1, false);
    let (service, _) = card(system.config()).await;
    let stock = Service::builder("stock", system.config())
        .handle(Stock)
        .spawn()
        .await?;
    service.start::<Sale>("damaged", &Asked).await?;
    eventually("the stock is held", async || balance(&stock, "held").await).await;
    let Some(Pool::Sqlite(pool)) = stock.pool() else {
        unreachable!()
    };
    let harm = "UPDATE pavane_record SET value = CAST(replace(value, 'damaged', 'damages') AS BLOB) WHERE substr(key, 1, 1) = x'73'";
    assert_eq!(sqlx::raw_sql(harm).execute(pool).await?.rows_affected(), 1);

    service
        .cancel::<Sale>("damaged", "it is not wanted")
        .await?;
    let parked = eventually("the verdict is parked", async || {
        stock.parked(1).await.ok()?.pop()
    })
    .await;
    assert!(parked.error.contains("is damaged"), "{}", parked.error);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_entity_never_replaces_the_journals_good_copy() -> Result<()> {
    let system = System::new(1, false);
    let config = |folder: &str| {
        let mut config = in_folder(&system, folder);
        config.outbox_retention = Duration::from_secs(1);
        config
    };
    let service = bank::spawn(config("first")).await?;
    bank::set(&service, "saver", Some(1234)).await?;
    let Some(Pool::Sqlite(pool)) = service.pool() else {
        unreachable!()
    };
    let flip = "UPDATE pavane_record SET value = CAST(substr(value, 1, 4) || '9' || substr(value, 6) AS BLOB)
                WHERE key = CAST('ebalance' || char(0) || 'saver' AS BLOB)";
    assert_eq!(sqlx::query(flip).execute(pool).await?.rows_affected(), 1);
    assert!(matches!(
        service.get::<Balance>("saver").await,
        Err(Error::Damaged(_))
    ));
    // Two whole snapshots would trim the journal of the write. One is due at most every 3 s.
    for tick in 0..16 {
        bank::set(&service, "ticks", Some(tick)).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    close(service).await;

    let rebuilt = with_consent(config("second"), bank::spawn).await?;
    assert_eq!(balance(&rebuilt, "saver").await, Some(1234));
    Ok(rebuilt.stop().await?)
}
