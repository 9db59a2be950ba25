//! Hands the relay the outbox rows that this replica commits, so that it need not read them back.
//!
//! The journal must get every row before those that depend on it. So rows are taken from here only
//! while each names the one before it, which only a store with a single writer can tell. On any
//! doubt the relay reads the store.

use parking_lot::Mutex;
use pavane_protocol::Version;
use tokio::sync::Notify;

use crate::record::Logged;
use crate::record::Row;
use crate::store::OutboxRow;

/// Bounds memory while NATS is down or slow.
const MAX_BYTES: usize = 8 << 20;

/// The queue between this replica's turns and its relay.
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
    is_incomplete: bool,
}

impl Handover {
    /// Wakes the relay with a row that has just been committed.
    pub fn add(&self, row: Logged) {
        let mut waiting = self.waiting.lock();
        waiting.bytes += row.bytes;
        if row.follows.is_none() || waiting.bytes > MAX_BYTES {
            waiting.is_incomplete = true;
        }
        if waiting.is_incomplete {
            waiting.rows.clear();
        } else {
            waiting.rows.push(row);
        }
        self.changed.notify_one();
    }

    /// Wakes the relay and has it read the store, which may have a row that was not handed over.
    pub fn request_store_read(&self) {
        self.waiting.lock().is_incomplete = true;
        self.changed.notify_one();
    }

    /// Waits until the relay is woken. A wake-up from before this call counts too.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Empties the queue, and returns the rows that follow `last_relayed`. It returns `None` if the
    /// store has to be read, as it always does when `last_relayed` is not given.
    pub fn take(&self, last_relayed: Option<Version>) -> Option<Vec<(OutboxRow, Row)>> {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        let last_relayed = last_relayed?;
        if waiting.is_incomplete {
            return None;
        }

        let mut taken = Vec::with_capacity(waiting.rows.len());
        let mut previous = last_relayed;
        for committed in waiting.rows {
            // The relay may have read a row from the store before it was handed over.
            if committed.log.id <= last_relayed {
                continue;
            }
            if committed.follows != Some(previous) {
                return None;
            }
            previous = committed.log.id;
            taken.push((committed.log, committed.row));
        }
        Some(taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is given as the id of the row before it, and then its own id.
    fn handover_of(rows: &[(u64, u64)]) -> Handover {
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
        handover
    }

    fn take_after_2(handover: Handover) -> Option<Vec<u64>> {
        let taken = handover.take(Some(Version(2)))?;
        Some(taken.iter().map(|(stored, _)| stored.id.0).collect())
    }

    #[test]
    fn only_an_unbroken_chain_is_taken() {
        let unbroken = handover_of(&[(1, 2), (2, 5), (5, 6)]);
        assert_eq!(take_after_2(unbroken), Some(vec![5, 6]));
        assert_eq!(take_after_2(handover_of(&[(3, 5)])), None);
        assert_eq!(take_after_2(handover_of(&[(2, 5), (6, 7)])), None);
        assert_eq!(take_after_2(handover_of(&[(5, 6), (2, 5)])), None);
    }

    #[test]
    fn nothing_is_taken_once_the_store_has_to_be_read() {
        let handover = handover_of(&[(2, 5)]);
        handover.request_store_read();
        assert_eq!(take_after_2(handover), None);
    }
}
