//! The JSON routes.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use pavane::Error;
use pavane::protocol::{EventId, OperatorCommand, RunId};
use serde::Deserialize;

use crate::{App, Orders, Outcome, ParkedList, SagaDetail, SagaList, Search, ServiceDetail};

const MAX_ORDERS: usize = 1000;
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/api/sagas", get(sagas))
        .route("/api/sagas/{kind}/{id}", get(saga))
        .route("/api/parked", get(parked))
        .route("/api/services", get(services))
        .route("/api/orders", post(orders))
}

#[derive(Deserialize)]
pub struct WhichRun {
    pub run: Option<RunId>,
}

#[derive(Deserialize)]
pub struct Page {
    pub cursor: Option<EventId>,
}

async fn sagas(
    State(app): State<Arc<App>>,
    Query(search): Query<Search>,
) -> Result<Json<SagaList>, Error> {
    app.search(&search).await.map(Json)
}

async fn saga(
    State(app): State<Arc<App>>,
    Path((kind, id)): Path<(String, String)>,
    Query(which): Query<WhichRun>,
) -> Result<Json<SagaDetail>, Error> {
    Ok(Json(app.picture(&kind, &id, which.run).await?.1))
}

async fn parked(
    State(app): State<Arc<App>>,
    Query(page): Query<Page>,
) -> Result<Json<ParkedList>, Error> {
    app.parked(page.cursor).await.map(Json)
}

async fn services(State(app): State<Arc<App>>) -> Result<Json<Vec<ServiceDetail>>, Error> {
    app.services().await.map(Json)
}

/// It takes only `application/json`, which no other site's form can send.
async fn orders(
    State(app): State<Arc<App>>,
    Json(Orders {
        by,
        why,
        actions,
        seen,
    }): Json<Orders>,
) -> Result<Json<Vec<Outcome>>, Error> {
    if by.trim().is_empty() || why.trim().is_empty() {
        return Err(Error::Invalid(
            "say who gives the order in `by`, and their reason in `why`".into(),
        ));
    } else if actions.len() > MAX_ORDERS {
        return Err(Error::Invalid(format!(
            "one request takes at most {MAX_ORDERS} actions"
        )));
    }
    let mut orders = Vec::new();
    for (service, action) in actions {
        let mut order = OperatorCommand::new(&by, &why, action);
        order.seen = order.seen.or(seen);
        orders.push((service, order));
    }
    let answers = app
        .operator
        .send_commands(&orders, ANSWER_PATIENCE)
        .await?
        .into_iter();
    Ok(Json(answers.map(Outcome::from).collect()))
}
