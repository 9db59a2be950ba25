//! Finds messages that the stream still counts and cannot deliver, and has their senders publish them again.
//!
//! NATS passes over a message whose checksum is wrong, and tells nobody. Only a reader of the whole stream sees the gap.
//! Each service reads in this way just what it has yet to handle, so a restart of NATS costs no scan of all history.
//! A damaged message does not say whose it was, so the request goes to every service, as an event.

use std::ops::RangeInclusive;

use pavane_protocol::{Envelope, EventId, Json, Payload, Timestamp, Topic};
use serde::{Deserialize, Serialize};

use super::notices;
use crate::Error;
use crate::bus::{Message, Start, StoredMessage, Stream, StreamState};
use crate::record::Records;
use crate::record::Row;
use crate::shared::Shared;
use crate::store::Changes;
use crate::turn::Commit;

const TOPIC: Topic<'static> = Topic::Notice("missing");
/// Further gaps widen the last one, which keeps a request small.
const MOST_GAPS: usize = 256;

/// The body of a request: the first and last sequence of each gap.
#[derive(Serialize, Deserialize)]
struct Request {
    missing: Vec<(u64, u64)>,
}

#[derive(Debug, PartialEq)]
struct Gap {
    sequences: RangeInclusive<u64>,
    /// Its messages were stored before this time.
    before: Timestamp,
}

/// Collects the sequences that a reading of every message did not give.
pub(super) struct Gaps {
    read_to: u64,
    found: Vec<Gap>,
}

impl Gaps {
    /// Gaps up to `after` are of no interest.
    pub fn after(after: u64) -> Self {
        Self {
            read_to: after,
            found: Vec::new(),
        }
    }

    pub fn note(&mut self, stored: &StoredMessage) {
        self.reach(stored.sequence, stored.time);
    }

    fn reach(&mut self, sequence: u64, time: Timestamp) {
        if sequence > self.read_to + 1 {
            let mut from = self.read_to + 1;
            if self.found.len() == MOST_GAPS
                && let Some(last) = self.found.pop()
            {
                from = *last.sequences.start();
            }
            self.found.push(Gap {
                sequences: from..=sequence - 1,
                before: time,
            });
        }
        self.read_to = self.read_to.max(sequence);
    }

    /// Asks for what was missing from a reading that went up to `last`.
    pub async fn report(
        mut self,
        shared: &Shared,
        last: u64,
        state: &StreamState,
        now: Timestamp,
    ) -> Result<(), Error> {
        let broker_time = state.now.unwrap_or(now);
        // A stream whose last message is gone may not know that message's time.
        self.reach(
            last + 1,
            if state.last_time == Timestamp::default() {
                broker_time
            } else {
                state.last_time
            },
        );
        if self.found.is_empty() {
            return Ok(());
        }
        // The head may have expired while it was read.
        let first = shared.bus.state(&Stream::Events).await?.first;
        self.found.retain(|gap| *gap.sequences.end() >= first);
        let Some(oldest) = self.found.first() else {
            return Ok(());
        };

        let missing = Vec::from_iter(
            self.found
                .iter()
                .map(|gap| gap.sequences.clone().into_inner()),
        );
        tracing::warn!(service = %shared.service.name, ?missing, "the stream cannot deliver some events, which are asked for again");
        ask(shared, &Request { missing }, now).await?;
        if broker_time.since(oldest.before) > shared.service.config.outbox_retention {
            notices::damaged(shared, &oldest.sequences, oldest.before, now).await?;
        }
        Ok(())
    }
}

/// Publishes a request through the outbox, so that it is put back if the stream loses it too.
async fn ask(shared: &Shared, request: &Request, now: Timestamp) -> Result<(), Error> {
    let payload = Payload::new(
        TOPIC.name(&shared.service.name),
        Json::of(request).expect("numbers always encode"),
    );
    let id = EventId(pavane_protocol::Version::at(now).uuid(shared.random.u64()));
    let row = Row {
        events: vec![Envelope::new(id, shared.service.name.clone(), now, payload).into()],
        ..Row::default()
    };
    let mut session = shared.database.store.session().await?;
    let mut records = Records::new(session.begin().await?);
    records.load(Vec::new()).await?;
    shared.database.verification.check(records.epoch)?;
    let written = records.commit(Some(row), Changes::default()).await?;
    drop(session);
    shared.handover.request_store_read();
    shared
        .durability
        .until_durable(written.row.map(|row| Commit::Wrote(row.log.id)))
        .await
}

/// The sequences that services have asked for, in the messages after `after` and up to `last`.
pub(super) async fn asked_for(
    shared: &Shared,
    mut after: u64,
    last: u64,
) -> Result<Vec<RangeInclusive<u64>>, Error> {
    let filter = Message::subject_of(&shared.service.config.namespace, &TOPIC.filter());
    let mut asked = Vec::new();
    while after < last
        && let Some(stored) = shared
            .bus
            .find(&Stream::Events, Start::Sequence(after + 1), &filter)
            .await?
        && stored.sequence <= last
    {
        if let Ok(Request { missing }) = serde_json::from_slice(&stored.message().body) {
            asked.extend(missing.into_iter().map(|(from, to)| from..=to));
        }
        after = stored.sequence;
    }
    Ok(asked)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn every_missing_sequence_lies_in_a_gap(is_read in prop::collection::vec(any::<bool>(), 0..2000), after in 0..9u64) {
            let mut gaps = Gaps::after(after);
            for (sequence, _) in (1..).zip(&is_read).filter(|(_, is_read)| **is_read) {
                gaps.reach(sequence, Timestamp::default());
            }
            gaps.reach(is_read.len() as u64 + 1, Timestamp::default());

            prop_assert!(gaps.found.len() <= MOST_GAPS);
            for (sequence, is_read) in (1..).zip(is_read) {
                let is_in_gap = gaps.found.iter().any(|gap| gap.sequences.contains(&sequence));
                if !is_read && sequence > after {
                    prop_assert!(is_in_gap);
                } else if gaps.found.len() < MOST_GAPS {
                    prop_assert!(!is_in_gap);
                }
            }
        }
    }
}
