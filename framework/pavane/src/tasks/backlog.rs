//! Counts the work that waits, so that callers can be refused when there is too much.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use crate::handles::admission::{Admission, COUNT_PERIOD};
use crate::handles::database::Database;
use crate::record::key::{Key, Tag};
use crate::store::StoreResult;

/// Counting takes at most one part in this many of the time.
const TIME_SHARE: u32 = 50;
const COUNTED_AT_ONCE: u64 = 100_000;

pub(crate) struct BacklogCounter {
    pub database: Arc<Database>,
    pub admission: Arc<Admission>,
    pub max_outbox: u64,
    pub max_open_sagas: u64,
}

impl BacklogCounter {
    pub async fn run(self) {
        loop {
            let began = Instant::now();
            let pause = match self.count().await {
                Ok(()) => COUNT_PERIOD.max(began.elapsed() * TIME_SHARE),
                // If the store fails, so does any new work, and its callers are told that.
                Err(_) => COUNT_PERIOD,
            };
            sleep(pause).await;
        }
    }

    async fn count(&self) -> StoreResult<()> {
        let mut session = self.database.read_session().await?;
        self.admission
            .set_outbox_full(session.has_unsent(self.max_outbox).await?);
        drop(session);

        let has_too_many = self.has_open_sagas(self.max_open_sagas).await?;
        self.admission.set_too_many_sagas(has_too_many);
        Ok(())
    }

    /// Whether at least `count` sagas have been open for long enough to be listed.
    async fn has_open_sagas(&self, mut count: u64) -> StoreResult<bool> {
        let mut from = Key::all(Tag::Open);
        let until = from.prefix_end();
        while count > 0 {
            let page = count.min(COUNTED_AT_ONCE);
            let mut session = self.database.read_session().await?;
            let Some(last) = session.nth_key(&from, &until, page - 1).await? else {
                return Ok(false);
            };
            from = last.successor();
            count -= page;
        }
        Ok(true)
    }
}
