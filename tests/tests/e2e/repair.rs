//! A large repair: what it puts back first, how little it reads, and that nothing keeps it from
//! ending.

use std::collections::BTreeSet;

use async_nats::jetstream::stream::{Config as StreamConfig, DiscardPolicy};
use async_nats::jetstream::{self};
use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use pavane::admin::RawMessage;
use pavane::prelude::*;
use pavane::sqlx::{self, Connection, SqliteConnection};
use pavane::{Error, ReadFrom};
use pavane_tests::eventually;
use pavane_tests::system::System;
use pavane_tests::wait_until;

use crate::bank::{self, Balance};
use crate::support::{first_parked_error, wait_for_audit};

const EVENTS: &str = "pavane-events";

#[derive(Event, Serialize, Deserialize)]
#[event("counted")]
struct Counted(u64);

#[derive(Event, Serialize, Deserialize)]
#[event("wanted")]
struct Wanted;

#[derive(Event, Serialize, Deserialize)]
#[event("opened")]
struct Opened;

#[derive(Event, Serialize, Deserialize)]
#[event("approved")]
struct Approved;

#[derive(Event, Serialize, Deserialize)]
#[event("given")]
struct Given;

saga! {
    Loan(kind = "loan") {
        Open: Wanted => Opened;
        Approve: Opened => Approved;
    }
}

saga! {
    Gift(kind = "gift") {
        Give: Wanted => Given;
    }
}

struct Desk;

#[pavane::handlers]
impl Desk {
    #[step(Loan::Open, compensate = none)]
    fn open(&self) -> Outcome<Opened> {
        Ok(Opened)
    }

    #[step(Gift::Give, compensate = none)]
    fn give(&self) -> Outcome<Given> {
        Ok(Given)
    }
}

async fn spawn_desk(system: &System) -> Result<Service, Error> {
    Service::builder("desk", system.config())
        .handle(Desk)
        .spawn()
        .await
}

/// Emits the numbers below `count`, a hundred in each outbox row.
async fn count_to(service: &Service, count: u64) -> Result<()> {
    for first in (0..count).step_by(100) {
        let emit = move |_: &mut One<Balance>, cx: &mut Context| {
            for number in first..first + 100 {
                cx.emit(&Counted(number));
            }
            Ok(())
        };
        service.update("any", emit).await?;
    }
    Ok(())
}

async fn read(system: &System, name: &str) -> Vec<RawMessage> {
    let mut reader = system
        .operator()
        .await
        .read(ReadFrom::Beginning, &[name])
        .await
        .unwrap();
    let mut messages = Vec::new();
    while !reader.is_at_end() {
        messages.extend(reader.next().await.unwrap());
    }
    messages
}

/// The numbers in the stream, once there are `count` of them.
async fn wait_for_numbers(system: &System, count: usize) -> Vec<u64> {
    let all_back =
        async || Some(read(system, "counted").await).filter(|messages| messages.len() >= count);
    let messages = eventually("the numbers are back", all_back).await;
    messages
        .iter()
        .map(|message| serde_json::from_slice(&message.body).unwrap())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_saga_is_repaired_first_and_the_rest_in_order_through_a_restart() -> Result<()> {
    const NUMBERS: u64 = 4000;
    let mut system = System::on_sqlite();
    let service = spawn_desk(&system).await?;
    count_to(&service, NUMBERS).await?;
    service.start::<Loan>("open", &Wanted).await?;

    // These settle, and put the loan far from the newest rows.
    for round in 0..15 {
        let ids: Vec<_> = (0..100).map(|number| format!("{round}-{number}")).collect();
        try_join_all(
            ids.iter()
                .map(|id| service.start::<Gift>(id, &Wanted).into_future()),
        )
        .await?;
    }
    bank::stop_and_close(service).await;

    // The new stream has too little room, so the repair is certain to be under way when the service
    // stops.
    system.wipe_nats();
    let jetstream = system.jetstream().await;
    let subjects = vec!["pavane.event.>".into()];
    let roomy = StreamConfig {
        name: EVENTS.into(),
        subjects,
        discard: DiscardPolicy::New,
        ..Default::default()
    };
    let mut events = jetstream
        .create_stream(StreamConfig {
            max_messages: 4000,
            ..roomy.clone()
        })
        .await?;
    let service = spawn_desk(&system).await?;
    wait_until("it is full", async || {
        let info = events.info().await;
        info.is_ok_and(|info| info.state.messages == 4000)
    })
    .await;

    service.stop().await?;
    let numbers = read(&system, "counted").await;
    assert!(numbers.len() < NUMBERS as usize);
    assert!(read(&system, "opened").await[0].sequence < numbers[0].sequence);

    jetstream.update_stream(roomy).await?;
    let _service = spawn_desk(&system).await?;
    assert_eq!(
        wait_for_numbers(&system, NUMBERS as usize).await,
        (0..NUMBERS).collect::<Vec<_>>()
    );
    wait_until("the settled sagas are back", async || {
        let given = read(&system, "given").await;
        let ids: BTreeSet<_> = given
            .iter()
            .map(|message| &message.headers["ce-id"])
            .collect();
        ids.len() == 1500
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_event_is_put_back_without_reading_what_came_before_it() -> Result<()> {
    let system = System::on_sqlite();
    let service = spawn_desk(&system).await?;
    count_to(&service, 1000).await?;
    wait_for_numbers(&system, 1000).await;
    wait_for_audit(&system, EVENTS, "desk").await;

    let deleted = read(&system, "counted").await[900].sequence;

    let client = async_nats::connect(system.nats_url()).await?;
    let mut readers = client
        .subscribe(format!("$JS.API.CONSUMER.CREATE.{EVENTS}.*"))
        .await?;
    jetstream::new(client)
        .get_stream(EVENTS)
        .await?
        .delete_message(deleted)
        .await?;
    assert!(wait_for_numbers(&system, 1000).await[999..].contains(&900));

    let mut starts = Vec::new();
    while let Some(Some(request)) = readers.next().now_or_never() {
        let request: serde_json::Value = serde_json::from_slice(&request.payload)?;
        if request["config"]["name"]
            .as_str()
            .is_some_and(|name| name.starts_with("desk-"))
        {
            starts.push(request["config"]["opt_start_seq"].as_u64());
        }
    }
    assert_eq!(starts.iter().min(), Some(&Some(deleted)), "{starts:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_row_is_reported_and_the_others_are_put_back() -> Result<()> {
    let mut system = System::on_sqlite();
    let service = spawn_desk(&system).await?;
    count_to(&service, 300).await?;
    bank::stop_and_close(service).await;
    let file = system.folder().join("desk/store.db");
    let mut store = SqliteConnection::connect(&format!("sqlite:{}", file.display())).await?;
    let second_newest =
        "SELECT id FROM pavane_log WHERE length(body) > 1000 ORDER BY id DESC LIMIT 1 OFFSET 1";
    let damage = format!("UPDATE pavane_log SET body = x'ffffffff' WHERE id = ({second_newest})");
    let done = sqlx::raw_sql(sqlx::AssertSqlSafe(damage))
        .execute(&mut store)
        .await?;
    assert_eq!(done.rows_affected(), 1);

    store.close().await?;

    system.wipe_nats();
    let service = spawn_desk(&system).await?;
    assert_eq!(
        wait_for_numbers(&system, 200).await,
        (0..100).chain(200..300).collect::<Vec<_>>()
    );

    let notice = first_parked_error(&service).await;
    assert!(notice.contains("of its log is damaged"), "{notice}");
    Ok(())
}
