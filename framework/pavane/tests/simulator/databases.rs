//! SQL handlers go through seeded faults on real databases, and the user's own tables are checked
//! at the end.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, AssertSqlSafe};
use pavane::testing::FaultKind::{BrokerLoss, Failover, Outages, Partition, Restarts, Weeks};
use pavane::testing::{FaultKind, Harness, Report, Simulation};
use pavane::{Config, Pool, Sql};
use pavane_dev::Postgres;
use tokio::time::sleep;

use crate::events;

const PAYMENTS: i64 = 12;
const OPENING_BALANCE: i64 = 1_000_000;
/// Crashes, freezes, duplicates and lost answers come on top of these.
const NETWORK_FAULTS: &[FaultKind] = &[Outages, Partition, Restarts];

/// These give each service several replicas, and make crashes, failed commits, lost answers and
/// duplicates frequent.
const SEEDS: [u64; 2] = [22, 35];

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS accounts (name text PRIMARY KEY, cents bigint NOT NULL);
    INSERT INTO accounts VALUES ('payer', 1000000) ON CONFLICT DO NOTHING";

events!(
    Requested = "requested",
    Debited = "debited",
    Cleared = "cleared",
    Blocked = "blocked",
);

saga! {
    Payment {
        Debit: Requested => Debited;
        Clear: Debited   => Cleared | Blocked;
    }
}

/// Keeps the payer's balance in a table of its own. Neither statement is idempotent, so a second
/// run would show.
struct Ledger {
    /// A sound ledger keeps nothing of a refund.
    kept_of_refund: i64,
}

#[pavane::handlers]
impl Ledger {
    #[step(Payment::Debit, compensate = refund)]
    async fn debit(&self, request: &Requested, sql: Sql<'_>) -> Outcome<Debited> {
        add_to_balance(sql, -request.0).await?;
        Ok(Debited(request.0))
    }

    async fn refund(&self, debited: &Debited, sql: Sql<'_>) -> sqlx::Result<()> {
        add_to_balance(sql, debited.0 - self.kept_of_refund).await
    }
}

async fn add_to_balance(sql: Sql<'_>, cents: i64) -> sqlx::Result<()> {
    const UPDATE: &str = "UPDATE accounts SET cents = cents + $1 WHERE name = 'payer'";
    match sql {
        Sql::Sqlite(db) => {
            sqlx::query(UPDATE).bind(cents).execute(db).await?;
        }
        Sql::Postgres(db) => {
            sqlx::query(UPDATE).bind(cents).execute(db).await?;
        }
        _ => unreachable!("the tests use no other database"),
    }
    Ok(())
}

async fn balance(pool: &Pool) -> i64 {
    const SELECT: &str = "SELECT cents FROM accounts WHERE name = 'payer'";
    let balance = match pool {
        Pool::Sqlite(pool) => sqlx::query_scalar(SELECT).fetch_one(pool).await,
        Pool::Postgres(pool) => sqlx::query_scalar(SELECT).fetch_one(pool).await,
        _ => unreachable!("the tests use no other database"),
    };
    balance.unwrap()
}

/// Blocks every third payment. Its store is in memory.
struct Clearing;

#[pavane::handlers]
impl Clearing {
    #[step(Payment::Clear, compensate = none)]
    fn clear(&self, debited: &Debited) -> Outcome<Cleared, Blocked> {
        if debited.0.trailing_zeros().is_multiple_of(3) {
            return reject(Blocked(debited.0));
        }
        Ok(Cleared(debited.0))
    }
}

/// Makes payments in a storm, and requires that exactly the committed ones have left the balance.
async fn pay(test: &Harness, pool: Pool, kept_of_refund: i64) {
    let ledger_pool = pool.clone();
    test.service("ledger", move |service| {
        service
            .pool(ledger_pool.clone())
            .set_up(TABLES)
            .handle(Ledger { kept_of_refund })
    })
    .await;
    test.service("clearing", |service| service.handle(Clearing))
        .await;

    // Each amount is one bit of the total, so the balance shows which payments went wrong.
    let payments = (0..PAYMENTS).map(async |number| {
        let cents = 1 << number;
        sleep(Duration::from_millis(test.random(5000))).await;
        let id = format!("payment-{number}");
        let verdict = test.insist::<Payment>(&id, &Requested(cents)).await;
        if verdict.is_committed() { cents } else { 0 }
    });
    // The storm's own crashes may all hit the other service.
    let crashes = async {
        for _ in 0..2 {
            sleep(Duration::from_millis(test.random(2500))).await;
            test.crash("ledger").await;
        }
    };
    let work = async { tokio::join!(biased; join_all(payments), crashes) };
    let (amounts, ()) = test.storm(work).await;
    let paid: i64 = amounts.iter().sum();

    let expected = OPENING_BALANCE - paid;
    let found = balance(&pool).await;
    test.require(
        found == expected,
        format_args!("the balance is {found}, and should be {expected}"),
    );
}

/// A pool on a new database of the server.
async fn fresh_postgres(server: &Postgres) -> Pool {
    let name = format!("run_{}", uuid::Uuid::now_v7().simple());
    let admin = sqlx::PgPool::connect(&server.url()).await.unwrap();
    let create = sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}")));
    create.execute(&admin).await.unwrap();

    let options = admin.connect_options().as_ref().clone().database(&name);
    admin.close().await;
    sqlx::PgPool::connect_with(options).await.unwrap().into()
}

fn sqlite_in(folder: &Path) -> Pool {
    let mut config = Config::default();
    config.data = folder.into();
    Pool::for_service("ledger", &config).unwrap()
}

#[track_caller]
fn assert_all_settled_through_faults(report: &Report) {
    assert_eq!(report.violations, [""; 0], "seed {}", report.seed);
    assert_eq!(report.settled, PAYMENTS as usize);
    assert!(report.faults > 20, "only {} faults came", report.faults);
}

#[test]
fn a_sound_service_keeps_its_books_on_postgres() {
    let server = Postgres::start().unwrap();
    for seed in SEEDS {
        let report = Simulation::with_databases(seed)
            .with_faults(NETWORK_FAULTS)
            .run(async |test| pay(test, fresh_postgres(&server).await, 0).await);
        assert_all_settled_through_faults(&report);
    }
}

#[test]
fn a_refund_of_the_wrong_amount_is_caught_on_postgres() {
    let server = Postgres::start().unwrap();
    let report = Simulation::with_databases(SEEDS[0])
        .with_faults(&[Outages, Restarts])
        .run(async |test| pay(test, fresh_postgres(&server).await, 1).await);

    // The four payments of 1, 8, 64 and 512 cents are blocked, and each refund is a cent short.
    assert_eq!(
        report.violations,
        ["the balance is 996486, and should be 996490"]
    );
}

#[test]
fn a_sound_service_keeps_its_books_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let report = Simulation::with_databases(SEEDS[0])
        .with_faults(&[Outages, Restarts, BrokerLoss, Weeks, Failover])
        .run(async |test| pay(test, sqlite_in(folder.path()), 0).await);

    assert_all_settled_through_faults(&report);
    assert_eq!(
        report.hazards,
        ["Outages", "Restarts", "BrokerLoss", "Weeks"],
        "a real store cannot fail over"
    );
}

#[test]
fn a_pool_in_virtual_time_is_refused_with_what_to_call() {
    let folder = tempfile::tempdir().unwrap();
    let report = Simulation::new(0).run(async |test| pay(test, sqlite_in(folder.path()), 0).await);
    assert!(
        report.violations[0].contains("`Simulation::with_databases`"),
        "{report:?}"
    );
}

#[test]
fn a_connection_in_virtual_time_is_refused_with_what_to_call() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://{}", listener.local_addr().unwrap());
    let report = Simulation::new(0).run(async |_| {
        let _ = sqlx::PgPool::connect(&url).await;
    });
    assert!(
        report.violations[0].contains("`Simulation::with_databases`"),
        "{report:?}"
    );
}
