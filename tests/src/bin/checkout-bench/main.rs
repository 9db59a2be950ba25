//! One service of the checkout benchmark: `checkout-bench orders|inventory|payments PORT`.
//!
//! It uses the public API with default settings. The steps are entity handlers, or SQL handlers if
//! `CHECKOUT_HANDLERS` is `sql`. The load generator posts orders to `/checkout/{id}`, and
//! afterwards reads `/totals` from each service to check that no work was lost or repeated.

mod entity;
mod flow;
mod sql;

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use pavane::ServiceBuilder;
use pavane::prelude::*;
use tokio::net::TcpListener;

use crate::flow::{Checkout, Order};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const USAGE: &str = "usage: checkout-bench orders|inventory|payments PORT";

/// Which of the two implementations of the steps runs.
#[derive(Clone, Copy)]
enum Handlers {
    Entity,
    Sql,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, port] = arguments.as_slice() else {
        return fatal(USAGE);
    };
    let handlers = match std::env::var("CHECKOUT_HANDLERS").as_deref() {
        Ok("sql") => Handlers::Sql,
        _ => Handlers::Entity,
    };

    let builder = Service::from_env(name)?.shutdown(pavane::shutdown_signal());
    let service = add_handlers(builder, name, handlers)?.spawn().await?;

    let routes = Router::new()
        .route("/checkout/{id}", post(checkout))
        .route("/totals", get(move |state| get_totals(state, handlers)))
        .with_state(service.clone());
    let listener = TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    let listener = listener.tap_io(|socket| {
        let _ = socket.set_nodelay(true);
    });
    tokio::spawn(axum::serve(listener, routes).into_future());

    Ok(service.stopped().await?)
}

fn add_handlers(builder: ServiceBuilder, name: &str, handlers: Handlers) -> Result<ServiceBuilder> {
    match handlers {
        Handlers::Entity => match name {
            "orders" => Ok(builder.handle(entity::Orders)),
            "inventory" => Ok(builder.handle(entity::Inventory)),
            "payments" => Ok(builder.handle(entity::Payments)),
            _ => fatal(USAGE),
        },
        Handlers::Sql => {
            let builder = builder.set_up(sql::TABLES);
            match name {
                "orders" => Ok(builder.handle(sql::Orders)),
                "inventory" => Ok(builder.handle(sql::Inventory)),
                "payments" => Ok(builder.handle(sql::Payments)),
                _ => fatal(USAGE),
            }
        }
    }
}

/// Starts a checkout, and answers once every step has completed or compensated.
async fn checkout(
    State(orders): State<Service>,
    Path(id): Path<String>,
    Json(order): Json<Order>,
) -> Result<Json<&'static str>, (StatusCode, String)> {
    let start = orders.start::<Checkout>(&id, &order);
    let saga = start.await.map_err(internal_error)?;
    let verdict = saga.settled().await.map_err(internal_error)?;

    if verdict.is_committed() {
        Ok(Json("confirmed"))
    } else {
        Ok(Json("cancelled"))
    }
}

async fn get_totals(
    State(service): State<Service>,
    handlers: Handlers,
) -> Result<Json<BTreeMap<String, i64>>, (StatusCode, String)> {
    let totals = totals(&service, handlers).await.map_err(internal_error)?;
    Ok(Json(totals))
}

/// `inventory` reports the units reserved, `payments` the cents charged, and `orders` the number of
/// orders in each status.
async fn totals(service: &Service, handlers: Handlers) -> Result<BTreeMap<String, i64>> {
    let label = match service.name() {
        "inventory" => "reserved",
        "payments" => "charged",
        _ => {
            return match handlers {
                Handlers::Entity => entity::orders_by_status(service).await,
                Handlers::Sql => sql::orders_by_status(service).await,
            };
        }
    };
    let sum = match handlers {
        Handlers::Entity => entity::sum_of_totals(service).await?,
        Handlers::Sql => sql::sum_of_totals(service).await?,
    };
    Ok(BTreeMap::from([(label.to_owned(), sum)]))
}

fn internal_error(error: impl std::fmt::Display) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
