//! Where a saga stands, as far as its journal says. No loss of the store can take that back.

use std::time::Duration;

use pavane_protocol::{RawVerdict, SagaRef, Version};
use tokio::time::timeout;

use crate::Error;
use crate::record::key::Key;
use crate::record::{self, SagaRecord};
use crate::shared::Shared;

/// A commit normally reaches the journal in milliseconds, and a caller would rather wait for that than be behind.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Progress {
    pub saga: SagaRef,
    pub decision: Option<RawVerdict>,
    pub is_settled: bool,
}

/// A saga's record and its version. One that holds only a cancel is no saga.
async fn read(shared: &Shared, key: &Key) -> Result<Option<(SagaRecord, Version)>, Error> {
    let Some(found) = shared
        .database
        .lookup_verified(std::slice::from_ref(key))
        .await?
        .pop()
    else {
        return Ok(None);
    };
    let record: SagaRecord = record::decode(key, &found.value)?;
    Ok(record.request.is_some().then_some((record, found.version)))
}

pub(super) async fn saga(shared: &Shared, key: &Key) -> Result<Option<SagaRef>, Error> {
    Ok(read(shared, key).await?.map(|(record, _)| record.saga))
}

pub(super) async fn progress(shared: &Shared, key: &Key) -> Result<Option<Progress>, Error> {
    loop {
        let comparisons = shared.database.verification.generation();
        let Some((record, version)) = read(shared, key).await? else {
            return Ok(None);
        };
        let decision = record.owner.verdict().cloned();
        let mut progress = Progress {
            saga: record.saga,
            decision,
            is_settled: record.owner.is_settled(),
        };
        if progress.decision.is_none() || shared.durability.watchers.is_journalled(version) {
            return Ok(Some(progress));
        }
        let is_whole = shared.durability.is_journalled(version).await?
            || (shared.bus.is_connected()
                && timeout(
                    PATIENCE,
                    shared.durability.watchers.until_journalled(version),
                )
                .await
                .is_ok())
            || shared.durability.is_journalled(version).await?;
        if !is_whole {
            progress.is_settled = false;
            if !shared
                .durability
                .is_journalled(record.decided_in.unwrap_or(version))
                .await?
            {
                progress.decision = None;
            }
        }
        // A database that went back meanwhile has nothing unsent either.
        shared.database.confirm_verified().await?;
        if shared.database.verification.generation() == comparisons {
            return Ok(Some(progress));
        }
    }
}
