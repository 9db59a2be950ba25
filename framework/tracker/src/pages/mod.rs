//! The pages. They are drawn on the server, which escapes every text, and fetch themselves again when told to.

mod flows;
mod overview;
mod parked;
mod parts;
mod plan;
mod saga;
mod sagas;
mod services;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::StreamExt;
use maud::{DOCTYPE, Markup, html};
use pavane::Error;

use crate::App;

/// A page is fetched at most this often, and at least every few seconds, since ages and vitals change with no event.
const LEAST_PAUSE: Duration = Duration::from_millis(750);
const MOST_PAUSE: Duration = Duration::from_secs(3);

pub fn routes() -> Router<Arc<App>> {
    let asset =
        |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(overview::page))
        .route("/flows", get(flows::page))
        .route("/sagas", get(sagas::page))
        .route("/sagas/{kind}/{id}", get(saga::page))
        .route("/parked", get(parked::page))
        .route("/services", get(services::page))
        .route("/changes", get(changes))
        .route(
            "/style.css",
            asset("text/css", include_str!("../assets/style.css")),
        )
        .route(
            "/live.js",
            asset("text/javascript", include_str!("../assets/live.js")),
        )
        .route(
            "/icon.svg",
            asset("image/svg+xml", include_str!("../assets/icon.svg")),
        )
}

async fn changes(State(app): State<Arc<App>>) -> impl IntoResponse {
    let shutdown = app.shutdown.clone().cancelled_owned();
    let ticks = futures_util::stream::unfold(app, async |app| {
        let folded = app.folded.notified();
        tokio::time::sleep(LEAST_PAUSE).await;
        let _ = tokio::time::timeout(MOST_PAUSE, folded).await;
        Some((
            Ok::<_, std::convert::Infallible>(Event::default().data("changed")),
            app,
        ))
    });
    Sse::new(ticks.take_until(shutdown))
}

/// Wraps a page's content, or the error that kept it from being drawn.
fn frame(app: &App, section: &str, title: &str, content: Result<Markup, Error>) -> Response {
    let status = content
        .as_ref()
        .err()
        .map(|error| error.clone().into_response().status())
        .unwrap_or_default();
    let content = content.unwrap_or_else(|error| html! { h1 { (title) } p.notice.bad { (error) } });
    let sections = [
        ("/", "Overview"),
        ("/sagas", "Sagas"),
        ("/flows", "Flows"),
        ("/parked", "Parked"),
        ("/services", "Services"),
    ];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Pavane" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/style.css";
                script src="/live.js" defer {}
            }
            body {
                header {
                    a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "Pavane" }
                    nav { @for (path, name) in sections { a href=(path) aria-current=[(name == section).then_some("page")] { (name) } } }
                    form action="/sagas" role="search" { input type="search" name="q" placeholder="Find a saga" aria-label="Find a saga"; }
                    span.muted title="Namespace" { (app.namespace) }
                    span #live { "live" }
                    button #theme type="button" aria-label="Switch between light and dark" { "◐" }
                }
                p #outcome.notice role="status" hidden {}
                main { (content) }
                dialog {
                    form method="dialog" {
                        h2 {}
                        p.muted #effect {}
                        label { "Your name" input name="by" required; }
                        label { "Why" input name="why" required; }
                        fieldset #answer {
                            label { "The step" select name="ending" { option { "succeeded" } option { "rejected" } } }
                            label { "With this event body (JSON)" textarea name="body" rows="5" { "{}" } }
                        }
                        .actions { button.primary value="send" { "Send the order" } button value="cancel" formnovalidate { "Cancel" } }
                    }
                }
            }
        }
    };
    (status, page).into_response()
}
