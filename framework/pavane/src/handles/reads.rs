//! Lets any number of callers read the store without using up the connections that tasks need.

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
const PERMIT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Reads {
    store: Arc<dyn Store>,
    queue: Arc<Mutex<Queue>>,
    sessions: Semaphore,
}

#[derive(Default)]
struct Queue {
    lookups: VecDeque<Lookup>,
    /// A [`Reader`] is running, and will take whatever is added.
    has_reader: bool,
}

struct Lookup {
    keys: Vec<Key>,
    answer: oneshot::Sender<StoreResult<Found>>,
}

pub(crate) struct Found {
    pub records: Vec<Record>,
    /// The store's epoch when they were read.
    pub epoch: i64,
}

/// A session that counts against the callers' share of the connections.
pub(crate) struct ReadSession<'a> {
    session: Box<dyn Session>,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Reads {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            sessions: Semaphore::new(store.lanes() + 1),
            queue: Arc::default(),
            store,
        }
    }

    /// For reads other than lookups by key.
    pub async fn session(&self) -> StoreResult<ReadSession<'_>> {
        let permit = match timeout(PERMIT_TIMEOUT, self.sessions.acquire()).await {
            Ok(Ok(permit)) => Some(permit),
            _ => None,
        };
        Ok(ReadSession {
            session: self.store.session().await?,
            _permit: permit,
        })
    }

    /// Reads records by key, in one statement with the other lookups that are waiting.
    pub async fn lookup(&self, keys: &[Key]) -> StoreResult<Found> {
        let (sender, answer) = oneshot::channel();
        let had_reader = {
            let mut queue = self.queue.lock();
            queue.lookups.push_back(Lookup {
                keys: keys.to_vec(),
                answer: sender,
            });
            std::mem::replace(&mut queue.has_reader, true)
        };
        // A task makes the lookups, since no caller can be relied on to keep polling.
        if !had_reader {
            let reader = Reader {
                store: self.store.clone(),
                queue: self.queue.clone(),
                has_finished: false,
            };
            tokio::spawn(reader.run());
        }
        match answer.await {
            Ok(found) => found,
            Err(_) => Err(StoreError::Unavailable(
                "the runtime is shutting down".into(),
            )),
        }
    }
}

/// Makes lookups until none is left.
struct Reader {
    store: Arc<dyn Store>,
    queue: Arc<Mutex<Queue>>,
    has_finished: bool,
}

impl Reader {
    async fn run(mut self) {
        while let Some(batch) = self.next_batch() {
            match self.read(&batch).await {
                Ok((records, epoch)) => {
                    for lookup in batch {
                        let found = lookup.keys.iter().filter_map(|key| records.get(key));
                        let records = found.cloned().collect();
                        let _ = lookup.answer.send(Ok(Found { records, epoch }));
                    }
                }
                Err(error) => {
                    for lookup in batch {
                        let _ = lookup.answer.send(Err(error.clone()));
                    }
                }
            }
        }
    }

    fn next_batch(&mut self) -> Option<Vec<Lookup>> {
        let mut queue = self.queue.lock();
        if queue.lookups.is_empty() {
            queue.has_reader = false;
            self.has_finished = true;
            return None;
        }
        let count = queue.lookups.len().min(BATCH);
        Some(queue.lookups.drain(..count).collect())
    }

    /// The records that the lookups ask for, and the store's epoch.
    async fn read(&self, batch: &[Lookup]) -> StoreResult<(BTreeMap<Key, Record>, i64)> {
        let distinct: BTreeSet<&Key> = batch.iter().flat_map(|lookup| &lookup.keys).collect();
        let keys: Vec<Key> = distinct.into_iter().cloned().collect();
        let loaded = self.store.session().await?.load_unlocked(&keys).await?;
        let by_key = loaded
            .records
            .into_iter()
            .map(|record| (record.key.clone(), record));
        Ok((by_key.collect(), loaded.epoch))
    }
}

/// The task runs on a caller's runtime, which may end before the service's does. The lookups that
/// wait then fail, and the next one starts another task.
impl Drop for Reader {
    fn drop(&mut self) {
        if !self.has_finished {
            *self.queue.lock() = Queue::default();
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
