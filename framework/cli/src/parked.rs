//! `pavane parked`.

use anyhow::{Result, bail};
use pavane::protocol::{Action, EventId, Target};
use pavane_tracker::{ParkedItem, ParkedList};

use crate::client::{Ending, Signature, Tracker};
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Filter {
    /// Only this service's
    #[arg(long)]
    service: Option<String>,
    /// Only those whose error holds this text
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
}

#[derive(clap::Args)]
pub struct Choice {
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

#[derive(clap::Subcommand)]
pub enum Command {
    /// List parked work, oldest first
    List(Filter),
    /// Run it again, with a fresh count of attempts
    Retry(Choice),
    /// Drop it. A step that has not succeeded aborts its saga, and a compensation is never carried out
    Discard(Choice),
    /// Record that a person has done it
    Resolve {
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        ending: Ending,
    },
}

impl Filter {
    async fn find(&self, tracker: &Tracker) -> Result<Vec<ParkedItem>> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let page: ParkedList = tracker.get(&["parked"], &[("cursor", cursor)]).await?;
            items.extend(page.parked.into_iter().filter(|item| {
                self.service
                    .as_ref()
                    .is_none_or(|service| item.service.eq_ignore_ascii_case(service.trim()))
                    && self
                        .error
                        .as_ref()
                        .is_none_or(|text| item.error.to_lowercase().contains(&text.to_lowercase()))
            }));
            cursor = page.next;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }
}

impl Choice {
    async fn order(
        self,
        tracker: &Tracker,
        output: Output,
        action: impl Fn(Target) -> Action,
    ) -> Result<()> {
        let mut items = self.filter.find(tracker).await?;
        if let Some(id) = self
            .ids
            .iter()
            .find(|id| !items.iter().any(|item| item.id == **id))
        {
            bail!("nothing is parked under {id}: work that is parked again gets a new id");
        }
        items.retain(|item| self.all || self.ids.contains(&item.id));
        let actions = items
            .into_iter()
            .map(|item| (item.service.into(), action(Target::Job(item.job))));
        output.outcomes(
            &tracker
                .order(self.signature, actions.collect(), None)
                .await?,
        )
    }
}

impl Command {
    pub async fn run(self, tracker: &Tracker, output: Output) -> Result<()> {
        match self {
            Self::Retry(choice) => choice.order(tracker, output, Action::Retry).await,
            Self::Discard(choice) => choice.order(tracker, output, Action::Discard).await,
            Self::Resolve { choice, ending } => {
                choice
                    .order(tracker, output, |target| {
                        Action::Resolve(target, ending.resolution())
                    })
                    .await
            }
            Self::List(filter) => {
                let list = ParkedList {
                    parked: filter.find(tracker).await?,
                    next: None,
                };
                let rows = list.parked.iter().map(|item| {
                    let saga = item
                        .saga
                        .as_ref()
                        .map(|(kind, id)| format!("{kind} {id}"))
                        .unwrap_or_default();
                    [
                        item.id.to_string(),
                        item.service.to_string(),
                        format!("{} ({})", item.handler, item.phase),
                        saga,
                        item.error.chars().take(120).collect(),
                    ]
                });
                output.show(&list, || {
                    table(["id", "service", "handler", "saga", "error"], rows)
                })
            }
        }
    }
}
