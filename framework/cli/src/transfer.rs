//! `pavane export` and `pavane import`.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use pavane::Config;
use pavane::tools::RawMessage;

use crate::output::Output;
use crate::stream::{self, Stretch};

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

/// An export holds the events as they are, secret fields included.
#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    stretch: Stretch,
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
        let (operator, mut out) = (stream::connect(config).await?, BufWriter::new(std::io::stdout()));
        let write = |message: RawMessage| Ok(writeln!(out, "{}", serde_json::to_string(&message)?)?);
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
        let read = || anyhow::Ok(serde_json::from_str::<RawMessage>(line?.trim_start_matches('\u{feff}'))?.checked()?);
        read().with_context(|| format!("line {number}"))
    }))
}

impl Import {
    pub async fn run(self, config: &Config, output: Output) -> Result<()> {
        let mut file = if self.file == *"-" { tempfile::tempfile() } else { File::open(&self.file) }
            .with_context(|| format!("{} cannot be read", self.file.display()))?;
        if self.file == *"-" {
            std::io::copy(&mut std::io::stdin(), &mut file)?;
        }
        // All of it is checked before any is published.
        let count = messages(&file)?.try_fold(0, |count, message| message.map(|_| count + 1))?;
        let operator = stream::connect(config).await?;
        operator.prepare().await?;
        ensure!(
            self.append || operator.extent().await?.messages == 0,
            "the stream of the namespace {} is not empty: add --append to import into it",
            config.namespace
        );

        let (progress, mut batch, mut bytes) = (ProgressBar::new(count), Vec::new(), 0);
        for message in progress.wrap_iter(messages(&file)?) {
            bytes += message.as_ref().map_or(0, |message| message.body.len());
            batch.push(message?);
            if batch.len() == BATCH_MESSAGES || bytes > BATCH_BYTES {
                operator.import(&std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        operator.import(&batch).await?;
        progress.finish_and_clear();
        output.show(&serde_json::json!({ "imported": count }), || format!("Imported {count} messages.\n"))
    }
}
