//! Makes turns with `replayable` handlers run one after another.
//!
//! A rebuild runs these handlers again in the order of their outbox rows. Pavane cannot see which
//! of the user's rows they read, so only a single order gives each of them the same rows again.
//!
//! The lock is a record in the store. A replica lets only one of its turns wait for that record, so
//! a slow handler does not fill the lanes that other work needs.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Version;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout};

use crate::record::{RecordKey, Records};
use crate::store::StoreResult;

const WAIT_TIMEOUT: Duration = Duration::from_millis(250);
/// After a wait in vain, turns put their `replayable` handlers off for this long without trying.
pub(in crate::turn) const REPLAY_LOCK_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::turn) struct ReplayLock {
    /// Held by the one turn of this replica that has the record, or waits for it.
    local: Arc<Mutex<()>>,
    busy_until: parking_lot::Mutex<Option<Instant>>,
}

impl ReplayLock {
    /// Locks the record for this transaction. It gives `None` if another turn keeps it for too
    /// long.
    pub async fn acquire(
        &self,
        records: &mut Records<'_>,
    ) -> StoreResult<Option<OwnedMutexGuard<()>>> {
        if self.is_busy() {
            return Ok(None);
        }
        let Ok(guard) = timeout(WAIT_TIMEOUT, self.local.clone().lock_owned()).await else {
            self.note_busy();
            return Ok(None);
        };

        let key = RecordKey::<Version>::local("replayable");
        let began = Instant::now();
        if let Err(error) = records.load(vec![key.untyped()]).await {
            if began.elapsed() >= WAIT_TIMEOUT {
                self.note_busy();
            }
            return Err(error);
        }
        // The next holder reads this version, and so gives its outbox row a higher id.
        let version = records.next_version();
        records.put(&key, &version, None);
        Ok(Some(guard))
    }

    fn is_busy(&self) -> bool {
        self.busy_until
            .lock()
            .is_some_and(|until| Instant::now() < until)
    }

    fn note_busy(&self) {
        *self.busy_until.lock() = Some(Instant::now() + REPLAY_LOCK_PAUSE);
    }
}
