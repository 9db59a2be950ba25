//! Turns errors into HTTP responses of the form `{"error": "..."}`.

use std::fmt::Display;
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware};
use serde_json::json;

use crate::Error;

/// A response with this status, and a body of the form `{"error": "..."}`.
pub fn refusal(status: StatusCode, error: impl Display) -> Response {
    let body = json!({ "error": error.to_string() });
    (status, Json(body)).into_response()
}

/// A [`refusal`] with a `Retry-After` header, which counts whole seconds.
pub(super) fn try_later(status: StatusCode, error: impl Display, pause: Duration) -> Response {
    let seconds = (pause.as_secs_f64().ceil() as u64).max(1);
    let mut response = refusal(status, error);
    response
        .headers_mut()
        .insert(header::RETRY_AFTER, HeaderValue::from(seconds));
    response
}

/// Each error gets the status that fits it. The body names the cause, unless the cause lies within
/// the service.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Stale { .. } => StatusCode::PRECONDITION_FAILED,
            Self::Blind => StatusCode::PRECONDITION_REQUIRED,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Busy { retry_after, .. } => {
                return try_later(StatusCode::SERVICE_UNAVAILABLE, self, retry_after);
            }
            _ => return server_error(&self),
        };
        refusal(status, self)
    }
}

/// Logs the cause and keeps it from the caller, because it may name hosts and tables.
fn server_error(error: &Error) -> Response {
    tracing::warn!(%error, "a request failed");
    if error.is_transient() {
        refusal(StatusCode::SERVICE_UNAVAILABLE, "try again later")
    } else {
        refusal(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request failed: see the service's log",
        )
    }
}

/// Turns the plain-text refusals of axum's own extractors and routing into `{"error": "..."}`.
pub fn json_errors(routes: Router) -> Router {
    routes.layer(middleware::map_response(plain_refusal_to_json))
}

async fn plain_refusal_to_json(response: Response) -> Response {
    let is_plain_text = match response.headers().get(header::CONTENT_TYPE) {
        Some(content_type) => content_type.as_bytes().starts_with(b"text/plain"),
        None => true,
    };
    if !response.status().is_client_error() || !is_plain_text {
        return response;
    }

    let (mut head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let error = if text.is_empty() {
        head.status.to_string()
    } else {
        String::from_utf8_lossy(&text).into_owned()
    };

    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    );
    Response::from_parts(head, json!({ "error": error }).to_string().into())
}
