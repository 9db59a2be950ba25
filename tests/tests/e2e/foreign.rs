//! Each message of another team's stream counts once, through deploys and losses.

use std::time::Duration;

use async_nats::jetstream::{self, stream::RetentionPolicy};
use pavane::prelude::*;
use pavane::{Config, Error, Foreign, Identity, ReadFrom, ServiceBuilder};
use pavane_tests::eventually;
use pavane_tests::system::{System, copy};
use serde_json::json;

const CONSUMER: &str = "pavane-ledger-paid";

#[derive(Event, Serialize, Deserialize)]
#[event("paid")]
struct Paid {
    cents: u32,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("payments")]
struct Payments(Vec<u32>);

struct Books;

#[pavane::handlers]
impl Books {
    #[on]
    fn book(&self, paid: &Paid, #[key("booked")] payments: &mut One<Payments>) {
        payments.or_default().0.push(paid.cents);
    }
}

struct Receipts;

#[pavane::handlers]
impl Receipts {
    #[on(name = "receipt")]
    fn send(&self, paid: &Paid, #[key("receipted")] payments: &mut One<Payments>) {
        payments.or_default().0.push(paid.cents);
    }
}

/// The other team, with its stream.
struct Bank {
    jetstream: jetstream::Context,
    stream: jetstream::stream::Stream,
}

impl Bank {
    async fn open(system: &System) -> Result<Self> {
        Self::with_retention(system, RetentionPolicy::Limits).await
    }

    async fn with_retention(system: &System, retention: RetentionPolicy) -> Result<Self> {
        let jetstream = jetstream::new(async_nats::connect(system.nats_url()).await?);
        let subjects = vec!["bank.>".into()];
        let config = jetstream::stream::Config {
            name: "bank".into(),
            subjects,
            retention,
            ..Default::default()
        };
        Ok(Self {
            stream: jetstream.create_stream(config).await?,
            jetstream,
        })
    }

    async fn publish(&self, subject: &str, body: impl ToString) -> Result<()> {
        self.jetstream
            .publish(subject.to_owned(), body.to_string().into())
            .await?
            .await?;
        Ok(())
    }

    async fn pay(&self, amounts: impl IntoIterator<Item = u32>) -> Result<()> {
        for cents in amounts {
            self.publish("bank.paid", json!({ "cents": cents, "id": cents }))
                .await?;
        }
        Ok(())
    }

    async fn await_acknowledgements(&self) {
        eventually("all is acknowledged", async || {
            let consumer = self.stream.consumer_info(CONSUMER).await.ok()?;
            (consumer.num_pending == 0 && consumer.num_ack_pending == 0).then_some(())
        })
        .await
    }
}

fn payments(subject: &str, identity: Identity) -> Foreign {
    Foreign::new::<Paid>("bank", subject, identity, ReadFrom::Beginning)
}

fn ledger_of(config: Config, foreign: Foreign) -> ServiceBuilder {
    Service::builder("ledger", config)
        .handle(Books)
        .consume(foreign)
}

fn ledger(config: Config) -> ServiceBuilder {
    ledger_of(config, payments("bank.paid", Identity::Position))
}

/// Starts the ledger on a store that was lost or put back on purpose, with each code that it asks for.
async fn resumed_ledger(mut config: Config) -> Result<Service, Error> {
    loop {
        let error = match ledger(config.clone()).spawn().await {
            Ok(service) => return Ok(service),
            Err(error) => error,
        };
        let text = error.to_string();
        let code = text
            .split_once("PAVANE_RESUME=")
            .and_then(|(_, rest)| rest.split_whitespace().next());
        if code.is_none() || code == config.resume.as_deref() {
            return Err(error);
        }
        config.resume = code.map(String::from);
    }
}

async fn await_audit(system: &System) {
    crate::streams::await_audit(system, "bank", CONSUMER).await;
}

/// Waits until the entity holds as many payments as are expected, which are in order.
async fn assert_holds(ledger: &Service, key: &str, expected: impl IntoIterator<Item = u32>) {
    let expected = Vec::from_iter(expected);
    let mut found = eventually(&format!("{expected:?} are {key}"), async || {
        let found = ledger.get::<Payments>(key).await.ok()??.value.0;
        (found.len() >= expected.len()).then_some(found)
    })
    .await;
    found.sort();
    assert_eq!(found, expected);
}

fn cloud_event(id: &str, kind: &str, cents: u32) -> serde_json::Value {
    json!({ "specversion": "1.0", "id": id, "source": "/bank", "type": kind, "data": { "cents": cents } })
}

#[tokio::test(flavor = "multi_thread")]
async fn each_cloudevent_with_an_empty_id_is_parked() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    for (id, cents) in [("", 1), ("", 2), (" ", 3), ("sound", 4)] {
        bank.publish("bank.paid", cloud_event(id, "paid", cents))
            .await?;
    }
    let ledger = ledger_of(system.config(), payments("bank.paid", Identity::CloudEvent))
        .spawn()
        .await?;
    bank.await_acknowledgements().await;
    assert_holds(&ledger, "booked", [4]).await;
    let parked = ledger.parked(9).await?;
    assert_eq!(
        parked
            .iter()
            .filter(|parked| parked.error.contains("`id` is empty"))
            .count(),
        3
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn tombstones_can_be_passed_over_and_other_unreadable_messages_are_still_parked() -> Result<()>
{
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    for body in ["", "{", ""] {
        bank.publish("bank.paid", body).await?;
    }
    bank.pay([4]).await?;
    let ledger = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")).skip_empty(),
    )
    .spawn()
    .await?;
    bank.await_acknowledgements().await;
    assert_holds(&ledger, "booked", [4]).await;
    let parked = ledger.parked(9).await?;
    assert!(
        parked.len() == 1 && parked[0].error.contains("message 2 "),
        "{parked:?}"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cloudevent_continues_its_trace_in_either_mode() -> Result<()> {
    #[derive(Default, Entity, Serialize, Deserialize)]
    #[entity("trace")]
    struct Headers(String);

    struct Tracer;

    #[pavane::handlers]
    impl Tracer {
        #[on]
        fn note(
            &self,
            paid: &Paid,
            call: &Call,
            #[key(paid.cents.to_string())] headers: &mut One<Headers>,
        ) {
            headers.set(Headers(
                Vec::from_iter(call.trace_headers().map(|(_, value)| value)).join(" "),
            ));
        }
    }

    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let parent = format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16));
    let attributes = "ce-id: 1\r\nce-source: bank\r\nce-type: paid\r\nce-tracestate: k=v\r\n";
    system.nats[0].publish_raw(
        "bank.paid",
        &format!("{attributes}ce-traceparent: {parent}\r\n"),
        r#"{"cents":1}"#,
    )?;
    let mut structured = cloud_event("2", "paid", 2);
    structured["traceparent"] = parent.as_str().into();
    structured["tracestate"] = "k=v".into();
    bank.publish("bank.paid", structured).await?;

    let service = Service::builder("tracer", system.config()).handle(Tracer);
    let service = service
        .consume(payments("bank.paid", Identity::CloudEvent))
        .spawn()
        .await?;
    for key in ["1", "2"] {
        let headers = eventually("it is handled", async || {
            service.get::<Headers>(key).await.ok()?
        })
        .await;
        assert_eq!(headers.value.0, format!("{parent} k=v"));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn ids_that_are_long_numbers_are_told_apart() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    for cents in [0, 1, 2, 1] {
        bank.publish(
            "bank.paid",
            format!(r#"{{"id": 2027010400000000000000{cents}, "cents": {cents}}}"#),
        )
        .await?;
    }
    let ledger = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")),
    )
    .spawn()
    .await?;
    bank.await_acknowledgements().await;
    assert_holds(&ledger, "booked", [0, 1, 2]).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_handler_gets_every_message_from_its_first_deploy_while_old_replicas_run()
-> Result<()> {
    let system = System::new(1, true);
    let bank = Bank::open(&system).await?;
    let old = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    bank.await_acknowledgements().await;

    let new = ledger(system.config()).handle(Receipts).spawn().await?;
    for cents in 5..60 {
        bank.pay([cents]).await?;
        // Spread out, they go to both replicas.
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
    old.stop().await?;
    assert_holds(&new, "booked", 0..60).await;
    assert_holds(&new, "receipted", 5..60).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_identity_counts_nothing_twice() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let old = ledger(system.config()).spawn().await?;
    await_audit(&system).await;
    bank.pay(0..5).await?;
    bank.await_acknowledgements().await;
    old.stop().await?;

    let new = ledger_of(
        system.config(),
        payments("bank.paid", Identity::Field("/id")),
    )
    .spawn()
    .await?;
    bank.pay(5..10).await?;
    await_audit(&system).await;
    assert_holds(&new, "booked", 0..10).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_subject_replaces_the_old_one() -> Result<()> {
    let changes: [(&str, &str, &[u32]); 3] = [
        ("bank.>", "bank.eu.paid", &[3]),
        ("bank.eu.refunded", "bank.eu.paid", &[3]),
        ("bank.*.paid", "bank.eu.*", &[2, 3]),
    ];
    for (old, new, expected) in changes {
        let system = System::new(1, false);
        let bank = Bank::open(&system).await?;
        let spawn =
            |subject| ledger_of(system.config(), payments(subject, Identity::Position)).spawn();
        spawn(old).await?.stop().await?;
        let ledger = spawn(new).await?;
        for (subject, cents) in [
            ("bank.us.paid", 1),
            ("bank.eu.refunded", 2),
            ("bank.eu.paid", 3),
        ] {
            bank.publish(subject, json!({ "cents": cents })).await?;
        }
        bank.await_acknowledgements().await;
        assert_holds(&ledger, "booked", expected.iter().copied()).await;
        assert_eq!(
            bank.stream
                .consumer_info(CONSUMER)
                .await?
                .config
                .filter_subjects,
            [new]
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_consumer_goes_on_from_where_the_store_had_got_to() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    await_audit(&system).await;
    first.stop().await?;
    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(5..10).await?;

    // A consumer that started over would give the new handler all of history.
    let second = ledger(system.config()).handle(Receipts).spawn().await?;
    assert_holds(&second, "booked", 0..10).await;
    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(10..15).await?;
    assert_holds(&second, "booked", 0..15).await;
    assert_holds(&second, "receipted", 5..15).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_made_again_is_read_from_its_new_beginning() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    bank.pay(0..5).await?;
    await_audit(&system).await;
    first.stop().await?;
    bank.jetstream.delete_stream("bank").await?;
    Bank::open(&system).await?.pay(5..15).await?;
    assert_holds(&ledger(system.config()).spawn().await?, "booked", 0..15).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_made_after_the_start_is_read_whole() -> Result<()> {
    let system = System::new(1, false);
    let ledger = ledger(system.config()).spawn().await?;
    Bank::open(&system).await?.pay(0..5).await?;
    assert_holds(&ledger, "booked", 0..5).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_leave_the_stream_unread_are_reported() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let first = ledger(system.config()).spawn().await?;
    await_audit(&system).await;
    first.stop().await?;
    bank.pay(0..5).await?;
    bank.stream.purge().await?;

    let second = ledger(system.config()).spawn().await?;
    let notice = eventually("a notice is parked", async || {
        second.parked(1).await.ok()?.pop()
    })
    .await
    .error;
    assert!(
        notice.contains("messages 1 to 5 left the stream of `foreign:bank:paid`"),
        "{notice}"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_that_has_no_journal_reads_again_what_it_lacks() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    let mut config = system.config();
    config.journal = false;
    let store = system.folder().join("ledger");
    let backup = system.folder().join("backup");
    for (amounts, from, to) in [(0..5, &store, &backup), (5..10, &backup, &store)] {
        let running = ledger(config.clone()).spawn().await?;
        bank.pay(amounts).await?;
        bank.await_acknowledgements().await;
        running.stop().await?;
        drop(running);
        copy(from, to);
    }
    assert_holds(&resumed_ledger(config).await?, "booked", 0..10).await;
    Ok(())
}

#[test]
fn commits_that_never_reached_the_journal_are_made_again_in_a_rebuilt_store() -> Result<()> {
    let system = System::new(1, false);
    let test = tokio::runtime::Runtime::new()?;
    let bank = test.block_on(Bank::open(&system))?;
    let limit_journal = async |max_messages: i64| -> Result<()> {
        let mut config = bank
            .jetstream
            .get_stream("pavane-journal-ledger")
            .await?
            .cached_info()
            .config
            .clone();
        config.max_messages = max_messages;
        config.discard = jetstream::stream::DiscardPolicy::New;
        bank.jetstream.update_stream(config).await?;
        Ok(())
    };

    let machine = tokio::runtime::Runtime::new()?;
    let doomed = machine.block_on(ledger(system.config()).spawn())?;
    test.block_on(async {
        bank.pay(0..5).await?;
        await_audit(&system).await;
        let journal = bank.jetstream.get_stream("pavane-journal-ledger").await?;
        limit_journal(journal.cached_info().state.messages.try_into()?).await?;
        bank.pay(5..50).await?;
        assert_holds(&doomed, "booked", 0..50).await;
        Result::<()>::Ok(())
    })?;
    machine.shutdown_timeout(Duration::from_secs(5));
    test.block_on(async move { drop(doomed) });

    test.block_on(async {
        limit_journal(-1).await?;
        let mut config = system.config();
        config.data = system.folder().join("new-machine");
        assert_holds(&resumed_ledger(config).await?, "booked", 0..50).await;
        Ok(())
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_work_queue_is_refused_if_it_would_lose_messages_or_give_none() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    bank.publish("bank.paid", cloud_event("1", "refunded", 1))
        .await?;
    let of_one_type = payments("bank.paid", Identity::CloudEvent).only_type("paid");
    let from_now = Foreign::new::<Paid>("bank", "bank.paid", Identity::CloudEvent, ReadFrom::Now);
    for (foreign, cause) in [
        (of_one_type, "`only_type` would delete"),
        (from_now, "only with `ReadFrom::Beginning`"),
    ] {
        let refusal = ledger_of(system.config(), foreign)
            .spawn()
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(bank.stream.get_info().await?.state.messages, 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsuitable_work_queue_that_is_made_after_the_start_stops_the_service() -> Result<()> {
    let system = System::new(1, false);
    let from_now = Foreign::new::<Paid>("bank", "bank.paid", Identity::Position, ReadFrom::Now);
    let ledger = ledger_of(system.config(), from_now).spawn().await?;
    Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    let refusal = tokio::time::timeout(Duration::from_secs(60), ledger.stopped())
        .await?
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("is a work queue"), "{refusal}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_work_queue_is_read_whole_even_if_its_consumer_is_deleted() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::with_retention(&system, RetentionPolicy::WorkQueue).await?;
    bank.pay(0..5).await?;
    let ledger = ledger(system.config()).spawn().await?;
    bank.await_acknowledgements().await;
    bank.stream.delete_consumer(CONSUMER).await?;
    bank.pay(5..10).await?;
    assert_holds(&ledger, "booked", 0..10).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_with_headers_that_the_client_cannot_parse_are_handled() -> Result<()> {
    let system = System::new(1, false);
    let bank = Bank::open(&system).await?;
    for cents in [0, 10, 20] {
        let body = json!({ "cents": cents }).to_string();
        system.nats[0]
            .publish_raw("bank.paid", "Till Number: 4\r\n", &body)
            .unwrap();
        bank.pay(cents + 1..cents + 10).await?;
    }
    let ledger = ledger(system.config()).spawn().await?;
    assert_holds(&ledger, "booked", 0..30).await;
    bank.await_acknowledgements().await;
    Ok(())
}
