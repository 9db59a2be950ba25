//! `pavane parked`: lists parked work, and retries, discards or resolves it.

use anyhow::{Result, ensure};
use pavane::protocol::{Action, EventId, Target};
use pavane_tracker::api::{ParkedItem, ParkedList};

use crate::client::TrackerClient;
use crate::flags::{Ending, Signature};
use crate::output::{Output, table};

/// How much of an error a table shows. `--json` has all of it.
const MAX_ERROR_CHARS: usize = 120;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List parked work, oldest first
    List(Filter),
    /// Run it again, with a fresh count of attempts
    Retry(Selection),
    /// Drop it. A step that has not succeeded aborts its saga, and a compensation is never carried
    /// out
    Discard(Selection),
    /// Record that a person has done it
    Resolve {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        ending: Ending,
    },
}

#[derive(clap::Args)]
pub struct Filter {
    /// Only this service's work
    #[arg(long)]
    service: Option<String>,
    /// Only this handler's work. Give its whole name, as the list shows it: checkout.Reserve
    #[arg(long)]
    handler: Option<String>,
    /// Only work whose error holds this text
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
}

#[derive(clap::Args)]
pub struct Selection {
    /// Ids from `pavane parked list`
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    ids: Vec<EventId>,
    /// All that match the filters
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    signature: Signature,
}

impl Command {
    pub async fn run(self, tracker: &TrackerClient, output: Output) -> Result<()> {
        match self {
            Self::List(filter) => list(tracker, &filter, output).await,
            Self::Retry(selection) => selection.send(tracker, Action::Retry, output).await,
            Self::Discard(selection) => selection.send(tracker, Action::Discard, output).await,
            Self::Resolve { selection, ending } => {
                let resolve = |target| Action::Resolve(target, ending.resolution());
                selection.send(tracker, resolve, output).await
            }
        }
    }
}

impl Filter {
    /// All the parked work that matches, oldest first.
    async fn find(&self, tracker: &TrackerClient) -> Result<Vec<ParkedItem>> {
        let mut items = Vec::new();
        let mut cursor = None;
        loop {
            let page = tracker.parked(cursor).await?;
            items.extend(page.parked.into_iter().filter(|item| self.matches(item)));
            cursor = page.next;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }

    /// Every filter ignores case.
    fn matches(&self, item: &ParkedItem) -> bool {
        if let Some(service) = &self.service
            && !item.service.eq_ignore_ascii_case(service.trim())
        {
            return false;
        }
        if let Some(handler) = &self.handler
            && !item.handler.eq_ignore_ascii_case(handler.trim())
        {
            return false;
        }
        match &self.error {
            Some(text) => item.error.to_lowercase().contains(&text.to_lowercase()),
            None => true,
        }
    }
}

impl Selection {
    /// Sends one operator command for each selected item. With an unknown id, it sends none.
    async fn send(
        &self,
        tracker: &TrackerClient,
        action: impl Fn(Target) -> Action,
        output: Output,
    ) -> Result<()> {
        let items = self.filter.find(tracker).await?;
        for &id in &self.ids {
            ensure!(
                items.iter().any(|item| item.id == id),
                "nothing is parked under {id}: work that is parked again gets a new id"
            );
        }

        let actions: Vec<(String, Action)> = items
            .into_iter()
            .filter(|item| self.all || self.ids.contains(&item.id))
            .map(|item| (item.service.into(), action(Target::Job(item.job))))
            .collect();
        // Each job names the parking that was listed, so no other precondition is needed.
        let outcomes = tracker.send_commands(&self.signature, &actions, None);
        output.outcomes(&outcomes.await?)
    }
}

async fn list(tracker: &TrackerClient, filter: &Filter, output: Output) -> Result<()> {
    let list = ParkedList {
        parked: filter.find(tracker).await?,
        next: None,
    };
    output.show(&list, || {
        let headings = ["id", "service", "handler", "saga", "error"];
        table(headings, list.parked.iter().map(row))
    })
}

fn row(item: &ParkedItem) -> [String; 5] {
    let saga = match &item.saga {
        Some((kind, id)) => format!("{kind} {id}"),
        None => String::new(),
    };
    [
        item.id.to_string(),
        item.service.to_string(),
        format!("{} ({})", item.handler, item.phase),
        saga,
        item.error.chars().take(MAX_ERROR_CHARS).collect(),
    ]
}
