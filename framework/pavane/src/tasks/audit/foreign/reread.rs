//! Reads messages of a foreign stream a second time, and hands them to turns.

use std::sync::Arc;

use super::progress::{Progress, Reader};
use super::stream::Observation;
use crate::Error;
use crate::bus::{Bus, ConsumerState, Start, StoredMessage};
use crate::foreign::Foreign;
use crate::handles::membership::Membership;
use crate::handles::subscriptions::Subscriptions;
use crate::handles::turns::Turns;
use crate::record::Work;
use crate::record::key::Key;
use crate::store::Store;
use crate::tasks::audit::range_reader::RangeReader;
use crate::turn::{Delivery, Input, Provenance};

/// Offers each message to those handlers that are not known to have had it.
pub(crate) struct ForeignRereader {
    pub foreign: Foreign,
    pub bus: Arc<dyn Bus>,
    pub store: Arc<dyn Store>,
    pub subscriptions: Arc<Subscriptions>,
    pub membership: Arc<Membership>,
    pub turns: Arc<Turns>,
}

impl ForeignRereader {
    /// Reads the messages after the sequence `after` and up to `last`, and waits until what the
    /// handlers did with them is durable.
    pub(super) async fn read(
        &self,
        progress: &Progress,
        readers: &[Reader],
        seen: &Observation,
        after: u64,
        last: u64,
    ) -> Result<(), Error> {
        if after >= last {
            return Ok(());
        }
        let start = if after == 0 {
            self.subscriptions.foreign_start(&self.foreign)
        } else {
            Start::Sequence(after + 1)
        };
        let filters = [self.foreign.subject().to_owned()];
        let mut messages =
            RangeReader::open(&*self.bus, &seen.subscription.stream, start, last, &filters).await?;

        while let Some(batch) = messages.next_batch().await? {
            let mut inputs = Vec::new();
            for stored in &batch {
                self.add_inputs(&mut inputs, stored, progress, readers, &seen.consumer)
                    .await?;
            }
            if !inputs.is_empty() {
                self.turns.apply_all_durably(inputs).await?;
            }
        }
        Ok(())
    }

    /// Adds an input for each reader that may have missed the message, or one dead letter.
    async fn add_inputs(
        &self,
        inputs: &mut Vec<Input>,
        stored: &StoredMessage,
        progress: &Progress,
        readers: &[Reader],
        consumer: &ConsumerState,
    ) -> Result<(), Error> {
        let event = match self.foreign.read(stored) {
            Ok(Some(event)) => Arc::new(event),
            Ok(None) => return Ok(()),
            Err(error) => {
                inputs.push(Input::unreadable(stored, &error));
                return Ok(());
            }
        };
        let provenance = self.provenance(stored, progress, consumer);

        for reader in readers {
            if stored.sequence <= progress.read_to[reader] {
                continue;
            }
            if self
                .was_handled_under_another_id(stored, progress, &reader.handler)
                .await?
            {
                continue;
            }
            inputs.push(Input::Event(Delivery {
                event: event.clone(),
                provenance,
                only_handler: Some(reader.handler.clone()),
            }));
        }
        Ok(())
    }

    fn provenance(
        &self,
        stored: &StoredMessage,
        progress: &Progress,
        consumer: &ConsumerState,
    ) -> Provenance {
        // A message that is too old to tell from a duplicate is parked only if no replica can have
        // handled it. As history, it is ignored instead.
        let was_acknowledged =
            consumer.created == progress.consumer && stored.sequence <= consumer.acknowledged;
        let provenance = if was_acknowledged {
            Provenance::History
        } else if self.membership.may_have_crashed_on(stored.time) {
            Provenance::Suspect
        } else {
            Provenance::Usual
        };
        self.subscriptions
            .foreign_provenance(&self.foreign, provenance)
    }

    /// A replica that identifies messages by another rule leaves an inbox record that this build's
    /// turns would not look for.
    async fn was_handled_under_another_id(
        &self,
        stored: &StoredMessage,
        progress: &Progress,
        handler: &str,
    ) -> Result<bool, Error> {
        let ids = self.foreign.other_ids(stored, &progress.id_rules);
        if ids.is_empty() {
            return Ok(false);
        }
        let keys: Vec<Key> = ids
            .into_iter()
            .map(|id| Work::inbox_key(id, handler).untyped())
            .collect();
        let inbox_records = self.store.session().await?.get(&keys).await?;
        Ok(!inbox_records.is_empty())
    }
}
