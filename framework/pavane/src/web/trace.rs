//! Continues a caller's trace in the span of its request.

use axum::Router;
use axum::extract::{MatchedPath, Request};
use axum::middleware::{self, Next};
use axum::response::Response;
use opentelemetry::context::FutureExt;
use pavane_protocol::Trace;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::model::trace;

/// Gives every route a span that continues the caller's trace, so that each saga joins the trace of
/// its request.
pub fn traced(routes: Router) -> Router {
    routes.route_layer(middleware::from_fn(run_in_span))
}

async fn run_in_span(request: Request, next: Next) -> Response {
    let span = span_of(&request);
    let headers = request
        .headers()
        .iter()
        .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let context = trace::context(&Trace::from_headers(headers));

    let has_tracer = span.set_parent(context.clone()).is_ok();
    let response = next.run(request).instrument(span);
    if has_tracer {
        response.await
    } else {
        // No span records the caller's context, so the context itself is passed on.
        response.with_context(context).await
    }
}

fn span_of(request: &Request) -> Span {
    let method = request.method();
    let route = request
        .extensions()
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str);
    tracing::info_span!(
        "request",
        otel.name = format!("{method} {route}"),
        otel.kind = "server"
    )
}
