//! A store that passes each request on to another store, and lets [`StoreHooks`] interfere on the
//! way.
//!
//! The simulator uses it to put faults between a replica and a real database, and to plant
//! [flaws](super::flaws).

use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use pavane_protocol::Version;

use crate::record::key::Key;
use crate::store::{
    Changes, Clock, ClockOffset, Database, Direction, IfLocked, Isolation, Loaded, Location,
    MarkedRow, OutboxRow, Record, RewindDetector, SavepointEnd, SavepointOutcome, Schedule,
    Session, Sql, Store, StoreResult, Tx, WaitLimit,
};

/// The points at which a [`HookedStore`] can interfere. By default, each changes nothing.
#[async_trait]
pub(super) trait StoreHooks: Send + Sync + 'static {
    /// Is kept until a request has been answered, or a transaction has ended.
    type Permit: Send;

    /// Runs before each connection, read and transaction. If it fails, the store never sees the
    /// request.
    async fn before_request(&self) -> StoreResult<Self::Permit>;

    /// Chooses which of the absent keys that a transaction wants to lock are locked.
    fn keys_to_reserve<'k>(&self, wanted: &'k [Key]) -> &'k [Key] {
        wanted
    }

    /// Sees, and may change, what was loaded for `keys`.
    fn after_load(&self, _keys: &[Key], _loaded: &mut Loaded) {}

    /// Sees, and may change, the records that a plain read found.
    fn after_get(&self, _records: &mut Vec<Record>) {}

    /// Sees, and may change, the lowest and highest id of the outbox rows that have no sent mark.
    fn after_unsent_range(&self, _range: &mut Option<RangeInclusive<Version>>) {}

    /// Sees, and may change, the lowest and highest id of the outbox rows that a repair would
    /// publish again.
    fn after_sent_range(&self, _range: &mut Option<RangeInclusive<Version>>) {}

    /// Sees, and may change, what a transaction is about to write.
    fn before_write(&self, _changes: &mut Changes) {}

    /// Ends a transaction that the runtime wants to commit.
    async fn commit<'t>(&self, tx: Box<dyn Tx + 't>, _permit: Self::Permit) -> StoreResult<()> {
        tx.commit().await
    }
}

pub(super) struct HookedStore<H> {
    inner: Arc<dyn Store>,
    hooks: Arc<H>,
}

impl<H: StoreHooks> HookedStore<H> {
    pub fn wrap(inner: Arc<dyn Store>, hooks: H) -> Arc<dyn Store> {
        Arc::new(Self {
            inner,
            hooks: Arc::new(hooks),
        })
    }
}

#[async_trait]
impl<H: StoreHooks> Store for HookedStore<H> {
    fn database(&self) -> Option<Database> {
        self.inner.database()
    }

    fn clock_offset(&self) -> &ClockOffset {
        self.inner.clock_offset()
    }

    fn clock(&self) -> &Clock {
        self.inner.clock()
    }

    fn rewind_detector(&self) -> &RewindDetector {
        self.inner.rewind_detector()
    }

    fn location(&self) -> Location {
        self.inner.location()
    }

    fn overlaps(&self) -> bool {
        self.inner.overlaps()
    }

    fn lanes(&self) -> usize {
        self.inner.lanes()
    }

    fn can_share_turns(&self) -> bool {
        self.inner.can_share_turns()
    }

    async fn session(&self) -> StoreResult<Box<dyn Session>> {
        let _permit = self.hooks.before_request().await?;
        Ok(Box::new(HookedSession {
            inner: self.inner.session().await?,
            hooks: self.hooks.clone(),
        }))
    }

    async fn join<'c>(&self, sql: Sql<'c>) -> StoreResult<Box<dyn Tx + 'c>> {
        let permit = self.hooks.before_request().await?;
        Ok(Box::new(HookedTx {
            inner: self.inner.join(sql).await?,
            hooks: self.hooks.clone(),
            permit,
        }))
    }

    async fn until_silence(&self) {
        self.inner.until_silence().await;
    }
}

struct HookedSession<H> {
    inner: Box<dyn Session>,
    hooks: Arc<H>,
}

#[async_trait]
impl<H: StoreHooks> Session for HookedSession<H> {
    async fn begin_at<'s>(&'s mut self, isolation: Isolation) -> StoreResult<Box<dyn Tx + 's>> {
        let permit = self.hooks.before_request().await?;
        Ok(Box::new(HookedTx {
            inner: self.inner.begin_at(isolation).await?,
            hooks: self.hooks.clone(),
            permit,
        }))
    }

    async fn load_unlocked(&mut self, keys: &[Key]) -> StoreResult<Loaded> {
        let _permit = self.hooks.before_request().await?;
        let mut loaded = self.inner.load_unlocked(keys).await?;
        self.hooks.after_load(keys, &mut loaded);
        Ok(loaded)
    }

    async fn get(&mut self, keys: &[Key]) -> StoreResult<Vec<Record>> {
        let _permit = self.hooks.before_request().await?;
        let mut records = self.inner.get(keys).await?;
        self.hooks.after_get(&mut records);
        Ok(records)
    }

    async fn scan(&mut self, from: &Key, until: &Key, limit: usize) -> StoreResult<Vec<Record>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.scan(from, until, limit).await
    }

    async fn nth_key(&mut self, from: &Key, until: &Key, count: u64) -> StoreResult<Option<Key>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.nth_key(from, until, count).await
    }

    async fn has_unsent(&mut self, count: u64) -> StoreResult<bool> {
        let _permit = self.hooks.before_request().await?;
        self.inner.has_unsent(count).await
    }

    async fn due(&mut self, limit: usize) -> StoreResult<Schedule> {
        let _permit = self.hooks.before_request().await?;
        self.inner.due(limit).await
    }

    async fn unsent(&mut self, skip: &[Version], limit: usize) -> StoreResult<Vec<OutboxRow>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.unsent(skip, limit).await
    }

    async fn unsent_range(&mut self) -> StoreResult<Option<RangeInclusive<Version>>> {
        let _permit = self.hooks.before_request().await?;
        let mut range = self.inner.unsent_range().await?;
        self.hooks.after_unsent_range(&mut range);
        Ok(range)
    }

    async fn sent_range(&mut self, sequence: u64) -> StoreResult<Option<RangeInclusive<Version>>> {
        let _permit = self.hooks.before_request().await?;
        let mut range = self.inner.sent_range(sequence).await?;
        self.hooks.after_sent_range(&mut range);
        Ok(range)
    }

    async fn sent_after(
        &mut self,
        sequence: u64,
        ids: RangeInclusive<Version>,
        direction: Direction,
        limit: usize,
    ) -> StoreResult<Vec<MarkedRow>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.sent_after(sequence, ids, direction, limit).await
    }

    async fn rows(&mut self, ids: &[Version]) -> StoreResult<Vec<OutboxRow>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.rows(ids).await
    }

    async fn existing_rows(&mut self, ids: &[Version]) -> StoreResult<Vec<Version>> {
        let _permit = self.hooks.before_request().await?;
        self.inner.existing_rows(ids).await
    }

    async fn prune(&mut self, before: Version, sequence: u64, limit: usize) -> StoreResult<u64> {
        let _permit = self.hooks.before_request().await?;
        self.inner.prune(before, sequence, limit).await
    }

    async fn was_committed(&mut self, row: &OutboxRow) -> StoreResult<bool> {
        let _permit = self.hooks.before_request().await?;
        self.inner.was_committed(row).await
    }
}

struct HookedTx<'t, H: StoreHooks> {
    inner: Box<dyn Tx + 't>,
    hooks: Arc<H>,
    permit: H::Permit,
}

#[async_trait]
impl<H: StoreHooks> Tx for HookedTx<'_, H> {
    async fn load(
        &mut self,
        keys: &[Key],
        reserve: &[Key],
        if_locked: IfLocked,
    ) -> StoreResult<Loaded> {
        let reserve = self.hooks.keys_to_reserve(reserve);
        let mut loaded = self.inner.load(keys, reserve, if_locked).await?;
        self.hooks.after_load(keys, &mut loaded);
        Ok(loaded)
    }

    async fn shorten_lock_timeout(&mut self) -> StoreResult<()> {
        self.inner.shorten_lock_timeout().await
    }

    async fn write(&mut self, mut changes: Changes) -> StoreResult<()> {
        self.hooks.before_write(&mut changes);
        self.inner.write(changes).await
    }

    async fn begin_savepoint(&mut self, wait_limit: WaitLimit) -> StoreResult<Option<Sql<'_>>> {
        self.inner.begin_savepoint(wait_limit).await
    }

    async fn end_savepoint(&mut self, end: SavepointEnd) -> StoreResult<SavepointOutcome> {
        self.inner.end_savepoint(end).await
    }

    async fn commit(self: Box<Self>) -> StoreResult<()> {
        self.hooks.commit(self.inner, self.permit).await
    }
}
