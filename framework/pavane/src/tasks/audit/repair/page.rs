//! Reads as many outbox rows as a repair deals with in one step.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pavane_protocol::{Envelope, Version};

use crate::Error;
use crate::record::key::{Key, Tag};
use crate::record::{self, Row, SagaRecord, Work};
use crate::store::{Direction, MarkedRow, Record, Store, StoreError};

const MAX_ROWS: usize = 256;

/// Which rows a page is read from.
pub(super) struct PageQuery {
    /// Only rows whose sent mark is above this sequence count.
    pub sent_after: u64,
    pub ids: RangeInclusive<Version>,
    pub direction: Direction,
}

impl PageQuery {
    /// The ids that come after this one in the query's direction, if there are any.
    fn ids_beyond(&self, id: Version) -> Option<RangeInclusive<Version>> {
        let beyond = match self.direction {
            Direction::OldestFirst => Version(id.0 + 1)..=*self.ids.end(),
            Direction::NewestFirst => *self.ids.start()..=Version(id.0 - 1),
        };
        if beyond.is_empty() {
            None
        } else {
            Some(beyond)
        }
    }
}

/// What a repair needs of an outbox row that has been published.
pub(super) struct SentRow {
    pub id: Version,
    pub sent_mark: u64,
    pub events: Vec<Arc<Envelope>>,
    /// The keys of the records of sagas and of steps that the row wrote.
    saga_keys: Vec<Key>,
}

impl SentRow {
    fn new(id: Version, sent_mark: u64, row: Row) -> Self {
        let written_keys = row.writes.into_iter().map(|write| write.key);
        let saga_keys = written_keys
            .filter(|key| key.is(Tag::Owner) || key.is(Tag::Step))
            .collect();
        Self {
            id,
            sent_mark,
            events: row.events,
            saga_keys,
        }
    }
}

/// The outbox rows of one step.
#[derive(Default)]
pub(super) struct Page {
    /// Oldest first, in whichever direction they were read.
    pub rows: Vec<SentRow>,
    /// The ids of the rows that cannot be decoded.
    pub damaged: Vec<Version>,
    /// The ids that the page has not reached. It is `None` if none of them can have a row.
    pub rest: Option<RangeInclusive<Version>>,
}

impl Page {
    /// Reads the query's first rows, up to the one that brings the page to `page_events` events.
    pub async fn read(
        store: &dyn Store,
        query: PageQuery,
        page_events: usize,
    ) -> Result<Self, Error> {
        let mut session = store.session().await?;
        let found = session
            .sent_after(
                query.sent_after,
                query.ids.clone(),
                query.direction,
                MAX_ROWS,
            )
            .await?;
        drop(session);

        let mut page = Self::default();
        let mut events = 0;
        for MarkedRow {
            row: stored,
            sequence,
        } in found
        {
            match record::unpack::<Row>(stored.id, &stored.body) {
                Ok(row) => {
                    events += row.events.len();
                    page.rows.push(SentRow::new(stored.id, sequence, row));
                }
                Err(StoreError::Damaged(_)) => page.damaged.push(stored.id),
                Err(error) => return Err(error.into()),
            }
            page.rest = query.ids_beyond(stored.id);
            if events >= page_events {
                break;
            }
        }
        page.rows.sort_by_key(|row| row.id);
        Ok(page)
    }

    /// The rows that hold a saga's event.
    pub fn into_saga_rows(mut self) -> Vec<SentRow> {
        self.rows
            .retain(|row| row.events.iter().any(|event| event.saga.is_some()));
        self.rows
    }

    /// The rows that hold an event of a saga that the store knows to be open.
    pub async fn into_open_saga_rows(self, store: &dyn Store) -> Result<Vec<SentRow>, Error> {
        let mut rows = self.into_saga_rows();
        let mut keys: Vec<Key> = rows
            .iter()
            .flat_map(|row| &row.saga_keys)
            .cloned()
            .collect();
        keys.sort();
        keys.dedup();

        let records = store.session().await?.get(&keys).await?;
        let open: BTreeSet<Key> = records
            .into_iter()
            .filter(shows_open_saga)
            .map(|record| record.key)
            .collect();
        rows.retain(|row| row.saga_keys.iter().any(|key| open.contains(key)));
        Ok(rows)
    }
}

/// Whether the record of a saga or of a step shows that the saga is open.
fn shows_open_saga(stored: &Record) -> bool {
    if stored.key.is(Tag::Owner) {
        let saga = record::decode::<SagaRecord>(&stored.key, &stored.value);
        return saga.is_ok_and(|saga| saga.settled_at.is_none());
    }
    let Ok(work) = record::decode::<Work>(&stored.key, &stored.value) else {
        return false;
    };
    // A step that has nothing to complete is never told of a commit. So that it has no verdict does
    // not show that its saga is open.
    let is_told_of_commit = work.owes.is_some_and(|owes| owes.completion);
    is_told_of_commit && !work.step.has_verdict()
}
