//! Takes orders, and owns their sagas.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{post, put};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::{Body, Wait};
use pavane::{Cancellation, Error};
use serde_json::{Value, json};

use super::flow::*;
use crate::launch::Setting;
pub use crate::web::Status;
use crate::web::{found, lost_start, reason, require, require_id, settled_within};

const MAX_LINES: usize = 10_000;

#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("order")]
pub struct Order {
    pub request: PlaceOrder,
    pub status: Status,
    pub reason: Option<String>,
}

pub struct Orders;

#[pavane::handlers]
impl Orders {
    // `early`: the customer hears of a cancellation at once, even if a service that has to undo something is down.
    #[step(Checkout::Place, complete = confirm, compensate = cancel, early)]
    fn place(&self, request: &PlaceOrder, #[key] order: &mut One<Order>) -> Outcome<OrderPlaced> {
        order.set(Order {
            request: request.clone(),
            status: Status::Pending,
            reason: None,
        });
        let PlaceOrder {
            customer,
            country,
            lines,
        } = request.clone();
        Ok(OrderPlaced {
            customer,
            country,
            lines,
        })
    }

    fn confirm(&self, #[key] order: &mut One<Order>, cx: &mut Context) -> Result<()> {
        let order = order.existing()?;
        order.status = Status::Confirmed;
        cx.emit(&OrderConfirmed {
            customer: order.request.customer.clone(),
            lines: order.request.lines.clone(),
        });
        Ok(())
    }

    fn cancel(&self, #[key] order: &mut One<Order>, call: &Call) -> Result<()> {
        let order = order.existing()?;
        order.status = Status::Cancelled;
        order.reason = reason::<Checkout>(call, |rejection| match rejection {
            CheckoutRejection::StockRefused(StockRefused::UnknownProduct { .. }) => {
                "unknown_product"
            }
            CheckoutRejection::StockRefused(StockRefused::OutOfStock { .. }) => "out_of_stock",
            CheckoutRejection::PaymentDeclined(PaymentDeclined::UnknownCustomer) => {
                "unknown_customer"
            }
            CheckoutRejection::PaymentDeclined(PaymentDeclined::InsufficientFunds) => {
                "insufficient_funds"
            }
            CheckoutRejection::AddressRefused(_) => "address_refused",
        });
        Ok(())
    }
}

pub fn routes(orders: Service, setting: &Setting) -> Router {
    let routes = Router::new()
        .route("/orders/{id}", put(place).get(show))
        .route("/orders/{id}/cancel", post(cancel));
    routes.with_state((orders, setting.deadline))
}

type Shop = State<(Service, Duration)>;

async fn place(
    shop: Shop,
    Path(id): Path<String>,
    Wait(wait): Wait,
    Body(request): Body<PlaceOrder>,
) -> Result<Json<Value>, Error> {
    let (State((orders, deadline)), request) = (&shop, checked(request)?);
    // An order is kept for good, and so its id stays taken after Pavane has forgotten the saga.
    let saga = match orders.get::<Order>(&id).await? {
        None => Some(
            orders
                .start::<Checkout>(&id, &request)
                .deadline(*deadline)
                .await?,
        ),
        Some(order) if order.value.request == request => orders.saga(&id).await?,
        Some(_) => {
            return Err(Error::Conflict(format!(
                "the order {id:?} was placed with another body"
            )));
        }
    };
    settled_within(wait, saga).await;
    show(shop, Path(id)).await.map_err(lost_start)
}

async fn show(State((orders, _)): Shop, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    let order = found::<Order>(&orders, &id).await?.value;
    Ok(Json(
        json!({ "id": id, "status": order.status, "reason": order.reason }),
    ))
}

async fn cancel(State((orders, _)): Shop, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    found::<Order>(&orders, &id).await?;
    let mut answer = orders.cancel::<Checkout>(&id, "the customer asked").await?;
    // An order is kept for good, so it still knows how it ended once Pavane has forgotten the saga.
    if answer == Cancellation::Unknown {
        answer = match found::<Order>(&orders, &id).await?.value.status {
            Status::Confirmed => Cancellation::TooLate,
            Status::Cancelled => Cancellation::Aborted,
            Status::Pending => Cancellation::Unknown,
        };
    }
    Ok(Json(json!({ "cancellation": answer })))
}

fn checked(mut request: PlaceOrder) -> Result<PlaceOrder, Error> {
    request.country = request.country.trim().to_ascii_uppercase();
    let is_code = request.country.len() == 2
        && request
            .country
            .bytes()
            .all(|byte| byte.is_ascii_uppercase());
    require(is_code, "country must be a code of two letters, such as NZ")?;
    require_id("customer", &request.customer)?;
    require(
        (1..=MAX_LINES).contains(&request.lines.len()),
        format!("lines must have 1 to {MAX_LINES} entries"),
    )?;
    for (at, line) in request.lines.iter().enumerate() {
        require_id(&format!("lines[{at}].sku"), &line.sku)?;
        require(
            line.quantity > 0,
            format!("lines[{at}].quantity must be at least 1"),
        )?;
    }
    Ok(request)
}
