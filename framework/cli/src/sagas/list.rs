//! `pavane sagas list`.

use anyhow::Result;
use pavane_tracker::api::{MAX_PAGE_SIZE, SagaList, SagaSummary, Search};

use crate::client::TrackerClient;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct List {
    /// The start of an id, or of a searchable field
    query: Option<String>,
    /// Only sagas of this kind, such as checkout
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
    /// The most sagas to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
}

impl List {
    pub async fn run(self, tracker: &TrackerClient, output: Output) -> Result<()> {
        let search = Search {
            q: self.query.unwrap_or_default(),
            kind: self.kind.unwrap_or_default(),
            status: self.status.unwrap_or_default(),
            awaits: self.awaits.unwrap_or_default(),
            since: self.since.unwrap_or_default(),
            ..Search::default()
        };
        let found = find(tracker, search, self.limit).await?;
        output.show(&found, || {
            let headings = ["kind", "id", "status", "started", "note"];
            table(headings, found.sagas.iter().map(row))
        })
    }
}

/// Reads as many pages as it takes to have `limit` sagas.
async fn find(tracker: &TrackerClient, mut search: Search, limit: usize) -> Result<SagaList> {
    let mut found = SagaList {
        sagas: Vec::new(),
        next: None,
    };
    while found.sagas.len() < limit {
        let missing = limit - found.sagas.len();
        search.limit = missing.min(MAX_PAGE_SIZE).to_string();
        let page = tracker.search(&search).await?;
        found.sagas.extend(page.sagas);
        found.next = page.next;

        let Some(next) = page.next else { break };
        search.cursor = next.to_string();
    }
    Ok(found)
}

fn row(saga: &SagaSummary) -> [String; 5] {
    [
        saga.kind.to_string(),
        saga.id.to_string(),
        saga.status.as_str().into(),
        saga.started.to_string(),
        note(saga),
    ]
}

/// What the saga waits for, or else what went wrong in it.
fn note(saga: &SagaSummary) -> String {
    if !saga.awaits.is_empty() {
        return format!("waits for {}", saga.awaits.join(", "));
    }
    match (saga.discard_note(), saga.cause.clone()) {
        (Some(discarded), Some(cause)) => format!("{discarded}; {cause}"),
        (Some(note), None) | (None, Some(note)) => note,
        (None, None) => String::new(),
    }
}
