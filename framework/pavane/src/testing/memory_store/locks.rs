//! Row locks as PostgreSQL has them: a wait times out, a deadlock is broken, and an idle
//! transaction is ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::Version;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::store::{Key, LOCK_TIMEOUT, STALLED_TURN_TIMEOUT, StoreError, StoreResult};

/// A transaction looks for a deadlock once it has waited this long.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// A row that a transaction has locked, or has inserted and not yet committed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lock {
    Record(Key),
    OutboxRow(Version),
}

#[derive(Default)]
pub(super) struct Locks {
    state: Mutex<State>,
    released: Notify,
}

#[derive(Default)]
struct State {
    last_id: u64,
    /// The open transactions, by their ids.
    transactions: BTreeMap<u64, Activity>,
    /// The transaction that holds each lock.
    holders: BTreeMap<Lock, u64>,
}

enum Activity {
    IdleSince(Instant),
    WaitingFor(Lock),
}

impl State {
    fn end(&mut self, id: u64) {
        self.transactions.remove(&id);
        self.holders.retain(|_, holder| *holder != id);
    }

    /// Whether the transaction has been idle for so long that the server would have ended it.
    fn is_stalled(&self, id: u64) -> bool {
        match self.transactions.get(&id) {
            Some(Activity::IdleSince(since)) => since.elapsed() > STALLED_TURN_TIMEOUT,
            _ => false,
        }
    }

    /// Whether the chain of transactions that this one waits for leads back to it.
    fn is_deadlocked(&self, id: u64) -> bool {
        let blocker = |waiter: &u64| match self.transactions.get(waiter)? {
            Activity::WaitingFor(lock) => self.holders.get(lock).copied(),
            Activity::IdleSince(_) => None,
        };
        std::iter::successors(blocker(&id), blocker)
            .take(self.transactions.len())
            .any(|other| other == id)
    }
}

impl Locks {
    pub fn begin(self: &Arc<Self>) -> Holder {
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        state
            .transactions
            .insert(id, Activity::IdleSince(Instant::now()));
        Holder {
            locks: self.clone(),
            id,
            lock_timeout: LOCK_TIMEOUT,
        }
    }

    /// Ends every transaction, as a restart does.
    pub fn clear(&self) {
        let mut state = self.state.lock();
        state.transactions.clear();
        state.holders.clear();
        self.released.notify_waiters();
    }
}

/// One transaction's locks. Dropping it releases them.
pub(super) struct Holder {
    locks: Arc<Locks>,
    id: u64,
    pub lock_timeout: Duration,
}

impl Holder {
    /// Starts a statement, unless the server has ended the transaction.
    pub fn check(&self) -> StoreResult<()> {
        let mut state = self.locks.state.lock();
        if state.is_stalled(self.id) || !state.transactions.contains_key(&self.id) {
            return Err(StoreError::Unavailable(
                "the server has ended the transaction".into(),
            ));
        }
        state
            .transactions
            .insert(self.id, Activity::IdleSince(Instant::now()));
        Ok(())
    }

    /// Waits for a lock. It is a conflict if the wait times out, or is part of a deadlock.
    pub async fn acquire(&self, lock: Lock) -> StoreResult<()> {
        let began = Instant::now();
        loop {
            let released = self.locks.released.notified();
            if self.try_acquire(&lock)? {
                return Ok(());
            }

            let waited = began.elapsed();
            if waited >= self.lock_timeout {
                return Err(StoreError::Conflict("the wait for a lock timed out".into()));
            }
            if waited >= DEADLOCK_TIMEOUT && self.locks.state.lock().is_deadlocked(self.id) {
                return Err(StoreError::Conflict("a deadlock was detected".into()));
            }

            let next_look = if waited < DEADLOCK_TIMEOUT {
                DEADLOCK_TIMEOUT
            } else {
                LOCK_TIMEOUT
            };
            let _ = timeout_at(began + next_look.min(self.lock_timeout), released).await;
        }
    }

    /// Takes the lock if it is free or its holder has stalled, and otherwise notes that this
    /// transaction waits for it.
    fn try_acquire(&self, lock: &Lock) -> StoreResult<bool> {
        self.check()?;
        let mut state = self.locks.state.lock();
        if let Some(&other) = state.holders.get(lock)
            && other != self.id
        {
            if !state.is_stalled(other) {
                state
                    .transactions
                    .insert(self.id, Activity::WaitingFor(lock.clone()));
                return Ok(false);
            }
            state.end(other);
            self.locks.released.notify_waiters();
        }
        state.holders.insert(lock.clone(), self.id);
        Ok(true)
    }

    pub fn is_held_by_another(&self, lock: &Lock) -> bool {
        let state = self.locks.state.lock();
        state
            .holders
            .get(lock)
            .is_some_and(|&holder| holder != self.id && !state.is_stalled(holder))
    }

    pub fn release(&self, lock: &Lock) {
        self.locks.state.lock().holders.remove(lock);
        self.locks.released.notify_waiters();
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.locks.state.lock().end(self.id);
        self.locks.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(id: u64) -> Lock {
        Lock::OutboxRow(Version(id))
    }

    #[tokio::test(start_paused = true)]
    async fn a_deadlock_fails_one_transaction_and_frees_the_other() {
        let locks = Arc::new(Locks::default());
        let cross = async |first, second| {
            let holder = locks.begin();
            holder.acquire(row(first)).await?;
            tokio::task::yield_now().await;
            holder.acquire(row(second)).await
        };
        let (one, other) = tokio::join!(cross(1, 2), cross(2, 1));
        assert!(one.is_ok() != other.is_ok());
        assert_eq!(
            one.and(other),
            Err(StoreError::Conflict("a deadlock was detected".into()))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_lock_outlasts_a_wait_but_not_a_stalled_holder() {
        let locks = Arc::new(Locks::default());
        let stalled = locks.begin();
        stalled.acquire(row(1)).await.unwrap();
        assert!(matches!(
            locks.begin().acquire(row(1)).await,
            Err(StoreError::Conflict(_))
        ));
        tokio::time::sleep(STALLED_TURN_TIMEOUT).await;
        locks.begin().acquire(row(1)).await.unwrap();
        assert!(matches!(stalled.check(), Err(StoreError::Unavailable(_))));
    }
}
