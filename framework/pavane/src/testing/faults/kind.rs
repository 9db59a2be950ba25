//! The kinds of fault that a seed may draw.

use crate::testing::environment::Environment;

/// A kind of fault. Crashes, freezes, delays, lost answers and skewed clocks come on top of these
/// in any run.
///
/// The names of the variants appear in [`Report::hazards`](crate::testing::Report::hazards).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// The broker loses the tails of its streams, or everything.
    BrokerLoss,
    /// The event stream is purged.
    Purge,
    /// An event is damaged on the broker's disk.
    Damage,
    /// The event stream is full for a while, and takes only an event here and there.
    FullStream,
    /// A store is lost, and rebuilt from its journal.
    StoreLoss,
    /// A service is stopped, and an old backup of its store is put back.
    Backup,
    /// A store goes back under its running replicas, and gets a new epoch.
    Failover,
    /// A store goes back under its running replicas, and keeps its epoch.
    Rewind,
    /// The transactions of each store in memory run side by side, as on PostgreSQL.
    Overlap,
    /// A reader may land on a copy of a stream that is behind.
    Followers,
    /// An empty or copied store starts under the name of a running service.
    Strays,
    /// Replicas cannot reach one of their servers, or their connections to it go silent.
    Outages,
    /// A leader cannot reach one of its servers for two minutes, while the other replicas can.
    Partition,
    /// A store's clock is days ahead for a moment.
    ClockAhead,
    /// Replicas are drained and started again, one after another.
    Restarts,
    /// Operators give commands that should change nothing, and callers ask for status and cancel
    /// unknown ids.
    Meddling,
    /// After the scenario, time passes until everything is forgotten, and old events and cancels
    /// then come again.
    Weeks,
    /// After the scenario, a store is lost, rebuilt and compared with the lost one.
    Rebuild,
}

use FaultKind::*;

pub(super) const BROKER_LOSSES: &[FaultKind] = &[BrokerLoss, Purge, Damage];
pub(super) const STORE_LOSSES: &[FaultKind] = &[StoreLoss, Backup, Failover, Rewind];

/// A run has each of these with a probability of one in four.
const OCCASIONAL: &[FaultKind] = &[
    Followers, Strays, Outages, ClockAhead, Restarts, Meddling, Weeks, Rebuild, FullStream,
];

impl FaultKind {
    /// Chooses the kinds of fault for one run.
    pub(in crate::testing) fn draw(environment: &Environment) -> Vec<Self> {
        // Nothing is promised if a store and the broker lose the same data, so in one run only one
        // of them loses any.
        let losses = match environment.below(5) {
            0 | 1 => BROKER_LOSSES,
            2 | 3 => STORE_LOSSES,
            _ => &[],
        };

        let mut kinds = Vec::new();
        let mut add_each_one_in = |count, candidates: &[Self]| {
            for &kind in candidates {
                if environment.one_in(count) {
                    kinds.push(kind);
                }
            }
        };
        add_each_one_in(2, losses);
        add_each_one_in(2, &[Overlap]);
        add_each_one_in(4, OCCASIONAL);
        add_each_one_in(8, &[Partition]);

        // Once the journal is lost, nothing tells a stray store from a service's first one.
        if kinds.contains(&BrokerLoss) {
            kinds.retain(|&kind| kind != Strays);
        }
        kinds
    }

    /// Whether it replaces or copies a store's data, or sets a store's clock. Neither is done to a
    /// real database.
    pub(in crate::testing) fn needs_store_in_memory(self) -> bool {
        STORE_LOSSES.contains(&self) || matches!(self, Strays | ClockAhead | Rebuild)
    }
}
