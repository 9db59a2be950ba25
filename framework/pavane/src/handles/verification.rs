//! Whether the store is known to match its journal.
//!
//! A database can lose commits while the service runs, as in a failover to a standby that lags. Its
//! *epoch* changes whenever that may have happened. The leader then compares the store with the
//! journal and catches it up, and no turn runs until the new epoch is verified.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::membership::Membership;
use crate::store::{StoreError, StoreResult};

pub(crate) struct Verification {
    membership: Arc<Membership>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    epoch: Option<i64>,
    generation: u64,
    is_comparison_void: bool,
}

impl Verification {
    pub fn new(membership: Arc<Membership>) -> Self {
        Self {
            membership,
            state: Mutex::default(),
            changed: Notify::new(),
        }
    }

    /// The epoch in which the store was last found to match its journal, unless it is in doubt.
    pub fn epoch(&self) -> Option<i64> {
        self.state.lock().epoch
    }

    pub fn is_verified(&self) -> bool {
        self.epoch().is_some()
    }

    /// A number that rises whenever [`Self::epoch`] changes. While it stays the same, the store has
    /// lost nothing that this replica has seen.
    pub fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    pub fn set_epoch(&self, epoch: Option<i64>) {
        let mut state = self.state.lock();
        if state.epoch != epoch {
            state.epoch = epoch;
            state.generation += 1;
            self.changed.notify_waiters();
        }
    }

    /// Fails unless this is the verified epoch. Returns the [generation](Self::generation).
    pub fn check(&self, epoch: Option<i64>) -> StoreResult<u64> {
        let state = self.state.lock();
        if state.epoch == epoch {
            return Ok(state.generation);
        }
        // The leader may have verified the epoch already, which the roster would show.
        self.membership.request_heartbeat();
        Err(StoreError::Unverified(
            "it is being compared with the stream".into(),
        ))
    }

    /// The leader begins to compare the store with its journal.
    pub fn begin_comparison(&self) {
        self.state.lock().is_comparison_void = false;
    }

    /// The store has lost commits, so what the latest comparison has found no longer counts.
    pub fn void_comparison(&self) {
        self.state.lock().is_comparison_void = true;
    }

    pub fn is_comparison_void(&self) -> bool {
        self.state.lock().is_comparison_void
    }

    /// Ends at the next change after this call, even if that comes before the first poll.
    pub fn changed(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    pub async fn until_verified(&self) {
        self.until_verified_is(true).await;
    }

    pub async fn until_in_doubt(&self) {
        self.until_verified_is(false).await;
    }

    async fn until_verified_is(&self, wanted: bool) {
        loop {
            let changed = self.changed();
            if self.is_verified() == wanted {
                return;
            }
            changed.await;
        }
    }
}
