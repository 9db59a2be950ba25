//! Forgets handled events once they are older than the horizon, and remembers how far that has
//! gone.
//!
//! An event from before the *watermark* may have been handled and forgotten, so it is never run
//! unless an operator asks. The stored watermark follows the inbox records that were really
//! deleted, and not the clock. So a clock that was ahead does not push it into the future, and a
//! horizon that is raised does not pull it back.

use std::time::Duration;

use bytes::Bytes;
use pavane_protocol::Timestamp;

use super::factory::StoreFacts;
use super::input::{Delivery, Provenance};
use crate::record::key::Key;
use crate::record::{Records, watermark_key};
use crate::store::StoreResult;

/// A record's version is taken a little after the time that its turn goes by, and never more than
/// this.
const MAX_VERSION_LEAD: Duration = Duration::from_secs(60);

pub(super) struct Horizon {
    length: Duration,
    watermark: Timestamp,
    stored_watermark: Timestamp,
    /// The watermark that this turn's deletions call for.
    needed_watermark: Option<Timestamp>,
}

impl Horizon {
    pub fn new(length: Duration) -> Self {
        Self {
            length,
            watermark: Timestamp::default(),
            stored_watermark: Timestamp::default(),
            needed_watermark: None,
        }
    }

    /// Takes in what the turn's first load has shown.
    pub fn begin(&mut self, now: Timestamp, facts: &StoreFacts) {
        self.watermark = facts.watermark.max(now - self.length);
        self.stored_watermark = facts.stored_watermark;
    }

    /// When the record of something that happened at `time` can be deleted.
    pub fn expiry(&self, time: Timestamp) -> Timestamp {
        time + self.length
    }

    /// Whether the store may have forgotten what it did with an event from this time.
    pub fn is_before_watermark(&self, time: Timestamp) -> bool {
        time < self.watermark
    }

    /// Whether the event cannot be told from a duplicate of one that has been forgotten.
    pub fn is_too_old(&self, delivery: &Delivery) -> bool {
        delivery.provenance != Provenance::Trusted && self.is_before_watermark(delivery.event.time)
    }

    /// Writes the empty inbox record that shows that an event from `time` has been handled.
    pub fn write_inbox_record(&self, records: &mut Records<'_>, key: &Key, time: Timestamp) {
        let expiry = self.expiry(time.max(records.now));
        records.set(key, Some(Bytes::new()), Some(expiry));
    }

    /// Deletes an inbox record or an answer that is due, unless the horizon has been raised since
    /// it was written.
    pub fn expire(&mut self, records: &mut Records<'_>, key: &Key) {
        let Some(version) = records.version(key) else {
            return;
        };
        let now = records.now;
        let written = version.time();
        let slack = (self.length / 8).min(MAX_VERSION_LEAD);
        if self.expiry(written) > now + slack {
            records.postpone(key, self.expiry(written.max(now)));
        } else {
            let due = records.due(key).unwrap_or(now);
            self.forget(records, key, written.max(due - self.length));
        }
    }

    /// Deletes a record by which events up to `latest` are known to have been handled.
    pub fn forget(&mut self, records: &mut Records<'_>, key: &Key, latest: Timestamp) {
        records.delete(key);
        let needed = latest + Duration::from_micros(1);
        self.needed_watermark = self.needed_watermark.max(Some(needed));
    }

    /// Raises the stored watermark past all that the turn has forgotten.
    pub async fn save_watermark(&mut self, records: &mut Records<'_>) -> StoreResult<()> {
        if let Some(needed) = self.needed_watermark.take()
            && needed > self.stored_watermark
        {
            let key = watermark_key();
            let stored = records.fetch(&key).await?.unwrap_or_default();
            records.put(&key, &stored.max(needed), None);
        }
        Ok(())
    }
}
