//! The search for sagas.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::Status;

use super::parts::{escaped, saga_table};
use crate::{App, Search};

pub async fn page(State(app): State<Arc<App>>, Query(search): Query<Search>) -> Response {
    super::frame(&app, "Sagas", "Sagas", content(&app, search).await)
}

async fn content(app: &App, search: Search) -> Result<Markup, Error> {
    let (found, tallies) = (app.search(&search).await, app.tallies(0).await?);
    let Search {
        kind,
        status,
        q,
        awaits,
        since,
        until,
        limit,
        ..
    } = &search;
    let same = [
        ("q", q),
        ("kind", kind),
        ("status", status),
        ("awaits", awaits),
        ("since", since),
        ("until", until),
        ("limit", limit),
    ];
    let same = String::from_iter(
        same.iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("{name}={}&", escaped(value))),
    );
    Ok(html! {
        h1 { "Sagas" }
        form.filters {
            label.wide { "Id or searchable field" input name="q" value=(q) placeholder="starts with"; }
            label { "Kind" select name="kind" { option value="" { "any" } @for each in tallies.0.keys() { option selected[each == kind] { (each) } } } }
            label { "Status" select name="status" {
                option value="" { "any" }
                @for each in Status::ALL.iter().map(|each| each.as_str()) { option value=(each) selected[each == status] { (each.replace('_', " ")) } }
            } }
            label { "Waiting for the step" input name="awaits" value=(awaits) size="12"; }
            label { "Since" input name="since" value=(since) size="12" placeholder="2h, or a time"; }
            label { "Until" input name="until" value=(until) size="12"; }
            button.primary { "Search" }
        }
        @match found {
            Err(error) => p.notice.bad { (error) },
            Ok(found) if found.sagas.is_empty() => p.muted { "No saga matches." },
            Ok(found) => section.card {
                (saga_table(&found.sagas))
                @if let Some(next) = found.next { p { a href={ "/sagas?" (same) "cursor=" (next) } { "Older sagas" } } }
            },
        }
    })
}
