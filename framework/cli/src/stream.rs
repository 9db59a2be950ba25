//! Reading the event stream directly, for the commands that need no tracker.

use std::collections::BTreeMap;

use anyhow::Result;
use pavane::admin::{Operator, RawMessage};
use pavane::protocol::{Manifest, Name, Notice, Timestamp, Topic};
use pavane::{Config, ReadFrom};

pub type Manifests = BTreeMap<Name, Manifest>;

/// A stretch of history. With no flag it is all of it.
#[derive(clap::Args)]
pub struct Stretch {
    /// From this time (RFC 3339) or age, such as 2h
    #[arg(long, value_name = "TIME", value_parser = pavane_tracker::time_or_age, conflicts_with = "from_sequence")]
    pub from_time: Option<Timestamp>,
    /// From this stream sequence
    #[arg(long, value_name = "N")]
    pub from_sequence: Option<u64>,
    /// Only the events of the saga with this id
    #[arg(long, value_name = "ID")]
    pub saga: Option<String>,
}

impl Stretch {
    pub async fn each(
        &self,
        operator: &Operator,
        filters: &[Name],
        mut visit: impl FnMut(RawMessage) -> Result<()>,
    ) -> Result<()> {
        let from = self
            .from_time
            .map(|time| ReadFrom::Time(time.into()))
            .or(self.from_sequence.map(ReadFrom::Sequence))
            .unwrap_or(ReadFrom::Beginning);
        let is_wanted = |message: &RawMessage| {
            self.saga.as_ref().is_none_or(|id| {
                message
                    .event()
                    .is_ok_and(|event| event.saga.is_some_and(|saga| saga.id == id))
            })
        };
        each(operator, from, filters, |message| {
            if is_wanted(&message) {
                visit(message)
            } else {
                Ok(())
            }
        })
        .await
    }
}

pub async fn connect(config: &Config) -> Result<Operator> {
    Ok(Operator::connect("operator", config).await?)
}

/// Visits the messages that are in the stream now, in order.
pub async fn each(
    operator: &Operator,
    from: ReadFrom,
    filters: &[Name],
    mut visit: impl FnMut(RawMessage) -> Result<()>,
) -> Result<()> {
    let (last, mut reader) = (
        operator.extent().await?.last,
        operator.read(from, filters).await?,
    );
    while !reader.is_at_end() {
        for message in reader.next().await? {
            if message.sequence > last {
                return Ok(());
            }
            visit(message)?;
        }
    }
    Ok(())
}

/// What each service last said that it handles.
pub async fn manifests(operator: &Operator) -> Result<Manifests> {
    let mut latest = BTreeMap::new();
    each(
        operator,
        ReadFrom::Beginning,
        &[Topic::Notice("manifest").filter()],
        |message| {
            if let Ok(event) = message.event()
                && let Ok(Notice::Manifest(manifest)) = event.payload.body.parse()
                && latest
                    .get(&event.source)
                    .is_none_or(|(time, _)| *time <= event.time)
            {
                latest.insert(event.source, (event.time, manifest));
            }
            Ok(())
        },
    )
    .await?;
    Ok(latest
        .into_iter()
        .map(|(service, (_, manifest))| (service, manifest))
        .collect())
}

pub async fn create(config: &Config, services: &[String]) -> Result<()> {
    connect(config).await?.prepare().await?;
    for service in services {
        Operator::connect(service, config)
            .await?
            .prepare_journal()
            .await?;
    }
    Ok(())
}
