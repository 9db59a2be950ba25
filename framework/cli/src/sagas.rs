//! `pavane sagas`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pavane::protocol::{Action, Precondition, Status, Target};
use pavane_tracker::{EventDetail, SagaDetail, SagaList, SagaSummary, Search};

use crate::client::{Ending, Signature, Tracker};
use crate::output::{Output, table, text};

const WATCH_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Which {
    /// The saga's kind, such as checkout
    kind: String,
    /// The id that it was started with
    id: String,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List sagas, newest first
    List {
        /// The start of an id, or of a searchable field
        query: Option<String>,
        #[arg(long)]
        kind: Option<String>,
        /// running, completing, compensating, completed, compensated or needs_attention
        #[arg(long)]
        status: Option<String>,
        /// Only those that wait for this step
        #[arg(long, value_name = "STEP")]
        awaits: Option<String>,
        /// Started since this time or age, such as 15m
        #[arg(long)]
        since: Option<String>,
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Show one saga's steps and events
    Show(Which),
    /// Print a saga's events as they come. It exits with 0 once the saga is completed, and 1 if it is compensated or
    /// a part of it was discarded
    Watch(Which),
    /// Ask a saga's owner to abort it
    Abort {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        signature: Signature,
    },
    /// Record by hand the outcome of the phase that a step is in
    Resolve {
        #[command(flatten)]
        which: Which,
        /// The step's name in the plan
        step: String,
        #[command(flatten)]
        ending: Ending,
        #[command(flatten)]
        signature: Signature,
    },
}

impl Which {
    async fn get(&self, tracker: &Tracker) -> Result<SagaDetail> {
        tracker.get(&["sagas", &self.kind, &self.id], &()).await
    }
}

impl Command {
    pub async fn run(self, tracker: &Tracker, output: Output) -> Result<()> {
        match self {
            Self::List {
                query,
                kind,
                status,
                awaits,
                since,
                limit,
            } => {
                let [q, kind, status, awaits, since] =
                    [query, kind, status, awaits, since].map(Option::unwrap_or_default);
                list(
                    tracker,
                    Search {
                        q,
                        kind,
                        status,
                        awaits,
                        since,
                        ..Search::default()
                    },
                    limit,
                    output,
                )
                .await
            }
            Self::Show(which) => which
                .get(tracker)
                .await
                .and_then(|saga| output.show(&saga, || describe(&saga))),
            Self::Watch(which) => watch(tracker, &which, output).await,
            Self::Abort { which, signature } => {
                let SagaDetail {
                    summary: SagaSummary { kind, id, run, .. },
                    steps,
                    ..
                } = which.get(tracker).await?;
                let owner = steps[0]
                    .service
                    .as_deref()
                    .context("the saga's owner is not known")?
                    .into();
                let actions = vec![(
                    owner,
                    Action::Abort {
                        kind,
                        id: id.into(),
                    },
                )];
                output.outcomes(
                    &tracker
                        .order(signature, actions, Some(Precondition::Run(run)))
                        .await?,
                )
            }
            Self::Resolve {
                which,
                step,
                ending,
                signature,
            } => {
                let saga = which.get(tracker).await?;
                let step = saga
                    .steps
                    .iter()
                    .find(|each| each.name.eq_ignore_ascii_case(&step))
                    .with_context(|| format!("the saga has no step {step:?}"))?;
                let service = step
                    .service
                    .as_deref()
                    .context("no service is known to serve the step")?
                    .into();
                let target = Target::Step(
                    saga.summary.run,
                    format!("{}.{}", saga.summary.kind, step.name).into(),
                );
                let actions = vec![(service, Action::Resolve(target, ending.resolution()))];
                output.outcomes(&tracker.order(signature, actions, Some(step.seen)).await?)
            }
        }
    }
}

async fn list(tracker: &Tracker, mut search: Search, limit: usize, output: Output) -> Result<()> {
    let mut found = SagaList {
        sagas: Vec::new(),
        next: None,
    };
    while found.sagas.len() < limit {
        search.limit = (limit - found.sagas.len()).min(1000).to_string();
        let page: SagaList = tracker.get(&["sagas"], &search).await?;
        found = SagaList {
            sagas: [found.sagas, page.sagas].concat(),
            next: page.next,
        };
        let Some(next) = page.next else { break };
        search.cursor = next.to_string();
    }
    let rows = found.sagas.iter().map(|saga| {
        let note = if saga.awaits.is_empty() {
            Vec::from_iter(saga.shortfall().into_iter().chain(saga.cause.clone())).join("; ")
        } else {
            format!("waits for {}", saga.awaits.join(", "))
        };
        [
            saga.kind.to_string(),
            saga.id.to_string(),
            saga.status.as_str().into(),
            saga.started.to_string(),
            note,
        ]
    });
    output.show(&found, || {
        table(["kind", "id", "status", "started", "note"], rows)
    })
}

fn describe(saga: &SagaDetail) -> String {
    let mut head = format!(
        "{} {}: {}\n",
        saga.summary.kind,
        text(&saga.summary.id),
        saga.summary.status.as_str()
    );
    let notes = saga
        .summary
        .cause
        .iter()
        .map(|cause| format!("Aborted: {cause}"))
        .chain(saga.summary.shortfall())
        .chain(saga.trace_id.iter().map(|trace| format!("Trace: {trace}")));
    let waits = saga.waiting_for.iter().map(|it| {
        format!(
            "Waiting for {} ({}){}",
            it.service.as_deref().unwrap_or("nobody"),
            it.step,
            it.error
                .iter()
                .fold(String::new(), |_, error| format!(": {error}"))
        )
    });
    notes
        .chain(waits)
        .for_each(|note| head += &(text(&note) + "\n"));
    let steps = saga.steps.iter().map(|step| {
        [
            step.name.to_string(),
            step.service.as_deref().unwrap_or("?").into(),
            step.state.as_str().into(),
        ]
    });
    let events = saga.events.iter().map(|event| {
        [
            after(saga, event),
            event.service.to_string(),
            event.summary.clone(),
        ]
    });
    [
        head,
        table(["step", "service", "state"], steps),
        table(["after", "service", "event"], events),
    ]
    .join("\n")
}

fn after(saga: &SagaDetail, event: &EventDetail) -> String {
    format!(
        "{:.3}s",
        event.time.since(saga.summary.started).as_secs_f64()
    )
}

async fn watch(tracker: &Tracker, which: &Which, output: Output) -> Result<()> {
    let mut shown = BTreeSet::new();
    loop {
        let saga = which.get(tracker).await?;
        for event in saga.events.iter().filter(|event| shown.insert(event.id)) {
            output.show(event, || {
                format!(
                    "{:>10}  {:<16} {}\n",
                    after(&saga, event),
                    text(&event.service),
                    text(&event.summary)
                )
            })?;
        }
        if let Some(shortfall) = saga
            .summary
            .shortfall()
            .filter(|_| saga.summary.ended.is_some())
        {
            bail!("the saga is settled, but {shortfall}");
        }
        ensure!(
            saga.summary.status != Status::Compensated,
            "the saga was compensated"
        );
        if saga.summary.status == Status::Completed {
            return Ok(());
        }
        tokio::time::sleep(WATCH_PERIOD).await;
    }
}
