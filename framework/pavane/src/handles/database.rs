//! Reads and edits a store's records outside any turn.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Timestamp;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::handover::Handover;
use super::reads::{ReadSession, Reads};
use super::supervisor::RETRY;
use super::verification::Verification;
use crate::record::format::Layout;
use crate::record::key::Key;
use crate::record::{self, RecordKey, Records, Row};
use crate::store::{Changes, Record, Store, StoreResult};

/// How long a caller's read waits for a store that is being compared with its journal.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(5);

/// A store, and whether it can be trusted at present.
pub(crate) struct Database {
    pub store: Arc<dyn Store>,
    pub verification: Verification,
    reads: Reads,
    /// Tells the relay of the outbox rows that edits write. A passive service has no outbox.
    relay: Option<Arc<Handover>>,
    killed: CancellationToken,
}

impl Database {
    pub fn new(
        store: Arc<dyn Store>,
        verification: Verification,
        relay: Option<Arc<Handover>>,
        killed: CancellationToken,
    ) -> Self {
        Self {
            reads: Reads::new(store.clone()),
            store,
            verification,
            relay,
            killed,
        }
    }

    /// A session for reads whose number grows with the number of callers.
    pub async fn read_session(&self) -> StoreResult<ReadSession<'_>> {
        self.reads.session().await
    }

    /// Reads one record without locking it, whether or not the store is verified.
    pub async fn read<T: Layout>(&self, key: &RecordKey<T>) -> StoreResult<Option<T>> {
        let mut session = self.store.session().await?;
        let found = session.get(&[key.untyped()]).await?;
        decode_first(key, &found)
    }

    /// Reads one record for a caller, as [`Self::lookup_verified`] does.
    pub async fn read_verified<T: Layout>(&self, key: &RecordKey<T>) -> StoreResult<Option<T>> {
        let found = self.lookup_verified(&[key.untyped()]).await?;
        decode_first(key, &found)
    }

    /// Reads records for a caller, who must not be shown a past that the store has gone back to. It
    /// waits a little for a store that is catching up.
    pub async fn lookup_verified(&self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        let began = Instant::now();
        loop {
            let changed = self.verification.changed();
            let found = self.reads.lookup(keys).await?;
            let Err(error) = self.verification.check(Some(found.epoch)) else {
                return Ok(found.records);
            };
            if began.elapsed() >= VERIFICATION_TIMEOUT || self.killed.is_cancelled() {
                return Err(error);
            }
            let _ = timeout(RETRY, changed).await;
        }
    }

    /// Asks the store for its epoch, and fails unless that is the verified one.
    pub async fn confirm_verified(&self) -> StoreResult<()> {
        self.lookup_verified(&[]).await?;
        Ok(())
    }

    /// Changes one record in a transaction of its own, provided that the store is verified.
    /// `change` is also given the store's time and epoch.
    pub async fn edit<T: Default + Layout + Send, R: Send>(
        &self,
        key: &RecordKey<T>,
        change: impl FnOnce(&mut T, Timestamp, Option<i64>) -> R + Send,
    ) -> StoreResult<R> {
        self.edit_unverified(key, |value, now, epoch| {
            self.verification.check(epoch)?;
            Ok(change(value, now, epoch))
        })
        .await
    }

    /// As [`Self::edit`], whether or not the store is verified. If `change` fails, nothing is
    /// written.
    pub async fn edit_unverified<T: Default + Layout + Send, R: Send>(
        &self,
        key: &RecordKey<T>,
        change: impl FnOnce(&mut T, Timestamp, Option<i64>) -> StoreResult<R> + Send,
    ) -> StoreResult<R> {
        let mut session = self.store.session().await?;
        let mut records = Records::new(session.begin().await?);
        let mut value = records.fetch(key).await?.unwrap_or_default();
        let result = change(&mut value, records.now, records.epoch)?;
        records.put(key, &value, None);

        self.commit(records, Changes::default()).await?;
        Ok(result)
    }

    /// Commits a transaction that emits no event. What it changed goes into an outbox row, and so
    /// into the journal.
    pub async fn commit(&self, records: Records<'_>, changes: Changes) -> StoreResult<()> {
        let Some(relay) = &self.relay else {
            records.commit(None, changes).await?;
            return Ok(());
        };
        let written = records.commit(Some(Row::default()), changes).await?;
        if written.row.is_some() {
            relay.request_store_read();
        }
        Ok(())
    }
}

fn decode_first<T: Layout>(key: &Key, found: &[Record]) -> StoreResult<Option<T>> {
    match found.first() {
        Some(found) => Ok(Some(record::decode(key, &found.value)?)),
        None => Ok(None),
    }
}
