//! `pavane replay`: offers past events to a handler or a view again, or rebuilds a view.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pavane::Config;
use pavane::admin::Operator;
use pavane::protocol::{Action, HandlerInfo, HandlerKind, Manifest, Name, OperatorCommand};
use serde::Serialize;

use crate::output::Output;
use crate::stream::{self, History};

/// How long the command waits for the service's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// A replay repeats nothing: the view or handler is offered each event, and takes only those that
/// it has not handled.
#[derive(clap::Args)]
pub struct Replay {
    /// The service
    service: String,
    /// A view's name, or a handler's, such as on:orders.confirmed
    name: String,
    #[command(flatten)]
    history: History,
    /// Fill the view again from the start, beside the old one, and then swap it in
    #[arg(long, conflicts_with_all = ["from_time", "from_sequence", "saga"])]
    rebuild: bool,
    /// Rebuild although the stream's oldest events have expired
    #[arg(long, requires = "rebuild")]
    force: bool,
    /// Only count the events that would be offered
    #[arg(long)]
    dry_run: bool,
    /// Your reason
    #[arg(long, default_value = "a replay")]
    why: String,
    /// Your name
    #[arg(long, env = "USER", default_value = "an operator")]
    by: String,
}

/// The events that a replay would offer.
#[derive(Default, Serialize)]
struct Offer {
    /// How many there are.
    events: u64,
    /// The stream sequence of the first.
    from: Option<u64>,
}

impl Replay {
    pub async fn run(self, config: &Config, output: Output) -> Result<()> {
        let operator = stream::connect(config).await?;
        let manifests = stream::manifests(&operator).await?;
        let manifest = manifests
            .get(self.service.as_str())
            .with_context(|| format!("no service {:?} has run", self.service))?;
        let events = self.events_taken(manifest)?;

        let first = operator.extent().await?.first;
        if self.rebuild && !self.force {
            ensure!(
                first <= 1,
                "events before {first} have expired, so the new view would lack them: \
                 add --force to rebuild it anyway"
            );
        }
        if self.rebuild && !self.dry_run {
            let action = Action::Rebuild(self.name.as_str().into());
            return self.send(&operator, action, output).await;
        }

        let offer = self.find_offer(&operator, &events).await?;
        match offer.from {
            Some(from) if !self.dry_run => {
                let action = Action::Replay {
                    handler: self.name.as_str().into(),
                    from,
                    saga: self.history.saga.clone(),
                };
                self.send(&operator, action, output).await
            }
            _ => output.show(&offer, || {
                format!(
                    "{} events would be offered to {}.\n",
                    offer.events, self.name
                )
            }),
        }
    }

    /// The names of the events that the view or handler takes.
    fn events_taken(&self, manifest: &Manifest) -> Result<Vec<Name>> {
        let mut known_names = BTreeSet::new();
        let mut events = BTreeSet::new();
        for handler in &manifest.handlers {
            let Some(name) = replay_name(handler) else {
                continue;
            };
            known_names.insert(name);
            if name == self.name {
                events.extend(handler.events.iter().cloned());
            }
        }

        if events.is_empty() {
            let known_names: Vec<&str> = known_names.into_iter().collect();
            bail!(
                "{} has no view or handler {:?}, only: {}",
                self.service,
                self.name,
                known_names.join(", ")
            );
        }
        Ok(events.into_iter().collect())
    }

    async fn find_offer(&self, operator: &Operator, events: &[Name]) -> Result<Offer> {
        let mut offer = Offer::default();
        let mut messages = self.history.read(operator, events).await?;
        while let Some(message) = messages.next().await? {
            offer.events += 1;
            offer.from.get_or_insert(message.sequence);
        }
        Ok(offer)
    }

    async fn send(self, operator: &Operator, action: Action, output: Output) -> Result<()> {
        let commands = [(
            self.service,
            OperatorCommand::new(self.by, self.why, action),
        )];
        output.outcomes(&operator.send_commands(&commands, ANSWER_TIMEOUT).await?)
    }
}

/// The name by which a replay knows a handler. A view's handlers all go by the view's name, and a
/// timer's handler cannot be replayed.
fn replay_name(handler: &HandlerInfo) -> Option<&str> {
    match handler.kind {
        HandlerKind::Timer => None,
        HandlerKind::View => handler.name.split(':').next(),
        _ => Some(&handler.name),
    }
}
