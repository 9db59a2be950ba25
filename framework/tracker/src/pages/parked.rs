//! Parked work, grouped by cause.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};

use super::parts::{ago, parked_actions, saga_path};
use crate::api::Page;
use crate::{App, ParkedItem, ParkedList};

const LISTED_IN_A_GROUP: usize = 50;

pub async fn page(State(app): State<Arc<App>>, Query(page): Query<Page>) -> Response {
    super::frame(
        &app,
        "Parked",
        "Parked",
        app.parked(page.cursor).await.map(|parked| content(&parked)),
    )
}

/// Errors that differ only in ids, numbers and quoted values have one cause.
fn cause(error: &str) -> String {
    let unquoted = String::from_iter(
        error
            .lines()
            .next()
            .unwrap_or_default()
            .split('"')
            .step_by(2),
    );
    unquoted
        .split_whitespace()
        .filter(|word| !word.contains(|char: char| char.is_ascii_digit()))
        .collect()
}

fn content(list: &ParkedList) -> Markup {
    let mut groups = BTreeMap::<_, Vec<&ParkedItem>>::new();
    for item in &list.parked {
        groups
            .entry((
                &item.service,
                &item.handler,
                item.phase.to_string(),
                cause(&item.error),
            ))
            .or_default()
            .push(item);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|items| std::cmp::Reverse(items.len()));
    html! {
        h1 { "Parked" }
        @if groups.is_empty() { p.notice.good { "Nothing is parked." } }
        @for items in &groups {
            @let first = items[0];
            section.card.alarm {
                .title { h2 { (items.len()) " in " (first.service) span.muted { " · " (first.handler) " · " (first.phase) } } (parked_actions(items)) }
                pre.error { (first.error) }
                .scroll { table { tbody { @for item in items.iter().take(LISTED_IN_A_GROUP) { tr {
                    td.id { @if let Some((kind, id)) = &item.saga { a href=(saga_path(kind, id)) { (kind) " " (id) } } @else { span.muted { (item.id) } } }
                    td.muted title=(item.error) { (item.attempts) @if item.attempts == 1 { " attempt" } @else { " attempts" } }
                    td.muted { (ago(item.time)) }
                    td.right { @if items.len() > 1 { (parked_actions(&[item])) } }
                } } } } }
                @if items.len() > LISTED_IN_A_GROUP { p.muted { "And " (items.len() - LISTED_IN_A_GROUP) " more." } }
            }
        }
        @if let Some(next) = list.next { p { a href={ "?cursor=" (next) } { "Work that was parked later" } } }
    }
}
