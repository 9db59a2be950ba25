//! `pavane sagas`: finds, follows and steers sagas through the tracker.

mod list;
mod show;
mod steer;

use anyhow::Result;

use crate::client::TrackerClient;
use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List sagas, newest first
    List(list::List),
    /// Show one saga's steps and events
    #[command(override_usage = "pavane sagas show [OPTIONS] [KIND] <ID>")]
    Show(show::SagaName),
    /// Print a saga's events as they come. It exits with 0 once the saga is completed, and 1 if it
    /// is compensated or a part of it was discarded
    #[command(override_usage = "pavane sagas watch [OPTIONS] [KIND] <ID>")]
    Watch(show::SagaName),
    /// Ask a saga's owner to abort it
    Abort(steer::Abort),
    /// Record by hand the outcome of the phase that a step is in
    Resolve(steer::Resolve),
}

impl Command {
    pub async fn run(self, tracker: &TrackerClient, output: Output) -> Result<()> {
        match self {
            Self::List(list) => list.run(tracker, output).await,
            Self::Show(name) => show::show(tracker, name, output).await,
            Self::Watch(name) => show::watch(tracker, name, output).await,
            Self::Abort(abort) => abort.run(tracker, output).await,
            Self::Resolve(resolve) => resolve.run(tracker, output).await,
        }
    }
}
