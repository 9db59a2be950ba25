//! What NATS and the store say about one foreign subscription.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Timestamp;

use super::progress::{Progress, Reader};
use crate::Error;
use crate::bus::{Bus, ConsumerState, Start, StreamState, Subscription};
use crate::definition::ServiceDefinition;
use crate::foreign::Foreign;
use crate::handles::database::Database;
use crate::handles::lifecycle::Lifecycle;
use crate::handles::subscriptions::Subscriptions;

/// The facts that a round goes by.
pub(super) struct Observation {
    pub subscription: Subscription,
    /// This was asked before `consumer`, so the consumer knows of every message that it counts.
    pub stream: StreamState,
    pub consumer: ConsumerState,
}

/// A foreign stream, the service's consumer on it, and the stored record of how far it has been
/// read.
pub(crate) struct ForeignStream {
    pub foreign: Foreign,
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub subscriptions: Arc<Subscriptions>,
    /// A stream that the subscription would harm stops the replica.
    pub lifecycle: Arc<Lifecycle>,
}

impl ForeignStream {
    /// Makes the consumer, and gives each handler a position, before this replica takes any
    /// message.
    ///
    /// A stream that is missing or down does not hold up the start. The consumer task waits for it,
    /// and the auditor then does the rest.
    pub async fn prepare(&self) -> Result<(), Error> {
        let progress = self.stored_progress().await?;
        let seen = match self.observe(&progress).await {
            Ok(seen) => seen,
            Err(Error::Broker(_)) => {
                if progress.is_audited() {
                    self.foreign.note_position_is_stored();
                }
                return Ok(());
            }
            Err(error) => return Err(error),
        };

        let readers = self.readers();
        let enrol = |stored: &mut Progress, _, _| {
            stored.enrol(
                &readers,
                self.foreign.id_rule(),
                &seen.consumer,
                &seen.stream,
            );
        };
        self.database
            .edit(&Progress::key(&self.foreign), enrol)
            .await?;
        self.foreign.note_position_is_stored();
        Ok(())
    }

    pub(super) fn readers(&self) -> Vec<Reader> {
        Reader::all(&self.service.registry, &self.foreign)
    }

    pub(super) async fn stored_progress(&self) -> Result<Progress, Error> {
        let stored = self.database.read(&Progress::key(&self.foreign)).await?;
        Ok(stored.unwrap_or_default())
    }

    /// Stores `new` if the store still holds `old`, and tells whether it did.
    pub(super) async fn replace_progress(
        &self,
        old: &Progress,
        new: &Progress,
    ) -> Result<bool, Error> {
        let replace = |stored: &mut Progress, _, _| {
            if stored != old {
                return false;
            }
            stored.clone_from(new);
            true
        };
        Ok(self
            .database
            .edit(&Progress::key(&self.foreign), replace)
            .await?)
    }

    /// Asks about the stream and then the consumer, which is made if it is missing.
    pub(super) async fn observe(&self, progress: &Progress) -> Result<Observation, Error> {
        let subscription = self
            .subscriptions
            .foreign_from(&self.foreign, progress.is_audited());
        let stream = self.bus.state(&subscription.stream).await?;
        if let Err(refusal) = self.foreign.check_stream(&stream) {
            // The stream may not have existed when the service started, so this can come at any
            // time.
            self.lifecycle.fail(refusal.clone());
            return Err(refusal);
        }
        let consumer = self.bus.subscribe(&subscription).await?;
        Ok(Observation {
            subscription,
            stream,
            consumer,
        })
    }

    /// Whether the subscription starts at a sequence that lies beyond the stream's next one.
    pub(super) fn has_yet_to_reach_start(&self, stream: &StreamState) -> bool {
        match self.subscriptions.foreign_start(&self.foreign) {
            Start::Sequence(start) => start > stream.last + 1,
            Start::Time(_) | Start::New => false,
        }
    }

    /// The last sequence up to which none of the subscription's messages is newer than `time`.
    pub(super) async fn last_sequence_by(
        &self,
        time: Timestamp,
        seen: &Observation,
    ) -> Result<u64, Error> {
        let newer = Start::Time(time + Duration::from_micros(1));
        match self
            .bus
            .find(&seen.subscription.stream, newer, self.foreign.subject())
            .await?
        {
            Some(first_newer) => Ok(seen.stream.last.min(first_newer.sequence - 1)),
            None => Ok(seen.stream.last),
        }
    }

    /// Deletes the consumer, and makes a new one.
    pub(super) async fn replace_consumer(&self, seen: &mut Observation) -> Result<(), Error> {
        self.bus.unsubscribe(&seen.subscription).await?;
        seen.consumer = self.bus.subscribe(&seen.subscription).await?;
        Ok(())
    }
}
