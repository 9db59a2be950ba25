//! Tells from a stream's state what it has lost since the last round.

use std::time::Duration;

use pavane_protocol::Timestamp;

use super::position::{Audit, Checkpoint};
use super::repair::Loss;
use super::{damage, notices};
use crate::Error;
use crate::ErrorKind;
use crate::bus::{Stream, StreamState};
use crate::shared::Shared;

/// A purge of messages that were this close to expiring is taken for expiry, which saves a scan of the stream.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

/// Where the stream may have lost its tail.
#[derive(Clone, Copy)]
pub(super) struct Tail {
    /// Up to this sequence it has not.
    pub whole_to: u64,
    /// See [`Loss::is_certain`].
    pub is_certain: bool,
}

/// Finds which part of the stream has to be compared with the outbox, and has the rows that were sent there marked.
pub(super) async fn find(
    shared: &Shared,
    audit: &Audit,
    state: &StreamState,
    tail: Option<Tail>,
    now: Timestamp,
) -> Result<Option<Loss>, Error> {
    let unreadable = damage::asked_for(shared, audit.newest().sequence, state.last).await?;
    let mut removed = Vec::from_iter(unreadable.iter().map(|sequences| *sequences.start()));
    if has_lost_head(audit, state, shared.service.config.outbox_retention, now) {
        removed.push(1);
    } else if state.holes() > audit.holes {
        removed.push(shared.bus.first_hole(state).await?);
    }
    let removed_after = removed
        .into_iter()
        .min()
        .map(|sequence| sequence.saturating_sub(1));
    let Some(mut after) = tail
        .map(|tail| tail.whole_to)
        .into_iter()
        .chain(removed_after)
        .min()
    else {
        return Ok(None);
    };
    if state.evicts {
        // Putting back what was evicted would only push out newer events.
        after = after.max(state.first.saturating_sub(1));
    }
    if removed_after.is_some() {
        // The server remembers a removed message's id. If the relay sends that row again, it is told that the event
        // is stored, so such rows must be marked before the search begins.
        shared.durability.until_all_published().await;
    }
    shared.sent_marks.save_all().await?;
    let is_certain = removed_after.is_some() || tail.is_some_and(|tail| tail.is_certain);
    Ok(Some(Loss {
        after,
        unreadable,
        is_certain,
    }))
}

/// Whether the stream's oldest messages may have gone for another reason than its own limits, as by a purge.
fn has_lost_head(
    audit: &Audit,
    state: &StreamState,
    outbox_retention: Duration,
    now: Timestamp,
) -> bool {
    if state.first <= audit.first.max(1) || state.evicts {
        return false;
    }
    if state.messages == 0 {
        return true;
    }
    // All that went is older than the first message that is left.
    let least_age = state.now.unwrap_or(now).since(state.first_time);
    let has_expired = state
        .max_age
        .is_some_and(|max_age| least_age + EXPIRY_MARGIN.min(max_age / 4) >= max_age);
    !has_expired && least_age < outbox_retention
}

/// Whether the message that a checkpoint names is still the one at its sequence, or has only expired.
async fn stands(
    shared: &Shared,
    checkpoint: &Checkpoint,
    state: &StreamState,
) -> Result<bool, Error> {
    Ok(match checkpoint.sequence {
        0 => true,
        sequence if sequence > state.last => false,
        sequence if sequence < state.first => {
            state.messages == 0 || checkpoint.time <= state.first_time
        }
        sequence => shared
            .bus
            .get(&Stream::Events, sequence)
            .await?
            .is_some_and(|stored| stored.time == checkpoint.time),
    })
}

/// Drops the checkpoints that no longer hold. If the service had fallen so far behind that the others cannot put back
/// all that it missed, it parks a notice.
pub(super) async fn drop_fallen_checkpoints(
    shared: &Shared,
    audit: &mut Audit,
    state: &StreamState,
    now: Timestamp,
) -> Result<(), Error> {
    let Some(caught_up_at) = audit.caught_up_at() else {
        return Ok(());
    };
    let mut has_fallen = false;
    while !stands(shared, &audit.newest(), state).await? {
        audit.checkpoints.pop();
        has_fallen = true;
    }
    let lost_by = if state.created > caught_up_at {
        state.created
    } else if has_fallen {
        now
    } else {
        return Ok(());
    };
    let retention = shared.service.config.outbox_retention;
    if lost_by.since(caught_up_at) > retention {
        notices::beyond_repair(shared, caught_up_at, lost_by - retention, now).await?;
    }
    Ok(())
}

/// What a round has read proves nothing unless the stream is still the one that `state` describes.
pub(super) async fn check_unchanged(
    shared: &Shared,
    audit: &Audit,
    checkpoint: &Checkpoint,
    state: &StreamState,
) -> Result<(), Error> {
    let is_unchanged = match &state.epoch {
        Some(_) => shared.bus.state(&Stream::Events).await?.epoch == state.epoch,
        // A new hole may lie just where a checkpoint does.
        None if state.holes() > audit.holes => true,
        None => {
            stands(shared, checkpoint, state).await?
                && stands(shared, &audit.newest(), state).await?
        }
    };
    if is_unchanged {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::BrokerUnavailable,
            "the stream changed during an audit",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Whether it counts as a loss that the stream now starts at a message of this age.
    fn is_loss(first_age: Duration, max_age: Option<Duration>, evicts: bool) -> bool {
        let now = Timestamp::default() + 1000 * HOUR;
        let first_time = now - first_age;
        let state = StreamState {
            first: 9,
            first_time,
            last: 9,
            messages: 1,
            max_age,
            evicts,
            ..Default::default()
        };
        has_lost_head(
            &Audit {
                first: 5,
                ..Audit::default()
            },
            &state,
            24 * HOUR,
            now,
        )
    }

    #[test]
    fn a_head_that_goes_before_it_expires_is_lost() {
        assert!(is_loss(HOUR, Some(168 * HOUR), false));
        assert!(is_loss(HOUR, None, false));
    }

    #[test]
    fn expiry_is_no_loss_even_if_the_stream_keeps_events_no_longer_than_the_outbox() {
        assert!(!is_loss(167 * HOUR, Some(168 * HOUR), false));
        assert!(!is_loss(
            24 * HOUR - Duration::from_secs(1),
            Some(24 * HOUR),
            false
        ));
    }

    #[test]
    fn eviction_is_no_loss() {
        assert!(!is_loss(HOUR, Some(168 * HOUR), true));
    }
}
