//! Passes on the relay's word of what has reached the journal, to those who wait for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use pavane_protocol::{RawVerdict, RunId, Version};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::record::SagaRecord;
use crate::record::key::Key;

/// The relay may journal a row before anybody has begun to wait for it, so the newest are kept.
const REMEMBERED_ROWS: usize = 4096;

/// A saga's verdict. Replicas exchange this, so its layout is fixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decided {
    pub run: RunId,
    #[serde(with = "pavane_protocol::stored::RawVerdict1")]
    pub verdict: RawVerdict,
    pub is_settled: bool,
}

impl Decided {
    pub fn of(record: &SagaRecord) -> Option<Self> {
        Some(Self {
            run: record.saga.run,
            verdict: record.owner.verdict()?.clone(),
            is_settled: record.owner.is_settled(),
        })
    }
}

/// The verdicts that have been announced for one saga id since somebody began to watch it.
#[derive(Default)]
pub(super) struct Announced {
    verdicts: Mutex<Vec<Decided>>,
    changed: Notify,
}

impl Announced {
    pub async fn until(&self, is_wanted: impl Fn(&Decided) -> bool) -> RawVerdict {
        loop {
            let changed = self.changed.notified();
            if let Some(decided) = self.verdicts.lock().iter().find(|each| is_wanted(each)) {
                return decided.verdict.clone();
            }
            changed.await;
        }
    }
}

#[derive(Default)]
struct WatchedSaga {
    watches: usize,
    announced: Arc<Announced>,
}

/// An announcement may be lost, so whoever waits here also polls the store.
#[derive(Default)]
pub(crate) struct Watchers {
    sagas: Mutex<BTreeMap<Key, WatchedSaga>>,
    journalled_rows: Mutex<BTreeSet<Version>>,
    rows_added: Notify,
}

impl Watchers {
    /// Begins to collect a saga's verdicts, until the matching [`Self::unwatch`].
    pub(super) fn watch(&self, saga: &Key) -> Arc<Announced> {
        let mut sagas = self.sagas.lock();
        let watched = sagas.entry(saga.clone()).or_default();
        watched.watches += 1;
        watched.announced.clone()
    }

    pub(super) fn unwatch(&self, saga: &Key) {
        let mut sagas = self.sagas.lock();
        if let Some(watched) = sagas.get_mut(saga) {
            watched.watches -= 1;
            if watched.watches == 0 {
                sagas.remove(saga);
            }
        }
    }

    pub fn is_watched(&self, saga: &Key) -> bool {
        self.sagas.lock().contains_key(saga)
    }

    /// Whether this outbox row has lately been announced as journalled.
    pub fn is_journalled(&self, row: Version) -> bool {
        self.journalled_rows.lock().contains(&row)
    }

    /// Waits for a row's announcement, which may be lost or have come too long ago.
    pub async fn until_journalled(&self, row: Version) {
        loop {
            let rows_added = self.rows_added.notified();
            if self.is_journalled(row) {
                return;
            }
            rows_added.await;
        }
    }

    /// These outbox rows are in the journal, and with them these verdicts.
    pub fn announce(&self, rows: &[Version], verdicts: Vec<(Key, Decided)>) {
        {
            let mut journalled_rows = self.journalled_rows.lock();
            while journalled_rows.len() > REMEMBERED_ROWS {
                journalled_rows.pop_first();
            }
            journalled_rows.extend(rows);
        }
        self.rows_added.notify_waiters();

        let sagas = self.sagas.lock();
        for (key, decided) in verdicts {
            if let Some(watched) = sagas.get(&key) {
                watched.announced.verdicts.lock().push(decided);
                watched.announced.changed.notify_waiters();
            }
        }
    }
}
