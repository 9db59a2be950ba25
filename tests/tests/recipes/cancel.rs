//! Lets a customer cancel an order until it ships.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use pavane::prelude::*;
use pavane::{Cancellation, Error};

#[derive(Event, Serialize, Deserialize)]
#[event("orders.requested")]
pub struct NewOrder {}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.placed")]
pub struct Placed {}

#[derive(Event, Serialize, Deserialize)]
#[event("warehouse.packed")]
pub struct Packed {}

#[derive(Event, Serialize, Deserialize)]
#[event("warehouse.shipped")]
pub struct Shipped {}

saga! {
    pub Order {
        Place: NewOrder => Placed;
        Pack:  Placed   => Packed;
        Ship:  Packed   => Shipped, pivot;
    }
}

#[derive(Debug, PartialEq, Entity, Serialize, Deserialize)]
#[entity("parcel")]
enum Parcel {
    ToPack,
    ToUnpack,
    Shipped,
}

struct Warehouse;

#[pavane::handlers]
impl Warehouse {
    /// Waits until the parcel is at the door. The scanner there calls `Service::finish`.
    #[step(Order::Pack, compensate = unpack)]
    fn pack(&self, #[key] parcel: &mut One<Parcel>) -> Deferred<Packed> {
        parcel.set(Parcel::ToPack);
        wait()
    }

    fn unpack(&self, #[key] parcel: &mut One<Parcel>) {
        parcel.set(Parcel::ToUnpack);
    }

    #[step(Order::Ship, compensate = none)]
    fn ship(&self, #[key] parcel: &mut One<Parcel>) -> Outcome<Shipped> {
        parcel.set(Parcel::Shipped);
        Ok(Shipped {})
    }
}

/// A route of the service that owns the saga.
async fn cancel_order(
    State(orders): State<Service>,
    Path(id): Path<String>,
) -> Result<StatusCode, Error> {
    let cancellation = orders.cancel::<Order>(&id, "the customer asked").await?;
    Ok(match cancellation {
        Cancellation::Aborted => StatusCode::OK,
        // The warehouse decides. The client asks again to hear how it went.
        Cancellation::Pending => StatusCode::ACCEPTED,
        Cancellation::TooLate => StatusCode::CONFLICT,
        Cancellation::Unknown => StatusCode::NOT_FOUND,
    })
}

mod tests {
    use pavane::Token;
    use pavane::testing::Harness;

    use super::*;

    struct Orders;

    #[pavane::handlers]
    impl Orders {
        #[step(Order::Place, compensate = none)]
        fn place(&self) -> Outcome<Placed> {
            Ok(Placed {})
        }
    }

    /// Starts the services and the order `o-1`, which then waits to be packed.
    async fn place_order(test: &Harness) -> Result<Token> {
        test.service("warehouse", |service| service.handle(Warehouse))
            .await;
        let orders = test
            .service("orders", |service| service.handle(Orders))
            .await;
        let order = orders.start::<Order>("o-1", &NewOrder {}).await?;
        test.quiet().await;
        Ok(order.token())
    }

    async fn cancel(test: &Harness, id: &str) -> Result<StatusCode> {
        let orders = test.replica("orders").await;
        let status = cancel_order(State(orders), Path(id.into())).await?;
        test.quiet().await;
        Ok(status)
    }

    async fn parcel(test: &Harness) -> Result<Parcel> {
        let warehouse = test.replica("warehouse").await;
        Ok(warehouse.get("o-1").await?.unwrap().value)
    }

    #[tokio::test]
    async fn an_order_that_is_being_packed_can_be_cancelled() -> Result<()> {
        let test = Harness::new();
        place_order(&test).await?;
        assert_eq!(parcel(&test).await?, Parcel::ToPack);

        assert_eq!(cancel(&test, "o-1").await?, StatusCode::ACCEPTED);
        assert_eq!(cancel(&test, "o-1").await?, StatusCode::OK);

        assert_eq!(parcel(&test).await?, Parcel::ToUnpack);
        assert!(test.events::<Shipped>().is_empty());
        Ok(())
    }

    #[tokio::test]
    async fn an_order_that_has_shipped_cannot_be_cancelled() -> Result<()> {
        let test = Harness::new();
        let token = place_order(&test).await?;
        let warehouse = test.replica("warehouse").await;
        warehouse.finish(Order::Pack, token, Ok(Packed {})).await?;
        test.quiet().await;

        assert_eq!(cancel(&test, "o-1").await?, StatusCode::CONFLICT);
        assert_eq!(cancel(&test, "mistyped").await?, StatusCode::NOT_FOUND);
        assert_eq!(parcel(&test).await?, Parcel::Shipped);
        Ok(())
    }
}
