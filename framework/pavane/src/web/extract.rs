//! Extractors for the routes that start sagas: the JSON body, and how long to wait for a verdict.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::refusal;
use crate::Error;
use crate::model::value::explain_mismatch;

const MAX_WAIT_SECONDS: f64 = 3600.0;

/// A JSON request body. Unlike axum's `Json`, it needs no content type, and may start with a
/// byte-order mark.
///
/// A body that is not JSON is refused with a 400, and JSON that does not fit `T` with a 422. The
/// refusal never quotes a secret field.
#[derive(Clone, Copy, Debug)]
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(IntoResponse::into_response)?;

        let body = pavane_protocol::Json(bytes);
        match body.parse() {
            Ok(value) => Ok(Self(value)),
            Err(error) => Err(unreadable_body::<T>(&body, &error)),
        }
    }
}

fn unreadable_body<T: DeserializeOwned>(
    body: &pavane_protocol::Json,
    error: &serde_json::Error,
) -> Response {
    let status = if error.is_data() {
        StatusCode::UNPROCESSABLE_ENTITY
    } else {
        StatusCode::BAD_REQUEST
    };
    let cause = explain_mismatch::<T>(body, error, false);
    refusal(
        status,
        format_args!("the body cannot be read as the JSON that is expected: {cause}"),
    )
}

/// How long a request asks to wait for its saga, from `?wait=SECONDS`. It is zero if not given.
///
/// Anything but a number from 0 to 3600 is refused with a 400.
#[derive(Clone, Copy, Debug)]
pub struct Wait(pub Duration);

#[derive(Deserialize)]
struct WaitQuery {
    #[serde(default)]
    wait: f64,
}

impl<S: Send + Sync> FromRequestParts<S> for Wait {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        match Query::<WaitQuery>::try_from_uri(&request.uri) {
            Ok(query) if (0.0..=MAX_WAIT_SECONDS).contains(&query.wait) => {
                Ok(Self(Duration::from_secs_f64(query.wait)))
            }
            _ => Err(Error::Invalid(format!(
                "wait must be a number of seconds, from 0 to {MAX_WAIT_SECONDS}"
            ))),
        }
    }
}
