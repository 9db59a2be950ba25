//! The routes by which callers start, read and cancel sagas, and by which participants finish steps
//! and join as guests.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use pavane::dynamic::{SagaClient, SagaStatus, StepResult};
use pavane::protocol::{Cause, Json, RawVerdict, saga_path};
use pavane::web::{Body, Wait};
use pavane::{Cancellation, Error, Finish, Service, Token};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::file::Saga;

/// What the routes share.
pub struct Gateway {
    pub service: Service,
    pub sagas: Arc<[Saga]>,
    /// The URL at which others reach the gateway.
    pub url: String,
}

pub fn routes(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/sagas/{kind}/{id}", put(start).get(show).delete(cancel))
        .route("/sagas/{kind}/{id}/steps/{step}", put(finish))
        .route("/sagas/{kind}/{id}/guests/{guest}", put(join))
        .route("/openapi.json", get(openapi))
        .with_state(gateway)
}

/// The query that names one run of a saga.
#[derive(Deserialize)]
struct RunQuery {
    run: Option<Token>,
}

/// The body with which a participant finishes a waiting step.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ResultBody {
    Succeeded(Json),
    Rejected(Json),
}

/// The body that describes a saga.
#[derive(Serialize)]
struct StatusBody<'a> {
    saga: String,
    kind: &'a str,
    id: &'a str,
    status: &'a str,
    reason: Option<&'a str>,
    rejection: Option<Rejection<'a>>,
}

#[derive(Serialize)]
struct Rejection<'a> {
    event: &'a str,
    body: Json,
}

impl Gateway {
    fn saga(&self, kind: &str) -> Result<&Saga, Error> {
        let mut sagas = self.sagas.iter();
        let found = sagas.find(|saga| saga.definition.kind().eq_ignore_ascii_case(kind));
        found.ok_or_else(|| {
            Error::NotFound(format!(
                "the gateway's file has no saga of the kind {kind:?}"
            ))
        })
    }

    fn owned_saga(&self, kind: &str) -> Result<&Saga, Error> {
        let saga = self.saga(kind)?;
        if !saga.is_owned() {
            return Err(Error::NotFound(format!(
                "{kind:?} sagas are owned by another service, so they are started, read and \
                 cancelled there"
            )));
        }
        Ok(saga)
    }

    fn client<'a>(&'a self, saga: &'a Saga) -> SagaClient<'a> {
        SagaClient::new(&self.service, &saga.definition)
    }

    fn describe(&self, saga: &Saga, id: &str, status: &SagaStatus) -> Response {
        let kind = saga.definition.kind();
        let cause = match &status.verdict {
            Some(RawVerdict::Abort(cause)) => Some(cause),
            _ => None,
        };
        let body = StatusBody {
            saga: format!("{}{}?run={}", self.url, saga_path(kind, id), status.run),
            kind,
            id,
            status: status_word(status),
            reason: cause.map(reason_word),
            rejection: cause.and_then(masked_rejection),
        };
        axum::Json(body).into_response()
    }
}

fn status_word(status: &SagaStatus) -> &'static str {
    match &status.verdict {
        None => "running",
        Some(RawVerdict::Commit) if status.is_settled => "completed",
        Some(RawVerdict::Commit) => "completing",
        Some(RawVerdict::Abort(_)) if status.is_settled => "compensated",
        Some(RawVerdict::Abort(_)) => "compensating",
    }
}

fn reason_word(cause: &Cause) -> &'static str {
    match cause {
        Cause::Rejected(_) => "rejected",
        Cause::Deadline(_) => "deadline",
        Cause::Requested { .. } => "requested",
        Cause::Failed { .. } | Cause::Parent => "failed",
    }
}

fn masked_rejection(cause: &Cause) -> Option<Rejection<'_>> {
    let Cause::Rejected(event) = cause else {
        return None;
    };
    let mut masked = event.clone();
    masked.mask();
    Some(Rejection {
        event: &event.name,
        body: masked.body,
    })
}

async fn openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], crate::OPENAPI)
}

async fn start(
    State(gateway): State<Arc<Gateway>>,
    Path((kind, id)): Path<(String, String)>,
    Wait(wait): Wait,
    Body(request): Body<Json>,
) -> Result<Response, Error> {
    let saga = gateway.owned_saga(&kind)?;
    let started = gateway.client(saga).start(&id, request, wait).await?;

    let code = if started.is_new {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((code, gateway.describe(saga, &id, &started.status)).into_response())
}

async fn show(
    State(gateway): State<Arc<Gateway>>,
    Path((kind, id)): Path<(String, String)>,
    Wait(wait): Wait,
) -> Result<Response, Error> {
    let saga = gateway.owned_saga(&kind)?;
    let status = gateway.client(saga).status(&id, wait).await?;
    Ok(gateway.describe(saga, &id, &status))
}

async fn cancel(
    State(gateway): State<Arc<Gateway>>,
    Path((kind, id)): Path<(String, String)>,
) -> Result<Response, Error> {
    let saga = gateway.owned_saga(&kind)?;
    let answer = gateway
        .client(saga)
        .cancel(&id, "asked for over HTTP")
        .await?;

    let body = json!({ "cancellation": answer });
    Ok(match answer {
        Cancellation::Aborted => respond(StatusCode::OK, body),
        Cancellation::Pending => respond(StatusCode::ACCEPTED, body),
        Cancellation::TooLate => refuse(
            StatusCode::CONFLICT,
            body,
            "the saga is past its point of no return",
        ),
        Cancellation::Unknown => refuse(
            StatusCode::NOT_FOUND,
            body,
            "no saga has this id: it has not started and now will not, or it ended long ago and \
             is forgotten",
        ),
    })
}

async fn finish(
    State(gateway): State<Arc<Gateway>>,
    Path((kind, _id, step)): Path<(String, String, String)>,
    Query(query): Query<RunQuery>,
    Body(result): Body<ResultBody>,
) -> Result<Response, Error> {
    let saga = gateway.saga(&kind)?;
    let index = match saga.definition.plan().find(&step) {
        Some(index) if saga.steps.contains_key(&index) => index,
        _ => {
            return Err(Error::NotFound(format!(
                "the gateway serves no step {step:?}"
            )));
        }
    };
    let Some(run) = query.run else {
        let advice = "use the `callback` of the call as it is, with its `run`";
        return Err(Error::Invalid(advice.into()));
    };

    let result = match result {
        ResultBody::Succeeded(body) => StepResult::Succeeded(body),
        ResultBody::Rejected(body) => StepResult::Rejected(body),
    };
    let answer = gateway.client(saga).finish(index, run, result).await?;
    Ok(finish_response(answer))
}

async fn join(
    State(gateway): State<Arc<Gateway>>,
    Path((kind, id, name)): Path<(String, String, String)>,
    Query(query): Query<RunQuery>,
    Body(body): Body<Json>,
) -> Result<Response, Error> {
    let saga = gateway.saga(&kind)?;
    let Some(guest) = saga.guests.iter().find(|guest| guest.name == name) else {
        return Err(Error::NotFound(format!(
            "the gateway's file has no guest {name:?}"
        )));
    };

    let event = guest.event.payload(body);
    let answer = gateway
        .client(saga)
        .join(&name, &id, query.run, event)
        .await?;
    Ok(finish_response(answer))
}

fn finish_response(answer: Finish) -> Response {
    let body = json!({ "result": answer });
    match answer {
        Finish::Accepted | Finish::Duplicate => respond(StatusCode::OK, body),
        // The result is kept, so the caller has nothing to repeat, but it may never count.
        Finish::Unknown => respond(StatusCode::ACCEPTED, body),
        Finish::Conflict => {
            let error = "the step already has the opposite result, which stands";
            refuse(StatusCode::CONFLICT, body, error)
        }
        Finish::TooLate => refuse(StatusCode::CONFLICT, body, "the saga has been aborted"),
    }
}

fn respond(status: StatusCode, body: Value) -> Response {
    (status, axum::Json(body)).into_response()
}

fn refuse(status: StatusCode, mut body: Value, error: &str) -> Response {
    body["error"] = error.into();
    respond(status, body)
}
