//! One service of the checkout benchmark: `checkout-bench orders|inventory|payments PORT`.
//!
//! It uses the public API with default settings. `CHECKOUT_HANDLERS` is `entity` or `sql`.

mod entity;
mod flow;
mod sql;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use pavane::prelude::*;

use crate::flow::{Checkout, Order};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn failed(error: impl std::fmt::Display) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

async fn checkout(
    State(orders): State<Service>,
    Path(id): Path<String>,
    Json(order): Json<Order>,
) -> Result<Json<&'static str>, (StatusCode, String)> {
    let saga = orders
        .start::<Checkout>(&id, &order)
        .await
        .map_err(failed)?;
    Ok(Json(
        if saga.settled().await.map_err(failed)?.is_committed() {
            "confirmed"
        } else {
            "cancelled"
        },
    ))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    const USAGE: &str = "usage: checkout-bench orders|inventory|payments PORT";
    let [name, port] =
        <[String; 2]>::try_from(Vec::from_iter(std::env::args().skip(1))).or(Err(USAGE))?;
    let is_sql = std::env::var("CHECKOUT_HANDLERS").is_ok_and(|handlers| handlers == "sql");
    let service = Service::from_env(&name)?.shutdown(pavane::shutdown_signal());
    let service = if is_sql {
        service.set_up(sql::TABLES)
    } else {
        service
    };
    let (service, total) = match (name.as_str(), is_sql) {
        ("orders", false) => (service.handle(entity::Orders), None),
        ("orders", true) => (service.handle(sql::Orders), None),
        ("inventory", false) => (service.handle(entity::Inventory), Some("reserved")),
        ("inventory", true) => (service.handle(sql::Inventory), Some("reserved")),
        ("payments", false) => (service.handle(entity::Payments), Some("charged")),
        ("payments", true) => (service.handle(sql::Payments), Some("charged")),
        _ => return fatal(USAGE),
    };
    let service = service.spawn().await?;

    let totals = async move |State(service): State<Service>| {
        let totals = if is_sql {
            sql::totals(&service, total).await
        } else {
            entity::totals(&service, total).await
        };
        totals.map(Json).map_err(failed)
    };
    let routes = Router::new()
        .route("/checkout/{id}", post(checkout))
        .route("/totals", get(totals));
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(axum::serve(listener, routes.with_state(service.clone())).into_future());
    Ok(service.stopped().await?)
}
