//! Reads as many rows of the outbox as a repair deals with in one step.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pavane_protocol::{Envelope, Version};

use crate::Error;
use crate::record::key::{Key, Tag};
use crate::record::{self, Row, SagaRecord, Work};
use crate::shared::Shared;
use crate::store::{Direction, MarkedRow, Record, StoreError};

const MOST_ROWS: usize = 256;

/// A page ends with the row that brings it to this many events, which a consumer gets through in a fraction of a second.
pub(super) fn size(shared: &Shared) -> usize {
    // A simulated run is short, and should have repairs of many steps too.
    if shared.service.interceptor.is_some() {
        16
    } else {
        1000
    }
}

pub(super) struct SentRow {
    pub id: Version,
    pub mark: u64,
    pub events: Vec<Arc<Envelope>>,
    /// The records of owners and steps that it wrote.
    sagas: Vec<Key>,
}

pub(super) struct Page {
    /// Oldest first.
    pub rows: Vec<SentRow>,
    pub damaged: Vec<Version>,
    /// The ids that it has not reached, unless none of them can have a row.
    pub rest: Option<RangeInclusive<Version>>,
}

impl Page {
    /// The first rows among `ids` that are marked above `after`.
    pub async fn read(
        shared: &Shared,
        after: u64,
        ids: RangeInclusive<Version>,
        direction: Direction,
    ) -> Result<Self, Error> {
        let found = shared
            .database
            .store
            .session()
            .await?
            .sent_after(after, ids.clone(), direction, MOST_ROWS)
            .await?;
        let mut page = Self {
            rows: Vec::new(),
            damaged: Vec::new(),
            rest: None,
        };
        let mut events = 0;
        for MarkedRow {
            row: log,
            sequence: mark,
        } in found
        {
            match record::unpack::<Row>(log.id, &log.body) {
                Ok(row) => {
                    events += row.events.len();
                    let keys = row.writes.into_iter().map(|write| write.key);
                    let sagas = keys
                        .filter(|key| key.is(Tag::Owner) || key.is(Tag::Step))
                        .collect();
                    page.rows.push(SentRow {
                        id: log.id,
                        mark,
                        events: row.events,
                        sagas,
                    });
                }
                Err(StoreError::Damaged(_)) => page.damaged.push(log.id),
                Err(error) => return Err(error.into()),
            }
            let rest = match direction {
                Direction::OldestFirst => Version(log.id.0 + 1)..=*ids.end(),
                Direction::NewestFirst => *ids.start()..=Version(log.id.0 - 1),
            };
            page.rest = Some(rest).filter(|rest| !rest.is_empty());
            if events >= size(shared) {
                break;
            }
        }
        page.rows.sort_by_key(|row| row.id);
        Ok(page)
    }

    /// The rows that hold a saga's event.
    pub fn of_sagas(mut self) -> Vec<SentRow> {
        self.rows
            .retain(|row| row.events.iter().any(|event| event.saga.is_some()));
        self.rows
    }

    /// The rows that hold an event of a saga which the store knows to be open.
    pub async fn of_open_sagas(self, shared: &Shared) -> Result<Vec<SentRow>, Error> {
        let mut rows = self.of_sagas();
        let keys = Vec::from_iter(
            BTreeSet::from_iter(rows.iter().flat_map(|row| &row.sagas))
                .into_iter()
                .cloned(),
        );
        let records = shared.database.store.session().await?.get(&keys).await?;
        let open =
            BTreeSet::from_iter(records.into_iter().filter(is_open).map(|record| record.key));
        rows.retain(|row| row.sagas.iter().any(|key| open.contains(key)));
        Ok(rows)
    }
}

fn is_open(stored: &Record) -> bool {
    if stored.key.is(Tag::Owner) {
        return record::decode::<SagaRecord>(&stored.key, &stored.value)
            .is_ok_and(|saga| saga.settled_at.is_none());
    }
    // A step that has nothing to complete is never told of a commit, so its silence says nothing.
    record::decode::<Work>(&stored.key, &stored.value)
        .is_ok_and(|work| !work.step.has_verdict() && work.owes.is_some_and(|owes| owes.completion))
}
