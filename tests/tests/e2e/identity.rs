//! A service has one store. Another takes its place only when a person says so, and that can be
//! taken back.

use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection, PgPool};
use pavane::{Config, Error};
use pavane_dev::{Process, free_port};
use pavane_tests::system::Database;
use pavane_tests::system::{System, copy_folder};
use pavane_tests::wait_until;
use pavane_tests::{eventually, http, spawn_with_resume_code};
use serde_json::json;

use crate::bank::{self, Deposit, balance, in_folder, set_balance, stop_and_close};
use crate::support::sqlite_pool;

/// Runs the bank in a folder, and leaves it with a balance under the folder's name.
async fn run_in(system: &System, folder: &str) {
    let service = bank::spawn(in_folder(system, folder)).await.unwrap();
    leave_a_balance(service, folder).await;
}

/// Like [`run_in`], for a store that replaces another, and so needs a resume code.
async fn take_over_in(system: &System, folder: &str) {
    let service = spawn_with_resume_code(in_folder(system, folder), bank::spawn).await;
    leave_a_balance(service.unwrap(), folder).await;
}

async fn leave_a_balance(service: Service, key: &str) {
    set_balance(&service, key, Some(1)).await.unwrap();
    stop_and_close(service).await;
}

/// Starts the bank, which must refuse to run and offer a resume code. Returns what it said.
async fn refusal(config: Config) -> String {
    let refusal = bank::spawn(config).await.unwrap_err();
    assert!(refusal.resume_code().is_some(), "{refusal}");
    assert!(!refusal.to_string().contains("delete"), "{refusal}");
    refusal.to_string()
}

#[tokio::test]
async fn an_empty_store_is_refused_and_a_code_that_is_left_behind_is_not_valid_later() -> Result<()>
{
    let system = System::on_sqlite();
    run_in(&system, "real").await;
    let mut stray = in_folder(&system, "stray");
    let said = refusal(stray.clone()).await;
    assert!(said.contains("is empty, but another store has run under that name"));

    stray.resume = bank::spawn(stray.clone())
        .await
        .unwrap_err()
        .resume_code()
        .map(String::from);

    run_in(&system, "real").await;
    refusal(stray).await;
    Ok(())
}

#[tokio::test]
async fn the_code_for_an_empty_store_does_not_let_another_history_take_its_place() -> Result<()> {
    let mut system = System::on_sqlite();
    run_in(&system, "unrelated").await;
    system.wipe_nats();
    run_in(&system, "lost").await;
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
    let mut system = payments_with_one_account(Database::Postgres).await;
    system.add(["payments", "payments"]).await;
    for index in 0..3 {
        system.process(index).freeze();
    }
    system.set_variable("PAVANE_SCHEMA", "rebuilt");
    let chosen = system.define("payments");
    system.launch_with_resume_code(chosen).await;
    let account = format!(
        "http://127.0.0.1:{}/accounts/saver",
        system.replicas[chosen].port
    );
    http::until(&account, |account| account["available_cents"] == 50).await;

    for index in 0..3 {
        system.process(index).thaw();
    }
    for index in 0..3 {
        eventually("an old replica ends", async || {
            system.process(index).exited()
        })
        .await;
    }
    let reply = http::get(&account).await;
    assert_eq!(reply.status, 200, "{}", system.log(chosen));
}

#[tokio::test]
async fn a_process_prints_the_codes_of_all_its_services_at_once() -> Result<()> {
    let system = System::on_sqlite();
    let spawn = async |config: Config| {
        pavane::spawn_all(
            ["a", "b", "c", "d", "e", "f", "g"].map(|name| Service::builder(name, config.clone())),
        )
        .await
    };
    for service in spawn(in_folder(&system, "lost")).await? {
        set_balance(&service, "kept", Some(7)).await?;
        stop_and_close(service).await;
    }
    let mut config = in_folder(&system, "new");
    let refusal = spawn(config.clone()).await.unwrap_err();
    let codes = refusal.resume_code().unwrap().to_uppercase();
    assert_eq!(codes.split(',').count(), 7);
    let shown = pavane::Failure::from(refusal).to_string().to_uppercase();
    assert!(shown.ends_with(&codes), "`main` prints them all");

    config.resume = Some(codes.replace(',', ", "));
    for service in spawn(config).await? {
        assert_eq!(balance(&service, "kept").await, Some(7));
        stop_and_close(service).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_store_that_was_replaced_by_mistake_is_put_back_and_catches_up() -> Result<()> {
    let system = System::on_sqlite();
    run_in(&system, "real").await;
    take_over_in(&system, "mistake").await;
    let said = refusal(in_folder(&system, "real")).await;
    assert!(said.contains("has been replaced by another"));

    let real = spawn_with_resume_code(in_folder(&system, "real"), bank::spawn).await?;
    assert_eq!(balance(&real, "real").await, Some(1));
    assert_eq!(balance(&real, "mistake").await, Some(1));

    stop_and_close(real).await;
    let said = refusal(in_folder(&system, "mistake")).await;
    assert!(said.contains("has been replaced by another"));
    Ok(())
}

#[tokio::test]
async fn the_only_copy_comes_back_after_a_wipe_and_a_start_in_the_wrong_folder() -> Result<()> {
    let mut system = System::on_sqlite();
    run_in(&system, "real").await;
    system.wipe_nats();
    run_in(&system, "mistake").await;
    let said = refusal(in_folder(&system, "real")).await;
    assert!(said.contains("does not share its history"));

    let real = spawn_with_resume_code(in_folder(&system, "real"), bank::spawn).await?;
    set_balance(&real, "later", Some(1)).await?;
    let jetstream = system.jetstream().await;
    wait_until("its snapshot replaces the other's journal", async || {
        let journal = jetstream.get_stream("pavane-journal-bank").await;
        journal.is_ok_and(|journal| journal.cached_info().state.first_sequence > 1)
    })
    .await;

    stop_and_close(real).await;

    let rebuilt = spawn_with_resume_code(in_folder(&system, "rebuilt"), bank::spawn).await?;
    let kept: Vec<_> = rebuilt
        .list::<bank::Balance>(None, 9)
        .await?
        .into_iter()
        .map(|balance| balance.key)
        .collect();
    assert_eq!(kept, ["later", "real"]);
    Ok(rebuilt.stop().await?)
}

#[tokio::test]
async fn the_newest_store_runs_after_nats_is_rolled_back_past_two_replacements() -> Result<()> {
    let mut system = System::on_sqlite();
    run_in(&system, "first").await;
    let data = system.nats[0].data();
    let backup = system.folder().join("nats-backup");
    system.nats[0].stop();
    copy_folder(&data, &backup);
    system.nats[0].restart()?;
    take_over_in(&system, "second").await;
    take_over_in(&system, "third").await;
    system.nats[0].stop();
    copy_folder(&backup, &data);
    system.nats[0].restart()?;

    let third = bank::spawn(in_folder(&system, "third")).await?;
    assert_eq!(third.list::<bank::Balance>(None, 9).await?.len(), 3);
    Ok(third.stop().await?)
}

#[tokio::test]
async fn a_store_whose_unpublished_commit_was_overtaken_is_refused() -> Result<()> {
    let mut system = System::on_sqlite();
    let config = in_folder(&system, "real");
    let store = config.data.clone();
    let before = system.folder().join("before");
    let fork = system.folder().join("fork");
    run_in(&system, "real").await;
    copy_folder(&store, &before);

    let service = bank::spawn(config.clone()).await?;
    system.nats[0].stop();
    set_balance(&service, "real", Some(2)).await?;
    service.stop().await?;
    let pool = sqlite_pool(&service);
    pool.close().await;
    copy_folder(&store, &fork);
    system.nats[0].restart()?;

    copy_folder(&before, &store);
    let service = bank::spawn(config.clone()).await?;
    set_balance(&service, "real", Some(3)).await?;
    stop_and_close(service).await;
    copy_folder(&fork, &store);
    let said = refusal(config).await;
    assert!(said.contains("unpublished commits that another copy of it has overtaken"));
    Ok(())
}

/// Starts `payments` in a process of its own.
async fn payments_with_one_account(database: Database) -> System {
    let mut system = System::new(1, database);
    system.add(["payments"]).await;
    let account = http::client()
        .put(system.url("payments", "/accounts/saver"))
        .json(&json!({ "balance_cents": 50 }));
    assert_eq!(http::send(account).await.status, 200);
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
    let mut system = payments_with_one_account(Database::Postgres).await;
    assert!(system.process(0).stop().success());

    system.sql("CREATE DATABASE staging TEMPLATE postgres");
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
    let mut system = payments_with_one_account(Database::Sqlite).await;
    system.process(0).freeze();
    system.wipe_nats();
    let port = free_port()?;
    let mut command = system.command("payments", port, 0);
    let mut stray = Process::start(
        command.arg("--data").arg(system.folder().join("stray")),
        &system.folder().join("stray.log"),
    )?;
    wait_until("the stray is ready", async || {
        http::get(&format!("http://127.0.0.1:{port}/healthz"))
            .await
            .status
            == 200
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
            .await?;
        Ok(())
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
            .await?;
        Ok(())
    }

    async fn clear(&self, call: &Call, db: &mut PgConnection) -> sqlx::Result<()> {
        let delete = sqlx::query("DELETE FROM report WHERE generation = $1");
        delete
            .bind(i64::from(call.generation()))
            .execute(db)
            .await?;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuild_lists_the_changes_whose_sql_the_build_no_longer_has() -> Result<()> {
    let system = System::on_postgres();
    system.sql("CREATE TABLE ledger (cents bigint)");
    let service = Service::builder("bank", system.config())
        .handle(Ledger)
        .spawn()
        .await?;
    service.emit(&Deposit(100)).await?;
    wait_until("it is booked", async || {
        system.sql("SELECT * FROM ledger") == "100"
    })
    .await;

    stop_and_close(service).await;
    system.sql("DROP SCHEMA bank CASCADE");
    let said = refusal(system.config()).await;
    assert!(said.contains("this build lacks their SQL: on:deposited"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mistyped_schema_leaves_the_users_tables_alone_and_a_rebuilt_view_keeps_off_the_old_rows()
-> Result<()> {
    let system = System::on_postgres();
    system.sql(
        "CREATE TABLE ledger (cents bigint); CREATE TABLE report (generation bigint, cents bigint)",
    );
    let sums =
        || system.sql("SELECT (SELECT sum(cents) FROM ledger), (SELECT sum(cents) FROM report)");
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
    wait_until("it is booked", async || sums() == "100|100").await;

    stop_and_close(real).await;

    let mut mistyped = system.config();
    mistyped.schema = Some("banks".into());
    let refusal = spawn(mistyped.clone()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("makes 1 changes to your own tables again"),
        "{refusal}"
    );
    assert_eq!(sums(), "100|100");

    system.sql("TRUNCATE ledger");
    let rebuilt = spawn_with_resume_code(mistyped, spawn).await?;
    let last = rebuilt.emit(&Deposit(1)).await?;
    rebuilt.view("report")?.seen(last).await?;
    wait_until("it is booked", async || sums().starts_with("101|")).await;

    let generation = rebuilt.view("report")?.generation().await?;
    let by_generation = format!(
        "SELECT generation = {generation}, sum(cents) FROM report GROUP BY generation ORDER BY 1"
    );
    assert_eq!(system.sql(&by_generation), "f|100\nt|101");
    Ok(rebuilt.stop().await?)
}
