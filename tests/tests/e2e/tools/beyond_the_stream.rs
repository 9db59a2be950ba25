//! The tools know of parked work and open sagas that are older than the stream.

use super::*;

/// Waits until the stream holds nothing from before now.
async fn wait_until_expired(system: &System) {
    let operator = system.operator().await;
    let now = SystemTime::now().into();
    wait_until("the events have left the stream", async || {
        let extent = operator.extent().await;
        extent.is_ok_and(|extent| extent.reaches_back_to > now)
    })
    .await;
}

/// A system whose stream keeps an event for six seconds, and the settings for its services.
fn with_short_stream(database: Database) -> (System, Config) {
    let mut system = System::new(1, database);
    system.set_variable("PAVANE_STREAM_RETENTION", "6s");
    system.set_variable("PAVANE_OUTBOX_RETENTION", "2s");

    let mut config = system.config();
    config.stream_retention = Duration::from_secs(6);
    config.outbox_retention = Duration::from_secs(2);
    (system, config)
}

async fn outlives_the_stream(database: Database) {
    let (mut system, config) = with_short_stream(database);
    let (loans, vault) = spawn_bank(config).await;
    for id in ["waits", "refused", "settled"] {
        loans.start::<Loan>(id, &Wanted(id.into())).await.unwrap();
    }
    loans.cancel::<Loan>("settled", "not needed").await.unwrap();
    let operator = system.operator().await;
    wait_until("the owner lists its open sagas", async || {
        let page = operator.open_sagas("loans", None).await;
        page.is_ok_and(|page| page.items.len() == 2)
    })
    .await;
    wait_until_expired(&system).await;

    let answer = json!(operator.saga("loans", "loan", "refused").await.unwrap()).to_string();
    assert!(answer.contains("loans.refused"), "{answer}");
    assert!(!answer.contains("4711"), "{answer}");

    check(&system, 0, |_| {});
    let problems = check(&system, 1, |build| build["vault"]["handlers"] = json!([]));
    assert!(problems.contains("2 sagas in flight"), "{problems}");
    assert!(
        problems.contains("nobody would serve loan.Hold"),
        "{problems}"
    );

    let problems = check(&system, 1, drop_compensation);
    assert!(problems.contains("2 sagas in flight"), "{problems}");
    assert!(
        problems.contains("would lose its compensation"),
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
    outlives_the_stream(Database::Sqlite).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_work_and_open_sagas_outlive_the_stream_on_postgres() {
    outlives_the_stream(Database::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tracker_that_was_down_for_longer_than_the_stream_learns_what_was_released_and_settled() {
    let (mut system, config) = with_short_stream(Database::Sqlite);
    system.add(["tracker"]).await;
    let (loans, vault) = spawn_bank(config).await;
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
    let resolve = OperatorCommand::new("a", "b", Action::Resolve(job, Resolution::Done));
    system
        .operator()
        .await
        .send_commands(&[("vault".into(), resolve)], Duration::ZERO)
        .await
        .unwrap();
    saga.settled().await.unwrap();
    wait_until_expired(&system).await;

    system.launch(0);
    http::until(&system.url("tracker", "/api/sagas"), |list| {
        list["sagas"][0]["status"] == "compensated"
    })
    .await;

    let is_not_the_vaults = |item: &Value| item["service"] != "vault";
    let lacks_the_vaults_work = |list: &Value| {
        list["parked"]
            .as_array()
            .is_some_and(|items| items.iter().all(is_not_the_vaults))
    };
    http::until(&system.url("tracker", "/api/parked"), lacks_the_vaults_work).await;
}

/// Stands in for the expiry of the stream's oldest event.
async fn drop_first_event(system: &System) {
    let jetstream = system.jetstream().await;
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
    let system = System::on_sqlite();
    let first = Service::builder("first", system.config())
        .spawn()
        .await
        .unwrap();
    first.stop().await.unwrap();
    let (loans, vault) = spawn_bank(system.config()).await;
    loans.stop().await.unwrap();
    vault.stop().await.unwrap();

    // While the stream has lost nothing, it alone shows that no saga is open.
    check(&system, 0, drop_compensation);
    drop_first_event(&system).await;
    check(&system, 0, |_| {});
    let problems = check(&system, 1, drop_compensation);
    assert!(
        problems.contains("loans cannot be asked (no replica is running)"),
        "{problems}"
    );

    // A replica of release 0.1 answers every question with its vitals, which say whether it has an
    // old saga.
    let nats = async_nats::connect(system.nats_url()).await.unwrap();
    for (oldest_saga_age, exit_code) in [(0.0, 0), (1e6, 1)] {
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
        let answer = system.operator().await.parked("loans", None).await;
        assert_eq!(answer.unwrap_err(), Unanswered::OldRelease);
        check(&system, exit_code, drop_compensation);
        replica.abort();
        replica.await.unwrap_err();
    }
}
