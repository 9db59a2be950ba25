//! The relay's loop. It takes each batch of unsent rows to the journal, and then to the stream.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::Version;
use tokio::time::{Instant, timeout_at};

use super::Announcer;
use crate::Error;
use crate::handles::database::Database;
use crate::handles::handover::Handover;
use crate::handles::supervisor::Supervisor;
use crate::record::{self, Row};
use crate::store::{
    Borrowed, CachedSession, OutboxRow, READ_BYTES, SentMark, Session, StoreError, StoreResult,
};
use crate::tasks::journal::{Journal, SentMarks};
use crate::tasks::publisher::{LOWEST_SEQUENCE, Publisher};

/// How many rows are read from the store at a time.
const BATCH_ROWS: usize = 512;
/// How often the store and the journal are checked unasked. This finds a commit whose wake-up was
/// lost, and a loss in an idle journal.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Outbox rows in order, each as it is stored and as it reads.
type Batch = Vec<(OutboxRow, Row)>;

/// Forwards the outbox of a store that has been verified.
pub(crate) struct Forwarder {
    pub database: Arc<Database>,
    pub handover: Arc<Handover>,
    pub marks: Arc<SentMarks>,
    pub publisher: Arc<Publisher>,
    pub announcer: Announcer,
}

impl Forwarder {
    /// Runs until something fails.
    pub(super) async fn run(
        &self,
        mut journal: Journal,
        supervisor: &Supervisor,
    ) -> Result<(), Error> {
        let mut cached = CachedSession::default();
        let mut checked_at = Instant::now();
        let mut highest_relayed = None;
        loop {
            let batch = self
                .next_batch(&mut cached, &journal, highest_relayed)
                .await?;
            let lowest_in_batch = batch.first().map(|(stored, _)| stored.id);
            if let Some((last, _)) = batch.last() {
                highest_relayed = highest_relayed.max(Some(last.id));
                cached.idle(self.forward(&mut journal, batch)).await?;
            }

            if checked_at.elapsed() >= POLL_INTERVAL || journal.needs_check() {
                cached.idle(journal.check()).await?;
                // Only a whole interval without a failure counts as progress.
                if checked_at.elapsed() >= POLL_INTERVAL {
                    supervisor.note_progress();
                }
                checked_at = Instant::now();
                self.handover.request_store_read();
            }

            if journal.is_taking_snapshot() {
                let session = self.session(&mut cached, journal.epoch()).await?;
                journal.continue_snapshot(session, lowest_in_batch).await?;
            } else {
                let next_commit = timeout_at(checked_at + POLL_INTERVAL, self.handover.changed());
                let _ = cached.idle(next_commit).await;
            }
        }
    }

    /// Takes the rows that this replica's turns have handed over, or else reads the store.
    async fn next_batch(
        &self,
        cached: &mut CachedSession,
        journal: &Journal,
        highest_relayed: Option<Version>,
    ) -> StoreResult<Batch> {
        // A snapshot has to know the lowest row that is unsent, which only the store does.
        let after = if journal.is_taking_snapshot() {
            None
        } else {
            highest_relayed
        };
        if let Some(batch) = self.handover.take(after) {
            return Ok(batch);
        }
        let session = self.session(cached, journal.epoch()).await?;
        self.read_unsent(session).await
    }

    /// It selects what is unsent, and not what lies above a cursor, so that it also finds a row
    /// that commits late.
    async fn read_unsent(&self, session: &mut dyn Session) -> StoreResult<Batch> {
        let already_published = self.marks.unsaved_rows();
        let rows = session.unsent(&already_published, BATCH_ROWS).await?;

        let bytes: usize = rows.iter().map(|row| row.body.len()).sum();
        let may_have_more = rows.len() == BATCH_ROWS || bytes >= READ_BYTES;
        if may_have_more {
            self.handover.request_store_read();
        }

        let mut batch = Vec::with_capacity(rows.len());
        for stored in rows {
            let row = record::unpack(stored.id, &stored.body)?;
            batch.push((stored, row));
        }
        Ok(batch)
    }

    /// A session on the store in this epoch. No connection outlasts a failover or a restore, so
    /// only a new one has to be checked.
    async fn session<'s>(
        &self,
        cached: &'s mut CachedSession,
        epoch: Option<i64>,
    ) -> StoreResult<&'s mut dyn Session> {
        let Borrowed { session, is_new } = cached.get(&*self.database.store).await?;
        if is_new && Some(session.load_unlocked(&[]).await?.epoch) != epoch {
            let problem = "the database has restarted or gone back";
            return Err(StoreError::Unverified(problem.into()));
        }
        Ok(session)
    }

    /// The journal comes first, so that no event is published whose commit can still be lost.
    async fn forward(&self, journal: &mut Journal, batch: Batch) -> Result<(), Error> {
        let (stored, rows): (Vec<OutboxRow>, Vec<Row>) = batch.into_iter().unzip();
        let ids: Vec<Version> = stored.iter().map(|row| row.id).collect();
        let newest = ids.iter().copied().max().unwrap_or_default();
        self.database.store.rewind_detector().note_committed(newest);

        let has_sql = rows.iter().any(|row| !row.redo.is_empty());
        journal.add_rows(stored, has_sql).await?;
        self.announcer.announce(&ids, &rows).await;

        let _publishing = self.marks.begin_publishing().await;
        let events: Vec<_> = rows.iter().flat_map(|row| &row.events).collect();
        let highest_sequence = self.publisher.publish(&events, None).await?;
        journal.note_sent(sent_marks(&ids, &rows, highest_sequence));
        Ok(())
    }
}

/// A row without events gets the lowest mark, so that no loss in the stream has it repaired.
fn sent_marks(ids: &[Version], rows: &[Row], highest_sequence: u64) -> Vec<SentMark> {
    let mut marks = Vec::with_capacity(ids.len());
    for (&id, row) in ids.iter().zip(rows) {
        let sequence = if row.events.is_empty() {
            LOWEST_SEQUENCE
        } else {
            highest_sequence
        };
        marks.push(SentMark { row: id, sequence });
    }
    marks
}
