//! What the auditor does between rounds.

use std::time::Duration;

use pavane_protocol::{Timestamp, Version};

use super::ROUND;
use super::position::Audit;
use super::scan::Scan;
use crate::Error;
use crate::bus::Stream;
use crate::record::ReplayRequests;
use crate::shared::Shared;
use crate::turn::{Delivery, Input, Provenance};

/// A row is kept at least this long after it was published, however late that was.
const AUDITED_FOR: Duration = Duration::from_secs(3600);
const PRUNED_AT_ONCE: usize = 500;

/// Prunes the log below the row that is `needed`, and carries out replays.
pub(super) async fn chores(
    shared: &Shared,
    audit: &Audit,
    needed: Option<Version>,
    now: Timestamp,
) -> Result<(), Error> {
    prune(shared, audit, needed, now).await?;
    replay(shared).await
}

async fn prune(
    shared: &Shared,
    audit: &Audit,
    needed: Option<Version>,
    now: Timestamp,
) -> Result<(), Error> {
    let retention = shared.service.config.outbox_retention;
    let settled = audit
        .checkpoints
        .iter()
        .rfind(|checkpoint| now.since(checkpoint.at) >= AUDITED_FOR.min(retention));
    if let Some(settled) = settled {
        let expired = Version::at(now - retention);
        let before = needed.map_or(expired, |needed| needed.min(expired));
        let sequence = settled.sequence.max(1);
        let began = tokio::time::Instant::now();
        while shared
            .database
            .store
            .session()
            .await?
            .prune(before, sequence, PRUNED_AT_ONCE)
            .await? as usize
            == PRUNED_AT_ONCE
            && began.elapsed() < ROUND
        {}
    }
    Ok(())
}

/// Carries out the first replay that is waiting.
async fn replay(shared: &Shared) -> Result<(), Error> {
    let replays: ReplayRequests = shared
        .database
        .read(&ReplayRequests::key())
        .await?
        .unwrap_or_default();
    let Some(replay) = replays.0.first() else {
        return Ok(());
    };
    let crate::record::ReplayRequest {
        handler,
        from,
        saga,
    } = replay;
    let last = shared.bus.state(&Stream::Events).await?.last;
    let mut scan = Scan::events(shared, from.saturating_sub(1), last).await?;
    while let Some(batch) = scan.next().await? {
        let mut inputs = Vec::new();
        for event in batch.iter().filter_map(|stored| stored.event().ok()) {
            if saga
                .as_ref()
                .is_none_or(|id| event.saga.as_ref().is_some_and(|saga| saga.id == id))
            {
                inputs.push(Input::Event(Delivery {
                    event,
                    provenance: Provenance::History,
                    only_handler: Some(handler.clone()),
                }));
            }
        }
        if !inputs.is_empty() {
            shared.turns.apply_all_durably(inputs).await?;
        }
    }
    let strike_off = |replays: &mut ReplayRequests, _, _| {
        // Another leader may have finished it meanwhile, and the next one is still to be done.
        if replays.0.first() == Some(replay) {
            replays.0.remove(0);
        }
    };
    Ok(shared
        .database
        .edit(&ReplayRequests::key(), strike_off)
        .await?)
}
