//! Has messages published again that the stream still counts, but cannot deliver.
//!
//! NATS passes over a message whose checksum is wrong, and tells nobody. Only a reader that asks
//! for every message sees the gap. Each service reads in this way just what it has yet to handle,
//! so a restart of NATS costs no reading of all history. A damaged message does not say whose it
//! was, so the request for it goes to every service, as an event.

use std::ops::RangeInclusive;
use std::sync::Arc;

use pavane_protocol::{Envelope, EventId, Json, Payload, Timestamp, Topic, Version};
use serde::{Deserialize, Serialize};

use super::Notices;
use super::gaps::Gaps;
use super::observe::Observation;
use crate::Error;
use crate::bus::{Bus, Message, Start, Stream};
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::handles::handover::Handover;
use crate::random::Random;
use crate::record::{Records, Row};
use crate::store::Changes;
use crate::turn::Commit;

const REQUEST_TOPIC: Topic<'static> = Topic::Notice("missing");

/// The body of a request to publish events again.
#[derive(Serialize, Deserialize)]
struct Request {
    /// The first and the last sequence of each gap.
    missing: Vec<(u64, u64)>,
}

/// Asks all services for the messages that a reading of the stream did not give.
pub(crate) struct DamageReporter {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub handover: Arc<Handover>,
    pub durability: Arc<Durability>,
    pub random: Arc<Random>,
    pub notices: Notices,
}

impl DamageReporter {
    /// Asks for what was missing from a reading that went up to the sequence `last`.
    pub(super) async fn report(
        &self,
        gaps: Gaps,
        last: u64,
        seen: &Observation,
    ) -> Result<(), Error> {
        // A stream whose last message is gone may not know that message's time.
        let last_time = if seen.stream.last_time == Timestamp::default() {
            seen.broker_time()
        } else {
            seen.stream.last_time
        };
        let mut gaps = gaps.finish(last, last_time);
        if gaps.is_empty() {
            return Ok(());
        }

        // The head of the stream may have expired while it was being read.
        let first = self.bus.state(&Stream::Events).await?.first;
        gaps.retain(|gap| *gap.sequences.end() >= first);
        let Some(oldest) = gaps.first() else {
            return Ok(());
        };

        let missing: Vec<_> = gaps
            .iter()
            .map(|gap| gap.sequences.clone().into_inner())
            .collect();
        tracing::warn!(
            service = %self.service.name,
            ?missing,
            "the stream cannot deliver some events, which are asked for again"
        );
        self.publish(&Request { missing }, seen.now).await?;

        if seen.broker_time().since(oldest.before) > self.service.config.outbox_retention {
            self.notices
                .damaged_messages(&oldest.sequences, oldest.before, seen.now)
                .await?;
        }
        Ok(())
    }

    /// Publishes a request through the outbox, so that it is put back if the stream loses it too.
    async fn publish(&self, request: &Request, now: Timestamp) -> Result<(), Error> {
        let body = Json::of(request).expect("numbers always encode");
        let payload = Payload::new(REQUEST_TOPIC.name(&self.service.name), body);
        let id = EventId(Version::at(now).uuid(self.random.u64()));
        let event = Envelope::new(id, self.service.name.clone(), now, payload);
        let row = Row {
            events: vec![event.into()],
            ..Row::default()
        };

        let mut session = self.database.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        // Even a load of no record reads the store's epoch and clock.
        records.load(Vec::new()).await?;
        self.database.verification.check(records.epoch)?;
        let written = records.commit(Some(row), Changes::default()).await?;
        drop(session);

        self.handover.request_store_read();
        self.durability
            .until_durable(written.row_id().map(Commit::Wrote))
            .await
    }
}

/// The sequences that any service has asked for, in the messages after `after` and up to `last`.
pub(super) async fn requested_sequences(
    bus: &dyn Bus,
    namespace: &str,
    mut after: u64,
    last: u64,
) -> Result<Vec<RangeInclusive<u64>>, Error> {
    let filter = Message::subject_of(namespace, &REQUEST_TOPIC.filter());
    let mut requested = Vec::new();
    while after < last {
        let start = Start::Sequence(after + 1);
        let Some(stored) = bus.find(&Stream::Events, start, &filter).await? else {
            break;
        };
        if stored.sequence > last {
            break;
        }
        if let Ok(Request { missing }) = serde_json::from_slice(&stored.message().body) {
            requested.extend(missing.into_iter().map(|(from, to)| from..=to));
        }
        after = stored.sequence;
    }
    Ok(requested)
}
