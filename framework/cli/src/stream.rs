//! Reads the event stream directly, for the commands that need no tracker.

use std::collections::BTreeMap;

use anyhow::Result;
use pavane::admin::{Operator, RawMessage, StreamReader};
use pavane::protocol::{Name, Notice, Timestamp, Topic};
use pavane::{Config, ReadFrom};
use pavane_tracker::flows::Manifests;
use pavane_tracker::time_or_age;

/// With no filter, every event is read.
pub const ALL_EVENTS: &[Name] = &[];

pub async fn connect(config: &Config) -> Result<Operator> {
    Ok(Operator::connect("operator", config).await?)
}

/// Creates the event stream, and each service's journal.
pub async fn create(config: &Config, services: &[String]) -> Result<()> {
    connect(config).await?.prepare().await?;
    for service in services {
        let as_service = Operator::connect(service, config).await?;
        as_service.prepare_journal().await?;
    }
    Ok(())
}

/// A part of the stream's history. With no flag it is all of it.
#[derive(clap::Args)]
pub struct History {
    /// From this time (RFC 3339) or age, such as 2h
    #[arg(long, value_name = "TIME", value_parser = time_or_age, conflicts_with = "from_sequence")]
    from_time: Option<Timestamp>,
    /// From this stream sequence
    #[arg(long, value_name = "N")]
    from_sequence: Option<u64>,
    /// Only the events of the saga with this id
    #[arg(long, value_name = "ID")]
    pub saga: Option<String>,
}

impl History {
    /// Reads those of its events whose names match one of the filters.
    pub async fn read(&self, operator: &Operator, filters: &[Name]) -> Result<Messages> {
        let from = match (self.from_time, self.from_sequence) {
            (Some(time), _) => ReadFrom::Time(time.into()),
            (None, Some(sequence)) => ReadFrom::Sequence(sequence),
            (None, None) => ReadFrom::Beginning,
        };
        let mut messages = Messages::read(operator, from, filters).await?;
        messages.saga_id = self.saga.clone();
        Ok(messages)
    }
}

/// The messages that were in the stream when the reading began, in order.
pub struct Messages {
    reader: StreamReader,
    /// What is left of the batch that the reader gave last.
    batch: std::vec::IntoIter<RawMessage>,
    /// The reading stops here, or on a busy stream it might never end.
    last_sequence: u64,
    /// If this is set, only the events of the saga with this id are returned.
    saga_id: Option<String>,
}

impl Messages {
    pub async fn read(operator: &Operator, from: ReadFrom, filters: &[Name]) -> Result<Self> {
        let last_sequence = operator.extent().await?.last;
        Ok(Self {
            reader: operator.read(from, filters).await?,
            batch: Vec::new().into_iter(),
            last_sequence,
            saga_id: None,
        })
    }

    pub async fn next(&mut self) -> Result<Option<RawMessage>> {
        loop {
            match self.batch.next() {
                Some(message) if message.sequence > self.last_sequence => return Ok(None),
                Some(message) if self.is_wanted(&message) => return Ok(Some(message)),
                Some(_) => {}
                None if self.reader.is_at_end() => return Ok(None),
                None => self.batch = self.reader.next().await?.into_iter(),
            }
        }
    }

    fn is_wanted(&self, message: &RawMessage) -> bool {
        let Some(id) = &self.saga_id else {
            return true;
        };
        let Ok(event) = message.event() else {
            return false;
        };
        event.saga.is_some_and(|saga| saga.id == id)
    }
}

/// What each service last said that it handles.
pub async fn manifests(operator: &Operator) -> Result<Manifests> {
    let filters = [Topic::Notice("manifest").filter()];
    let mut messages = Messages::read(operator, ReadFrom::Beginning, &filters).await?;

    let mut manifests = Manifests::new();
    let mut announced_at = BTreeMap::new();
    while let Some(message) = messages.next().await? {
        let Ok(event) = message.event() else { continue };
        let Ok(Notice::Manifest(manifest)) = event.payload.body.parse() else {
            continue;
        };
        // A repair may publish an old manifest again, after a newer one.
        let latest = announced_at
            .entry(event.source.clone())
            .or_insert(event.time);
        if event.time >= *latest {
            *latest = event.time;
            manifests.insert(event.source, manifest);
        }
    }
    Ok(manifests)
}
