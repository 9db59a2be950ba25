//! The stored record of how far each handler has read a foreign stream.
//!
//! The layouts of the types in this file are frozen.

use std::collections::BTreeMap;

use pavane_protocol::{Name, Timestamp};
use serde::{Deserialize, Serialize};

use crate::bus::{ConsumerState, StreamState};
use crate::foreign::{Foreign, IdRule};
use crate::handler::registry::Registry;
use crate::record::RecordKey;

/// A handler, and the messages that it asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Reader {
    pub handler: Name,
    /// See [`Foreign::selection`].
    selection: String,
}

impl Reader {
    /// This build's readers of a subscription.
    pub fn all(registry: &Registry, foreign: &Foreign) -> Vec<Self> {
        let Some(handlers) = registry.reactions.get(&foreign.event.name) else {
            return Vec::new();
        };
        handlers
            .iter()
            .map(|handler| Self {
                handler: handler.name.clone(),
                selection: foreign.selection(),
            })
            .collect()
    }
}

/// How far a subscription has been read. It is journalled, so a rebuilt store knows what it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Every message up to this sequence has been committed for that reader. A reader at 0 starts
    /// where the subscription says.
    pub(super) read_to: BTreeMap<Reader, u64>,
    /// The rules by which replicas may have identified the messages after those positions.
    pub(super) id_rules: Vec<IdRule>,
    /// When the consumer was created.
    pub(super) consumer: Timestamp,
    /// The last round did not trust the consumer's acks, so neither does the next leader.
    pub(super) is_distrusted: bool,

    // The stream, as the last round saw it. See `StreamState`.
    pub(super) created: Timestamp,
    pub(super) epoch: Option<String>,
    pub(super) last: u64,
    pub(super) last_time: Timestamp,
}

impl Progress {
    pub fn key(foreign: &Foreign) -> RecordKey<Self> {
        RecordKey::meta(&foreign.name())
    }

    /// The progress of a subscription that is new to the store. Whatever an existing consumer has
    /// acknowledged is read again.
    pub fn new(registry: &Registry, foreign: &Foreign) -> Self {
        let readers = Reader::all(registry, foreign);
        Self {
            read_to: readers.into_iter().map(|reader| (reader, 0)).collect(),
            id_rules: vec![foreign.id_rule()],
            ..Self::default()
        }
    }

    /// Whether any round has been made. Until then the consumer must start where the subscription
    /// says.
    pub(super) fn is_audited(&self) -> bool {
        self.consumer != Timestamp::default()
    }

    /// Gives each of this build's readers a position. A new reader starts with the messages that
    /// have not been acknowledged.
    pub(super) fn enrol(
        &mut self,
        readers: &[Reader],
        id_rule: IdRule,
        consumer: &ConsumerState,
        stream: &StreamState,
    ) {
        if self.read_to.is_empty() {
            // Release 0.1.0 made this subscription, and kept its position only in the consumer.
            if let Some(old_rule) = id_rule.with_rounded_numbers() {
                self.id_rules.push(old_rule);
            }
            self.consumer = consumer.created;
        }

        let mut start = self.read_to.values().copied().max().unwrap_or_default();
        // A consumer that was made again after any round began at the end of the stream, so its
        // acks do not show what was read.
        if consumer.created == self.consumer || !self.is_audited() {
            start = start.max(consumer.acknowledged.min(stream.last));
        }
        for reader in readers {
            self.read_to.entry(reader.clone()).or_insert(start);
        }

        if !self.id_rules.contains(&id_rule) {
            self.id_rules.push(id_rule);
        }
    }

    /// The sequence up to which all of these readers have read. They must be enrolled.
    pub(super) fn read_by_all(&self, readers: &[Reader]) -> u64 {
        let positions = readers.iter().map(|reader| self.read_to[reader]);
        positions.min().unwrap_or_default()
    }

    /// Takes note that these readers have read up to this sequence.
    pub(super) fn advance(&mut self, readers: &[Reader], sequence: u64) {
        for reader in readers {
            if let Some(read_to) = self.read_to.get_mut(reader) {
                *read_to = sequence.max(*read_to);
            }
        }
    }

    /// Has every reader, of any build, read the messages after this sequence again.
    pub(super) fn rewind(&mut self, sequence: u64) {
        for read_to in self.read_to.values_mut() {
            *read_to = sequence.min(*read_to);
        }
    }

    /// Takes in what a round has observed.
    pub(super) fn note_round(&mut self, stream: StreamState, consumer: &ConsumerState) {
        self.consumer = consumer.created;
        self.created = stream.created;
        self.epoch = stream.epoch;
        self.last = stream.last;
        self.last_time = stream.last_time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(handler: &str) -> Reader {
        Reader {
            handler: handler.into(),
            selection: "paid".into(),
        }
    }

    /// Where a handler starts that is added when the consumer, made at the time 7, has acknowledged
    /// five messages.
    fn start_of_new_handler(audited_consumer: Timestamp) -> u64 {
        let mut progress = Progress {
            read_to: [(reader("old"), 0)].into(),
            consumer: audited_consumer,
            ..Progress::default()
        };
        let consumer = ConsumerState {
            created: Timestamp::from_micros(7),
            acknowledged: 5,
            ..Default::default()
        };
        let stream = StreamState {
            last: 9,
            ..Default::default()
        };

        progress.enrol(
            &[reader("old"), reader("new")],
            IdRule::Position,
            &consumer,
            &stream,
        );

        assert_eq!(progress.read_to[&reader("old")], 0);
        progress.read_to[&reader("new")]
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
