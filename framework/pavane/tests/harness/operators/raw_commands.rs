//! Commands as tools write them. One applies only to the work that its operator saw.

use super::*;

/// The time of the latest event.
fn latest_event_time(test: &Harness) -> Timestamp {
    test.history().last().unwrap().time
}

/// Delivers a command twice, exactly as a tool wrote it at some time, and returns its one answer.
async fn send_raw_command(test: &Harness, service: &str, time: Timestamp, command: Value) -> Value {
    let id = EventId::derived("the test", format!("{command} at {time}").as_bytes());
    let payload = Payload::new(
        format!("operator.pavane.order.{service}"),
        Json::of(&command).unwrap(),
    );
    let event = Envelope::new(id, "operator".into(), time, payload);
    test.deliver(&event).await;
    test.deliver(&event).await;
    let mut answers = notices(test, "answered");
    answers.retain(|notice| notice["answered"]["order"] == json!(id));
    assert_eq!(answers.len(), 1, "{answers:?}");
    answers[0]["answered"].take()
}

fn refusal(answer: &Value) -> &str {
    answer["result"]["Err"]
        .as_str()
        .unwrap_or_else(|| panic!("it was not refused: {answer}"))
}

/// The job as an announcement names it, and as the tools of release 0.1 send it.
fn bare_job(test: &Harness) -> Value {
    json!({ "job": notices(test, "parked")[0]["parked"]["job"] })
}

#[tokio::test]
async fn a_discard_that_was_meant_for_a_step_does_not_drop_its_compensation() {
    let (shop, payments) = Shop::open_with_payments().await;
    shop.test
        .inject(Checkout::Charge, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let step = json!({ "step": [shop.token("o").await, "checkout.Charge"] });

    // The deadline passes while the operator makes up their mind.
    shop.test.advance(MINUTE).await;

    let seen = json!({ "work": { "phase": "forward", "parking": null } });
    let late = json!({ "by": "a", "why": "b", "action": { "discard": step }, "seen": seen });
    let answer =
        send_raw_command(&shop.test, "payments", latest_event_time(&shop.test), late).await;
    let said = refusal(&answer);
    assert!(said.contains("now in its compensate phase"), "{answer}");

    let without_phase = json!({ "by": "a", "why": "b", "action": { "discard": step } });
    let answer = send_raw_command(
        &shop.test,
        "payments",
        latest_event_time(&shop.test),
        without_phase,
    )
    .await;
    assert!(refusal(&answer).contains("names no phase"), "{answer}");

    shop.test
        .inject(Checkout::Charge, Phase::Compensate, Fault::Fail(0));
    shop.test.settled::<Checkout>("o").await;
    assert!(shop.calls().contains(&"refund".into()));
    assert!(payments.parked(1).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_command_for_one_parking_is_refused_for_the_next() {
    let shop = shop_with_parked_release().await;
    let first = parked_job(&shop.inventory).await;
    shop.test
        .order("inventory", Action::Retry(first.clone()))
        .await
        .unwrap();
    let discard = Action::Discard(first.clone());
    let error = shop
        .test
        .order("inventory", discard.clone())
        .await
        .unwrap_err();
    assert!(error.contains("no longer parked"));

    shop.test.advance(60 * MINUTE).await;
    for stale in [
        discard,
        Action::Retry(first.clone()),
        Action::Resolve(first, Resolution::Done),
    ] {
        let error = shop.test.order("inventory", stale).await.unwrap_err();
        assert!(error.contains("parked again"));
    }
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Decided(_)));
}

#[tokio::test]
async fn an_older_tools_command_holds_only_for_work_that_was_parked_before_it() {
    let shop = shop_with_parked_release().await;
    let parked_at = latest_event_time(&shop.test);
    let discard = json!({ "by": "a", "why": "b", "action": { "discard": bare_job(&shop.test) } });
    let early = send_raw_command(
        &shop.test,
        "inventory",
        parked_at - 59 * MINUTE,
        discard.clone(),
    )
    .await;
    assert!(refusal(&early).contains("parked since"), "{early}");

    send_raw_command(&shop.test, "inventory", parked_at + MINUTE, discard).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Settled(_)));
}

#[tokio::test]
async fn a_command_is_written_so_that_an_older_service_finds_its_job() {
    let shop = shop_with_parked_release().await;
    let id = shop.inventory.parked(1).await.unwrap()[0].id;
    let retry = Action::Retry(parked_job(&shop.inventory).await);
    shop.test.order("inventory", retry).await.unwrap();
    let command = notices(&shop.test, "inventory").remove(0);
    assert_eq!(command["action"], json!({ "retry": bare_job(&shop.test) }));
    assert_eq!(
        command["seen"],
        json!({ "work": { "phase": "compensate", "parking": id } })
    );
}

#[tokio::test]
async fn an_abort_for_one_run_is_refused_for_another() {
    let shop = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let abort = |run| {
        json!({
            "by": "a",
            "why": "b",
            "action": { "abort": { "kind": "checkout", "id": "o" } },
            "seen": { "run": run },
        })
    };
    let answer = send_raw_command(
        &shop.test,
        "orders",
        latest_event_time(&shop.test),
        abort(json!(EventId::derived("another", b"run"))),
    )
    .await;
    assert!(refusal(&answer).contains("started again"), "{answer}");

    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Running));

    send_raw_command(
        &shop.test,
        "orders",
        latest_event_time(&shop.test),
        abort(json!(shop.token("o").await)),
    )
    .await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Settled(Verdict::Aborted(_))));
}

#[tokio::test]
async fn a_command_from_before_the_horizon_is_refused_unless_it_retries_one_parking() {
    let shop = shop_with_parked_release().await;
    let given = latest_event_time(&shop.test) + MINUTE;
    shop.test.advance(9 * DAY).await;
    let parking = shop.inventory.parked(1).await.unwrap()[0].id;
    let command = |action: &str| {
        json!({
            "by": "a",
            "why": "b",
            "action": { action: bare_job(&shop.test) },
            "seen": { "work": { "phase": "compensate", "parking": parking } },
        })
    };
    let answer = send_raw_command(&shop.test, "inventory", given, command("discard")).await;
    assert!(refusal(&answer).contains("too old"), "{answer}");

    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(0));
    send_raw_command(&shop.test, "inventory", given, command("retry")).await;
    assert_eq!(shop.calls(), ["charge", "release", "cancel"]);
}

#[tokio::test]
async fn a_command_that_cannot_be_read_is_refused_and_not_parked() {
    let shop = Shop::open().await;
    let unknown = json!({ "by": "a newer tool", "why": "b", "action": { "freeze": 1 } });
    let answer = send_raw_command(
        &shop.test,
        "inventory",
        latest_event_time(&shop.test),
        unknown,
    )
    .await;
    assert!(refusal(&answer).contains("freeze"), "{answer}");
    assert!(answer["by"] == "a newer tool", "{answer}");

    let answer = send_raw_command(
        &shop.test,
        "inventory",
        latest_event_time(&shop.test),
        json!(7),
    )
    .await;
    assert!(refusal(&answer).contains("cannot read"), "{answer}");
    assert!(shop.inventory.parked(1).await.unwrap().is_empty());
}
