//! Hears what has reached the journal, and lets callers wait for verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{RawVerdict, RunId, Version};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Error;
use crate::record::key::Key;
use crate::record::{self, SagaRecord};
use crate::shared::Shared;
use crate::store::{StoreError, StoreResult};

/// Covers the moment between a commit and its launch, in which the relay may already have journalled the row.
const REMEMBERED_ROWS: usize = 4096;
/// After this, a waiter suspects that a note was lost, and asks the store.
pub(crate) const FIRST_POLL: Duration = Duration::from_secs(1);
const LAST_POLL: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decided {
    pub run: RunId,
    #[serde(with = "pavane_protocol::stored::RawVerdict1")]
    pub decision: RawVerdict,
    pub ended: bool,
}

impl Decided {
    pub fn of(record: &SagaRecord) -> Option<Self> {
        Some(Self {
            run: record.saga.run,
            decision: record.owner.verdict()?.clone(),
            ended: record.owner.is_settled(),
        })
    }
}

#[derive(Default)]
struct Slot {
    heard: Mutex<Vec<Decided>>,
    changed: Notify,
}

#[derive(Default)]
pub(crate) struct Watchers {
    /// With the number of watches on each.
    sagas: Mutex<BTreeMap<Key, (usize, Arc<Slot>)>>,
    rows: Mutex<BTreeSet<Version>>,
    journalled: Notify,
}

impl Watchers {
    pub fn is_watched(&self, saga: &Key) -> bool {
        self.sagas.lock().contains_key(saga)
    }

    pub fn is_journalled(&self, row: Version) -> bool {
        self.rows.lock().contains(&row)
    }

    /// Waits for word of a row. The word may be lost, or have come too long ago.
    pub async fn until_journalled(&self, row: Version) {
        loop {
            let more = self.journalled.notified();
            if self.is_journalled(row) {
                return;
            }
            more.await;
        }
    }

    pub fn announce(&self, rows: &[Version], sagas: Vec<(Key, Decided)>) {
        {
            let mut known = self.rows.lock();
            while known.len() > REMEMBERED_ROWS {
                known.pop_first();
            }
            known.extend(rows);
        }
        self.journalled.notify_waiters();
        let watched = self.sagas.lock();
        for (key, decided) in sagas {
            if let Some((_, slot)) = watched.get(&key) {
                slot.heard.lock().push(decided);
                slot.changed.notify_waiters();
            }
        }
    }
}

/// An interest in one saga id, from before its start so that no verdict is missed.
pub(crate) struct Watch {
    pub shared: Arc<Shared>,
    key: Key,
    slot: Arc<Slot>,
}

impl Watch {
    pub fn new(shared: &Arc<Shared>, key: Key) -> Self {
        let mut watched = shared.watchers.sagas.lock();
        let (count, slot) = watched.entry(key.clone()).or_default();
        *count += 1;
        Self {
            shared: shared.clone(),
            slot: slot.clone(),
            key,
        }
    }

    async fn read(&self) -> StoreResult<Option<SagaRecord>> {
        let found = self.shared.look(std::slice::from_ref(&self.key)).await?;
        found
            .first()
            .map(|found| record::decode(&self.key, &found.value))
            .transpose()
    }

    /// Waits for the run's verdict, or its end. A saga that was not started just now may have either already.
    pub async fn until(&self, run: RunId, ended: bool, is_new: bool) -> Result<RawVerdict, Error> {
        let wanted = |decided: &Decided| decided.run == run && (decided.ended || !ended);
        let heard = async {
            loop {
                let changed = self.slot.changed.notified();
                if let Some(decided) = self
                    .slot
                    .heard
                    .lock()
                    .iter()
                    .find(|decided| wanted(decided))
                {
                    return decided.decision.clone();
                }
                changed.await;
            }
        };
        // Boxed, so that the many waiters who never poll stay small.
        let polled = async {
            let mut pause = if is_new { FIRST_POLL } else { Duration::ZERO };
            loop {
                sleep(pause).await;
                pause = (pause * 2).clamp(FIRST_POLL, LAST_POLL);
                match Box::pin(self.read()).await {
                    Ok(Some(record)) if record.saga.run == run => {
                        if let Some(decided) = Decided::of(&record).filter(wanted) {
                            Box::pin(self.shared.published()).await;
                            // A database that went back meanwhile has nothing unsent either.
                            let again = Box::pin(self.read()).await.ok().flatten();
                            if again
                                .as_ref()
                                .and_then(Decided::of)
                                .is_some_and(|again| again == decided)
                            {
                                return Ok(decided.decision);
                            }
                        }
                    }
                    Ok(_) => {
                        return Err(Error::NotFound(
                            "the saga was rolled back, forgotten or started again".into(),
                        ));
                    }
                    Err(damage @ StoreError::Damaged(_)) => return Err(damage.into()),
                    Err(_) => {}
                }
            }
        };
        tokio::select! { biased;
            decision = heard => Ok(decision),
            () = self.shared.killed.cancelled() => Err(Error::Stopped),
            result = polled => result,
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.shared.watchers.sagas.lock();
        if let Some((count, _)) = watched.get_mut(&self.key) {
            *count -= 1;
            if *count == 0 {
                watched.remove(&self.key);
            }
        }
    }
}
