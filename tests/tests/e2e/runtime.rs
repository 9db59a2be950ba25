//! Services in the test's own process, on real servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use async_nats::jetstream;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};
use pavane::{Config, Error, Foreign, Identity, Pool, ReadFrom};
use pavane_tests::system::System;
use pavane_tests::{eventually, with_consent};

#[derive(Event, Serialize, Deserialize)]
#[event("ping")]
struct Ping {
    text: String,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("count")]
struct Count(u32);

fn ping(text: &str) -> Ping {
    Ping { text: text.into() }
}

struct Counter;

#[pavane::handlers]
impl Counter {
    #[on]
    fn count(&self, ping: &Ping, #[key("all")] all: &mut One<Count>, cx: &mut Context) {
        all.or_default().0 += 1;
        if ping.text == "forward" {
            cx.publish("theirs.out", &all.or_default().0);
        }
    }
}

async fn counted(service: &Service, expected: u32) {
    let count = async || {
        service
            .get::<Count>("all")
            .await
            .ok()?
            .map(|count| count.value.0)
            .filter(|&count| count >= expected)
    };
    assert_eq!(eventually("all are counted", count).await, expected);
}

async fn counter(config: Config) -> Result<Service, Error> {
    Service::builder("counter", config)
        .handle(Counter)
        .spawn()
        .await
}

async fn jetstream(system: &System) -> jetstream::Context {
    jetstream::new(async_nats::connect(system.nats_url()).await.unwrap())
}

#[tokio::test]
async fn a_message_that_cannot_be_read_is_parked_with_its_bytes_and_the_rest_flow_on() -> Result<()>
{
    let system = System::new(1, false);
    let service = counter(system.config()).await?;
    jetstream(&system)
        .await
        .publish("pavane.event.ping", vec![0xff, 0].into())
        .await?
        .await?;
    service.emit(&ping("fine")).await?;
    counted(&service, 1).await;
    let parked = service.parked(9).await?;
    assert_eq!(
        (parked.len(), &parked[0].events[0].body.0[..]),
        (1, &[0xff, 0][..])
    );
    Ok(service.stop().await?)
}

#[tokio::test]
async fn an_event_that_the_server_refuses_after_its_commit_is_parked() -> Result<()> {
    let system = System::new(1, false);
    let (service, jetstream) = (counter(system.config()).await?, jetstream(&system).await);
    let config = jetstream
        .get_stream("pavane-events")
        .await?
        .cached_info()
        .config
        .clone();
    jetstream
        .update_stream(jetstream::stream::Config {
            max_message_size: 8000,
            ..config
        })
        .await?;
    service.emit(&ping(&"x".repeat(9000))).await?;
    service.emit(&ping("fine")).await?;
    counted(&service, 1).await;
    assert!(
        service.parked(9).await?[0]
            .error
            .contains("`ping` cannot be published")
    );
    Ok(service.stop().await?)
}

#[tokio::test]
async fn events_that_expired_unread_are_reported() -> Result<()> {
    let system = System::new(1, false);
    let (reader, source) = (
        counter(system.config()).await?,
        Service::builder("source", system.config()).spawn().await?,
    );
    source.emit(&ping("read")).await?;
    counted(&reader, 1).await;
    reader.stop().await?;
    source.emit(&ping("never read")).await?;
    source.stop().await?;
    jetstream(&system)
        .await
        .get_stream("pavane-events")
        .await?
        .purge()
        .await?;
    let reader = counter(system.config()).await?;
    assert!(
        eventually("it is reported", async || reader
            .parked(1)
            .await
            .ok()?
            .pop())
        .await
        .error
        .contains("left the stream before")
    );
    Ok(reader.stop().await?)
}

#[tokio::test]
async fn foreign_cloudevents_are_read_in_both_modes_and_plain_messages_published() -> Result<()> {
    let system = System::new(1, false);
    let jetstream = jetstream(&system).await;
    let mut theirs = jetstream
        .create_stream(jetstream::stream::Config {
            name: "THEIRS".into(),
            subjects: vec!["theirs.>".into()],
            ..Default::default()
        })
        .await?;
    let before = theirs.cached_info().config.clone();
    let headers = [("Ce-Id", "1"), ("ce-source", "/them"), ("CE-TYPE", "ping")]
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    jetstream
        .publish_with_headers(
            "theirs.in",
            headers.into_iter().collect(),
            r#"{"text":"binary"}"#.into(),
        )
        .await?
        .await?;
    for (id, kind) in [(1, "ping"), (2, "other"), (3, "ping")] {
        let event = format!(
            r#"{{"specversion":"1.0","id":"{id}","source":"/them","type":"{kind}","data":{{"text":"forward"}}}}"#
        );
        jetstream.publish("theirs.in", event.into()).await?.await?;
    }
    let foreign = Foreign::new::<Ping>(
        "THEIRS",
        "theirs.in",
        Identity::CloudEvent,
        ReadFrom::Beginning,
    )
    .only_type("ping");
    let service = Service::builder("counter", system.config())
        .handle(Counter)
        .consume(foreign)
        .spawn()
        .await?;
    assert_eq!(
        eventually("it is published", async || theirs
            .get_last_raw_message_by_subject("theirs.out")
            .await
            .ok())
        .await
        .payload,
        "2"
    );
    assert_eq!(theirs.info().await?.config, before);
    Ok(service.stop().await?)
}

#[tokio::test]
async fn a_servers_lower_limits_on_consumers_are_kept_to() -> Result<()> {
    let mut system = System::new(1, false);
    let (file, data) = (
        system.folder().join("limits.conf"),
        system.folder().join("limited"),
    );
    let limits =
        "jetstream { store_dir: $NATS_DATA, limits { max_ack_pending: 10, max_request_batch: 3 } }";
    std::fs::write(&file, limits)?;
    let server = pavane_dev::Nats::new(&data, pavane_dev::free_port()?);
    system.nats = vec![
        server
            .with(["-c".into(), file.display().to_string()])
            .started()?,
    ];
    let service = counter(system.config()).await?;
    for _ in 0..30 {
        service.emit(&ping("")).await?;
    }
    counted(&service, 30).await;
    // A reader's first pull is refused, and an empty pull is not the stream's end.
    let (mut reader, mut read) = (
        system
            .operator()
            .await
            .read(ReadFrom::Beginning, &["ping"])
            .await?,
        0,
    );
    while !reader.is_at_end() {
        read += reader.next().await?.len();
    }
    assert_eq!(read, 30);
    Ok(service.stop().await?)
}

#[tokio::test]
async fn two_subscriptions_that_would_share_a_consumer_are_refused() {
    let system = System::new(1, false);
    let read = |kind| {
        Foreign::new::<Ping>("THEIRS", "theirs.in", Identity::CloudEvent, ReadFrom::Now)
            .only_type(kind)
    };
    let service = Service::builder("counter", system.config())
        .handle(Counter)
        .consume(read("a"))
        .consume(read("b"));
    assert!(
        service
            .spawn()
            .await
            .unwrap_err()
            .to_string()
            .contains("`ping` is read from THEIRS twice")
    );
}

#[derive(Event, Serialize, Deserialize)]
#[event("slow")]
struct Slow;

#[derive(Default)]
struct Ledger {
    runs: AtomicU32,
    calls: AtomicU32,
}

#[pavane::handlers]
impl Ledger {
    #[on(replayable)]
    async fn book(&self, ping: &Ping, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("INSERT INTO pings VALUES ($1)")
            .bind(&ping.text)
            .execute(db)
            .await
            .map(drop)
    }

    #[on]
    async fn book_slowly(&self, _: &Slow, db: &mut PgConnection) -> sqlx::Result<()> {
        self.runs.fetch_add(1, Ordering::SeqCst);
        sqlx::query("INSERT INTO pings SELECT 'slow' FROM pg_sleep(25)")
            .execute(db)
            .await
            .map(drop)
    }

    #[on(name = "call")]
    async fn call(&self, _: &Ping) {
        self.calls.fetch_add(1, Ordering::SeqCst);
    }
}

async fn ledger(config: Config, ledger: &Arc<Ledger>) -> Result<Service, Error> {
    Service::builder("ledger", config)
        .set_up("CREATE TABLE IF NOT EXISTS pings (text text)")
        .handle_shared(ledger.clone())
        .spawn()
        .await
}

async fn booked(system: &System, expected: &str) {
    let texts = async || {
        system
            .postgres
            .as_ref()?
            .sql("SELECT string_agg(text, ',' ORDER BY text) FROM ledger.pings")
            .ok()
            .filter(|texts| texts == expected)
    };
    eventually(&format!("{expected} are booked"), texts).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_three_times_slower_than_the_ack_wait_runs_once_on_two_replicas() -> Result<()> {
    let (system, handlers) = (System::new(1, true), Arc::default());
    let (first, second) = tokio::try_join!(
        ledger(system.config(), &handlers),
        ledger(system.config(), &handlers)
    )?;
    for _ in 0..5 {
        tokio::try_join!(
            first.emit(&Slow).into_future(),
            second.emit(&Slow).into_future()
        )?;
    }
    booked(&system, &["slow"; 10].join(",")).await;
    let consumer = jetstream(&system)
        .await
        .get_stream("pavane-events")
        .await?
        .consumer_info("ledger")
        .await?;
    assert_eq!(
        (
            handlers.runs.load(Ordering::SeqCst),
            consumer.delivered.consumer_sequence
        ),
        (10, 10)
    );
    Ok(tokio::try_join!(first.stop(), second.stop()).map(drop)?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_that_commits_late_is_published() -> Result<()> {
    let system = System::new(1, true);
    let service = ledger(system.config(), &Arc::default()).await?;
    let Some(Pool::Postgres(pool)) = service.pool() else {
        unreachable!()
    };
    let mut late = pool.begin().await?;
    service.emit(&ping("a")).within(&mut late).await?;
    service.emit(&ping("b")).await?;
    booked(&system, "b").await;
    late.commit().await?;
    booked(&system, "a,b").await;
    Ok(service.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn replayable_sql_is_redone_finished_calls_are_not_and_the_rest_needs_a_person() -> Result<()>
{
    let (system, handlers) = (System::new(1, true), Arc::<Ledger>::default());
    let lose_store = async |service: Service| {
        service.stop().await.unwrap();
        system
            .postgres
            .as_ref()
            .unwrap()
            .sql("DROP SCHEMA ledger CASCADE")
            .unwrap();
    };
    let service = ledger(system.config(), &handlers).await?;
    service.emit(&ping("a")).await?;
    booked(&system, "a").await;
    lose_store(service).await;

    let service = with_consent(system.config(), async |config| {
        ledger(config, &handlers).await
    })
    .await?;
    let Some(Pool::Postgres(pool)) = service.pool() else {
        unreachable!()
    };
    let mut transaction = pool.begin().await?;
    service.emit(&ping("b")).within(&mut transaction).await?;
    transaction.commit().await?;
    booked(&system, "a,b").await;
    lose_store(service).await;
    assert_eq!(handlers.calls.load(Ordering::SeqCst), 2);

    let refusal = ledger(system.config(), &handlers)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains(
            "are not `replayable`, or this build lacks their SQL: a caller's transaction"
        ),
        "{refusal}"
    );
    let service = with_consent(system.config(), async |config| {
        ledger(config, &handlers).await
    })
    .await?;
    booked(&system, "a,b").await;
    Ok(service.stop().await?)
}

#[tokio::test]
async fn with_the_journal_off_an_outdated_store_is_still_refused() -> Result<()> {
    let system = System::new(1, false);
    let mut config = system.config();
    config.journal = false;
    let (store, backup) = (
        system.folder().join("counter"),
        system.folder().join("backup"),
    );
    for count in 1..=2 {
        let service = counter(config.clone()).await?;
        service.emit(&ping("")).await?;
        counted(&service, count).await;
        service.stop().await?;
        let Some(Pool::Sqlite(pool)) = service.pool() else {
            unreachable!()
        };
        pool.close().await;
        if count == 1 {
            pavane_tests::system::copy(&store, &backup)
        } else {
            pavane_tests::system::copy(&backup, &store)
        }
    }
    assert!(
        counter(config)
            .await
            .unwrap_err()
            .to_string()
            .contains("its journal is switched off")
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_stops_hands_over_without_waiting_for_its_lease() -> Result<()> {
    let system = System::new(1, true);
    let (first, second) = (
        counter(system.config()).await?,
        counter(system.config()).await?,
    );
    let leader = second.vitals().await?.leader;
    first.stop().await?;
    let vitals = second.vitals().await?;
    assert!(
        vitals.replicas.len() == 1 && vitals.leader != leader,
        "{vitals:?}"
    );
    second.emit(&ping("")).await?;
    counted(&second, 1).await;
    Ok(second.stop().await?)
}
