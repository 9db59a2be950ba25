//! Operators' orders.

use pavane::protocol::{Json, Timestamp};
use pavane::{EventId, Payload, Status};
use serde_json::{Value, json};

use crate::fixtures::*;

async fn job(service: &Service) -> Target {
    Target::Job(service.parked(1).await.unwrap().remove(0).job)
}

async fn with_parked_release() -> Shop {
    let (shop, _) = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test.start::<Checkout>("o", &order("declined")).await;
    shop.test.advance(60 * MINUTE).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(_)
    ));
    shop
}

#[tokio::test]
async fn a_compensation_that_fails_for_good_waits_for_a_retry_which_runs_only_it() {
    let shop = with_parked_release().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(0));
    let retry = Action::Retry(job(&shop.inventory).await);
    assert!(shop.test.order("inventory", retry.clone()).await.is_ok());
    assert!(shop.test.order("inventory", retry).await.is_err());
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Settled(_)
    ));
    assert_eq!(shop.deeds(), ["charge", "release", "cancel"]);
    let answered = &notices(&shop.test, "answered")[0]["answered"];
    assert_eq!(
        (
            answered["by"].as_str(),
            answered["why"].as_str(),
            notices(&shop.test, "unparked").len()
        ),
        (Some("the test"), Some("to see"), 1)
    );
}

#[tokio::test]
async fn a_compensation_can_be_resolved_by_hand() {
    let shop = with_parked_release().await;
    shop.test
        .order(
            "inventory",
            Action::Resolve(job(&shop.inventory).await, Resolution::Done),
        )
        .await
        .unwrap();
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Settled(_)
    ));
    assert_eq!(shop.deeds(), ["charge", "cancel"]);
}

#[tokio::test]
async fn a_waiting_step_can_be_resolved_only_with_a_body_that_fits() {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let target = Target::Step(shop.token("o").await, "checkout.Charge".into());
    let resolve = async |body: &'static str| {
        shop.test
            .order(
                "payments",
                Action::Resolve(target.clone(), Resolution::Succeeded(Json(body.into()))),
            )
            .await
    };
    assert!(
        resolve("7")
            .await
            .unwrap_err()
            .contains("`paid` cannot be read")
    );
    resolve(r#""by phone""#).await.unwrap();
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Settled(Verdict::Committed)
    ));
    assert_eq!(shop.test.events::<Paid>(), [Paid("by phone".into())]);
}

#[tokio::test]
async fn discarding_a_step_or_ordering_an_abort_aborts_the_saga() {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("fatal", &order("fatal")).await;
    shop.test.start::<Checkout>("wait", &order("wait")).await;
    shop.test
        .order("inventory", Action::Discard(job(&shop.inventory).await))
        .await
        .unwrap();
    let abort = |id: &str| Action::Abort {
        kind: "checkout".into(),
        id: id.into(),
    };
    shop.test.order("orders", abort("wait")).await.unwrap();
    assert!(shop.test.order("orders", abort("unknown")).await.is_err());
    for id in ["fatal", "wait"] {
        assert!(
            matches!(shop.test.status::<Checkout>(id).await, Status::Settled(Verdict::Aborted(Abort::Requested { by, .. })) if by == "the test")
        );
    }
}

/// An export of a declined checkout, in which inventory answered as given.
fn export(history: &[pavane::protocol::Envelope], reserved: &str) -> String {
    let line = |event: &pavane::protocol::Envelope| {
        let mut headers = std::collections::BTreeMap::new();
        event.write_headers(|name, value| _ = headers.insert(name, value));
        let body = if event.payload.name == "reserved" {
            reserved
        } else {
            str::from_utf8(&event.payload.body.0).unwrap()
        };
        serde_json::json!({ "sequence": 1, "time": event.time, "name": event.payload.name, "headers": headers, "body": body }).to_string() + "\r\n"
    };
    history.iter().map(line).collect()
}

async fn replayed(reserved: &str) -> Notes {
    let (shop, _) = Shop::open().await;
    shop.run("declined").await;
    tokio::time::resume();
    let (test, notes) = (Harness::new(), Notes::default());
    let its_notes = notes.clone();
    test.service("inventory", move |service| {
        service.handle(Inventory(its_notes.clone()))
    })
    .await;
    test.replay(&export(&shop.test.history(), reserved)).await;
    notes
}

#[tokio::test]
async fn an_exported_saga_plays_against_one_service() {
    assert_eq!(replayed(r#""declined""#).await.all(), ["release"]);
}

#[tokio::test]
#[should_panic(expected = "unlike in the export")]
async fn an_exported_saga_fails_the_test_if_a_step_now_answers_otherwise() {
    replayed(r#""something else""#).await;
}

#[tokio::test]
async fn a_message_that_is_still_unreadable_after_a_retry_is_parked_again() {
    let (shop, _) = Shop::open().await;
    let mut garbled = shop.test.history().remove(0);
    garbled.payload.name = "someone.pavane.saga.checkout.forgotten".into();
    shop.test.deliver(&garbled).await;
    shop.test
        .order("inventory", Action::Retry(job(&shop.inventory).await))
        .await
        .unwrap();
    assert_eq!(shop.inventory.parked(9).await.unwrap().len(), 1);
    shop.test
        .order("inventory", Action::Discard(job(&shop.inventory).await))
        .await
        .unwrap();
    shop.test.deliver(&garbled).await;
    assert!(shop.inventory.parked(9).await.unwrap().is_empty());
}

/// The time of the latest event.
fn lately(test: &Harness) -> Timestamp {
    test.history().last().unwrap().time
}

/// Delivers an order exactly as a tool wrote it at some time, and returns its one answer.
async fn send(test: &Harness, service: &str, time: Timestamp, order: Value) -> Value {
    let id = EventId::derived("the test", format!("{order} at {time}").as_bytes());
    let payload = Payload::new(
        format!("operator.pavane.order.{service}"),
        Json::of(&order).unwrap(),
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
    let (shop, payments) = Shop::open().await;
    shop.test
        .inject(Checkout::Charge, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let step = json!({ "step": [shop.token("o").await, "checkout.Charge"] });
    // The deadline passes while the operator makes up their mind.
    shop.test.advance(MINUTE).await;

    let seen = json!({ "work": { "phase": "forward", "parking": null } });
    let late = json!({ "by": "a", "why": "b", "action": { "discard": step }, "seen": seen });
    let answer = send(&shop.test, "payments", lately(&shop.test), late).await;
    assert!(
        refusal(&answer).contains("now in its compensate phase"),
        "{answer}"
    );
    let blind = json!({ "by": "a", "why": "b", "action": { "discard": step } });
    let answer = send(&shop.test, "payments", lately(&shop.test), blind).await;
    assert!(refusal(&answer).contains("names no phase"), "{answer}");

    shop.test
        .inject(Checkout::Charge, Phase::Compensate, Fault::Fail(0));
    shop.test.settled::<Checkout>("o").await;
    assert!(
        shop.deeds().contains(&"refund".into()) && payments.parked(1).await.unwrap().is_empty()
    );
}

#[tokio::test]
async fn an_order_for_one_parking_is_refused_for_the_next() {
    let shop = with_parked_release().await;
    let first = job(&shop.inventory).await;
    shop.test
        .order("inventory", Action::Retry(first.clone()))
        .await
        .unwrap();
    let discard = Action::Discard(first.clone());
    assert!(
        shop.test
            .order("inventory", discard.clone())
            .await
            .unwrap_err()
            .contains("no longer parked")
    );
    shop.test.advance(60 * MINUTE).await;
    for stale in [
        discard,
        Action::Retry(first.clone()),
        Action::Resolve(first, Resolution::Done),
    ] {
        assert!(
            shop.test
                .order("inventory", stale)
                .await
                .unwrap_err()
                .contains("parked again")
        );
    }
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Decided(_)
    ));
}

#[tokio::test]
async fn an_older_tools_order_holds_only_for_work_that_was_parked_before_it() {
    let shop = with_parked_release().await;
    let parked_at = lately(&shop.test);
    let discard = json!({ "by": "a", "why": "b", "action": { "discard": bare_job(&shop.test) } });
    let early = send(
        &shop.test,
        "inventory",
        parked_at - 59 * MINUTE,
        discard.clone(),
    )
    .await;
    assert!(refusal(&early).contains("parked since"), "{early}");
    send(&shop.test, "inventory", parked_at + MINUTE, discard).await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Settled(_)
    ));
}

#[tokio::test]
async fn an_order_is_written_so_that_an_older_service_finds_its_job() {
    let shop = with_parked_release().await;
    let id = shop.inventory.parked(1).await.unwrap()[0].id;
    shop.test
        .order("inventory", Action::Retry(job(&shop.inventory).await))
        .await
        .unwrap();
    let order = notices(&shop.test, "inventory").remove(0);
    assert_eq!(order["action"], json!({ "retry": bare_job(&shop.test) }));
    assert_eq!(
        order["seen"],
        json!({ "work": { "phase": "compensate", "parking": id } })
    );
}

#[tokio::test]
async fn an_abort_for_one_run_is_refused_for_another() {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let abort = |run| json!({ "by": "a", "why": "b", "action": { "abort": { "kind": "checkout", "id": "o" } }, "seen": { "run": run } });
    let answer = send(
        &shop.test,
        "orders",
        lately(&shop.test),
        abort(json!(EventId::derived("another", b"run"))),
    )
    .await;
    assert!(refusal(&answer).contains("started again"), "{answer}");
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Running
    ));
    send(
        &shop.test,
        "orders",
        lately(&shop.test),
        abort(json!(shop.token("o").await)),
    )
    .await;
    assert!(matches!(
        shop.test.status::<Checkout>("o").await,
        Status::Settled(Verdict::Aborted(_))
    ));
}

#[tokio::test]
async fn an_order_from_before_the_horizon_is_refused_unless_it_retries_one_parking() {
    let shop = with_parked_release().await;
    let given = lately(&shop.test) + MINUTE;
    shop.test.advance(9 * DAY).await;
    let seen = json!({ "work": { "phase": "compensate", "parking": shop.inventory.parked(1).await.unwrap()[0].id } });
    let order = |action: &str| json!({ "by": "a", "why": "b", "action": { action: bare_job(&shop.test) }, "seen": seen });
    let answer = send(&shop.test, "inventory", given, order("discard")).await;
    assert!(refusal(&answer).contains("too old"), "{answer}");

    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(0));
    send(&shop.test, "inventory", given, order("retry")).await;
    assert_eq!(shop.deeds(), ["charge", "release", "cancel"]);
}

#[tokio::test]
async fn an_order_that_cannot_be_read_is_refused_and_not_parked() {
    let (shop, _) = Shop::open().await;
    let unknown = json!({ "by": "a newer tool", "why": "b", "action": { "freeze": 1 } });
    let answer = send(&shop.test, "inventory", lately(&shop.test), unknown).await;
    assert!(
        refusal(&answer).contains("freeze") && answer["by"] == "a newer tool",
        "{answer}"
    );
    let answer = send(&shop.test, "inventory", lately(&shop.test), json!(7)).await;
    assert!(refusal(&answer).contains("cannot read"), "{answer}");
    assert!(shop.inventory.parked(1).await.unwrap().is_empty());
}

#[tokio::test]
async fn the_answer_records_that_a_discarded_compensation_was_not_carried_out() {
    let shop = with_parked_release().await;
    let account = shop
        .test
        .order("inventory", Action::Discard(job(&shop.inventory).await))
        .await
        .unwrap();
    assert!(account.contains("not undone"), "{account}");
    assert_eq!(
        notices(&shop.test, "answered")[0]["answered"]["intervention"],
        json!({ "action": "discarded", "handler": "checkout.Reserve", "step": 1, "phase": "compensate" })
    );
}

saga! {
    Wire {
        Open:   Order  => Placed;
        Send:   Placed => Paid | Declined, pivot;
        Notify: Paid   => Ping;
    }
}

struct Bank(Notes);

#[pavane::handlers]
impl Bank {
    #[step(Wire::Open, compensate = close)]
    fn open(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn close(&self) {
        self.0.add("close");
    }

    #[step(Wire::Send, compensate = none)]
    async fn send(&self, placed: &Placed) -> Outcome<Paid, Declined> {
        if placed.0 == "unclear" {
            fatal("the bank's answer cannot be read")
        } else {
            Ok(Paid("sent".into()))
        }
    }

    #[step(Wire::Notify, compensate = none)]
    fn notify(&self, _: &Paid) -> Outcome<Ping> {
        fatal("there is no such address")
    }
}

async fn parked_wire(script: &str) -> (Harness, Target, Notes) {
    let (test, notes) = (Harness::new(), Notes::default());
    let its_notes = notes.clone();
    let bank = test
        .service("bank", move |service| {
            service.handle(Bank(its_notes.clone()))
        })
        .await;
    test.start::<Wire>("w", &order(script)).await;
    let parked = job(&bank).await;
    (test, parked, notes)
}

#[tokio::test]
async fn a_pivot_that_has_begun_is_rejected_by_a_resolve_but_not_by_a_discard() {
    let (test, pivot, notes) = parked_wire("unclear").await;
    assert!(
        test.order("bank", Action::Discard(pivot.clone()))
            .await
            .unwrap_err()
            .contains("pivot has begun")
    );
    assert!(matches!(test.status::<Wire>("w").await, Status::Running));
    let not_sent = Resolution::Rejected(Json(r#""the bank has no record of it""#.into()));
    test.order("bank", Action::Resolve(pivot, not_sent))
        .await
        .unwrap();
    assert!(matches!(
        test.status::<Wire>("w").await,
        Status::Settled(Verdict::Aborted(Abort::Rejected(_)))
    ));
    assert_eq!(notes.all(), ["close"]);
}

#[tokio::test]
async fn no_order_rejects_a_step_past_the_pivot() {
    let (test, step, notes) = parked_wire("clear").await;
    for action in [
        Action::Discard(step.clone()),
        Action::Resolve(step, Resolution::Rejected(Json("null".into()))),
    ] {
        assert!(
            test.order("bank", action)
                .await
                .unwrap_err()
                .contains("past the pivot")
        );
    }
    assert!(
        test.order(
            "bank",
            Action::Abort {
                kind: "wire".into(),
                id: "w".into()
            }
        )
        .await
        .is_err()
    );
    assert!(matches!(test.status::<Wire>("w").await, Status::Running) && notes.all().is_empty());
}
