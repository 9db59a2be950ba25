//! Events, entities and plans that change, and events from elsewhere.

use pavane::{Foreign, Identity, ReadFrom};
use serde_json::{Value, json};

use crate::events;
use crate::fixtures::*;

#[derive(Event, Serialize, Deserialize)]
#[event("priced")]
struct OldPrice {
    price: i64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("priced", version = 2, upcast = in_cents)]
struct Price {
    cents: i64,
}

fn in_cents(_from: u32, body: &mut Value) -> Result<()> {
    *body = json!({ "cents": body["price"].as_i64().ok_or("no price")? * 100 });
    Ok(())
}

struct Old;

#[pavane::handlers]
impl Old {
    #[on(attempts = 1)]
    fn add(&self, it: &OldPrice, #[key("sum")] sum: &mut One<Count>, cx: &mut Context) {
        sum.or_default().0 += it.price * 100;
        cx.schedule(&it.price.to_string(), DAY, it);
    }

    #[on(timer)]
    fn later(&self, _: &OldPrice) {}
}

struct New;

#[pavane::handlers]
impl New {
    #[on]
    fn renamed(&self, it: &Price, #[key("sum")] sum: &mut One<Count>) {
        sum.or_default().0 += it.cents;
    }

    #[on(timer)]
    fn later(&self, it: &Price, #[key("timed")] sum: &mut One<Count>) {
        sum.or_default().0 += it.cents;
    }
}

#[tokio::test]
async fn a_newer_event_is_put_off_and_an_older_one_upcast_from_the_stream_or_a_timer() -> Result<()>
{
    let test = Harness::new();
    let source = test.service("source", |service| service).await;
    let old = test.service("reader", |service| service.handle(Old)).await;
    source.emit(&OldPrice { price: 1 }).await?;
    source.emit(&Price { cents: 20 }).await?;
    test.advance(5 * MINUTE).await;
    assert_eq!(
        (count(&old, "sum").await, old.parked(9).await?.len()),
        (100, 0)
    );

    let new = test.service("reader", |service| service.handle(New)).await;
    source.emit(&OldPrice { price: 3 }).await?;
    test.advance(2 * DAY).await;
    test.redeliver_all().await;
    assert_eq!(
        (count(&new, "sum").await, count(&new, "timed").await),
        (420, 100)
    );
    Ok(())
}

#[tokio::test]
async fn an_old_build_writes_no_entity_back_with_fields_lost() -> Result<()> {
    #[derive(Default, Entity, Serialize, Deserialize)]
    #[entity("user")]
    struct Before {
        visits: u32,
    }
    #[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
    #[entity("user")]
    struct Wider {
        visits: u32,
        credit: u64,
    }
    #[derive(Default, Entity, Serialize, Deserialize)]
    #[entity("user", version = 2)]
    struct Newer {}

    let test = Harness::new();
    let service = test.service("users", |service| service).await;
    let visit = |user: &mut One<Before>, _: &mut Context| {
        Ok(std::mem::replace(&mut user.or_default().visits, 1))
    };
    service
        .update("wider", |user: &mut One<Wider>, _| {
            Ok(user
                .replace(Wider {
                    visits: 0,
                    credit: u64::MAX,
                })
                .is_some())
        })
        .await?;
    service.update("wider", visit).await?;
    assert_eq!(
        service.get("wider").await?.map(|user| user.value),
        Some(Wider {
            visits: 1,
            credit: u64::MAX
        })
    );
    service
        .update("newer", |user: &mut One<Newer>, _| {
            Ok(user.replace(Newer {}).is_some())
        })
        .await?;
    assert!(
        service
            .update("newer", visit)
            .await
            .unwrap_err()
            .to_string()
            .contains("is of version 2")
    );
    Ok(())
}

events!(Reviewed = "reviewed");

saga! {
    Reviewing(kind = "checkout", deadline = "1h") {
        Place:   Order  => Placed;
        Review:  Placed => Reviewed;
        Reserve: Placed after Review => Reserved | NoStock;
    }
}

struct NewOrders;

#[pavane::handlers]
impl NewOrders {
    #[step(Reviewing::Place, complete = confirm, compensate = none)]
    fn place(&self, order: &Order) -> Outcome<Placed> {
        Ok(Placed(order.0.clone()))
    }

    fn confirm(&self) {}
}

struct NewInventory;

#[pavane::handlers]
impl NewInventory {
    #[step(Reviewing::Reserve, compensate = none)]
    fn reserve(&self, _: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved::default())
    }
}

#[tokio::test]
async fn a_step_is_added_and_one_retired_with_sagas_in_flight_and_the_owner_deployed_first()
-> Result<()> {
    let (shop, payments) = Shop::open().await;
    shop.orders
        .start::<Checkout>("old", &order("wait"))
        .deadline(DAY)
        .await?;
    shop.test.quiet().await;
    let token = shop.token("old").await;

    shop.test
        .service("orders", |service| service.handle(NewOrders))
        .await;
    shop.test.start::<Reviewing>("new", &order("ok")).await;
    shop.test
        .stub(Reviewing::Review, |_| Ok(Reviewed::default()))
        .await;
    shop.test.quiet().await;
    payments
        .finish(Checkout::Charge, token, Ok(Paid::default()))
        .await?;
    assert!(shop.test.settled::<Reviewing>("old").await.is_committed());

    // Its consumer did not have the new filter when the review was published.
    shop.test
        .service("inventory", |service| service.handle(NewInventory))
        .await;
    tokio::time::sleep(MINUTE).await;
    assert!(shop.test.settled::<Reviewing>("new").await.is_committed());
    assert_eq!(
        (
            shop.test.events::<Reviewed>().len(),
            shop.test.events::<Paid>().len()
        ),
        (1, 1)
    );
    Ok(())
}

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
    fn settled(&self, it: &Settlement, cx: &mut Context) {
        cx.finish(Checkout::Charge, it.token, Ok(Paid::default()));
    }
}

#[tokio::test]
async fn a_foreign_event_can_start_a_saga_and_finish_a_step() -> Result<()> {
    let test = Harness::new();
    let service = test.service("all", |service| {
        let service = service
            .handle(Orders(Notes::default()))
            .handle(Inventory(Notes::default()))
            .handle(Payments(Notes::default()));
        let service = service.consume(Foreign::new::<Cart>(
            "carts",
            "carts.>",
            Identity::Field("/id"),
            ReadFrom::Beginning,
        ));
        service
            .consume(Foreign::new::<Settlement>(
                "bank",
                "bank.*",
                Identity::CloudEvent,
                ReadFrom::Now,
            ))
            .handle(Edge)
    });
    let service = service.await;
    for body in [
        json!({ "id": "c" }),
        json!({ "no": "id" }),
        json!({ "id": "c" }),
    ] {
        test.publish_foreign("carts.new", &body).await;
    }
    let token = service.saga::<Checkout>("c").await?.unwrap().token();
    test.publish_foreign(
        "bank.done",
        &json!({ "specversion": "1.0", "id": "1", "source": "bank", "type": "settled", "data": { "token": token } }),
    )
    .await;
    assert!(test.settled::<Checkout>("c").await.is_committed());
    assert_eq!(
        (
            count(&service, "held").await,
            &service.parked(9).await?[0].events[0].body.0[..]
        ),
        (1, &br#"{"no":"id"}"#[..])
    );
    Ok(())
}
