//! Hands inputs to the committer, which applies them in turns.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::durability::Durability;
use super::supervisor::RETRY;
use crate::Error;
use crate::turn::command::{Command, Reply, TypedCommand};
use crate::turn::{Commit, Input};

/// Whoever hands in an input waits once this many are queued.
const QUEUE_LENGTH: usize = 8192;

/// The sending ends of the committer's queues.
pub(crate) struct Turns {
    inputs: mpsc::Sender<Request>,
    renewals: mpsc::Sender<Request>,
    durability: Arc<Durability>,
}

/// The receiving ends. Renewals of claims have their own, so that no backlog makes a claim lapse.
pub(crate) struct Queues {
    pub inputs: mpsc::Receiver<Request>,
    pub renewals: mpsc::Receiver<Request>,
}

/// An input, and where to say what became of it.
pub(crate) struct Request {
    pub input: Input,
    pub reply: oneshot::Sender<Result<Applied, Box<Unapplied>>>,
}

/// The outcome of an input whose turn was committed.
pub(crate) struct Applied {
    /// An error means that a command was refused.
    pub reply: Result<Reply, Error>,
    pub commit: Commit,
}

/// An input whose turn was not committed. It is given back, so that it can be tried again.
pub(crate) struct Unapplied {
    pub input: Input,
    pub error: Error,
}

/// Stands for an input on its way into a turn.
pub(crate) struct Ticket(oneshot::Receiver<Result<Applied, Box<Unapplied>>>);

impl Ticket {
    /// Waits until the input's turn is committed.
    pub async fn committed(self) -> Result<(), Error> {
        self.applied().await?;
        Ok(())
    }

    async fn applied(self) -> Result<Applied, Error> {
        match self.0.await {
            Ok(Ok(applied)) => Ok(applied),
            Ok(Err(unapplied)) => Err(unapplied.error),
            Err(_) => Err(Error::Stopped),
        }
    }
}

impl Turns {
    pub fn new(durability: Arc<Durability>) -> (Self, Queues) {
        let (input_sender, inputs) = mpsc::channel(QUEUE_LENGTH);
        let (renewal_sender, renewals) = mpsc::channel(QUEUE_LENGTH);
        let turns = Self {
            inputs: input_sender,
            renewals: renewal_sender,
            durability,
        };
        (turns, Queues { inputs, renewals })
    }

    /// Queues an input, without waiting for its turn.
    pub async fn enqueue(&self, input: Input) -> Ticket {
        let queue = match input {
            Input::Command(Command::RenewClaim(_)) => &self.renewals,
            _ => &self.inputs,
        };
        let (reply, ticket) = oneshot::channel();
        // If the service has stopped, the ticket says so.
        let _ = queue.send(Request { input, reply }).await;
        Ticket(ticket)
    }

    /// Applies an input that has no reply, and waits until it is committed.
    pub async fn apply(&self, input: Input) -> Result<(), Error> {
        self.enqueue(input).await.committed().await
    }

    /// Applies a command, and gives its reply once it is committed. Some commands also
    /// [wait for the journal](Command::needs_durable_reply).
    pub async fn submit<C: TypedCommand>(&self, command: C) -> Result<C::Reply, Error> {
        let reply = self.submit_untyped(command.into_command()).await?;
        Ok(C::unwrap_reply(reply))
    }

    /// As [`Self::submit`], for a command of any type.
    pub async fn submit_untyped(&self, command: Command) -> Result<Reply, Error> {
        let needs_durable_reply = command.needs_durable_reply();
        let ticket = self.enqueue(Input::Command(command)).await;
        let Applied { reply, commit } = ticket.applied().await?;
        let reply = reply?;
        if needs_durable_reply {
            self.durability.confirm(commit).await?;
        }
        Ok(reply)
    }

    /// Applies all of the inputs, in as few turns as can be.
    pub async fn apply_all(&self, inputs: Vec<Input>) -> Result<Vec<Commit>, Error> {
        let mut tickets = Vec::with_capacity(inputs.len());
        for input in inputs {
            tickets.push(self.enqueue(input).await);
        }
        let results = self.wait_with_retries(tickets, 1).await;
        results.into_iter().collect()
    }

    /// As [`Self::apply_all`], and then waits until no loss of the store can undo what they did.
    pub async fn apply_all_durably(&self, inputs: Vec<Input>) -> Result<(), Error> {
        let commits = self.apply_all(inputs).await?;
        self.durability.until_durable(commits).await
    }

    /// Waits for each ticket's turn. An input that the store fails to commit is queued again, until
    /// it has had `attempts`. The results are in the order of the tickets.
    pub async fn wait_with_retries(
        &self,
        tickets: Vec<Ticket>,
        attempts: usize,
    ) -> Vec<Result<Commit, Error>> {
        let mut results = vec![Err(Error::Stopped); tickets.len()];
        let mut waiting: Vec<(usize, Ticket)> = tickets.into_iter().enumerate().collect();
        for attempt in 1..=attempts {
            let mut to_retry = Vec::new();
            for (index, ticket) in waiting.drain(..) {
                match ticket.0.await {
                    Ok(Ok(applied)) => results[index] = Ok(applied.commit),
                    Ok(Err(failed)) if attempt < attempts => to_retry.push((index, failed.input)),
                    Ok(Err(failed)) => results[index] = Err(failed.error),
                    // The service has stopped, which the result says already.
                    Err(_) => {}
                }
            }
            if to_retry.is_empty() {
                break;
            }

            tokio::time::sleep(RETRY).await;
            for (index, input) in to_retry {
                waiting.push((index, self.enqueue(input).await));
            }
        }
        results
    }
}
