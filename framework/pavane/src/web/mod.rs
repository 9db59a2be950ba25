//! Helpers for `axum` routes in front of a service: a server with limits, JSON errors, trace context and probes.

mod activity;
mod admission;
mod guard;
mod server;

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, MatchedPath, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
pub use guard::Guard;
use opentelemetry::context::FutureExt;
use pavane_protocol::Trace;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpListener;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::ErrorKind;
use crate::model::value::secret;
use crate::{CancellationToken, Error, Health, HttpLimits, Service, model::trace};

const READINESS: &str = "/healthz";
const LIVENESS: &str = "/livez";
const MAX_WAIT_SECONDS: f64 = 3600.0;

/// An answer of the form `{"error": "..."}`.
pub fn refusal(status: StatusCode, error: impl std::fmt::Display) -> Response {
    (status, Json(json!({ "error": error.to_string() }))).into_response()
}

/// A [`refusal`] with a `Retry-After` header.
fn try_later(status: StatusCode, error: impl std::fmt::Display, pause: Duration) -> Response {
    let seconds = (pause.as_secs_f64().ceil() as u64).max(1);
    (
        [(header::RETRY_AFTER, HeaderValue::from(seconds))],
        refusal(status, error),
    )
        .into_response()
}

/// Each error gets the status that fits it, and a body that names its cause.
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
            _ if self.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        if status.is_server_error() {
            // The cause may name hosts and tables, which are no business of the caller's.
            tracing::warn!(error = %self, "a request failed");
            return refusal(
                status,
                if self.is_transient() {
                    "try again later"
                } else {
                    "the request failed: see the service's log"
                },
            );
        }
        refusal(status, self)
    }
}

/// A JSON request body. Unlike axum's `Json`, it needs no content type, and may start with a byte-order mark.
#[derive(Clone, Copy, Debug)]
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(IntoResponse::into_response)?;
        let body = pavane_protocol::Json(bytes);
        body.parse().map(Self).map_err(|error| {
            let status = if error.is_data() {
                StatusCode::UNPROCESSABLE_ENTITY
            } else {
                StatusCode::BAD_REQUEST
            };
            let cause = secret::explain::<T>(&body, &error, false);
            refusal(
                status,
                format_args!("the body cannot be read as the JSON that is expected: {cause}"),
            )
        })
    }
}

/// How long a request asks to wait for its saga, from `?wait=SECONDS`. It is zero if not given, and at most an hour.
#[derive(Clone, Copy, Debug)]
pub struct Wait(pub Duration);

impl<S: Send + Sync> FromRequestParts<S> for Wait {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        #[derive(serde::Deserialize)]
        struct Seconds {
            #[serde(default)]
            wait: f64,
        }
        let seconds = Query::<Seconds>::try_from_uri(&request.uri)
            .ok()
            .filter(|it| (0.0..=MAX_WAIT_SECONDS).contains(&it.wait));
        seconds
            .map(|it| Self(Duration::from_secs_f64(it.wait)))
            .ok_or_else(|| {
                Error::Invalid("wait must be a number of seconds, from 0 to 3600".into())
            })
    }
}

/// Gives every route a span that continues the caller's trace, so that each saga joins the trace of its request.
pub fn traced(routes: Router) -> Router {
    routes.route_layer(middleware::from_fn(async |request: Request, next: Next| {
        let (method, route) = (
            request.method(),
            request
                .extensions()
                .get::<MatchedPath>()
                .map_or("", MatchedPath::as_str),
        );
        let span = tracing::info_span!(
            "request",
            otel.name = format!("{method} {route}"),
            otel.kind = "server"
        );
        let headers = request
            .headers()
            .iter()
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let context = trace::context(&Trace::from_headers(headers));
        match span.set_parent(context.clone()) {
            Ok(()) => next.run(request).instrument(span).await,
            // No tracer is installed, so the caller's context is passed on as it is.
            Err(_) => {
                next.run(request)
                    .instrument(span)
                    .with_context(context)
                    .await
            }
        }
    }))
}

/// Turns the plain-text refusals of axum's own extractors and routing into `{"error": "..."}`.
pub fn json_errors(routes: Router) -> Router {
    routes.layer(middleware::map_response(async |response: Response| {
        let kind = response.headers().get(header::CONTENT_TYPE);
        if !response.status().is_client_error()
            || kind.is_some_and(|kind| !kind.as_bytes().starts_with(b"text/plain"))
        {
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
    }))
}

/// `GET /healthz`, which is 200 while every service is ready, and `GET /livez`, which is while each is live.
pub fn probes(services: Vec<Service>) -> Router {
    let probe = |passes: fn(&Health) -> bool| {
        let services = services.clone();
        get(async move || {
            let health = std::collections::BTreeMap::from_iter(
                services
                    .iter()
                    .map(|service| (service.name(), service.health())),
            );
            let status = if health.values().all(passes) {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            };
            (status, Json(health)).into_response()
        })
    };
    Router::new()
        .route(READINESS, probe(|health| health.ready))
        .route(LIVENESS, probe(|health| health.live))
}

/// Listens on an address, such as `127.0.0.1:8080`.
pub async fn listen(address: &str) -> Result<TcpListener, Error> {
    TcpListener::bind(address.trim()).await.map_err(|error| {
        Error::new(
            ErrorKind::InvalidSetting,
            format!("cannot listen on {address}: {error}"),
        )
    })
}

/// As [`serve_within`], with the default limits.
pub async fn serve(listener: TcpListener, routes: Router, shutdown: CancellationToken) {
    serve_within(listener, routes, HttpLimits::default(), shutdown).await
}

/// Serves routes over HTTP/1 and HTTP/2 until the token is cancelled, and then gives the requests in flight a moment to
/// finish.
///
/// A route is called once the request's whole body has arrived. A request that is past a limit never reaches its route:
/// it gets a 503 with `Retry-After`, or a 408 if its body is too slow, or a 413 if that could never fit. The
/// [`probes`] are answered all the same.
///
/// ```no_run
/// # async fn run(routes: axum::Router) -> Result<(), pavane::Error> {
/// let mut limits = pavane::Config::from_env()?.http;
/// limits.max_bytes = 256 << 20;
/// let listener = pavane::web::listen("127.0.0.1:8080").await?;
/// pavane::web::serve_within(listener, routes, limits, pavane::shutdown_signal()).await;
/// # Ok(()) }
/// ```
pub async fn serve_within(
    listener: TcpListener,
    routes: Router,
    limits: HttpLimits,
    shutdown: CancellationToken,
) {
    server::run(listener, routes, limits, shutdown).await
}

/// As [`serve_within`], with the limits in the service's settings, for as long as it runs. It tells why it stopped.
pub async fn serve_with(
    listener: TcpListener,
    routes: Router,
    service: &Service,
) -> Result<(), Error> {
    let shared = &service.shared;
    tokio::join!(
        service.stopped(),
        serve_within(
            listener,
            routes,
            shared.service.config.http,
            shared.lifecycle.killed.clone()
        )
    )
    .0
}
