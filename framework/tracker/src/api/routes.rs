//! The handlers of the JSON routes.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use pavane::Error;
use pavane::admin::CommandOutcome;
use pavane::protocol::{EventId, OperatorCommand, RunId};
use serde::Deserialize;

use super::{CommandRequest, KindList, ParkedList, SagaDetail, SagaList, Search, ServiceDetail};
use crate::app::App;
use crate::{detail, search, tables};

/// The most actions in one request.
const MAX_ACTIONS: usize = 1000;

/// How long a request waits for the services to answer its commands.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/api/sagas", get(sagas))
        .route("/api/sagas/{kind}/{id}", get(saga))
        .route("/api/kinds", get(kinds))
        .route("/api/parked", get(parked))
        .route("/api/services", get(services))
        .route("/api/orders", post(send_commands))
}

/// Chooses one run of a saga's id. Without it, the newest is meant.
#[derive(Deserialize)]
pub struct RunQuery {
    pub run: Option<RunId>,
}

/// Chooses a page of parked work. Without it, the first is meant.
#[derive(Deserialize)]
pub struct CursorQuery {
    pub cursor: Option<EventId>,
}

#[derive(Deserialize)]
struct IdQuery {
    id: String,
}

async fn sagas(
    State(app): State<Arc<App>>,
    Query(query): Query<Search>,
) -> Result<Json<SagaList>, Error> {
    Ok(Json(search::search(&mut app.db(), &query).await?))
}

async fn saga(
    State(app): State<Arc<App>>,
    Path((kind, id)): Path<(String, String)>,
    Query(query): Query<RunQuery>,
) -> Result<Json<SagaDetail>, Error> {
    let found = detail::find(&app, &kind, &id, query.run).await?;
    Ok(Json(detail::describe(&app, &found).await?))
}

async fn kinds(
    State(app): State<Arc<App>>,
    Query(query): Query<IdQuery>,
) -> Result<Json<KindList>, Error> {
    let kinds = detail::kinds_with_id(&app, &query.id).await?;
    Ok(Json(KindList { kinds }))
}

async fn parked(
    State(app): State<Arc<App>>,
    Query(query): Query<CursorQuery>,
) -> Result<Json<ParkedList>, Error> {
    let page = tables::parked::page(&mut app.db(), query.cursor).await?;
    Ok(Json(page))
}

async fn services(State(app): State<Arc<App>>) -> Result<Json<Vec<ServiceDetail>>, Error> {
    Ok(Json(app.services().await?))
}

/// It takes only `application/json`, which a form on another site cannot send.
async fn send_commands(
    State(app): State<Arc<App>>,
    Json(request): Json<CommandRequest>,
) -> Result<Json<Vec<CommandOutcome>>, Error> {
    if request.by.trim().is_empty() || request.why.trim().is_empty() {
        let message = "say who gives the command in `by`, and their reason in `why`";
        return Err(Error::Invalid(message.into()));
    }
    if request.actions.len() > MAX_ACTIONS {
        let message = format!("one request takes at most {MAX_ACTIONS} actions");
        return Err(Error::Invalid(message));
    }

    let mut commands = Vec::new();
    for (service, action) in request.actions {
        let mut command = OperatorCommand::new(&request.by, &request.why, action);
        command.seen = command.seen.or(request.seen);
        commands.push((service, command));
    }
    let outcomes = app.operator.send_commands(&commands, ANSWER_TIMEOUT);
    Ok(Json(outcomes.await?))
}
