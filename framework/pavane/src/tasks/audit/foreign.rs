//! Reads the messages of another team's stream that its consumer may have skipped.
//!
//! The store holds how far each handler has read. While the consumer's acks can be believed, that position follows
//! them. Otherwise the messages after it are read a second time: after a start, since the store may be behind; after
//! the consumer was made again; and while replicas of other builds acknowledge messages that only this one handles.

use std::collections::BTreeMap;

use pavane_protocol::{Name, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::scan::Scan;
use super::skipped::acknowledged_to;
use super::{DISTRUST, ROUND, notices, writes};
use crate::Error;
use crate::bus::{ConsumerState, Retention, Start, StoredMessage, StreamState, Subscription};
use crate::foreign::{Foreign, IdRule};
use crate::record::{RecordKey, Work};
use crate::shared::Shared;
use crate::turn::{Delivery, Input, Provenance};

/// A handler, and the messages that it asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Reader {
    handler: Name,
    selection: String,
}

/// This build's readers of a subscription.
fn readers(service: &crate::definition::ServiceDefinition, foreign: &Foreign) -> Vec<Reader> {
    let handlers = service
        .registry
        .reactions
        .get(&foreign.event.name)
        .into_iter()
        .flatten();
    handlers
        .map(|handler| Reader {
            handler: handler.name.clone(),
            selection: foreign.selection(),
        })
        .collect()
}

/// How far a subscription has been read. It is journalled, so a rebuilt store knows what it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Every message up to here has been committed for that reader. At 0 it starts where the subscription says.
    read_to: BTreeMap<Reader, u64>,
    /// The rules by which replicas may have identified the messages after those positions.
    id_rules: Vec<IdRule>,
    /// When the consumer was created.
    consumer: Timestamp,
    /// The last round did not believe the consumer's acks, so neither does the next leader.
    is_distrusted: bool,
    /// The stream, as the last round saw it.
    created: Timestamp,
    epoch: Option<String>,
    last: u64,
    last_time: Timestamp,
}

impl Progress {
    pub fn key(foreign: &Foreign) -> RecordKey<Self> {
        RecordKey::meta(&foreign.name())
    }

    /// For a subscription that is new to the store. Whatever an existing consumer has acknowledged is read again.
    pub fn new(service: &crate::definition::ServiceDefinition, foreign: &Foreign) -> Self {
        let read_to = readers(service, foreign)
            .into_iter()
            .map(|reader| (reader, 0))
            .collect();
        Self {
            read_to,
            id_rules: vec![foreign.id_rule()],
            ..Self::default()
        }
    }

    /// Whether any round has been made. Until then the consumer must start where the subscription says.
    fn is_audited(&self) -> bool {
        self.consumer != Timestamp::default()
    }

    /// Gives each of this build's readers a position. A new one starts with what has not been acknowledged.
    fn enrol(
        &mut self,
        readers: &[Reader],
        id_rule: IdRule,
        consumer: &ConsumerState,
        state: &StreamState,
    ) {
        let mut start = self.read_to.values().copied().max().unwrap_or_default();
        if self.read_to.is_empty() {
            // Release 0.1.0 made this subscription, and kept its position only in the consumer.
            self.id_rules.extend(id_rule.with_rounded_numbers());
            self.consumer = consumer.created;
        }
        // A consumer that was made again began at the end, unless no round had been made by then.
        if consumer.created == self.consumer || !self.is_audited() {
            start = start.max(consumer.acknowledged.min(state.last));
        }
        for reader in readers {
            self.read_to.entry(reader.clone()).or_insert(start);
        }
        if !self.id_rules.contains(&id_rule) {
            self.id_rules.push(id_rule);
        }
    }
}

/// Prepares a subscription before this replica takes any of its messages. A stream that is missing or down does not
/// hold up the start: the consumer waits for it, and the auditor then does the rest.
pub(crate) async fn prepare(shared: &Shared, foreign: &Foreign) -> Result<(), Error> {
    let key = Progress::key(foreign);
    let progress: Progress = shared.database.read(&key).await?.unwrap_or_default();
    match look(
        shared,
        foreign,
        &shared
            .subscriptions
            .foreign_from(foreign, progress.is_audited()),
    )
    .await
    {
        Ok((state, consumer)) => {
            let readers = readers(&shared.service, foreign);
            let enrol = |stored: &mut Progress, _, _| {
                stored.enrol(&readers, foreign.id_rule(), &consumer, &state)
            };
            shared.database.edit(&key, enrol).await?;
            foreign.note_position_is_stored();
        }
        Err(Error::Broker(_)) if progress.is_audited() => foreign.note_position_is_stored(),
        Err(Error::Broker(_)) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// How the stream and then the consumer stand.
async fn look(
    shared: &Shared,
    foreign: &Foreign,
    subscription: &Subscription,
) -> Result<(StreamState, ConsumerState), Error> {
    let state = shared.bus.state(&subscription.stream).await?;
    // A stream that was not there to be refused at the start stops the service now.
    foreign
        .check_stream(&state)
        .inspect_err(|refusal| shared.lifecycle.fail(refusal.clone()))?;
    Ok((state, shared.bus.subscribe(subscription).await?))
}

pub(super) async fn run(shared: &Shared, foreign: &Foreign) {
    let part = format!("auditor of `{}`", foreign.name());
    let rounds = || async {
        let saved: Progress = shared
            .database
            .read(&Progress::key(foreign))
            .await?
            .unwrap_or_default();
        let distrusted_until = Instant::now()
            + if saved.is_distrusted {
                DISTRUST
            } else {
                Default::default()
            };
        let mut auditor = Auditor {
            shared,
            foreign,
            saved,
            distrusted_until,
            is_first: true,
        };
        loop {
            auditor.round().await?;
            shared.lifecycle.stalls.clear(&part);
            tokio::time::sleep(ROUND).await;
        }
    };
    shared.lifecycle.supervisor(&part).supervise(rounds).await;
}

struct Auditor<'a> {
    shared: &'a Shared,
    foreign: &'a Foreign,
    /// What the store holds.
    saved: Progress,
    distrusted_until: Instant,
    is_first: bool,
}

impl Auditor<'_> {
    async fn round(&mut self) -> Result<(), Error> {
        let (shared, foreign) = (self.shared, self.foreign);
        let subscription = shared
            .subscriptions
            .foreign_from(foreign, self.saved.is_audited());
        let (state, mut consumer) = look(shared, foreign, &subscription).await?;
        // A work queue deletes what is acknowledged, and keeps the rest for its consumer.
        if state.retention == Retention::WorkQueue {
            return Ok(());
        }
        let mut progress = self.saved.clone();
        if self.has_gone_back(&subscription, &state).await? {
            consumer = self.go_back(&mut progress, &subscription, &state).await?;
        } else if matches!(shared.subscriptions.foreign_start(foreign), Start::Sequence(start) if start > state.last + 1)
        {
            return Ok(());
        }
        let readers = readers(&shared.service, foreign);
        progress.enrol(&readers, foreign.id_rule(), &consumer, &state);
        if shared.membership.has_mixed_builds() {
            self.distrusted_until = Instant::now() + DISTRUST;
        }
        let is_trusted = !self.is_first
            && !progress.is_distrusted
            && consumer.created == progress.consumer
            && self.has_settled();

        let from = readers
            .iter()
            .map(|reader| progress.read_to[reader])
            .min()
            .unwrap_or_default();
        let to = if is_trusted {
            progress.id_rules = vec![foreign.id_rule()];
            acknowledged_to(shared, &subscription, &consumer, &state, from, state.last).await?
        } else {
            self.report_expired(from, &state).await?;
            let to = if consumer.backlog == 0 {
                state.last
            } else {
                consumer.delivered.min(state.last)
            };
            self.read_again(&progress, &subscription, &consumer, from, to)
                .await?;
            to
        };

        for reader in readers {
            progress
                .read_to
                .entry(reader)
                .and_modify(|read_to| *read_to = to.min(state.last).max(*read_to));
        }
        progress.consumer = consumer.created;
        progress.is_distrusted = !self.has_settled();
        progress.created = state.created;
        progress.epoch = state.epoch;
        progress.last = state.last;
        progress.last_time = state.last_time;
        self.save(progress).await?;
        self.is_first = false;
        Ok(())
    }

    fn has_settled(&self) -> bool {
        Instant::now() >= self.distrusted_until
    }

    /// Whether the stream has lost its tail or been made again, so that its sequences are used a second time.
    async fn has_gone_back(
        &self,
        subscription: &Subscription,
        state: &StreamState,
    ) -> Result<bool, Error> {
        let Progress {
            created,
            epoch,
            last,
            last_time,
            ..
        } = &self.saved;
        if *last == 0 || (state.epoch.is_some() && state.epoch == *epoch) {
            return Ok(false);
        }
        if state.last < *last || state.created != *created {
            return Ok(true);
        }
        let stored = self.shared.bus.get(&subscription.stream, *last).await?;
        Ok(stored.is_some_and(|stored| stored.time != *last_time))
    }

    /// Moves the positions back before the first message that is newer than any seen so far. The consumer would skip
    /// such messages, so it is made again.
    async fn go_back(
        &mut self,
        progress: &mut Progress,
        subscription: &Subscription,
        state: &StreamState,
    ) -> Result<ConsumerState, Error> {
        let bus = &self.shared.bus;
        let newer = Start::Time(progress.last_time + std::time::Duration::from_micros(1));
        let first_newer = bus
            .find(&subscription.stream, newer, self.foreign.subject())
            .await?;
        let standing = first_newer.map_or(state.last, |stored| state.last.min(stored.sequence - 1));
        for read_to in progress.read_to.values_mut() {
            *read_to = standing.min(*read_to);
        }
        // An ack that is still on its way may name a sequence that now holds another message.
        self.distrusted_until = Instant::now() + DISTRUST;
        bus.unsubscribe(subscription).await?;
        bus.subscribe(subscription).await
    }

    /// Parks a notice if the service was away for so long that the stream has dropped messages that it never saw.
    async fn report_expired(&self, read_to: u64, state: &StreamState) -> Result<(), Error> {
        let Progress { created, last, .. } = self.saved;
        if state.retention != Retention::Limits
            || state.created != created
            || state.first <= last + 1
        {
            return Ok(());
        }
        let now = self.shared.membership.store_time();
        let sequences = read_to + 1..=state.first - 1;
        notices::foreign_left_unread(self.shared, &self.foreign.name(), sequences, created, now)
            .await
    }

    async fn read_again(
        &self,
        progress: &Progress,
        subscription: &Subscription,
        consumer: &ConsumerState,
        from: u64,
        to: u64,
    ) -> Result<(), Error> {
        if from >= to {
            return Ok(());
        }
        let (shared, foreign) = (self.shared, self.foreign);
        let start = if from == 0 {
            shared.subscriptions.foreign_start(foreign)
        } else {
            Start::Sequence(from + 1)
        };
        let readers = readers(&shared.service, foreign);
        let mut scan = Scan::open(
            shared,
            &subscription.stream,
            start,
            to,
            &[foreign.subject().into()],
        )
        .await?;
        while let Some(batch) = scan.next().await? {
            let mut inputs = Vec::new();
            for stored in &batch {
                let event = match foreign.read(stored) {
                    Ok(Some(event)) => std::sync::Arc::new(event),
                    Ok(None) => continue,
                    Err(error) => {
                        inputs.push(Input::unreadable(stored, &error));
                        continue;
                    }
                };
                // One that is too old to judge is parked only if no replica can have handled it.
                let was_taken = consumer.created == progress.consumer
                    && stored.sequence <= consumer.acknowledged;
                let provenance = if was_taken {
                    Provenance::History
                } else if shared.membership.may_have_crashed_on(stored.time) {
                    Provenance::Suspect
                } else {
                    Provenance::Usual
                };
                let provenance = shared.subscriptions.foreign_provenance(foreign, provenance);
                for reader in readers
                    .iter()
                    .filter(|reader| progress.read_to[*reader] < stored.sequence)
                {
                    if !self
                        .was_handled_under_another_id(progress, stored, &reader.handler)
                        .await?
                    {
                        let only = Some(reader.handler.clone());
                        inputs.push(Input::Event(Delivery {
                            event: event.clone(),
                            provenance,
                            only_handler: only,
                        }));
                    }
                }
            }
            if !inputs.is_empty() {
                shared.turns.apply_all_durably(inputs).await?;
            }
        }
        Ok(())
    }

    /// A replica that identifies messages by another rule leaves an inbox mark that this build would not look for.
    async fn was_handled_under_another_id(
        &self,
        progress: &Progress,
        stored: &StoredMessage,
        handler: &str,
    ) -> Result<bool, Error> {
        let ids = self.foreign.other_ids(stored, &progress.id_rules);
        if ids.is_empty() {
            return Ok(false);
        }
        let keys = Vec::from_iter(
            ids.into_iter()
                .map(|id| Work::inbox_key(id, handler).untyped()),
        );
        Ok(!self
            .shared
            .database
            .store
            .session()
            .await?
            .get(&keys)
            .await?
            .is_empty())
    }

    async fn save(&mut self, progress: Progress) -> Result<(), Error> {
        if progress == self.saved {
            return Ok(());
        }
        let replace = |stored: &mut Progress, _, _| {
            let is_unchanged = *stored == self.saved;
            if is_unchanged {
                stored.clone_from(&progress);
            }
            is_unchanged
        };
        if !self
            .shared
            .database
            .edit(&Progress::key(self.foreign), replace)
            .await?
        {
            return Err(writes::position_has_changed());
        }
        self.saved = progress;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    /// Where a handler starts that is added when the consumer, made at time 7, has acknowledged five messages.
    fn start_of_new_handler(audited_consumer: Timestamp) -> u64 {
        let readers = ["old", "new"].map(|name| Reader {
            handler: name.into(),
            selection: "paid".into(),
        });
        let mut progress = Progress {
            read_to: [(readers[0].clone(), 0)].into(),
            consumer: audited_consumer,
            ..Progress::default()
        };
        let consumer = ConsumerState {
            created: Timestamp::from_micros(7),
            acknowledged: 5,
            ..Default::default()
        };
        let state = StreamState {
            last: 9,
            ..Default::default()
        };
        progress.enrol(
            &readers,
            IdRule::from(&Identity::Position),
            &consumer,
            &state,
        );
        assert_eq!(progress.read_to[&readers[0]], 0);
        progress.read_to[&readers[1]]
    }

    #[test]
    fn a_new_handler_starts_after_the_acknowledged_messages_also_before_the_first_round() {
        assert_eq!(start_of_new_handler(Timestamp::from_micros(7)), 5);
        assert_eq!(start_of_new_handler(Timestamp::default()), 5);
    }

    #[test]
    fn the_acknowledgements_of_a_consumer_that_was_made_again_say_nothing() {
        assert_eq!(start_of_new_handler(Timestamp::from_micros(3)), 0);
    }
}
