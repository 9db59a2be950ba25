//! The routes for readiness and liveness probes.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};

use crate::{Health, Service};

pub(super) const READINESS: &str = "/healthz";
pub(super) const LIVENESS: &str = "/livez";

/// Two routes: `GET /healthz` answers 200 while every service is ready, and `GET /livez` while
/// every service is live.
///
/// Otherwise they answer 503. The body always holds each service's [`Health`].
pub fn probes(services: Vec<Service>) -> Router {
    let route = |passes: fn(&Health) -> bool| {
        let services = services.clone();
        get(async move || report(&services, passes))
    };
    Router::new()
        .route(READINESS, route(|health| health.ready))
        .route(LIVENESS, route(|health| health.live))
}

fn report(services: &[Service], passes: fn(&Health) -> bool) -> Response {
    let health: BTreeMap<&str, Health> = services
        .iter()
        .map(|service| (service.name(), service.health()))
        .collect();
    let status = if health.values().all(passes) {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (status, Json(health)).into_response()
}
