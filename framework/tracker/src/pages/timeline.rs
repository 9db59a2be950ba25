//! A saga's events as a table, with a lane for each service.

use maud::{Markup, html};
use pavane::protocol::Name;

use super::format;
use crate::api::{EventDetail, SagaDetail};

/// How much of an event's body is shown. The API has all of it.
const MAX_BODY_CHARS: usize = 20_000;

pub fn timeline(saga: &SagaDetail) -> Markup {
    let lanes = lanes(saga);
    html! {
        .scroll {
            table.lanes {
                thead {
                    tr {
                        th.right { "After" }
                        @for lane in &lanes { th { (lane) } }
                    }
                }
                tbody {
                    @for event in &saga.events {
                        tr {
                            td.right.muted title=(event.time) {
                                (format::duration(event.time.since(saga.summary.started)))
                            }
                            @for &lane in &lanes {
                                td { @if *lane == event.service { (event_details(event)) } }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The services of the plan's steps in the plan's order, and then any others that emitted an event.
fn lanes(saga: &SagaDetail) -> Vec<&Name> {
    let of_steps = saga.steps.iter().filter_map(|step| step.service.as_ref());
    let of_events = saga.events.iter().map(|event| &event.service);

    let mut lanes = Vec::new();
    for service in of_steps.chain(of_events) {
        if !lanes.contains(&service) {
            lanes.push(service);
        }
    }
    lanes
}

/// It has an id so that the script can keep it open when the page refreshes.
fn event_details(event: &EventDetail) -> Markup {
    html! {
        details class=(event.tone.as_str()) id=(event.id) {
            summary { (event.summary) }
            p { code { (event.name) } }
            pre { (body_text(event)) }
        }
    }
}

fn body_text(event: &EventDetail) -> String {
    let text = match event.body.parse::<serde_json::Value>() {
        Ok(json) => format!("{json:#}"),
        Err(_) => String::from_utf8_lossy(&event.body.0).into_owned(),
    };
    text.chars().take(MAX_BODY_CHARS).collect()
}
