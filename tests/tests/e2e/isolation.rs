//! One bad event, slow view or open transaction holds up nothing else, and healthy services leave
//! no error in the log.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use pavane::Status;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection, SqliteConnection};
use pavane_tests::eventually;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::bank::{self, Balance, Deposit, balance};
use crate::support::{postgres_pool, sqlite_pool};

#[derive(Event, Serialize, Deserialize)]
#[event("asked")]
struct Asked(i64);

#[derive(Event, Serialize, Deserialize)]
#[event("answered")]
struct Answered;

saga! { Question(deadline = "1h") { Wait: Asked => Answered; } }

struct Ledger;

#[pavane::handlers]
impl Ledger {
    #[on(attempts = 2)]
    async fn post(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO entries VALUES ($1)")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

/// Refuses negative entries at the commit, each with the error code that its amount picks.
const ENTRIES: &str = "
    CREATE TABLE entries (cents bigint);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.cents < 0 THEN
            RAISE 'refused' USING ERRCODE = (ARRAY['ZZ001', '55000', '42501'])[-NEW.cents];
        END IF;
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON entries INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION audit()";

async fn emit_deposits(service: &Service, amounts: impl IntoIterator<Item = i64>) -> Result<()> {
    try_join_all(
        amounts
            .into_iter()
            .map(|cents| service.emit(&Deposit(cents)).into_future()),
    )
    .await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn work_that_a_commit_refuses_is_parked_whatever_the_error_code() -> Result<()> {
    let system = System::on_postgres();
    system.sql(ENTRIES);
    let service = Service::builder("ledger", system.config())
        .handle(Ledger)
        .spawn()
        .await?;
    emit_deposits(&service, (0..100).chain(-3..0).chain(100..200)).await?;
    eventually("three are parked", async || {
        let parked = service.parked(9).await.ok();
        parked.filter(|parked| parked.len() == 3)
    })
    .await;
    wait_until("the rest are posted", async || {
        system.sql("SELECT count(*) FROM entries") == "200"
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_transaction_holds_up_only_the_work_that_wants_its_entity() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    let add = |balance: &mut One<Balance>, _: &mut Context| {
        balance.or_default().0 += 1;
        Ok(())
    };
    service.update("held", add).await?;
    let pool = postgres_pool(&service);
    let mut open = pool.begin().await?;
    service.update("held", add).within(&mut open).await?;

    // If the updates of the free entity had to queue behind these, these would time out before the
    // transaction commits.
    let held = join_all((0..10).map(|_| service.update("held", add).into_future()));
    let others = async {
        for _ in 0..5 {
            service.update("free", add).await?;
        }
        Result::<()>::Ok(open.commit().await?)
    };
    let (held, others) = tokio::join!(held, others);
    others?;
    assert!(held.iter().all(Result::is_ok));
    assert_eq!(balance(&service, "held").await, Some(12));
    assert_eq!(balance(&service, "free").await, Some(5));
    Ok(())
}

/// Takes its records in an order that differs from turn to turn.
struct Desk;

#[pavane::handlers]
impl Desk {
    #[on]
    fn open(
        &self,
        deposit: &Deposit,
        #[key("opened")] opened: &mut One<Balance>,
        cx: &mut Context,
    ) {
        opened.or_default().0 += 1;
        cx.start::<Question>(&(deposit.0 % 150).to_string(), &Asked(0));
    }

    #[step(Question::Wait, compensate = keep)]
    fn ask(
        &self,
        #[key("asked")] asked: &mut One<Balance>,
        cx: &mut Context,
    ) -> Deferred<Answered> {
        asked.or_default().0 += 1;
        cx.emit(&Called(cx.token().to_string()));
        wait()
    }

    #[on]
    fn answer(
        &self,
        called: &Called,
        #[key("asked")] asked: &mut One<Balance>,
        cx: &mut Context,
    ) -> Result<()> {
        asked.or_default().0 -= 1;
        cx.finish(Question::Wait, called.0.parse()?, Ok(Answered));
        Ok(())
    }
}

#[derive(Event, Serialize, Deserialize)]
#[event("called")]
struct Called(String);

#[tokio::test(flavor = "multi_thread")]
async fn three_busy_replicas_leave_no_error_in_the_databases_log() -> Result<()> {
    let system = System::on_postgres();
    let replicas = try_join_all((0..3).map(|_| {
        Service::builder("desk", system.config())
            .handle(Desk)
            .spawn()
    }))
    .await?;
    let call = async |replica: &Service| {
        for number in 0..150 {
            replica.emit(&Deposit(number)).await?;
            replica
                .start::<Question>(&(149 - number).to_string(), &Asked(0))
                .await?;
        }
        Result::<()>::Ok(())
    };
    try_join_all(replicas.iter().map(call)).await?;
    for number in 0..150 {
        let status = async || {
            replicas[0]
                .status::<Question>(&number.to_string())
                .await
                .ok()?
        };
        eventually("it ends", async || {
            status()
                .await
                .filter(|status| !matches!(status, Status::Running))
        })
        .await;
    }
    let log = std::fs::read_to_string(system.postgres().folder().join("postgres.log"))?;
    assert!(!log.contains("ERROR"), "{log}");
    Ok(())
}

struct SlowSales;

#[pavane::view("sales")]
impl SlowSales {
    #[on]
    async fn add(&self, deposit: &Deposit, db: &mut SqliteConnection) -> sqlx::Result<()> {
        tokio::time::sleep(Duration::from_millis(100)).await;
        sqlx::query("INSERT INTO sales VALUES ($1)")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_view_on_sqlite_commits_as_it_catches_up() -> Result<()> {
    let system = System::on_sqlite();
    let first = bank::spawn(system.config()).await?;

    // Together they take far longer than a lease.
    emit_deposits(&first, 0..2000).await?;
    bank::stop_and_close(first).await;
    let builder = Service::builder("bank", system.config())
        .set_up("CREATE TABLE IF NOT EXISTS sales (cents)");
    let service = builder.handle(SlowSales).spawn().await?;
    let pool = sqlite_pool(&service);
    let counts = || {
        sqlx::query_as::<_, (i64, i64)>("SELECT count(*), count(DISTINCT cents) FROM sales")
            .fetch_one(pool)
    };
    let (rows, distinct) = eventually("some are kept", async || {
        counts().await.ok().filter(|&(rows, _)| rows >= 15)
    })
    .await;
    assert_eq!(rows, distinct);
    Ok(())
}

struct Sales;

#[pavane::view("sales")]
impl Sales {
    #[on]
    async fn add(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO sales VALUES ($1, txid_current())")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_on_postgres_keeps_under_64_savepoints_in_a_transaction() -> Result<()> {
    let system = System::on_postgres();
    let first = bank::spawn(system.config()).await?;
    emit_deposits(&first, 0..500).await?;
    bank::stop_and_close(first).await;
    system.sql("CREATE TABLE sales (cents bigint PRIMARY KEY, transaction bigint)");
    let _service = Service::builder("bank", system.config())
        .handle(Sales)
        .spawn()
        .await?;
    wait_until("it catches up", async || {
        system.sql("SELECT count(*) FROM sales") == "500"
    })
    .await;

    let most: u32 = system
        .sql("SELECT count(*) FROM sales GROUP BY transaction ORDER BY 1 DESC LIMIT 1")
        .parse()?;
    assert!((2..64).contains(&most), "{most}");
    Ok(())
}
