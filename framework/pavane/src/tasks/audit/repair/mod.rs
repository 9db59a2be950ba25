//! Publishes again, from the outbox, this service's events that the stream has lost.
//!
//! A loss may take a day of events, and those that are put back queue in front of live ones at
//! every consumer. So a repair goes a page at a time, between the auditor's rounds and at a limited
//! rate. It is kept in the store, and the next leader carries it on.
//!
//! A repair makes two passes over the outbox. The first goes from the newest row back, and puts
//! back only what sagas may be waiting for. The second puts back everything, in the order in which
//! it was written, and corrects the rows' sent marks.

mod pace;
mod page;
mod plan;
mod search;

use std::sync::Arc;

use pavane_protocol::{Timestamp, Version};
use tokio::time::Instant;

use self::pace::Pace;
use self::page::{Page, SentRow};
pub(crate) use self::plan::Repair;
use self::plan::Selection;
use self::search::Search;
use super::loss::Loss;
use super::observe::Observation;
use super::{Notices, WriteChain};
use crate::Error;
use crate::bus::{Bus, Stream};
use crate::definition::ServiceDefinition;
use crate::handles::database::Database;
use crate::metrics::Metrics;
use crate::store::SentMark;
use crate::tasks::publisher::Publisher;

/// The sent mark of a row that has no event to look for in the stream.
const LOWEST_MARK: u64 = 1;

/// Compares outbox rows with the stream, and publishes the events that the stream lacks.
pub(crate) struct Repairer {
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub publisher: Arc<Publisher>,
    pub metrics: Arc<Metrics>,
    pub notices: Notices,
}

impl Repairer {
    /// Takes up the repair that the store holds, if it holds one.
    pub(super) async fn resume(&self) -> Result<RepairRun<'_>, Error> {
        let saved = self.database.read(&Repair::key()).await?.flatten();
        Ok(RepairRun {
            repairer: self,
            repair: saved.clone(),
            saved,
            now: Timestamp::default(),
            oldest_unexpired_row: Version::default(),
            pace: Pace::new(Instant::now()),
            unlogged_count: 0,
        })
    }
}

/// One auditor's work on the service's repair, if there is one. After an error, resume a new one.
pub(super) struct RepairRun<'a> {
    repairer: &'a Repairer,
    /// What is left to do.
    repair: Option<Repair>,
    /// What the store holds.
    saved: Option<Repair>,
    /// The store's time at the latest round.
    now: Timestamp,
    /// The events of earlier rows would have expired from the stream by now.
    oldest_unexpired_row: Version,
    pace: Pace,
    /// How many events the second pass has put back since that was last logged.
    unlogged_count: usize,
}

/// What came of putting back the events of some rows.
struct PutBack {
    /// How many events were published again.
    count: usize,
    /// For each row, a sequence that none of its events lies above.
    highest_sequences: Vec<u64>,
}

impl RepairRun<'_> {
    /// When the next step may be taken, if there is one.
    pub fn next_step_at(&self) -> Option<Instant> {
        if self.repair.is_some() {
            Some(self.pace.next_step_at())
        } else {
            None
        }
    }

    /// The oldest row that must stay in the outbox.
    pub fn oldest_needed_row(&self) -> Option<Version> {
        self.repair.as_ref().map(Repair::oldest_row)
    }

    /// Takes note of what a round has observed, which the steps until the next round go by.
    pub fn note_conditions(&mut self, seen: &Observation) {
        let retention = self.repairer.service.config.stream_retention;
        let kept_for = seen.stream.max_age.unwrap_or(retention).min(retention);
        self.now = seen.now;
        self.oldest_unexpired_row = Version::at(seen.earlier_clock() - kept_for);
        self.pace
            .note_round(seen.stream.last, seen.consumer.backlog);
    }

    /// Repairs a small loss at once, and stores a larger one. Every row that was published before
    /// the loss must have its sent mark.
    pub async fn begin(&mut self, writes: &mut WriteChain, loss: Loss) -> Result<(), Error> {
        let Repairer { database, bus, .. } = self.repairer;
        let rows = database
            .store
            .session()
            .await?
            .sent_range(loss.after)
            .await?;
        let Some(rows) = rows else {
            return Ok(());
        };
        let stream_last = bus.state(&Stream::Events).await?.last;

        // A mere precaution must not make a repair that is under way go faster than its pace.
        let can_wait = self.repair.is_some() && !loss.is_certain;
        let mut repair = Repair::new(loss, rows, stream_last);
        if let Some(earlier) = self.repair.take() {
            repair.include(earlier);
        }
        self.repair = Some(repair);

        if can_wait {
            self.save(writes).await
        } else {
            self.step(writes).await
        }
    }

    /// Deals with one page of outbox rows, and stores what is left to do.
    pub async fn step(&mut self, writes: &mut WriteChain) -> Result<(), Error> {
        let Some(repair) = self.repair.take() else {
            return Ok(());
        };
        let began = Instant::now();
        self.pace.begin_step(began);

        let store = &*self.repairer.database.store;
        let page_events = self.repairer.service.repair_page_events;
        let query = repair.next_page(self.oldest_unexpired_row);
        let page = Page::read(store, query, page_events).await?;

        let rest = page.rest.clone();
        self.repair = match repair.select(rest.is_some(), page_events) {
            Selection::AllSagas => {
                let rows = page.into_saga_rows();
                let put_back = self.put_back(repair.search(), &rows).await?;
                Some(repair.after_first_pass_page(rest, put_back.count))
            }
            Selection::OpenSagas => {
                let rows = page.into_open_saga_rows(store).await?;
                let put_back = self.put_back(repair.search(), &rows).await?;
                Some(repair.after_first_pass_page(rest, put_back.count))
            }
            Selection::Everything => {
                self.restore_page(writes, repair.search(), &page).await?;
                repair.after_second_pass_page(rest)
            }
        };
        self.save(writes).await?;
        self.pace.end_step(began, Instant::now());
        Ok(())
    }

    /// Puts back every missing event of a page, and corrects the sent marks of its rows.
    async fn restore_page(
        &mut self,
        writes: &mut WriteChain,
        search: &Search,
        page: &Page,
    ) -> Result<(), Error> {
        let put_back = self.put_back(search, &page.rows).await?;

        let mut marks = Vec::new();
        for (row, sequence) in page.rows.iter().zip(put_back.highest_sequences) {
            if !search.is_mark_sound(row.sent_mark, sequence) {
                marks.push(SentMark {
                    row: row.id,
                    sequence,
                });
            }
        }
        for &row in &page.damaged {
            self.repairer.notices.damaged_row(row, self.now).await?;
            marks.push(SentMark {
                row,
                sequence: LOWEST_MARK,
            });
        }
        if !marks.is_empty() {
            writes.save_sent_marks(marks).await?;
        }

        if put_back.count > 0 {
            self.repairer.metrics.repaired(put_back.count);
            self.unlogged_count += put_back.count;
        }
        Ok(())
    }

    /// Publishes those events of the rows that the stream lacks.
    async fn put_back(&mut self, search: &Search, rows: &[SentRow]) -> Result<PutBack, Error> {
        let Repairer {
            service,
            bus,
            publisher,
            ..
        } = self.repairer;
        let found = search.find(&**bus, service, rows).await?;
        let events = rows.iter().flat_map(|row| &row.events);
        let missing: Vec<_> = events
            .filter(|event| !found.contains_key(&event.id))
            .collect();

        // The salt keeps NATS from dropping these events as duplicates. Whatever an earlier repair
        // published has raised the stream's last sequence, so no two repairs share a salt.
        let salt = search.last;
        let published_to = publisher.publish(&missing, Some(salt)).await?;
        if !missing.is_empty() {
            self.pace.note_published(missing.len(), published_to);
        }

        let mut highest_sequences = Vec::with_capacity(rows.len());
        for row in rows {
            let sequences = row
                .events
                .iter()
                .map(|event| found.get(&event.id).copied().unwrap_or(published_to));
            highest_sequences.push(sequences.max().unwrap_or(LOWEST_MARK));
        }
        Ok(PutBack {
            count: missing.len(),
            highest_sequences,
        })
    }

    async fn save(&mut self, writes: &mut WriteChain) -> Result<(), Error> {
        if self.repair != self.saved {
            let replace = |stored: &mut Option<Repair>| {
                stored.clone_from(&self.repair);
                Ok(())
            };
            writes.edit(&Repair::key(), replace).await?;
            self.saved.clone_from(&self.repair);
        }
        if self.repair.is_none() {
            self.finish();
        }
        Ok(())
    }

    fn finish(&mut self) {
        self.pace.end_repair();
        let count = std::mem::take(&mut self.unlogged_count);
        if count > 0 {
            tracing::warn!(
                service = %self.repairer.service.name,
                "{count} events were not found in the stream, and were published again"
            );
        }
    }
}
