//! Begins turns, and holds what all the turns of one replica have in common.

use std::collections::BTreeMap;
use std::sync::Arc;

use pavane_protocol::{Name, Timestamp};

use super::Turn;
use super::gate::Gates;
use super::job::JobRunner;
use super::sql::{Pace, ReplayLock, SqlRunner};
use super::state::TurnState;
use crate::definition::ServiceDefinition;
use crate::random::Random;
use crate::record::{LockPlan, Records};
use crate::store::{Store, StoreResult, Tx};

/// Tells a turn what it has to know of the running replica.
pub(crate) trait FactSource: Send + Sync {
    /// Asked when the turn begins.
    fn facts(&self) -> Facts;

    /// Asked after the turn's first load, with the epoch that the load found. It fails unless the
    /// store is verified in that epoch. Asking any sooner could miss a loss of commits.
    fn store_facts(&self, epoch: Option<i64>) -> StoreResult<StoreFacts>;
}

pub(crate) struct Facts {
    /// The time from which each handler takes events, for every handler that the service has had.
    pub first_seen: Arc<BTreeMap<Name, Timestamp>>,
    /// The most bytes that the broker takes in one message.
    pub max_payload: usize,
    pub is_stopping: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct StoreFacts {
    /// It changes whenever the store may have lost commits.
    pub generation: u64,
    /// Events from before this may have been handled and forgotten.
    pub watermark: Timestamp,
    /// The part of the watermark that is known to be stored.
    pub stored_watermark: Timestamp,
    /// Work that was due up to this time may be what has been killing replicas.
    pub last_crash_in_loop: Timestamp,
}

/// Whose transaction a turn runs in.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum TransactionKind {
    /// Its own, for one input.
    #[default]
    Single,
    /// Its own, for several inputs, none of which may hold the others up for long.
    Batch,
    /// A caller's, which commits later if at all.
    Callers,
}

#[derive(Default)]
pub(crate) struct TurnOptions<'t> {
    pub kind: TransactionKind,
    /// The error with which the database has just refused the same turn. The turn's SQL handlers
    /// then fail with it, without running.
    pub blame: Option<String>,
    /// Given if the turn can start over after a conflict.
    pub lock_plan: Option<&'t mut LockPlan>,
}

pub(crate) struct TurnFactory {
    service: Arc<ServiceDefinition>,
    replica: Name,
    store: Arc<dyn Store>,
    random: Arc<Random>,
    gates: Arc<Gates>,
    facts: Box<dyn FactSource>,
    pace: Pace,
    replay_lock: ReplayLock,
}

impl TurnFactory {
    pub fn new(
        service: Arc<ServiceDefinition>,
        replica: Name,
        store: Arc<dyn Store>,
        random: Arc<Random>,
        gates: Arc<Gates>,
        facts: Box<dyn FactSource>,
    ) -> Self {
        Self {
            service,
            replica,
            store,
            random,
            gates,
            facts,
            pace: Pace::default(),
            replay_lock: ReplayLock::default(),
        }
    }

    pub fn begin<'t>(&'t self, tx: Box<dyn Tx + 't>, options: TurnOptions<'t>) -> Turn<'t> {
        let facts = self.facts.facts();
        let mut records = Records::new(tx);
        if self.store.overlaps() {
            records.lock_plan = options.lock_plan;
        }

        let sql = SqlRunner::new(
            &*self.store,
            &self.pace,
            &self.replay_lock,
            options.kind,
            options.blame,
        );
        // Nothing can follow a caller's commit, and nothing new should begin during a shutdown.
        let may_claim = options.kind != TransactionKind::Callers && !facts.is_stopping;
        Turn {
            jobs: JobRunner::new(&self.replica, &self.gates, sql, may_claim),
            state: TurnState::new(&self.service, &self.random, &*self.facts, facts, records),
            kind: options.kind,
        }
    }

    /// How many inputs should share a turn at present, where SQL handlers run side by side.
    pub fn paced_inputs(&self) -> usize {
        self.pace.inputs()
    }
}
