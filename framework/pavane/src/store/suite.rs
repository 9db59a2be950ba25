//! What every back end must do.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pavane_protocol::{Timestamp, Version};

use super::postgres::{self, PostgresStore};
use super::sqlite::{self, SqliteStore};
use super::{Changes, IfLocked, OutboxRow, Record, Store, StoreError, WENT_BACK};
use super::{DueRecord, MarkedRow, SentMark};
use crate::store::Key;

fn record(name: &[u8], version: u64, due: Option<i64>) -> Record {
    Record {
        key: Key::of(name),
        version: Version(version),
        due: due.map(Timestamp::from_micros),
        value: [name, b"\0"].concat().into(),
    }
}

fn row(id: u64) -> OutboxRow {
    OutboxRow {
        id: Version(id),
        body: id.to_string().into(),
    }
}

async fn commit(store: &dyn Store, changes: Changes) -> Result<(), StoreError> {
    let mut session = store.session().await?;
    let mut tx = session.begin().await?;
    tx.write(changes).await?;
    tx.commit().await
}

pub(crate) async fn suite(store: Arc<dyn Store>) -> Result<(), StoreError> {
    let (store, mut session) = (&*store, store.session().await?);
    // More than one statement's worth, with keys that are not text.
    let many = Vec::from_iter(
        (0..700u16).map(|at| record(&[&b"k\0"[..], &at.to_be_bytes()].concat(), 1, None)),
    );
    let keys = Vec::from_iter(many.iter().map(|record| record.key.clone()));
    let inserts = [
        many.clone(),
        vec![record(b"late", 1, Some(20)), record(b"soon", 1, Some(10))],
    ]
    .concat();
    commit(
        store,
        Changes {
            inserts,
            rows: vec![row(30), row(10)],
            ..Changes::default()
        },
    )
    .await?;
    assert_eq!(
        session.nth_key(&keys[0], &keys[699], 698).await?.as_ref(),
        Some(&keys[698])
    );
    assert_eq!(session.nth_key(&keys[0], &keys[699], 699).await?, None);
    let mut loaded = session
        .begin()
        .await?
        .load(
            &[keys.clone(), vec![Key::of(b"none")]].concat(),
            &[],
            IfLocked::Wait,
        )
        .await?;
    loaded.records.sort_by(|a, b| a.key.cmp(&b.key));
    assert_eq!((&loaded.records, loaded.last_row), (&many, Version(30)));
    assert_eq!(session.scan(&keys[5], &Key::of(b"l"), 3).await?, many[5..8]);
    assert_eq!(
        session.due(5).await?.records,
        [
            DueRecord {
                key: Key::of(b"soon"),
                due: Timestamp::from_micros(10)
            },
            DueRecord {
                key: Key::of(b"late"),
                due: Timestamp::from_micros(20)
            }
        ]
    );

    // A transaction that is dropped leaves nothing.
    session
        .begin()
        .await?
        .write(Changes {
            deletes: keys.clone(),
            rows: vec![row(40)],
            ..Changes::default()
        })
        .await?;
    assert_eq!(session.get(&keys).await?.len(), 700);
    assert!(!session.was_committed(&row(40)).await? && session.was_committed(&row(30)).await?);

    commit(
        store,
        Changes {
            updates: vec![record(b"soon", 2, None)],
            deletes: keys.clone(),
            absent: vec![Key::of(b"none")],
            ..Changes::default()
        },
    )
    .await?;
    assert_eq!(
        session.scan(&Key::of(b""), &Key::of(b"z"), 10).await?,
        [record(b"late", 1, Some(20)), record(b"soon", 2, None)]
    );

    // A row that commits late, below one that is sent, is found.
    commit(
        store,
        Changes {
            marks: vec![SentMark {
                row: Version(30),
                sequence: 7,
            }],
            ..Changes::default()
        },
    )
    .await?;
    commit(
        store,
        Changes {
            rows: vec![row(20), row(50)],
            ..Changes::default()
        },
    )
    .await?;
    assert_eq!(
        session.unsent(&[Version(10)], 10).await?,
        [row(20), row(50)]
    );
    assert_eq!(
        session.unsent_range().await?,
        Some(Version(10)..=Version(50))
    );
    assert_eq!(
        session.sent_range(6).await?,
        Some(Version(30)..=Version(30))
    );
    assert_eq!(session.sent_range(7).await?, None);

    // Pruning spares what is unsent, what is not yet audited, and the newest row.
    commit(
        store,
        Changes {
            marks: vec![
                SentMark {
                    row: Version(20),
                    sequence: 9,
                },
                SentMark {
                    row: Version(50),
                    sequence: 1,
                },
            ],
            ..Changes::default()
        },
    )
    .await?;
    let all = Version(20)..=Version(50);
    assert_eq!(
        session
            .sent_after(1, all.clone(), super::Direction::OldestFirst, 9)
            .await?,
        [
            MarkedRow {
                row: row(20),
                sequence: 9
            },
            MarkedRow {
                row: row(30),
                sequence: 7
            }
        ]
    );
    assert_eq!(
        session
            .sent_after(0, all, super::Direction::NewestFirst, 2)
            .await?,
        [
            MarkedRow {
                row: row(50),
                sequence: 1
            },
            MarkedRow {
                row: row(30),
                sequence: 7
            }
        ]
    );
    assert_eq!(
        session
            .sent_after(
                0,
                Version(21)..=Version(49),
                super::Direction::OldestFirst,
                9
            )
            .await?,
        [MarkedRow {
            row: row(30),
            sequence: 7
        }]
    );
    assert_eq!(session.prune(Version(99), 8, 10).await?, 1);
    assert_eq!(
        session
            .existing_rows(&[10, 20, 30, 50].map(Version))
            .await?,
        [10, 20, 50].map(Version)
    );

    // A log that lacks a row which was committed has gone back.
    store.rewind_detector().reset();
    let epoch = session.load_unlocked(&[]).await?.epoch;
    assert_ne!(epoch, WENT_BACK);
    store.rewind_detector().note_committed(Version(60));
    assert_eq!(
        session
            .begin()
            .await?
            .load(&[], &[], IfLocked::Wait)
            .await?
            .epoch,
        WENT_BACK
    );
    store.rewind_detector().reset();
    assert_eq!(session.load_unlocked(&[]).await?.epoch, epoch);
    Ok(())
}

/// What a back end must do if its transactions run side by side.
pub(crate) async fn overlapping_suite(store: Arc<dyn Store>) {
    // A turn checks the keys that it read as absent.
    let mut session = store.session().await.unwrap();
    let mut tx = session.begin().await.unwrap();
    assert!(
        tx.load(&[Key::of(b"absent")], &[], IfLocked::Wait)
            .await
            .unwrap()
            .records
            .is_empty()
    );
    commit(
        &*store,
        Changes {
            inserts: vec![record(b"absent", 3, None)],
            ..Changes::default()
        },
    )
    .await
    .unwrap();
    assert!(matches!(
        tx.write(Changes {
            absent: vec![Key::of(b"absent")],
            ..Changes::default()
        })
        .await,
        Err(StoreError::Conflict(_))
    ));
    drop(tx);

    // A reserved key is locked like any other, and whoever waited for it finds what was written there.
    let wanted = [Key::of(b"reserved")];
    let mut tx = session.begin().await.unwrap();
    assert_eq!(
        tx.load(&wanted, &wanted, IfLocked::Wait)
            .await
            .unwrap()
            .reserved,
        wanted
    );
    let waiter = async {
        store
            .session()
            .await?
            .begin()
            .await?
            .load(&wanted, &wanted, IfLocked::Wait)
            .await
    };
    let writer = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        tx.write(Changes {
            updates: vec![record(b"reserved", 4, None)],
            ..Changes::default()
        })
        .await?;
        tx.commit().await
    };
    let (found, ()) = tokio::try_join!(waiter, writer).unwrap();
    assert_eq!(
        (found.records, found.reserved),
        (vec![record(b"reserved", 4, None)], vec![])
    );

    // A load that must not wait fails only while another transaction has one of its records.
    let keys = [Key::of(b"reserved"), Key::of(b"unseen")];
    let load_if_free = async || {
        store
            .session()
            .await?
            .begin()
            .await?
            .load(&keys, &keys, IfLocked::Fail)
            .await
    };
    let mut tx = session.begin().await.unwrap();
    tx.load(&wanted, &[], IfLocked::Wait).await.unwrap();
    assert!(
        matches!(load_if_free().await, Err(StoreError::Conflict(why)) if why.to_string().contains("is locked"))
    );
    tx.commit().await.unwrap();
    let found = load_if_free().await.unwrap();
    assert_eq!((found.records.len(), &found.reserved[..]), (1, &keys[1..]));
}

async fn open_sqlite(folder: &std::path::Path) -> Result<Arc<dyn Store>, crate::Error> {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(folder.join("store.db"));
    Ok(Arc::new(SqliteStore::open(sqlite::pool(options)).await?))
}

async fn open_postgres(url: String) -> Result<Arc<dyn Store>, crate::Error> {
    let schema = "a \"quoted\" schema";
    let pool = postgres::pool(&url, schema, 16)?;
    Ok(Arc::new(
        PostgresStore::open(pool, schema, Some(&url)).await?,
    ))
}

#[tokio::test]
async fn on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    suite(open_sqlite(folder.path()).await.unwrap())
        .await
        .unwrap();

    let pool = sqlx::SqlitePool::connect(&format!("sqlite:{}/store.db", folder.path().display()))
        .await
        .unwrap();
    sqlx::query("INSERT INTO pavane_format VALUES (99)")
        .execute(&pool)
        .await
        .unwrap();
    assert!(
        open_sqlite(folder.path())
            .await
            .err()
            .unwrap()
            .to_string()
            .contains("has format 99")
    );
}

#[tokio::test]
async fn on_postgres() {
    let server = pavane_dev::Postgres::start().unwrap();
    // Replicas that start together do not race on the migration.
    let mut stores =
        futures_util::future::try_join_all((0..6).map(|_| open_postgres(server.url())))
            .await
            .unwrap();
    let store = stores.remove(0);
    suite(store.clone()).await.unwrap();

    overlapping_suite(store.clone()).await;
    let mut session = store.session().await.unwrap();

    // A begin that is cancelled at any point leaves the connection outside any transaction.
    for (polls, id) in (0..6).zip(100..) {
        let mut begin = session.begin();
        for _ in 0..polls {
            if (&mut begin).now_or_never().is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        drop(begin);
        let mut tx = session.begin().await.unwrap();
        tx.write(Changes {
            rows: vec![row(id)],
            ..Changes::default()
        })
        .await
        .unwrap();
        tx.commit().await.unwrap();
        assert_eq!(
            store
                .session()
                .await
                .unwrap()
                .rows(&[Version(id)])
                .await
                .unwrap(),
            [row(id)]
        );
    }

    // Exported migrations make tables that a user with no right to any DDL can use.
    let grants = "CREATE USER app; GRANT USAGE ON SCHEMA suite TO app; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA suite TO app";
    server
        .sql(&(postgres::migration_sql("suite", 0).unwrap() + grants))
        .unwrap();
    let pool = sqlx::PgPool::connect(&server.url().replace("pavane@", "app@"))
        .await
        .unwrap();
    suite(Arc::new(
        PostgresStore::open(pool.clone(), "suite", None)
            .await
            .unwrap(),
    ))
    .await
    .unwrap();
    server
        .sql("INSERT INTO suite.pavane_format VALUES (99)")
        .unwrap();
    assert!(
        PostgresStore::open(pool, "suite", None)
            .await
            .err()
            .unwrap()
            .to_string()
            .contains("has format 99")
    );
}
