//! `pavane sagas show` and `pavane sagas watch`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use pavane::protocol::Status;
use pavane_tracker::api::{EventDetail, SagaDetail};

use crate::client::TrackerClient;
use crate::output::{Output, escape, table};

/// How often `watch` asks the tracker.
const WATCH_PERIOD: Duration = Duration::from_millis(250);

// A saga's id, with or without its kind before it. Clap's own form of an optional first argument
// would not allow a flag between the two.
#[derive(clap::Args)]
pub struct SagaName {
    /// The id that the saga was started with. Or, if the id follows, its kind, such as checkout
    #[arg(value_name = "ID_OR_KIND")]
    first: String,
    /// The id, after a kind. The kind is needed only if sagas of several kinds have this id
    #[arg(value_name = "ID")]
    second: Option<String>,
}

impl SagaName {
    /// The saga's kind and id. If no kind was given, the tracker is asked for it.
    async fn resolve(self, tracker: &TrackerClient) -> Result<(String, String)> {
        if let Some(id) = self.second {
            return Ok((self.first, id));
        }
        let id = self.first;
        match tracker.kinds_with_id(&id).await?.as_slice() {
            [kind] => Ok((kind.to_string(), id)),
            kinds => bail!(
                "sagas of several kinds have the id {id:?}: {}. Put the kind before the id",
                kinds.join(", ")
            ),
        }
    }
}

pub async fn show(tracker: &TrackerClient, name: SagaName, output: Output) -> Result<()> {
    let (kind, id) = name.resolve(tracker).await?;
    let saga = tracker.saga(&kind, &id).await?;
    output.show(&saga, || {
        let mut text = String::new();
        for line in headlines(&saga) {
            text += &escape(&line);
            text += "\n";
        }
        format!("{text}\n{}\n{}", step_table(&saga), event_table(&saga))
    })
}

/// Prints each event once, until the saga has settled.
pub async fn watch(tracker: &TrackerClient, name: SagaName, output: Output) -> Result<()> {
    let (kind, id) = name.resolve(tracker).await?;
    let mut shown = BTreeSet::new();
    loop {
        let saga = tracker.saga(&kind, &id).await?;
        for event in &saga.events {
            if shown.insert(event.id) {
                output.show(event, || event_line(&saga, event))?;
            }
        }

        if saga.summary.settled_at.is_some()
            && let Some(note) = saga.summary.discard_note()
        {
            bail!("the saga is settled, but {note}");
        }
        match saga.summary.status {
            Status::Completed => return Ok(()),
            Status::Compensated => bail!("the saga was compensated"),
            _ => tokio::time::sleep(WATCH_PERIOD).await,
        }
    }
}

/// Where the saga stands, and why.
fn headlines(saga: &SagaDetail) -> Vec<String> {
    let summary = &saga.summary;
    let status = summary.status.as_str();
    let mut lines = vec![format!("{} {}: {status}", summary.kind, summary.id)];
    if let Some(cause) = &summary.cause {
        lines.push(format!("Aborted: {cause}"));
    }
    if let Some(note) = summary.discard_note() {
        lines.push(note);
    }
    if let Some(trace) = &saga.trace_id {
        lines.push(format!("Trace: {trace}"));
    }
    for awaited in &saga.waiting_for {
        let service = awaited.service.as_deref().unwrap_or("nobody");
        let mut line = format!("Waiting for {service} ({})", awaited.step);
        if let Some(error) = &awaited.error {
            line += &format!(": {error}");
        }
        lines.push(line);
    }
    lines
}

fn step_table(saga: &SagaDetail) -> String {
    let rows = saga.steps.iter().map(|step| {
        [
            step.name.to_string(),
            step.service.as_deref().unwrap_or("?").into(),
            step.state.as_str().into(),
        ]
    });
    table(["step", "service", "state"], rows)
}

fn event_table(saga: &SagaDetail) -> String {
    let rows = saga.events.iter().map(|event| {
        [
            time_since_start(saga, event),
            event.service.to_string(),
            event.summary.clone(),
        ]
    });
    table(["after", "service", "event"], rows)
}

/// Its columns have fixed widths, since the lines that follow are not known yet.
fn event_line(saga: &SagaDetail, event: &EventDetail) -> String {
    format!(
        "{:>10}  {:<16} {}\n",
        time_since_start(saga, event),
        escape(&event.service),
        escape(&event.summary)
    )
}

fn time_since_start(saga: &SagaDetail, event: &EventDetail) -> String {
    let elapsed = event.time.since(saga.summary.started);
    format!("{:.3}s", elapsed.as_secs_f64())
}
