//! Gets a second opinion on the store's clock: from the broker at a start, and from the other replicas after a jump.

use std::time::Duration;

use pavane_protocol::Timestamp;

use crate::Error;
use crate::bus::Stream;
use crate::shared::Shared;
use crate::store::FAR_AHEAD;
use crate::tasks::election::Roster;

/// Two readings of one clock, by replicas that are both running, are closer than this.
const SAME_TIME: Duration = Duration::from_secs(30);

/// A replica believes its first reading of the store's clock, so it must not start without this.
pub(crate) async fn check_at_start(shared: &Shared) -> Result<(), Error> {
    shared.bus.prepare(&Stream::Events).await?;
    let Some(brokers) = shared.bus.state(&Stream::Events).await?.now else {
        return Ok(());
    };
    let loaded = shared
        .database
        .store
        .session()
        .await?
        .load_unlocked(&[Roster::key()])
        .await?;
    let own = loaded.now;
    // If the service was going by this time when it last ran, then it is the broker's clock that is off.
    let last_beat = loaded.records.first().map(|roster| roster.version.time());
    let has_run_on = last_beat.is_some_and(|last| own.since(last) < FAR_AHEAD);
    if own.since(brokers) > FAR_AHEAD && !has_run_on {
        tracing::warn!(service = %shared.service.name, "the store's clock says {own} and the broker's {brokers}: going by the earlier for now");
        shared.database.store.clock().set_back(own.since(brokers));
    }
    Ok(())
}

/// Replicas that went by different times would miss each other's deadlines and claims. So once one of them believes
/// the store's clock, they all do. `others` are the times of their last beats. Returns the time to go by.
pub(crate) fn follow_others(
    shared: &Shared,
    now: Timestamp,
    mut others: impl Iterator<Item = Timestamp>,
) -> Timestamp {
    let clock = shared.database.store.clock();
    match clock.doubted(now) {
        Some(reading)
            if others.any(|beat| beat.since(reading).max(reading.since(beat)) < SAME_TIME) =>
        {
            clock.believe();
            reading
        }
        _ => now,
    }
}
