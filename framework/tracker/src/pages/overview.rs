//! Counts, rates and durations for each kind of saga, and what needs attention.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::Status;

use super::parts::{escaped, number, saga_table, span};
use crate::fold::minute;
use crate::query::{Tallies, now};
use crate::{App, Search};

const CHART_MINUTES: i64 = 60;
const RATE_MINUTES: i64 = 5;

pub async fn page(State(app): State<Arc<App>>) -> Response {
    super::frame(&app, "Overview", "Overview", content(&app).await)
}

async fn content(app: &App) -> Result<Markup, Error> {
    let latest = |status: &str| Search {
        status: status.into(),
        limit: "8".into(),
        ..Search::default()
    };
    let (stuck, recent) = (
        app.search(&latest("needs_attention")).await?.sagas,
        app.search(&latest("")).await?.sagas,
    );
    let (tallies, parked, services) = (
        app.tallies(CHART_MINUTES).await?,
        app.parked(None).await?,
        app.services().await?,
    );
    let down = Vec::from_iter(
        services
            .iter()
            .filter(|service| service.vitals.is_none())
            .map(|service| service.name.as_str()),
    );
    let stalls =
        Vec::from_iter(services.iter().filter_map(|service| {
            Some((&service.name, &service.vitals.as_ref()?.stalls.first()?.1))
        }));
    Ok(html! {
        h1 { "Overview" }
        @if stuck.is_empty() && parked.parked.is_empty() && down.is_empty() && stalls.is_empty() {
            p.notice.good { "Nothing needs attention." }
        } @else {
            section.card.alarm {
                h2 { "Needs attention" }
                @if !down.is_empty() { p { a href="/services" { "No replica is running for " b { (down.join(", ")) } } } }
                @for (service, cause) in &stalls { p { a href="/services" { "In " b { (service) } } ", " (cause) } }
                @if let Some(oldest) = parked.parked.first() {
                    p { a href="/parked" { b { (number(parked.parked.len() as i64)) @if parked.next.is_some() { "+" } " parked" } }
                        ". The oldest, in " (oldest.service) ": " code { (oldest.error) } }
                }
                @if !stuck.is_empty() { (saga_table(&stuck)) p { a href="/sagas?status=needs_attention" { "All that need attention" } } }
            }
        }
        @for kind in tallies.0.keys() { (card(&tallies, kind)) }
        @if recent.is_empty() { p.muted { "No saga has been started yet." } } @else { section.card { h2 { "Latest sagas" } (saga_table(&recent)) } }
    })
}

fn card(tallies: &Tallies, kind: &str) -> Markup {
    let this_minute = minute(now());
    let settled = |minutes: std::ops::RangeInclusive<i64>| {
        ["completed", "compensated"].map(|name| tallies.sum(kind, name, minutes.clone()))
    };
    let [completed, compensated] = settled(this_minute - RATE_MINUTES + 1..=this_minute);
    let seconds = (RATE_MINUTES - 1) as f64 * 60.0 + (now().micros() % 60_000_000) as f64 / 1e6;
    let bars = Vec::from_iter(
        (1 - CHART_MINUTES..=0)
            .map(|ago| settled(this_minute + ago..=this_minute + ago).map(|tally| tally.count)),
    );
    let tallest = bars
        .iter()
        .map(|[good, undone]| good + undone)
        .max()
        .unwrap_or(0)
        .max(1) as f64;
    html! {
        section.card {
            h2 { a href={ "/flows#" (escaped(kind)) } { (kind) } }
            .figures {
                @for status in Status::ALL.iter().map(|status| status.as_str()) {
                    @let count = tallies.current(kind, status);
                    a class={ "figure " @if count > 0 { (status) } } href={ "/sagas?kind=" (escaped(kind)) "&status=" (status) } {
                        b { (number(count)) } (status.replace('_', " "))
                    }
                }
                .figure { b { (format!("{:.1}", (completed + compensated).count as f64 * 60.0 / seconds)) } "a minute, lately" }
                .figure { b { ((completed + compensated).mean().map_or("–".into(), span)) } "mean time to settle" }
            }
            svg.chart role="img" aria-label="Sagas settled in each of the last 60 minutes" viewBox="0 0 600 40" preserveAspectRatio="none" {
                @for (at, &[good, undone]) in bars.iter().enumerate() {
                    @let [low, high] = [good, undone].map(|count| 38.0 * count as f64 / tallest);
                    g {
                        title { (good) " completed and " (undone) " compensated, " (CHART_MINUTES - 1 - at as i64) " min ago" }
                        rect.base x=(at * 10) y="39" width="8" height="1" {}
                        rect.completed x=(at * 10) y=(39.0 - low) width="8" height=(low) {}
                        rect.compensated x=(at * 10) y=(39.0 - low - high) width="8" height=(high) {}
                    }
                }
            }
            p.axis.muted { span { "an hour ago" } span { "now" } }
        }
    }
}
