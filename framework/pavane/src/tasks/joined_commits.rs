//! Notices when callers commit the transactions that turns have joined, so that the events go out
//! at once.
//!
//! It polls for those turns' outbox rows. PostgreSQL's `NOTIFY` would make all such commits on a
//! server go one at a time, and `LISTEN` does not work behind every pooler.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Version;
use tokio::time::sleep;

use crate::handles::joined::JoinedTurns;
use crate::handles::outbox::Outbox;
use crate::store::{CachedSession, Store, StoreResult};

/// The pause between polls is half the age of the newest turn, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(25);

pub(crate) struct JoinedCommits {
    pub store: Arc<dyn Store>,
    pub joined: Arc<JoinedTurns>,
    pub outbox: Arc<Outbox>,
}

impl JoinedCommits {
    pub async fn run(self) {
        let mut session = CachedSession::default();
        loop {
            let Some(age) = self.joined.newest_age() else {
                session.idle(self.joined.until_added()).await;
                continue;
            };
            sleep((age / 2).clamp(MIN_PAUSE, MAX_PAUSE)).await;

            match self.committed_rows(&mut session).await {
                Ok(rows) if rows.is_empty() => {}
                Ok(rows) => {
                    let earliest_due = self.joined.remove(&rows);
                    self.outbox.announce_commit(None, earliest_due).await;
                }
                Err(_) => session.release(),
            }
        }
    }

    async fn committed_rows(&self, session: &mut CachedSession) -> StoreResult<Vec<Version>> {
        let rows = self.joined.rows();
        let session = session.get(&*self.store).await?.session;
        session.existing_rows(&rows).await
    }
}
