//! Deletes the outbox rows that no repair can need any more.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Timestamp, Version};
use tokio::time::Instant;

use super::ROUND_INTERVAL;
use super::position::Position;
use crate::Error;
use crate::store::Store;

/// A row is kept for at least this long after it was published, however late that was. A shorter
/// outbox retention takes its place.
const KEPT_AFTER_PUBLISHING: Duration = Duration::from_secs(3600);
const BATCH_ROWS: usize = 500;

/// Prunes the outbox at the end of each round.
pub(crate) struct Pruner {
    pub store: Arc<dyn Store>,
    pub outbox_retention: Duration,
}

impl Pruner {
    /// Deletes rows that are past their retention, and older than the oldest that a repair needs.
    /// If that takes longer than the pause between rounds, it leaves the rest to the next round.
    pub(super) async fn prune(
        &self,
        saved: &Position,
        oldest_needed: Option<Version>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let least_age = KEPT_AFTER_PUBLISHING.min(self.outbox_retention);
        let old_checkpoint = saved
            .checkpoints
            .iter()
            .rfind(|checkpoint| now.since(checkpoint.at) >= least_age);
        let Some(old_checkpoint) = old_checkpoint else {
            return Ok(());
        };
        let published_to = old_checkpoint.sequence.max(1);

        let mut before = Version::at(now - self.outbox_retention);
        if let Some(oldest_needed) = oldest_needed {
            before = before.min(oldest_needed);
        }

        let began = Instant::now();
        loop {
            let deleted = self
                .store
                .session()
                .await?
                .prune(before, published_to, BATCH_ROWS)
                .await?;
            if deleted != BATCH_ROWS as u64 || began.elapsed() >= ROUND_INTERVAL {
                return Ok(());
            }
        }
    }
}
