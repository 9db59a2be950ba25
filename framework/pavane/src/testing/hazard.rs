//! The kinds of fault that a seed may draw.

use super::world::World;

/// A kind of fault. Crashes, freezes, delays, lost answers and skewed clocks come on top of these in any run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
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
    /// The stores' transactions run side by side.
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
    /// Operators give orders that should change nothing, and callers ask for status and cancel unknown ids.
    Meddling,
    /// After the scenario, time passes until everything is forgotten, and old events and cancels then come again.
    Weeks,
    /// After the scenario, a store is lost, rebuilt and compared with the lost one.
    Rebuild,
}

impl Hazard {
    pub(super) fn draw(world: &World) -> Vec<Self> {
        use Hazard::*;
        // Nothing is promised if a store and the broker lose the same data, so a run has at most one of the two.
        let losses: &[Self] = match world.below(5) {
            0 | 1 => &[BrokerLoss, Purge, Damage],
            2 | 3 => &[StoreLoss, Backup, Failover, Rewind],
            _ => &[],
        };
        let mut hazards = Vec::from_iter(losses.iter().copied().filter(|_| world.one_in(2)));
        hazards.extend([Overlap].into_iter().filter(|_| world.one_in(2)));
        let others = [
            Followers, Strays, Outages, ClockAhead, Restarts, Meddling, Weeks, Rebuild, FullStream,
        ];
        hazards.extend(others.into_iter().filter(|_| world.one_in(4)));
        hazards.extend([Partition].into_iter().filter(|_| world.one_in(8)));
        // Without a journal, nothing tells a stray store from a service's first.
        if hazards.contains(&BrokerLoss) {
            hazards.retain(|&hazard| hazard != Strays);
        }
        hazards
    }
}
