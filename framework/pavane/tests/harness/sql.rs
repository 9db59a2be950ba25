//! SQL handlers and callers' transactions, on both real databases.

use pavane::sqlx::{self, Executor};
use pavane::{Config, Pool, Sql};

use crate::fixtures::*;

/// Runs the same code on the SQLite or the PostgreSQL variant of a `Sql` or a `Pool`.
macro_rules! on_either {
    ($value:expr, $kind:ident, |$inner:ident| $body:expr) => {
        match $value {
            $kind::Sqlite($inner) => $body,
            $kind::Postgres($inner) => $body,
            _ => unreachable!(),
        }
    };
}

struct Stock;

#[pavane::handlers]
impl Stock {
    #[step(Checkout::Reserve, compensate = release, attempts = 2)]
    async fn reserve(
        &self,
        placed: &Placed,
        call: &Call,
        sql: Sql<'_>,
    ) -> Outcome<Reserved, NoStock> {
        let insert = "INSERT INTO holds VALUES ($1, $2)";
        let product = if placed.0 == "deferred" {
            "unknown"
        } else {
            "tea"
        };
        on_either!(sql, Sql, |db| {
            let query = sqlx::query(insert).bind(call.saga_id()).bind(product);
            query.execute(db).await?;
        });
        match placed.0.as_str() {
            "no stock" => reject(NoStock::default()),
            "fails" => Err("no good")?,
            _ => Ok(Reserved(placed.0.clone())),
        }
    }

    async fn release(&self, call: &Call, sql: Sql<'_>) -> sqlx::Result<()> {
        on_either!(sql, Sql, |db| {
            let query = sqlx::query("DELETE FROM holds WHERE saga = $1");
            query.bind(call.saga_id()).execute(db).await?;
        });
        Ok(())
    }
}

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS products (name text PRIMARY KEY);
    INSERT INTO products VALUES ('tea') ON CONFLICT DO NOTHING;
    CREATE TABLE IF NOT EXISTS holds (
        saga text PRIMARY KEY,
        product text REFERENCES products DEFERRABLE INITIALLY DEFERRED
    );
    CREATE TABLE IF NOT EXISTS pings (generation integer, text text)";

struct Pings;

#[pavane::view("pings", clear = clear)]
impl Pings {
    #[on]
    async fn add(&self, ping: &Ping, call: &Call, sql: Sql<'_>) -> sqlx::Result<()> {
        let generation = call.generation() as i32;
        on_either!(sql, Sql, |db| {
            let query = sqlx::query("INSERT INTO pings VALUES ($1, $2)");
            query.bind(generation).bind(&ping.0).execute(db).await?;
        });
        Ok(())
    }

    async fn clear(&self, call: &Call, sql: Sql<'_>) -> sqlx::Result<()> {
        on_either!(sql, Sql, |db| {
            let query = sqlx::query("DELETE FROM pings WHERE generation = $1");
            query.bind(call.generation() as i32).execute(db).await?;
        });
        Ok(())
    }
}

async fn texts(pool: &Pool, select: &'static str) -> Vec<String> {
    on_either!(pool, Pool, |pool| sqlx::query_scalar(select)
        .fetch_all(pool)
        .await
        .unwrap())
}

/// The checks build on one another, and share one database so that PostgreSQL is started once.
async fn suite(config: Config) -> Result<()> {
    let test = Harness::with_databases();
    let pool = Pool::for_service("shop", &config)?;
    let its_pool = pool.clone();
    let shop = test
        .service("shop", move |service| {
            service
                .pool(its_pool.clone())
                .set_up(TABLES)
                .handle(Orders(Notes::default()))
                .handle(Stock)
                .handle(Pings)
        })
        .await;
    test.service("payments", |service| {
        service.handle(Payments(Notes::default()))
    })
    .await;

    rows_are_kept_only_by_a_step_that_succeeds(&test, &pool).await;
    a_start_and_an_event_share_the_fate_of_the_callers_transaction(&test, &shop, &pool).await?;
    a_view_is_rebuilt_beside_its_old_rows_which_are_then_cleared(&test, &shop, &pool).await
}

async fn rows_are_kept_only_by_a_step_that_succeeds(test: &Harness, pool: &Pool) {
    // The script "deferred" breaks a constraint that is checked only at the commit.
    for script in ["ok", "no stock", "fails", "deferred", "declined"] {
        let verdict = test.run::<Checkout>(script, &order(script)).await;
        assert_eq!(verdict.is_committed(), script == "ok");
    }
    test.redeliver_all().await;
    assert_eq!(texts(pool, "SELECT saga FROM holds").await, ["ok"]);
    assert_eq!(notices(test, "parked").len(), 2);
}

async fn a_start_and_an_event_share_the_fate_of_the_callers_transaction(
    test: &Harness,
    shop: &Service,
    pool: &Pool,
) -> Result<()> {
    for (id, commits) in [("rolled back", false), ("committed", true)] {
        on_either!(pool, Pool, |pool| {
            let mut transaction = pool.begin().await?;
            shop.start::<Checkout>(id, &order("ok"))
                .within(&mut transaction)
                .await?;
            shop.emit(&Ping(id.into())).within(&mut transaction).await?;
            transaction
                .execute("INSERT INTO products VALUES ('mug')")
                .await?;
            if commits {
                transaction.commit().await?
            } else {
                transaction.rollback().await?
            }
        });
    }
    assert!(test.settled::<Checkout>("committed").await.is_committed());
    assert!(shop.status::<Checkout>("rolled back").await?.is_none());
    assert_eq!(test.events::<Ping>(), [Ping("committed".into())]);

    Ok(())
}

async fn a_view_is_rebuilt_beside_its_old_rows_which_are_then_cleared(
    test: &Harness,
    shop: &Service,
    pool: &Pool,
) -> Result<()> {
    test.order("shop", Action::Rebuild("pings".into())).await?;
    assert_eq!(shop.view("pings")?.generation().await?, 2);

    let cleared = async {
        while texts(pool, "SELECT generation || ' ' || text FROM pings").await != ["2 committed"] {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    Ok(tokio::time::timeout(MINUTE, cleared).await?)
}

#[tokio::test]
async fn sql_commits_with_pavanes_records_on_sqlite() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut config = Config::default();
    config.data = folder.path().into();
    suite(config).await
}

#[tokio::test]
async fn sql_commits_with_pavanes_records_on_postgres() -> Result<()> {
    let server = pavane_dev::Postgres::start()?;
    let mut config = Config::default();
    config.database_url = Some(server.url());
    suite(config).await
}

#[tokio::test]
#[should_panic = "give each test a fresh database"]
async fn a_database_that_an_earlier_test_used_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    config.data = folder.path().into();
    for _ in 0..2 {
        let pool = Pool::for_service("shop", &config).unwrap();
        Harness::with_databases()
            .service("shop", move |service| service.pool(pool.clone()))
            .await;
    }
}
