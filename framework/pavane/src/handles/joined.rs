//! Notices when callers commit the transactions that turns have joined, so that their events go out at once.
//!
//! It polls for those turns' rows. `NOTIFY` would make all such commits on a server go one at a time, and `LISTEN` does
//! not work behind every pooler.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pavane_protocol::{Timestamp, Version};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::shared::Shared;
use crate::store::CachedSession;

/// The pause between polls is a share of the newest row's age, within these bounds.
const LEAST_PAUSE: Duration = Duration::from_millis(1);
const MOST_PAUSE: Duration = Duration::from_millis(25);
/// A transaction that takes longer is left to the polls of the relay and the scheduler. So is one that was rolled back.
const WATCHED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Joined {
    /// When each row was written, and when the first of its records is due.
    rows: Mutex<BTreeMap<Version, (Instant, Option<Timestamp>)>>,
    added: Notify,
}

impl Joined {
    pub fn add(&self, row: Version, earliest_due: Option<Timestamp>) {
        self.rows.lock().insert(row, (Instant::now(), earliest_due));
        self.added.notify_one();
    }

    /// Forgets the rows that are too old, and gives the age of the newest one.
    fn newest_age(&self) -> Option<Duration> {
        let mut rows = self.rows.lock();
        rows.retain(|_, (written, _)| written.elapsed() < WATCHED_FOR);
        rows.values().map(|(written, _)| written.elapsed()).min()
    }
}

pub(crate) async fn watch(shared: Arc<Shared>) {
    let joined = &shared.joined;
    let mut session = CachedSession::default();
    loop {
        let Some(age) = joined.newest_age() else {
            session.idle(joined.added.notified()).await;
            continue;
        };
        sleep((age / 2).clamp(LEAST_PAUSE, MOST_PAUSE)).await;
        let ids = Vec::from_iter(joined.rows.lock().keys().copied());
        let Ok(committed) = async {
            session
                .get(&*shared.database.store)
                .await?
                .session
                .existing_rows(&ids)
                .await
        }
        .await
        else {
            session.release();
            continue;
        };
        if !committed.is_empty() {
            let earliest_due = committed
                .iter()
                .filter_map(|id| joined.rows.lock().remove(id)?.1)
                .min();
            shared.outbox.announce_commit(None, earliest_due).await;
        }
    }
}
