//! The `orders` service takes orders over HTTP, and starts a checkout for each.
//!
//! It serves the first step, `Place`, so it owns the saga. The order is pending until the verdict,
//! and is then confirmed or cancelled. This file shows how to start a saga, wait for it, cancel it,
//! and learn why it was aborted.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{post, put};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::{Body, Wait};
use pavane::{Cancellation, Error};
use serde_json::{Value, json};

use super::flow::*;
pub use crate::web::Status;
use crate::web::{get_or_404, start_was_lost, validate_key};

const MAX_LINES: usize = 10_000;

/// An entity is a value that Pavane keeps in the service's store under a key. An order's key is
/// its id, which is also the id of its saga.
#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("order")]
pub struct Order {
    pub request: PlaceOrder,
    pub status: Status,
    /// Why the order was cancelled.
    pub reason: Option<String>,
}

pub struct Orders;

#[pavane::handlers]
impl Orders {
    /// Stores the order. A bare `#[key]` asks for the entity whose key is the saga's id. Pavane
    /// commits the entity and the returned event together, and then publishes the event.
    ///
    /// A compensation usually waits for those of the downstream steps. With `early` it does not,
    /// so the customer hears of a cancellation at once, even while another service is down.
    #[step(Checkout::Place, complete = confirm, compensate = cancel, early)]
    fn place(&self, request: &PlaceOrder, #[key] order: &mut One<Order>) -> Outcome<OrderPlaced> {
        order.set(Order {
            request: request.clone(),
            status: Status::Pending,
            reason: None,
        });
        Ok(OrderPlaced {
            customer: request.customer.clone(),
            country: request.country.clone(),
            lines: request.lines.clone(),
        })
    }

    /// Runs once the saga is committed.
    fn confirm(&self, #[key] order: &mut One<Order>, cx: &mut Context) -> Result<()> {
        let order = order.existing()?;
        order.status = Status::Confirmed;

        // The event is published only if the change to the order commits.
        cx.emit(&OrderConfirmed {
            customer: order.request.customer.clone(),
            lines: order.request.lines.clone(),
        });
        Ok(())
    }

    /// Runs once the saga is aborted.
    fn cancel(&self, #[key] order: &mut One<Order>, call: &Call) -> Result<()> {
        let order = order.existing()?;
        order.status = Status::Cancelled;
        order.reason = call.aborted_by::<Checkout>().map(abort_reason);
        Ok(())
    }
}

fn abort_reason(abort: Abort<Checkout>) -> String {
    let reason = match abort {
        Abort::Rejected(rejection) => rejection_reason(rejection),
        Abort::Deadline => "deadline",
        _ => "requested",
    };
    reason.to_owned()
}

/// `saga!` makes the enum `CheckoutRejection`, with a variant for each rejection in the plan.
fn rejection_reason(rejection: CheckoutRejection) -> &'static str {
    match rejection {
        CheckoutRejection::StockRefused(refused) => match refused {
            StockRefused::UnknownProduct { .. } => "unknown_product",
            StockRefused::OutOfStock { .. } => "out_of_stock",
        },
        CheckoutRejection::PaymentDeclined(declined) => match declined {
            PaymentDeclined::UnknownCustomer => "unknown_customer",
            PaymentDeclined::InsufficientFunds => "insufficient_funds",
        },
        CheckoutRejection::AddressRefused(_) => "address_refused",
    }
}

#[derive(Clone)]
struct RouteState {
    orders: Service,
    deadline: Duration,
}

/// The checkouts that these routes start get this `deadline`, in place of the one in `saga!`.
pub fn routes(orders: Service, deadline: Duration) -> Router {
    Router::new()
        .route("/orders/{id}", put(put_order).get(get_order))
        .route("/orders/{id}/cancel", post(cancel_order))
        .with_state(RouteState { orders, deadline })
}

/// Places an order, and waits up to `?wait=SECONDS` for its saga to settle. The caller picks the
/// id, so it can safely repeat the request.
async fn put_order(
    State(RouteState { orders, deadline }): State<RouteState>,
    Path(id): Path<String>,
    Wait(wait): Wait,
    Body(mut request): Body<PlaceOrder>,
) -> Result<Json<Value>, Error> {
    request.country = request.country.trim().to_ascii_uppercase();
    validate(&request)?;

    // Pavane starts only one saga for an id, but it forgets a saga some time after it has settled.
    // An order is kept for good, so looking for the order first keeps its id taken.
    let saga = match orders.get::<Order>(&id).await? {
        None => {
            let start = orders.start::<Checkout>(&id, &request).deadline(deadline);
            Some(start.await?)
        }
        Some(order) if order.value.request == request => orders.saga::<Checkout>(&id).await?,
        Some(_) => {
            let problem = format!("the order {id:?} was placed with another body");
            return Err(Error::Conflict(problem));
        }
    };

    if let Some(saga) = saga
        && !wait.is_zero()
    {
        // The saga goes on if the wait times out. Either way, the order says how far it has come.
        let _ = tokio::time::timeout(wait, saga.settled()).await;
    }

    match orders.get::<Order>(&id).await? {
        Some(order) => Ok(order_json(&id, &order.value)),
        None => Err(start_was_lost()),
    }
}

async fn get_order(
    State(RouteState { orders, .. }): State<RouteState>,
    Path(id): Path<String>,
) -> Result<Json<Value>, Error> {
    let order = get_or_404::<Order>(&orders, &id).await?;
    Ok(order_json(&id, &order.value))
}

/// Asks Pavane to abort the order's saga. That is too late once the saga is committed.
async fn cancel_order(
    State(RouteState { orders, .. }): State<RouteState>,
    Path(id): Path<String>,
) -> Result<Json<Value>, Error> {
    get_or_404::<Order>(&orders, &id).await?;
    let mut cancellation = orders.cancel::<Checkout>(&id, "the customer asked").await?;

    // If Pavane has forgotten the saga, the order still knows the verdict.
    if cancellation == Cancellation::Unknown {
        let order = get_or_404::<Order>(&orders, &id).await?;
        cancellation = match order.value.status {
            Status::Confirmed => Cancellation::TooLate,
            Status::Cancelled => Cancellation::Aborted,
            Status::Pending => Cancellation::Unknown,
        };
    }
    Ok(Json(json!({ "cancellation": cancellation })))
}

fn order_json(id: &str, order: &Order) -> Json<Value> {
    Json(json!({ "id": id, "status": order.status, "reason": order.reason }))
}

/// Refuses a malformed request before any saga starts. Other services use the customer and each
/// SKU as keys, so those must be valid keys.
fn validate(request: &PlaceOrder) -> Result<(), Error> {
    let country = &request.country;
    if country.len() != 2 || !country.bytes().all(|byte| byte.is_ascii_uppercase()) {
        let problem = "country must be a code of two letters, such as NZ";
        return Err(Error::Invalid(problem.into()));
    }

    validate_key("customer", &request.customer)?;

    if request.lines.is_empty() || request.lines.len() > MAX_LINES {
        let problem = format!("lines must have 1 to {MAX_LINES} entries");
        return Err(Error::Invalid(problem));
    }
    for (index, line) in request.lines.iter().enumerate() {
        validate_key(&format!("lines[{index}].sku"), &line.sku)?;
        if line.quantity == 0 {
            let problem = format!("lines[{index}].quantity must be at least 1");
            return Err(Error::Invalid(problem));
        }
    }
    Ok(())
}
