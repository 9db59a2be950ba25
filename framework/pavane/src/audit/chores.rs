//! What the auditor does between rounds.

use std::time::Duration;

use pavane_protocol::{Timestamp, Version};

use super::{Audit, ROUND, scan};
use crate::Error;
use crate::bus::Stream;
use crate::shared::Shared;
use crate::turn::Replays;
use crate::turn::input::{Arrival, Input, Manner};

/// A row is kept at least this long after it was published, however late that was.
const AUDITED_FOR: Duration = Duration::from_secs(3600);
const PRUNED_AT_ONCE: usize = 500;

/// Prunes the log, and carries out replays.
pub(super) async fn chores(shared: &Shared, audit: &Audit, now: Timestamp) -> Result<(), Error> {
    let retention = shared.config.outbox_retention;
    let settled = audit.checkpoints.iter().rfind(|checkpoint| now.since(checkpoint.at) >= AUDITED_FOR.min(retention));
    if let Some(settled) = settled {
        let (before, sequence) = (Version::at(now - retention), settled.sequence.max(1));
        let began = tokio::time::Instant::now();
        while shared.store.session().await?.prune(before, sequence, PRUNED_AT_ONCE).await? as usize == PRUNED_AT_ONCE
            && began.elapsed() < ROUND
        {}
    }
    if let Some((handler, from, saga)) =
        shared.read::<Replays>(&Replays::key()).await?.and_then(|replays| replays.0.into_iter().next())
    {
        scan(shared, from.saturating_sub(1), shared.bus.state(&Stream::Events).await?.last, |batch| {
            let events = batch.iter().filter_map(|stored| stored.event().ok());
            let events = events
                .filter(|event| saga.as_ref().is_none_or(|id| event.saga.as_ref().is_some_and(|saga| saga.id == id)));
            let arrival = |event| Arrival { event, manner: Manner::History, only: Some(handler.clone()) };
            shared.submit_all(events.map(arrival).map(Input::Event).collect())
        })
        .await?;
        shared
            .edit(&Replays::key(), |replays: &mut Replays, _, _| drop(replays.0.drain(..replays.0.len().min(1))))
            .await?;
    }
    Ok(())
}
