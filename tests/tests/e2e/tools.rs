//! The tracker and the `pavane` command see what only the stores still know, and tell a discard from an undo.

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use pavane::admin::Unanswered;
use pavane::prelude::*;
use pavane::protocol::{Action, OperatorCommand, Resolution, Target};
use pavane::{Config, Status};
use pavane_tests::eventually;
use pavane_tests::http::{self, client, get, send};
use pavane_tests::system::System;
use serde_json::{Value, json};

use crate::printed;

#[derive(Event, Serialize, Deserialize)]
#[event("loans.wanted")]
struct Wanted(String);

#[derive(Event, Serialize, Deserialize)]
#[event("loans.opened")]
struct Opened(String);

#[derive(Event, Serialize, Deserialize)]
#[event("vault.held")]
struct Held(String);

#[derive(Event, Serialize, Deserialize)]
#[event("loans.approved")]
struct Approved;

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("loans.refused")]
struct Refused {
    #[event(secret)]
    passport: String,
}

saga! {
    Loan(deadline = "30days") {
        Open:    Wanted => Opened;
        Hold:    Opened => Held;
        Approve: Held   => Approved | Refused;
    }
}

struct Loans;

#[pavane::handlers]
impl Loans {
    #[step(Loan::Open, compensate = none)]
    fn open(&self, wanted: &Wanted) -> Outcome<Opened> {
        Ok(Opened(wanted.0.clone()))
    }

    #[step(Loan::Approve, compensate = none)]
    fn approve(&self, held: &Held) -> Deferred<Approved, Refused> {
        if held.0 == "refused" {
            reject(Refused {
                passport: "X-4711".into(),
            })
        } else {
            wait()
        }
    }
}

struct Vault;

#[pavane::handlers]
impl Vault {
    #[step(Loan::Hold, complete = pay_out, compensate = release)]
    fn hold(&self, opened: &Opened) -> Outcome<Held> {
        match opened.0.as_str() {
            "broken" => fatal("é".repeat(2000)),
            script => Ok(Held(script.into())),
        }
    }

    fn pay_out(&self) {}

    fn release(&self, held: &Held) -> Result<()> {
        if held.0 == "refused" {
            fatal("the vault is locked")
        } else {
            Ok(())
        }
    }
}

async fn bank(config: Config) -> (Service, Service) {
    let loans = Service::builder("loans", config.clone())
        .handle(Loans)
        .spawn()
        .await
        .unwrap();
    (
        loans,
        Service::builder("vault", config)
            .handle(Vault)
            .spawn()
            .await
            .unwrap(),
    )
}

fn pavane(system: &System, arguments: &str, code: i32) -> String {
    printed(system.pavane(&Vec::from_iter(arguments.split(' '))), code)
}

/// Runs `pavane check` on the bank's manifests after an edit.
fn check(system: &System, code: i32, edit: impl FnOnce(&mut Value)) -> String {
    let mut build = pavane::manifests(&[
        Service::builder("loans", system.config()).handle(Loans),
        Service::builder("vault", system.config()).handle(Vault),
    ]);
    edit(&mut build);
    let file = system.folder().join("build.json");
    std::fs::write(&file, build.to_string()).unwrap();
    printed(system.pavane(&["check", file.to_str().unwrap()]), code)
}

fn drop_compensation(build: &mut Value) {
    build["vault"]["handlers"][0]["contract"]["compensate"] = false.into();
}

/// Waits until the stream holds nothing from before now.
async fn until_expired(system: &System) {
    let (operator, now) = (system.operator().await, SystemTime::now().into());
    let has_expired = async || (operator.extent().await.ok()?.reaches_back_to > now).then_some(());
    eventually("the events have left the stream", has_expired).await;
}

/// A system whose stream keeps an event for six seconds, and the settings for its services.
fn with_short_stream(has_postgres: bool) -> (System, Config) {
    let mut system = System::new(1, has_postgres);
    let ages = [
        ("PAVANE_STREAM_RETENTION", "6s"),
        ("PAVANE_OUTBOX_RETENTION", "2s"),
    ];
    system
        .environment
        .extend(ages.map(|(name, value)| (name.into(), value.into())));
    let mut config = system.config();
    config.stream_retention = Duration::from_secs(6);
    config.outbox_retention = Duration::from_secs(2);
    (system, config)
}

async fn outlives_the_stream(has_postgres: bool) {
    let (mut system, config) = with_short_stream(has_postgres);
    let (loans, vault) = bank(config).await;
    for id in ["waits", "refused", "settled"] {
        loans.start::<Loan>(id, &Wanted(id.into())).await.unwrap();
    }
    loans.cancel::<Loan>("settled", "not needed").await.unwrap();
    let operator = system.operator().await;
    let are_listed =
        async || (operator.open_sagas("loans", None).await.ok()?.items.len() == 2).then_some(());
    eventually("the owner lists its open sagas", are_listed).await;
    until_expired(&system).await;

    let answer = json!(operator.saga("loans", "loan", "refused").await.unwrap()).to_string();
    assert!(
        answer.contains("loans.refused") && !answer.contains("4711"),
        "{answer}"
    );
    check(&system, 0, |_| {});
    let problems = check(&system, 1, |build| build["vault"]["handlers"] = json!([]));
    assert!(
        problems.contains("2 sagas in flight") && problems.contains("nobody would serve loan.Hold"),
        "{problems}"
    );
    let problems = check(&system, 1, drop_compensation);
    assert!(
        problems.contains("2 sagas in flight") && problems.contains("would lose its compensation"),
        "{problems}"
    );
    // The saga that is aborted owes no completion.
    let problems = check(&system, 1, |build| {
        build["vault"]["handlers"][0]["contract"]["complete"] = false.into()
    });
    assert!(
        problems.contains(r#"1 sagas in flight would be stranded, such as "waits""#),
        "{problems}"
    );

    system.add(["tracker"]).await;
    let list = http::until(&system.url("tracker", "/api/sagas"), |list| {
        list["sagas"][1].is_object()
    })
    .await;
    assert_eq!(
        [&list["sagas"][0]["status"], &list["sagas"][1]["status"]],
        ["needs_attention", "running"]
    );
    assert_eq!(list["sagas"][1]["awaits"], json!(["Approve"]));
    let parked = http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][0].is_object()
    })
    .await;
    assert_eq!(parked["parked"][0]["saga"], json!(["loan", "refused"]));
    assert!(pavane(&system, "sagas show loan refused", 0).contains("the vault is locked"));
    assert!(pavane(&system, "sagas show loan settled", 0).contains("not needed"));
    assert!(pavane(&system, "sagas show loan unknown", 1).contains("knows no loan"));

    pavane(&system, "parked resolve --all --why unlocked", 0);
    pavane(&system, "sagas abort loan waits --why stale", 0);
    for id in ["waits", "refused"] {
        assert!(pavane(&system, &format!("sagas watch loan {id}"), 1).contains("was compensated"));
    }
    assert!(vault.parked(1).await.unwrap().is_empty());
    check(&system, 0, drop_compensation);
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_work_and_open_sagas_outlive_the_stream_on_sqlite() {
    outlives_the_stream(false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_work_and_open_sagas_outlive_the_stream_on_postgres() {
    outlives_the_stream(true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tracker_that_was_down_for_longer_than_the_stream_learns_what_was_released_and_settled() {
    let (mut system, config) = with_short_stream(false);
    system.add(["tracker"]).await;
    let (loans, vault) = bank(config).await;
    let saga = loans
        .start::<Loan>("refused", &Wanted("refused".into()))
        .await
        .unwrap();
    http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][0].is_object()
    })
    .await;
    system.kill(0);
    let job = Target::Job(vault.parked(1).await.unwrap().remove(0).job);
    let order = OperatorCommand::new("a", "b", Action::Resolve(job, Resolution::Done));
    system
        .operator()
        .await
        .send_commands(&[("vault".into(), order)], Duration::ZERO)
        .await
        .unwrap();
    saga.settled().await.unwrap();
    until_expired(&system).await;

    system.launch(0);
    http::until(&system.url("tracker", "/api/sagas"), |list| {
        list["sagas"][0]["status"] == "compensated"
    })
    .await;
    let is_not_the_vaults = |item: &Value| item["service"] != "vault";
    let is_struck_off = |list: &Value| {
        list["parked"]
            .as_array()
            .is_some_and(|items| items.iter().all(is_not_the_vaults))
    };
    http::until(&system.url("tracker", "/api/parked"), is_struck_off).await;
}

/// Stands in for the expiry of the stream's oldest event.
async fn drop_first_event(system: &System) {
    let jetstream =
        async_nats::jetstream::new(async_nats::connect(system.nats_url()).await.unwrap());
    jetstream
        .get_stream("pavane-events")
        .await
        .unwrap()
        .purge()
        .sequence(2)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn check_does_not_take_a_silent_owner_for_one_without_old_sagas() {
    let system = System::new(1, false);
    let first = Service::builder("first", system.config())
        .spawn()
        .await
        .unwrap();
    first.stop().await.unwrap();
    let (loans, vault) = bank(system.config()).await;
    loans.stop().await.unwrap();
    vault.stop().await.unwrap();
    // While the stream is whole, it tells all.
    check(&system, 0, drop_compensation);
    drop_first_event(&system).await;
    check(&system, 0, |_| {});
    let problems = check(&system, 1, drop_compensation);
    assert!(
        problems.contains("loans cannot be asked (no replica is running)"),
        "{problems}"
    );

    // A replica of release 0.1 answers every question with its vitals, which say whether it has an old saga.
    let nats = async_nats::connect(system.nats_url()).await.unwrap();
    for (oldest_saga_age, code) in [(0.0, 0), (1e6, 1)] {
        let mut questions = nats.subscribe("pavane.ping.loans").await.unwrap();
        nats.flush().await.unwrap();
        let vitals = json!({ "Ok": {
            "replicas": ["a"], "leader": "a", "ready": true, "lag": 0, "outbox_age": 0.0,
            "oldest_saga_age": oldest_saga_age, "parked": 0,
        } });
        let nats = nats.clone();
        let replica = tokio::spawn(async move {
            while let Some(question) = questions.next().await {
                nats.publish(question.reply.unwrap(), vitals.to_string().into())
                    .await
                    .unwrap();
            }
        });
        assert_eq!(
            system
                .operator()
                .await
                .parked("loans", None)
                .await
                .unwrap_err(),
            Unanswered::OldRelease
        );
        check(&system, code, drop_compensation);
        replica.abort();
        replica.await.unwrap_err();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_list_of_parked_work_comes_in_pages_that_fit_a_message() {
    const COUNT: usize = 450;
    let system = System::new(1, false);
    let (loans, vault) = bank(system.config()).await;
    let start = async |number: usize| {
        loans
            .start::<Loan>(&number.to_string(), &Wanted("broken".into()))
            .await
            .map(drop)
    };
    futures_util::future::try_join_all((0..COUNT).map(start))
        .await
        .unwrap();
    let all = async || Some(vault.parked(COUNT).await.ok()?).filter(|parked| parked.len() == COUNT);
    let expected = Vec::from_iter(
        eventually("all are parked", all)
            .await
            .iter()
            .map(|work| work.id),
    );

    let operator = system.operator().await;
    let mut page = operator.parked("vault", None).await.unwrap();
    let mut listed = Vec::from_iter(page.items.iter().map(|work| work.id));
    assert!(listed.len() < COUNT);
    while page.next.is_some() {
        page = operator.parked("vault", page.next).await.unwrap();
        listed.extend(page.items.iter().map(|work| work.id));
    }
    assert_eq!(listed, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_discarded_compensation_is_never_shown_as_an_undo() {
    let mut system = System::new(1, false);
    system.add(["tracker"]).await;
    let (loans, _vault) = bank(system.config()).await;
    loans
        .start::<Loan>("refused", &Wanted("refused".into()))
        .await
        .unwrap();
    http::until(&system.url("tracker", "/api/parked"), |list| {
        list["parked"][0].is_object()
    })
    .await;
    assert!(pavane(&system, "parked discard --all --why lost", 0).contains("not undone"));

    let shortfall = "Hold was not undone: its compensation was discarded";
    for (command, code) in [
        ("sagas watch loan refused", 1),
        ("sagas show loan refused", 0),
        ("sagas list", 0),
    ] {
        let shown = pavane(&system, command, code);
        assert!(
            shown.contains(shortfall) && !shown.contains("every step is undone"),
            "{shown}"
        );
    }
    let saga = get(&system.url("tracker", "/api/sagas/loan/refused"))
        .await
        .1;
    assert_eq!(
        (&saga["discarded"], &saga["steps"][1]["state"]),
        (&json!(["Hold"]), &json!("discarded"))
    );
    for path in ["/sagas/loan/refused", "/sagas"] {
        let page = client()
            .get(system.url("tracker", path))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        assert!(page.contains(shortfall), "{page}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_through_the_tracker_holds_only_for_what_it_showed() {
    let mut system = System::new(1, false);
    system.add(["tracker"]).await;
    let (loans, _vault) = bank(system.config()).await;
    loans
        .start::<Loan>("broken", &Wanted("broken".into()))
        .await
        .unwrap();
    let url = system.url("tracker", "/api/sagas/loan/broken");
    let seen = http::until(&url, |saga| saga["parked"][0].is_object()).await;
    pavane(&system, "parked retry --all --why hope", 0);
    http::until(&url, |saga| {
        saga["parked"][0].is_object() && saga["parked"][0]["id"] != seen["parked"][0]["id"]
    })
    .await;

    let by_job = (json!({ "job": seen["parked"][0]["job"] }), Value::Null);
    let by_step = (
        json!({ "step": [seen["run"], "loan.Hold"] }),
        seen["steps"][1]["seen"].clone(),
    );
    for (target, seen) in [by_job, by_step] {
        let orders = json!({ "by": "a", "why": "b", "actions": [["vault", { "discard": target }]], "seen": seen });
        let outcomes = send(
            client()
                .post(system.url("tracker", "/api/orders"))
                .json(&orders),
        )
        .await
        .1;
        assert!(
            outcomes[0]["refused"]
                .as_str()
                .is_some_and(|why| why.contains("parked again")),
            "{outcomes}"
        );
    }
    assert!(matches!(
        loans.status::<Loan>("broken").await.unwrap(),
        Some(Status::Running)
    ));
}
