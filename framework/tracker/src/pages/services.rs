//! Each service's replicas, lag and outbox age.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};

use super::parts::{badge, number, span};
use crate::{App, ServiceDetail};

pub async fn page(State(app): State<Arc<App>>) -> Response {
    super::frame(
        &app,
        "Services",
        "Services",
        app.services().await.map(|services| content(&services)),
    )
}

fn content(services: &[ServiceDetail]) -> Markup {
    let age = |seconds: f64| {
        Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|age| !age.is_zero())
            .map_or("–".into(), span)
    };
    html! {
        h1 { "Services" }
        section.card { .scroll { table {
            thead { tr { th { "Service" } th { "State" } th { "Replicas" } th.right { "Lag" } th.right { "Outbox age" } th.right { "Oldest saga" } th.right { "Parked" } } }
            tbody { @for service in services { tr {
                td { b { (service.name) } }
                @match &service.vitals {
                    None => { td { (badge("down")) } td colspan="5" { (service.problem.as_deref().unwrap_or("No replica is running.")) } },
                    Some(vitals) => {
                        td {
                            (badge(if !vitals.stalls.is_empty() { "stalled" } else if vitals.ready { "ready" } else { "recovering" }))
                            @for (replica, cause) in &vitals.stalls { p.muted { "On " (replica) ", " (cause) } }
                        }
                        td { @for replica in &vitals.replicas { span.chip { (replica) @if vitals.leader.as_ref() == Some(replica) { span.muted { " leads" } } } } }
                        td.right { (vitals.lag.map_or("?".into(), |lag| number(lag as i64))) }
                        td.right { (age(vitals.outbox_age)) }
                        td.right { (age(vitals.oldest_saga_age)) }
                        td.right { @if vitals.parked > 0 { a href="/parked" { (number(vitals.parked as i64)) } } @else { "–" } }
                    },
                }
            } } }
        } } }
    }
}
