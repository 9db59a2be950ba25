//! `pavane import`: publishes the messages of an export.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use pavane::admin::{Operator, RawMessage};
use pavane::{Config, ReadFrom};
use serde_json::json;

use crate::output::Output;
use crate::stream::{self, ALL_EVENTS, Messages};

/// A batch is published once it has this many messages, or this many bytes.
const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

/// Some editors put this at the start of a file.
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(clap::Args)]
pub struct Import {
    /// The export, or - for standard input
    file: PathBuf,
    /// Import into a stream that already holds events. Services that are new to the events will act
    /// on them
    #[arg(long)]
    append: bool,
}

impl Import {
    pub async fn run(self, config: &Config, output: Output) -> Result<()> {
        // All of the file is validated before any of it is published.
        let file = open(&self.file)?;
        let contents = Contents::validate(&file)?;
        let count = contents.count;

        let operator = stream::connect(config).await?;
        operator.prepare().await?;
        let before = operator.extent().await?;
        ensure!(
            self.append || before.messages == 0,
            "the stream of the namespace {} is not empty: add --append to import into it",
            config.namespace
        );
        publish(&operator, &file, count).await?;

        // NATS also acknowledges a message that it drops as a duplicate, so only the stream can
        // say what was stored. A dropped message does no harm if the stream had it already.
        let mut missing = contents.ids;
        remove_stored(&operator, ReadFrom::Sequence(before.last + 1), &mut missing).await?;
        let dropped = missing.len();
        if dropped > 0 {
            remove_stored(&operator, ReadFrom::Beginning, &mut missing).await?;
        }
        ensure!(
            missing.is_empty(),
            "{} of the {count} messages were not stored. NATS took them for duplicates of messages \
             that the stream held a short while ago. Wait until its duplicate window is over, \
             which is usually two minutes, and import again with --append",
            missing.len()
        );

        let duplicates = dropped + contents.repeats;
        report(count - duplicates, duplicates, output)
    }
}

/// Standard input is copied to a temporary file, because an export is read twice.
fn open(path: &Path) -> Result<File> {
    let unreadable = || format!("{} cannot be read", path.display());
    if path != "-" {
        return File::open(path).with_context(unreadable);
    }
    let mut copy = tempfile::tempfile().with_context(unreadable)?;
    io::copy(&mut io::stdin(), &mut copy)?;
    Ok(copy)
}

/// What an export holds.
#[derive(Default)]
struct Contents {
    /// How many messages.
    count: usize,
    /// The ids by which NATS recognises them.
    ids: HashSet<String>,
    /// How many have the id of an earlier one.
    repeats: usize,
}

impl Contents {
    fn validate(file: &File) -> Result<Self> {
        let mut contents = Self::default();
        for message in read_messages(file)? {
            contents.count += 1;
            if let Some(id) = message?.id()
                && !contents.ids.insert(id.to_owned())
            {
                contents.repeats += 1;
            }
        }
        Ok(contents)
    }
}

/// Reads the file from its start, and passes over blank lines.
fn read_messages(mut file: &File) -> Result<impl Iterator<Item = Result<RawMessage>>> {
    file.rewind()?;
    let lines = BufReader::new(file).lines().enumerate();
    Ok(lines.filter_map(|(index, line)| {
        let message = parse_line(line).with_context(|| format!("line {}", index + 1));
        message.transpose()
    }))
}

fn parse_line(line: io::Result<String>) -> Result<Option<RawMessage>> {
    let line = line?;
    if line.trim().is_empty() {
        return Ok(None);
    }
    let message: RawMessage = serde_json::from_str(line.trim_start_matches(BYTE_ORDER_MARK))?;
    message.check_publishable()?;
    Ok(Some(message))
}

async fn publish(operator: &Operator, file: &File, count: usize) -> Result<()> {
    let progress = ProgressBar::new(count as u64);
    let mut batch = Vec::new();
    let mut bytes = 0;
    for message in progress.wrap_iter(read_messages(file)?) {
        let message = message?;
        bytes += message.body.len();
        batch.push(message);
        if batch.len() == BATCH_MESSAGES || bytes > BATCH_BYTES {
            operator.import(&batch).await?;
            batch.clear();
            bytes = 0;
        }
    }
    operator.import(&batch).await?;
    progress.finish_and_clear();
    Ok(())
}

/// Takes the ids of the stream's messages out of `ids`.
async fn remove_stored(
    operator: &Operator,
    from: ReadFrom,
    ids: &mut HashSet<String>,
) -> Result<()> {
    let mut messages = Messages::read(operator, from, ALL_EVENTS).await?;
    while let Some(message) = messages.next().await? {
        if let Some(id) = message.id() {
            ids.remove(id);
        }
    }
    Ok(())
}

fn report(imported: usize, duplicates: usize, output: Output) -> Result<()> {
    let counts = json!({ "imported": imported, "duplicates": duplicates });
    output.show(&counts, || {
        let mut text = format!("Imported {imported} messages.");
        if duplicates > 0 {
            text += &format!(" The other {duplicates} were already in the stream.");
        }
        text + "\n"
    })
}
