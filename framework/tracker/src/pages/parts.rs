//! Small pieces of markup that several pages use.

use std::time::Duration;

use maud::{Markup, html};
use pavane::protocol::{Timestamp, saga_path};
use serde_json::{Value, json};

use super::format;
use crate::api::{ParkedItem, SagaSummary};
use crate::time::now;

/// How long ago a time was, with the time itself as a tooltip.
pub fn ago(time: Timestamp) -> Markup {
    let age = now().since(time).max(Duration::from_secs(1));
    html! {
        time datetime=(time) title=(time) { (format::duration(age)) " ago" }
    }
}

/// A status or state, in the colour that the style sheet gives to its name.
pub fn badge(state: &str) -> Markup {
    html! {
        span class={ "badge " (state) } { (format::words(state)) }
    }
}

pub fn saga_table(sagas: &[SagaSummary]) -> Markup {
    html! {
        .scroll {
            table {
                thead {
                    tr {
                        th { "Saga" }
                        th { "Kind" }
                        th { "Status" }
                        th { "Waiting for, or cause" }
                        th.right { "Took" }
                        th.right { "Started" }
                    }
                }
                tbody {
                    @for saga in sagas { (saga_row(saga)) }
                }
            }
        }
    }
}

fn saga_row(saga: &SagaSummary) -> Markup {
    html! {
        tr {
            td.id {
                a href={ (saga_path(&saga.kind, &saga.id)) "?run=" (saga.run) } { (saga.id) }
            }
            td { (saga.kind) }
            td {
                (badge(saga.status.as_str()))
                @if let Some(note) = saga.discard_note() {
                    " "
                    span title=(note) { (badge("discarded")) }
                }
            }
            td {
                @if saga.awaits.is_empty() {
                    span.muted { (saga.cause.as_deref().unwrap_or_default()) }
                } @else {
                    (saga.awaits.join(", "))
                }
            }
            td.right {
                @if let Some(settled) = saga.settled_at {
                    (format::duration(settled.since(saga.started)))
                }
            }
            td.right.muted { (ago(saga.started)) }
        }
    }
}

/// The buttons that act on parked work, one item or many.
///
/// The script reads from `data-targets` a list of pairs: a service, and the target of its command.
pub fn parked_actions(items: &[&ParkedItem]) -> Markup {
    let targets: Value = items
        .iter()
        .map(|item| json!([item.service, { "job": item.job }]))
        .collect();
    let all = if items.len() > 1 { " all" } else { "" };
    let needs_outcome = items.iter().any(|item| item.needs_outcome);
    html! {
        .actions data-targets=(targets) {
            button.primary data-action="retry" { "Retry" (all) }
            button data-action="resolve" data-needs-outcome[needs_outcome] { "Resolve" (all) }
            button.danger data-action="discard" { "Discard" (all) }
        }
    }
}
