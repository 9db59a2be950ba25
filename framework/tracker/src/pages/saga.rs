//! One saga: where it stands, what it waits for, its plan and its timeline.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::response::Response;
use futures_util::future::join_all;
use maud::{Markup, html};
use pavane::protocol::{Precondition, RunId, StepIndex, TrackedSaga, saga_path};
use pavane::{Error, Vitals};
use serde_json::json;

use super::format;
use super::layout::{self, Section};
use super::parts::{ago, badge, parked_actions};
use super::plan_drawing::{self, StepLabel, UNSERVED};
use super::timeline::timeline;
use crate::api::{Awaited, ParkedItem, RunQuery, SagaDetail};
use crate::app::App;
use crate::time::now;
use crate::{detail, flows};

pub async fn page(
    State(app): State<Arc<App>>,
    Path((kind, id)): Path<(String, String)>,
    Query(query): Query<RunQuery>,
) -> Response {
    let content = content(&app, &kind, &id, query.run).await;
    layout::render_titled(&app, Section::Sagas, &id, content)
}

async fn content(app: &App, kind: &str, id: &str, run: Option<RunId>) -> Result<Markup, Error> {
    let found = detail::find(app, kind, id, run).await?;
    let saga = detail::describe(app, &found).await?;
    let track = &found.track;

    // The card of parked work takes the place of the notices about steps that the saga waits for.
    let mut waits = Vec::new();
    if saga.parked.is_empty() {
        let notices = saga.waiting_for.iter().map(async |awaited| {
            let vitals = vitals_of(app, awaited).await;
            wait_notice(track, &saga, awaited, vitals)
        });
        waits = join_all(notices).await;
    }

    Ok(html! {
        (title(track, &saga))
        (facts(&saga, app.jaeger_url.as_deref()))
        @if let Some(note) = saga.summary.discard_note() {
            p.notice.bad { (note) "." }
        }
        @for item in &saga.parked { (parked_card(item)) }
        @for wait in waits { (wait) }
        section.card {
            h2 { "Plan" }
            (plan_drawing::draw(&track.saga.plan, |step| step_label(track, &saga, step)))
        }
        section.card {
            h2 { "Timeline" }
            (timeline(&saga))
        }
    })
}

fn title(track: &TrackedSaga, saga: &SagaDetail) -> Markup {
    let summary = &saga.summary;
    let owner = &saga.steps[0].service;
    html! {
        .title {
            h1.id {
                span.muted { (summary.kind) " " }
                (summary.id)
            }
            (badge(summary.status.as_str()))
            @if track.verdict.is_none() && owner.is_some() {
                @let targets = json!([[owner, { "kind": summary.kind, "id": summary.id }]]);
                .actions data-targets=(targets) data-seen=(json!(Precondition::Run(summary.run))) {
                    button.danger data-action="abort" { "Abort" }
                }
            }
        }
    }
}

fn facts(saga: &SagaDetail, jaeger_url: Option<&str>) -> Markup {
    let summary = &saga.summary;
    html! {
        p.facts {
            span { "Started " (ago(summary.started)) }
            @if let Some(settled) = summary.settled_at {
                span { "Settled in " (format::duration(settled.since(summary.started))) }
            }
            @if let Some(cause) = &summary.cause {
                span { "Aborted: " b { (cause) } }
            }
            @if let Some((kind, id)) = &saga.parent {
                span { "Step of " a href=(saga_path(kind, id)) { (kind) " " (id) } }
            }
            @for (kind, id) in &saga.children {
                span { "Child " a href=(saga_path(kind, id)) { (kind) } }
            }
            @for run in &saga.other_runs {
                a href={ "?run=" (run) } { "Another run" }
            }
            @if let Some(trace) = &saga.trace_id {
                @if let Some(jaeger) = jaeger_url {
                    @let link = format!("{}/trace/{trace}", jaeger.trim_end_matches('/'));
                    a href=(link) { "Trace in Jaeger" }
                } @else {
                    span { "Trace " code { (trace) } }
                }
            }
        }
    }
}

fn parked_card(item: &ParkedItem) -> Markup {
    html! {
        section.card.alarm {
            h2 {
                (item.service) " parked the " (item.phase) " phase of " (item.handler) ", "
                (ago(item.time))
            }
            pre.error { (item.error) }
            (parked_actions(&[item]))
        }
    }
}

fn step_label(track: &TrackedSaga, saga: &SagaDetail, step: StepIndex) -> StepLabel {
    let detail = &saga.steps[usize::from(step)];
    let mut note = detail.state.as_str().to_owned();
    // The first step's answer is the saga's first event, so there is no time to measure it from.
    if step > 0
        && let Some(answered) = track.answered_at.get(&step)
        && let Some(triggered) = track.triggered(step)
    {
        note += &format!(" · {}", format::duration(answered.since(triggered)));
    }
    StepLabel {
        service: detail.service.as_deref().unwrap_or(UNSERVED).into(),
        note,
        class: detail.state.as_str(),
        link: None,
    }
}

/// The vitals of the service that has to act, if it is known and reports them.
async fn vitals_of(app: &App, awaited: &Awaited) -> Option<Vitals> {
    let service = awaited.service.as_ref()?;
    app.vitals(service).await.ok().flatten()
}

/// Says, for example: "Waiting for payments (Charge), 40 s late, no replica running".
fn wait_notice(
    track: &TrackedSaga,
    saga: &SagaDetail,
    awaited: &Awaited,
    vitals: Option<Vitals>,
) -> Markup {
    let now = now();
    let late_by = match awaited.due {
        Some(due) if due < now => Some(now.since(due)),
        _ => None,
    };
    let is_bad = late_by.is_some() || vitals.is_none() || awaited.error.is_some();
    let service = awaited.service.as_deref();

    html! {
        div class={ "notice wait " @if is_bad { "bad" } } {
            span {
                "Waiting for " b { (service.unwrap_or("a service that has never run")) }
                " (" (awaited.step) ")"
                @if let Some(late_by) = late_by {
                    ", " b { (format::duration(late_by)) " late" }
                }
                @if let Some(vitals) = vitals {
                    ", with " (vitals.lag.unwrap_or(0)) " events to handle"
                } @else {
                    ", " b { "no replica running" }
                }
                @if let Some(error) = &awaited.error {
                    ". It last failed with " code { (error) }
                }
            }
            @if service.is_some() { (step_actions(track, saga, awaited)) }
        }
    }
}

/// The buttons that act on a step that the saga waits for.
fn step_actions(track: &TrackedSaga, saga: &SagaDetail, awaited: &Awaited) -> Markup {
    let handler = flows::step_handler(&track.saga.kind, &awaited.step);
    let targets = json!([[awaited.service, { "step": [track.saga.run, handler] }]]);
    let step = saga.steps.iter().find(|step| step.name == awaited.step);
    let seen = json!(step.map(|step| step.seen));
    html! {
        .actions data-targets=(targets) data-seen=(seen) {
            @if awaited.error.is_some() {
                button.primary data-action="retry" { "Retry now" }
            }
            button data-action="resolve" data-needs-outcome[track.verdict.is_none()] { "Resolve" }
        }
    }
}
