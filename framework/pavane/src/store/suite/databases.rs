//! Runs the suite on real databases, and checks what only they can show.

use std::error::Error as _;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use pavane_protocol::Version;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{PgPool, SqlitePool};

use super::{new_rows, overlapping_suite, row, suite};
use crate::model::error::{Error, ErrorKind};
use crate::store::postgres::{self, PostgresStore};
use crate::store::sqlite::{self, SqliteStore};
use crate::store::{Store, StoreError, is_conflict, with_causes};

fn sqlite_pool(folder: &Path) -> SqlitePool {
    sqlite::pool(SqliteConnectOptions::new().filename(folder.join("store.db")))
}

async fn open_postgres(url: &str) -> Result<PostgresStore, Error> {
    let schema = "a \"quoted\" schema";
    PostgresStore::open(postgres::pool(url, schema, 16)?, schema, Some(url)).await
}

#[tokio::test]
async fn sqlite_passes_the_suite() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(sqlite_pool(folder.path())).await.unwrap();

    suite(&store).await.unwrap();
}

#[tokio::test]
async fn sqlite_in_a_newer_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let pool = sqlite_pool(folder.path());
    SqliteStore::open(pool.clone()).await.unwrap();
    let upgrade = sqlx::query("INSERT INTO pavane_format VALUES (99)");
    upgrade.execute(&pool).await.unwrap();

    let error = SqliteStore::open(pool).await.err().unwrap();

    assert!(error.to_string().contains("has format 99"), "{error}");
}

#[tokio::test]
async fn postgres_passes_the_suite_after_replicas_start_together() {
    let server = pavane_dev::Postgres::start().unwrap();
    let url = server.url();
    let replicas = (0..6).map(|_| open_postgres(&url));
    let stores = try_join_all(replicas).await.unwrap();

    suite(&stores[0]).await.unwrap();
    overlapping_suite(&stores[0]).await.unwrap();
}

#[tokio::test]
async fn a_begin_that_is_cancelled_at_any_point_leaves_no_transaction_open() {
    let server = pavane_dev::Postgres::start().unwrap();
    let store = open_postgres(&server.url()).await.unwrap();
    let mut session = store.session().await.unwrap();

    for polls in 0..6 {
        let mut begin = session.begin();
        for _ in 0..polls {
            if (&mut begin).now_or_never().is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        drop(begin);

        let id = 100 + polls;
        let mut tx = session.begin().await.unwrap();
        tx.write(new_rows(vec![row(id)])).await.unwrap();
        tx.commit().await.unwrap();

        let mut other = store.session().await.unwrap();
        assert_eq!(other.rows(&[Version(id)]).await.unwrap(), [row(id)]);
    }
}

#[tokio::test]
async fn exported_migrations_serve_a_user_who_may_run_no_ddl() {
    let server = pavane_dev::Postgres::start().unwrap();
    let grants = "CREATE USER app; GRANT USAGE ON SCHEMA suite TO app; \
                  GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA suite TO app";
    let migrations = postgres::migration_sql("suite", 0).unwrap();
    server.sql(&(migrations + grants)).unwrap();
    let url = server.url().replace("pavane@", "app@");
    let pool = PgPool::connect(&url).await.unwrap();

    let store = PostgresStore::open(pool, "suite", None).await.unwrap();

    suite(&store).await.unwrap();
}

#[tokio::test]
async fn postgres_in_a_newer_format_is_refused() {
    let server = pavane_dev::Postgres::start().unwrap();
    let upgrade = "INSERT INTO suite.pavane_format VALUES (99)";
    let migrations = postgres::migration_sql("suite", 0).unwrap();
    server.sql(&(migrations + upgrade)).unwrap();
    let pool = PgPool::connect(&server.url()).await.unwrap();

    let error = PostgresStore::open(pool, "suite", None)
        .await
        .err()
        .unwrap();

    assert!(error.to_string().contains("has format 99"), "{error}");
}

/// The error that PostgreSQL raises for this SQLSTATE.
async fn raise(pool: &PgPool, code: &str) -> sqlx::Error {
    let text = format!("DO $$ BEGIN RAISE 'no such luck' USING ERRCODE = '{code}'; END $$");
    let statement = sqlx::raw_sql(sqlx::AssertSqlSafe(text));
    statement.execute(pool).await.unwrap_err()
}

/// The ways in which a user's error can hold a `sqlx::Error`.
#[derive(Debug, thiserror::Error)]
enum UsersError {
    #[error(transparent)]
    Transparent(sqlx::Error),
    #[error("the order was not saved")]
    WithSource(#[source] sqlx::Error),
}

#[tokio::test]
async fn no_message_quotes_a_line_of_postgres_source_code() {
    let server = pavane_dev::Postgres::start().unwrap();
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let expected = "error returned from database: no such luck";

    let plain = raise(&pool, "P0001").await;
    assert!(plain.to_string().contains(" at line "), "{plain}");
    assert_eq!(with_causes(&plain), expected);

    let transparent = UsersError::Transparent(raise(&pool, "P0001").await);
    assert_eq!(with_causes(&transparent), expected);
    let wrapped = UsersError::WithSource(raise(&pool, "P0001").await);
    assert_eq!(
        with_causes(&wrapped),
        format!("the order was not saved: {expected}")
    );

    let own = Error::from(StoreError::from(plain));
    assert_eq!(own.to_string(), format!("the store failed: {expected}"));
    assert_eq!(own.kind(), ErrorKind::StoreRefused);
    assert!(own.source().unwrap().is::<sqlx::Error>());
    // The source still has the line, and must not bring it back.
    assert_eq!(with_causes(&own), own.to_string());
}

#[tokio::test]
async fn a_conflict_is_one_for_pavane_and_for_handlers_alike() {
    let server = pavane_dev::Postgres::start().unwrap();
    let pool = PgPool::connect(&server.url()).await.unwrap();

    for code in ["40001", "40P01", "55P03"] {
        let error = raise(&pool, code).await;
        assert!(is_conflict(&error), "{code}");
        assert!(matches!(error.into(), StoreError::Conflict(_)), "{code}");

        let wrapped = UsersError::Transparent(raise(&pool, code).await);
        assert!(is_conflict(&wrapped), "{code}");
    }
}

#[tokio::test]
async fn a_statement_timeout_is_a_conflict_only_for_pavanes_own_statements() {
    let server = pavane_dev::Postgres::start().unwrap();
    let pool = PgPool::connect(&server.url()).await.unwrap();

    let error = raise(&pool, "57014").await;

    assert!(!is_conflict(&error));
    assert!(matches!(error.into(), StoreError::Conflict(_)));
}
