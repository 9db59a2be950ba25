//! SQL that is slow, or that waits for a lock, is not taken for a silent connection and starves no
//! other work.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane_tests::eventually;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use tokio::time::{sleep, timeout};

use crate::bank::{self, Balance, Deposit, balance};
use crate::support::postgres_pool;

#[derive(Event, Serialize, Deserialize)]
#[event("overrun")]
struct Overrun;

#[derive(Event, Serialize, Deserialize)]
#[event("call")]
struct Ring;

#[derive(Event, Serialize, Deserialize)]
#[event("tick")]
struct Tick;

#[derive(Default)]
struct Ledger {
    /// The runs for entries that are not refused. A second copy of a refused event may run before
    /// the first is parked.
    sound_posts: AtomicUsize,
    overruns: AtomicUsize,
}

#[pavane::handlers]
impl Ledger {
    /// It takes as many seconds as the deposit has cents.
    #[on(attempts = 1)]
    async fn post(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        self.sound_posts
            .fetch_add(usize::from(deposit.0 > 0), Ordering::SeqCst);
        sqlx::query("INSERT INTO entries SELECT $1 FROM pg_sleep($1)")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }

    #[on(timeout = "100ms", attempts = 1)]
    async fn overrun(&self, _: &Overrun, db: &mut PgConnection) -> sqlx::Result<()> {
        self.overruns.fetch_add(1, Ordering::SeqCst);
        sqlx::query("SELECT pg_sleep(6)").execute(db).await?;
        Ok(())
    }

    #[on(timeout = "10min")]
    async fn ring(&self, _: &Ring) {
        sleep(Duration::from_secs(300)).await;
    }

    #[on(timer)]
    fn tick(&self, _: &Tick, #[key] ticks: &mut One<Balance>) {
        ticks.or_default().0 += 1;
    }
}

/// An entry of 0 cents is refused at the commit, after six seconds.
const ENTRIES: &str = "
    CREATE TABLE entries (cents bigint);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(6);
        RAISE 'unbalanced';
    END $$;
    CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON entries INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.cents = 0) EXECUTE FUNCTION audit()";

async fn spawn_ledger(system: &System) -> Result<(Service, Arc<Ledger>)> {
    system.sql(ENTRIES);
    let ledger = Arc::<Ledger>::default();
    let builder = Service::builder("ledger", system.config()).handle_shared(ledger.clone());
    Ok((builder.spawn().await?, ledger))
}

async fn wait_for_entry(system: &System) {
    wait_until("it is posted", async || {
        system.sql("SELECT count(*) FROM entries") == "1"
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_that_outlasts_its_handler_and_a_slow_refusal_each_use_an_attempt() -> Result<()>
{
    let system = System::on_postgres();
    let (service, ledger) = spawn_ledger(&system).await?;
    service.emit(&Overrun).await?;
    service.emit(&Deposit(0)).await?;
    service.emit(&Deposit(7)).await?;
    wait_for_entry(&system).await;

    let parked = eventually("two are parked", async || {
        let parked = service.parked(9).await.ok();
        parked.filter(|parked| parked.len() == 2)
    })
    .await;
    for cause in ["no answer within 100ms", "unbalanced"] {
        assert!(
            parked.iter().any(|parked| parked.error.contains(cause)),
            "{parked:?}"
        );
    }
    assert_eq!(ledger.overruns.load(Ordering::SeqCst), 1);
    assert_eq!(ledger.sound_posts.load(Ordering::SeqCst), 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn renewals_of_claims_do_not_abort_a_serializable_handler() -> Result<()> {
    let system = System::on_postgres();
    system.sql("ALTER ROLE pavane SET default_transaction_isolation = serializable");
    let (service, _) = spawn_ledger(&system).await?;
    service.emit(&Ring).await?;

    // The call's claim is renewed at least once during each run of the handler.
    service.emit(&Deposit(4)).await?;
    wait_for_entry(&system).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_who_takes_every_lent_connection_leaves_the_service_its_own() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    let _taken = try_join_all((0..16).map(|_| postgres_pool(&service).acquire())).await?;
    bank::deposit(&service).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_is_not_being_polled_holds_up_no_other() -> Result<()> {
    let system = System::on_sqlite();
    let service = bank::spawn(system.config()).await?;
    let report = async {
        let mut reads = stream::iter(["a", "b", "c", "d"])
            .map(|key| balance(&service, key))
            .buffered(2);
        let mut count = 0;
        while reads.next().await.is_some() {
            balance(&service, "other").await;
            count += 1;
        }
        count
    };
    assert_eq!(timeout(Duration::from_secs(60), report).await?, 4);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_on_the_services_tables_is_named_and_does_not_pile_up_connections() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    let mut maintenance = postgres_pool(&service).begin().await?;
    sqlx::query("LOCK TABLE pavane_record, pavane_log")
        .execute(&mut *maintenance)
        .await?;
    let problem = || {
        service
            .health()
            .problem
            .filter(|problem| problem.contains("tables are locked"))
    };
    eventually("health names it", async || problem()).await;

    let waiting: u32 = system
        .sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")
        .parse()?;
    assert!(waiting <= 8, "{waiting}");

    maintenance.rollback().await?;
    bank::deposit(&service).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_timer_whose_entity_is_locked_holds_up_no_other_timer() -> Result<()> {
    let system = System::on_postgres();
    let (service, _) = spawn_ledger(&system).await?;
    let set_timer = |key: &'static str| {
        service.update("clock", move |_: &mut One<Balance>, cx: &mut Context| {
            cx.schedule(key, Duration::ZERO, &Tick);
            Ok(())
        })
    };
    let mut open = postgres_pool(&service).begin().await?;
    service
        .update("held", |_: &mut One<Balance>, _: &mut Context| Ok(()))
        .within(&mut open)
        .await?;
    set_timer("held").await?;

    // If each of these had to wait until the scheduler gave up on the locked one, the test would
    // run out of time.
    let others = async {
        for round in 1..=20 {
            set_timer("free").await?;
            eventually("it fires", async || {
                balance(&service, "free")
                    .await
                    .filter(|&ticks| ticks == round)
            })
            .await;
        }
        Result::<()>::Ok(())
    };
    timeout(Duration::from_secs(60), others).await??;
    assert_eq!(balance(&service, "held").await, None);

    open.rollback().await?;
    eventually("the held one fires", async || {
        balance(&service, "held").await
    })
    .await;
    Ok(())
}
