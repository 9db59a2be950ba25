//! A database goes silent, is demoted, refuses a start or is damaged, and the service goes on or
//! says why not.

use std::io::{Seek, SeekFrom, Write};

use futures_util::future::try_join_all;
use pavane::Error;
use pavane::prelude::*;
use pavane::sqlx::{self, postgres::PgPoolOptions};
use pavane_tests::http;
use pavane_tests::system::Database;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::bank::{self, Bank, balance, deposit, stop_and_close};
use crate::support::{printed, sqlite_pool};

#[tokio::test(flavor = "multi_thread")]
async fn silent_connections_are_dropped_from_pavanes_pool_and_from_a_users() -> Result<()> {
    let system = System::new(1, Database::PostgresBehindProxy);
    let server = system.postgres();

    // If the service dropped silent connections one by one, each after its own timeout, these 40
    // would make the test run out of time.
    let pool = PgPoolOptions::new()
        .max_connections(40)
        .connect(&server.url())
        .await?;
    drop(try_join_all((0..40).map(|_| pool.acquire())).await?);
    let on_users_pool = Service::builder("branch", system.config())
        .handle(Bank)
        .pool(pool)
        .spawn()
        .await?;
    let on_own_pool = bank::spawn(system.config()).await?;
    tokio::join!(deposit(&on_own_pool), deposit(&on_users_pool));

    let proxy = server.proxy().unwrap();
    proxy.silence(proxy.links());
    tokio::join!(deposit(&on_own_pool), deposit(&on_users_pool));
    wait_until("each deposit is booked once by each service", async || {
        let totals = [
            balance(&on_own_pool, "deposits").await,
            balance(&on_users_pool, "deposits").await,
        ];
        totals == [Some(4); 2]
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_to_a_server_that_has_become_read_only_are_dropped() -> Result<()> {
    let system = System::on_postgres();
    let service = bank::spawn(system.config()).await?;
    deposit(&service).await;

    // The role's setting reaches only new connections, and the server's reaches the open ones.
    system.sql("ALTER ROLE pavane SET default_transaction_read_only = off");
    system.sql("ALTER SYSTEM SET default_transaction_read_only = on");
    system.sql("SELECT pg_reload_conf()");
    let log = system.postgres().folder().join("postgres.log");
    let has_refused = || {
        std::fs::read_to_string(&log)
            .unwrap()
            .contains("in a read-only transaction")
    };
    wait_until("a write is refused", async || has_refused()).await;

    deposit(&service).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_permanent_refusal_stops_the_start_with_its_cause() -> Result<()> {
    let system = System::on_postgres();
    let server = system.postgres();
    let rules = server.folder().join("data/pg_hba.conf");
    let old_rules = std::fs::read_to_string(&rules)?;
    let new_rules = format!("host all guarded all scram-sha-256\n{old_rules}");
    std::fs::write(&rules, new_rules)?;
    system.sql("CREATE USER guarded PASSWORD 'right'; CREATE USER reader; SELECT pg_reload_conf()");
    let read_only =
        "GRANT USAGE ON SCHEMA bank TO reader; GRANT SELECT ON ALL TABLES IN SCHEMA bank TO reader";
    system.sql(&(pavane::migration_sql("bank", 0)? + read_only));

    let url = server.url();
    let cases = [
        (
            url.replace("pavane@", "guarded:hunter2@"),
            "password authentication failed",
        ),
        (url.clone() + "x", "does not exist"),
        (
            url.replace("pavane@", "reader@"),
            "GRANT DELETE, INSERT, UPDATE",
        ),
        (
            url.replace("pavane@", "guarded:right@"),
            "permission denied",
        ),
        (
            url.clone() + "?sslrootcert=system",
            "TLS to the database failed",
        ),
        (url.replace("@", "@localhost:1,"), "several hosts"),
    ];
    for (url, cause) in cases {
        let mut config = system.config();
        config.database_url = Some(url);
        let error = bank::spawn(config).await.unwrap_err();
        let Error::Config(text) = &error else {
            panic!("the error is of another kind: {error}");
        };
        assert!(text.contains(cause), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn more_services_than_connections_share_a_users_pool() -> Result<()> {
    let system = System::on_postgres();
    let pool = PgPoolOptions::new()
        .max_connections(4)
        .connect(&system.postgres().url())
        .await?;
    let mut services = Vec::new();
    for number in 0..6 {
        let builder = Service::builder(&format!("branch{number}"), system.config()).handle(Bank);
        services.push(builder.pool(pool.clone()).spawn().await?);
    }
    for service in &services {
        deposit(service).await;
    }
    assert_eq!(
        sqlx::query_scalar::<_, i32>("SELECT 7")
            .fetch_one(&pool)
            .await?,
        7
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_sqlite_file_stops_the_service_and_says_how_to_rebuild() -> Result<()> {
    let system = System::on_sqlite();
    let service = bank::spawn(system.config()).await?;
    deposit(&service).await;
    let pool = sqlite_pool(&service);
    let index_offset = "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size
        WHERE name = 'pavane_record_due'";
    let index_offset: u64 = sqlx::query_scalar(index_offset).fetch_one(pool).await?;
    stop_and_close(service).await;

    let mut file = std::fs::File::options()
        .write(true)
        .open(system.folder().join("bank/store.db"))?;
    file.seek(SeekFrom::Start(index_offset))?;
    file.write_all(&[0; 512])?;
    let run = async { bank::spawn(system.config()).await?.stopped().await };
    let with_a_zeroed_page = run.await.unwrap_err();

    file.set_len(6000)?;
    let truncated = bank::spawn(system.config()).await.unwrap_err();
    for error in [with_a_zeroed_page, truncated] {
        assert!(
            matches!(&error, Error::Recovery(text) if text.contains("rebuild it from the journal")),
            "{error}"
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tracker_runs_on_exported_migrations_as_a_user_who_can_create_nothing() {
    let mut system = System::on_postgres();
    let grants = "CREATE USER app; GRANT USAGE ON SCHEMA tracker TO app;
                  GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA tracker TO app";
    system.sql(&(printed(system.pavane(&["migrations", "tracker"]), 0) + grants));
    system.add(["orders"]).await;
    system.pooler_url = Some(system.postgres().url().replace("pavane@", "app@"));
    system.add(["tracker"]).await;
    http::until(&system.url("tracker", "/api/services"), |services| {
        services[0]["name"] == "orders"
    })
    .await;
}
