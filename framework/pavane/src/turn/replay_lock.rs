//! Makes turns with `replayable` handlers run one after another, and puts their rows in that order in the log.
//!
//! A rebuild runs these handlers in the log's order. Pavane cannot see which of the user's rows they read, so nothing
//! less gives each of them the same rows again. The lock is a record in the store. A replica lets only one of its turns
//! wait for that, so a slow handler does not fill the lanes that other work needs.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Turn;
use crate::record::key::Key;
use crate::store::StoreResult;

const PATIENCE: Duration = Duration::from_millis(250);
/// After a wait in vain, turns put their `replayable` handlers off for this long without trying.
pub(super) const PUT_OFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct ReplayLock {
    turn: Arc<tokio::sync::Mutex<()>>,
    busy_until: parking_lot::Mutex<Option<Instant>>,
}

impl ReplayLock {
    fn is_busy(&self) -> bool {
        self.busy_until
            .lock()
            .is_some_and(|until| Instant::now() < until)
    }

    fn note_busy(&self) {
        *self.busy_until.lock() = Some(Instant::now() + PUT_OFF);
    }
}

impl Turn<'_> {
    /// Tells whether the turn may run `replayable` handlers.
    pub(super) async fn take_replay_lock(&mut self) -> StoreResult<bool> {
        // A store with one writer needs no lock, and a caller's transaction cannot be redone anyway.
        if !self.shared.database.store.overlaps()
            || self.sql.is_joined
            || self.after_commit.replay_lock.is_some()
        {
            return Ok(true);
        }
        let lock = &self.shared.replay_lock;
        if lock.is_busy() {
            return Ok(false);
        }
        let Ok(guard) = timeout(PATIENCE, lock.turn.clone().lock_owned()).await else {
            lock.note_busy();
            return Ok(false);
        };
        let (key, began) = (Key::local("replayable"), Instant::now());
        if let Err(error) = self.load(vec![key.clone()]).await {
            if began.elapsed() >= PATIENCE {
                lock.note_busy();
            }
            return Err(error);
        }
        let version = self.records.next_version();
        self.records.put(&key, &version, None);
        self.after_commit.replay_lock = Some(guard);
        Ok(true)
    }
}
