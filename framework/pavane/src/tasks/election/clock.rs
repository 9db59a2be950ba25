//! Gets a second opinion on the store's clock: from the broker at a start, and from the other
//! replicas after a jump.

use std::time::Duration;

use pavane_protocol::Timestamp;

use super::Roster;
use crate::Error;
use crate::bus::{Bus, Stream};
use crate::store::{Clock, FAR_AHEAD, Store};

/// Two readings of one clock, by replicas that are both running, are closer than this.
const SAME_TIME: Duration = Duration::from_secs(30);

/// Goes by the broker's time if the store's clock is far ahead of it.
///
/// A replica believes its first reading of the store's clock, so it must not start without this.
pub(crate) async fn check_at_start(
    service: &str,
    bus: &dyn Bus,
    store: &dyn Store,
) -> Result<(), Error> {
    bus.prepare(&Stream::Events).await?;
    let Some(broker_time) = bus.state(&Stream::Events).await?.now else {
        return Ok(());
    };
    let loaded = store
        .session()
        .await?
        .load_unlocked(&[Roster::key().untyped()])
        .await?;
    let store_time = loaded.now;
    let last_heartbeat = loaded.records.first().map(|roster| roster.version.time());

    if is_store_ahead(store_time, broker_time, last_heartbeat) {
        tracing::warn!(
            service = %service,
            "the store's clock says {store_time} and the broker's {broker_time}: going by the \
             earlier for now"
        );
        store.clock().set_back(store_time.since(broker_time));
    }
    Ok(())
}

fn is_store_ahead(
    store_time: Timestamp,
    broker_time: Timestamp,
    last_heartbeat: Option<Timestamp>,
) -> bool {
    // If the service was going by this time when it last ran, it is the broker's clock that is off.
    let has_run_at_this_time =
        last_heartbeat.is_some_and(|heartbeat| store_time.since(heartbeat) < FAR_AHEAD);
    store_time.since(broker_time) > FAR_AHEAD && !has_run_at_this_time
}

/// Returns the time to go by, given the times of the other replicas' last heartbeats.
///
/// Replicas that went by different times would miss each other's deadlines and claims. So once one
/// of them believes a clock that has jumped, they all do.
pub(super) fn follow_others(
    clock: &Clock,
    now: Timestamp,
    other_heartbeats: impl Iterator<Item = Timestamp>,
) -> Timestamp {
    let Some(reading) = clock.doubted(now) else {
        return now;
    };
    for heartbeat in other_heartbeats {
        let distance = heartbeat.since(reading).max(reading.since(heartbeat));
        if distance < SAME_TIME {
            clock.believe();
            return reading;
        }
    }
    now
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hour(hour: i64) -> Timestamp {
        Timestamp::from_micros(hour * 3_600_000_000)
    }

    #[test]
    fn a_store_clock_far_ahead_of_the_broker_is_not_believed() {
        assert!(is_store_ahead(hour(30), hour(10), None));
        assert!(is_store_ahead(hour(30), hour(10), Some(hour(10))));
        assert!(!is_store_ahead(hour(10), hour(30), None));
    }

    #[test]
    fn a_store_clock_that_the_service_has_been_going_by_is_believed() {
        assert!(!is_store_ahead(hour(30), hour(10), Some(hour(30))));
    }
}
