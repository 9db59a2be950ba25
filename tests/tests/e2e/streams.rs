//! The event stream is purged, damaged, limited or behind, and no event is missed without a notice.

use std::io::Write;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::stream::{Config as StreamConfig, DiscardPolicy};
use async_nats::jetstream::{self, consumer};
use futures_util::StreamExt;
use futures_util::future::join_all;
use pavane::prelude::*;
use pavane::sqlx::{self, Connection, PgConnection};
use pavane::{Config, Error, ReadFrom, Status};
use pavane_dev::{Nats, free_port};
use pavane_tests::eventually;
use pavane_tests::system::System;

const EVENTS: &str = "pavane-events";
const SHORT_OUTBOX: Duration = Duration::from_secs(6);

#[derive(Event, Serialize, Deserialize)]
#[event("deposited")]
struct Deposited {
    note: String,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("notes")]
struct Notes(Vec<String>);

struct Ledger;

#[pavane::handlers]
impl Ledger {
    #[on]
    fn book(&self, deposited: &Deposited, #[key("all")] notes: &mut One<Notes>) {
        notes.or_default().0.push(deposited.note.clone());
    }
}

async fn ledger(config: Config) -> Result<Service, Error> {
    Service::builder("ledger", config)
        .handle(Ledger)
        .spawn()
        .await
}

async fn bank(config: Config) -> Result<Service, Error> {
    Service::builder("bank", config).spawn().await
}

/// Emits a deposit, and waits until the stream has it.
async fn deposit(system: &System, bank: &Service, note: &str) -> Result<()> {
    let mut reader = system
        .operator()
        .await
        .read(ReadFrom::Now, &["deposited"])
        .await?;
    bank.emit(&Deposited { note: note.into() }).await?;
    eventually("it is published", async || {
        reader.next().await.unwrap().pop()
    })
    .await;
    Ok(())
}

/// Waits for as many deposits as are expected, which are in alphabetical order.
async fn assert_booked(ledger: &Service, expected: &[&str]) {
    let mut notes = eventually(&format!("{expected:?} are booked"), async || {
        let notes = ledger.get::<Notes>("all").await.ok()??.value.0;
        (notes.len() >= expected.len()).then_some(notes)
    })
    .await;
    notes.sort();
    assert_eq!(notes, expected);
}

async fn stream(system: &System) -> jetstream::stream::Stream {
    eventually("the stream answers", async || {
        jetstream::new(async_nats::connect(system.nats_url()).await.ok()?)
            .get_stream(EVENTS)
            .await
            .ok()
    })
    .await
}

async fn change_stream(system: &System, change: impl FnOnce(&mut StreamConfig)) -> Result<()> {
    let mut config = stream(system).await.cached_info().config.clone();
    change(&mut config);
    jetstream::new(async_nats::connect(system.nats_url()).await?)
        .update_stream(config)
        .await?;
    Ok(())
}

pub(super) fn wipe_nats(system: &mut System) -> Result<()> {
    let nats = &mut system.nats[0];
    nats.kill();
    std::fs::remove_dir_all(nats.data())?;
    nats.restart().unwrap();
    Ok(())
}

/// Waits until a service's auditor has begun and finished a round.
///
/// Each round starts by asking how the service's consumer stands, and any client may listen to such questions.
pub(super) async fn await_audit(system: &System, stream: &str, consumer: &str) {
    let client = async_nats::connect(system.nats_url()).await.unwrap();
    let questions = client
        .subscribe(format!("$JS.API.CONSUMER.INFO.{stream}.{consumer}"))
        .await
        .unwrap();
    // The service's gauges ask too, far more seldom, so two of four in a row are the auditor's.
    let asked = tokio::time::timeout(Duration::from_secs(60), questions.take(4).count()).await;
    assert_eq!(
        asked.ok(),
        Some(4),
        "the auditor of {consumer} makes no rounds"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_are_purged_unread_are_put_back_each_time() -> Result<()> {
    let system = System::new(1, false);
    let bank = bank(system.config()).await?;
    let reader = ledger(system.config()).await?;
    deposit(&system, &bank, "read").await?;
    assert_booked(&reader, &["read"]).await;
    reader.stop().await?;
    deposit(&system, &bank, "unread").await?;

    // The server still remembers the ids of the originals, and the second time those of the copies too.
    let events = stream(&system).await;
    for _ in 0..2 {
        events.purge().await?;
        eventually("they are back", async || {
            events
                .get_last_raw_message_by_subject("*.*.deposited")
                .await
                .ok()
        })
        .await;
    }
    assert_booked(&ledger(system.config()).await?, &["read", "unread"]).await;
    Ok(())
}

/// Stops NATS, changes one bit of the stored message that holds `text`, and starts NATS again.
fn damage(system: &mut System, text: &str) -> Result<()> {
    let nats = &mut system.nats[0];
    nats.stop();
    let block = nats.data().join(format!("$G/streams/{EVENTS}/msgs/1.blk"));
    let mut bytes = std::fs::read(&block)?;
    let place = bytes
        .windows(text.len())
        .position(|window| window == text.as_bytes())
        .unwrap();
    bytes[place] ^= 1;
    std::fs::write(&block, bytes)?;
    nats.restart().unwrap();
    Ok(())
}

/// Books one deposit, stops the ledger, and makes three more. Returns the bank.
async fn make_unread_deposits(system: &System, config: &Config) -> Result<Service> {
    let bank = bank(config.clone()).await?;
    let reader = ledger(config.clone()).await?;
    deposit(system, &bank, "a").await?;
    assert_booked(&reader, &["a"]).await;
    await_audit(system, EVENTS, "ledger").await;
    reader.stop().await?;
    for note in ["b", "c, which is hit", "d"] {
        deposit(system, &bank, note).await?;
    }
    await_audit(system, EVENTS, "bank").await;
    Ok(bank)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unread_event_that_is_damaged_on_disk_is_put_back() -> Result<()> {
    let mut system = System::new(1, false);
    let _bank = make_unread_deposits(&system, &system.config()).await?;
    damage(&mut system, "which is hit")?;
    let reader = ledger(system.config()).await?;
    assert_booked(&reader, &["a", "b", "c, which is hit", "d"]).await;
    assert!(reader.parked(1).await?.is_empty());
    Ok(())
}

fn with_short_outbox(system: &System) -> Config {
    let mut config = system.config();
    config.outbox_retention = SHORT_OUTBOX;
    config
}

async fn first_notice(service: &Service) -> String {
    eventually("a notice is parked", async || {
        service.parked(1).await.ok()?.pop()
    })
    .await
    .error
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_event_that_is_older_than_the_outbox_is_reported() -> Result<()> {
    let mut system = System::new(1, false);
    let config = with_short_outbox(&system);
    make_unread_deposits(&system, &config).await?.stop().await?;
    damage(&mut system, "which is hit")?;
    tokio::time::sleep(SHORT_OUTBOX).await;
    let notice = first_notice(&ledger(config).await?).await;
    assert!(notice.contains("are damaged or deleted"), "{notice}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_was_down_for_longer_than_the_outbox_is_told_of_a_wipe() -> Result<()> {
    let mut system = System::new(1, false);
    let config = with_short_outbox(&system);
    let bank = make_unread_deposits(&system, &config).await?;
    tokio::time::sleep(SHORT_OUTBOX).await;
    wipe_nats(&mut system)?;
    let notice = first_notice(&ledger(config.clone()).await?).await;
    assert!(
        notice.contains("too old for their senders' outboxes"),
        "{notice}"
    );

    // The bank had kept up all along.
    deposit(&system, &bank, "e").await?;
    await_audit(&system, EVENTS, "bank").await;
    assert!(bank.parked(1).await?.is_empty());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_with_a_size_limit_is_refused_unless_it_discards_new_messages() -> Result<()> {
    let system = System::new(1, false);
    system.operator().await.prepare().await?;
    for (max_bytes, max_messages) in [(1 << 20, -1), (-1, 1000)] {
        change_stream(&system, |config| {
            config.max_bytes = max_bytes;
            config.max_messages = max_messages;
        })
        .await?;
        let refusal = ledger(system.config()).await.unwrap_err().to_string();
        assert!(refusal.contains("set its `discard` to `new`"), "{refusal}");
    }

    change_stream(&system, |config| config.discard = DiscardPolicy::New).await?;
    let reader = ledger(system.config()).await?;
    deposit(&system, &reader, "fits").await?;
    assert_booked(&reader, &["fits"]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_a_new_limit_evicts_are_not_put_back() -> Result<()> {
    let system = System::new(1, false);
    let bank = bank(system.config()).await?;
    for note in ["a", "b", "c", "d"] {
        deposit(&system, &bank, note).await?;
    }
    await_audit(&system, EVENTS, "bank").await;
    let last = system.operator().await.extent().await?.last;
    change_stream(&system, |config| config.max_messages = 2).await?;
    await_audit(&system, EVENTS, "bank").await;
    let extent = system.operator().await.extent().await?;
    assert_eq!((extent.first, extent.last), (last - 1, last));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_auditor_whose_position_has_gone_back_reads_on_from_the_stored_one() -> Result<()> {
    /// The entities, the inbox and the auditor's own records.
    const GOES_BACK: &str =
        "(get_byte(key, 0) IN (ascii('e'), ascii('i')) OR substring(key for 6) = 'laudit')";
    let system = System::new(1, true);
    let bank = bank(system.config()).await?;
    let reader = ledger(system.config()).await?;
    deposit(&system, &bank, "a").await?;
    assert_booked(&reader, &["a"]).await;
    await_audit(&system, EVENTS, "ledger").await;
    let mut database = PgConnection::connect(&system.config().database_url.unwrap()).await?;
    let back_up =
        format!("CREATE TABLE backup AS SELECT * FROM ledger.pavane_record WHERE {GOES_BACK}");
    sqlx::raw_sql(sqlx::AssertSqlSafe(back_up))
        .execute(&mut database)
        .await?;

    deposit(&system, &bank, "b").await?;
    assert_booked(&reader, &["a", "b"]).await;
    await_audit(&system, EVENTS, "ledger").await;
    let restore = format!(
        "LOCK ledger.pavane_record; DELETE FROM ledger.pavane_record WHERE {GOES_BACK}; \
         INSERT INTO ledger.pavane_record SELECT * FROM backup"
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(restore))
        .execute(&mut database)
        .await?;

    deposit(&system, &bank, "c").await?;
    assert_booked(&reader, &["a", "b", "c"]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_id_from_two_sources_is_two_events() -> Result<()> {
    let system = System::new(1, false);
    let reader = ledger(system.config()).await?;
    let jetstream = jetstream::new(async_nats::connect(system.nats_url()).await?);
    for source in ["east", "east", "west"] {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Nats-Msg-Id", format!("{source} 1001"));
        for (name, value) in [
            ("specversion", "1.0"),
            ("id", "1001"),
            ("source", source),
            ("type", "deposited"),
        ] {
            headers.insert(format!("ce-{name}"), value);
        }
        let body = serde_json::to_vec(&Deposited {
            note: source.into(),
        })?;
        jetstream
            .publish_with_headers("pavane.event.deposited", headers, body.into())
            .await?
            .await?;
    }
    assert_booked(&reader, &["east", "west"]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_starts_at_a_time_gets_only_later_events() -> Result<()> {
    let system = System::new(1, false);
    let bank = bank(system.config()).await?;
    deposit(&system, &bank, "early").await?;
    let time = SystemTime::now();
    deposit(&system, &bank, "late").await?;
    assert_eq!(
        deposits_from(&system, ReadFrom::Time(time)).await?,
        ["late"]
    );
    assert!(
        deposits_from(&system, ReadFrom::Time(SystemTime::now()))
            .await?
            .is_empty()
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_gets_past_headers_that_the_client_cannot_parse() -> Result<()> {
    let system = System::new(1, false);
    system.operator().await.prepare().await?;
    for (note, header) in [("a", "Till: 4"), ("b", "Till Number: 4"), ("c", "Till: 4")] {
        let body = serde_json::to_string(&Deposited { note: note.into() })?;
        system.nats[0]
            .publish_raw("pavane.event.deposited", &format!("{header}\r\n"), &body)
            .unwrap();
    }
    assert_eq!(
        deposits_from(&system, ReadFrom::Beginning).await?,
        ["a", "b", "c"]
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_on_subjects_that_the_client_cannot_parse_hold_nothing_up() -> Result<()> {
    let system = System::new(1, false);
    let operator = system.operator().await;
    operator.prepare().await?;
    let mut socket = std::net::TcpStream::connect(system.nats_url().trim_start_matches("nats://"))?;
    socket.write_all(b"CONNECT {\"headers\":true}\r\n")?;
    // One is not UTF-8, and the other has a no-break space. Their words match the filter for operators' orders.
    for source in [&b"K\xf6ln"[..], "New\u{a0}York".as_bytes()] {
        let rest = b".pavane.order.ledger 18 20\r\nNATS/1.0\r\na: b\r\n\r\n{}\r\n";
        socket.write_all(&[b"HPUB pavane.event.", source, rest].concat())?;
    }
    eventually("both are stored", async || {
        operator
            .extent()
            .await
            .ok()
            .filter(|extent| extent.messages == 2)
    })
    .await;

    let reader = ledger(system.config()).await?;
    reader
        .emit(&Deposited {
            note: "after".into(),
        })
        .await?;
    assert_booked(&reader, &["after"]).await;
    eventually("both are parked", async || {
        reader
            .parked(9)
            .await
            .ok()
            .filter(|parked| parked.len() == 2)
    })
    .await;
    Ok(())
}

async fn deposits_from(system: &System, from: ReadFrom) -> Result<Vec<String>> {
    let mut reader = system.operator().await.read(from, &["deposited"]).await?;
    let mut notes = Vec::new();
    while !reader.is_at_end() {
        for message in reader.next().await? {
            notes.push(serde_json::from_slice::<Deposited>(&message.body)?.note);
        }
    }
    Ok(notes)
}

/// Three nodes, which catch up as slowly as over a poor link.
fn slow_cluster(system: &System) -> Result<Vec<Nats>> {
    let ports = [(); 3].map(|()| free_port().unwrap());
    let routes = ports
        .map(|port| format!("\"nats://127.0.0.1:{port}\""))
        .join(", ");
    let mut nodes = Vec::new();
    for (number, port) in ports.into_iter().enumerate() {
        let file = system.folder().join(format!("slow-{number}.conf"));
        let settings = format!(
            "server_name: slow-{number}\n\
             jetstream {{ store_dir: $NATS_DATA, max_outstanding_catchup: 1KB }}\n\
             cluster {{ name: slow, listen: \"127.0.0.1:{port}\", routes: [{routes}] }}"
        );
        std::fs::write(&file, settings)?;
        let node = Nats::new(&file.with_extension(""), free_port().unwrap());
        nodes.push(
            node.with(["-c".into(), file.display().to_string()])
                .started()
                .unwrap(),
        );
    }
    Ok(nodes)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_reader_reaches_the_end_while_a_node_is_catching_up() -> Result<()> {
    let mut system = System::new(1, false);
    system.nats = slow_cluster(&system)?;
    eventually("the stream is made", async || {
        system.operator().await.prepare().await.ok()
    })
    .await;
    let mut lagging = system.nats.pop().unwrap();
    lagging.stop();
    let jetstream = jetstream::new(async_nats::connect(system.nats[0].url()).await?);
    let publish = async |name: &str, body: &'static str| {
        jetstream
            .publish(format!("pavane.event.{name}"), body.into())
            .await
    };
    eventually("two nodes go on", async || {
        publish("other", "").await.ok()?.await.ok()
    })
    .await;
    for _ in 0..30 {
        let mut acks = Vec::new();
        for _ in 0..1000 {
            acks.push(publish("other", "").await?);
        }
        for ack in acks {
            ack.await?;
        }
    }
    publish("deposited", r#"{"note":"last"}"#).await?.await?;

    lagging.restart().unwrap();
    // NATS puts each reader on a node of its own choosing, and may refuse one while the nodes meet.
    let mut finished = 0;
    eventually("twenty readers have finished", async || {
        for notes in join_all((0..5).map(|_| deposits_from(&system, ReadFrom::Beginning)))
            .await
            .into_iter()
            .flatten()
        {
            assert_eq!(notes, ["last"]);
            finished += 1;
        }
        (finished >= 20).then_some(())
    })
    .await;
    Ok(())
}

#[derive(Event, Serialize, Deserialize)]
#[event("loan.wanted")]
struct Wanted;

#[derive(Event, Serialize, Deserialize)]
#[event("loan.opened")]
struct Opened;

#[derive(Event, Serialize, Deserialize)]
#[event("loan.approved")]
struct Approved;

saga! {
    WithApproval(kind = "loan") {
        Open: Wanted => Opened;
        Approve: Opened => Approved;
    }
}

saga! {
    WithoutApproval(kind = "loan") {
        Open: Wanted => Opened;
    }
}

struct OldLoans;

#[pavane::handlers]
impl OldLoans {
    #[step(WithApproval::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened)
    }
}

struct NewLoans;

#[pavane::handlers]
impl NewLoans {
    #[step(WithoutApproval::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened)
    }
}

struct Approvals;

#[pavane::handlers]
impl Approvals {
    #[step(WithApproval::Approve, compensate = none)]
    fn approve(&self) -> Outcome<Approved> {
        Ok(Approved)
    }
}

async fn await_filter(system: &System, service: &str, subject: &str) {
    eventually(&format!("the consumer has {subject}"), async || {
        let consumer = stream(system).await.consumer_info(service).await.ok()?;
        consumer
            .config
            .filter_subjects
            .contains(&subject.into())
            .then_some(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saga_under_an_old_plan_settles_after_nats_has_lost_its_consumers() -> Result<()> {
    let mut system = System::new(1, false);
    let loans = Service::builder("loans", system.config())
        .handle(OldLoans)
        .spawn()
        .await?;
    loans.start::<WithApproval>("old", &Wanted).await?;
    loans.stop().await?;
    wipe_nats(&mut system)?;

    let loans = Service::builder("loans", system.config())
        .handle(NewLoans)
        .spawn()
        .await?;
    await_filter(&system, "loans", "pavane.event.loan.approved").await;
    let _approvals = Service::builder("approvals", system.config())
        .handle(Approvals)
        .spawn()
        .await?;
    eventually("it settles", async || {
        matches!(
            loans.status::<WithoutApproval>("old").await,
            Ok(Some(Status::Settled(_)))
        )
        .then_some(())
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_that_only_the_consumer_has_is_taken_into_the_store() -> Result<()> {
    let mut system = System::new(1, false);
    ledger(system.config()).await?.stop().await?;
    let events = stream(&system).await;
    let mut config: consumer::Config = events.consumer_info("ledger").await?.config;
    config.filter_subjects.push("pavane.event.retired".into());
    events.update_consumer(config).await?;

    let _reader = ledger(system.config()).await?;
    await_audit(&system, EVENTS, "ledger").await;
    wipe_nats(&mut system)?;
    await_filter(&system, "ledger", "pavane.event.retired").await;
    Ok(())
}
