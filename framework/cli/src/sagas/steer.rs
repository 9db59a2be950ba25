//! `pavane sagas abort` and `pavane sagas resolve`.
//!
//! Unlike `show`, these need the saga's kind. The tracker may be behind the stream, so it may know
//! only one of two sagas that share an id, and neither command can be taken back.

use anyhow::{Context, Result};
use pavane::protocol::{Action, Precondition, Target};
use pavane_tracker::flows;

use crate::client::TrackerClient;
use crate::flags::{Ending, Signature};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Abort {
    /// The saga's kind, such as checkout
    kind: String,
    /// The id that it was started with
    id: String,
    #[command(flatten)]
    signature: Signature,
}

#[derive(clap::Args)]
pub struct Resolve {
    /// The saga's kind, such as checkout
    kind: String,
    /// The id that it was started with
    id: String,
    /// The step's name in the plan
    step: String,
    #[command(flatten)]
    ending: Ending,
    #[command(flatten)]
    signature: Signature,
}

impl Abort {
    pub async fn run(self, tracker: &TrackerClient, output: Output) -> Result<()> {
        let saga = tracker.saga(&self.kind, &self.id).await?;
        let owner = saga.steps.first().and_then(|step| step.service.as_deref());
        let owner = owner.context("the saga's owner is not known")?;

        let action = Action::Abort {
            kind: saga.summary.kind,
            id: saga.summary.id.into(),
        };
        let seen = Precondition::Run(saga.summary.run);
        let outcomes = tracker
            .send_commands(&self.signature, &[(owner.into(), action)], Some(seen))
            .await?;
        output.outcomes(&outcomes)
    }
}

impl Resolve {
    pub async fn run(self, tracker: &TrackerClient, output: Output) -> Result<()> {
        let saga = tracker.saga(&self.kind, &self.id).await?;
        let step = saga
            .steps
            .iter()
            .find(|step| step.name.eq_ignore_ascii_case(&self.step))
            .with_context(|| format!("the saga has no step {:?}", self.step))?;
        let service = step.service.as_deref();
        let service = service.context("no service is known to serve the step")?;

        let handler = flows::step_handler(&saga.summary.kind, &step.name);
        let target = Target::Step(saga.summary.run, handler.into());
        let action = Action::Resolve(target, self.ending.resolution());
        let outcomes = tracker
            .send_commands(
                &self.signature,
                &[(service.into(), action)],
                Some(step.seen),
            )
            .await?;
        output.outcomes(&outcomes)
    }
}
