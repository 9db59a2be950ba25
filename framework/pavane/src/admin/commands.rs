//! Publishes operator commands, and collects the services' answers.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use pavane_protocol::{
    Envelope, EventId, Json, Notice, OperatorCommand, Payload, Topic, check_token,
};
use serde::{Deserialize, Serialize};

use super::{Operator, StreamReader};
use crate::bus::Message;
use crate::foreign::ReadFrom;
use crate::model::error::Error;

/// What became of an operator command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandOutcome {
    /// The service carried it out. The text says what it did.
    Done(String),
    /// The service did nothing. The text says why.
    Refused(String),
    /// No answer came in time. The command stays in the stream, and the service carries it out or
    /// refuses it when it next runs.
    Sent,
}

impl Operator {
    /// Publishes each command to the service named beside it, and waits up to `timeout` for the
    /// answers. It returns one outcome for each command, in the same order.
    ///
    /// It fails if a service's name is invalid, or if NATS does not take the commands. In the
    /// second case, some of them may have been published.
    pub async fn send_commands(
        &self,
        commands: &[(String, OperatorCommand)],
        timeout: Duration,
    ) -> Result<Vec<CommandOutcome>, Error> {
        let mut events = Vec::new();
        for (service, command) in commands {
            events.push(self.command_event(service, command)?);
        }

        // The reader starts before the commands are published, so that it misses no answer.
        let filters = [Topic::Notice("answered").filter()];
        let reader = self.read(ReadFrom::Now, &filters).await?;
        let messages = events
            .iter()
            .map(|event| Message::of(&self.namespace, event))
            .collect();
        self.publish(messages).await?;

        // The commands are published by now, so a wait that fails or times out is not an error.
        let mut outcomes = vec![CommandOutcome::Sent; events.len()];
        let answers = collect_answers(reader, &events, &mut outcomes);
        let _ = tokio::time::timeout(timeout, answers).await;
        Ok(outcomes)
    }

    fn command_event(&self, service: &str, command: &OperatorCommand) -> Result<Envelope, Error> {
        check_token(service)?;
        let body = Json::of(command).map_err(|error| Error::Invalid(error.to_string()))?;
        let name = Topic::OperatorCommand(service).name(&self.name);
        Ok(Envelope::new(
            EventId(uuid::Uuid::now_v7()),
            self.name.as_str().into(),
            SystemTime::now().into(),
            Payload::new(name, body),
        ))
    }
}

/// Fills in the outcome of each command as its answer comes, until all are answered.
async fn collect_answers(
    mut reader: StreamReader,
    commands: &[Envelope],
    outcomes: &mut [CommandOutcome],
) -> Result<(), Error> {
    let index_by_id: BTreeMap<EventId, usize> = commands
        .iter()
        .enumerate()
        .map(|(index, command)| (command.id, index))
        .collect();

    while outcomes.contains(&CommandOutcome::Sent) {
        for message in reader.next().await? {
            if let Ok(Notice::CommandAnswered {
                command, result, ..
            }) = Json(message.body).parse()
                && let Some(&index) = index_by_id.get(&command)
            {
                outcomes[index] = match result {
                    Ok(account) => CommandOutcome::Done(account),
                    Err(reason) => CommandOutcome::Refused(reason),
                };
            }
        }
    }
    Ok(())
}
