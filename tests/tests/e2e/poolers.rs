//! Services run behind a pooler, keep nothing on a connection, and take few connections.

use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane::{Error, Pool};
use pavane_tests::books::{self, Load};
use pavane_tests::pooler::{self, PgBouncer};
use pavane_tests::system::{CHECKOUT, System};
use pavane_tests::{eventually, http};

use crate::bank::{self, Deposit, sql};

async fn sell(system: &mut System, services: &str) {
    system.add([services]).await;
    books::seed(system).await;
    let orders = Load::start(system, 100, 32, 5.0).end_at(100).await;
    system.pooler_url = None;
    books::check(system, orders).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checkout_fits_pgbouncers_default_pool_in_session_mode() {
    let mut system = System::new(1, true);
    let pooler = PgBouncer::start(system.postgres.as_ref().unwrap(), "session");
    system.pooler_url = Some(pooler.url.clone());
    sell(&mut system, &CHECKOUT.join(",")).await;
    assert!(!system.log(0).contains("WARN"), "{}", system.log(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn transaction_mode_works_or_is_refused_by_name_and_leaves_no_setting_behind() -> Result<()> {
    let mut system = System::new(1, true);
    let pooler = PgBouncer::start(system.postgres.as_ref().unwrap(), "transaction");
    system.pooler_url = Some(pooler.url.clone());
    let started = bank::spawn(system.config()).await;
    if PgBouncer::keeps_prepared_statements() {
        bank::deposit(&started?).await;
    } else {
        assert!(
            matches!(started, Err(Error::Config(text)) if text.contains("pooler in transaction mode"))
        );
    }
    let mut other_client = system.postgres.as_ref().unwrap().program("psql");
    let path = other_client
        .args(["-XAtc", "SHOW search_path", &pooler.url])
        .output()?
        .stdout;
    assert_eq!(
        String::from_utf8(path)?.trim(),
        sql(&system, "SHOW search_path")
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shop_and_its_tracker_work_when_connections_are_reset_between_transactions() {
    let mut system = System::new(1, true);
    system.pooler_url = Some(pooler::resetting(system.postgres.as_ref().unwrap()).await);
    sell(&mut system, &format!("{},tracker", CHECKOUT.join(","))).await;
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
            .await
            .map(drop)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_handlers_and_callers_transactions_work_when_connections_are_reset() -> Result<()> {
    let mut system = System::new(1, true);
    system.pooler_url = Some(pooler::resetting(system.postgres.as_ref().unwrap()).await);
    let builder =
        Service::builder("ledger", system.config()).set_up("CREATE TABLE entries (cents bigint)");
    let service = builder.handle(Ledger).spawn().await?;
    let Some(Pool::Postgres(pool)) = service.pool() else {
        unreachable!()
    };
    for cents in 0..50 {
        let mut transaction = pool.begin().await?;
        service
            .emit(&Deposit(cents))
            .within(&mut transaction)
            .await?;
        transaction.commit().await?;
    }
    let count = || sql(&system, "SELECT count(*) FROM ledger.entries");
    eventually("all are posted in the service's schema", async || {
        (count() == "50").then_some(())
    })
    .await;
    Ok(())
}
