//! `pavane replay`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pavane::Config;
use pavane::protocol::{Action, HandlerKind, Name, OperatorCommand};
use pavane_tracker::Outcome;

use crate::output::Output;
use crate::stream::{self, Stretch};

/// A replay repeats nothing: the view or handler is offered each event, and takes only those that it has not handled.
#[derive(clap::Args)]
pub struct Replay {
    /// The service
    service: String,
    /// A view's name, or a handler's, such as on:orders.confirmed
    name: String,
    #[command(flatten)]
    stretch: Stretch,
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

impl Replay {
    pub async fn run(self, config: &Config, output: Output) -> Result<()> {
        let Self {
            service,
            name,
            stretch,
            why,
            by,
            ..
        } = self;
        let operator = stream::connect(config).await?;
        let manifest = stream::manifests(&operator)
            .await?
            .remove(service.as_str())
            .with_context(|| format!("no service {service:?} has run"))?;
        let target = |handler: &pavane::protocol::HandlerInfo| match handler.kind {
            HandlerKind::View => handler
                .name
                .split(':')
                .next()
                .unwrap_or_default()
                .to_owned(),
            _ => handler.name.to_string(),
        };
        let handlers = Vec::from_iter(
            manifest
                .handlers
                .iter()
                .filter(|handler| handler.kind != HandlerKind::Timer),
        );
        let events = BTreeSet::from_iter(
            handlers
                .iter()
                .filter(|handler| target(handler) == name)
                .flat_map(|handler| handler.events.clone()),
        );
        let known = Vec::from_iter(BTreeSet::from_iter(
            handlers.iter().map(|handler| target(handler)),
        ))
        .join(", ");
        ensure!(
            !events.is_empty(),
            "{service} has no view or handler {name:?}, only: {known}"
        );
        let first = operator.extent().await?.first;
        ensure!(
            !self.rebuild || self.force || first <= 1,
            "events before {first} have expired, so the new view would lack them: add --force to rebuild it anyway"
        );

        let (mut count, mut from) = (0, None);
        if self.dry_run || !self.rebuild {
            let note = |message: pavane::admin::RawMessage| {
                (count, from) = (count + 1, from.or(Some(message.sequence)));
                Ok(())
            };
            stretch
                .each(&operator, &Vec::<Name>::from_iter(events), note)
                .await?;
        }
        let action = match from {
            _ if self.dry_run => None,
            _ if self.rebuild => Some(Action::Rebuild(name.as_str().into())),
            from => from.map(|from| Action::Replay {
                handler: name.as_str().into(),
                from,
                saga: stretch.saga,
            }),
        };
        let Some(action) = action else {
            return output.show(
                &serde_json::json!({ "events": count, "from": from }),
                || format!("{count} events would be offered to {name}.\n"),
            );
        };
        let answers = operator
            .send_commands(
                &[(service, OperatorCommand::new(by, why, action))],
                Duration::from_secs(5),
            )
            .await?;
        output.outcomes(&Vec::from_iter(answers.into_iter().map(Outcome::from)))
    }
}
