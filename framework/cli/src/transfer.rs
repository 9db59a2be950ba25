//! `pavane export` and `pavane import`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use pavane::admin::{Operator, RawMessage};
use pavane::protocol::Name;
use pavane::{Config, ReadFrom};

use crate::output::Output;
use crate::stream::{self, Stretch};

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    stretch: Stretch,
    /// Print secret fields in clear. Without this they are masked, and the events that hold them cannot be imported
    #[arg(long)]
    with_secrets: bool,
}

#[derive(clap::Args)]
pub struct Import {
    /// The export, or - for standard input
    file: PathBuf,
    /// Import into a stream that already holds events. Services that are new to the events will act on them
    #[arg(long)]
    append: bool,
}

impl Export {
    pub async fn run(self, config: &Config) -> Result<()> {
        let (operator, mut out) = (
            stream::connect(config).await?,
            BufWriter::new(std::io::stdout()),
        );
        let write = |mut message: RawMessage| {
            if !self.with_secrets {
                message.mask();
            }
            Ok(writeln!(out, "{}", serde_json::to_string(&message)?)?)
        };
        self.stretch.each(&operator, &[], write).await?;
        Ok(out.flush()?)
    }
}

fn messages(mut file: &File) -> Result<impl Iterator<Item = Result<RawMessage>>> {
    file.rewind()?;
    let lines = BufReader::new(file)
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
    Ok(lines.map(|(line, number)| {
        let read = || {
            let message: RawMessage = serde_json::from_str(line?.trim_start_matches('\u{feff}'))?;
            message.check_publishable()?;
            anyhow::Ok(message)
        };
        read().with_context(|| format!("line {number}"))
    }))
}

impl Import {
    pub async fn run(self, config: &Config, output: Output) -> Result<()> {
        let mut file = if self.file == *"-" {
            tempfile::tempfile()
        } else {
            File::open(&self.file)
        }
        .with_context(|| format!("{} cannot be read", self.file.display()))?;
        if self.file == *"-" {
            std::io::copy(&mut std::io::stdin(), &mut file)?;
        }
        // All of it is checked before any is published.
        let mut count = 0;
        let mut repeats = 0;
        let mut unseen = HashSet::new();
        for message in messages(&file)? {
            count += 1;
            if message?
                .id()
                .is_some_and(|id| !unseen.insert(id.to_owned()))
            {
                repeats += 1;
            }
        }
        let operator = stream::connect(config).await?;
        operator.prepare().await?;
        let before = operator.extent().await?;
        ensure!(
            self.append || before.messages == 0,
            "the stream of the namespace {} is not empty: add --append to import into it",
            config.namespace
        );
        publish(&operator, &file, count).await?;

        // NATS also acknowledges a message that it drops as a duplicate, so only the stream can say what was stored.
        cross_off(&operator, ReadFrom::Sequence(before.last + 1), &mut unseen).await?;
        let dropped = unseen.len();
        if dropped > 0 {
            cross_off(&operator, ReadFrom::Beginning, &mut unseen).await?;
        }
        ensure!(
            unseen.is_empty(),
            "{} of the {count} messages were not stored. NATS took them for duplicates of messages that the stream held \
             a short while ago. Wait until its duplicate window is over, which is usually two minutes, and import again \
             with --append",
            unseen.len()
        );
        let duplicates = dropped + repeats;
        let imported = count - duplicates;
        output.show(&serde_json::json!({ "imported": imported, "duplicates": duplicates }), || match duplicates {
            0 => format!("Imported {imported} messages.\n"),
            _ => format!("Imported {imported} messages. The other {duplicates} were already in the stream.\n"),
        })
    }
}

async fn publish(operator: &Operator, file: &File, count: usize) -> Result<()> {
    let progress = ProgressBar::new(count as u64);
    let mut batch = Vec::new();
    let mut bytes = 0;
    for message in progress.wrap_iter(messages(file)?) {
        let message = message?;
        bytes += message.body.len();
        batch.push(message);
        if batch.len() == BATCH_MESSAGES || bytes > BATCH_BYTES {
            operator.import(&std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
    }
    operator.import(&batch).await?;
    progress.finish_and_clear();
    Ok(())
}

/// Takes the ids of the stream's messages out of `ids`.
async fn cross_off(operator: &Operator, from: ReadFrom, ids: &mut HashSet<String>) -> Result<()> {
    const EVERY_EVENT: &[Name] = &[];
    stream::each(operator, from, EVERY_EVENT, |message| {
        if let Some(id) = message.id() {
            ids.remove(id);
        }
        Ok(())
    })
    .await
}
