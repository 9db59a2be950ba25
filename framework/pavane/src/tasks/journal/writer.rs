//! Appends to the journal, checks that it is as it was left, and keeps it within its size limit.

use std::sync::Arc;
use std::time::Duration;

use pavane_protocol::{Timestamp, Version};

use super::frame::{self, Entry};
use super::identity::SnapshotStart;
use super::marks::Position;
use super::snapshot::{Snapshot, Step};
use super::{Identity, SentMarks};
use crate::bus::{Bus, Stream, StreamState};
use crate::definition::ServiceDefinition;
use crate::handles::membership::Membership;
use crate::record::key::Key;
use crate::store::{OutboxRow, SentMark, Session};
use crate::{Error, ErrorKind};

/// A journal with a size limit takes a snapshot once it is this full, so that the rows before the
/// snapshot can be dropped.
const SNAPSHOT_FULLNESS: f64 = 0.5;
/// Those rows let a store that is a little behind catch up row by row, so they stay until the
/// journal is this full.
const TRIM_FULLNESS: f64 = 0.75;
/// How many times a journal is checked while it takes in as much as its size limit.
const CHECKS_PER_FILLING: u64 = 16;
/// How long after a snapshot has met a damaged record the next one is tried.
const SNAPSHOT_RETRY: Duration = Duration::from_secs(3600);

/// The writing end of the journal. After an error it is of no more use, and has to be opened again.
pub(crate) struct Journal {
    service: Arc<ServiceDefinition>,
    bus: Arc<dyn Bus>,
    membership: Arc<Membership>,
    marks: Arc<SentMarks>,
    identity: Identity,
    /// The store's epoch in which it was compared with the journal.
    epoch: Option<i64>,
    /// The sent marks that go into the journal with the next rows.
    marks_to_append: Vec<SentMark>,
    /// The snapshot that is being taken.
    snapshot: Option<Snapshot>,
    /// Whether any row has been added since the last snapshot began.
    has_grown: bool,
    no_snapshot_before: Timestamp,
    /// How much more may be appended before the journal's size has to be checked.
    bytes_until_check: u64,
}

impl Journal {
    pub(super) fn new(
        service: Arc<ServiceDefinition>,
        bus: Arc<dyn Bus>,
        membership: Arc<Membership>,
        marks: Arc<SentMarks>,
        position: Position,
        now: Timestamp,
    ) -> Self {
        Self {
            service,
            bus,
            membership,
            marks,
            identity: position.identity,
            epoch: position.epoch,
            marks_to_append: Vec::new(),
            snapshot: None,
            has_grown: true,
            no_snapshot_before: now,
            bytes_until_check: 0,
        }
    }

    /// The store's epoch in which it was found to match the journal.
    pub fn epoch(&self) -> Option<i64> {
        self.epoch
    }

    /// Appends outbox rows. `has_sql` says whether any of them changed the user's own tables.
    pub async fn add_rows(&mut self, rows: Vec<OutboxRow>, has_sql: bool) -> Result<(), Error> {
        self.has_grown = true;
        self.identity.has_sql |= has_sql;
        for row in &rows {
            self.identity.last_row = self.identity.last_row.max(row.id);
        }

        let sent = std::mem::take(&mut self.marks_to_append);
        let entry = if self.identity.is_whole {
            Entry::Rows { sent, rows }
        } else {
            Entry::Ids(rows.iter().map(|row| row.id).collect())
        };
        self.append(&entry).await
    }

    /// Takes note that rows have been published. The journal and the store both hear of it later.
    pub fn note_sent(&mut self, marks: Vec<SentMark>) {
        self.marks_to_append.extend(&marks);
        self.marks.add(marks, self.position());
    }

    /// Appends an empty entry. After that, neither a store that has been replaced nor an append
    /// that is still on its way can add to the journal.
    pub(super) async fn fence(&mut self) -> Result<(), Error> {
        self.append(&Entry::Ids(Vec::new())).await?;
        self.save_position().await
    }

    async fn append(&mut self, entry: &Entry) -> Result<(), Error> {
        for frame in frame::split(&self.identity, entry, self.bus.max_payload()) {
            self.bytes_until_check = self.bytes_until_check.saturating_sub(frame.len() as u64);
            self.identity.sequence = self.bus.append(self.identity.sequence, frame).await?;
            self.identity.count += 1;
        }
        Ok(())
    }

    fn position(&self) -> Position {
        Position {
            identity: self.identity.clone(),
            epoch: self.epoch,
        }
    }

    pub(super) async fn save_position(&self) -> Result<(), Error> {
        self.marks.save_position(self.position()).await
    }

    /// Whether so much has been appended that [`Self::check`] should not wait.
    pub fn needs_check(&self) -> bool {
        self.bytes_until_check == 0
    }

    /// Fails if the journal is not as it was left. Otherwise it trims the journal and begins a
    /// snapshot, if either is due.
    pub async fn check(&mut self) -> Result<(), Error> {
        let state = self.bus.state(&Stream::Journal).await?;
        let snapshot = self.identity.snapshot;
        let has_lost_snapshot = snapshot.is_some_and(|snapshot| !snapshot.is_intact(&state));
        if state.last != self.identity.sequence || has_lost_snapshot {
            let problem = "the journal is not as it was left";
            return Err(Error::new(ErrorKind::BrokerUnavailable, problem));
        }

        let is_snapshot_due = self.is_snapshot_due(&state);
        self.make_room(&state).await?;
        if is_snapshot_due {
            self.begin_snapshot().await?;
        }
        Ok(())
    }

    fn is_snapshot_due(&self, state: &StreamState) -> bool {
        let now = self.membership.store_time();
        if self.is_taking_snapshot() || !self.has_grown || now < self.no_snapshot_before {
            return false;
        }
        let retention = self.service.config.outbox_retention;
        let last = self.identity.snapshot;
        let is_old = last.is_some_and(|last| now.since(last.time) >= retention);
        let needs_room = state.fullness >= SNAPSHOT_FULLNESS && self.trim_point(state).is_none();
        is_old || needs_room
    }

    /// The start of the newest finished snapshot, if the journal holds anything before it.
    fn trim_point(&self, state: &StreamState) -> Option<u64> {
        let start = self.identity.snapshot?.sequence;
        if start > state.first {
            Some(start)
        } else {
            None
        }
    }

    /// If the journal is nearly full, drops all that a rebuild can do without.
    pub(super) async fn make_room(&mut self, state: &StreamState) -> Result<(), Error> {
        self.bytes_until_check = match state.max_bytes {
            Some(limit) => limit.div_ceil(CHECKS_PER_FILLING),
            None => u64::MAX,
        };
        if state.fullness >= TRIM_FULLNESS
            && let Some(start) = self.trim_point(state)
        {
            self.bus.trim(start).await?;
        }
        Ok(())
    }

    pub fn is_taking_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    pub(super) async fn begin_snapshot(&mut self) -> Result<(), Error> {
        self.append(&Entry::Begin).await?;
        // A store that is not outdated must never meet a snapshot that began after its position.
        self.save_position().await?;

        let start = SnapshotStart {
            sequence: self.identity.sequence,
            time: self.membership.store_time(),
        };
        self.snapshot = Some(if self.identity.is_whole {
            Snapshot::of_all_records(start)
        } else {
            Snapshot::without_records(start)
        });
        self.has_grown = false;
        Ok(())
    }

    /// Takes one step of the snapshot under way. `lowest_relayed` is the first row of the batch
    /// that has just been relayed, if there was one.
    pub async fn continue_snapshot(
        &mut self,
        session: &mut dyn Session,
        lowest_relayed: Option<Version>,
    ) -> Result<(), Error> {
        let Some(mut snapshot) = self.snapshot.take() else {
            return Ok(());
        };
        match snapshot.step(session, lowest_relayed).await? {
            Step::Wait => {}
            Step::Append(page) => {
                // The snapshot before this one may hold the only good copy, so it has to stay.
                if self.identity.snapshot.is_some()
                    && let Some(key) = page.first_damaged()
                {
                    self.put_snapshot_off(snapshot.start, key);
                    return Ok(());
                }
                self.append(&page.into_entry()).await?;
            }
            Step::Finish => return self.finish_snapshot(snapshot.start).await,
        }
        self.snapshot = Some(snapshot);
        Ok(())
    }

    fn put_snapshot_off(&mut self, start: SnapshotStart, damaged: &Key) {
        tracing::error!(
            service = %self.service.name,
            key = ?damaged,
            "a record is damaged, so the journal keeps its old snapshot and goes on growing"
        );
        let pause = SNAPSHOT_RETRY.min(self.service.config.outbox_retention);
        self.no_snapshot_before = start.time + pause;
    }

    async fn finish_snapshot(&mut self, start: SnapshotStart) -> Result<(), Error> {
        let end = Entry::End {
            is_whole: self.identity.is_whole,
            has_sql: self.identity.has_sql,
        };
        self.append(&end).await?;

        // The previous snapshot and what follows it stay, so that a backup from that time can
        // catch up row by row.
        let oldest_kept = self.identity.snapshot.unwrap_or(start);
        // The snapshot is recorded first, so that a trim which fails does not have it taken again.
        self.identity.snapshot = Some(start);
        self.save_position().await?;
        self.bus.trim(oldest_kept.sequence).await
    }
}
