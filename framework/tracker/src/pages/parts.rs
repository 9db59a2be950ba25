//! Small pieces that several pages use.

use std::time::Duration;

use maud::{Markup, html};
use pavane::protocol::Timestamp;
pub use pavane::protocol::{escaped, saga_path};

use crate::query::now;
use crate::{ParkedItem, SagaSummary};

pub fn span(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ ..0.01 => format!("{:.1} ms", seconds * 1e3),
        seconds @ ..1.0 => format!("{:.0} ms", seconds * 1e3),
        seconds @ ..10.0 => format!("{seconds:.1} s"),
        seconds @ ..120.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds @ ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        seconds => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub fn ago(time: Timestamp) -> Markup {
    html! { time datetime=(time) title=(time) { (span(now().since(time).max(Duration::from_secs(1)))) " ago" } }
}

pub fn number(count: i64) -> String {
    let digits = count.to_string();
    Vec::from_iter(
        digits
            .as_bytes()
            .rchunks(3)
            .rev()
            .map(String::from_utf8_lossy),
    )
    .join(",")
}

pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (state) } { (state.replace('_', " ")) } }
}

pub fn saga_table(sagas: &[SagaSummary]) -> Markup {
    html! {
        .scroll { table {
            thead { tr { th { "Saga" } th { "Kind" } th { "Status" } th { "Waiting for, or cause" } th.right { "Took" } th.right { "Started" } } }
            tbody { @for saga in sagas { tr {
                td.id { a href={ (saga_path(&saga.kind, &saga.id)) "?run=" (saga.run) } { (saga.id) } }
                td { (saga.kind) }
                td { (badge(saga.status.as_str())) @if let Some(shortfall) = saga.shortfall() { " " span title=(shortfall) { (badge("discarded")) } } }
                td { @if saga.awaits.is_empty() { span.muted { (saga.cause.as_deref().unwrap_or_default()) } } @else { (saga.awaits.join(", ")) } }
                td.right { @if let Some(ended) = saga.ended { (span(ended.since(saga.started))) } }
                td.right.muted { (ago(saga.started)) }
            } } }
        } }
    }
}

/// The buttons that act on parked work, one item or many. The script reads their targets from `data-targets`.
pub fn parked_actions(items: &[&ParkedItem]) -> Markup {
    let targets = Vec::from_iter(
        items
            .iter()
            .map(|item| (&item.service, serde_json::json!({ "job": item.job }))),
    );
    let (targets, all) = (
        serde_json::to_string(&targets).unwrap_or_default(),
        if items.len() > 1 { " all" } else { "" },
    );
    let needs_outcome = items.iter().any(|item| item.needs_outcome);
    html! {
        .actions data-targets=(targets) {
            button.primary data-action="retry" { "Retry" (all) }
            button data-action="resolve" data-needs-outcome[needs_outcome] { "Resolve" (all) }
            button.danger data-action="discard" { "Discard" (all) }
        }
    }
}
