//! Looks in the stream for the events of some outbox rows.
//!
//! It reads only the subjects of those events, and only near the rows' sent marks. An event that
//! lies further away is published again, and its readers drop the repeat.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use pavane_protocol::EventId;
use serde::{Deserialize, Serialize};

use super::page::SentRow;
use crate::Error;
use crate::bus::{Bus, Message, Start, Stream};
use crate::definition::ServiceDefinition;
use crate::tasks::audit::range_reader::RangeReader;

/// How far from its row's sent mark an event is looked for: at first, and then if it was not found.
const DISTANCES: [u64; 2] = [1024, 8192];
/// More ranges of unreadable sequences than this are joined into one.
const MAX_UNREADABLE: usize = 1024;

/// The part of the stream in which a repair looks for events. It is stored with the repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Search {
    /// Rows whose sent mark is above this sequence are in doubt.
    pub after: u64,
    /// The stream's last sequence once all of those rows had their marks.
    pub last: u64,
    /// An event at one of these sequences does not count as found. The node that serves the search
    /// may have a sound copy of what another node cannot deliver.
    pub unreadable: Vec<RangeInclusive<u64>>,
}

/// The events that have not been found yet, and where to look for them.
struct Wanted {
    ids: BTreeSet<EventId>,
    subjects: Vec<String>,
    sent_marks: BTreeSet<u64>,
}

impl Wanted {
    fn new(namespace: &str, rows: &[SentRow], found: &BTreeMap<EventId, u64>) -> Self {
        let mut ids = BTreeSet::new();
        let mut subjects = BTreeSet::new();
        let mut sent_marks = BTreeSet::new();
        for row in rows {
            for event in &row.events {
                if !found.contains_key(&event.id) {
                    ids.insert(event.id);
                    subjects.insert(Message::subject_of(namespace, &event.payload.name));
                    sent_marks.insert(row.sent_mark);
                }
            }
        }
        Self {
            ids,
            subjects: subjects.into_iter().collect(),
            sent_marks,
        }
    }
}

impl Search {
    /// Widens the search to what an earlier repair had in doubt.
    pub fn include(&mut self, earlier: Self) {
        self.after = self.after.min(earlier.after);
        self.unreadable.extend(earlier.unreadable);
        if self.unreadable.len() > MAX_UNREADABLE {
            let lowest = self.unreadable.iter().map(|range| *range.start()).min();
            let highest = self.unreadable.iter().map(|range| *range.end()).max();
            self.unreadable = vec![lowest.unwrap_or_default()..=highest.unwrap_or_default()];
        }
    }

    /// Whether a row can keep its sent mark, now that its events lie at or below
    /// `highest_sequence`. A mark that is somewhat high does no harm, but one past the stream's end
    /// would keep the row from ever being pruned.
    pub fn is_mark_sound(&self, sent_mark: u64, highest_sequence: u64) -> bool {
        (highest_sequence..=self.last).contains(&sent_mark)
    }

    /// The sequence of each of the rows' events that the stream holds.
    pub async fn find(
        &self,
        bus: &dyn Bus,
        service: &ServiceDefinition,
        rows: &[SentRow],
    ) -> Result<BTreeMap<EventId, u64>, Error> {
        let mut found = BTreeMap::new();
        let mut searched = Vec::new();
        for distance in DISTANCES {
            let mut wanted = Wanted::new(&service.config.namespace, rows, &found);
            let ranges = self.ranges_near(&wanted.sent_marks, distance);
            for range in &ranges {
                if !searched.contains(range) {
                    self.find_in_range(bus, &service.name, range, &mut wanted, &mut found)
                        .await?;
                }
            }
            searched = ranges;
        }
        Ok(found)
    }

    /// Moves the events that lie in this range from `wanted` to `found`.
    async fn find_in_range(
        &self,
        bus: &dyn Bus,
        service: &str,
        range: &RangeInclusive<u64>,
        wanted: &mut Wanted,
        found: &mut BTreeMap<EventId, u64>,
    ) -> Result<(), Error> {
        let start = Start::Sequence(*range.start());
        let mut reader =
            RangeReader::open(bus, &Stream::Events, start, *range.end(), &wanted.subjects).await?;
        while !wanted.ids.is_empty()
            && let Some(batch) = reader.next_batch().await?
        {
            for stored in batch {
                if let Ok(event) = stored.event()
                    && event.source == service
                    && !self.is_unreadable(stored.sequence)
                    && wanted.ids.remove(&event.id)
                {
                    found.insert(event.id, stored.sequence);
                }
            }
        }
        Ok(())
    }

    fn is_unreadable(&self, sequence: u64) -> bool {
        self.unreadable
            .iter()
            .any(|range| range.contains(&sequence))
    }

    /// The sequences within `distance` of any of the marks, in order and with no overlap.
    fn ranges_near(&self, sent_marks: &BTreeSet<u64>, distance: u64) -> Vec<RangeInclusive<u64>> {
        let mut ranges: Vec<RangeInclusive<u64>> = Vec::new();
        for mark in sent_marks {
            let from = mark.saturating_sub(distance).max(self.after + 1);
            let to = mark.saturating_add(distance).min(self.last);
            if from > to {
                continue;
            }
            if let Some(previous) = ranges.last_mut()
                && from <= previous.end() + 1
            {
                *previous = *previous.start()..=to;
            } else {
                ranges.push(from..=to);
            }
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search() -> Search {
        Search {
            after: 95,
            last: 9005,
            unreadable: Vec::new(),
        }
    }

    #[test]
    fn only_the_surroundings_of_the_marks_are_read() {
        let marks = [100, 120, 5000, 9000, 70_000].into();
        assert_eq!(
            search().ranges_near(&marks, 10),
            [96..=130, 4990..=5010, 8990..=9005]
        );
    }

    #[test]
    fn a_sent_mark_must_lie_between_the_rows_events_and_the_end_of_the_stream() {
        assert!(!search().is_mark_sound(199, 200));
        assert!(search().is_mark_sound(200, 200));
        assert!(search().is_mark_sound(9005, 200));
        assert!(!search().is_mark_sound(9006, 200));
    }

    #[test]
    fn too_many_unreadable_ranges_become_one_that_spans_them() {
        let unreadable = (1..=MAX_UNREADABLE as u64)
            .map(|index| 2 * index..=2 * index)
            .collect();
        let mut later = Search {
            unreadable: vec![5000..=5001],
            ..search()
        };
        later.include(Search {
            unreadable,
            ..search()
        });
        assert_eq!(later.unreadable, [2..=5001]);
    }
}
