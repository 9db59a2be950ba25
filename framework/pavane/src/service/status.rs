//! Reads where a saga stands, as far as the journal says. No loss of the store can take that back.

use std::time::Duration;

use pavane_protocol::{RawVerdict, SagaRef, Version};
use tokio::time::timeout;

use crate::Error;
use crate::bus::Bus;
use crate::handles::database::Database;
use crate::handles::durability::Durability;
use crate::record::{self, SagaKey, SagaRecord};

/// A commit normally reaches the journal in milliseconds, and a caller would rather wait for that
/// than get an outdated answer.
const JOURNAL_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Progress {
    pub saga: SagaRef,
    pub verdict: Option<RawVerdict>,
    pub is_settled: bool,
}

/// The saga with this key, if it has started.
pub(super) async fn find(database: &Database, key: &SagaKey) -> Result<Option<SagaRef>, Error> {
    let found = read_if_started(database, key).await?;
    Ok(found.map(|(record, _)| record.saga))
}

pub(super) async fn progress(
    database: &Database,
    durability: &Durability,
    bus: &dyn Bus,
    key: &SagaKey,
) -> Result<Option<Progress>, Error> {
    loop {
        let generation = database.verification.generation();
        let Some((record, last_row)) = read_if_started(database, key).await? else {
            return Ok(None);
        };
        let mut progress = Progress {
            verdict: record.owner.verdict().cloned(),
            is_settled: record.owner.is_settled(),
            saga: record.saga,
        };
        if progress.verdict.is_none() || durability.watchers.is_journalled(last_row) {
            return Ok(Some(progress));
        }

        // Leave out whatever the journal does not have yet.
        if !is_journalled_soon(durability, bus, last_row).await? {
            progress.is_settled = false;
            let verdict_row = record.verdict_row.unwrap_or(last_row);
            if !durability.is_journalled(verdict_row).await? {
                progress.verdict = None;
            }
        }
        // A database that has lost commits meanwhile has nothing unsent either. Then start over.
        database.confirm_verified().await?;
        if database.verification.generation() == generation {
            return Ok(Some(progress));
        }
    }
}

async fn is_journalled_soon(
    durability: &Durability,
    bus: &dyn Bus,
    row: Version,
) -> Result<bool, Error> {
    if durability.is_journalled(row).await? {
        return Ok(true);
    }
    let announced = durability.watchers.until_journalled(row);
    if bus.is_connected() && timeout(JOURNAL_WAIT, announced).await.is_ok() {
        return Ok(true);
    }
    durability.is_journalled(row).await
}

/// A saga's record, and the outbox row that last wrote it. A record that only a cancel has made is
/// no saga.
async fn read_if_started(
    database: &Database,
    key: &SagaKey,
) -> Result<Option<(SagaRecord, Version)>, Error> {
    let Some(found) = database.lookup_verified(&[key.untyped()]).await?.pop() else {
        return Ok(None);
    };
    let record: SagaRecord = record::decode(key, &found.value)?;
    if record.request.is_none() {
        return Ok(None);
    }
    Ok(Some((record, found.version)))
}
