//! The pages. They are drawn on the server, which escapes every text.
//!
//! A page keeps itself current: its script listens to `/changes`, and fetches the page again at
//! each message. To add a page, write a module with a `page` handler that ends in
//! [`layout::render`], give it a route here, and list it in [`layout::Section`].

mod flows;
mod format;
mod layout;
mod overview;
mod parked;
mod parts;
mod plan_drawing;
mod saga;
mod sagas;
mod services;
mod timeline;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use axum::routing::{MethodRouter, get};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::app::App;

/// The least time between two refreshes of a page.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(750);

/// How much longer a refresh waits for an event. Ages and vitals change without one.
const MAX_WAIT_FOR_CHANGE: Duration = Duration::from_secs(3);

const STYLE: &str = include_str!("../assets/style.css");
const SCRIPT: &str = include_str!("../assets/live.js");
const ICON: &str = include_str!("../assets/icon.svg");

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/", get(overview::page))
        .route("/flows", get(flows::page))
        .route("/sagas", get(sagas::page))
        .route("/sagas/{kind}/{id}", get(saga::page))
        .route("/parked", get(parked::page))
        .route("/services", get(services::page))
        .route("/changes", get(changes))
        .route("/style.css", asset("text/css", STYLE))
        .route("/live.js", asset("text/javascript", SCRIPT))
        .route("/icon.svg", asset("image/svg+xml", ICON))
}

fn asset(content_type: &'static str, text: &'static str) -> MethodRouter<Arc<App>> {
    get(async move || ([(CONTENT_TYPE, content_type)], text))
}

/// Server-sent events, each of which tells a page to refresh.
async fn changes(State(app): State<Arc<App>>) -> impl IntoResponse {
    let shutdown = app.shutdown.clone().cancelled_owned();
    let events = stream::unfold(app, async |app| {
        wait_for_change(&app).await;
        let event = Event::default().data("changed");
        Some((Ok::<_, Infallible>(event), app))
    });
    Sse::new(events.take_until(shutdown))
}

async fn wait_for_change(app: &App) {
    // This comes before the sleep, so that a change during the sleep is noticed.
    let changed = app.changed.notified();
    sleep(MIN_REFRESH_INTERVAL).await;
    let _ = timeout(MAX_WAIT_FOR_CHANGE, changed).await;
}
