//! Folds batches of events into the tracker's tables. Folding an event again changes nothing.

mod mask;
mod notices;
mod retention;
mod sagas;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pavane::admin::{BatchView, RecordedEvent};
use pavane::protocol::Envelope;
use pavane::{Error, Sql};
use tokio::sync::Notify;

pub use self::notices::notice_in;
pub use self::sagas::merge_stored;
use crate::db::Db;
use crate::tables::runs;
use crate::tables::tallies::TallyChanges;

/// The view through which the tracker's service reads the stream.
pub struct SagaView {
    /// How long a settled saga is kept.
    pub retention: Duration,
    /// Notified after each batch.
    pub changed: Arc<Notify>,
}

impl BatchView for SagaView {
    fn apply<'a>(
        &'a self,
        events: &'a [RecordedEvent],
        sql: Sql<'a>,
    ) -> BoxFuture<'a, pavane::Result<()>> {
        Box::pin(async move {
            let events: Vec<&Envelope> = events.iter().map(|recorded| &*recorded.event).collect();
            fold_batch(&mut Db::Transaction(sql), &events, self.retention).await?;
            self.changed.notify_waiters();
            Ok(())
        })
    }
}

async fn fold_batch(
    db: &mut Db<'_>,
    events: &[&Envelope],
    retention: Duration,
) -> Result<(), Error> {
    runs::lock(db).await?;
    let cutoff = retention::cutoff(db, events, retention).await?;

    let mut tallies = TallyChanges::default();
    sagas::fold(db, events, cutoff, &mut tallies).await?;
    notices::fold(db, events).await?;
    retention::prune(db, cutoff, events.len(), &mut tallies).await?;
    tallies.save(db).await
}
