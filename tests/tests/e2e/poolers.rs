//! Services run behind a pooler, keep nothing on a connection, and take few connections.

use pavane::Error;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane_tests::books;
use pavane_tests::http;
use pavane_tests::load::Load;
use pavane_tests::pooler::{self, PgBouncer};
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::wait_until;

use crate::bank::{self, Deposit};
use crate::support::postgres_pool;

async fn run_load_and_check(system: &mut System, services: &str) {
    system.add([services]).await;
    books::seed(system).await;
    let orders = Load::start(system, 100, 32, 5.0).end_at(100).await;

    // The checker reads the stores directly.
    system.pooler_url = None;
    books::check(system, orders).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checkout_fits_pgbouncers_default_pool_in_session_mode() {
    let mut system = System::on_postgres();
    let pooler = PgBouncer::start(system.postgres(), "session");
    system.pooler_url = Some(pooler.url.clone());
    run_load_and_check(&mut system, &CHECKOUT.join(",")).await;
    assert!(!system.log(0).contains("WARN"), "{}", system.log(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn transaction_mode_works_or_is_refused_by_name_and_leaves_no_setting_behind() -> Result<()> {
    let mut system = System::on_postgres();
    let pooler = PgBouncer::start(system.postgres(), "transaction");
    system.pooler_url = Some(pooler.url.clone());
    let started = bank::spawn(system.config()).await;
    if PgBouncer::keeps_prepared_statements() {
        bank::deposit(&started?).await;
    } else {
        let Err(Error::Config(refusal)) = started else {
            panic!("it was not refused: {started:?}");
        };
        assert!(refusal.contains("pooler in transaction mode"), "{refusal}");
    }
    let mut other_client = system.postgres().program("psql");
    let path = other_client
        .args(["-XAtc", "SHOW search_path", &pooler.url])
        .output()?
        .stdout;
    assert_eq!(
        String::from_utf8(path)?.trim(),
        system.sql("SHOW search_path")
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shop_and_its_tracker_work_when_connections_are_reset_between_transactions() {
    let mut system = System::on_postgres();
    system.pooler_url = Some(pooler::start_resetting(system.postgres()).await);
    run_load_and_check(&mut system, &format!("{},tracker", CHECKOUT.join(","))).await;
    let sagas = system.url("tracker", "/api/sagas?limit=200");
    http::until(&sagas, |found| {
        found["sagas"]
            .as_array()
            .is_some_and(|sagas| sagas.len() == 100)
    })
    .await;
}

struct Ledger;

#[pavane::handlers]
impl Ledger {
    #[on]
    async fn post(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO entries VALUES ($1)")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_handlers_and_callers_transactions_work_when_connections_are_reset() -> Result<()> {
    let mut system = System::on_postgres();
    system.pooler_url = Some(pooler::start_resetting(system.postgres()).await);
    let builder =
        Service::builder("ledger", system.config()).set_up("CREATE TABLE entries (cents bigint)");
    let service = builder.handle(Ledger).spawn().await?;
    let pool = postgres_pool(&service);
    for cents in 0..50 {
        let mut transaction = pool.begin().await?;
        service
            .emit(&Deposit(cents))
            .within(&mut transaction)
            .await?;
        transaction.commit().await?;
    }
    let count = || system.sql("SELECT count(*) FROM ledger.entries");
    wait_until("all are posted in the service's schema", async || {
        count() == "50"
    })
    .await;
    Ok(())
}
