//! Publishes the events of outbox rows that are in the journal.
//!
//! They go out as one batch. If that fails, each is sent with an answer of its own, which tells the
//! stored ones from the rest. From then on only the rest are tried again, and an event that the
//! broker will never take is parked.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::join_all;
use pavane_protocol::{Envelope, Topic};
use tokio::sync::Mutex;

use crate::bus::{Bus, Message, SendError, Stream};
use crate::definition::ServiceDefinition;

use crate::handles::database::Database;
use crate::handles::relay_health::RelayHealth;
use crate::handles::turns::Turns;
use crate::metrics::Metrics;

use crate::record::DeadLetter;
use crate::turn::Input;
use crate::{Error, ErrorKind};

/// The sent mark of a row that needs no place in the stream. It is the lowest that a mark can be.
pub(crate) const LOWEST_SEQUENCE: u64 = 1;
/// How many events wait for their own answers at a time.
const MAX_IN_FLIGHT: usize = 64;

/// Publishes events for the relay, for the auditor's repair, and for a store that catches up.
pub(crate) struct Publisher {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub turns: Arc<Turns>,
    pub metrics: Arc<Metrics>,
    pub health: RelayHealth,
}

/// What is left of a batch that the broker refused.
struct Remainder {
    events: VecDeque<Arc<Envelope>>,
    salt: Option<u64>,
    /// The highest sequence of the events that have been stored.
    highest_sequence: u64,
}

impl Publisher {
    /// Waits until each event is stored or parked, and returns a sequence that none of them lies
    /// above. For `salt`, see [`Message::salted`].
    pub async fn publish(
        &self,
        events: &[&Arc<Envelope>],
        salt: Option<u64>,
    ) -> Result<u64, Error> {
        if events.is_empty() {
            return Ok(LOWEST_SEQUENCE);
        }
        self.metrics.sent(events.len());

        let messages = events.iter().map(|event| self.message(event, salt));
        if let Ok(highest_sequence) = self.bus.publish(messages.collect()).await {
            return Ok(highest_sequence);
        }
        // This is rare, and boxing it keeps the future of the usual case small.
        Box::pin(self.publish_singly(events, salt)).await
    }

    async fn publish_singly(
        &self,
        events: &[&Arc<Envelope>],
        salt: Option<u64>,
    ) -> Result<u64, Error> {
        let remainder = Mutex::new(Remainder {
            events: events.iter().copied().cloned().collect(),
            salt,
            highest_sequence: LOWEST_SEQUENCE,
        });
        let attempt = || async { self.send_remainder(&mut *remainder.lock().await).await };
        self.health.publisher_supervisor().supervise(attempt).await;

        // The supervisor gives up only when it stops the replica.
        let remainder = remainder.into_inner();
        if !remainder.events.is_empty() {
            return Err(Error::Stopped);
        }
        Ok(remainder.highest_sequence)
    }

    /// Sends events until none is left, or until one has to be tried again.
    async fn send_remainder(&self, remainder: &mut Remainder) -> Result<(), Error> {
        while !remainder.events.is_empty() {
            let Err(failure) = self.send_some(remainder).await else {
                continue;
            };
            // The stream may be what is missing.
            return match self.bus.prepare(&Stream::Events).await {
                Err(unsuitable @ Error::Config(_)) => Err(unsuitable),
                _ => Err(failure),
            };
        }
        Ok(())
    }

    /// Sends the first events side by side. Those that fail go back to the front, in their order.
    async fn send_some(&self, remainder: &mut Remainder) -> Result<(), Error> {
        let count = remainder.events.len().min(MAX_IN_FLIGHT);
        let events: Vec<_> = remainder.events.drain(..count).collect();
        let sends = events
            .iter()
            .map(|event| self.bus.publish(vec![self.message(event, remainder.salt)]));
        let answers = join_all(sends).await;

        let mut failed = Vec::new();
        let mut first_error = None;
        for (event, answer) in events.into_iter().zip(answers) {
            match answer {
                Ok(sequence) => {
                    remainder.highest_sequence = remainder.highest_sequence.max(sequence);
                }
                Err(refusal) => {
                    if let Err(error) = self.park_if_permanent(&event, refusal).await {
                        failed.push(event);
                        first_error.get_or_insert(error);
                    }
                }
            }
        }

        for event in failed.into_iter().rev() {
            remainder.events.push_front(event);
        }
        match first_error {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Parks an event that the broker will never take. Fails if the event has to be sent again.
    async fn park_if_permanent(&self, event: &Envelope, refusal: SendError) -> Result<(), Error> {
        let problem = format!("`{}` cannot be published: {refusal}", event.payload.name);
        if !matches!(refusal, SendError::TooLarge(_) | SendError::Denied(_)) {
            return Err(Error::new(ErrorKind::BrokerUnavailable, problem));
        }
        // Parking publishes a notice, so parking that notice would never end. Parking also takes a
        // turn, which a store that is catching up cannot run.
        if event.topic() == Topic::Notice("parked") || !self.database.verification.is_verified() {
            return Err(Error::new(ErrorKind::UnsuitableServer, problem));
        }

        let letter = DeadLetter::Unsendable(Box::new(event.clone()));
        self.turns
            .apply(Input::dead_letter(event.id, letter, problem))
            .await
    }

    fn message(&self, event: &Envelope, salt: Option<u64>) -> Message {
        Message::of(&self.service.config.namespace, event).salted(salt)
    }
}
