//! The search for sagas.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::{RunId, Status, escaped};

use super::format;
use super::layout::{self, Section};
use super::parts::saga_table;
use crate::api::{SagaList, Search};
use crate::app::App;
use crate::search::search;
use crate::tables::tallies::Tallies;

pub async fn page(State(app): State<Arc<App>>, Query(query): Query<Search>) -> Response {
    layout::render(&app, Section::Sagas, content(&app, &query).await)
}

async fn content(app: &App, query: &Search) -> Result<Markup, Error> {
    // A search that fails still shows the form, so that its filters can be put right.
    let found = search(&mut app.db(), query).await;
    let tallies = Tallies::load(&mut app.db(), 0).await?;
    Ok(html! {
        h1 { "Sagas" }
        (filter_form(query, &tallies))
        @match found {
            Ok(found) => (results(query, &found)),
            Err(error) => p.notice.bad { (error) },
        }
    })
}

fn filter_form(query: &Search, tallies: &Tallies) -> Markup {
    html! {
        form.filters {
            label.wide {
                "Id or searchable field"
                input name="q" value=(query.q) placeholder="starts with";
            }
            label {
                "Kind"
                select name="kind" {
                    option value="" { "any" }
                    @for kind in tallies.kinds() {
                        option selected[kind == query.kind] { (kind) }
                    }
                }
            }
            label {
                "Status"
                select name="status" {
                    option value="" { "any" }
                    @for status in Status::ALL {
                        @let word = status.as_str();
                        option value=(word) selected[word == query.status] { (format::words(word)) }
                    }
                }
            }
            label {
                "Waiting for the step"
                input name="awaits" value=(query.awaits) size="12";
            }
            label {
                "Since"
                input name="since" value=(query.since) size="12" placeholder="2h, or a time";
            }
            label {
                "Until"
                input name="until" value=(query.until) size="12";
            }
            button.primary { "Search" }
        }
    }
}

fn results(query: &Search, found: &SagaList) -> Markup {
    if found.sagas.is_empty() {
        return html! { p.muted { "No saga matches." } };
    }
    html! {
        section.card {
            (saga_table(&found.sagas))
            @if let Some(cursor) = found.next {
                p { a href=(link_to_page(query, cursor)) { "Older sagas" } }
            }
        }
    }
}

/// A link to another page of the same search.
fn link_to_page(query: &Search, cursor: RunId) -> String {
    let filters = [
        ("q", &query.q),
        ("kind", &query.kind),
        ("status", &query.status),
        ("awaits", &query.awaits),
        ("since", &query.since),
        ("until", &query.until),
        ("limit", &query.limit),
    ];
    let mut link = String::from("/sagas?");
    for (name, value) in filters {
        if !value.is_empty() {
            link += &format!("{name}={}&", escaped(value));
        }
    }
    format!("{link}cursor={cursor}")
}
