//! Operator commands: retry, discard, resolve and abort.

mod pivot;
mod raw_commands;

use pavane::protocol::{Json, Timestamp};
use pavane::{EventId, Payload, Status};
use serde_json::{Value, json};

use crate::fixtures::*;

async fn parked_job(service: &Service) -> Target {
    Target::Job(service.parked(1).await.unwrap().remove(0).job)
}

/// A shop with one aborted saga, whose compensation in `inventory` has failed until it was parked.
async fn shop_with_parked_release() -> Shop {
    let shop = Shop::open().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(u32::MAX));
    shop.test.start::<Checkout>("o", &order("declined")).await;
    shop.test.advance(60 * MINUTE).await;
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Decided(_)));
    shop
}

#[tokio::test]
async fn a_compensation_that_fails_for_good_waits_for_a_retry_which_runs_only_it() {
    let shop = shop_with_parked_release().await;
    shop.test
        .inject(Checkout::Reserve, Phase::Compensate, Fault::Fail(0));
    let retry = Action::Retry(parked_job(&shop.inventory).await);
    assert!(shop.test.order("inventory", retry.clone()).await.is_ok());
    assert!(shop.test.order("inventory", retry).await.is_err());

    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Settled(_)));
    assert_eq!(shop.calls(), ["charge", "release", "cancel"]);

    let answered = &notices(&shop.test, "answered")[0]["answered"];
    assert_eq!(answered["by"].as_str(), Some("the test"));
    assert_eq!(answered["why"].as_str(), Some("to see"));
    assert_eq!(notices(&shop.test, "unparked").len(), 1);
}

#[tokio::test]
async fn a_compensation_can_be_resolved_by_hand() {
    let shop = shop_with_parked_release().await;
    let resolve = Action::Resolve(parked_job(&shop.inventory).await, Resolution::Done);
    shop.test.order("inventory", resolve).await.unwrap();
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Settled(_)));
    assert_eq!(shop.calls(), ["charge", "cancel"]);
}

#[tokio::test]
async fn a_waiting_step_can_be_resolved_only_with_a_body_that_fits() {
    let shop = Shop::open().await;
    shop.test.start::<Checkout>("o", &order("wait")).await;
    let target = Target::Step(shop.token("o").await, "checkout.Charge".into());
    let resolve = async |body: &'static str| {
        let resolution = Resolution::Succeeded(Json(body.into()));
        let action = Action::Resolve(target.clone(), resolution);
        shop.test.order("payments", action).await
    };
    let error = resolve("7").await.unwrap_err();
    assert!(error.contains("`paid` cannot be read"));

    resolve(r#""by phone""#).await.unwrap();
    let status = shop.test.status::<Checkout>("o").await;
    assert!(matches!(status, Status::Settled(Verdict::Committed)));
    assert_eq!(shop.test.events::<Paid>(), [Paid("by phone".into())]);
}

#[tokio::test]
async fn discarding_a_step_or_sending_an_abort_aborts_the_saga() {
    let shop = Shop::open().await;
    shop.test.start::<Checkout>("fatal", &order("fatal")).await;
    shop.test.start::<Checkout>("wait", &order("wait")).await;
    let discard = Action::Discard(parked_job(&shop.inventory).await);
    shop.test.order("inventory", discard).await.unwrap();
    let abort = |id: &str| Action::Abort {
        kind: "checkout".into(),
        id: id.into(),
    };
    shop.test.order("orders", abort("wait")).await.unwrap();
    assert!(shop.test.order("orders", abort("unknown")).await.is_err());

    for id in ["fatal", "wait"] {
        let status = shop.test.status::<Checkout>(id).await;
        let Status::Settled(Verdict::Aborted(Abort::Requested { by, .. })) = status else {
            panic!("{id} was not aborted on request: {status:?}");
        };
        assert_eq!(by, "the test");
    }
}

#[tokio::test]
async fn a_message_that_is_still_unreadable_after_a_retry_is_parked_again() {
    let shop = Shop::open().await;
    let mut garbled = shop.test.history().remove(0);
    garbled.payload.name = "someone.pavane.saga.checkout.forgotten".into();
    shop.test.deliver(&garbled).await;
    let retry = Action::Retry(parked_job(&shop.inventory).await);
    shop.test.order("inventory", retry).await.unwrap();
    assert_eq!(shop.inventory.parked(9).await.unwrap().len(), 1);

    let discard = Action::Discard(parked_job(&shop.inventory).await);
    shop.test.order("inventory", discard).await.unwrap();
    shop.test.deliver(&garbled).await;
    assert!(shop.inventory.parked(9).await.unwrap().is_empty());
}

#[tokio::test]
async fn the_answer_records_that_a_discarded_compensation_was_not_carried_out() {
    let shop = shop_with_parked_release().await;
    let discard = Action::Discard(parked_job(&shop.inventory).await);
    let answer = shop.test.order("inventory", discard).await.unwrap();
    assert!(answer.contains("not undone"), "{answer}");

    let expected = json!({
        "action": "discarded",
        "handler": "checkout.Reserve",
        "step": 1,
        "phase": "compensate",
    });
    let notice = &notices(&shop.test, "answered")[0];
    assert_eq!(notice["answered"]["intervention"], expected);
}
