//! Events, entities and plans that change from one build to the next.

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
    fn add(&self, priced: &OldPrice, #[key("sum")] sum: &mut One<Count>, cx: &mut Context) {
        sum.or_default().0 += priced.price * 100;
        cx.schedule(&priced.price.to_string(), DAY, priced);
    }

    #[on(timer)]
    fn later(&self, _: &OldPrice) {}
}

struct New;

#[pavane::handlers]
impl New {
    #[on]
    fn renamed(&self, priced: &Price, #[key("sum")] sum: &mut One<Count>) {
        sum.or_default().0 += priced.cents;
    }

    #[on(timer)]
    fn later(&self, priced: &Price, #[key("timed")] sum: &mut One<Count>) {
        sum.or_default().0 += priced.cents;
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
    assert_eq!(count(&old, "sum").await, 100);
    assert_eq!(old.parked(9).await?.len(), 0);

    let new = test.service("reader", |service| service.handle(New)).await;
    source.emit(&OldPrice { price: 3 }).await?;
    test.advance(2 * DAY).await;
    test.redeliver_all().await;
    assert_eq!(count(&new, "sum").await, 420);
    assert_eq!(count(&new, "timed").await, 100);
    Ok(())
}

/// A user as the old build knows it.
#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("user")]
struct OldUser {
    visits: u32,
}

fn visit_in_old_build(user: &mut One<OldUser>, _: &mut Context) -> Result<()> {
    user.or_default().visits = 1;
    Ok(())
}

#[tokio::test]
async fn an_old_build_keeps_the_fields_of_an_entity_that_it_does_not_know() -> Result<()> {
    #[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
    #[entity("user")]
    struct WiderUser {
        visits: u32,
        credit: u64,
    }

    let test = Harness::new();
    let service = test.service("users", |service| service).await;
    let create = |user: &mut One<WiderUser>, _: &mut Context| {
        user.set(WiderUser {
            visits: 0,
            credit: u64::MAX,
        });
        Ok(())
    };
    service.update("wider", create).await?;

    service.update("wider", visit_in_old_build).await?;

    let user = service.get::<WiderUser>("wider").await?.unwrap();
    let expected = WiderUser {
        visits: 1,
        credit: u64::MAX,
    };
    assert_eq!(user.value, expected);
    Ok(())
}

#[tokio::test]
async fn an_old_build_refuses_to_change_an_entity_of_a_newer_version() -> Result<()> {
    #[derive(Default, Entity, Serialize, Deserialize)]
    #[entity("user", version = 2)]
    struct NewerUser {}

    let test = Harness::new();
    let service = test.service("users", |service| service).await;
    let create = |user: &mut One<NewerUser>, _: &mut Context| {
        user.set(NewerUser {});
        Ok(())
    };
    service.update("newer", create).await?;

    let refusal = service
        .update("newer", visit_in_old_build)
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("is of version 2"));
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
    let (shop, payments) = Shop::open_with_payments().await;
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

    // The consumer of `inventory` did not have the new filter when the review was published.
    shop.test
        .service("inventory", |service| service.handle(NewInventory))
        .await;
    tokio::time::sleep(MINUTE).await;
    assert!(shop.test.settled::<Reviewing>("new").await.is_committed());
    assert_eq!(shop.test.events::<Reviewed>().len(), 1);
    assert_eq!(shop.test.events::<Paid>().len(), 1);
    Ok(())
}
