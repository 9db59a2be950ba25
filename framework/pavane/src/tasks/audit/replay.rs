//! Carries out the replays that operators ask for, which offer past events to one handler.

use std::sync::Arc;

use pavane_protocol::Envelope;

use super::range_reader::RangeReader;
use crate::Error;
use crate::bus::{Bus, Stream};
use crate::handles::database::Database;
use crate::handles::turns::Turns;
use crate::record::{ReplayRequest, ReplayRequests};
use crate::turn::{Delivery, Input, Provenance};

/// Carries out one waiting replay at the end of each round.
pub(crate) struct Replayer {
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub turns: Arc<Turns>,
}

impl Replayer {
    /// Carries out the first replay that is waiting, and then takes it off the list.
    pub(super) async fn replay_next(&self) -> Result<(), Error> {
        let key = ReplayRequests::key();
        let waiting = self.database.read(&key).await?.unwrap_or_default();
        let Some(request) = waiting.0.first() else {
            return Ok(());
        };
        self.replay(request).await?;

        let remove = |stored: &mut ReplayRequests, _, _| {
            // Another leader may have finished it meanwhile, and the next one is still to be done.
            if stored.0.first() == Some(request) {
                stored.0.remove(0);
            }
        };
        self.database.edit(&key, remove).await?;
        Ok(())
    }

    async fn replay(&self, request: &ReplayRequest) -> Result<(), Error> {
        let last = self.bus.state(&Stream::Events).await?.last;
        let mut reader =
            RangeReader::events(&*self.bus, request.from.saturating_sub(1), last).await?;
        while let Some(batch) = reader.next_batch().await? {
            let mut inputs = Vec::new();
            for stored in &batch {
                if let Ok(event) = stored.event()
                    && is_requested(request, &event)
                {
                    inputs.push(Input::Event(Delivery {
                        event,
                        provenance: Provenance::History,
                        only_handler: Some(request.handler.clone()),
                    }));
                }
            }
            if !inputs.is_empty() {
                self.turns.apply_all_durably(inputs).await?;
            }
        }
        Ok(())
    }
}

fn is_requested(request: &ReplayRequest, event: &Envelope) -> bool {
    match &request.saga {
        Some(id) => event.saga.as_ref().is_some_and(|saga| saga.id == id),
        None => true,
    }
}
