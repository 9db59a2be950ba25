//! NATS refuses an event, a journal entry or a call, and the service either goes on or says why it
//! cannot.

use std::process::Command;
use std::time::Duration;

use async_nats::jetstream::stream::{Config as StreamConfig, DiscardPolicy};
use async_nats::jetstream::{self, Context};
use futures_util::StreamExt;
use pavane::prelude::*;
use pavane::protocol::{Action, OperatorCommand, Target};
use pavane::sqlx::{self, Connection, SqliteConnection};
use pavane::{Config, Error};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, spawn_with_resume_code};

use crate::bank::{self, Deposit, in_folder};
use crate::support::nats::{start_server, write_settings};
use crate::support::wait_until_published;

const EVENTS: &str = "pavane-events";
const JOURNAL: &str = "pavane-journal-bank";

#[derive(Event, Serialize, Deserialize)]
#[event("noted")]
struct Noted(String);

async fn stream_state(jetstream: &Context, stream: &str) -> jetstream::stream::State {
    jetstream
        .get_stream(stream)
        .await
        .unwrap()
        .cached_info()
        .state
        .clone()
}

async fn limit_stream(jetstream: &Context, stream: &str, max_bytes: i64) {
    let config = jetstream
        .get_stream(stream)
        .await
        .unwrap()
        .cached_info()
        .config
        .clone();
    jetstream
        .update_stream(StreamConfig {
            max_bytes,
            discard: DiscardPolicy::New,
            ..config
        })
        .await
        .unwrap();
}

async fn wait_for_deposits(service: &Service, total: i64) {
    let is_booked = async || bank::balance(service, "deposits").await == Some(total);
    wait_until(&format!("{total} is booked"), is_booked).await
}

/// Settings under which every client is one user, who may not `publish` or `subscribe` to this
/// subject.
fn denying(kind: &str, subject: &str) -> String {
    let permissions = format!("{{ {kind}: {{ deny: [{subject:?}] }} }}");
    format!(
        "authorization {{ users: [{{ user: app, password: app, permissions: {permissions} }}] }}\n\
         no_auth_user: app"
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denied_event_is_parked_by_name_and_goes_out_on_a_retry() -> Result<()> {
    let mut system = System::on_sqlite();
    system.nats = vec![start_server(
        &system,
        "strict",
        &denying("publish", "pavane.event.noted"),
    )];
    let service = bank::spawn(system.config()).await?;
    let emit_both = |_: &mut One<bank::Balance>, cx: &mut pavane::Context| {
        cx.emit(&Noted("in a batch".into()));
        cx.emit(&Deposit(1));
        Ok(())
    };
    service.update("any", emit_both).await?;
    service.emit(&Deposit(2)).await?;
    wait_for_deposits(&service, 3).await;

    let parked = service.parked(9).await?;
    assert_eq!(parked.len(), 1);
    let error = &parked[0].error;
    assert!(
        error.contains("may not publish to pavane.event.noted"),
        "{error}"
    );

    write_settings(&system, "strict", &denying("publish", "nothing"));
    let id = system.nats[0].process().unwrap().id();
    assert!(
        Command::new("kill")
            .args(["-HUP", &id.to_string()])
            .status()?
            .success()
    );

    let events = system.jetstream().await.get_stream(EVENTS).await?;
    let operator = system.operator().await;

    // A retry that comes before the server has reloaded is parked again.
    eventually("it is published", async || {
        for parked in service.parked(1).await.ok()? {
            let retry = OperatorCommand::new(
                "test",
                "it is allowed now",
                Action::Retry(Target::Job(parked.job)),
            );
            operator
                .send_commands(&[("bank".into(), retry)], Duration::from_secs(30))
                .await
                .ok()?;
        }
        events
            .get_last_raw_message_by_subject("pavane.event.noted")
            .await
            .ok()
    })
    .await;
    assert!(service.parked(1).await?.is_empty());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn while_the_stream_is_full_only_the_refused_event_is_sent_again() -> Result<()> {
    let system = System::on_sqlite();
    let service = bank::spawn(system.config()).await?;
    service.emit(&Deposit(1)).await?;
    wait_for_deposits(&service, 1).await;

    let jetstream = system.jetstream().await;
    limit_stream(
        &jetstream,
        EVENTS,
        stream_state(&jetstream, EVENTS).await.bytes as i64 + 5000,
    )
    .await;
    let client = async_nats::connect(system.nats_url()).await?;
    let mut sent = client.subscribe("pavane.>").await?;
    client.request("$JS.API.INFO", "".into()).await?;

    let emit_both = |_: &mut One<bank::Balance>, cx: &mut pavane::Context| {
        cx.emit(&Deposit(2));
        cx.emit(&Noted("too long".repeat(1000)));
        Ok(())
    };
    service.update("any", emit_both).await?;
    let mut subjects = Vec::new();
    let count = |subjects: &[String], wanted: &str| {
        subjects.iter().filter(|subject| *subject == wanted).count()
    };
    while count(&subjects, "pavane.event.noted") < 8 {
        subjects.push(
            tokio::time::timeout(Duration::from_secs(60), sent.next())
                .await?
                .unwrap()
                .subject
                .to_string(),
        );
    }
    assert_eq!(count(&subjects, "pavane.journal.bank"), 1, "{subjects:?}");

    // Once in the batch, and once to learn whether that copy was stored.
    assert_eq!(
        count(&subjects, "pavane.event.deposited"),
        2,
        "{subjects:?}"
    );

    limit_stream(&jetstream, EVENTS, -1).await;
    service.emit(&Deposit(4)).await?;
    wait_for_deposits(&service, 7).await;

    jetstream
        .get_stream(EVENTS)
        .await?
        .get_last_raw_message_by_subject("pavane.event.noted")
        .await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_unsent_row_stops_the_service_and_its_store_can_be_rebuilt() -> Result<()> {
    let system = System::on_sqlite();
    let service = bank::spawn(in_folder(&system, "damaged")).await?;
    service.emit(&Deposit(5)).await?;
    wait_for_deposits(&service, 5).await;

    bank::stop_and_close(service).await;
    let file = system.folder().join("damaged/bank/store.db");
    let mut store = SqliteConnection::connect(&format!("sqlite:{}", file.display())).await?;
    sqlx::query("INSERT INTO pavane_log SELECT max(id) + 1, 1 << 62, x'ffffffff' FROM pavane_log")
        .execute(&mut store)
        .await?;
    store.close().await?;

    let run = async {
        bank::spawn(in_folder(&system, "damaged"))
            .await?
            .stopped()
            .await
    };
    let error = tokio::time::timeout(Duration::from_secs(60), run)
        .await?
        .unwrap_err()
        .to_string();
    assert!(error.contains("the log cannot be published"), "{error}");
    assert!(error.contains("rebuild it from the journal"), "{error}");
    wait_for_deposits(
        &spawn_with_resume_code(in_folder(&system, "new"), bank::spawn).await?,
        5,
    )
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_journal_with_a_size_trims_itself_and_still_rebuilds_the_store() -> Result<()> {
    const SIZE: u64 = 16 << 10;
    const UPDATES: i64 = 600;
    let system = System::on_sqlite();
    system.operator().await.prepare().await?;
    let sized = |folder| {
        let mut config = in_folder(&system, folder);
        config.stream_max_bytes = Some(SIZE);
        config
    };
    let service = bank::spawn(sized("first")).await?;
    let jetstream = system.jetstream().await;
    for cents in 1..=UPDATES {
        bank::set_balance(&service, "savings", Some(cents)).await?;
        if cents % 10 == 0 {
            wait_until_published(&service).await;
        }
    }
    bank::stop_and_close(service).await;
    let journal = jetstream.get_stream(JOURNAL).await?.cached_info().clone();
    assert_eq!(journal.config.max_bytes, SIZE as i64);
    assert_eq!(journal.config.discard, DiscardPolicy::New);
    assert!(
        journal.state.first_sequence > journal.state.messages,
        "it was hardly trimmed: {:?}",
        journal.state
    );

    let rebuilt = spawn_with_resume_code(sized("second"), bank::spawn).await?;
    assert_eq!(bank::balance(&rebuilt, "savings").await, Some(UPDATES));
    Ok(())
}

async fn refusal(config: Config) -> String {
    match tokio::time::timeout(Duration::from_secs(50), bank::spawn(config)).await {
        Ok(Err(Error::Config(refusal))) => refusal.to_string(),
        other => panic!("it was not refused: {other:?}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_journal_with_no_room_is_refused_and_the_remedy_works() -> Result<()> {
    let system = System::on_sqlite();
    let service = bank::spawn(system.config()).await?;
    for cents in 1..=30 {
        bank::set_balance(&service, "savings", Some(cents)).await?;
    }
    bank::stop_and_close(service).await;
    let jetstream = system.jetstream().await;
    limit_stream(
        &jetstream,
        JOURNAL,
        stream_state(&jetstream, JOURNAL).await.bytes as i64,
    )
    .await;
    let said = refusal(system.config()).await;
    assert!(said.contains("pavane-journal-bank is full"), "{said}");
    assert!(said.contains("purge the journal"), "{said}");

    jetstream.get_stream(JOURNAL).await?.purge().await?;
    let service = bank::spawn(system.config()).await?;
    assert_eq!(bank::balance(&service, "savings").await, Some(30));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_journal_that_may_not_be_purged_is_refused() -> Result<()> {
    let system = System::on_sqlite();
    let subjects = vec!["pavane.journal.bank".into()];
    let journal = StreamConfig {
        name: JOURNAL.into(),
        subjects,
        deny_purge: true,
        ..Default::default()
    };
    system.jetstream().await.create_stream(journal).await?;
    assert!(refusal(system.config()).await.contains("has `deny_purge`"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_permission_stops_the_start_and_is_named() {
    let cases = [
        (
            "publish",
            "$JS.API.STREAM.CREATE.>",
            "may not publish to $JS.API.STREAM.CREATE.pavane-events",
        ),
        (
            "publish",
            "$JS.API.CONSUMER.CREATE.>",
            "may not publish to $JS.API.CONSUMER.CREATE.pavane-events.bank",
        ),
        (
            "publish",
            "pavane.journal.bank",
            "may not publish to pavane.journal.bank",
        ),
        (
            "subscribe",
            "_INBOX.>",
            "let it subscribe to `_INBOX.<service>.>`",
        ),
    ];
    let mut system = System::on_sqlite();
    for (number, (kind, subject, expected)) in cases.into_iter().enumerate() {
        let name = format!("case-{number}");
        system.nats = vec![start_server(&system, &name, &denying(kind, subject))];
        let said = refusal(in_folder(&system, &name)).await;
        assert!(said.contains(expected), "{said}");
    }
}
