//! Each plan with live counts and times on it, and the map of which service reacts to what.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;

use super::parts::{escaped, number, span};
use super::plan::{Label, draw};
use crate::picture::server;
use crate::{App, graph};

pub async fn page(State(app): State<Arc<App>>) -> Response {
    super::frame(&app, "Flows", "Flows", content(&app).await)
}

async fn content(app: &App) -> Result<Markup, Error> {
    let (manifests, tallies) = (app.manifests().await?, app.tallies(60).await?);
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    for (service, manifest) in &manifests {
        for handler in &manifest.handlers {
            handler
                .events
                .iter()
                .for_each(|event| readers.entry(event).or_default().push((service, handler)));
        }
    }
    let label = |kind: &str, step: &str| {
        let (waiting, done) = (
            tallies.current(kind, &format!("awaits {step}")),
            tallies.sum(kind, &format!("step {step}"), 1..),
        );
        let (service, mean) = (
            server(&manifests, kind, step),
            done.mean().map_or("–".into(), span),
        );
        Label {
            service: service.map_or("nobody serves this".into(), |service| {
                format!("{service} · {mean}")
            }),
            note: format!("{} done · {} waiting", number(done.count), number(waiting)),
            class: if service.is_none() {
                "parked"
            } else if waiting > 0 {
                "running"
            } else {
                "pending"
            },
            link: Some(format!(
                "/sagas?kind={}&awaits={}",
                escaped(kind),
                escaped(step)
            )),
        }
    };
    Ok(html! {
        h1 { "Flows" }
        p.muted { "Each step shows its mean time from trigger to answer, and how many it has answered, over the last hour." }
        @for (kind, plan) in graph::plans(&manifests) {
            section.card id=(kind) { h2 { (kind) } (draw(&plan, |step| label(&kind, &plan.step(step).name))) }
        }
        section.card {
            h2 { "Who reacts to what" }
            .scroll { table {
                thead { tr { th { "Event" } th { "From the step" } th { "Handled by" } } }
                tbody { @for (event, readers) in readers { tr {
                    td { code { (event) } }
                    td { (graph::emitter(&manifests, event).map_or("", |step| step.as_str())) }
                    td { @for (service, handler) in readers { span.chip title=(handler.name) { (service) " " span.muted { (graph::role(&handler.kind)) } } } }
                } } }
            } }
        }
    })
}
