//! Entities, from outside any saga.

use pavane::sqlx::sqlite::SqliteConnectOptions;
use pavane::sqlx::{self, SqlitePool};
use pavane::{Error, Version, partner};

use crate::fixtures::*;

fn add(count: &mut One<Count>, cx: &mut Context) -> Result<i64> {
    count.or_default().0 += 1;
    cx.emit(&Ping::default());
    Ok(count.or_default().0)
}

struct Mailbox;

#[pavane::handlers]
impl Mailbox {
    #[on]
    fn receive(&self, _: &Order, #[key] count: &mut One<Count>) {
        count.or_default().0 += 1;
    }

    #[on]
    fn transfer(
        &self,
        paid: &Paid,
        #[key("a")] from: &mut One<Count>,
        #[key(&paid.0)] to: &mut One<Count>,
    ) {
        from.or_default().0 -= 1;
        to.or_default().0 += 1;
    }
}

async fn mailbox() -> (Harness, Service) {
    let test = Harness::new();
    let service = test
        .service("mailbox", |service| service.handle(Mailbox))
        .await;
    (test, service)
}

#[tokio::test]
async fn a_repeated_request_gets_the_first_answer_again() -> Result<()> {
    let (test, service) = mailbox().await;
    let mut answers = Vec::new();
    for request in ["r1", "r2", "r1"] {
        let updated = service.update("c", add).request(request).await?;
        answers.push((updated.answer, updated.is_repeat));
    }
    test.quiet().await;
    assert_eq!(answers, vec![(1, false), (2, false), (1, true)]);
    assert_eq!(test.events::<Ping>().len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_write_with_a_stale_or_missing_version_is_refused_and_versions_never_repeat() -> Result<()>
{
    let (test, service) = mailbox().await;
    let first = service.update("c", add).expecting(None).await?.version;
    assert_eq!(
        service.update("c", add).expecting(None).await.err(),
        Some(Error::Blind)
    );

    let second = service.update("c", add).expecting(first).await?.version;
    assert_eq!(
        service.update("c", add).expecting(first).await.err(),
        Some(Error::Stale { current: second })
    );

    let delete = |count: &mut One<Count>, _: &mut Context| {
        count.delete();
        Ok(())
    };
    service.update("c", delete).await?;
    let third = service.update("c", add).await?.version;
    test.quiet().await;
    let emitted: Vec<Option<Version>> = test
        .history()
        .into_iter()
        .filter_map(|event| event.emitter)
        .map(|emitter| Some(emitter.version))
        .collect();
    assert!(first < second);
    assert!(second < third);
    assert_eq!(emitted, [first, second, third]);
    Ok(())
}

#[tokio::test]
async fn a_message_reaches_the_key_that_it_is_addressed_to() -> Result<()> {
    let (test, service) = mailbox().await;
    service.send("a \0 €.*>", &Order::default()).await?;
    test.quiet().await;
    assert_eq!(count(&service, "a \0 €.*>").await, 1);
    Ok(())
}

#[tokio::test]
async fn two_parameters_for_one_entity_park_instead_of_losing_a_write() -> Result<()> {
    let (test, service) = mailbox().await;
    service.emit(&Paid("a".into())).await?;
    test.quiet().await;
    assert_eq!(count(&service, "a").await, 0);

    let parked = service.parked(1).await?;
    assert!(parked[0].error.contains("take both in one `Many`"));
    Ok(())
}

#[tokio::test]
async fn partners_are_listed_by_their_own_entity_alone() -> Result<()> {
    let (_test, service) = mailbox().await;
    for (key, other) in [
        ("tea", "pot"),
        ("tea", "cup"),
        ("teap", "ot"),
        (&"k".repeat(256), &"p".repeat(256)),
    ] {
        service.update(&partner(key, other), add).await?;
    }

    let partners = service.partners::<Count>("tea", None, 9).await?;
    let keys: Vec<_> = partners.into_iter().map(|partner| partner.key).collect();
    assert_eq!(keys, ["cup", "pot"]);
    Ok(())
}

/// A service whose SQLite store a test can reach into.
struct OpenStore {
    test: Harness,
    service: Service,
    pool: SqlitePool,
    _folder: tempfile::TempDir,
}

impl OpenStore {
    /// Starts the service, and sets the count "c" to 1250.
    async fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let options = SqliteConnectOptions::new()
            .filename(folder.path().join("store.db"))
            .create_if_missing(true);
        let pool = SqlitePool::connect_with(options.pragma("fullfsync", "on")).await?;
        let test = Harness::with_databases();
        let for_service = pool.clone();
        let service = test
            .service("mailbox", move |service| {
                service.pool(for_service.clone()).handle(Mailbox)
            })
            .await;
        let create = |count: &mut One<Count>, _: &mut Context| {
            count.set(Count(1250));
            Ok(())
        };
        service.update("c", create).await?;
        Ok(Self {
            test,
            service,
            pool,
            _folder: folder,
        })
    }

    /// Changes the stored bytes of that count, which begin with its version and the text `1250`.
    async fn edit(&self, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let select = "SELECT key, value FROM pavane_record
            WHERE substr(value, 1, 8) = x'0100000031323530'";
        let (key, mut value): (Vec<u8>, Vec<u8>) =
            sqlx::query_as(select).fetch_one(&self.pool).await?;
        change(&mut value);
        sqlx::query("UPDATE pavane_record SET value = ? WHERE key = ?")
            .bind(value)
            .bind(key)
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_flipped_digit_is_noticed_by_every_reader_until_it_is_repaired() -> Result<()> {
    let store = OpenStore::new().await?;
    let service = &store.service;
    let repair = || service.repair("c", |count| count.set(Count(1250)));
    assert!(matches!(repair().await, Err(Error::Conflict(_))));

    store.edit(|value| value[4] = b'9').await?;
    let is_damaged =
        |error| matches!(error, Some(Error::Damaged(text)) if text.contains(r#"`count` "c""#));
    assert!(is_damaged(service.get::<Count>("c").await.err()));
    assert!(is_damaged(service.list::<Count>(None, 9).await.err()));
    assert!(is_damaged(service.update("c", add).await.err()));

    service.send("c", &Order::default()).await?;
    store.test.quiet().await;
    let parked = service.parked(1).await?;
    assert!(parked[0].error.contains("`Service::repair`"));

    repair().await?;
    assert_eq!(count(service, "c").await, 1250);
    Ok(())
}

#[tokio::test]
async fn an_unchanged_entity_is_not_written_even_if_it_has_no_checksum_yet() -> Result<()> {
    let store = OpenStore::new().await?;
    let version = store
        .service
        .get::<Count>("c")
        .await?
        .map(|count| count.version);
    let touch = || {
        store
            .service
            .update("c", |count: &mut One<Count>, _| Ok(count.or_default().0))
    };
    assert_eq!(touch().await?.version, version);

    store.edit(|value| value.truncate(8)).await?;
    let touched = touch().await?;
    assert_eq!(touched.answer, 1250);
    assert_eq!(touched.version, version);
    Ok(())
}
