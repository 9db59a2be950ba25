//! Counts, rates and durations for each kind of saga, and what needs attention.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::{Name, Status, escaped};

use super::format;
use super::layout::{self, Section};
use super::parts::saga_table;
use crate::api::{ParkedList, SagaSummary, Search};
use crate::app::App;
use crate::search::search;
use crate::tables;
use crate::tables::tallies::{Counter, Tallies};
use crate::time::{MICROS_PER_MINUTE, minute, now};

/// How many sagas each of the two lists shows.
const LISTED_SAGAS: usize = 8;
/// The period of the chart, which has a bar for each minute.
const CHART_MINUTES: i64 = 60;
/// The period of the rate and the mean time. The minute that is under way counts as one of these.
const RATE_MINUTES: i64 = 5;

const COMPLETED: Counter = Counter::Status(Status::Completed);
const COMPENSATED: Counter = Counter::Status(Status::Compensated);

pub async fn page(State(app): State<Arc<App>>) -> Response {
    layout::render(&app, Section::Overview, content(&app).await)
}

async fn content(app: &App) -> Result<Markup, Error> {
    let alarms = Alarms::find(app).await?;
    let latest = latest_sagas(app, None).await?;
    let tallies = Tallies::load(&mut app.db(), CHART_MINUTES).await?;
    Ok(html! {
        h1 { "Overview" }
        @if alarms.is_empty() {
            p.notice.good { "Nothing needs attention." }
        } @else {
            (alarms.card())
        }
        @for kind in tallies.kinds() {
            section.card {
                h2 { a href={ "/flows#" (escaped(kind)) } { (kind) } }
                (figures(&tallies, kind))
                (chart(&tallies, kind))
            }
        }
        @if latest.is_empty() {
            p.muted { "No saga has been started yet." }
        } @else {
            section.card {
                h2 { "Latest sagas" }
                (saga_table(&latest))
            }
        }
    })
}

async fn latest_sagas(app: &App, status: Option<Status>) -> Result<Vec<SagaSummary>, Error> {
    let query = Search {
        status: status.map_or("", Status::as_str).into(),
        limit: LISTED_SAGAS.to_string(),
        ..Search::default()
    };
    Ok(search(&mut app.db(), &query).await?.sagas)
}

/// All that needs an operator's attention.
struct Alarms {
    sagas: Vec<SagaSummary>,
    parked: ParkedList,
    /// The services of which no replica answers.
    down: Vec<Name>,
    /// The services that make no progress on some work, each with the first cause.
    stalled: Vec<(Name, String)>,
}

impl Alarms {
    async fn find(app: &App) -> Result<Self, Error> {
        let mut alarms = Self {
            sagas: latest_sagas(app, Some(Status::NeedsAttention)).await?,
            parked: tables::parked::page(&mut app.db(), None).await?,
            down: Vec::new(),
            stalled: Vec::new(),
        };
        for service in app.services().await? {
            let Some(vitals) = service.vitals else {
                alarms.down.push(service.name);
                continue;
            };
            if let Some((_replica, cause)) = vitals.stalls.first() {
                alarms.stalled.push((service.name, cause.clone()));
            }
        }
        Ok(alarms)
    }

    fn is_empty(&self) -> bool {
        self.sagas.is_empty()
            && self.parked.parked.is_empty()
            && self.down.is_empty()
            && self.stalled.is_empty()
    }

    fn card(&self) -> Markup {
        let parked_count = format::number(self.parked.parked.len() as i64);
        let or_more = if self.parked.next.is_some() { "+" } else { "" };
        html! {
            section.card.alarm {
                h2 { "Needs attention" }
                @if !self.down.is_empty() {
                    p {
                        a href="/services" {
                            "No replica is running for " b { (self.down.join(", ")) }
                        }
                    }
                }
                @for (service, cause) in &self.stalled {
                    p { a href="/services" { "In " b { (service) } } ", " (cause) }
                }
                @if let Some(oldest) = self.parked.parked.first() {
                    p {
                        a href="/parked" { b { (parked_count) (or_more) " parked" } }
                        ". The oldest, in " (oldest.service) ": " code { (oldest.error) }
                    }
                }
                @if !self.sagas.is_empty() {
                    (saga_table(&self.sagas))
                    p { a href="/sagas?status=needs_attention" { "All that need attention" } }
                }
            }
        }
    }
}

/// How many sagas of a kind have each status, and how fast they have lately settled.
fn figures(tallies: &Tallies, kind: &str) -> Markup {
    let now = now();
    let lately = minute(now) - RATE_MINUTES + 1..=minute(now);
    let settled =
        tallies.sum(kind, COMPLETED, lately.clone()) + tallies.sum(kind, COMPENSATED, lately);

    let part_of_this_minute = (now.micros() % MICROS_PER_MINUTE) as f64 / MICROS_PER_MINUTE as f64;
    let per_minute = settled.count as f64 / ((RATE_MINUTES - 1) as f64 + part_of_this_minute);
    html! {
        .figures {
            @for &status in Status::ALL {
                @let count = tallies.current(kind, Counter::Status(status));
                @let word = status.as_str();
                @let link = format!("/sagas?kind={}&status={word}", escaped(kind));
                a class={ "figure " @if count > 0 { (word) } } href=(link) {
                    b { (format::number(count)) }
                    (format::words(word))
                }
            }
            .figure { b { (format!("{per_minute:.1}")) } "a minute, lately" }
            .figure { b { (format::optional_duration(settled.mean())) } "mean time to settle" }
        }
    }
}

/// The sagas that settled in one minute.
struct Bar {
    minutes_ago: i64,
    completed: i64,
    compensated: i64,
}

fn chart(tallies: &Tallies, kind: &str) -> Markup {
    let this_minute = minute(now());
    let mut bars = Vec::new();
    for minutes_ago in (0..CHART_MINUTES).rev() {
        let minute = this_minute - minutes_ago;
        bars.push(Bar {
            minutes_ago,
            completed: tallies.sum(kind, COMPLETED, minute..=minute).count,
            compensated: tallies.sum(kind, COMPENSATED, minute..=minute).count,
        });
    }
    let totals = bars.iter().map(|bar| bar.completed + bar.compensated);
    let tallest = totals.max().unwrap_or(0).max(1);

    html! {
        svg.chart
            role="img"
            aria-label="Sagas settled in each of the last 60 minutes"
            viewBox="0 0 600 40"
            preserveAspectRatio="none"
        {
            @for (index, bar) in bars.iter().enumerate() { (bar.draw(index, tallest)) }
        }
        p.axis.muted {
            span { "an hour ago" }
            span { "now" }
        }
    }
}

impl Bar {
    /// The measures are in the units of the chart's `viewBox`.
    fn draw(&self, index: usize, tallest: i64) -> Markup {
        const SPACING: usize = 10;
        const WIDTH: usize = 8;
        const BASELINE: f64 = 39.0;
        const MAX_HEIGHT: f64 = 38.0;

        let x = index * SPACING;
        let lower = MAX_HEIGHT * self.completed as f64 / tallest as f64;
        let upper = MAX_HEIGHT * self.compensated as f64 / tallest as f64;
        html! {
            g {
                title {
                    (self.completed) " completed and " (self.compensated) " compensated, "
                    (self.minutes_ago) " min ago"
                }
                rect.base x=(x) y=(BASELINE) width=(WIDTH) height="1" {}
                rect.completed x=(x) y=(BASELINE - lower) width=(WIDTH) height=(lower) {}
                rect.compensated x=(x) y=(BASELINE - lower - upper) width=(WIDTH) height=(upper) {}
            }
        }
    }
}
