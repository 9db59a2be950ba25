//! A service has one store. Another takes its place only when a person says so, and that can be taken back.

use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection, PgPool};
use pavane::{Config, Error};
use pavane_dev::{Process, free_port};
use pavane_tests::system::{System, copy};
use pavane_tests::{eventually, http, with_consent};
use serde_json::json;

use crate::bank::{self, Deposit, balance, close, in_folder, set, sql};

/// Runs the bank in a folder, and leaves it with a balance under the folder's name.
async fn run_in(system: &System, folder: &str, needs_consent: bool) {
    let config = in_folder(system, folder);
    let service = if needs_consent {
        with_consent(config, bank::spawn).await
    } else {
        bank::spawn(config).await
    };
    let service = service.unwrap();
    set(&service, folder, Some(1)).await.unwrap();
    close(service).await;
}

async fn refusal(config: Config) -> String {
    let refusal = bank::spawn(config).await.unwrap_err();
    assert!(
        refusal.resume_code().is_some() && !refusal.to_string().contains("delete"),
        "{refusal}"
    );
    refusal.to_string()
}

fn wipe_nats(system: &mut System) {
    system.nats[0].kill();
    std::fs::remove_dir_all(system.nats[0].data()).unwrap();
    system.nats[0].restart().unwrap();
}

#[tokio::test]
async fn an_empty_store_is_refused_and_a_code_that_is_left_behind_agrees_to_nothing_later()
-> Result<()> {
    let system = System::new(1, false);
    run_in(&system, "real", false).await;
    let mut stray = in_folder(&system, "stray");
    assert!(
        refusal(stray.clone())
            .await
            .contains("is empty, but another store has run under that name")
    );
    stray.resume = bank::spawn(stray.clone())
        .await
        .unwrap_err()
        .resume_code()
        .map(String::from);

    run_in(&system, "real", false).await;
    refusal(stray).await;
    Ok(())
}

#[tokio::test]
async fn the_code_for_an_empty_store_does_not_let_another_history_take_its_place() -> Result<()> {
    let mut system = System::new(1, false);
    run_in(&system, "unrelated", false).await;
    wipe_nats(&mut system);
    run_in(&system, "lost", false).await;
    let mut config = in_folder(&system, "new");
    config.resume = bank::spawn(config.clone())
        .await
        .unwrap_err()
        .resume_code()
        .map(String::from);
    std::fs::remove_dir_all(&config.data)?;
    std::fs::rename(system.folder().join("unrelated"), &config.data)?;
    assert!(refusal(config).await.contains("does not share its history"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chosen_store_outlasts_the_replicas_of_the_one_that_it_replaced() {
    let mut system = payments(true).await;
    system.add(["payments", "payments"]).await;
    (0..3).for_each(|at| system.process(at).freeze());
    system
        .environment
        .push(("PAVANE_SCHEMA".into(), "rebuilt".into()));
    let chosen = system.define("payments");
    system.launch_with_consent(chosen).await;
    let account = format!(
        "http://127.0.0.1:{}/accounts/saver",
        system.replicas[chosen].port
    );
    http::until(&account, |account| account["available_cents"] == 50).await;

    (0..3).for_each(|at| system.process(at).thaw());
    for at in 0..3 {
        eventually("an old replica ends", async || system.process(at).exited()).await;
    }
    assert_eq!(http::get(&account).await.0, 200, "{}", system.log(chosen));
}

#[tokio::test]
async fn a_process_prints_the_codes_of_all_its_services_at_once() -> Result<()> {
    let system = System::new(1, false);
    let spawn = async |config: Config| {
        pavane::spawn_all(
            ["a", "b", "c", "d", "e", "f", "g"].map(|name| Service::builder(name, config.clone())),
        )
        .await
    };
    for service in spawn(in_folder(&system, "lost")).await? {
        set(&service, "kept", Some(7)).await?;
        close(service).await;
    }
    let mut config = in_folder(&system, "new");
    let refusal = spawn(config.clone()).await.unwrap_err();
    let codes = refusal.resume_code().unwrap().to_uppercase();
    assert_eq!(codes.split(',').count(), 7);
    assert!(
        pavane::Failure::from(refusal)
            .to_string()
            .to_uppercase()
            .ends_with(&codes),
        "`main` prints them all"
    );
    config.resume = Some(codes.replace(',', ", "));
    for service in spawn(config).await? {
        assert_eq!(balance(&service, "kept").await, Some(7));
        close(service).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_store_that_was_replaced_by_mistake_is_put_back_and_catches_up() -> Result<()> {
    let system = System::new(1, false);
    run_in(&system, "real", false).await;
    run_in(&system, "mistake", true).await;
    assert!(
        refusal(in_folder(&system, "real"))
            .await
            .contains("has been replaced by another")
    );

    let real = with_consent(in_folder(&system, "real"), bank::spawn).await?;
    assert_eq!(
        (
            balance(&real, "real").await,
            balance(&real, "mistake").await
        ),
        (Some(1), Some(1))
    );
    close(real).await;
    assert!(
        refusal(in_folder(&system, "mistake"))
            .await
            .contains("has been replaced by another")
    );
    Ok(())
}

#[tokio::test]
async fn the_only_copy_comes_back_after_a_wipe_and_a_start_in_the_wrong_folder() -> Result<()> {
    let mut system = System::new(1, false);
    run_in(&system, "real", false).await;
    wipe_nats(&mut system);
    run_in(&system, "mistake", false).await;
    assert!(
        refusal(in_folder(&system, "real"))
            .await
            .contains("does not share its history")
    );

    let real = with_consent(in_folder(&system, "real"), bank::spawn).await?;
    set(&real, "later", Some(1)).await?;
    let stream = async_nats::jetstream::new(async_nats::connect(system.nats_url()).await?);
    let first = async || {
        Some(
            stream
                .get_stream("pavane-journal-bank")
                .await
                .ok()?
                .cached_info()
                .state
                .first_sequence,
        )
    };
    eventually("its snapshot replaces the other's journal", async || {
        first().await.filter(|&first| first > 1)
    })
    .await;
    close(real).await;

    let rebuilt = with_consent(in_folder(&system, "rebuilt"), bank::spawn).await?;
    let kept = Vec::from_iter(
        rebuilt
            .list::<bank::Balance>(None, 9)
            .await?
            .into_iter()
            .map(|it| it.key),
    );
    assert_eq!(kept, ["later", "real"]);
    Ok(rebuilt.stop().await?)
}

#[tokio::test]
async fn the_newest_store_runs_after_nats_is_rolled_back_past_two_replacements() -> Result<()> {
    let mut system = System::new(1, false);
    run_in(&system, "first", false).await;
    let (data, backup) = (system.nats[0].data(), system.folder().join("nats-backup"));
    system.nats[0].stop();
    copy(&data, &backup);
    system.nats[0].restart()?;
    run_in(&system, "second", true).await;
    run_in(&system, "third", true).await;
    system.nats[0].stop();
    copy(&backup, &data);
    system.nats[0].restart()?;

    let third = bank::spawn(in_folder(&system, "third")).await?;
    assert_eq!(third.list::<bank::Balance>(None, 9).await?.len(), 3);
    Ok(third.stop().await?)
}

#[tokio::test]
async fn a_store_whose_unpublished_commit_was_overtaken_is_refused() -> Result<()> {
    let mut system = System::new(1, false);
    let config = in_folder(&system, "real");
    let (store, before, fork) = (
        config.data.clone(),
        system.folder().join("before"),
        system.folder().join("fork"),
    );
    run_in(&system, "real", false).await;
    copy(&store, &before);

    let service = bank::spawn(config.clone()).await?;
    system.nats[0].stop();
    set(&service, "real", Some(2)).await?;
    service.stop().await?;
    let Some(pavane::Pool::Sqlite(pool)) = service.pool() else {
        unreachable!()
    };
    pool.close().await;
    copy(&store, &fork);
    system.nats[0].restart()?;

    copy(&before, &store);
    let service = bank::spawn(config.clone()).await?;
    set(&service, "real", Some(3)).await?;
    close(service).await;
    copy(&fork, &store);
    assert!(
        refusal(config)
            .await
            .contains("unpublished commits that another copy of it has overtaken")
    );
    Ok(())
}

/// Payments in a process of its own, with one account.
async fn payments(has_postgres: bool) -> System {
    let mut system = System::new(1, has_postgres);
    system.add(["payments"]).await;
    let account = http::client()
        .put(system.url("payments", "/accounts/saver"))
        .json(&json!({ "balance_cents": 50 }));
    assert_eq!(http::send(account).await.0, 200);
    system
}

async fn assert_the_account_stands(system: &System) {
    http::until(&system.url("payments", "/accounts/saver"), |account| {
        account["available_cents"] == 50
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_is_refused_while_the_original_cannot_answer() -> Result<()> {
    let mut system = payments(true).await;
    assert!(system.process(0).stop().success());
    sql(&system, "CREATE DATABASE staging TEMPLATE postgres");
    system.launch(0);
    system.ready().await;
    system.process(0).freeze();

    let mut config = system.config();
    config.database_url = config
        .database_url
        .map(|url| format!("{}staging", url.trim_end_matches("postgres")));
    let refusal = Service::builder("payments", config)
        .spawn()
        .await
        .unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("/staging, schema payments, but it last ran at"),
        "{refusal}"
    );
    system.process(0).thaw();
    assert_the_account_stands(&system).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_store_stays_when_another_starts_on_a_wiped_broker() -> Result<()> {
    let mut system = payments(false).await;
    system.process(0).freeze();
    wipe_nats(&mut system);
    let port = free_port()?;
    let mut command = system.command("payments", port, 0);
    let mut stray = Process::start(
        command.arg("--data").arg(system.folder().join("stray")),
        &system.folder().join("stray.log"),
    )?;
    eventually("the stray is ready", async || {
        (http::get(&format!("http://127.0.0.1:{port}/healthz"))
            .await
            .0
            == 200)
            .then_some(())
    })
    .await;

    system.process(0).thaw();
    assert_eq!(
        eventually("the stray ends", async || stray.exited())
            .await
            .code(),
        Some(1)
    );
    system.ready().await;
    assert_the_account_stands(&system).await;
    Ok(())
}

struct Ledger;

#[pavane::handlers]
impl Ledger {
    #[on(replayable)]
    async fn book(&self, deposit: &Deposit, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO ledger VALUES ($1)")
            .bind(deposit.0)
            .execute(db)
            .await
            .map(drop)
    }
}

struct Report;

#[pavane::view("report", clear = clear)]
impl Report {
    #[on]
    async fn add(&self, deposit: &Deposit, call: &Call, db: &mut PgConnection) -> sqlx::Result<()> {
        let insert = sqlx::query("INSERT INTO report VALUES ($1, $2)");
        insert
            .bind(i64::from(call.generation()))
            .bind(deposit.0)
            .execute(db)
            .await
            .map(drop)
    }

    async fn clear(&self, call: &Call, db: &mut PgConnection) -> sqlx::Result<()> {
        let delete = sqlx::query("DELETE FROM report WHERE generation = $1");
        delete
            .bind(i64::from(call.generation()))
            .execute(db)
            .await
            .map(drop)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuild_lists_the_changes_whose_sql_the_build_no_longer_has() -> Result<()> {
    let system = System::new(1, true);
    sql(&system, "CREATE TABLE ledger (cents bigint)");
    let service = Service::builder("bank", system.config())
        .handle(Ledger)
        .spawn()
        .await?;
    service.emit(&Deposit(100)).await?;
    eventually("it is booked", async || {
        (sql(&system, "SELECT * FROM ledger") == "100").then_some(())
    })
    .await;
    close(service).await;
    sql(&system, "DROP SCHEMA bank CASCADE");
    assert!(
        refusal(system.config())
            .await
            .contains("this build lacks their SQL: on:deposited")
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mistyped_schema_leaves_the_users_tables_alone_and_a_rebuilt_view_keeps_off_the_old_rows()
-> Result<()> {
    let system = System::new(1, true);
    sql(
        &system,
        "CREATE TABLE ledger (cents bigint); CREATE TABLE report (generation bigint, cents bigint)",
    );
    let sums = || {
        sql(
            &system,
            "SELECT (SELECT sum(cents) FROM ledger), (SELECT sum(cents) FROM report)",
        )
    };
    let spawn = async |config: Config| -> Result<Service, Error> {
        let pool = PgPool::connect_lazy(config.database_url.as_ref().unwrap()).unwrap();
        Service::builder("bank", config)
            .pool(pool)
            .handle(Ledger)
            .handle(Report)
            .spawn()
            .await
    };
    let real = spawn(system.config()).await?;
    real.emit(&Deposit(100)).await?;
    eventually("it is booked", async || (sums() == "100|100").then_some(())).await;
    close(real).await;

    let mut mistyped = system.config();
    mistyped.schema = Some("banks".into());
    let refusal = spawn(mistyped.clone()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("makes 1 changes to your own tables again"),
        "{refusal}"
    );
    assert_eq!(sums(), "100|100");

    sql(&system, "TRUNCATE ledger");
    let rebuilt = with_consent(mistyped, spawn).await?;
    let last = rebuilt.emit(&Deposit(1)).await?;
    rebuilt.view("report")?.seen(last).await?;
    eventually("it is booked", async || {
        sums().starts_with("101|").then_some(())
    })
    .await;
    let generation = rebuilt.view("report")?.generation().await?;
    let by_generation = format!(
        "SELECT generation = {generation}, sum(cents) FROM report GROUP BY generation ORDER BY 1"
    );
    assert_eq!(sql(&system, &by_generation), "f|100\nt|101");
    Ok(rebuilt.stop().await?)
}
