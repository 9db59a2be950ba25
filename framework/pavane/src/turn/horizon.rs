//! Forgets handled events once they are older than the horizon, and remembers how far that has gone.
//!
//! An event from before the watermark may have been handled and forgotten, so it is never run unasked. The stored
//! watermark follows the marks that were really deleted, and not the clock. So a clock that was ahead does not push it
//! into the future, and a horizon that is raised does not pull it back.

use std::time::Duration;

use pavane_protocol::Timestamp;

use super::Turn;
use crate::handles::database::Database;
use crate::record::key::{Key, Tag};
use crate::store::StoreResult;

fn key() -> Key {
    Key::new(Tag::Meta, &[b"forgotten"])
}

/// Events from before this time may have been forgotten.
pub(crate) async fn forgotten_up_to(database: &Database) -> StoreResult<Timestamp> {
    Ok(database.read(&key()).await?.unwrap_or_default())
}

impl Turn<'_> {
    /// When a record of something that happened at `time` can go.
    pub(super) fn expiry(&self, time: Timestamp) -> Timestamp {
        time + self.shared.service.config.horizon
    }

    /// Deletes a mark or an answer that is due, unless the horizon has been raised since it was written.
    pub(super) fn expire(&mut self, key: &Key) {
        let Some((version, _)) = self.records.raw(key) else {
            return;
        };
        let horizon = self.shared.service.config.horizon;
        let written = version.time();
        // A version is taken a little after the time that its turn goes by.
        let slack = (horizon / 8).min(Duration::from_secs(60));
        if self.expiry(written) > self.now() + slack {
            self.records
                .postpone(key, self.expiry(written.max(self.now())));
        } else {
            let due = self.records.due(key).unwrap_or(self.now());
            self.delete_mark(key, written.max(due - horizon));
        }
    }

    /// Deletes a record by which events up to `latest` are known to have been handled.
    pub(super) fn delete_mark(&mut self, key: &Key, latest: Timestamp) {
        self.records.delete(key);
        self.forgotten_up_to = self
            .forgotten_up_to
            .max(Some(latest + Duration::from_micros(1)));
    }

    pub(super) async fn save_watermark(&mut self) -> StoreResult<()> {
        let Some(time) = self.forgotten_up_to.take() else {
            return Ok(());
        };
        if time > self.shared.history.watermarks().stored {
            self.load(vec![key()]).await?;
            let stored: Timestamp = self.records.get(&key())?.unwrap_or_default();
            self.records.put(&key(), &stored.max(time), None);
        }
        Ok(())
    }
}
