//! Operators' orders.

use pavane::Status;
use pavane::tools::protocol::Json;

use crate::fixtures::*;

async fn job(service: &Service) -> Target {
    Target::Job(service.parked(1).await.unwrap().remove(0).job)
}

async fn with_parked_release() -> Shop {
    let (shop, _) = Shop::open().await;
    shop.test.inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test.start::<Checkout>("o", &order("declined")).await;
    shop.test.advance(60 * MINUTE).await;
    assert!(matches!(shop.test.status::<Checkout>("o").await, Status::Decided(_)));
    shop
}

#[tokio::test]
async fn a_compensation_that_fails_for_good_waits_for_a_retry_which_runs_only_it() {
    let shop = with_parked_release().await;
    shop.test.inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(0));
    let retry = Action::Retry(job(&shop.inventory).await);
    assert!(shop.test.order("inventory", retry.clone()).await.is_ok());
    assert!(shop.test.order("inventory", retry).await.is_err());
    assert!(matches!(shop.test.status::<Checkout>("o").await, Status::Settled(_)));
    assert_eq!(shop.deeds(), ["charge", "release", "cancel"]);
    let answered = &notices(&shop.test, "answered")[0]["answered"];
    assert_eq!(
        (answered["by"].as_str(), answered["why"].as_str(), notices(&shop.test, "unparked").len()),
        (Some("the test"), Some("to see"), 1)
    );
}

#[tokio::test]
async fn a_compensation_can_be_resolved_by_hand() {
    let shop = with_parked_release().await;
    shop.test.order("inventory", Action::Resolve(job(&shop.inventory).await, Resolution::Done)).await.unwrap();
    assert!(matches!(shop.test.status::<Checkout>("o").await, Status::Settled(_)));
    assert_eq!(shop.deeds(), ["charge", "cancel"]);
}

#[tokio::test]
async fn a_waiting_step_can_be_resolved_only_with_a_body_that_fits() {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let target = Target::Step(shop.token("o").await, "checkout.Charge".into());
    let resolve = async |body: &'static str| {
        shop.test.order("payments", Action::Resolve(target.clone(), Resolution::Succeeded(Json(body.into())))).await
    };
    assert!(resolve("7").await.unwrap_err().contains("`paid` cannot be read"));
    resolve(r#""by phone""#).await.unwrap();
    assert!(matches!(shop.test.status::<Checkout>("o").await, Status::Settled(Verdict::Committed)));
    assert_eq!(shop.test.events::<Paid>(), [Paid("by phone".into())]);
}

#[tokio::test]
async fn discarding_a_step_or_ordering_an_abort_aborts_the_saga() {
    let (shop, _) = Shop::open().await;
    shop.test.start::<Checkout>("fatal", &order("fatal")).await;
    shop.test.start::<Checkout>("wait", &order("wait")).await;
    shop.test.order("inventory", Action::Discard(job(&shop.inventory).await)).await.unwrap();
    let abort = |id: &str| Action::Abort { kind: "checkout".into(), id: id.into() };
    shop.test.order("orders", abort("wait")).await.unwrap();
    assert!(shop.test.order("orders", abort("unknown")).await.is_err());
    for id in ["fatal", "wait"] {
        assert!(
            matches!(shop.test.status::<Checkout>(id).await, Status::Settled(Verdict::Aborted(Abort::Requested { by, .. })) if by == "the test")
        );
    }
}

/// An export of a declined checkout, in which inventory answered as given.
fn export(history: &[pavane::tools::protocol::Envelope], reserved: &str) -> String {
    let line = |event: &pavane::tools::protocol::Envelope| {
        let mut headers = std::collections::BTreeMap::new();
        event.write_headers(|name, value| _ = headers.insert(name, value));
        let body =
            if event.payload.name == "reserved" { reserved } else { str::from_utf8(&event.payload.body.0).unwrap() };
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
    test.service("inventory", move |service| service.handle(Inventory(its_notes.clone()))).await;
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
    garbled.payload.name = "someone.pavane.order.inventory".into();
    shop.test.deliver(&garbled).await;
    shop.test.order("inventory", Action::Retry(job(&shop.inventory).await)).await.unwrap();
    assert_eq!(shop.inventory.parked(9).await.unwrap().len(), 1);
    shop.test.order("inventory", Action::Discard(job(&shop.inventory).await)).await.unwrap();
    shop.test.deliver(&garbled).await;
    assert!(shop.inventory.parked(9).await.unwrap().is_empty());
}
