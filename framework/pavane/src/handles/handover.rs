//! Hands the relay the rows that this replica commits, so that it need not read them back.
//!
//! The journal must get every row before those that depend on it. So rows are taken from here only while each names the
//! one before it, which only a store with a single writer can tell. On any doubt the relay reads the store.

use parking_lot::Mutex;
use pavane_protocol::Version;
use tokio::sync::Notify;

use crate::record::Row;
use crate::store::OutboxRow;
use crate::turn::records::Logged;

/// Bounds memory while NATS is down or slow.
const MOST_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Handover {
    waiting: Mutex<Waiting>,
    changed: Notify,
}

#[derive(Default)]
struct Waiting {
    rows: Vec<Logged>,
    bytes: usize,
    /// The store may have unsent rows that are not here.
    is_partial: bool,
}

impl Handover {
    pub fn add(&self, row: Logged) {
        let mut waiting = self.waiting.lock();
        waiting.bytes += row.bytes;
        waiting.is_partial |= row.follows.is_none() || waiting.bytes > MOST_BYTES;
        if waiting.is_partial {
            waiting.rows.clear();
        } else {
            waiting.rows.push(row);
        }
        self.changed.notify_one();
    }

    /// Sends the relay to the store, which may have a row that was committed elsewhere.
    pub fn miss(&self) {
        self.waiting.lock().is_partial = true;
        self.changed.notify_one();
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// The rows after `last`, unless the store has to be read.
    pub fn take(&self, last: Option<Version>) -> Option<Vec<(OutboxRow, Row)>> {
        let Waiting {
            rows, is_partial, ..
        } = std::mem::take(&mut *self.waiting.lock());
        let relayed = last.filter(|_| !is_partial)?;
        let mut before = relayed;
        let new = rows.into_iter().filter(|row| row.log.id > relayed);
        new.map(
            |Logged {
                 log, row, follows, ..
             }| {
                (follows == Some(std::mem::replace(&mut before, log.id))).then_some((log, row))
            },
        )
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(rows: &[(u64, u64)], last: u64) -> Option<Vec<u64>> {
        let handover = Handover::default();
        for &(follows, id) in rows {
            let log = OutboxRow {
                id: Version(id),
                body: Default::default(),
            };
            handover.add(Logged {
                log,
                row: Row::default(),
                follows: Some(Version(follows)),
                bytes: 1,
            });
        }
        Some(
            handover
                .take(Some(Version(last)))?
                .iter()
                .map(|(log, _)| log.id.0)
                .collect(),
        )
    }

    #[test]
    fn only_an_unbroken_chain_is_taken() {
        assert_eq!(taken(&[(1, 2), (2, 5), (5, 6)], 2), Some(vec![5, 6]));
        assert_eq!(taken(&[(3, 5)], 2), None);
        assert_eq!(taken(&[(2, 5), (6, 7)], 2), None);
        assert_eq!(taken(&[(5, 6), (2, 5)], 2), None);
    }
}
