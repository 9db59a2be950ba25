//! Looks in the stream for the events of some rows.
//!
//! It reads only their subjects, and only near the sequences that the rows are marked with. An event that lies further
//! away is published again, and its readers drop the repeat.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use pavane_protocol::EventId;
use serde::{Deserialize, Serialize};

use super::page::SentRow;
use crate::Error;
use crate::bus::{Message, Start, Stream};
use crate::shared::Shared;
use crate::tasks::audit::scan::Scan;

/// How far from its row's mark an event is looked for: at first, and then if it was not found.
const REACHES: [u64; 2] = [1024, 8192];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Search {
    /// Rows that are marked above this sequence are in doubt.
    pub after: u64,
    /// The stream's last sequence once all of those rows were marked.
    pub last: u64,
    /// An event at one of these sequences does not count. The node that serves the search may have a sound copy of what
    /// another node cannot deliver.
    pub unreadable: Vec<RangeInclusive<u64>>,
}

impl Search {
    pub async fn new(
        shared: &Shared,
        after: u64,
        unreadable: Vec<RangeInclusive<u64>>,
    ) -> Result<Self, Error> {
        Ok(Self {
            after,
            last: shared.bus.state(&Stream::Events).await?.last,
            unreadable,
        })
    }

    /// The sequence of each event that was found.
    pub async fn find(
        &self,
        shared: &Shared,
        rows: &[SentRow],
    ) -> Result<BTreeMap<EventId, u64>, Error> {
        let mut found = BTreeMap::new();
        let mut searched = Vec::new();
        for reach in REACHES {
            let mut marks = BTreeSet::new();
            let mut wanted = BTreeSet::new();
            let mut subjects = BTreeSet::new();
            for row in rows {
                for event in row
                    .events
                    .iter()
                    .filter(|event| !found.contains_key(&event.id))
                {
                    marks.insert(row.mark);
                    wanted.insert(event.id);
                    subjects.insert(Message::subject_of(
                        &shared.service.config.namespace,
                        &event.payload.name,
                    ));
                }
            }
            let subjects = Vec::from_iter(subjects);
            let stretches = self.stretches(&marks, reach);
            for stretch in stretches
                .iter()
                .filter(|stretch| !searched.contains(*stretch))
            {
                let start = Start::Sequence(*stretch.start());
                let mut scan =
                    Scan::open(shared, &Stream::Events, start, *stretch.end(), &subjects).await?;
                while !wanted.is_empty()
                    && let Some(batch) = scan.next().await?
                {
                    for stored in batch {
                        if let Ok(event) = stored.event()
                            && event.source == shared.service.name
                            && !self
                                .unreadable
                                .iter()
                                .any(|sequences| sequences.contains(&stored.sequence))
                            && wanted.remove(&event.id)
                        {
                            found.insert(event.id, stored.sequence);
                        }
                    }
                }
            }
            searched = stretches;
        }
        Ok(found)
    }

    /// The sequences within reach of any of the marks, in order and with no overlap.
    fn stretches(&self, marks: &BTreeSet<u64>, reach: u64) -> Vec<RangeInclusive<u64>> {
        let mut stretches: Vec<RangeInclusive<u64>> = Vec::new();
        for mark in marks {
            let from = mark.saturating_sub(reach).max(self.after + 1);
            let to = mark.saturating_add(reach).min(self.last);
            match stretches.last_mut() {
                _ if from > to => {}
                Some(before) if from <= before.end() + 1 => *before = *before.start()..=to,
                _ => stretches.push(from..=to),
            }
        }
        stretches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_surroundings_of_the_marks_are_read() {
        let search = Search {
            after: 95,
            last: 9005,
            unreadable: Vec::new(),
        };
        let marks = [100, 120, 5000, 9000, 70_000].into();
        assert_eq!(
            search.stretches(&marks, 10),
            [96..=130, 4990..=5010, 8990..=9005]
        );
    }
}
