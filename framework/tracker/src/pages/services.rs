//! Each service's replicas, lag and outbox age.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use maud::{Markup, html};
use pavane::Vitals;

use super::format::{self, NO_VALUE};
use super::layout::{self, Section};
use super::parts::badge;
use crate::api::ServiceDetail;
use crate::app::App;

pub async fn page(State(app): State<Arc<App>>) -> Response {
    let content = app.services().await.map(|services| content(&services));
    layout::render(&app, Section::Services, content)
}

fn content(services: &[ServiceDetail]) -> Markup {
    html! {
        h1 { "Services" }
        section.card {
            .scroll {
                table {
                    thead {
                        tr {
                            th { "Service" }
                            th { "State" }
                            th { "Replicas" }
                            th.right { "Lag" }
                            th.right { "Outbox age" }
                            th.right { "Oldest saga" }
                            th.right { "Parked" }
                        }
                    }
                    tbody {
                        @for service in services { (service_row(service)) }
                    }
                }
            }
        }
    }
}

fn service_row(service: &ServiceDetail) -> Markup {
    html! {
        tr {
            td { b { (service.name) } }
            @if let Some(vitals) = &service.vitals {
                (vitals_cells(vitals))
            } @else {
                td { (badge("down")) }
                td colspan="5" { (service.problem.as_deref().unwrap_or("No replica is running.")) }
            }
        }
    }
}

fn vitals_cells(vitals: &Vitals) -> Markup {
    let state = if !vitals.stalls.is_empty() {
        "stalled"
    } else if vitals.ready {
        "ready"
    } else {
        "recovering"
    };
    html! {
        td {
            (badge(state))
            @for (replica, cause) in &vitals.stalls {
                p.muted { "On " (replica) ", " (cause) }
            }
        }
        td {
            @for replica in &vitals.replicas {
                span.chip {
                    (replica)
                    @if vitals.leader.as_ref() == Some(replica) { span.muted { " leads" } }
                }
            }
        }
        td.right {
            @if let Some(lag) = vitals.lag { (format::number(lag as i64)) } @else { "?" }
        }
        td.right { (age(vitals.outbox_age)) }
        td.right { (age(vitals.oldest_saga_age)) }
        td.right {
            @if vitals.parked > 0 {
                a href="/parked" { (format::number(vitals.parked as i64)) }
            } @else {
                (NO_VALUE)
            }
        }
    }
}

/// An age of zero means that nothing waits.
fn age(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds) {
        Ok(age) if !age.is_zero() => format::duration(age),
        _ => NO_VALUE.into(),
    }
}
