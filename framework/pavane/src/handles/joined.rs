//! Turns that have run inside callers' transactions, which those callers have yet to commit.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Timestamp, Version};
use tokio::sync::Notify;
use tokio::time::Instant;

/// A transaction that takes longer, or is rolled back, is left to the polls of the relay and the
/// scheduler.
const WATCHED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct JoinedTurns {
    /// By the id of each turn's outbox row.
    turns: Mutex<BTreeMap<Version, JoinedTurn>>,
    added: Notify,
}

struct JoinedTurn {
    written_at: Instant,
    earliest_due: Option<Timestamp>,
}

impl JoinedTurns {
    pub fn add(&self, row: Version, earliest_due: Option<Timestamp>) {
        let turn = JoinedTurn {
            written_at: Instant::now(),
            earliest_due,
        };
        self.turns.lock().insert(row, turn);
        self.added.notify_one();
    }

    pub async fn until_added(&self) {
        self.added.notified().await;
    }

    /// Forgets the turns that are too old, and gives the age of the newest.
    pub fn newest_age(&self) -> Option<Duration> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.written_at.elapsed() < WATCHED_FOR);
        turns.values().map(|turn| turn.written_at.elapsed()).min()
    }

    pub fn rows(&self) -> Vec<Version> {
        self.turns.lock().keys().copied().collect()
    }

    /// Removes turns that have been committed, and gives the earliest due time that they wrote.
    pub fn remove(&self, rows: &[Version]) -> Option<Timestamp> {
        let mut turns = self.turns.lock();
        let removed = rows.iter().filter_map(|row| turns.remove(row));
        removed.filter_map(|turn| turn.earliest_due).min()
    }
}
