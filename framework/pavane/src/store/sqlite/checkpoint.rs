//! Copies the write-ahead log into the main file while turns go on.
//!
//! SQLite's own checkpoint runs inside a commit, and stops the service while it writes and syncs
//! thousands of scattered pages. It is left on only as a fallback.

use std::sync::Arc;
use std::time::Duration;

use sqlx::Executor;

use super::Inner;

/// A checkpoint runs once the log has this many new pages. With so many, a page that changes often
/// is copied once for many commits.
const PAGES: i64 = 4096;
/// SQLite runs its own checkpoint at this many pages.
pub(super) const FALLBACK_PAGES: i64 = 4 * PAGES;
/// The least time between two checks of the log's length.
const PAUSE: Duration = Duration::from_millis(50);

/// Starts a checkpoint in the background if one is due, and none is running.
pub(super) fn after_commit(store: &Arc<Inner>) {
    let Ok(running) = store.checkpointing.clone().try_lock_owned() else {
        return;
    };

    let store = store.clone();
    tokio::spawn(async move {
        if let Err(error) = checkpoint_if_due(&store).await {
            tracing::debug!(%error, "a checkpoint is left to SQLite");
        }
        tokio::time::sleep(PAUSE).await;
        drop(running);
    });
}

async fn checkpoint_if_due(store: &Inner) -> sqlx::Result<()> {
    let mut connection = store.pool.acquire().await?;
    let (_busy, logged, copied): (i64, i64, i64) = sqlx::query_as("PRAGMA wal_checkpoint(NOOP)")
        .fetch_one(&mut *connection)
        .await?;
    if logged - copied < PAGES {
        return Ok(());
    }

    connection.execute("PRAGMA wal_checkpoint(PASSIVE)").await?;

    // The log starts over only once all of it is copied. So the little that was written meanwhile
    // is copied between two turns.
    let _writer = store.writer.lock().await;
    connection.execute("PRAGMA wal_checkpoint(PASSIVE)").await?;
    Ok(())
}
