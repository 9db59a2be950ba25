//! Parked work, grouped by cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};
use pavane::protocol::{Name, saga_path};

use super::layout::{self, Section};
use super::parts::{ago, parked_actions};
use crate::api::{CursorQuery, ParkedItem, ParkedList};
use crate::app::App;
use crate::tables;

/// How many items of a group get a row of their own.
const MAX_ROWS: usize = 50;

pub async fn page(State(app): State<Arc<App>>, Query(query): Query<CursorQuery>) -> Response {
    let list = tables::parked::page(&mut app.db(), query.cursor).await;
    layout::render(&app, Section::Parked, list.map(|list| content(&list)))
}

fn content(list: &ParkedList) -> Markup {
    let groups = group_by_cause(&list.parked);
    html! {
        h1 { "Parked" }
        @if groups.is_empty() {
            p.notice.good { "Nothing is parked." }
        }
        @for items in &groups { (group_card(items)) }
        @if let Some(next) = list.next {
            p { a href={ "?cursor=" (next) } { "Work that was parked later" } }
        }
    }
}

/// What the items of one group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cause<'a> {
    service: &'a Name,
    handler: &'a Name,
    phase: String,
    error_pattern: String,
}

/// The largest group comes first, and none is empty.
fn group_by_cause(items: &[ParkedItem]) -> Vec<Vec<&ParkedItem>> {
    let mut by_cause = BTreeMap::<Cause<'_>, Vec<&ParkedItem>>::new();
    for item in items {
        let cause = Cause {
            service: &item.service,
            handler: &item.handler,
            phase: item.phase.to_string(),
            error_pattern: error_pattern(&item.error),
        };
        by_cause.entry(cause).or_default().push(item);
    }
    let mut groups: Vec<_> = by_cause.into_values().collect();
    groups.sort_by_key(|items| Reverse(items.len()));
    groups
}

/// An error's first line without its ids, numbers and quoted values, which vary within one cause.
fn error_pattern(error: &str) -> String {
    let first_line = error.lines().next().unwrap_or_default();
    let outside_quotes: String = first_line.split('"').step_by(2).collect();
    outside_quotes
        .split_whitespace()
        .filter(|word| !word.contains(|char: char| char.is_ascii_digit()))
        .collect()
}

fn group_card(items: &[&ParkedItem]) -> Markup {
    let first = items[0];
    html! {
        section.card.alarm {
            .title {
                h2 {
                    (items.len()) " in " (first.service)
                    span.muted { " · " (first.handler) " · " (first.phase) }
                }
                (parked_actions(items))
            }
            pre.error { (first.error) }
            .scroll {
                table {
                    tbody {
                        @for item in items.iter().take(MAX_ROWS) { (item_row(item, items.len())) }
                    }
                }
            }
            @if items.len() > MAX_ROWS {
                p.muted { "And " (items.len() - MAX_ROWS) " more." }
            }
        }
    }
}

fn item_row(item: &ParkedItem, group_size: usize) -> Markup {
    html! {
        tr {
            td.id {
                @if let Some((kind, id)) = &item.saga {
                    a href=(saga_path(kind, id)) { (kind) " " (id) }
                } @else {
                    span.muted { (item.id) }
                }
            }
            td.muted title=(item.error) {
                (item.attempts)
                @if item.attempts == 1 { " attempt" } @else { " attempts" }
            }
            td.muted { (ago(item.time)) }
            td.right {
                // In a group of one, the group's buttons already do the same.
                @if group_size > 1 { (parked_actions(&[item])) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_only_in_ids_and_quoted_values_have_one_pattern() {
        let pattern = error_pattern("order-7 of \"Ann\" was refused\nat line one");
        assert_eq!(pattern, error_pattern("order-81 of \"Bob\" was refused"));
        assert_ne!(pattern, error_pattern("order-7 of \"Ann\" timed out"));
    }
}
