//! Each plan with live counts and times on it, and the table of which service reacts to what.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::{HandlerInfo, Name, escaped};

use super::format;
use super::layout::{self, Section};
use super::plan_drawing::{self, StepLabel, UNSERVED};
use crate::app::App;
use crate::flows::{self, Manifests};
use crate::tables::manifests;
use crate::tables::tallies::{Counter, Tallies};

/// The period that the figures cover.
const MINUTES: i64 = 60;

pub async fn page(State(app): State<Arc<App>>) -> Response {
    layout::render(&app, Section::Flows, content(&app).await)
}

async fn content(app: &App) -> Result<Markup, Error> {
    let manifests = manifests::all(&mut app.db()).await?;
    let tallies = Tallies::load(&mut app.db(), MINUTES).await?;
    Ok(html! {
        h1 { "Flows" }
        p.muted {
            "Each step shows its mean time from trigger to answer, "
            "and how many it has answered, over the last hour."
        }
        @for (kind, plan) in flows::plans(&manifests) {
            @let label = |step| step_label(&manifests, &tallies, &kind, &plan.step(step).name);
            section.card id=(kind) {
                h2 { (kind) }
                (plan_drawing::draw(&plan, label))
            }
        }
        section.card {
            h2 { "Who reacts to what" }
            .scroll { (readers_table(&manifests)) }
        }
    })
}

fn step_label(manifests: &Manifests, tallies: &Tallies, kind: &str, step: &str) -> StepLabel {
    let waiting = tallies.current(kind, Counter::Awaits(step));
    let answered = tallies.recent(kind, Counter::Answered(step));
    let service = flows::service_of_step(manifests, kind, step);

    // The boxes borrow the colours of a step's states.
    let class = match service {
        None => "parked",
        Some(_) if waiting > 0 => "running",
        Some(_) => "pending",
    };
    let service = match service {
        Some(service) => format!("{service} · {}", format::optional_duration(answered.mean())),
        None => UNSERVED.into(),
    };
    let note = format!(
        "{} done · {} waiting",
        format::number(answered.count),
        format::number(waiting)
    );
    let link = format!("/sagas?kind={}&awaits={}", escaped(kind), escaped(step));
    StepLabel {
        service,
        note,
        class,
        link: Some(link),
    }
}

/// A row for each event that some handler takes.
fn readers_table(manifests: &Manifests) -> Markup {
    let mut readers_by_event = BTreeMap::<&Name, Vec<(&Name, &HandlerInfo)>>::new();
    for (service, manifest) in manifests {
        for handler in &manifest.handlers {
            for event in &handler.events {
                let readers = readers_by_event.entry(event).or_default();
                readers.push((service, handler));
            }
        }
    }
    html! {
        table {
            thead {
                tr {
                    th { "Event" }
                    th { "From the step" }
                    th { "Handled by" }
                }
            }
            tbody {
                @for (event, readers) in readers_by_event {
                    tr {
                        td { code { (event) } }
                        td { (flows::emitter(manifests, event).map_or("", Name::as_str)) }
                        td {
                            @for (service, handler) in readers {
                                span.chip title=(handler.name) {
                                    (service) " "
                                    span.muted { (flows::role(&handler.kind)) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
