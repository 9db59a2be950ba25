//! What has to follow from a turn, once it is committed.

use std::time::Duration;

use pavane_protocol::Version;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::command::Reply;
use super::gate::{Permit, QueuedJob};
use crate::handler::method::Prepared;
use crate::metrics::Measure;
use crate::record::{ClaimToken, WorkKey, Written};
use crate::{Context, Error};

/// If the replica dies before it has acted on this, nothing is lost: claims lapse, queued jobs fall
/// due, and the relay finds the outbox row.
#[derive(Default)]
pub(crate) struct AfterCommit {
    /// One for each input.
    pub replies: Vec<Result<Reply, Error>>,
    pub written: Written,
    /// The jobs that this replica has claimed, and now has to run.
    pub claimed: Vec<ClaimedJob>,
    /// The jobs that wait for room under their handlers' limits.
    pub queued: Vec<QueuedJob>,
    /// How many of the turn's events belong to sagas that are past their deadline.
    pub expired_events: usize,
    pub measures: Vec<Measure>,
    /// The store's generation at the turn's first load, if it loaded anything.
    pub(super) generation: Option<u64>,
    /// Keeps other turns from running `replayable` handlers until this one has committed.
    pub(super) _replay_guard: Option<OwnedMutexGuard<()>>,
}

/// What the outcome of a turn rests on. The outcome is durable once that is in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Commit {
    /// The turn wrote this outbox row, which is journalled after every row that it depends on.
    Wrote(Version),
    /// The turn changed nothing, so it rests on the commits that it read in this generation.
    Read { generation: u64 },
    /// The turn's inputs concerned no record.
    Nothing,
}

impl AfterCommit {
    pub fn commit(&self) -> Commit {
        if let Some(row) = self.written.row_id() {
            return Commit::Wrote(row);
        }
        match self.generation {
            Some(generation) => Commit::Read { generation },
            None => Commit::Nothing,
        }
    }
}

pub(crate) struct ClaimedJob {
    pub key: WorkKey,
    pub token: ClaimToken,
    /// No later than the end of the claim by the store's clock.
    pub expires: Instant,
    /// A job without a call is to run in a turn of its own.
    pub call: Option<OutsideCall>,
}

/// A handler that is ready to run outside any transaction.
pub(crate) struct OutsideCall {
    pub prepared: Prepared,
    pub context: Context,
    pub timeout: Duration,
    pub permit: Permit,
}
