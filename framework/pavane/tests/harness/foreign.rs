//! Events from another team's stream.

use pavane::{Foreign, Identity, ReadFrom};
use serde_json::json;

use crate::fixtures::*;

#[derive(Event, Serialize, Deserialize)]
#[event("carts.submitted")]
struct Cart {
    id: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("bank.settled")]
struct Settlement {
    token: pavane::Token,
}

struct Edge;

#[pavane::handlers]
impl Edge {
    #[on]
    fn cart(&self, cart: &Cart, cx: &mut Context) {
        cx.start::<Checkout>(&cart.id, &order("wait"));
    }

    #[on]
    fn settled(&self, settlement: &Settlement, cx: &mut Context) {
        cx.finish(Checkout::Charge, settlement.token, Ok(Paid::default()));
    }
}

#[tokio::test]
async fn a_foreign_event_can_start_a_saga_and_finish_a_step() -> Result<()> {
    let test = Harness::new();
    let service = test
        .service("all", |service| {
            let carts = Foreign::new::<Cart>(
                "carts",
                "carts.>",
                Identity::Field("/id"),
                ReadFrom::Beginning,
            );
            let settlements =
                Foreign::new::<Settlement>("bank", "bank.*", Identity::CloudEvent, ReadFrom::Now);
            service
                .handle(Orders(Notes::default()))
                .handle(Inventory(Notes::default()))
                .handle(Payments(Notes::default()))
                .consume(carts)
                .consume(settlements)
                .handle(Edge)
        })
        .await;

    // The second message has no identity, and the third repeats the first.
    for body in [
        json!({ "id": "c" }),
        json!({ "no": "id" }),
        json!({ "id": "c" }),
    ] {
        test.publish_foreign("carts.new", &body).await;
    }
    let token = service.saga::<Checkout>("c").await?.unwrap().token();
    let settlement = json!({
        "specversion": "1.0",
        "id": "1",
        "source": "bank",
        "type": "settled",
        "data": { "token": token },
    });
    test.publish_foreign("bank.done", &settlement).await;
    assert!(test.settled::<Checkout>("c").await.is_committed());
    assert_eq!(count(&service, "held").await, 1);

    let parked = &service.parked(9).await?;
    assert_eq!(parked[0].events[0].body.0, r#"{"no":"id"}"#);
    Ok(())
}
