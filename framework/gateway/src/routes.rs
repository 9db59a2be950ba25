//! The routes by which callers start, read and cancel sagas, and participants finish steps and join.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use pavane::__private::{Untyped, UntypedStatus};
use pavane::protocol::{Cause, Json, RawVerdict, saga_path};
use pavane::web::{Body, Wait};
use pavane::{Cancellation, Error, Finish, Service, Token};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::file::Saga;

pub struct Gateway {
    pub service: Service,
    pub sagas: Arc<[Saga]>,
    pub url: String,
}

type Shared = State<Arc<Gateway>>;

#[derive(Deserialize)]
struct Run {
    run: Option<Token>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ending {
    Succeeded(Json),
    Rejected(Json),
}

#[derive(Serialize)]
struct Standing<'a> {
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

pub fn routes(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/sagas/{kind}/{id}", put(start).get(show).delete(cancel))
        .route("/sagas/{kind}/{id}/steps/{step}", put(finish))
        .route("/sagas/{kind}/{id}/guests/{guest}", put(join))
        .route(
            "/openapi.json",
            get(async || ([(CONTENT_TYPE, "application/json")], crate::OPENAPI)),
        )
        .with_state(gateway)
}

impl Gateway {
    fn saga(&self, kind: &str) -> Result<(&Saga, Untyped<'_>), Error> {
        let saga = self
            .sagas
            .iter()
            .find(|saga| saga.info.kind.eq_ignore_ascii_case(kind));
        let saga = saga.ok_or_else(|| {
            Error::NotFound(format!(
                "the gateway's file has no saga of the kind {kind:?}"
            ))
        })?;
        Ok((saga, Untyped::new(&self.service, saga.info)))
    }

    fn owned(&self, kind: &str) -> Result<(&Saga, Untyped<'_>), Error> {
        let found = self.saga(kind)?;
        let elsewhere = || {
            Error::NotFound(format!(
                "{kind:?} sagas are owned by another service, so they are started, read and cancelled there"
            ))
        };
        found
            .0
            .steps
            .iter()
            .any(|&(index, _)| index == 0)
            .then_some(found)
            .ok_or_else(elsewhere)
    }

    fn standing(
        &self,
        kind: &str,
        id: &str,
        UntypedStatus {
            run,
            decision,
            is_settled,
            ..
        }: &UntypedStatus,
    ) -> Response {
        let (status, cause) = match (decision, is_settled) {
            (None, _) => ("running", None),
            (Some(RawVerdict::Commit), false) => ("completing", None),
            (Some(RawVerdict::Commit), true) => ("completed", None),
            (Some(RawVerdict::Abort(cause)), false) => ("compensating", Some(cause)),
            (Some(RawVerdict::Abort(cause)), true) => ("compensated", Some(cause)),
        };
        let (reason, rejection) = match cause {
            None => (None, None),
            Some(Cause::Rejected(event)) => {
                let mut masked = event.clone();
                masked.mask();
                (
                    Some("rejected"),
                    Some(Rejection {
                        event: &event.name,
                        body: masked.body,
                    }),
                )
            }
            Some(Cause::Deadline(_)) => (Some("deadline"), None),
            Some(Cause::Requested { .. }) => (Some("requested"), None),
            Some(_) => (Some("failed"), None),
        };
        axum::Json(Standing {
            saga: format!("{}{}?run={run}", self.url, saga_path(kind, id)),
            kind,
            id,
            status,
            reason,
            rejection,
        })
        .into_response()
    }
}

async fn start(
    State(gateway): Shared,
    Path((kind, id)): Path<(String, String)>,
    wait: Wait,
    Body(request): Body<Json>,
) -> Result<Response, Error> {
    let (saga, sagas) = gateway.owned(&kind)?;
    let (status, is_new) = sagas.start(&id, request, wait.0).await?;
    Ok((
        if is_new {
            StatusCode::CREATED
        } else {
            StatusCode::OK
        },
        gateway.standing(saga.info.kind, &id, &status),
    )
        .into_response())
}

async fn show(
    State(gateway): Shared,
    Path((kind, id)): Path<(String, String)>,
    wait: Wait,
) -> Result<Response, Error> {
    let (saga, sagas) = gateway.owned(&kind)?;
    Ok(gateway.standing(saga.info.kind, &id, &sagas.status(&id, wait.0).await?))
}

async fn cancel(
    State(gateway): Shared,
    Path((kind, id)): Path<(String, String)>,
) -> Result<Response, Error> {
    let answer = gateway
        .owned(&kind)?
        .1
        .cancel(&id, "asked for over HTTP")
        .await?;
    let (status, error) = match answer {
        Cancellation::Aborted => (StatusCode::OK, None),
        Cancellation::Pending => (StatusCode::ACCEPTED, None),
        Cancellation::TooLate => (
            StatusCode::CONFLICT,
            Some("the saga is past its point of no return"),
        ),
        Cancellation::Unknown => (
            StatusCode::NOT_FOUND,
            Some(
                "no saga has this id: it has not started and now will not, or it ended long ago and is forgotten",
            ),
        ),
    };
    Ok(respond(status, json!({ "cancellation": answer }), error))
}

fn finished(answer: Finish) -> Response {
    let (status, error) = match answer {
        Finish::Accepted | Finish::Duplicate => (StatusCode::OK, None),
        // The result is kept, so the caller has nothing to repeat, but it may never count.
        Finish::Unknown => (StatusCode::ACCEPTED, None),
        Finish::Conflict => (
            StatusCode::CONFLICT,
            Some("the step already has the opposite result, which stands"),
        ),
        Finish::TooLate => (StatusCode::CONFLICT, Some("the saga has been aborted")),
    };
    respond(status, json!({ "result": answer }), error)
}

fn respond(status: StatusCode, mut body: Value, error: Option<&str>) -> Response {
    if let Some(error) = error {
        body["error"] = error.into();
    }
    (status, axum::Json(body)).into_response()
}

async fn finish(
    State(gateway): Shared,
    Path((kind, _, step)): Path<(String, String, String)>,
    Query(Run { run }): Query<Run>,
    Body(ending): Body<Ending>,
) -> Result<Response, Error> {
    let (saga, sagas) = gateway.saga(&kind)?;
    let index = saga
        .info
        .plan()
        .find(&step)
        .filter(|index| saga.steps.iter().any(|(served, _)| served == index));
    let index =
        index.ok_or_else(|| Error::NotFound(format!("the gateway serves no step {step:?}")))?;
    let run = run.ok_or_else(|| {
        Error::Invalid("use the `callback` of the call as it is, with its `run`".into())
    })?;
    let result = match ending {
        Ending::Succeeded(body) => Ok(body),
        Ending::Rejected(body) => Err(body),
    };
    sagas.finish(index, run, result).await.map(finished)
}

async fn join(
    State(gateway): Shared,
    Path((kind, id, guest)): Path<(String, String, String)>,
    Query(Run { run }): Query<Run>,
    Body(body): Body<Json>,
) -> Result<Response, Error> {
    let (saga, sagas) = gateway.saga(&kind)?;
    let found = saga.guests.iter().find(|(name, ..)| *name == guest);
    let (name, joined, _) = found
        .ok_or_else(|| Error::NotFound(format!("the gateway's file has no guest {guest:?}")))?;
    sagas
        .join(name, &id, run, joined.payload(body))
        .await
        .map(finished)
}
