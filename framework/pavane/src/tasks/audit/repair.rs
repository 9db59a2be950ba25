//! Publishes again, from the outbox, this service's events that the stream has lost.
//!
//! A loss may take a day of events, and those that are put back queue in front of live ones at every consumer. So a
//! repair goes a page at a time, between the auditor's rounds and at a limited rate. It is kept in the store, and the
//! next leader carries it on.
//!
//! It makes two passes over the log. The first goes from the newest row back, and puts back only what sagas may be
//! waiting for. The second puts back everything, in the order in which it was written, and marks the rows anew.

mod page;
mod search;

use std::ops::RangeInclusive;
use std::time::Duration;

use pavane_protocol::{Timestamp, Version};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use self::page::{Page, SentRow};
use self::search::Search;
use super::{ROUND, Writes, notices};
use crate::Error;
use crate::record::RecordKey;

use crate::shared::Shared;
use crate::store::{Direction, SentMark};

/// Repairs slow down when the stream takes more messages than this in a second, from all services together.
const STREAM_RATE: f64 = 5000.0;
/// A repair rests for this many times as long as it has worked.
const REST: u32 = 2;
/// However busy the stream is, a repair takes a step this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A consumer with this many events waiting is not keeping up.
const BUSY_BACKLOG: u64 = 1024;
/// More ranges of unreadable sequences than this are joined into one.
const MOST_UNREADABLE: usize = 1024;

/// What a round has found reason to check.
pub(super) struct Loss {
    /// Events above this sequence may be gone.
    pub after: u64,
    /// Sequences that some reader could not get, although the stream counts them.
    pub unreadable: Vec<RangeInclusive<u64>>,
    /// There was a restart or a loss. Where restarts cannot be seen, each round checks as a precaution.
    pub is_certain: bool,
}

/// What is left of a repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Repair {
    search: Search,
    /// The rows that the second pass has yet to reach.
    rows: RangeInclusive<Version>,
    first_pass: Option<FirstPass>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct FirstPass {
    /// The newest row that it has yet to reach.
    next: Version,
    /// How many events it has put back. The newest that were lost may belong to any saga that was under way, so until
    /// it has a page of those, it does not ask whether a saga is open.
    found: usize,
}

impl Repair {
    pub fn key() -> RecordKey<Option<Self>> {
        RecordKey::local("repair")
    }

    /// Takes over what an earlier repair had left to do.
    fn include(&mut self, earlier: Self) {
        self.rows =
            *self.rows.start().min(earlier.rows.start())..=*self.rows.end().max(earlier.rows.end());
        match &mut self.first_pass {
            Some(pass) => pass.next = *self.rows.end(),
            None => self.first_pass = earlier.first_pass,
        }
        self.search.after = self.search.after.min(earlier.search.after);
        let unreadable = &mut self.search.unreadable;
        unreadable.extend(earlier.search.unreadable);
        if unreadable.len() > MOST_UNREADABLE {
            let lowest = unreadable
                .iter()
                .map(|sequences| *sequences.start())
                .min()
                .unwrap_or_default();
            let highest = unreadable
                .iter()
                .map(|sequences| *sequences.end())
                .max()
                .unwrap_or_default();
            *unreadable = vec![lowest..=highest];
        }
    }
}

/// What the latest round saw, as far as a repair goes by it.
#[derive(Clone, Copy, Default)]
pub(super) struct Conditions {
    pub now: Timestamp,
    /// The events of earlier rows would have expired from the stream by now.
    pub oldest_row: Version,
    pub last_sequence: u64,
    /// That of the service's own consumer.
    pub backlog: u64,
}

/// Carries out a service's repair, if it has one.
pub(super) struct Repairer {
    repair: Option<Repair>,
    /// What the store holds.
    saved: Option<Repair>,
    pub conditions: Conditions,
    not_before: Instant,
    /// The stream's last sequence after the latest step that published.
    published_to: Option<u64>,
    /// How many events the second pass has put back since that was last logged.
    count: usize,
}

impl Repairer {
    pub async fn open(shared: &Shared) -> Result<Self, Error> {
        let saved: Option<Repair> = shared.database.read(&Repair::key()).await?.flatten();
        Ok(Self {
            repair: saved.clone(),
            saved,
            conditions: Conditions::default(),
            not_before: Instant::now(),
            published_to: None,
            count: 0,
        })
    }

    /// When the next step may be taken, if there is one.
    pub fn due(&self) -> Option<Instant> {
        self.repair.as_ref().map(|_| self.not_before)
    }

    /// The oldest row that must stay in the log.
    pub fn oldest_needed(&self) -> Option<Version> {
        self.repair.as_ref().map(|repair| *repair.rows.start())
    }

    /// Repairs a small loss at once, and stores a larger one. All that was published before the loss must be marked.
    pub async fn begin(
        &mut self,
        shared: &Shared,
        writes: &mut Writes,
        loss: Loss,
    ) -> Result<(), Error> {
        let Some(rows) = shared
            .database
            .store
            .session()
            .await?
            .sent_range(loss.after)
            .await?
        else {
            return Ok(());
        };
        let mut repair = Repair {
            search: Search::new(shared, loss.after, loss.unreadable).await?,
            rows: rows.clone(),
            first_pass: loss.is_certain.then_some(FirstPass {
                next: *rows.end(),
                found: 0,
            }),
        };
        let earlier = self.repair.take();
        let can_wait = earlier.is_some() && !loss.is_certain;
        if let Some(earlier) = earlier {
            repair.include(earlier);
        }
        self.repair = Some(repair);
        if can_wait {
            self.save(shared, writes).await
        } else {
            self.step(shared, writes).await
        }
    }

    /// Deals with one page.
    pub async fn step(&mut self, shared: &Shared, writes: &mut Writes) -> Result<(), Error> {
        let Some(mut repair) = self.repair.take() else {
            return Ok(());
        };
        let began = Instant::now();
        self.not_before = began;
        let oldest = self.conditions.oldest_row.max(*repair.rows.start());
        let newest = *repair.rows.end();
        let page = match repair.first_pass {
            Some(pass) => {
                Page::read(
                    shared,
                    repair.search.after,
                    oldest..=pass.next,
                    Direction::NewestFirst,
                )
                .await?
            }
            None => {
                Page::read(
                    shared,
                    repair.search.after,
                    oldest..=newest,
                    Direction::OldestFirst,
                )
                .await?
            }
        };
        let is_whole_repair =
            page.rest.is_none() && repair.first_pass.is_some_and(|pass| pass.next == newest);
        if let Some(pass) = repair.first_pass.filter(|_| !is_whole_repair) {
            let rest = page.rest.clone();
            let rows = if pass.found < page::size(shared) {
                page.of_sagas()
            } else {
                page.of_open_sagas(shared).await?
            };
            let (count, _) = self.put_back(shared, &repair.search, &rows).await?;
            repair.first_pass = rest.map(|rest| FirstPass {
                next: *rest.end(),
                found: pass.found + count,
            });
            self.repair = Some(repair);
        } else {
            self.restore_page(shared, writes, &repair.search, &page)
                .await?;
            self.repair = page.rest.map(|rows| Repair { rows, ..repair });
        }
        self.save(shared, writes).await?;
        let rested = Instant::now() + REST * began.elapsed();
        self.not_before = self
            .not_before
            .max(rested)
            .min(Instant::now() + LONGEST_PAUSE);
        Ok(())
    }

    async fn restore_page(
        &mut self,
        shared: &Shared,
        writes: &mut Writes,
        search: &Search,
        page: &Page,
    ) -> Result<(), Error> {
        let (count, sequences) = self.put_back(shared, search, &page.rows).await?;
        let mut marks = Vec::new();
        for (row, sequence) in page.rows.iter().zip(sequences) {
            // A mark that is somewhat high does no harm, but one past the stream's end would keep the row for ever.
            if !(sequence..=search.last).contains(&row.mark) {
                marks.push(SentMark {
                    row: row.id,
                    sequence,
                });
            }
        }
        for &id in &page.damaged {
            notices::damaged_row(shared, id, self.conditions.now).await?;
            marks.push(SentMark {
                row: id,
                sequence: 1,
            });
        }
        if !marks.is_empty() {
            writes.mark(marks).await?;
        }
        if count > 0 {
            shared.metrics.repaired(count);
            self.count += count;
        }
        Ok(())
    }

    /// Publishes those events of the rows that the stream lacks. Returns how many there were, and for each row a sequence
    /// that none of its events lies above.
    async fn put_back(
        &mut self,
        shared: &Shared,
        search: &Search,
        rows: &[SentRow],
    ) -> Result<(usize, Vec<u64>), Error> {
        let found = search.find(shared, rows).await?;
        let events = rows.iter().flat_map(|row| &row.events);
        let missing = Vec::from_iter(events.filter(|event| !found.contains_key(&event.id)));
        // Whatever an earlier repair stored has raised `last`, so no two repairs share a salt.
        let last = shared
            .publisher
            .publish(&missing, Some(search.last))
            .await?;
        if !missing.is_empty() {
            self.slow_down(missing.len(), last);
        }
        let highest = |row: &SentRow| {
            row.events
                .iter()
                .map(|event| *found.get(&event.id).unwrap_or(&last))
                .max()
        };
        Ok((
            missing.len(),
            rows.iter().map(|row| highest(row).unwrap_or(1)).collect(),
        ))
    }

    /// Puts the next step off, by more the more that the stream has taken from all services since the one before.
    fn slow_down(&mut self, published: usize, last: u64) {
        let before = self
            .published_to
            .replace(last)
            .unwrap_or(self.conditions.last_sequence);
        let growth = last.saturating_sub(before).max(published as u64);
        self.not_before += Duration::from_secs_f64(growth as f64 / STREAM_RATE);
        if self.conditions.backlog > BUSY_BACKLOG {
            self.not_before += ROUND;
        }
    }

    async fn save(&mut self, shared: &Shared, writes: &mut Writes) -> Result<(), Error> {
        if self.repair != self.saved {
            let replace = |stored: &mut Option<Repair>| {
                stored.clone_from(&self.repair);
                Ok(())
            };
            writes.edit(&Repair::key(), replace).await?;
            self.saved.clone_from(&self.repair);
        }
        if self.repair.is_none() {
            self.published_to = None;
            if let count @ 1.. = std::mem::take(&mut self.count) {
                tracing::warn!(service = %shared.service.name, "{count} events were not found in the stream, and were published again");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_repair_opens() {
        let bytes = [1, 2, 3, 1, 4, 5, 6, 7, 1, 8, 9];
        let expected = Repair {
            search: Search {
                after: 2,
                last: 3,
                unreadable: vec![4..=5],
            },
            rows: Version(6)..=Version(7),
            first_pass: Some(FirstPass {
                next: Version(8),
                found: 9,
            }),
        };
        assert_eq!(
            crate::record::format::decode::<Option<Repair>>("repair", &bytes).unwrap(),
            Some(expected)
        );
    }
}
