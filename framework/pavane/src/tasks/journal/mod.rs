//! The journal: a copy of the log in a stream of the service's own, from which a lost store is rebuilt.
//!
//! Each append names the sequence that it expects to follow, so the writer learns at once if the journal has lost
//! something, or if someone else has written to it.

mod compare;
pub mod frame;
mod identity;
mod marks;
pub mod place;
mod progress;
mod republish;
mod restore;
mod succession;
mod survey;

use std::time::Duration;

use pavane_protocol::{Timestamp, Version};

pub(crate) use self::compare::open;
use self::frame::Entry;
pub(crate) use self::identity::Identity;
use self::marks::Position;
pub(crate) use self::marks::SentMarks;
use crate::ErrorKind;
use crate::bus::{Stream, StreamState};
use crate::record::key::{Key, Tag};
use crate::record::{SagaRecord, Work};
use crate::shared::Shared;
use crate::store::{OutboxRow, Record, SentMark, Session, StoreError};
use crate::{Error, model::value, record, record::format};

/// Reads bytes as each thing that a journal holds. Whatever they are, it must not panic or allocate without bound.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub fn read_journal_bytes(bytes: &[u8]) {
    if let Ok(Some(frame)) = frame::Frame::read(bytes) {
        let _ = frame::Assembler::default().take(1, frame, &mut Default::default());
    }
    let _ = (
        record::unpack::<record::Row>("", bytes),
        record::decode::<record::Row>("", bytes),
    );
    let _ = (
        record::decode::<record::Work>("", bytes),
        record::decode::<record::SagaRecord>("", bytes),
    );
}

const SNAPSHOT_RECORDS: usize = 2048;
/// How long after a snapshot has met a damaged record the next one is tried.
const SNAPSHOT_RETRY: Duration = Duration::from_secs(3600);
/// A journal with a size limit takes a snapshot once it is this full, so that the rows before that can go.
const SNAPSHOT_FULLNESS: f64 = 0.5;
/// Those rows let a store that is a little behind catch up row by row, so they stay until the journal is this full.
const TRIM_FULLNESS: f64 = 0.75;
/// How many times it is checked while it takes in as much as its limit.
const CHECKS_PER_FILLING: u64 = 16;

fn is_damaged(stored: &Record) -> bool {
    let error = match stored.key.tag() {
        Some(Tag::Entity) => return value::entity::is_damaged(&stored.value),
        Some(Tag::Owner) => record::decode::<SagaRecord>("", &stored.value).err(),
        Some(Tag::Step | Tag::Timer) => record::decode::<Work>("", &stored.value).err(),
        _ => None,
    };
    matches!(error, Some(StoreError::Damaged(_)))
}

pub(crate) struct Journal {
    pub identity: Identity,
    pub epoch: Option<i64>,
    /// Marks to go with the next rows.
    sent: Vec<SentMark>,
    snapshot: Option<Snapshot>,
    /// Whether anything was added since the last snapshot.
    has_grown: bool,
    no_snapshot_before: Timestamp,
    /// How much more may be appended before its room has to be checked.
    bytes_to_check: u64,
}

/// A snapshot is read while turns go on. It counts only once every row that it may reflect is journalled too.
struct Snapshot {
    began: (u64, Timestamp),
    stage: Stage,
}

enum Stage {
    Scanning(Key),
    /// Waits for the rows up to this one.
    Closing(Option<Version>),
}

impl Journal {
    async fn append(&mut self, shared: &Shared, entry: &Entry) -> Result<(), Error> {
        let identity = &mut self.identity;
        for frame in frame::split(identity, entry, shared.bus.max_payload()) {
            self.bytes_to_check = self.bytes_to_check.saturating_sub(frame.len() as u64);
            identity.sequence = shared.bus.append(identity.sequence, frame).await?;
            identity.count += 1;
        }
        Ok(())
    }

    pub async fn add_rows(
        &mut self,
        shared: &Shared,
        rows: Vec<OutboxRow>,
        has_sql: bool,
    ) -> Result<(), Error> {
        self.identity.has_sql |= has_sql;
        self.has_grown = true;
        self.identity.last_row = rows
            .iter()
            .map(|row| row.id)
            .fold(self.identity.last_row, Version::max);
        let sent = std::mem::take(&mut self.sent);
        let entry = if self.identity.is_whole {
            Entry::Rows { sent, rows }
        } else {
            Entry::Ids(rows.iter().map(|row| row.id).collect())
        };
        self.append(shared, &entry).await
    }

    pub fn position(&self) -> Position {
        Position {
            identity: self.identity.clone(),
            epoch: self.epoch,
        }
    }

    pub fn is_snapshotting(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Whether so much has been added that [`Self::check`] should not wait.
    pub fn is_filling(&self) -> bool {
        self.bytes_to_check == 0
    }

    pub fn note_sent(&mut self, marks: &[SentMark]) {
        self.sent.extend(marks);
    }

    /// Fails if the journal is not as it was left. Otherwise it starts a snapshot, when one is due.
    pub async fn check(&mut self, shared: &Shared) -> Result<(), Error> {
        let state = shared.bus.state(&Stream::Journal).await?;
        let lost_snapshot = self
            .identity
            .snapshot
            .is_some_and(|(start, _)| start < state.first || state.holes() > 0);
        if state.last != self.identity.sequence || lost_snapshot {
            return Err(Error::new(
                ErrorKind::BrokerUnavailable,
                "the journal is not as it was left",
            ));
        }
        let now = shared.membership.store_time();
        let is_old = self
            .identity
            .snapshot
            .is_some_and(|(_, at)| now.since(at) >= shared.service.config.outbox_retention);
        let needs_room = state.fullness >= SNAPSHOT_FULLNESS && self.spare_below(&state).is_none();
        self.make_room(shared, &state).await?;
        if (is_old || needs_room)
            && self.has_grown
            && now >= self.no_snapshot_before
            && self.snapshot.is_none()
        {
            self.begin_snapshot(shared).await?;
        }
        Ok(())
    }

    /// The start of the newest whole snapshot, if the journal holds anything before it.
    fn spare_below(&self, state: &StreamState) -> Option<u64> {
        self.identity
            .snapshot
            .map(|(start, _)| start)
            .filter(|&start| start > state.first)
    }

    /// If the journal is nearly full, drops all that a rebuild can do without.
    async fn make_room(&mut self, shared: &Shared, state: &StreamState) -> Result<(), Error> {
        self.bytes_to_check = state
            .max_bytes
            .map_or(u64::MAX, |limit| limit.div_ceil(CHECKS_PER_FILLING));
        match self.spare_below(state) {
            Some(start) if state.fullness >= TRIM_FULLNESS => shared.bus.trim(start).await,
            _ => Ok(()),
        }
    }

    async fn begin_snapshot(&mut self, shared: &Shared) -> Result<(), Error> {
        self.append(shared, &Entry::Begin).await?;
        // A store that is not outdated must never meet a snapshot that began after its own position.
        shared.sent_marks.save_position(self.position()).await?;
        let began = (self.identity.sequence, shared.membership.store_time());
        let stage = if self.identity.is_whole {
            Stage::Scanning(Key::default())
        } else {
            Stage::Closing(None)
        };
        (self.snapshot, self.has_grown) = (Some(Snapshot { began, stage }), false);
        Ok(())
    }

    /// Takes one step of the snapshot under way. `lowest` is the first row of the batch that was just relayed.
    pub async fn continue_snapshot(
        &mut self,
        shared: &Shared,
        session: &mut dyn Session,
        lowest: Option<Version>,
    ) -> Result<(), Error> {
        let Some(Snapshot { began, stage }) = self.snapshot.take() else {
            return Ok(());
        };
        let stage = match stage {
            Stage::Scanning(from) => {
                let mut records = session
                    .scan(&from, &Key::default().prefix_end(), SNAPSHOT_RECORDS)
                    .await?;
                let stage = match records.last() {
                    Some(last) => Stage::Scanning(last.key.successor()),
                    None => {
                        Stage::Closing(session.unsent_range().await?.map(|unsent| *unsent.end()))
                    }
                };
                records.retain(|record| record.key.is_journalled());
                // The snapshot before this one may hold the only good copy, so it has to stay.
                if let Some(damaged) = records.iter().find(|record| is_damaged(record))
                    && self.identity.snapshot.is_some()
                {
                    tracing::error!(service = %shared.service.name, key = ?damaged.key, "a record is damaged, so the journal keeps its old snapshot and goes on growing");
                    self.no_snapshot_before =
                        began.1 + SNAPSHOT_RETRY.min(shared.service.config.outbox_retention);
                    return Ok(());
                }
                if !records.is_empty() {
                    self.append(
                        shared,
                        &Entry::Records(record::pack(&format::Snapshot(records))),
                    )
                    .await?;
                }
                stage
            }
            Stage::Closing(Some(last)) if lowest.is_some_and(|lowest| lowest <= last) => {
                Stage::Closing(Some(last))
            }
            Stage::Closing(_) => {
                let Identity {
                    is_whole, has_sql, ..
                } = self.identity;
                self.append(shared, &Entry::End { is_whole, has_sql })
                    .await?;
                // The stretch since the snapshot before stays, so that a backup from then can catch up row by row.
                let (keep_from, _) = self.identity.snapshot.unwrap_or(began);
                // The snapshot is recorded first, so that a trim which fails does not have it taken again.
                self.identity.snapshot = Some(began);
                shared.sent_marks.save_position(self.position()).await?;
                return shared.bus.trim(keep_from).await;
            }
        };
        self.snapshot = Some(Snapshot { began, stage });
        Ok(())
    }
}
