//! One saga: its plan with what happened laid over it, and a timeline in service lanes.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::response::Response;
use maud::{Markup, html};
use pavane::Error;
use pavane::protocol::{Name, Precondition, RunId, TrackedSaga};
use serde_json::json;

use super::parts::{ago, badge, parked_actions, saga_path, span};
use super::plan::{Label, draw};
use crate::api::WhichRun;
use crate::query::now;
use crate::{App, Awaited, SagaDetail};

/// A larger body is for the API.
const MOST_BODY_CHARS: usize = 20_000;

pub async fn page(
    State(app): State<Arc<App>>,
    Path((kind, id)): Path<(String, String)>,
    Query(which): Query<WhichRun>,
) -> Response {
    super::frame(
        &app,
        "Sagas",
        &id,
        content(&app, &kind, &id, which.run).await,
    )
}

async fn content(app: &App, kind: &str, id: &str, run: Option<RunId>) -> Result<Markup, Error> {
    let (track, saga) = app.picture(kind, id, run).await?;
    let waits = futures_util::future::join_all(
        saga.waiting_for
            .iter()
            .map(|awaited| wait(app, &track, &saga, awaited)),
    )
    .await;
    let label = |step| {
        let detail = &saga.steps[usize::from(step)];
        let took = track
            .answered_at
            .get(&step)
            .zip(track.triggered(step))
            .filter(|_| step > 0)
            .map(|(at, from)| format!(" · {}", span(at.since(from))));
        let service = detail
            .service
            .as_deref()
            .unwrap_or("nobody serves this")
            .into();
        Label {
            service,
            note: format!("{}{}", detail.state.as_str(), took.unwrap_or_default()),
            class: detail.state.as_str(),
            link: None,
        }
    };
    Ok(html! {
        .title {
            h1.id { span.muted { (saga.summary.kind) " " } (saga.summary.id) }
            (badge(saga.summary.status.as_str()))
            @if let (None, Some(owner)) = (&track.verdict, &saga.steps[0].service) {
                .actions data-targets=(json!([[owner, { "kind": saga.summary.kind, "id": saga.summary.id }]])) data-seen=(json!(Precondition::Run(saga.summary.run))) { button.danger data-action="abort" { "Abort" } }
            }
        }
        p.facts {
            span { "Started " (ago(saga.summary.started)) }
            @if let Some(ended) = saga.summary.ended { span { "Settled in " (span(ended.since(saga.summary.started))) } }
            @if let Some(cause) = &saga.summary.cause { span { "Aborted: " b { (cause) } } }
            @if let Some((kind, id)) = &saga.parent { span { "Step of " a href=(saga_path(kind, id)) { (kind) " " (id) } } }
            @for (kind, id) in &saga.children { span { "Child " a href=(saga_path(kind, id)) { (kind) } } }
            @for run in &saga.other_runs { a href={ "?run=" (run) } { "Another run" } }
            @match (&saga.trace_id, &app.options.jaeger_url) {
                (Some(trace), Some(jaeger)) => a href={ (jaeger.trim_end_matches('/')) "/trace/" (trace) } { "Trace in Jaeger" },
                (Some(trace), None) => span { "Trace " code { (trace) } },
                _ => {},
            }
        }
        @if let Some(shortfall) = saga.summary.shortfall() { p.notice.bad { (shortfall) "." } }
        @for item in &saga.parked {
            section.card.alarm {
                h2 { (item.service) " parked the " (item.phase) " phase of " (item.handler) ", " (ago(item.time)) }
                pre.error { (item.error) }
                (parked_actions(&[item]))
            }
        }
        @for wait in waits.into_iter().filter(|_| saga.parked.is_empty()) { (wait) }
        section.card { h2 { "Plan" } (draw(&track.saga.plan, label)) }
        section.card { h2 { "Timeline" } (timeline(&saga)) }
    })
}

/// "Waiting for payments (Charge), 40 s late, no replica running."
async fn wait(
    app: &App,
    track: &TrackedSaga,
    saga: &SagaDetail,
    Awaited {
        step,
        service,
        due,
        error,
    }: &Awaited,
) -> Markup {
    let seen = saga
        .steps
        .iter()
        .find(|each| each.name == step)
        .map(|each| each.seen);
    let vitals = match service {
        Some(service) => {
            app.service(service.clone(), Default::default())
                .await
                .vitals
        }
        None => None,
    };
    let late = due.filter(|&due| due < now()).map(|due| now().since(due));
    let target =
        json!([[service, { "step": [track.saga.run, format!("{}.{step}", track.saga.kind)] }]]);
    html! {
        div class={ "notice wait " @if late.is_some() || vitals.is_none() || error.is_some() { "bad" } } {
            span {
                "Waiting for " b { (service.as_deref().unwrap_or("a service that has never run")) } " (" (step) ")"
                @if let Some(late) = late { ", " b { (span(late)) " late" } }
                @match &vitals {
                    None => { ", " b { "no replica running" } },
                    Some(vitals) => { ", with " (vitals.lag.unwrap_or(0)) " events to handle" },
                }
                @if let Some(error) = error { ". It last failed with " code { (error) } }
            }
            @if service.is_some() {
                .actions data-targets=(target) data-seen=(json!(seen)) {
                    @if error.is_some() { button.primary data-action="retry" { "Retry now" } }
                    button data-action="resolve" data-needs-outcome[track.verdict.is_none()] { "Resolve" }
                }
            }
        }
    }
}

fn timeline(saga: &SagaDetail) -> Markup {
    let mut lanes: Vec<&Name> = Vec::new();
    for service in saga
        .steps
        .iter()
        .flat_map(|step| &step.service)
        .chain(saga.events.iter().map(|event| &event.service))
    {
        lanes.extend((!lanes.contains(&service)).then_some(service));
    }
    let body = |event: &crate::EventDetail| {
        let pretty = event
            .body
            .parse::<serde_json::Value>()
            .ok()
            .and_then(|body| serde_json::to_string_pretty(&body).ok());
        String::from_iter(
            pretty
                .unwrap_or_else(|| String::from_utf8_lossy(&event.body.0).into())
                .chars()
                .take(MOST_BODY_CHARS),
        )
    };
    html! {
        .scroll { table.lanes {
            thead { tr { th.right { "After" } @for lane in &lanes { th { (lane) } } } }
            tbody { @for event in &saga.events { tr {
                td.right.muted title=(event.time) { (span(event.time.since(saga.summary.started))) }
                @for lane in &lanes { td { @if **lane == event.service {
                    details class=(event.tone) id=(event.id) { summary { (event.summary) } p { code { (event.name) } } pre { (body(event)) } }
                } } }
            } } }
        } }
    }
}
