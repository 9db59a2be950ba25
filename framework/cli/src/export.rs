//! `pavane export`: writes the event stream to standard output, one message on each line.

use std::io::{BufWriter, Write};

use anyhow::Result;
use pavane::Config;

use crate::stream::{self, ALL_EVENTS, History};

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    history: History,
    /// Print secret fields in clear. Without this they are masked, and the events that hold them
    /// cannot be imported
    #[arg(long)]
    with_secrets: bool,
}

impl Export {
    pub async fn run(self, config: &Config) -> Result<()> {
        let operator = stream::connect(config).await?;
        let mut messages = self.history.read(&operator, ALL_EVENTS).await?;

        let mut stdout = BufWriter::new(std::io::stdout());
        while let Some(mut message) = messages.next().await? {
            if !self.with_secrets {
                message.mask();
            }
            writeln!(stdout, "{}", serde_json::to_string(&message)?)?;
        }
        Ok(stdout.flush()?)
    }
}
