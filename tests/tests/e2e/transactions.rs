//! On PostgreSQL, transactions overlap. Users' SQL gets the database as they set it up, and a
//! rebuild is exact.

use std::sync::Arc;

use futures_util::future::try_join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, Executor, PgConnection, PgPool};
use pavane::{Config, ServiceBuilder};
use pavane_tests::spawn_with_resume_code;
use pavane_tests::system::System;
use pavane_tests::wait_until;
use tokio::sync::Notify;

use crate::bank::{Balance, Deposit, balance, set_balance, stop_and_close};
use crate::support::wait_until_published;

/// Who makes the service's connection pool.
#[derive(Clone, Copy, Debug)]
enum PoolOwner {
    Pavane,
    User,
}

fn bank(config: Config, pool: PoolOwner) -> ServiceBuilder {
    let url = config.database_url.clone().unwrap();
    let builder = Service::builder("bank", config);
    match pool {
        PoolOwner::Pavane => builder,
        PoolOwner::User => builder.pool(PgPool::connect_lazy(&url).unwrap()),
    }
}

async fn wait_until_sql_gives(system: &System, query: &str, expected: &str) {
    wait_until(&format!("{query} gives {expected}"), async || {
        system.sql(query) == expected
    })
    .await;
}

/// Spends only what is there, which takes isolation: nothing that it reads is locked.
struct Spender;

#[pavane::handlers]
impl Spender {
    #[on(attempts = 1)]
    async fn spend(&self, wanted: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        let left: i64 = sqlx::query_scalar("SELECT sum(cents)::bigint FROM public.book")
            .fetch_one(&mut *db)
            .await?;
        let spent = if left >= wanted.0 { wanted.0 } else { 0 };
        sqlx::query("INSERT INTO public.book SELECT -$1 FROM pg_sleep(0.1)")
            .bind(spent)
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_on_two_replicas_keep_a_serializable_default_and_lose_no_attempt_to_it()
-> Result<()> {
    let system = System::on_postgres();
    system.sql("ALTER DATABASE postgres SET default_transaction_isolation = serializable");
    system.sql("CREATE TABLE book AS SELECT 300::bigint AS cents");
    let replicas = [PoolOwner::Pavane, PoolOwner::User]
        .map(|pool| bank(system.config(), pool).handle(Spender).spawn());
    let replicas = try_join_all(replicas).await?;
    try_join_all((0..16).map(|index| replicas[index % 2].emit(&Deposit(100)).into_future()))
        .await?;
    wait_until_sql_gives(&system, "SELECT count(*) FROM book", "17").await;
    assert_eq!(system.sql("SELECT sum(cents) FROM book"), "0");

    try_join_all(replicas.iter().map(Service::stop)).await?;
    Ok(())
}

/// Notes the tenant that the connection has, and then sets its own.
async fn note_tenant(db: &mut PgConnection) -> sqlx::Result<()> {
    let note = "INSERT INTO public.seen
        SELECT current_setting('app.tenant', true), current_setting('TimeZone');
                SET LOCAL app.tenant = 'a'";
    db.execute(note).await?;
    Ok(())
}

struct Tenants;

#[pavane::handlers]
impl Tenants {
    #[on(name = "first")]
    async fn first(&self, _: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        note_tenant(db).await
    }

    #[on(name = "second")]
    async fn second(&self, _: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        note_tenant(db).await
    }
}

struct TenantView;

#[pavane::view("tenants")]
impl TenantView {
    #[on]
    async fn fold(&self, _: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        note_tenant(db).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_one_handler_sets_never_reaches_the_next() -> Result<()> {
    for pool in [PoolOwner::Pavane, PoolOwner::User] {
        let system = System::on_postgres();
        system.sql("CREATE TABLE seen (tenant text, zone text)");
        let service = bank(system.config(), pool)
            .handle(Tenants)
            .handle(TenantView)
            .spawn()
            .await?;
        let emit = |_: &mut One<Balance>, cx: &mut Context| {
            for _ in 0..10 {
                cx.emit(&Deposit(1));
            }
            Ok(())
        };
        service.update("any", emit).await?;
        wait_until_sql_gives(&system, "SELECT count(*) FROM seen", "30").await;
        assert_eq!(
            system.sql("SELECT count(*) FROM seen WHERE tenant = 'a' OR zone <> 'UTC'"),
            "0",
            "{pool:?}"
        );
        service.stop().await?;
    }
    Ok(())
}

/// Reads its entity while that does not exist yet, and then takes a second to finish.
#[derive(Default)]
struct SlowGrant {
    has_begun: Notify,
}

#[pavane::handlers]
impl SlowGrant {
    #[on(replayable)]
    async fn grant(
        &self,
        grant: &Deposit,
        #[key("credit")] credit: &mut One<Balance>,
        db: &mut PgConnection,
    ) -> Result<()> {
        self.has_begun.notify_one();
        db.execute("SELECT pg_sleep(1)").await?;
        credit.or_default().0 += grant.0;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuild_agrees_on_an_entity_that_came_and_went_during_a_slow_turn() -> Result<()> {
    let system = System::on_postgres();
    let slow_grant = Arc::<SlowGrant>::default();
    let spawn = async |config| {
        bank(config, PoolOwner::Pavane)
            .handle_shared(slow_grant.clone())
            .spawn()
            .await
    };
    let service = spawn(system.config()).await?;
    service.emit(&Deposit(500)).await?;
    slow_grant.has_begun.notified().await;
    set_balance(&service, "credit", Some(1)).await?;
    set_balance(&service, "credit", None).await?;
    wait_until("it is handled", async || {
        let vitals = service.vitals().await;
        vitals.is_ok_and(|vitals| vitals.lag == Some(0))
    })
    .await;

    let before = balance(&service, "credit").await;
    stop_and_close(service).await;

    system.sql("DROP SCHEMA bank CASCADE");
    let rebuilt = spawn_with_resume_code(system.config(), spawn).await?;
    assert_eq!(balance(&rebuilt, "credit").await, before);
    Ok(rebuilt.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn replayable_handlers_that_wait_for_each_other_hold_up_nothing_else() -> Result<()> {
    struct Blocked;

    #[pavane::handlers]
    impl Blocked {
        #[on(replayable, timeout = "5min")]
        async fn book(&self, _: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
            let wait = "DO $$ BEGIN
                WHILE NOT EXISTS (SELECT FROM public.book) LOOP PERFORM pg_sleep(0.05); END LOOP;
            END $$";
            db.execute(wait).await?;
            db.execute("INSERT INTO public.book VALUES (1)").await?;
            Ok(())
        }
    }

    let system = System::on_postgres();
    system.sql("CREATE TABLE book (cents bigint)");
    let service = bank(system.config(), PoolOwner::User)
        .handle(Blocked)
        .spawn()
        .await?;
    try_join_all((0..20).map(|_| service.emit(&Deposit(1)).into_future())).await?;
    wait_until_published(&service).await;
    wait_until_sql_gives(
        &system,
        "SELECT count(*) FROM bank.pavane_record WHERE key LIKE 'i%'",
        "19",
    )
    .await;

    set_balance(&service, "other", Some(1)).await?;
    system.sql("INSERT INTO book VALUES (0)");
    wait_until_sql_gives(&system, "SELECT sum(cents) FROM book", "20").await;
    Ok(service.stop().await?)
}

/// Each run depends on all the runs before it, through a row that it reads without locking.
struct Chain;

#[pavane::handlers]
impl Chain {
    #[on(replayable)]
    async fn link(&self, link: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        let insert = "INSERT INTO public.chain SELECT $1, count(*) FROM public.chain";
        sqlx::query(insert).bind(link.0).execute(db).await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuild_redoes_sql_in_the_order_in_which_it_took_effect() -> Result<()> {
    for pool in [PoolOwner::Pavane, PoolOwner::User] {
        let system = System::on_postgres();
        system.sql("CREATE TABLE chain (link bigint, earlier bigint)");
        let chain = || system.sql("SELECT * FROM chain ORDER BY link");
        let spawn = async |config| bank(config, pool).handle(Chain).spawn().await;
        let replicas = [spawn(system.config()).await?, spawn(system.config()).await?];
        try_join_all((0..200).map(|index| {
            replicas[index % 2]
                .emit(&Deposit(index as i64))
                .into_future()
        }))
        .await?;
        wait_until_sql_gives(&system, "SELECT count(*) FROM chain", "200").await;
        for replica in replicas {
            stop_and_close(replica).await;
        }
        let before = chain();

        system.sql("DROP SCHEMA bank CASCADE; TRUNCATE chain");
        let rebuilt = spawn_with_resume_code(system.config(), spawn).await?;
        assert_eq!(chain(), before, "{pool:?}");
        rebuilt.stop().await?;
    }
    Ok(())
}

struct Unique;

#[pavane::view("unique")]
impl Unique {
    #[on(attempts = 2)]
    async fn add(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO public.book VALUES ($1)")
            .bind(deposit.0)
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_views_event_that_breaks_a_deferred_constraint_is_parked_and_the_rest_are_folded()
-> Result<()> {
    let system = System::on_postgres();
    system.sql("CREATE TABLE book (cents bigint UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let service = bank(system.config(), PoolOwner::Pavane)
        .handle(Unique)
        .spawn()
        .await?;
    let emit = |_: &mut One<Balance>, cx: &mut Context| {
        for cents in [1, 2, 1, 3] {
            cx.emit(&Deposit(cents));
        }
        Ok(())
    };
    service.update("any", emit).await?;
    wait_until_sql_gives(
        &system,
        "SELECT string_agg(cents::text, ',' ORDER BY cents) FROM book",
        "1,2,3",
    )
    .await;

    let parked = service.parked(9).await?;
    assert!(parked.len() == 1, "{parked:?}");
    assert!(parked[0].error.contains("duplicate key"), "{parked:?}");
    Ok(service.stop().await?)
}
