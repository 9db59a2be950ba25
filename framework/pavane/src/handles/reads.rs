//! Lets any number of callers read the store without using up its connections, which the service's own tasks need.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::timeout;

use crate::record::key::Key;
use crate::store::{Record, Session, Store, StoreError, StoreResult};

/// The most lookups in one statement.
const BATCH: usize = 256;
/// A caller's future that is not being polled may hold a permit, so the wait for one has an end.
const PERMIT_PATIENCE: Duration = Duration::from_secs(2);

/// The records that a lookup found, and the store's epoch then.
type Found = StoreResult<(Vec<Record>, i64)>;
type Lookup = (Vec<Key>, oneshot::Sender<Found>);

pub(crate) struct Reads {
    store: Arc<dyn Store>,
    /// The lookups that wait. It is `None` while no task is serving them.
    waiting: Arc<Mutex<Option<VecDeque<Lookup>>>>,
    sessions: Semaphore,
}

/// A session that counts against the callers' share.
pub(crate) struct ReadSession<'a> {
    session: Box<dyn Session>,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Reads {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            sessions: Semaphore::new(store.lanes() + 1),
            waiting: Arc::default(),
            store,
        }
    }

    /// For reads other than lookups by key.
    pub async fn session(&self) -> StoreResult<ReadSession<'_>> {
        let permit = timeout(PERMIT_PATIENCE, self.sessions.acquire())
            .await
            .ok()
            .and_then(Result::ok);
        Ok(ReadSession {
            session: self.store.session().await?,
            _permit: permit,
        })
    }

    /// Reads records by key, in one statement with the other lookups that are waiting.
    pub async fn look(&self, keys: &[Key]) -> Found {
        let (sender, answer) = oneshot::channel();
        let is_first = {
            let mut waiting = self.waiting.lock();
            let is_first = waiting.is_none();
            waiting
                .get_or_insert_default()
                .push_back((keys.into(), sender));
            is_first
        };
        // A task makes the lookups, since no caller can be relied on to keep polling.
        if is_first {
            tokio::spawn(
                Server {
                    store: self.store.clone(),
                    waiting: Some(self.waiting.clone()),
                }
                .run(),
            );
        }
        answer.await.unwrap_or_else(|_| {
            Err(StoreError::Unavailable(
                "the runtime is shutting down".into(),
            ))
        })
    }
}

/// Makes lookups until none is left.
struct Server {
    store: Arc<dyn Store>,
    /// It is let go once it is empty.
    waiting: Option<Arc<Mutex<Option<VecDeque<Lookup>>>>>,
}

impl Server {
    async fn run(mut self) {
        while let Some(batch) = self.next_batch() {
            let keys = Vec::from_iter(BTreeSet::from_iter(
                batch.iter().flat_map(|(keys, _)| keys).cloned(),
            ));
            let loaded = async { self.store.session().await?.load_unlocked(&keys).await }
                .await
                .map(|loaded| {
                    let by_key = loaded
                        .records
                        .into_iter()
                        .map(|record| (record.key.clone(), record));
                    (BTreeMap::from_iter(by_key), loaded.epoch)
                });
            for (keys, sender) in batch {
                let found = match &loaded {
                    Ok((records, epoch)) => Ok((
                        keys.iter()
                            .filter_map(|key| records.get(key).cloned())
                            .collect(),
                        *epoch,
                    )),
                    Err(error) => Err(error.clone()),
                };
                let _ = sender.send(found);
            }
        }
    }

    fn next_batch(&mut self) -> Option<Vec<Lookup>> {
        let shared = self.waiting.take()?;
        let mut waiting = shared.lock();
        waiting.take_if(|lookups| lookups.is_empty());
        let lookups = waiting.as_mut()?;
        let batch = lookups.drain(..lookups.len().min(BATCH)).collect();
        drop(waiting);
        self.waiting = Some(shared);
        Some(batch)
    }
}

/// The caller's runtime may end before the service's does. The next lookup then has to start another task.
impl Drop for Server {
    fn drop(&mut self) {
        if let Some(waiting) = &self.waiting {
            *waiting.lock() = None;
        }
    }
}

impl Deref for ReadSession<'_> {
    type Target = dyn Session;

    fn deref(&self) -> &Self::Target {
        &*self.session
    }
}

impl DerefMut for ReadSession<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.session
    }
}
