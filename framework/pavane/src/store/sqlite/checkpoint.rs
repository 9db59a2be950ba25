//! Copies the write-ahead log into the main file beside the turns.
//!
//! SQLite's own checkpoint runs inside a commit, and stops the service while it writes and syncs thousands of scattered
//! pages. That one is left as a fallback.

use std::sync::Arc;
use std::time::Duration;

use sqlx::Executor;

use super::Inner;

/// With this many, a hot page is copied once for many commits.
const PAGES: i64 = 4096;
pub(super) const FALLBACK_PAGES: i64 = 4 * PAGES;
/// Between looks at the log's length.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) fn after_commit(store: &Arc<Inner>) {
    if let Ok(running) = store.checkpointing.clone().try_lock_owned() {
        let store = store.clone();
        tokio::spawn(async move {
            if let Err(error) = checkpoint(&store).await {
                tracing::debug!(%error, "a checkpoint is left to SQLite");
            }
            tokio::time::sleep(PAUSE).await;
            drop(running);
        });
    }
}

async fn checkpoint(store: &Inner) -> sqlx::Result<()> {
    let mut connection = store.pool.acquire().await?;
    let (_, logged, copied): (i64, i64, i64) = sqlx::query_as("PRAGMA wal_checkpoint(NOOP)")
        .fetch_one(&mut *connection)
        .await?;
    if logged - copied >= PAGES {
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").await?;
        // The log starts over only once all of it is copied, so the little that came meanwhile is copied between turns.
        let _writer = store.writer.lock().await;
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").await?;
    }
    Ok(())
}
