//! Guests and reactions, which follow a saga from outside its plan.

use crate::fixtures::*;

struct Loyalty(Notes);

#[pavane::handlers]
impl Loyalty {
    #[guest(Checkout, complete = award, compensate = withdraw)]
    fn promise(&self, _: &Reserved, call: &Call) {
        self.0.add(format!("promise {}", call.saga_id()));
    }

    fn award(&self, _: &Reserved, call: &Call) {
        self.0.add(format!("award {}", call.saga_id()));
    }

    fn withdraw(&self, call: &Call) {
        self.0.add(format!("withdraw {}", call.saga_id()));
    }

    #[on]
    fn settled(&self, saga: &Settled<Checkout>, #[key("committed")] committed: &mut One<Count>) {
        committed.or_default().0 += i64::from(saga.verdict().is_committed());
    }
}

#[tokio::test]
async fn a_guest_follows_the_verdict_whether_it_comes_before_or_after_its_event() {
    let shop = Shop::open().await;
    let notes = Notes::default();
    shop.run("ok").await;
    shop.run("declined").await;
    let loyalty = start_with_notes(&shop.test, "loyalty", Loyalty, &notes).await;
    shop.test.quiet().await;
    shop.run("wait").await;
    shop.test.redeliver_all().await;
    assert_eq!(
        notes.all(),
        ["promise ok", "award ok", "promise wait", "withdraw wait"]
    );
    assert_eq!(count(&loyalty, "committed").await, 1);
}

#[tokio::test]
async fn a_commit_that_also_settles_the_saga_is_one_event_and_fires_one_reaction() {
    let shop = Shop::open().await;
    let loyalty = shop
        .test
        .service("loyalty", |service| {
            service.handle(Loyalty(Notes::default()))
        })
        .await;

    // With Reserve skipped, only the owner has anything to complete.
    assert!(shop.run("skip").await.is_committed());

    shop.test.redeliver_all().await;
    assert_eq!(notices(&shop.test, "committed").len(), 1);
    assert_eq!(notices(&shop.test, "ended").len(), 0);
    assert_eq!(count(&loyalty, "committed").await, 1);

    let manifest = &notices(&shop.test, "manifest").pop().unwrap()["manifest"];
    let settled = manifest["handlers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|handler| handler["name"] == "on:checkout.ended")
        .unwrap();
    assert_eq!(settled["events"][0], "*.pavane.saga.checkout.committed");
}
